"""Sources of pairs and of labelled answers. Their steps are counted in samples, and nothing is packed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from lehr.config.chat import Chat
from lehr.config.plan import Plan
from lehr.data.kinds.samples import ListedSamples, StoredSamples
from lehr.data.preferences import Preferences, preference_index
from lehr.data.sample_stream import SampleStream
from lehr.data.samples import Samples
from lehr.data.selection import Origin
from lehr.data.source import Opening, Reading, SourceData
from lehr.data.store import Store
from lehr.data.stream import StepRow, Stream
from lehr.errors import Refusal

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ListedPreferences(ListedSamples):
    without_targets: ClassVar[str] = "samples with nothing to learn"

    def open(self, opening: Opening) -> SourceData:
        data = super().open(opening)
        if not data.is_exact:
            problem = (
                "its samples are not counted yet, so `seq_len`, the steps and the time are only guesses."
            )
            log.warning(f"{self.key}: {problem} `lehr prepare` counts them.")
        return data

    @staticmethod
    def index_of(store: Store, number: int) -> np.ndarray:
        return preference_index(store, number)

    def _samples(
        self, stores: list[Store], index: np.ndarray, chat: Chat, padding: int, seed: int | None
    ) -> Samples:
        return Preferences(stores, index, chat, padding, seed)

    def _stored(self, training: Samples, held_out: Samples, stores: list[Store]) -> StoredSamples:
        assert isinstance(training, Preferences)
        assert isinstance(held_out, Preferences)
        if training.desirable_share in (0, 1):
            verdict = "desirable" if training.desirable_share else "undesirable"
            log.warning(f"{self.key}: all its answers are labelled {verdict}. KTO needs some of both.")
        return StoredPreferences(self, training, held_out, stores)


@dataclass(frozen=True)
class StoredPreferences(StoredSamples):
    training_samples: Preferences
    held_out_samples: Preferences

    @property
    def training(self) -> Preferences:
        return self.training_samples

    @property
    def held_out(self) -> Preferences:
        return self.held_out_samples

    def stream(self, name: str, plan: Plan, seed: int) -> Stream:
        return PreferenceStream(name, self.training, plan)

    def scoring_seq_len(self, asked: int | None, usual: int, limit: int | None) -> int:
        seq_len = super().scoring_seq_len(asked, usual, limit)
        if not self.training.row_count(seq_len):
            problem = f"has no chosen or desirable answer to score in rows of {seq_len:,} tokens."
            raise Refusal(f"{problem} Name other data, or raise --seq-len.", self.listing.key)
        log.warning(f"{self.listing.key}: the loss is that of its chosen or desirable answers alone.")
        return seq_len

    def targets_per_byte(self, isolate_documents: bool) -> None:
        """Its store counts the bytes of both answers, and a plain loss only scores one."""

    def describe_use(self, name: str, plan: Plan) -> dict[str, Any]:
        use = super().describe_use(name, plan)
        use["samples"] |= {"kind": self.listing.source.kind, "desirable": self.training.desirable_share}
        return use

    def _describe_packing(self, reading: Reading) -> dict[str, Any]:
        """Steps differ in width, so `seq_len` says nothing of how full they are."""
        packing = super()._describe_packing(reading)
        return packing | {"rows": packing["rows"] * self.training.rows_per_sample, "fill": None}


class PreferenceStream(SampleStream):
    _samples: Preferences

    def needed_width(self, starts: Sequence[int], seq_len: int) -> int:
        return int(self._samples.table(seq_len).lengths[self._places(starts)].max())

    def packed(self, starts: Sequence[int], seq_len: int, width: int) -> list[StepRow]:
        samples = self._samples
        return [
            StepRow(
                self._name,
                width,
                tokens,
                read=partial(samples.row, place, is_desirable, seq_len, width),
                origins=partial(self._origins, place),
                given={"sample": samples.number_at(place), "desirable": int(is_desirable)},
            )
            for place in self._places(starts)
            for is_desirable, tokens in samples.row_lengths(place, seq_len).items()
        ]

    def _origins(self, place: int) -> list[Origin]:
        return list(self._samples.origins([place]))

    def _places(self, starts: Sequence[int]) -> list[int]:
        return [place for start in starts for place in self._members(start)]
