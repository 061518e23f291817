"""The weights with which a phase began, once training has moved on.

The record has their hash. They are looked for wherever they may still be, and taken only if it agrees.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from safetensors import SafetensorError
from torch import Tensor
from xxhash import xxh3_128

from lehr.checkpoint.checkpoint import WEIGHTS
from lehr.checkpoint.shards import StoredTensors, pieces, write_in_turn
from lehr.checkpoint.thin import unchanging
from lehr.config.plan import Plan, PlannedPhase
from lehr.engine.placement import Fetch
from lehr.errors import Failure, Refusal
from lehr.files import writing_file
from lehr.history.anneal import is_cool_down
from lehr.history.edits import name_before_edits
from lehr.model.network import type_of
from lehr.resolve.architecture import open_base
from lehr.resolve.base import known_base
from lehr.saved import SavedModel
from lehr.training.feeds.feed import Launch
from lehr.training.inheritance import Inheritance
from lehr.training.start import first_values

Weights = Mapping[str, Tensor]


def whole_phase(plan: Plan, part: PlannedPhase) -> list[PlannedPhase]:
    """The parts into which edits have cut it, and a cool-down after it."""
    wholes: list[list[PlannedPhase]] = []
    for phase in plan.phases:
        is_cut = name_before_edits(phase.name) != phase.name or is_cool_down(phase.name)
        if wholes and is_cut and phase.objective == wholes[-1][-1].objective:
            wholes[-1].append(phase)
        else:
            wholes.append([phase])
    return next(whole for whole in wholes if any(phase.name == part.name for phase in whole))


class StartingWeights:
    """Every rank makes the same calls. At the phase's start, making it keeps what would else be lost."""

    def __init__(self, launch: Launch, phase: PlannedPhase, steps_done: int) -> None:
        job = launch.job
        self._launch = launch
        self._placement = launch.engine.placement
        self._phase = name_before_edits(phase.name)
        self.step = whole_phase(job.plan, phase)[0].steps_before  # after which they were the model's
        self.are_current = all(job.plan.skips(number) for number in range(self.step + 1, steps_done + 1))
        fixed = unchanging(job.run, job.spec) | job.setup.frozen.keys()
        self._changing = {name: part for name, part in job.setup.parameters.items() if name not in fixed}
        self._base = job.run.model.pretrained if job.run.model and not self.step else None
        self._copy = job.folder.reference_weights(self.step)
        self._found: Weights | None = None
        if self.are_current:
            launch.journal.record_reference(self.step, self._present_hash())
        if self.are_current and not self._base:
            self._on_first(self._keep)
        self.hash = launch.journal.record.references.get(str(self.step), "")

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Meanwhile the engine has them, and this rank's trained weights wait in main memory."""
        live = {name: x for name, x in self._placement.weights().items() if name in self._changing}
        trained = _copied(live)
        try:
            if self._found is None:
                self._search(live)
                self._found = _copied(live)
            else:
                _copy_into(live, self._found)
            yield
        finally:
            _copy_into(live, trained)

    def _search(self, live: Weights) -> None:
        others = [self._from_checkpoint, self._from_export] if self.step else [self._from_start]
        places: list[Callable[[Weights], None]] = [self._from_copy, *others]
        for load in places:
            try:
                load(live)
                is_read = True
            except (Refusal, OSError, SafetensorError, KeyError, ValueError, RuntimeError):
                is_read = False
            if all(self._launch.team.all_gather(is_read)) and self._present_hash() == self.hash:
                return
        lost = f"its base {self._base}" if self._base else str(self._copy)
        raise Failure(
            f"The phase `{self._phase}` needs its reference again: the model as it began, which was in "
            f"{lost}. That is gone or has changed, and no copy is left. Bring it back, or go on in a new "
            "phase, whose reference is the model as it is then."
        )

    def _from_copy(self, live: Weights) -> None:
        stored = StoredTensors([self._copy])
        for name, weight in live.items():
            stored.read(name, weight, self._placement.shards.get(name))

    def _from_checkpoint(self, live: Weights) -> None:
        self._launch.job.folder.checkpoint(self.step).load(WEIGHTS, live, self._placement.shards)

    def _from_export(self, live: Weights) -> None:
        job = self._launch.job
        exported = SavedModel.open(str(job.folder.phases / job.plan.phase(self.step).name), job.run.plugins)
        for name, values in exported.reader.shards({name: self._shard(name) for name in live}):
            live[name].copy_(values)

    def _from_start(self, live: Weights) -> None:
        job = self._launch.job
        base = job.base
        if self._base and not base:
            base = (
                known_base(job.record, job.spec, job.run)
                if job.record.base
                else open_base(self._base, job.run)
            )
        job = replace(job, step=0, base=base)
        shards = {name: self._shard(name) for name in live}
        for name, values in first_values(job, shards, Inheritance(job, base) if base else None):
            live[name].copy_(values)

    def _shard(self, name: str) -> tuple[slice, ...]:
        return self._placement.shards.get(name, ())

    def _on_first(self, work: Callable[[Fetch], None]) -> None:
        if self._launch.team.is_first:
            work(self._placement.whole_weights())
        self._placement.serve_weights()

    def _present_hash(self) -> str:
        """Of whole tensors in fp32, so no layout changes it."""
        digest = xxh3_128()

        def add_all(fetch: Fetch) -> None:
            for name in sorted(self._launch.job.setup.parameters):
                digest.update(name.encode())
                for piece in pieces(fetch(name)):
                    digest.update(piece.float().contiguous().numpy().data)

        self._on_first(add_all)
        return self._launch.team.broadcast(digest.hexdigest())

    def _keep(self, fetch: Fetch) -> None:
        outline = {
            name: torch.empty(part.shape, dtype=type_of(part), device="meta")
            for name, part in self._changing.items()
        }
        self._copy.parent.mkdir(exist_ok=True)
        with writing_file(self._copy) as partial:
            write_in_turn(partial, outline, fetch)


def _copied(weights: Weights) -> Weights:
    return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _copy_into(live: Weights, values: Weights) -> None:
    for name, weight in live.items():
        weight.copy_(values[name])
