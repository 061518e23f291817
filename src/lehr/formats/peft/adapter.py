"""An adapter on its base: the model that the two make, and that model's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.frozen import types_for
from lehr.config.optimizer import FrozenType
from lehr.config.trainable import all_matching
from lehr.errors import Refusal
from lehr.formats.families.family import FamilyNaming, build_in
from lehr.formats.general import untied_config
from lehr.formats.hf_config import family_of, mismatch, read_naming
from lehr.formats.hf_folder import HuggingFaceReader
from lehr.formats.names import matches
from lehr.formats.peft.config import PeftConfig
from lehr.formats.peft.modules import Modules, module_namings
from lehr.formats.peft.pairs import Pair
from lehr.formats.peft.tensors import ChangeReader, Changes, read_adapter_file
from lehr.formats.reader import Reader
from lehr.model.frozen import as_trained
from lehr.model.general.describe import described_general
from lehr.model.lazy_weights import LazyWeights
from lehr.spec.general import GeneralSpec, config_of, undescribed
from lehr.values import Count


@dataclass(frozen=True)
class Notes:
    """How lehr trained an adapter. They lie in the header of its tensors, as peft warns of unknown keys."""

    base: FrozenType | None = None
    tables: Literal["fp32", "bf16", "fp16"] | None = None
    unquantized: tuple[str, ...] | None = None
    context_length: Count | None = None
    separators: Literal["eos", "bos_eos", "own"] | None = None
    isolate_documents: bool | None = None
    max_tokens: Count | None = None  # in the answers that were rewarded

    @property
    def packing(self) -> dict[str, Any]:
        keys = {key: getattr(self, key) for key in ("separators", "isolate_documents", "max_tokens")}
        return {key: value for key, value in keys.items() if value is not None}


@dataclass(frozen=True)
class Adapter:
    config: PeftConfig
    spec: ModelSpec  # the base's, with the adapter's tables
    changes: Changes
    notes: Notes
    table_source: str | None = None  # if the adapter unties the tables: the base's name of both
    notices: tuple[str, ...] = field(default=())

    @property
    def frozen_types(self) -> dict[str, FrozenType]:
        """Those in which the base was held while the adapter learnt."""
        notes = self.notes
        parameters = self.spec.parameters()
        plain = all_matching(parameters, notes.unquantized or (), "unquantized")
        return types_for(parameters, notes.base, notes.tables, plain)

    def applied_to(
        self, base: Mapping[str, Tensor], pairs: Mapping[str, Pair], frozen: Mapping[str, FrozenType]
    ) -> Mapping[str, Tensor]:
        """With only these of its pairs."""
        return _AdaptedWeights(self, base, pairs, frozen)


class _AdaptedWeights(LazyWeights):
    def __init__(
        self,
        adapter: Adapter,
        base: Mapping[str, Tensor],
        pairs: Mapping[str, Pair],
        frozen: Mapping[str, FrozenType],
    ) -> None:
        self._names = adapter.spec.parameters()
        self._changes = adapter.changes
        self._table_source = adapter.table_source
        self._base = base
        self._pairs = pairs
        self._frozen = frozen

    def __getitem__(self, name: str) -> Tensor:
        weight = self._changes.whole.get(name)
        if weight is None:
            is_twin = self._table_source and name in self._names and name not in self._base
            weight = self._base[self._table_source if self._table_source and is_twin else name]
            if name in self._frozen:
                weight = as_trained(weight, self._frozen[name])
        if rows := self._changes.rows.get(name):
            weight = weight.float().index_copy(
                0, torch.tensor(rows.ids, dtype=torch.long), rows.values.float()
            )
        return self._pairs[name].added_to(weight) if name in self._pairs else weight


def naming_of(base: Reader | None, spec: ModelSpec) -> FamilyNaming:
    """That of the base's own family, or else of the one that it would be exported as."""
    if isinstance(base, HuggingFaceReader) and (naming := read_naming(base.folder)).renames:
        return naming
    if family := family_of(spec):
        return family.naming
    raise Refusal(f"peft needs a base that transformers loads, and {mismatch(spec)}")


def read_adapter(config: PeftConfig, base: Reader) -> Adapter:
    file = read_adapter_file(config.path.parent)
    notes = build_in(file.path, Notes, file.notes)
    notices = []
    if isinstance(base.spec, GeneralSpec):
        namings = [Modules.of_general(base.spec)]
    else:
        naming = naming_of(base, base.spec)
        namings = [Modules.of_family(base.spec, each) for each in module_namings(naming, file.tensors)]
        kept = {key: tensor for key, tensor in file.tensors.items() if not matches(naming.left_out, key)}
        if count := len(file.tensors) - len(kept):
            notices.append(f"Only the text model is adapted: {count:,} tensors for images are left out.")
        file = file._replace(tensors=kept)
    changes = ChangeReader(file, config, namings).read()
    if notes.base == "nf4":
        notices.append("It was trained on NF4, so its base is rounded to NF4 as it is read.")

    tied = namings[0].parts[namings[0].embedding][0]
    spec = _with_tables(base.spec, changes, embedding=tied)
    adapter = Adapter(config, spec, changes, notes, tied if changes.unties else None, tuple(notices))
    _check_resized(adapter, base.spec, tied)
    return adapter


def _with_tables(spec: ModelSpec, changes: Changes, embedding: str) -> ModelSpec:
    rows = len(changes.whole[embedding]) if embedding in changes.whole else spec.vocab_size
    if rows == spec.vocab_size and not changes.unties:
        return spec
    if not isinstance(spec, GeneralSpec):
        return replace(spec, vocab_size=rows, tie_embeddings=spec.tie_embeddings and not changes.unties)
    config = untied_config(config_of(spec)) if changes.unties else config_of(spec)
    return described_general(undescribed(config, rows))


def _check_resized(adapter: Adapter, base: ModelSpec, tied: str) -> None:
    """The tables, and the head's bias, must agree on the size of the vocabulary."""
    inherited = base.parameters()
    whole = adapter.changes.whole
    for name, part in adapter.spec.parameters().items():
        shape = tuple(whole[name].shape) if name in whole else inherited.get(name, inherited[tied]).shape
        if shape != part.shape:
            raise Refusal(
                f"{adapter.config.path.parent} has tables of {adapter.spec.vocab_size:,} rows, "
                f"but `{name}` would have {shape[0]:,}. Save it again with `save_embedding_layers=True`."
            )
