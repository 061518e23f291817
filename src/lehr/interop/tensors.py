"""lehr's tensors under another program's names. Those that get the same name are joined, row after row."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lehr.config import ModelSpec
from lehr.errors import Refusal

Renames = Sequence[tuple[str, str]]

# The published Mamba's names, which transformers and hermes share but for `a_log` and `skip`.
MAMBA: Renames = (
    (r"\.mixer\.[xz]\.", ".mixer.in_proj."),
    (r"\.mixer\.(dt_in|b|c)\.", ".mixer.x_proj."),
    (r"\.mixer\.conv_", ".mixer.conv1d."),
    (r"\.mixer\.dt_out\.", ".mixer.dt_proj."),
    (r"\.mixer\.dt_bias", ".mixer.dt_proj.bias"),
    (r"\.mixer\.out\.", ".mixer.out_proj."),
)


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Refusal(f"Cannot read {path} as safetensors: {error}. Download or copy it again.") from None


class Names:
    def __init__(self, spec: ModelSpec, renames: Mapping[str, Renames]) -> None:
        """`renames` has a list for each kind of mixer, and under "" one for all, which is applied last."""
        self.parameters, kinds = spec.parameters(), spec.layer_kinds
        self.parts: dict[str, list[str]] = defaultdict(list)
        for name in self.parameters:
            own = renames.get(kinds[int(name.split(".")[1])], ()) if name.startswith("blocks.") else ()
            self.parts[renamed(name, [*own, *renames.get("", ())])].append(name)

    def shape(self, key: str) -> tuple[int, ...]:
        shapes = [self.parameters[name].shape for name in self.parts[key]]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def join(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = {key: names for key, names in self.parts.items() if names[0] in weights}
        parts = {key: [weights[name].detach().cpu() for name in names] for key, names in given.items()}
        return {key: torch.cat(tensors) if len(tensors) > 1 else tensors[0] for key, tensors in parts.items()}

    def split(self, key: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        rows = [self.parameters[name].shape[0] for name in self.parts[key]]
        return zip(self.parts[key], tensor.split(rows), strict=True)

    def check(self, paths: Iterable[Path], shape_of: Callable[[str], tuple[int, ...]]) -> dict[str, Path]:
        """From the headers alone, refuses a missing or misshapen tensor. Returns the file of every key."""
        found = {}
        for path in paths:
            with reading(path) as file:
                for key in file.keys():  # noqa: SIM118, not a mapping
                    found[key], shape = path, tuple(file.get_slice(key).get_shape())
                    if key in self.parts and shape != shape_of(key):
                        raise Refusal(
                            f"{path}: `{key}` is {shape}; config.json says {shape_of(key)}. "
                            "Use the config and tokenizer that these weights were trained with."
                        )
        for key in (key for key in self.parts if key not in found):
            place = next(iter(found.values()), "The file")
            raise Refusal(
                f"{place} lacks the tensor `{key}`. Check the config, or download or copy it again."
            )
        return found
