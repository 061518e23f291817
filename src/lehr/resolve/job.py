"""A run with nothing left open, its place in its run folder, and its data at hand."""

from dataclasses import dataclass, field, fields

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.thin import self_contained
from lehr.config import ModelSpec, Plan, Run
from lehr.config.plan import PlannedEvaluation
from lehr.corpus.corpus import Corpus
from lehr.data.batch import ALL_ROWS, DataRank
from lehr.data.batches import Batches
from lehr.data.tokenizer import Tokenizer
from lehr.engine.setup import Setup
from lehr.hardware import Hardware
from lehr.planning.advice import Advice
from lehr.resolve.take_over import Handover
from lehr.saved import SavedModel


@dataclass(frozen=True)
class Decisions:
    """A job without its open files, which the first rank can send to the others."""

    record: Record
    setup: Setup
    plan: Plan
    evaluation: PlannedEvaluation
    hardware: Hardware
    folder: RunFolder
    step: int  # of the checkpoint to carry on from
    finished: bool
    base: SavedModel | None  # the weights to start from, or those that the checkpoint leaves out
    handover: Handover | None  # another trainer's checkpoint, while the run has none of its own
    chosen: list[str]  # what the user left to lehr
    warnings: list[str]  # what this machine lacks
    relies_on_base: bool = field(default=False, kw_only=True)  # so that its checkpoints may be thin
    advice: Advice | None = field(default=None, kw_only=True)  # what would make it fit into memory

    @property
    def run(self) -> Run:
        """Filled in, as it is recorded."""
        return self.record.run

    @property
    def run_as_saved(self) -> Run:
        """For the form and the size of its checkpoints."""
        return self.run if self.relies_on_base else self_contained(self.run)

    @property
    def spec(self) -> ModelSpec:
        return self.setup.spec

    @property
    def steps_done(self) -> int:
        return self.handover.step if self.handover else self.step

    def with_corpus(self, corpus: Corpus) -> "Job":
        return Job(**vars(self), corpus=corpus)


@dataclass(frozen=True)
class Job(Decisions):
    corpus: Corpus

    @property
    def tokenizer(self) -> Tokenizer:
        if self.corpus.tokenizer is None:
            raise ValueError("a run without text has no tokenizer, and a plan may have none yet")
        return self.corpus.tokenizer

    def batches(self, data_rank: DataRank = ALL_ROWS) -> Batches:
        return self.corpus.batches(self.run, self.plan, data_rank)

    def without_corpus(self) -> Decisions:
        return Decisions(**{known.name: getattr(self, known.name) for known in fields(Decisions)})
