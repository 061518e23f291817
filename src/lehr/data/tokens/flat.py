"""The .bin files with no index: llm.c's shards, Hanse-LM's caches, and bare ids as nanoGPT writes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lehr.data.tokens.file import DAMAGED, Mapped, TokenFile, whole_ids
from lehr.errors import Refusal
from lehr.files import read_json

UINT16 = np.dtype("<u2")
LLMC_HEADER_BYTES = 1024
# Magic → version and type.
LLMC_FORMS: dict[int, tuple[int, np.dtype]] = {20240520: (1, UINT16), 20240801: (7, np.dtype("<u4"))}
PEEKED_IDS = 4096


@dataclass
class HanseFile(TokenFile):
    """Its sources are cut in mid-document, so only the start token tells where each document opens."""

    bos_id: int = 1

    @property
    def has_boundaries(self) -> bool:
        return True

    def starts(self, low: int, high: int) -> np.ndarray:
        return low + np.flatnonzero(self.ids(low, high) == self.bos_id)


def is_llmc(data: Mapped) -> bool:
    return data.size >= 4 and int(data.array("<i4", 1)[0]) in LLMC_FORMS


def open_llmc(data: Mapped) -> TokenFile:
    if data.size < LLMC_HEADER_BYTES:
        raise data.refusal("is an llm.c shard that is truncated within its header")
    magic, version, tokens = data.array("<i4", 3).tolist()
    known, dtype = LLMC_FORMS[magic]
    if version != known:
        raise data.refusal(f"is an llm.c shard of version {version}, where lehr reads {known}")
    if data.size != (size := LLMC_HEADER_BYTES + tokens * dtype.itemsize):
        state = "truncated" if data.size < size else "too long"
        raise data.refusal(
            f"is a {state} llm.c shard: it has {data.size:,} bytes, and its header says {size:,}"
        )
    return TokenFile(data, dtype, tokens, LLMC_HEADER_BYTES)


def hanse_manifest(path: Path) -> dict[str, Any] | None:
    """The .json beside a .bin, unless it is something else, like the text that the ids were made from."""
    manifest = path.with_suffix(".json")
    if not manifest.is_file() or manifest.stat().st_size > 2**20:
        return None
    content = manifest.read_bytes()
    return read_json(manifest) if b'"cache_format_version"' in content or not content else None


def open_hanse(data: Mapped, manifest: dict[str, Any]) -> TokenFile:
    path = data.path.with_suffix(".json")
    if (manifest.get("cache_format_version"), manifest.get("dtype")) != (1, "uint16"):
        raise Refusal(
            f"{path}: lehr reads `cache_format_version` 1 with the token width `dtype: uint16` only."
        )
    for key in ("target_tokens", "written_tokens", "vocab_size", "bos_token_id"):
        if type(value := manifest.get(key)) is not int or not 0 <= value < 2**60:
            raise Refusal(f"{path}: `{key}` is not a count. {DAMAGED}")
    tokens = manifest["target_tokens"]
    if data.size != 2 * tokens or manifest["written_tokens"] != tokens:
        state = "is truncated" if data.size < 2 * tokens else "disagrees with its manifest"
        counts = f"{manifest['written_tokens']:,} of {tokens:,} tokens"
        raise data.refusal(f"{state}: it has {data.size:,} bytes, and {path.name} says {counts} of 2 bytes")
    return HanseFile(data, UINT16, tokens, vocab_size=manifest["vocab_size"], bos_id=manifest["bos_token_id"])


def open_bare(data: Mapped, dtype: np.dtype | None) -> TokenFile:
    dtype = dtype or unstated_type(data)
    return TokenFile(data, dtype, whole_ids(data, dtype))


def unstated_type(data: Mapped) -> np.dtype:
    """uint16, unless every other value is as small as the upper half of a wider id."""
    pairs = data.array(UINT16, min(PEEKED_IDS, data.size // 4 * 2)).reshape(-1, 2)
    if len(pairs) >= 16 and pairs[:, 1].max() < 8 and (pairs[:, 0] >= 8).mean() > 0.25:
        way_out = "Restore its index if it had one, or state the source's `dtype`: uint32, int64 or uint16."
        raise data.refusal("does not say its token width, and its ids look wider than 2 bytes", way_out)
    return UINT16
