"""An adapter's tensors, as what they change in a model. One that has no place, or is missing, is refused."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.errors import Refusal
from lehr.files import check_format
from lehr.formats.families.mixtures import OWN_KEYS
from lehr.formats.hf_config import NOTES
from lehr.formats.peft.config import MERGE, WEIGHTS, PeftConfig, is_among
from lehr.formats.peft.modules import HEAD, PREFIX, Modules, module_of
from lehr.formats.peft.pairs import Pair, stacked, unflattened
from lehr.formats.tensors import reading

NOTES_FORMAT = 1
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<depth>(?:\.base_layer)*)\.lora_(?P<table>embedding_)?(?P<factor>[AB])"
    r"(?:\.default)?(?:\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_ORIGINAL = re.compile(r"\.(?:token_adapter\.)?base_layer(?=\.)|\.original_module(?=\.)")
_COPY = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")


class Rows(NamedTuple):
    """Those of a table that take the place of its own."""

    ids: tuple[int, ...]
    values: Tensor


@dataclass
class Changes:
    """By lehr's names. A weight is first replaced, then gets its rows, and then its pair."""

    whole: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    pairs: dict[str, Pair] = field(default_factory=dict)
    trained: set[str] = field(default_factory=set)  # of `whole`, in which a table may only have been resized
    unties: bool = False  # the base's head and embedding are one tensor, and get different changes


class AdapterFile(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]  # without peft's prefix
    notes: dict[str, Any]  # on how lehr trained it


def read_adapter_file(folder: Path) -> AdapterFile:
    path = folder / WEIGHTS
    with reading(path) as file:
        keys = file.keys()
        tensors = {key.removeprefix(PREFIX): file.get_tensor(key) for key in keys}
        notes = _notes_in(file.metadata() or {}, path)
    if not tensors:
        raise Refusal(f"{path} holds no tensors. Save the adapter again, from all of its ranks.")
    return AdapterFile(path, tensors, notes)


