"""Safetensors files that hold lehr's parameters under another program's names.

Throughout, a `name` is lehr's and a `key` is the other program's.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.sharding import Shard
from lehr.errors import Refusal
from lehr.files import explaining_map
from lehr.formats import four_bit
from lehr.formats.hf_files import INDEX, weight_files
from lehr.formats.names import EACH_EXPERT, Naming, matches, renamed

_LAYER = re.compile(r"blocks\.(\d+)\.")


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    try:
        with explaining_map(path):
            opened = safe_open(path, "pt")
        with opened as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Refusal(f"Cannot read {path} as safetensors: {error}. Download or copy it again.") from None


class Names:
    """A naming, applied to one model."""

    def __init__(self, spec: ModelSpec, naming: Naming) -> None:
        self._spec = spec
        self._naming = naming
        self._own = spec.parameters()
        self.parameters = self._own | naming.padded(spec)  # as they are stored
        self.parts: dict[str, list[str]] = {}  # the names that each key holds
        self.expert_of: dict[str, int] = {}  # for the keys that hold one matrix of a stack
        self._keys: dict[str, list[str]] = {}  # by name
        for name, parameter in self.parameters.items():
            keys = [self._key_of(name)]
            if EACH_EXPERT in keys[0] and parameter.is_stack:
                keys = [keys[0].replace(EACH_EXPERT, str(expert)) for expert in range(parameter.shape[0])]
                self.expert_of |= {key: expert for expert, key in enumerate(keys)}
            self._keys[name] = keys
            for key in keys:
                self.parts.setdefault(key, []).append(name)

    @classmethod
    def as_found(cls, spec: ModelSpec, naming: Naming, keys: Collection[str]) -> "Names":
        """With each variant of the naming under which more of the parameters are among `keys`."""
        best = cls(spec, naming)
        for variant in naming.variants:
            trial = cls(spec, best._naming.with_variants(variant))
            best = max(best, trial, key=lambda names: names._count_among(keys))
        return best

    def _count_among(self, keys: Collection[str]) -> int:
        return sum(any(key in keys for key in own) for own in self._keys.values())

    def _key_of(self, name: str) -> str:
        if self._naming.mixer_renames and (mixer := self._mixer_of(name)):
            name = renamed(name, self._naming.mixer_renames.get(mixer.kind, ()))
        return renamed(name, self._naming.renames)

    def _mixer_of(self, name: str) -> Any:
        layer = _LAYER.match(name)
        return self._spec.block(int(layer[1])).mixer if layer else None

    def shape(self, key: str) -> tuple[int, ...]:
        shapes = self._shapes(key)
        shape = shapes[0]
        if len(shapes) > 1:
            rows = self._row_axis(key)
            shape = (*shape[:rows], sum(part[rows] for part in shapes), *shape[rows + 1 :])
        return shape[::-1] if matches(self._naming.transposed, key) else shape

    def _shapes(self, key: str) -> list[tuple[int, ...]]:
        """Of its parts."""
        shapes = [self.parameters[name].shape for name in self.parts[key]]
        return [shape[1:] for shape in shapes] if key in self.expert_of else shapes

    def _row_axis(self, key: str) -> int:
        return 1 if self.parameters[self.parts[key][0]].is_stack and key not in self.expert_of else 0

    def is_padded(self, key: str) -> bool:
        return any(self.parameters[name] is not self._own.get(name) for name in self.parts[key])

    def join(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        present = (key for key, names in self.parts.items() if any(name in weights for name in names))
        return {key: self.joined(key, weights) for key in present}

    def joined(self, key: str, weights: Mapping[str, Tensor]) -> Tensor:
        present = (name for name in self.parts[key] if name in weights or name not in self._own)
        parts = [self._part(key, name, weights) for name in present]
        tensor = parts[0]
        if len(parts) > 1:
            rows = self._row_axis(key)
            grouped = [part.unflatten(rows, (self._groups(key), -1)) for part in parts]
            tensor = torch.cat(grouped, rows + 1).flatten(rows, rows + 1)
        return self._transposed(key, tensor).contiguous()

    def _part(self, key: str, name: str, weights: Mapping[str, Tensor]) -> Tensor:
        shape = self.parameters[name].shape
        if name not in self._own:
            return torch.zeros(shape)
        tensor = weights[name].detach()
        if key in self.expert_of:
            return tensor[self.expert_of[key]].cpu()
        if not self.is_padded(key):
            return tensor.cpu()
        padded = torch.zeros(shape, dtype=tensor.dtype)
        padded[self._unpadded(name)] = tensor
        return padded

    def _unpadded(self, name: str) -> Shard:
        return tuple(slice(size) for size in self._own[name].shape)

    def split(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The inverse of `joined`. So of a stack it may give one expert's matrix."""
        names = self.parts[key]
        parts = [self._transposed(key, tensor)]
        if len(names) > 1:
            rows = self._row_axis(key)
            groups = self._groups(key)
            sizes = [shape[rows] // groups for shape in self._shapes(key)]
            grouped = parts[0].unflatten(rows, (groups, -1)).split(sizes, rows + 1)
            parts = [part.flatten(rows, rows + 1) for part in grouped]
        for name, part in zip(names, parts, strict=True):
            if name in self._own:
                yield name, part[self._unpadded(name)] if self.is_padded(key) else part

    def _groups(self, key: str) -> int:
        """Of a fused tensor's rows. In each group, all parts have their turn."""
        return self._mixer_of(self.parts[key][0]).heads if matches(self._naming.fused_by_head, key) else 1

    def _transposed(self, key: str, tensor: Tensor) -> Tensor:
        return tensor.T if matches(self._naming.transposed, key) else tensor

    def check(self, paths: Iterable[Path]) -> dict[str, Path]:
        """From the headers alone, refuses a missing or misshapen tensor. Returns the file of every key."""
        files = {}
        for path in paths:
            for key, shape in shapes_in(path).items():
                files[key] = path
                if key in self.parts and shape != self.shape(key):
                    raise misshapen(path, key, shape, self.shape(key))
        if missing := [key for key in self.parts if key not in files]:
            raise absent(next(iter(files.values()), "The file"), missing[0])
        return files

    def read(self, files: Mapping[str, Path]) -> Iterator[tuple[str, Tensor]]:
        """Under lehr's names."""
        return ((name, self.read_one(files, name)) for name in self._own)

    def read_one(self, files: Mapping[str, Path], name: str, shard: Shard = ()) -> Tensor:
        """Of a stack, only the experts in `shard` are read."""

        def part_in(key: str) -> Tensor:
            return dict(self.split(key, tensor_in(files[key], key)))[name]

        keys = self._keys[name]
        if keys[0] not in self.expert_of:
            return part_in(keys[0])[shard]
        wanted = keys[shard[0]] if shard else keys
        first = part_in((wanted or keys)[0])[shard[1:]]  # a rank may have none
        stack = first.new_empty(len(wanted), *first.shape)
        for place, key in enumerate(wanted):
            stack[place] = part_in(key)[shard[1:]]
        return stack


def misshapen(place: Path, key: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> Refusal:
    return Refusal(
        f"{place}: `{key}` is {stored}; config.json says {expected}. "
        "Use the config and tokenizer that these weights were trained with."
    )


def absent(place: Path | str, key: str) -> Refusal:
    return Refusal(f"{place} lacks the tensor `{key}`. Check the config, or download or copy it again.")


def misplaced(place: Path, key: str) -> Refusal:
    return Refusal(f"{place} holds `{key}`, for which config.json has no place.")


def tensor_in(path: Path, key: str) -> Tensor:
    """The file is opened anew for each, so that what has been read leaves memory."""
    with reading(path) as file:
        tensor = file.get_tensor(key)
        state = _four_bit_state(path, file, key)
    return four_bit.dequantized(tensor, state, path, key) if state else tensor


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    """Of the tensors that `tensor_in` gives."""
    shapes = {}
    with reading(path) as file:
        for key in filterfalse(four_bit.STATE_KEY.fullmatch, file.keys()):
            state = _four_bit_state(path, file, key)
            shapes[key] = (
                four_bit.shape_of(state, path, key) if state else tuple(file.get_slice(key).get_shape())
            )
    return shapes


def four_bit_keys(paths: Iterable[Path]) -> set[str]:
    packed: set[str] = set()
    for path in paths:
        with reading(path) as file:
            packed |= four_bit.packed_among(file.keys())
    return packed


def nf4_keys(paths: Iterable[Path]) -> set[str]:
    """Those in 4 bits whose blocks and levels are lehr's own."""
    found: set[str] = set()
    for path in paths:
        with reading(path) as file:
            keys = file.keys()
            found |= {key for key in keys if four_bit.is_as_lehr_holds(_four_bit_state(path, file, key))}
    return found


def _four_bit_state(path: Path, file: Any, key: str) -> four_bit.State:
    """Empty for a plain tensor. `file` is `path`, opened."""
    if file.get_slice(key).get_shape()[1:] != [1]:
        return {}
    state = _state_in(file, key)
    if not four_bit.is_complete(state) and (path.parent / INDEX).is_file():
        for other in weight_files(path.parent):
            with reading(other) as other_file:
                state |= _state_in(other_file, key)
    return state


def _state_in(file: Any, key: str) -> dict[str, Tensor]:
    state = {}
    for end in four_bit.STATE_ENDS:
        with suppress(SafetensorError):  # cheaper than listing a file's keys for each of them
            state[end] = file.get_tensor(f"{key}.{end}")
    return state
