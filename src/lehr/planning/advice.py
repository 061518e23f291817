"""The cheapest change that makes a run fit into memory, as overrides that can be pasted.

Changes are listed by what they cost, and each is estimated. A dearer one is named only if all the cheaper
ones together are not enough, and then with those of them that it still needs.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lehr.config import ModelSpec, Plan, Run
from lehr.config.optimizer import Lora
from lehr.config.schema import to_plain
from lehr.errors import Refusal
from lehr.formats.stored_types import StoredTypes
from lehr.hardware import GPUS_PER_NODE, Hardware
from lehr.optim.table import OPTIMIZERS
from lehr.planning import estimates, layouts
from lehr.planning.footprint import Memory
from lehr.values import micro_batch_rows

SHORTEST_ROW = 256  # below this a row holds too little to be worth training on
DEVICES = "--nproc"


@dataclass(frozen=True)
class Leeway:
    """What may be changed besides the settings for speed."""

    is_begun: bool  # so nothing may change that decides the result
    lora: Lora | None = None  # that the run has or could have, with the types that its user left open
    stored: StoredTypes = StoredTypes()  # noqa: RUF009, frozen
    main_memory: float = math.inf  # of a node


class Change(NamedTuple):
    action: str  # in words
    settings: dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Advice:
    actions: tuple[str, ...]
    arguments: tuple[str, ...]  # for the command line
    memory_bytes: int  # of a device
    offloaded_bytes: int  # of a node

    def __str__(self) -> str:
        """To follow a sentence's first words."""
        *firsts, last = self.actions
        actions = f"{', '.join(firsts)} and {last}" if firsts else last
        memory = f"{self.memory_bytes / 1e9:,.1f} GB"
        if self.offloaded_bytes:
            memory += f", and {self.offloaded_bytes / 1e9:,.1f} GB of main memory"
        return f"{actions}: with `{' '.join(self.arguments)}` it needs about {memory}."


def cheapest_change(
    run: Run,
    spec: ModelSpec,
    hardware: Hardware,
    leeway: Leeway,
    is_enough: Callable[[Memory], bool] = lambda _: True,
    pinned: tuple[str, ...] = (),
) -> Advice | None:
    """What is open in `run` of `parallel`, `micro_batch` and `recompute` is chosen anew for each candidate.

    The `pinned` keys are named even if they do not change, as the next launch would choose them otherwise.
    """

    def advice(changes: list[Change]) -> Advice | None:
        # Nothing is frozen before there are adapters, so they are named first.
        changes = sorted(changes, key=lambda change: "lora.rank" not in change.settings)
        settings = {key: value for change in changes for key, value in change.settings.items()}
        try:
            memory, offloaded = _estimate(run, spec, hardware, leeway, settings)
        except Refusal:  # it does not go with another of the run's keys
            return None
        fits = (
            memory.total <= layouts.TIGHT_MEMORY_SHARE * hardware.memory and offloaded <= leeway.main_memory
        )
        if not (fits and is_enough(memory)):
            return None
        settings |= {key: getattr(run, key) for key in pinned if key not in settings}
        actions = tuple(dict.fromkeys(change.action for change in changes))
        return Advice(actions, _arguments(settings), memory.total, offloaded)

    def pruned(changes: list[Change]) -> Advice | None:
        if not advice(changes):
            return None
        for change in reversed(changes[:-1]):
            if advice(fewer := [other for other in changes if other is not change]):
                changes = fewer
        return advice(changes)

    changes = list(_changes(run, hardware, leeway))
    for count in range(1, len(changes) + 1):
        # Offloading is the one change that can overfill something else.
        on_device = [change for change in changes[:count] if "optimizer.offload" not in change.settings]
        if found := pruned(changes[:count]) or (0 < len(on_device) < count and pruned(on_device)):
            return found
    return None


