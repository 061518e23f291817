"""A token store: a source's tokens and documents in flat files, read by memory map.

Every read is verified against the files' checksums. Where one fails, the store is repaired and read again.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from lehr.data.checksums import CheckedArray, Damaged
from lehr.data.manifest import ANSWERS, DOCUMENTS, TOKENS, Manifest
from lehr.errors import Refusal

# A hub source may have thousands of stores, and a process only so many open files. Each of these takes two.
MAPPED_FILES = 96
ANSWER = 1  # a token's mark in a store of samples; 0 is context
BARRED = 2  # of a turn that is never learnt
UNDESIRABLE = 3  # of an answer to avoid, in a store of preferences
SMALL_STORE_BYTES = 2**23  # one of these takes a millisecond to verify whole, so it is whenever it is found
REPAIR = "repair"  # the folder inside a damaged store in which it is being built again


class Keeper(Protocol):
    def locked(self) -> AbstractContextManager:
        """The sole right to write the store."""

    def rebuild(self, manifest: Manifest, damage: str) -> None: ...


@dataclass(frozen=True, eq=False)
class Store:
    folder: Path
    manifest: Manifest
    file_labels: list[str]
    keeper: Keeper
    whole: "Store | None" = None  # of which this is the beginning

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return self._read(TOKENS, start, stop)

    def answers(self, start: int, stop: int) -> np.ndarray:
        """Each token's mark."""
        return self._read(ANSWERS, start, stop)

    def documents(self, start: int, stop: int) -> np.ndarray:
        return self._read(DOCUMENTS, start, min(stop, self.manifest.documents))

    def documents_with(self, start: int, stop: int) -> np.ndarray:
        """Those that have some of these tokens, after the one before them if there is one."""

        def search() -> np.ndarray:
            # A search through damaged entries ends at one, so only those at its end need be verified.
            documents = _mapped(self.whole or self, DOCUMENTS)
            ends = documents.unchecked["end"]
            found = (bisect_right(ends, start), bisect_right(ends, stop - 1))
            return documents.read(max(0, min(found) - 1), max(found) + 1)

        return self._repaired(search)

    def leading(self, documents: int) -> "Store":
        """With only so many of its first documents."""
        manifest = self.manifest
        if documents >= manifest.documents:
            return self
        tokens = int(self.documents(documents - 1, documents)["end"][0])
        text_bytes = manifest.text_bytes * tokens // manifest.tokens
        manifest = replace(manifest, documents=documents, tokens=tokens, text_bytes=text_bytes)
        return replace(self, manifest=manifest, whole=self.whole or self)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._repaired(lambda: _mapped(self.whole or self, name).read(int(start), int(stop)))

    def _repaired(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        with suppress(Damaged):
            return read()
        with self.keeper.locked():
            _mapped.cache_clear()
            try:
                return read()  # another process may have repaired it meanwhile
            except Damaged as damage:
                self.keeper.rebuild((self.whole or self).manifest, str(damage))
        _mapped.cache_clear()
        try:
            return read()
        except Damaged as damage:
            raise Refusal(
                f"The token store {self.folder} is damaged again right after its repair: {damage}. "
                "Check the disk, or choose another folder with `cache` or LEHR_CACHE."
            ) from None


def is_intact(folder: Path, manifest: Manifest, ends_only: bool = False) -> bool:
    """Reads all of a store, or the last block of each file, and leaves no map of it."""
    try:
        for name, (dtype, count) in manifest.arrays.items():
            array = CheckedArray(folder / name, dtype, count, manifest.tail_checksums.get(name))
            array.read(max(0, count - 1) if ends_only else 0, count)
    except Damaged:
        return False
    return True


@lru_cache(maxsize=MAPPED_FILES)
def _mapped(store: Store, name: str) -> CheckedArray:
    dtype, count = store.manifest.arrays[name]
    return CheckedArray(store.folder / name, dtype, count, store.manifest.tail_checksums.get(name))
