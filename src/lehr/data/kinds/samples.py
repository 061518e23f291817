"""Sources whose rows hold whole samples: chats and instructions, and documents counted as samples."""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from lehr.config.chat import Chat
from lehr.config.plan import Plan
from lehr.config.refusals import about
from lehr.config.run import Run
from lehr.data.kinds.text import ListedText, describe_stores
from lehr.data.sample_index import sample_index, split_samples
from lehr.data.sample_stream import SampleStream, rows_per_epoch
from lehr.data.samples import Documents, Samples, row_length
from lehr.data.source import Opening, Reading, SampleSizes, SourceData, describe_epochs
from lehr.data.store import Store
from lehr.data.stream import Stream
from lehr.errors import Refusal

log = logging.getLogger(__name__)

MEASURED_FROM_SAMPLES = 50  # of so many, some are always held out


@dataclass(frozen=True, kw_only=True)
class ListedSamples(ListedText):
    needs_template: ClassVar[bool] = True
    without_targets: ClassVar[str] = "samples without an answer"

    @property
    def is_stored_whole(self) -> bool:
        return True

    @property
    def may_top_up(self) -> bool:
        """Whether it may hold out more than its share."""
        return self.needs_template and self.source.rules > 1 and self.holdout_buckets > 0

    def open(self, opening: Opening) -> SourceData:
        """Until they are stored, a plan estimates them like text."""
        text = replace(self, holdout_buckets=0).open_as_text(opening)  # whole samples are held out below
        encoder = opening.encoder
        if not (encoder and text.is_exact):
            return text
        stores = text.stores
        if not any(store.manifest.tokens for store in stores):
            raise Refusal("holds no sample. Check the path and `fields`.", self.key)
        padding = encoder.tokenizer.id_of("pad") or encoder.tokenizer.eos_id
        seed = self.source.order_seed(opening.seed)
        tops_up = self.may_top_up and _count(stores) >= MEASURED_FROM_SAMPLES
        training_index, held_out_index = split_samples(stores, self.holdout_buckets, tops_up, self.index_of)
        training = self._samples(stores, training_index, encoder.chat, padding, seed)
        held_out = self._samples(stores, held_out_index, encoder.chat, padding, seed)
        if not training:
            raise Refusal(
                "no sample has an answer, so there is nothing to learn. Check the fields and roles.", self.key
            )
        if left_out := training.answerless + held_out.answerless:
            log.warning(f"{self.key}: {self.without_targets} are left out: {left_out:,}.")
        return self._stored(training, held_out, stores)

    @staticmethod
    def index_of(store: Store, number: int) -> np.ndarray:
        return sample_index(store, number)

    def _stored(self, training: Samples, held_out: Samples, stores: list[Store]) -> "StoredSamples":
        return StoredSamples(self, training, held_out, stores)

    def _samples(
        self, stores: list[Store], index: np.ndarray, chat: Chat, padding: int, seed: int | None
    ) -> Samples:
        return Samples(stores, index, chat, padding, seed)


@dataclass(frozen=True, kw_only=True)
class ListedDocuments(ListedSamples):
    """Plain text in a run whose steps are counted in samples."""

    needs_template: ClassVar[bool] = False
    without_targets: ClassVar[str] = "empty documents"

    def __post_init__(self) -> None:
        self.source.refuse_keys(("shuffle_window", "tokens_per_pass"), "has no effect on samples", self.key)

    def _samples(
        self, stores: list[Store], index: np.ndarray, chat: Chat, padding: int, seed: int | None
    ) -> Samples:
        return Documents(stores, index, padding, seed)


