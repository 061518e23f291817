"""The tensors of a model that transformers computes, between its files and its modules.

transformers renames and fuses them, and would hold them all to do so. Here it gets some layers at a time.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lehr.errors import Refusal
from lehr.formats.hf_files import warn_of_adapter, weight_files
from lehr.formats.tensors import (
    absent,
    four_bit_keys,
    misplaced,
    misshapen,
    nf4_keys,
    reading,
    shapes_in,
    tensor_in,
)
from lehr.model.general import library
from lehr.model.general.stand_in import in_any_layer
from lehr.model.lazy_weights import LazyWeights
from lehr.model.network import distinct_weights
from lehr.spec.general import Config, GeneralSpec, config_of
from lehr.spec.parameters import Parameters

log = logging.getLogger(__name__)

# Each turn of reading builds the model anew, so there are about so many at most, of at least so many bytes.
MOST_TURNS = 16
TURN_BYTES = 2**27
_LAYER = re.compile(r".*?(^|\.)\d+\.")


def by_layer(keys: Iterable[str]) -> list[list[str]]:
    """First those outside of any layer, which may be tied. No conversion reaches across these lists."""
    layers: dict[str, list[str]] = {"": []}
    for key in keys:
        layer = _LAYER.match(key)
        layers.setdefault(layer[0] if layer else "", []).append(key)
    return list(layers.values())


class GeneralWeights(LazyWeights):
    """A folder's tensors under the module's names. A missing, surplus or misshapen one is refused at once."""

    _names: Parameters

    def __init__(self, folder: Path, spec: GeneralSpec) -> None:
        self._folder = folder
        self._spec = spec
        self._names = spec.parameters()
        self._packed = four_bit_keys(weight_files(folder))
        self._turned = self._packed & _conv1d_keys(spec) if self._packed else set()
        self._outline = self._outlined()
        types = {x.dtype for x in self._outline.values() if x.is_floating_point()}
        if any(dtype.itemsize == 1 for dtype in types):
            raise Refusal(f"{folder} has quantized weights. Choose a model in 16 or 32 bits.")
        self._dtype = types.pop() if len(types) == 1 else torch.float32
        self._unread = _turns(self._outline)
        self._turn_of: dict[str, set[str]] = {}  # by name, as far as it is known
        self._at_hand: dict[str, Tensor] = {}
        self._found: set[str] = set()  # the module's distinct weights
        _check_report(folder, self._read(self._unread.pop(0)), spec)
        if apart := sorted(self._found ^ self._names.keys()):
            problem = f"config.json ties `{apart[0]}` to another tensor, and they differ in {folder}."
            raise Refusal(f"{problem} Set `tie_word_embeddings` to false.")

    def nf4_names(self) -> set[str]:
        """Those whose codes lehr can keep.

        transformers renames some as it reads them, and stacks experts. They are told by their columns.
        """
        keys = nf4_keys(weight_files(self._folder)) - self._turned
        renamed = self._names.keys() - self._outline.keys()
        columns = {self._outline[key].shape[-1:] for key in keys - self._names.keys()}
        return (keys & self._names.keys()) | {
            name for name in renamed if self._names[name].shape[-1:] in columns
        }

    def _outlined(self) -> dict[str, Tensor]:
        shapes = {key: shape for path in weight_files(self._folder) for key, shape in shapes_in(path).items()}
        outline = {key: x.to("meta") for key, x in self._mapped(shapes.keys() - self._packed).items()}
        for key in self._packed & shapes.keys():
            outline[key] = self._as_in_module(key, torch.empty(shapes[key], device="meta"))
        return outline

    def _as_in_module(self, key: str, dequantized: Tensor) -> Tensor:
        """transformers turns a Conv1D into a linear layer to pack it."""
        return dequantized.T.contiguous() if key in self._turned else dequantized

    def _mapped(self, keys: set[str]) -> dict[str, Tensor]:
        """What is read of a file stays in memory while any of these lives."""
        stored: dict[str, Tensor] = {}
        for path in weight_files(self._folder):
            with reading(path) as file:
                own = keys.intersection(file.keys())
                stored |= {key: file.get_tensor(key) for key in own - self._packed}
            stored |= {key: self._as_in_module(key, tensor_in(path, key)) for key in own & self._packed}
        return stored

    def _read(self, keys: set[str]) -> dict[str, Any]:
        """Returns transformers' report on all of them."""
        self._at_hand = {}
        tensors = self._outline | self._mapped(keys)
        try:
            model, report = library.loaded(config_of(self._spec), tensors, self._dtype)
        except RuntimeError:
            problem = f"transformers cannot make a {self._spec.architecture} of the tensors in {self._folder}"
            raise Refusal(f"{problem}. Check the config, or download or copy them again.") from None
        weights = distinct_weights(model)
        self._found = set(weights)
        self._at_hand = {name: x.detach() for name, x in weights.items() if not x.is_meta}
        self._turn_of |= dict.fromkeys(self._at_hand, keys)
        model.to("meta")  # it may be in a cycle of references, and outlive this call
        return report

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        while name not in self._at_hand:
            self._read(self._turn_of[name] if name in self._turn_of else self._unread.pop(0))
        return self._at_hand[name]

    def __iter__(self) -> Iterator[str]:
        """In the order that reads each layer once."""
        return (name for layer in by_layer(self._names) for name in layer)


