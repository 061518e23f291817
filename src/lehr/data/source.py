"""What every kind of data offers, so that nothing outside `kinds` asks which kind it has.

A source is first a `Listing`, which needs neither tokenizer nor model. Opening that gives its `SourceData`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from lehr.config.chat import Chat
from lehr.config.plan import Plan, PlannedPhase
from lehr.config.sources import Source
from lehr.data.cache import Cache, key_of
from lehr.data.prepare import Preparer
from lehr.data.stream import Portion, Stream
from lehr.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Lookup:
    """What listing a source needs to know besides its keys."""

    cache: Cache
    seed: int = 0
    holdout_buckets: int = 0
    patient: bool = True  # else a hub that does not answer is noted, and not refused
    expects_samples: bool = False  # as a run does that starts from trained weights
    expects_labels: bool = False  # as KTO does, even if all of them are good
    may_be_tasks: bool = False  # if its records are nothing else
    counted_in_samples: bool = False  # by the steps that take from it
    for_evaluation: bool = False
    read_whole: bool = False  # whatever a plan would take of it
    given: Any = None  # what a program has passed for it


@dataclass(frozen=True)
class Encoder:
    """Turns records into tokens."""

    tokenizer: Tokenizer  # the model's
    preparer: Preparer  # its tokenizer may have a template besides, for samples that are only scored
    chat: Chat


@dataclass(frozen=True)
class Opening:
    """What a listed source is opened for."""

    table_size: int  # rows of the model's embedding
    encoder: Encoder | None  # none without text, or in a plan whose tokenizer is yet to be trained
    isolate_documents: bool
    seed: int = 0
    may_estimate: bool = False  # in place of tokenizing much


@dataclass(frozen=True)
class Reading:
    """How a phase takes its rows of one source."""

    seq_len: int
    rows_per_step: int = 1
    chunk_length: int = 1
    sample_per_row: bool = False  # its steps are counted in samples
    is_only_source: bool = False
    drops_short_step: bool = False  # that would end an epoch

    @classmethod
    def of(cls, plan: Plan, phase: PlannedPhase) -> "Reading":
        return cls(
            seq_len=phase.seq_len,
            rows_per_step=phase.rows_per_step,
            chunk_length=plan.chunk_length,
            sample_per_row=phase.by_sample,
            is_only_source=len(phase.mix.names) == 1,
        )


class SampleSizes(Protocol):
    """Of a source whose rows hold whole samples. Row length, batch and epochs are fitted to them."""

    packs: bool  # whether several may share a row

    def __len__(self) -> int: ...

    @property
    def tokens(self) -> int: ...

    @property
    def longest(self) -> int: ...

    def is_loose(self, seq_len: int) -> bool:
        """Whether rows of this length would hold much padding."""


@dataclass(frozen=True, kw_only=True)
class Listing(ABC):
    key: str  # in the run file
    source: Source  # with its kind, and a hub's at the commit that was listed
    holdout_buckets: int
    unreachable: str | None = None  # why its hub gave no answer
    validation: tuple[Path, ...] = ()  # files that its folders set aside, and that take the holdout's place

    needs_template: ClassVar[bool] = False

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Of all that decides its content."""

    @property
    def training_fingerprint(self) -> str:
        """As a run records it. A validation split decides whether some of the content is held out."""
        return self._fingerprint_if(has_validation=bool(self.validation))

    def differs_only_in_validation(self, recorded: str) -> bool:
        return recorded == self._fingerprint_if(has_validation=not self.validation)

    def _fingerprint_if(self, has_validation: bool) -> str:
        return key_of(self.fingerprint, "whole") if has_validation else self.fingerprint

    @property
    def files(self) -> dict[str, str]:
        """Each file's label, with a short mark of its content. It serves to name one that has changed."""
        return {}

    @property
    @abstractmethod
    def estimated_tokens(self) -> int:
        """The same whatever the cache happens to hold."""

    @property
    def recorded_vocab_size(self) -> int:
        """Or 0, where its files do not tell."""
        return 0

    @abstractmethod
    def open(self, opening: Opening) -> "SourceData": ...


@dataclass(frozen=True)
class SourceData(ABC):
    """A source that can be read. The defaults suit running text."""

    listing: Listing

    @property
    def is_exact(self) -> bool:
        """Else some of it is not stored yet, and its lengths are estimates."""
        return True

    @property
    def largest_id(self) -> int:
        """Of those that lehr has tokenized. Others are checked when they are opened and read."""
        return 0

    @property
    def sample_sizes(self) -> SampleSizes | None:
        return None

    @property
    @abstractmethod
    def size(self) -> int:
        """Training tokens, as far as choices may depend on them."""

    @property
    @abstractmethod
    def training(self) -> Portion:
        """For evaluation. Training reads the `stream`."""

    @property
    @abstractmethod
    def held_out(self) -> Portion: ...

    @abstractmethod
    def stream(self, name: str, plan: Plan, seed: int) -> Stream: ...

    @abstractmethod
    def epoch_tokens(self, reading: Reading) -> int:
        """As a plan counts them: with what fills up rows and chunks."""

    def usual_weight(self, reading: Reading) -> int:
        """In a mix that is left open, so that one epoch uses all its sources up."""
        return self.size

    def check_rows(self, reading: Reading) -> None:  # noqa: B027, running text fits any row
        """Reports what is too long for a row, or refuses it."""

    def held_out_seq_len(self, name: str, plan: Plan) -> int:
        """One for the whole run, so that the curve can be compared with itself."""
        return plan.phases[0].seq_len

    @abstractmethod
    def scoring_seq_len(self, asked: int | None, usual: int, limit: int | None) -> int:
        """For scoring a saved model on it. `usual` and `limit` are the model's."""

    def targets_per_byte(self, isolate_documents: bool) -> float | None:
        """None where its text is not known."""
        return None

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """As `lehr plan --json` shows it."""

    @abstractmethod
    def describe_use(self, name: str, plan: Plan) -> dict[str, Any]:
        """How much of it the plan takes."""

    def planned_epoch_tokens(self, name: str, plan: Plan) -> int:
        """In the first phase that takes from it."""
        phases = plan.phases_of(name) or plan.phases
        return self.epoch_tokens(Reading.of(plan, phases[0]))


def describe_counts(
    documents: int | None, tokens: int, held_out_tokens: int, separators: int = 0, skipped: int = 0
) -> dict[str, Any]:
    """`tokens` are without the separators that lehr adds."""
    return {
        "exact": True,
        "held_out_tokens": held_out_tokens,
        "separator_tokens": separators,
        "skipped_records": skipped,
        "documents": documents,
        "tokens": tokens,
    }


def describe_epochs(planned: int, epoch: int, available: int) -> dict[str, Any]:
    """All three are in tokens. The epoch of a hub that gave no answer has none."""
    if not epoch:
        return {"passes": None, "unread_tokens": None}
    return {"passes": planned / epoch, "unread_tokens": max(0, available - planned)}
