"""Safetensors files that hold whole tensors or boxes of them, read as any other box.

A file's metadata has, under a tensor's name, where its box starts. Without that, it is the whole tensor.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from lehr.config.sharding import Box, extent
from lehr.errors import Refusal
from lehr.files import explaining_map

if TYPE_CHECKING:
    from torch import Tensor


def origins(names: Iterable[str], boxes: Mapping[str, Box]) -> dict[str, str]:
    """The metadata of a file with these tensors."""
    return {name: json.dumps([side.start for side in boxes[name]]) for name in names if name in boxes}


class Boxes:
    def __init__(self, paths: list[Path]) -> None:
        self._folder = paths[0].parent
        self._stored: dict[str, list[tuple[Path, Box]]] = defaultdict(list)
        for path in paths:
            with explaining_map(path), safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                for name in file.keys():  # noqa: SIM118, not a mapping
                    shape = file.get_slice(name).get_shape()
                    origin = json.loads(metadata[name]) if name in metadata else [0] * len(shape)
                    box = tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))
                    self._stored[name].append((path, box))

    def read(self, name: str, into: "Tensor", box: Box | None = None) -> "Tensor":
        """Fills `into` with that box, or with the whole tensor. No file stays mapped into memory."""
        wanted, filled = box or tuple(slice(0, size) for size in into.shape), 0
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
            raise Refusal(
                f"{self._folder} does not hold all of `{name}`. Move it away to use an earlier one."
            )
        return into


def _within(inner: Box, outer: Box) -> Box:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(side.start - around.start, side.stop - around.start) for side, around in pairs)
