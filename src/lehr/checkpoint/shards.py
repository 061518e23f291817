"""Safetensors files that hold whole tensors or shards of them, written and read one tensor at a time.

A file's metadata has, under a tensor's name, where its shard starts. Without that, it is the whole tensor.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from lehr.config.sharding import Shard, extent
from lehr.errors import Refusal
from lehr.files import explaining_map

if TYPE_CHECKING:
    from torch import Tensor, dtype

PIECE = 2**22  # values


def origins(names: Iterable[str], shards: Mapping[str, Shard]) -> dict[str, str]:
    """The metadata of a file with these tensors."""
    return {name: json.dumps([side.start for side in shards[name]]) for name in names if name in shards}


def write_in_turn(
    path: Path,
    outline: Mapping[str, "Tensor"],
    fetch: Callable[[str], "Tensor"],
    metadata: Mapping[str, str] | None = None,
    share: Sequence[str] | None = None,
) -> None:
    """A file of tensors like the outline's, from any device. The library needs all in main memory at once.

    With a `share` of the keys, other processes write the rest into the same new file, in any order.
    """
    keys = sorted(outline, key=lambda key: -outline[key].itemsize)  # so each is aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata or {"format": "pt"})}
    start = 0
    for key in keys:
        like = outline[key]
        end = start + like.nbytes
        header[key] = {"dtype": _name_of(like.dtype), "shape": like.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if share is not None:
        path.touch()
    with path.open("wb" if share is None else "r+b") as file:
        if share is None or keys[0] in share:
            file.write(len(text).to_bytes(8, "little") + text)
        for key in keys if share is None else share:
            file.seek(8 + len(text) + header[key]["data_offsets"][0])
            file.writelines(_bytes_of(piece, outline[key].dtype) for piece in pieces(fetch(key)))


def pieces(tensor: "Tensor") -> tuple["Tensor", ...]:
    """Its values in order, so few at a time that a copy of them takes little memory."""
    return tensor.detach().flatten().split(PIECE)


def _bytes_of(tensor: "Tensor", kind: "dtype") -> memoryview:
    import torch

    values = tensor.cpu().to(kind).contiguous()
    flat = values.as_strided([values.numel()], [1])  # a single value counts as contiguous with any stride
    return flat.view(torch.uint8).numpy().data


@cache
def _name_of(kind: "dtype") -> str:
    """As the library writes it."""
    import torch
    from safetensors import deserialize
    from safetensors.torch import save

    ((_, stored),) = deserialize(save({"sample": torch.zeros(1, dtype=kind, device="cpu")}))
    return stored["dtype"]


class StoredTensors:
    def __init__(self, paths: list[Path]) -> None:
        self._folder = paths[0].parent
        self._stored: dict[str, list[tuple[Path, Shard]]] = defaultdict(list)
        for path in paths:
            with explaining_map(path), safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                for name in file.keys():  # noqa: SIM118, not a mapping
                    shape = file.get_slice(name).get_shape()
                    origin = json.loads(metadata[name]) if name in metadata else [0] * len(shape)
                    shard = tuple(
                        slice(start, start + size) for start, size in zip(origin, shape, strict=True)
                    )
                    self._stored[name].append((path, shard))

    def __contains__(self, name: str) -> bool:
        return bool(self._stored.get(name))

    def read(self, name: str, into: "Tensor", shard: Shard | None = None) -> "Tensor":
        """Fills `into` with that shard, or with the whole tensor. No file stays mapped into memory."""
        wanted = shard or tuple(slice(0, size) for size in into.shape)
        filled = 0
        for path, stored in self._stored[name]:
            both = tuple(
                slice(max(one.start, other.start), min(one.stop, other.stop))
                for one, other in zip(wanted, stored, strict=True)
            )
            if all(size > 0 for size in extent(both)):
                with explaining_map(path), safe_open(path, "pt") as file:
                    into[_within(both, wanted)] = file.get_tensor(name)[_within(both, stored)]
                filled += math.prod(extent(both))
        if filled != into.numel():
            raise self._lack(name)
        return into

    def whole(self, name: str) -> "Tensor":
        """One that is not stored in shards, with the shape and type that it has there."""
        if not self._stored[name]:
            raise self._lack(name)
        path, _ = self._stored[name][0]
        with explaining_map(path), safe_open(path, "pt") as file:
            return file.get_tensor(name).clone()

    def _lack(self, name: str) -> Refusal:
        return Refusal(f"{self._folder} does not hold all of `{name}`. Move it away to use an earlier one.")


def _within(inner: Shard, outer: Shard) -> Shard:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(side.start - around.start, side.stop - around.start) for side, around in pairs)