def _changes(run: Run, hardware: Hardware, leeway: Leeway) -> Iterator[Change]:
    """The cheapest first."""
    longest = max(phase.seq_len or 1 for phase in run.phases)
    if run.micro_batch:
        rows = micro_batch_rows(run.micro_batch, longest)
        while rows := rows // 2:
            yield Change("lower `micro_batch`", {"micro_batch": rows})
    if hardware.kind == "cpu" and run.checkpoint.background:
        yield Change("save checkpoints without a copy in memory", {"checkpoint.background": False})
    for level in {"none": ["selective", "full"], "selective": ["full"]}.get(run.recompute or "", []):
        yield Change("recompute activations", {"recompute": level})
    is_lehrs = run.optimizer.names <= OPTIMIZERS.keys()  # a plugin's optimizer keeps its state itself
    if is_lehrs and not leeway.is_begun and run.optimizer.state != "8bit":
        yield Change("keep the optimizer's state in 8 bits", {"optimizer.state": "8bit"})
    if is_lehrs and hardware.kind == "cuda" and not run.optimizer.offload:
        yield Change("offload the optimizer's state", {"optimizer.offload": True})
    if not leeway.is_begun:
        yield from _changes_of_weights(run, leeway)
        yield from _shorter_rows(run, longest)
    if hardware.kind == "cuda":
        yield from _more_devices(run, hardware.count)


def _changes_of_weights(run: Run, leeway: Leeway) -> Iterator[Change]:
    if not leeway.lora:
        return
    now = run.lora or leeway.stored.kept_in(leeway.lora)
    if now.base == "fp32":
        yield Change("hold the frozen weights in bf16", {"lora.base": "bf16"})
    if now.tables == "fp32":
        yield Change("hold the frozen tables in bf16", {"lora.tables": "bf16"})
    if now.base != "nf4":
        yield Change("hold the frozen matrices in NF4 (QLoRA)", {"lora.base": "nf4"})
    if not run.lora:
        yield Change("train LoRA adapters in place of the weights", {"lora.rank": leeway.lora.rank})


def _shorter_rows(run: Run, longest: int) -> Iterator[Change]:
    """By halves, so that a step still has whole rows."""
    while longest % 2 == 0 and (longest := longest // 2) >= SHORTEST_ROW:
        longer = (index for index, phase in enumerate(run.phases) if (phase.seq_len or 0) > longest)
        yield Change("shorten the rows", {f"phases.{index}.seq_len": longest for index in longer})


def _more_devices(run: Run, count: int) -> Iterator[Change]:
    """As many as one command can start."""
    while (count := 2 * count) <= GPUS_PER_NODE:
        layout = {"parallel": None} if run.parallel and not run.parallel.is_left_open else {}
        yield Change("use more devices", layout | {DEVICES: count})


def _estimate(
    run: Run, spec: ModelSpec, hardware: Hardware, leeway: Leeway, settings: dict[str, Any]
) -> tuple[Memory, int]:
    """Of a device, and of what a node offloads."""
    changes_lora = "lora.rank" in settings or bool(
        run.lora and {"lora.base", "lora.tables"} & settings.keys()
    )
    if changes_lora:
        optimizer = replace(run.optimizer, multiples={"adapter": 1.0} | run.optimizer.multiples)
        run = replace(run, lora=leeway.lora, optimizer=optimizer)
    for key, value in settings.items():
        if key == DEVICES:
            hardware = replace(hardware, count=value, per_node=value)
        elif key.endswith(".seq_len"):
            run = _with_row_length(run, int(key.split(".")[1]), value)
        elif run.lora or not key.startswith("lora."):
            run = _with_setting(run, key, value)
    if changes_lora and run.lora:
        run = replace(run, lora=leeway.stored.kept_in(run.lora))
    plan = Plan(run)
    run = layouts.fill(run, spec, plan, hardware)
    return estimates.peak_memory(run, spec, plan, hardware), estimates.offloaded_bytes(run, spec, hardware)


def _with_setting(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(section, **{name: _with_setting(getattr(section, name), rest, value) if rest else value})


def _with_row_length(run: Run, index: int, seq_len: int) -> Run:
    phases = list(run.phases)
    samples = phases[index].samples_per_step
    tokens = samples * seq_len if samples else phases[index].tokens_per_step
    phases[index] = replace(phases[index], seq_len=seq_len, tokens_per_step=tokens)
    return replace(run, phases=tuple(phases))


def _arguments(settings: dict[str, Any]) -> tuple[str, ...]:
    words = []
    for key, value in sorted(settings.items(), key=lambda setting: setting[0] == DEVICES):
        text = "auto" if value is None else str(to_plain(value)).lower().replace(" ", "")
        words += [key, text] if key == DEVICES else [f"{key}={text}"]
    return tuple(words)
