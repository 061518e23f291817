"""A reference model's log-probabilities of answers, as a run folder keeps them.

Each is found by a hash of its row's tokens and targets. So other data, another template or another cut finds
none, and neither the layout nor the order of the samples matters.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from xxhash import xxh3_64_intdigest, xxh3_128

from lehr.checkpoint.seals import CHANGED, CHECKSUM, GARBLED
from lehr.data.batch import Batch
from lehr.files import check_format, writing_file
from lehr.values import IGNORED

FORMAT = 1


class Damaged(Exception):
    """Its text says how."""


def row_keys(batch: Batch) -> np.ndarray:
    """Up to each row's last target, so that the padding does not count."""
    ends = ((batch.labels != IGNORED) * np.arange(1, batch.labels.shape[1] + 1)).max(1)
    both = np.stack([batch.input_ids, batch.labels], 2).astype("<i8")
    return np.array([xxh3_64_intdigest(row[:end]) for row, end in zip(both, ends, strict=True)], np.uint64)


class ReferenceValues:
    def __init__(self, weights: str, settings: str) -> None:
        """The hashes of the reference's weights, and of all else that decides what they compute."""
        self.weights = weights
        self.settings = settings
        self._keys = np.zeros(0, np.uint64)  # sorted
        self._values = np.zeros(0, np.float32)
        self._unsaved: dict[int, float] = {}

    @classmethod
    def read(cls, path: Path) -> "ReferenceValues":
        try:
            with safe_open(path, "np") as file:
                notes = json.loads(file.metadata()["lehr"])
                arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
            checksum = notes.pop(CHECKSUM)
        except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(GARBLED) from None
        if checksum != _checksum(notes, arrays):
            raise Damaged(CHANGED)
        check_format(path, notes, FORMAT)
        values = cls(notes["weights"], notes["settings"])
        values._keys = arrays["rows"]
        values._values = arrays["log_probabilities"]
        return values

    def find(self, keys: np.ndarray) -> np.ndarray:
        """NaN for a row that has none."""
        found = np.array([self._unsaved.get(key, np.nan) for key in keys.tolist()], np.float32)
        if not len(self._keys):
            return found
        places = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[places] == keys, self._values[places], found)

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        """A row keeps its first value, which steps may have used."""
        is_new = np.isnan(self.find(keys))
        for key, value in zip(keys[is_new].tolist(), values[is_new].tolist(), strict=True):
            self._unsaved.setdefault(key, value)

    def commit(self, path: Path | None) -> None:
        """Sorts the new values in and, if there were any, replaces that file as a whole."""
        if not self._unsaved:
            return
        keys = np.r_[self._keys, np.fromiter(self._unsaved, np.uint64)]
        order = keys.argsort(kind="stable")
        self._keys = keys[order]
        self._values = np.r_[self._values, np.fromiter(self._unsaved.values(), np.float32)][order]
        self._unsaved = {}
        if path:
            arrays = {"rows": self._keys, "log_probabilities": self._values}
            notes = {"format": FORMAT, "weights": self.weights, "settings": self.settings}
            sealed = json.dumps(notes | {CHECKSUM: _checksum(notes, arrays)})
            path.parent.mkdir(exist_ok=True)
            with writing_file(path) as partial:
                partial.write_bytes(save(arrays, {"lehr": sealed}))


def _checksum(notes: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxh3_128(json.dumps(notes).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