def _notes_in(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    try:
        notes = dict(json.loads(metadata.get(NOTES, "{}")))
        version = int(notes.pop("format", NOTES_FORMAT))
    except (ValueError, TypeError, OverflowError):
        raise Refusal(f"{path}: its notes are not as lehr wrote them. Export it again.") from None
    check_format(path, {"format": version}, NOTES_FORMAT)
    return notes


def plain_key(key: str) -> str:
    """Without the names of peft's wrappers."""
    return _COPY.sub("", _ORIGINAL.sub("", key))


class _Place(NamedTuple):
    """Of a pair. Those for several parameters of one module are wrapped around each other."""

    module: str
    depth: int
    is_embedding: bool


class ChangeReader:
    def __init__(self, file: AdapterFile, config: PeftConfig, namings: list[Modules]) -> None:
        """A key may follow any of the `namings`. The first has today's modules."""
        self._file = file
        self._config = config
        self._namings = namings
        self._modules = namings[0]
        self._originals: dict[str, Tensor] = {}  # by key, like the next three
        self._copies: dict[str, Tensor] = {}
        self._rows: dict[str, Rows] = {}
        self._pairs: dict[str, Pair] = {}

    def read(self) -> Changes:
        factors: dict[_Place, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self._file.tensors.items():
            if match := _FACTOR.fullmatch(key):
                place = _Place(match["module"], match["depth"].count("."), bool(match["table"]))
                factors[place][match["factor"]] = tensor.float()
            elif key.endswith(_TOKENS):
                self._read_rows(key.removesuffix(_TOKENS), tensor)
            else:
                self._read_whole(key, tensor)
        for place, found in factors.items():
            self._read_pair(place, found)
        self._follow_tie()
        self._check_complete()
        return self._by_name()

    def _modules_with(self, key: str) -> Modules:
        found = next((modules for modules in self._namings if key in modules.parts), None)
        if found is None:
            raise self._misplaced(key)
        return found

    def _read_whole(self, stored_key: str, tensor: Tensor) -> None:
        key = plain_key(stored_key)
        modules = self._modules_with(key)
        if key in modules.names.expert_of:
            raise Refusal(f"{self._file.path} holds an expert whole, in `{key}`. {MERGE}")
        expected = modules.shape(key)
        if module_of(key) in self._table_modules and tensor.ndim:
            expected = (len(tensor), *expected[1:])
        if tuple(tensor.shape) != expected:
            raise self._misshapen(stored_key, tuple(tensor.shape), expected)
        is_copy = not _ORIGINAL.search(stored_key) and self._config.is_saved(module_of(key))
        (self._copies if is_copy else self._originals)[key] = tensor

    def _read_rows(self, module: str, values: Tensor) -> None:
        if module not in self._table_modules:
            raise self._misplaced(module + _TOKENS)
        key = f"{module}.weight"
        ids = self._config.tokens_of(module)
        if tuple(values.shape) != (expected := (len(ids), self._modules.shape(key)[1])):
            raise self._misshapen(module + _TOKENS, tuple(values.shape), expected)
        if (last := max(ids, default=0)) >= self._table_size:
            problem = f"`trainable_token_indices` has {last}, and the table only {self._table_size} rows"
            raise Refusal(f"{self._config.path}: {problem}. Name the base with the resized table.")
        self._rows[key] = Rows(ids, values)

    def _read_pair(self, place: _Place, factors: dict[str, Tensor]) -> None:
        key, target = self._adapted_by(place)
        modules = self._modules_with(key)
        if len(factors) < 2:
            raise self._missing(f"{place.module}.lora_{'B' if 'A' in factors else 'A'}.weight")
        shape = modules.pair_shape(key)
        if key in (self._modules.embedding, self._modules.head):
            shape = (self._table_size, shape[1])
        if len(shape) not in (2, 3) or (len(shape) == 3 and not modules.parameter(key).is_stack):
            raise Refusal(f"{self._file.path} adapts `{key}`, which is no matrix. {MERGE}")
        *experts, rows, columns = shape
        is_turned = place.is_embedding or key in modules.inputs_first
        if experts and rows != columns:  # earlier releases of peft had a stack's factors the other way round
            is_turned = factors["A"].shape[-1:] == (rows,)
        inputs = rows if is_turned else columns
        outputs = columns if is_turned else rows
        width = self._config.rank_of(target) * (experts[0] if experts else 1)
        for factor, expected in {"A": (width, inputs), "B": (outputs, width)}.items():
            if (stored := tuple(factors[factor].shape)) != expected:
                raise self._misshapen(f"{target}.lora_{factor}", stored, expected)
        pair = Pair(factors["A"], factors["B"], self._config.scale_of(target))
        pair = unflattened(pair, experts[0]) if experts else pair
        self._pairs[key] = pair.transposed() if is_turned else pair

    def _adapted_by(self, place: _Place) -> tuple[str, str]:
        """The parameter's key, and what the config's patterns are matched with."""
        config = self._config
        own = self._modules.keys_by_module.get(place.module, [])
        outermost_first = [key for key in reversed(own) if is_among(key, config.target_parameters)]
        if place.depth < len(outermost_first):
            return outermost_first[place.depth], outermost_first[place.depth]
        key = f"{place.module}.weight"
        self._modules_with(key)
        follows_embedding = key == self._modules.head and config.keeps_tie
        if place.depth or (config.is_targeted(place.module) is False and not follows_embedding):
            problem = f"{self._file.path} has an adapter for `{place.module}`, which {config.path.name}"
            raise Refusal(f"{problem} does not target. Restore both files.")
        return key, place.module

    @property
    def _table_modules(self) -> set[str]:
        return {module_of(key) for key in (self._modules.embedding, self._modules.head) if key}

    @property
    def _table_size(self) -> int:
        """The adapter's own, where it comes with a table."""
        tables = (self._modules.embedding, self._modules.head)
        own = (len(x) for key, x in self._file.tensors.items() if x.ndim and plain_key(key) in tables)
        return next(own, self._modules.shape(self._modules.embedding)[0])

    def _follow_tie(self) -> None:
        """peft gives a tied head the embedding's trained tokens, and its other changes only on request."""
        head = self._modules.head
        embedding = self._modules.embedding
        if not (head and self._modules.is_tied):
            return
        shared: list[dict[str, Any]] = [self._originals]
        if self._config.keeps_tie:
            shared += [self._copies, self._pairs]
        for changes in shared:
            if embedding in changes:
                changes[head] = changes[embedding]
        if head in self._originals:
            self._originals.setdefault(embedding, self._originals[head])
        if embedding in self._rows:
            self._rows.setdefault(head, self._rows[embedding])

    def _check_complete(self) -> None:
        """peft would only warn of a pair that is missing."""
        modules = self._modules
        config = self._config
        adapted = {name for key in self._pairs for name in self._modules_with(key).parts[key]}
        for key, names in modules.parts.items():
            module = module_of(key)
            is_targeted = modules.is_linear(key) and config.is_targeted(module)
            if (is_targeted or is_among(key, config.target_parameters)) and adapted.isdisjoint(names):
                raise self._missing(f"{module}.lora_A.weight")
            if config.is_saved(module) and key not in self._copies and modules.parameter(key).is_trainable:
                raise self._missing(key)
        if config.tokens and not self._rows:
            raise self._missing(module_of(modules.embedding) + _TOKENS)

    def _by_name(self) -> Changes:
        whole = self._originals | self._copies
        changes = Changes(unties=self._unties(whole))
        tables = self._table_names(changes.unties)
        for key, tensor in whole.items():
            parts = {tables[key]: tensor} if key in tables else self._split(key, tensor)
            changes.whole |= parts
            if key in self._copies or key not in tables:
                changes.trained |= parts.keys()
        changes.rows = {tables[key]: rows for key, rows in self._rows.items()}
        by_expert: dict[str, dict[int, Pair]] = defaultdict(dict)
        for key, pair in self._pairs.items():
            modules = self._modules_with(key)
            if key in tables:
                changes.pairs[tables[key]] = pair
            elif key in modules.names.expert_of:
                by_expert[modules.parts[key][0]][modules.names.expert_of[key]] = pair
            else:
                unfused = dict(modules.unfused(key, pair))
                self._check_kept(key, pair.b, [part.b for part in unfused.values()])
                changes.pairs |= unfused
        for name, pairs in by_expert.items():
            changes.pairs[name] = stacked(pairs, self._modules.names.parameters[name].shape[0])
        return changes

    def _split(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        modules = self._modules_with(key)
        if key in modules.twins:
            return {modules.twins[key]: tensor}
        parts = dict(modules.names.split(key, tensor))
        self._check_kept(key, tensor, parts.values())
        return parts

    def _check_kept(self, key: str, tensor: Tensor, parts: Iterable[Tensor]) -> None:
        if tensor.count_nonzero() != sum(part.count_nonzero() for part in parts):
            raise Refusal(
                f"{self._file.path}: `{key}` has values where lehr's export of the base had zeros. "
                f"To read that whole, remove `{OWN_KEYS}` from its config.json."
            )

    def _unties(self, whole: Mapping[str, Tensor]) -> bool:
        modules = self._modules
        kinds: tuple[Mapping[str, Any], ...] = (whole, self._rows, self._pairs)
        if not (modules.head and modules.is_tied):
            return False
        return not all(_is_same(kind.get(modules.embedding), kind.get(modules.head)) for kind in kinds)

    def _table_names(self, unties: bool) -> dict[str, str]:
        """By key. In a model of transformers, a name is a key."""
        modules = self._modules
        names = {key: modules.parts[key][0] for key in (modules.embedding, modules.head) if key}
        if not (unties and modules.head):
            return names
        return {key: key for key in names} if modules.is_general else names | {modules.head: HEAD}

    def _misplaced(self, key: str) -> Refusal:
        return Refusal(
            f"{self._file.path} holds `{key:.200}`, which its base has no place for. Check the base."
        )

    def _missing(self, key: str) -> Refusal:
        problem = f"{self._file.path} lacks `{key}`, which {self._config.path.name} asks for."
        return Refusal(f"{problem} Check the base, or download or copy the adapter again.")

    def _misshapen(self, key: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> Refusal:
        return Refusal(
            f"{self._file.path}: `{key}` is {stored}; the base and {self._config.path.name} say {expected}. "
            "Check that the base is the one it was trained on."
        )


def _is_same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return torch.equal(left, right)
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_is_same, left, right))
    return type(left) is type(right) and left == right
