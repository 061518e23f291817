"""A model as peft sees it: transformers' modules, whose parameters may each hold several of lehr's.

As in `tensors.py`, a `name` is lehr's and a `key` is transformers'.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.config import ModelSpec
from lehr.formats.families.family import FamilyNaming
from lehr.formats.names import Naming, matches, renamed
from lehr.formats.peft.pairs import Pair, summed
from lehr.formats.tensors import Names
from lehr.model.general import library
from lehr.spec.general import GeneralSpec, config_of
from lehr.spec.model import EMBEDDING
from lehr.spec.parameters import Parameter, Parameters

PREFIX = "base_model.model."  # of every key in an adapter's file
HEAD = "head.weight"


@dataclass(frozen=True)
class Modules:
    parameters: Parameters  # lehr's
    names: Names
    embedding: str  # the keys of the two tables
    head: str | None
    twins: Mapping[str, str]  # the keys that are tied to another, with the name that both stand for
    # The keys that are [inputs, outputs]: in transformers alone, as a family turns them, or in lehr too.
    turned: str | None = None
    inputs_first: frozenset[str] = field(default_factory=frozenset)

    @classmethod
    def of_family(cls, spec: ModelSpec, naming: FamilyNaming) -> "Modules":
        head = renamed(HEAD, naming.renames)
        twins = {head: EMBEDDING} if spec.tie_embeddings else {}
        embedding = renamed(EMBEDDING, naming.renames)
        return cls(spec.parameters(), Names(spec, naming), embedding, head, twins, naming.transposed)

    @classmethod
    def of_general(cls, spec: GeneralSpec) -> "Modules":
        model = library.outline(config_of(spec))
        paths = {module: path for path, module in model.named_modules()}
        first_keys: dict[int, str] = {}
        twins = {}
        inputs_first = set()
        for key, tensor in model.state_dict(keep_vars=True).items():
            if (first := first_keys.setdefault(id(tensor), key)) != key:
                twins[key] = first
            owner = model.get_submodule(module_of(key))
            if type(owner).__name__ == "Conv1D" or getattr(owner, "is_transposed", False):
                inputs_first.add(key)
        head = paths.get(model.get_output_embeddings())
        embedding = f"{paths[model.get_input_embeddings()]}.weight"
        names = Names(spec, Naming())
        return cls(
            spec.parameters(),
            names,
            embedding,
            head and f"{head}.weight",
            twins,
            inputs_first=frozenset(inputs_first),
        )

    @cached_property
    def parts(self) -> dict[str, list[str]]:
        """The names that each key holds."""
        return self.names.parts | {key: [name] for key, name in self.twins.items()}

    @cached_property
    def keys_by_module(self) -> dict[str, list[str]]:
        """Of its own parameters, in their order."""
        keys: dict[str, list[str]] = {}
        for key in self.parts:
            keys.setdefault(module_of(key), []).append(key)
        return keys

    @cached_property
    def containers(self) -> set[str]:
        """The modules that have others in them."""
        paths = (module.split(".") for module in self.keys_by_module)
        return {".".join(path[:depth]) for path in paths for depth in range(len(path))}

    @property
    def is_tied(self) -> bool:
        return self.head is not None and self.parts[self.head] == self.parts[self.embedding]

    @property
    def is_general(self) -> bool:
        """Its names are its keys."""
        return EMBEDDING not in self.parts[self.embedding]

    def parameter(self, key: str) -> Parameter:
        """Its first part."""
        return self.names.parameters[self.parts[key][0]]

    def is_linear(self, key: str) -> bool:
        part = self.parameter(key)
        return part.role == "hidden" and len(part.shape) == 2 and key.endswith(".weight")

    def is_conv1d(self, key: str) -> bool:
        return self.is_linear(key) and (key in self.inputs_first or matches(self.turned, key))

    def shape(self, key: str) -> tuple[int, ...]:
        """In a file."""
        return self.parameter(key).shape if key in self.twins else self.names.shape(key)

    def pair_shape(self, key: str) -> tuple[int, ...]:
        """That of the product of its factors, as lehr has them."""
        shape = self.shape(key)
        return shape[::-1] if matches(self.turned, key) else shape

    def whole(self, key: str, weights: Mapping[str, Tensor]) -> Tensor:
        return weights[self.twins[key]] if key in self.twins else self.names.joined(key, weights)

    def fused(self, key: str, pairs: Mapping[str, Pair]) -> Pair:
        """The pairs of its parts as one, in which each has ranks of its own."""
        *experts, rows, columns = self.pair_shape(key)
        spread = []
        for name, own_rows in self._rows(key):
            if pair := pairs.get(name):
                factor_b = pair.b.new_zeros(*experts, rows, pair.rank)
                factor_b[..., own_rows, :] = pair.b
                spread.append(Pair(F.pad(pair.a, (0, columns - pair.a.shape[-1])), factor_b, pair.scale))
        return summed(spread)

    def unfused(self, key: str, pair: Pair) -> Iterator[tuple[str, Pair]]:
        """Each part with the ranks that act on it. Those of an untrained pair act on none, and all stay."""
        is_trained = bool(pair.b.any())
        for name, rows in self._rows(key):
            columns = self.parameters[name].shape[-1]
            part = Pair(pair.a[..., :columns], pair.b[..., rows, :], pair.scale)
            part = part.narrowed() if is_trained else part.without_padding()
            if part.rank:
                yield name, part

    def _rows(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """Where each part lies, found by splitting a column of row numbers."""
        *experts, rows, _ = self.pair_shape(key)
        column = torch.arange(rows).view(*(1 for _ in experts), rows, 1)
        for name, part in self.names.split(key, column.T if matches(self.turned, key) else column):
            yield name, part.flatten()


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


def module_namings(naming: FamilyNaming, keys: Collection[str]) -> list[FamilyNaming]:
    """With the prefix that these keys have: as transformers 5 names its modules, and then as 4 did."""
    current = naming.with_variants(*naming.variants).as_stored(keys)
    return [current, naming.as_stored(keys)] if naming.variants else [current]
