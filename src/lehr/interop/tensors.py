"""lehr's tensors under another program's names. Those that get the same name are joined, row after row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.interop.names import Renames, renamed


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Refusal(f"Cannot read {path} as safetensors: {error}. Download or copy it again.") from None


class Names:
    def __init__(self, spec: ModelSpec, renames: Mapping[str, Renames], transposed: str = "") -> None:
        """`renames` has a list for each kind of mixer, and under "" one for all, which is applied last.

        `transposed` is a pattern of the other program's matrices that are [inputs, outputs].
        """
        self.parameters, kinds = spec.parameters(), spec.layer_kinds
        self.parts: dict[str, list[str]] = defaultdict(list)
        for name in self.parameters:
            own = renames.get(kinds[int(name.split(".")[1])], ()) if name.startswith("blocks.") else ()
            self.parts[renamed(name, [*own, *renames.get("", ())])].append(name)
        self._transposed = {key for key in self.parts if transposed and re.search(transposed, key)}

    def join(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        joined = {}
        for key, names in self.parts.items():
            if parts := [weights[name].detach().cpu() for name in names if name in weights]:
                joined[key] = self._turned(key, torch.cat(parts) if len(parts) > 1 else parts[0]).contiguous()
        return joined

    def check(self, paths: Iterable[Path]) -> dict[str, Path]:
        """From the headers alone, refuses a missing or misshapen tensor. Returns the file of every key."""
        found = {}
        for path in paths:
            with reading(path) as file:
                for key in file.keys():  # noqa: SIM118, not a mapping
                    found[key], shape = path, tuple(file.get_slice(key).get_shape())
                    if key in self.parts and shape != self._shape(key):
                        raise Refusal(
                            f"{path}: `{key}` is {shape}; config.json says {self._shape(key)}. "
                            "Use the config and tokenizer that these weights were trained with."
                        )
        for key in (key for key in self.parts if key not in found):
            place = next(iter(found.values()), "The file")
            raise Refusal(
                f"{place} lacks the tensor `{key}`. Check the config, or download or copy it again."
            )
        return found

    def read(self, found: Mapping[str, Path]) -> Iterator[tuple[str, Tensor]]:
        """Under lehr's names, a file at a time."""
        for path in dict.fromkeys(found.values()):
            with reading(path) as file:
                for key, names in self.parts.items():
                    if found[key] == path:
                        rows = [self.parameters[name].shape[0] for name in names]
                        yield from zip(
                            names, self._turned(key, file.get_tensor(key)).split(rows), strict=True
                        )

    def _shape(self, key: str) -> tuple[int, ...]:
        shapes = [self.parameters[name].shape for name in self.parts[key]]
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if key in self._transposed else shape

    def _turned(self, key: str, tensor: Tensor) -> Tensor:
        return tensor.T if key in self._transposed else tensor