def _conv1d_keys(spec: GeneralSpec) -> set[str]:
    modules = library.outline(config_of(spec)).named_modules()
    return {f"{path}.weight" for path, module in modules if type(module).__name__ == "Conv1D"}


def _turns(outline: Mapping[str, Tensor]) -> list[set[str]]:
    enough = max(TURN_BYTES, sum(x.nbytes for x in outline.values()) // MOST_TURNS)
    in_order = sorted(outline, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(8), key))
    turns: list[set[str]] = [set()]
    for layer in by_layer(in_order):
        if sum(outline[key].nbytes for key in turns[-1]) >= enough:
            turns.append(set())
        turns[-1].update(layer)
    return turns


def _check_report(folder: Path, report: dict[str, Any], spec: GeneralSpec) -> None:
    """transformers only warns, and draws what it lacks."""
    if report["mismatched_keys"]:
        key, stored, expected = min(report["mismatched_keys"])
        raise misshapen(folder, key, tuple(stored), tuple(expected))
    if report["missing_keys"]:
        raise absent(folder, min(report["missing_keys"]))
    surplus = sorted(report["unexpected_keys"])
    known = set(map(in_any_layer, spec.parameters()))
    if further := [key for key in surplus if in_any_layer(key) in known]:
        raise misplaced(folder, further[0])
    if surplus:
        log.warning(
            f"{spec.architecture} does not read {len(surplus):,} of the tensors, such as `{surplus[0]}`."
        )
    warn_of_adapter(folder)


class Published:
    """A model's weights under the keys that it is published with, converted a layer at a time."""

    def __init__(self, config: Config, outline: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
        """`outline` and `fetch` go by the module's names."""
        self._model = library.outline(config)
        self._fetch = fetch
        self._names_for: dict[str, list[str]] = {}
        self._at_hand: dict[str, Tensor] = {}
        self.outline: dict[str, Tensor] = {}
        for names in by_layer(outline):
            converted = library.published(self._model, {name: outline[name] for name in names})
            self.outline |= converted
            self._names_for |= dict.fromkeys(converted, names)

    def sources(self, key: str) -> list[str]:
        """The names that are fetched for it."""
        return self._names_for[key]

    def fetch(self, key: str) -> Tensor:
        if key not in self._at_hand:
            self._at_hand = {}
            weights = {name: self._fetch(name) for name in self.sources(key)}
            self._at_hand = library.published(self._model, weights)
        return self._at_hand.pop(key)