@dataclass(frozen=True)
class SampleData(SourceData):
    """What all sources of samples share, wherever their tokens lie."""

    training_samples: Samples
    held_out_samples: Samples

    @property
    def sample_sizes(self) -> SampleSizes:
        return self.training

    @property
    def size(self) -> int:
        return self.training.tokens

    @property
    def training(self) -> Samples:
        return self.training_samples

    @property
    def held_out(self) -> Samples:
        return self.held_out_samples

    def stream(self, name: str, plan: Plan, seed: int) -> Stream:
        return SampleStream(name, self.training, plan)

    def epoch_tokens(self, reading: Reading) -> int:
        filled = len(self.training.table(reading.seq_len, reading.sample_per_row).rows)
        rows = rows_per_epoch(filled, reading.rows_per_step, reading.is_only_source)
        if reading.drops_short_step and rows > filled:
            rows -= reading.rows_per_step
        return rows * reading.seq_len

    def usual_weight(self, reading: Reading) -> int:
        return len(self.training.table(reading.seq_len, reading.sample_per_row).rows) * reading.seq_len

    def check_rows(self, reading: Reading) -> None:
        with about(self.listing.key):
            outcome = self.training.check_overlong(reading.seq_len, reading.sample_per_row)
        if outcome:
            log.warning(f"{self.listing.key}: {outcome}")

    def held_out_seq_len(self, name: str, plan: Plan) -> int:
        """That of the first phase that trains on them, or else the longest."""
        phases = plan.phases_of(name)
        return phases[0].seq_len if phases else max(phase.seq_len for phase in plan.phases)

    def scoring_seq_len(self, asked: int | None, usual: int, limit: int | None) -> int:
        return asked or row_length([self.training], limit)

    def describe_use(self, name: str, plan: Plan) -> dict[str, Any]:
        readings = {phase.seq_len: Reading.of(plan, phase) for phase in plan.phases_of(name)}
        samples = {
            "count": len(self.training),
            "held_out": len(self.held_out),
            "answerless": self.training.answerless + self.held_out.answerless,
            "answer_tokens": self.training.targets,
            "packing": [self._describe_packing(reading) for reading in readings.values()],
        }
        epoch = self.planned_epoch_tokens(name, plan)
        return describe_epochs(plan.taken(plan.steps)[name], epoch, epoch) | {"samples": samples}

    def _describe_packing(self, reading: Reading) -> dict[str, Any]:
        table = self.training.table(reading.seq_len, reading.sample_per_row)
        return {
            "seq_len": reading.seq_len,
            "rows": len(table.rows),
            "fill": table.tokens / reading.seq_len / len(table.rows),
            "overlong": table.overlong,
            "answers_cut": table.answers_cut,
        }


@dataclass(frozen=True)
class StoredSamples(SampleData):
    listing: ListedSamples
    stores: list[Store]

    @property
    def largest_id(self) -> int:
        return max(store.manifest.largest_id for store in self.stores)

    def targets_per_byte(self, isolate_documents: bool) -> float | None:
        return self.training.targets / sum(store.manifest.text_bytes for store in self.stores)

    def describe(self) -> dict[str, Any]:
        return describe_stores(self.stores, self.held_out.tokens)

    def topped_up(self) -> "StoredSamples":
        listing = self.listing
        indices = split_samples(self.stores, listing.holdout_buckets, tops_up=True, index_of=listing.index_of)
        training, held_out = map(self.training.with_index, indices)
        return replace(self, training_samples=training, held_out_samples=held_out)


def measured_together(sources: dict[str, SourceData], begun: Run) -> dict[str, SourceData]:
    """Small sources each hold out some samples, if together they have enough and none would otherwise.

    Only those of the first phase count, so that a source which is added later changes nothing in the others.
    """
    first = {name: sources.get(name) for name in begun.phases[0].source_names or begun.sources}
    small = {
        name: data
        for name, data in first.items()
        if isinstance(data, StoredSamples) and data.listing.may_top_up
    }
    has_enough = sum(_count(data.stores) for data in small.values()) >= MEASURED_FROM_SAMPLES
    if not has_enough or any(data.held_out for data in small.values()):
        return sources
    return sources | {name: data.topped_up() for name, data in small.items()}


def _count(stores: list[Store]) -> int:
    return sum(store.manifest.documents for store in stores)
