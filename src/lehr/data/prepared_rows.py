"""Rows that come with their ids and labels. Each stays a row of its own, and none is cut or left out."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lehr.config.chat import Chat
from lehr.config.run import HOLDOUT_BUCKETS
from lehr.data.samples import SAMPLE, Piece, Samples, Table
from lehr.data.selection import Origin
from lehr.data.stream import Tokens
from lehr.data.tokens.sets import check_ids
from lehr.errors import Refusal
from lehr.values import IGNORED

_VISION_KEYS = (
    "pixel_values",
    "pixel_values_videos",
    "image_grid_thw",
    "video_grid_thw",
    "mm_token_type_ids",
)
_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "num_items_in_batch")


class PreparedRow(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray  # in line with the ids, as transformers has them


def check_keys(fields: Mapping[Any, Any], place: str) -> None:
    for key, value in fields.items():
        if key in _KEYS or value is None:
            continue
        if key in _VISION_KEYS:
            raise Refusal(f"{place} has `{key}`, which is vision data. lehr trains on text only.")
        raise Refusal(f"{place} has `{key!s:.80}`, which lehr cannot use. Keep only {', '.join(_KEYS)}.")


def prepared_row(item: Any, place: str) -> PreparedRow:
    """From ids, or from a mapping with transformers' keys. Padding is taken off."""
    fields = item if isinstance(item, Mapping) else {"input_ids": item}
    check_keys(fields, place)
    try:
        arrays = {key: np.asarray(fields[key]) for key in _KEYS[:4] if fields.get(key) is not None}
    except (ValueError, TypeError, RuntimeError):
        arrays = {}
    if (ids := arrays.get("input_ids")) is None or ids.ndim != 1 or not len(ids):
        raise Refusal(f"{place} has no `input_ids` that are one row of ids. Check how it was made.")
    for key, array in arrays.items():
        fits = array.shape == ids.shape or (key == "position_ids" and array.shape[1:] == ids.shape)
        if not fits or array.dtype.kind not in ("iubf" if key == "attention_mask" else "iu"):
            raise Refusal(f"{place}: `{key}` is not {len(ids)} whole numbers. Check how it was made.")
    real = np.flatnonzero(arrays["attention_mask"]) if "attention_mask" in arrays else np.arange(len(ids))
    span = slice(real[0], real[-1] + 1) if len(real) else slice(0, 1)
    if len(real) not in (0, span.stop - span.start):
        raise Refusal(f"{place}: `attention_mask` has gaps, and lehr takes padding only at a row's ends.")
    if "position_ids" in arrays and (np.diff(arrays["position_ids"][..., span]) != 1).any():
        raise Refusal(
            f"{place}: `position_ids` do not count up one by one. Give each sample a row of its own."
        )
    return PreparedRow(ids[span], arrays.get("labels", ids)[span])


class PreparedRows(Samples):
    packs = False

    def __init__(self, rows: "Rows", index: np.ndarray, seed: int | None) -> None:
        super().__init__([], index[:0], Chat(overlong="refuse"), 0, seed)
        self._rows = rows
        self.index = index

    def table(self, seq_len: int, alone: bool = True) -> Table:
        if (seq_len, True) not in self._tables:
            lengths = self.index["length"] * (self.index["length"] <= seq_len)
            rows = [[sample] for sample in np.flatnonzero(lengths).tolist()]
            self._tables[seq_len, True] = Table(rows, int(lengths.sum()), len(self) - len(rows), 0, lengths)
        return self._tables[seq_len, True]

    def check_overlong(self, seq_len: int, alone: bool) -> None:
        table = self.table(seq_len)
        if table.overlong:
            problem = self._overlong_problem(table, seq_len)
            raise Refusal(f"{problem}, and prepared rows are never cut. Raise `seq_len`.")

    def gathered(self, pieces: Sequence[Piece], seq_len: int, width: int) -> Tokens:
        """It needs no isolation, since its padding follows all that counts."""
        inputs, targets, _, ends, real = super().gathered(pieces, seq_len, width)
        return Tokens(inputs, targets, np.arange(width) == 0, ends, real)

    def origins(self, samples: Sequence[int]) -> Iterator[Origin]:
        return (self._rows.origin(number) for number in self.index["document"][list(samples)].tolist())

    def _pair(self, piece: Piece, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        row = self._rows[int(self.index["document"][piece.sample])]
        return row.ids, np.append(row.labels[1:].astype(np.int64), IGNORED)


class Rows:
    """Sequences of items under their names. Each item is read at the start, and again when it is due."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._places = [(name, number) for name, items in named.items() for number in range(len(items))]
        self._named = named
        self.index = np.zeros(len(self._places), SAMPLE)
        digest = hashlib.sha256()
        self._extremes = np.zeros((len(self._places), 2), np.int64)
        for number in range(len(self._places)):
            ids, labels = (array.astype("<i8") for array in self[number])
            used = np.concatenate([ids, labels[labels != IGNORED]])
            self.index[number] = 0, number, 0, len(ids), (labels[1:] != IGNORED).sum()
            self._extremes[number] = used.min(), used.max()
            digest.update(len(ids).to_bytes(8) + ids.tobytes() + labels.tobytes())
        self.fingerprint = digest.hexdigest()
        if not self.index["targets"].any():
            raise Refusal(f"{next(iter(named))} has no row with a target, so there is nothing to learn.")

    def __getitem__(self, number: int) -> PreparedRow:
        name, place = self._places[number]
        return prepared_row(self._named[name][place], f"{name}, row {place + 1}")

    def origin(self, number: int) -> Origin:
        name, place = self._places[number]
        return Origin(name, place + 1)

    def check(self, vocab_size: int) -> None:
        for number in np.flatnonzero((self._extremes[:, 0] < 0) | (self._extremes[:, 1] >= vocab_size))[:1]:
            row = self[number]
            origin = self.origin(number)
            check_ids(row.ids, vocab_size, f"{origin.file}, row {origin.line},")
            labels = np.where(row.labels == IGNORED, 0, row.labels)
            check_ids(labels, vocab_size, f"{origin.file}, in the labels of row {origin.line},")

    def split(self, buckets: int, seed: int | None) -> tuple[PreparedRows, PreparedRows]:
        """Those to train on, and evenly spaced ones that are held out."""
        held = np.diff(np.arange(len(self.index) + 1) * buckets // HOLDOUT_BUCKETS) > 0
        return PreparedRows(self, self.index[~held], seed), PreparedRows(self, self.index[held], seed)
