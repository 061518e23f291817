"""A run with nothing left open, its data at hand, and its place in its run folder."""

from dataclasses import dataclass

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import ModelSpec, Plan, Run
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.hardware import Hardware
from lehr.resolve.corpus import Corpus
from lehr.resolve.take_over import Handover
from lehr.saved import SavedModel


@dataclass(frozen=True)
class Devices:
    """What a run is resolved for."""

    count: int | None = None  # by default as many as its `parallel` names
    per_node: int | None = None
    name: str | None = None  # of a kind of GPU, in place of this machine's devices


ONE_DEVICE = Devices(1)


@dataclass(frozen=True)
class Past:
    record: Record
    step: int  # up to which the run is fixed, because something was saved there
    finished: bool

    @classmethod
    def of(cls, folder: RunFolder) -> "Past | None":
        """None where nothing has been saved yet."""
        if not folder.is_run:
            return None
        record, status, saved = folder.record(), folder.status(), folder.checkpoint_steps()
        plan = Plan(record.run)
        has_ended = status.get("state") == "finished" and status["step"] == plan.steps
        if has_ended and (folder.final.exists() or not saved):
            return cls(record, plan.steps, finished=True)
        saved += [phase.last_step for phase in plan.phases if (folder.phases / phase.name).exists()]
        return cls(record, max(saved), finished=False) if saved else None

    def step_to_resume(self, folder: RunFolder) -> int:
        """If that is before `step`, the steps between are trained again as they were."""
        step = folder.newest_whole_step()
        if self.finished and not step:
            raise Refusal(
                f"{folder.path} has no checkpoint left to extend the run from. To train its model further, "
                f"choose another `output` and set `model: {folder.final}`.",
                "output",
            )
        return step


@dataclass(frozen=True)
class Job:
    record: Record
    spec: ModelSpec
    plan: Plan
    corpus: Corpus
    hardware: Hardware
    folder: RunFolder
    base: SavedModel | None  # the weights to start from
    step: int  # of the checkpoint to carry on from
    finished: bool
    chosen: list[str]  # what the user left to lehr
    warnings: list[str]  # what this machine lacks
    handover: Handover | None = None  # the other trainer's checkpoint, while the run has none of its own

    @property
    def run(self) -> Run:
        return self.record.run

    @property
    def steps_done(self) -> int:
        return self.handover.step if self.handover else self.step

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.corpus.tokenizer, "only a plan and a run without text go without one"
        return self.corpus.tokenizer
