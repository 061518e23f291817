"""A run with nothing left open, its data at hand, and its place in its run folder."""

from dataclasses import dataclass

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import ModelSpec, Plan, Run
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.parallel.hardware import Hardware
from lehr.resolve.corpus import Corpus
from lehr.resolve.saved import SavedModel


@dataclass(frozen=True)
class Past:
    record: Record
    step: int  # that the run has reached
    finished: bool

    @classmethod
    def of(cls, folder: RunFolder) -> "Past | None":
        """None where nothing has been saved yet."""
        if not folder.is_run:
            return None
        record, status = folder.record(), folder.status()
        if status.get("state") == "finished" and status["step"] == Plan(record.run).steps:
            return cls(record, status["step"], finished=True)
        step = folder.newest_whole_step()
        return cls(record, step, finished=False) if step or folder.phases.exists() else None

    def step_to_resume(self, folder: RunFolder, stays_finished: bool) -> int:
        if stays_finished or not self.finished:
            return self.step
        if not (step := folder.newest_whole_step()):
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

    @property
    def run(self) -> Run:
        return self.record.run

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.corpus.tokenizer, "only a plan goes without one"
        return self.corpus.tokenizer
