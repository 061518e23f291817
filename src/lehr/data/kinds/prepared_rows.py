"""Rows that come with their ids and labels, from a file of batches or from a program."""

from dataclasses import dataclass
from typing import Any

from lehr.config.refusals import about
from lehr.config.sources import ID_KEYS
from lehr.data.kinds.ids import fingerprint_of_ids
from lehr.data.kinds.samples import SampleData
from lehr.data.prepared_rows import Rows
from lehr.data.source import Listing, Opening, SourceData, describe_counts


@dataclass(frozen=True, kw_only=True)
class ListedRows(Listing):
    rows: Rows

    def __post_init__(self) -> None:
        idle_keys = (*ID_KEYS, "shuffle_window", "tokens_per_pass")
        self.source.refuse_keys(idle_keys, "has no effect on prepared rows", self.key)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of_ids(self.rows.fingerprint, self.source)

    @property
    def estimated_tokens(self) -> int:
        training, _ = self.rows.split(self.holdout_buckets, seed=None)
        return training.tokens

    def open(self, opening: Opening) -> SourceData:
        with about(self.key):
            self.rows.check(opening.table_size)
        training, held_out = self.rows.split(self.holdout_buckets, self.source.order_seed(opening.seed))
        return RowData(self, training, held_out)


@dataclass(frozen=True)
class RowData(SampleData):
    def describe(self) -> dict[str, Any]:
        return describe_counts(
            documents=len(self.training) + len(self.held_out),
            tokens=self.training.tokens + self.held_out.tokens,
            held_out_tokens=self.held_out.tokens,
        )
