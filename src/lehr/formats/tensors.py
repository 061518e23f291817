"""lehr's tensors under another program's names. Those that get the same name are joined, row after row."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.files import explaining_map
from lehr.formats.names import Renames, renamed

_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    try:
        with explaining_map(path):
            opened = safe_open(path, "pt")
        with opened as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Refusal(f"Cannot read {path} as safetensors: {error}. Download or copy it again.") from None


def write_in_turn(path: Path, outline: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
    """A safetensors file of tensors like the outline's, one in memory at a time. The library needs all."""
    keys = sorted(outline, key=lambda key: -outline[key].itemsize)  # so each is aligned
    header, end = dict[str, Any](__metadata__={"format": "pt"}), 0
    for key in keys:
        start, end, like = end, end + outline[key].nbytes, outline[key]
        header[key] = {"dtype": _TYPES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            file.write(fetch(key).flatten().view(torch.uint8).numpy().data)


class Names:
    def __init__(self, spec: ModelSpec, renames: Mapping[str, Renames], transposed: str = "") -> None:
        """`renames` has a list for each kind of mixer, and under "" one for all, which is applied last.

        `transposed` is a pattern of the other program's matrices that are [inputs, outputs].
        """
        self.parameters, kinds = spec.parameters(), spec.layer_kinds
        self.parts: dict[str, list[str]] = defaultdict(list)
        self._groups: dict[str, int] = {}  # of rows, in each of which all parts have their turn
        for name in self.parameters:
            own = renames.get(kinds[int(name.split(".")[1])], ()) if name.startswith("blocks.") else ()
            self.parts[key := renamed(name, [*own, *renames.get("", ())])].append(name)
            if (
                ".mixer.gate." in name and len(self.parts[key]) > 1
            ):  # each head's query is followed by its gate
                self._groups[key] = spec.block(int(name.split(".")[1])).mixer.independent_parts(0)[0]
        self._transposed = {key for key in self.parts if transposed and re.search(transposed, key)}

    def join(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        present = (key for key, names in self.parts.items() if any(name in weights for name in names))
        return {key: self.joined(key, weights) for key in present}

    def joined(self, key: str, weights: Mapping[str, Tensor]) -> Tensor:
        parts = [weights[name].detach().cpu() for name in self.parts[key] if name in weights]
        if len(parts) > 1:
            grouped = [part.unflatten(0, (self._groups.get(key, 1), -1)) for part in parts]
            parts = [torch.cat(grouped, 1).flatten(0, 1)]
        return self._turned(key, parts[0]).contiguous()

    def split(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The inverse of `joined`."""
        names, groups = self.parts[key], self._groups.get(key, 1)
        rows = [self.parameters[name].shape[0] // groups for name in names]
        parts = self._turned(key, tensor).unflatten(0, (groups, -1)).split(rows, 1)
        return zip(names, (part.flatten(0, 1) for part in parts), strict=True)

    def check(self, paths: Iterable[Path]) -> dict[str, Path]:
        """From the headers alone, refuses a missing or misshapen tensor. Returns the file of every key."""
        found = {}
        for path in paths:
            with reading(path) as file:
                for key in file.keys():  # noqa: SIM118, not a mapping
                    found[key], shape = path, tuple(file.get_slice(key).get_shape())
                    if key in self.parts and shape != self.shape(key):
                        raise Refusal(
                            f"{path}: `{key}` is {shape}; config.json says {self.shape(key)}. "
                            "Use the config and tokenizer that these weights were trained with."
                        )
        for key in (key for key in self.parts if key not in found):
            place = next(iter(found.values()), "The file")
            raise Refusal(
                f"{place} lacks the tensor `{key}`. Check the config, or download or copy it again."
            )
        return found

    def read(self, found: Mapping[str, Path]) -> Iterator[tuple[str, Tensor]]:
        """Under lehr's names. A file is opened anew for each, so that what has been read leaves memory."""
        for key in self.parts:
            with reading(found[key]) as file:
                yield from self.split(key, file.get_tensor(key))

    def shape(self, key: str) -> tuple[int, ...]:
        shapes = [self.parameters[name].shape for name in self.parts[key]]
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if key in self._transposed else shape

    def _turned(self, key: str, tensor: Tensor) -> Tensor:
        return tensor.T if key in self._transposed else tensor
