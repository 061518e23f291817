"""A PEFT folder as a saved model: the base that it names, with its adapter merged a tensor at a time."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lehr.config.optimizer import Lora
from lehr.config.sharding import Shard
from lehr.config.trainable import adapted
from lehr.errors import Refusal
from lehr.formats import hf_hub
from lehr.formats.heritage import Heritage, read_heritage
from lehr.formats.hf_files import INDEX, SINGLE
from lehr.formats.peft.config import CONFIG, PICKLED_WEIGHTS, WEIGHTS, PeftConfig, read_peft_config
from lehr.formats.reader import Reader
from lehr.formats.stored_types import StoredTypes
from lehr.formats.usage import with_usage

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.formats.peft.adapter import Adapter
    from lehr.formats.peft.pairs import Pair
    from lehr.saved import SavedModel

log = logging.getLogger(__name__)

WAY_OUT = f"Correct `base_model_name_or_path` in {CONFIG}, or give eval, generate and export `--base PATH`."


@dataclass(frozen=True)
class PeftReader(Reader):
    """Unlike most kinds, it needs torch to open: only the adapter's tensors tell the tables' size."""

    base: Reader = field(kw_only=True)
    adapter: "Adapter" = field(kw_only=True, compare=False, repr=False)
    lora: Lora | None = field(default=None, kw_only=True)  # of the run that starts from it

    dtype = "fp32"

    @classmethod
    def open(  # type: ignore[override]
        cls,
        reference: str,
        path: Path,
        open_model: Callable[[str], Reader],
        named: str | None,
    ) -> "PeftReader | None":
        """The user may have `named` where the base lies."""
        if path.is_file() and path.name in (CONFIG, WEIGHTS, PICKLED_WEIGHTS):
            path = path.parent
            reference = str(path)
        if not is_adapter(reference, path):
            return None
        config = read_peft_config(path / CONFIG)
        _fetch_weights(reference, path)
        base = _open_base(named or _place_of_base(reference, config), config, open_model)

        from lehr.formats.peft.adapter import read_adapter

        adapter = read_adapter(config, base)
        length = max(base.context_length, adapter.notes.context_length or 0)
        packing = adapter.notes.packing or base.packing
        notices = (*base.notices, *adapter.notices, *_tokenizer_notices(path))
        return cls(
            reference, path, adapter.spec, length, packing, notices=notices, base=base, adapter=adapter
        )

    def under(self, lora: Lora | None) -> "PeftReader":
        return replace(self, lora=lora)

    @property
    def continued_pairs(self) -> dict[str, "Pair"]:
        """Those that go on as the run's own adapters. The others are merged into its frozen weights."""
        if not self.lora:
            return {}
        weights = {f"{layer}.weight" for layer in adapted(self.lora, self.spec)}
        pairs = self.adapter.changes.pairs
        return {name: pair for name, pair in pairs.items() if name in weights and pair.rank <= self.lora.rank}

    @property
    def merged_pairs(self) -> dict[str, "Pair"]:
        continued = self.continued_pairs
        return {name: pair for name, pair in self.adapter.changes.pairs.items() if name not in continued}

    @property
    def is_lasting(self) -> bool:
        """Another machine may round a product otherwise."""
        return self.base.is_lasting and not self.merged_pairs

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        return iter(self.weights().items())

    def weights(self) -> Mapping[str, "Tensor"]:
        """Pairs are merged into the base that they have learnt on. A run that merges none picks its types."""
        frozen = self.adapter.frozen_types if self.merged_pairs else {}
        return self.adapter.applied_to(self.base.weights(), self.merged_pairs, frozen)

    def tensors_named(self, names: Collection[str]) -> dict[str, "Tensor"]:
        weights = self.weights()
        return {name: weights[name] for name in names}

    def shards(self, wanted: Mapping[str, Shard]) -> Iterator[tuple[str, "Tensor"]]:
        weights = self.weights()
        return ((name, weights[name][shard]) for name, shard in wanted.items() if name in weights)

    def stored_types(self, may_fetch: bool) -> StoredTypes:
        stored = self.base.stored_types(may_fetch)
        notes = self.adapter.notes
        changes = self.adapter.changes
        parameters = self.spec.parameters()
        merged = {parameters[name].role for name in self.merged_pairs}
        changed = merged | {
            parameters[name].role for name in {*changes.whole, *changes.rows} - changes.trained
        }
        return stored._replace(
            matrices="fp32" if "hidden" in merged else notes.base or stored.matrices,
            tables="fp32" if changed & {"embedding", "head"} else notes.tables or stored.tables,
            unquantized=notes.unquantized if notes.base else stored.unquantized,
        )

    def tokenizer_folders(self) -> list[Path]:
        return [self.folder, *self.base.tokenizer_folders()]

    def heritage(self) -> Heritage:
        return self.base.heritage() | read_heritage(self.folder)

    def card(self, in_transformers: bool) -> str | None:
        """With a section on its use, which an export replaces, as it does the name of the library."""
        card = super().card(in_transformers)
        return card and with_usage(card, "peft", chats=False)


def export(saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None) -> None:
    from lehr.formats.peft.export import write_adapter  # which needs torch

    if shard_bytes:
        log.warning("An adapter is one file, so the size of a shard has no effect.")
    write_adapter(saved, path, dtype)


def is_adapter(reference: str, path: Path) -> bool:
    """Beside a whole model's weights, an adapter is taken to be in them already."""
    if not (path / CONFIG).is_file():
        return False
    if (path / "config.json").is_file():
        hf_hub.locate(reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
    return not any((path / name).is_file() for name in (SINGLE, INDEX))


def tokenizer_place(reference: str, path: Path) -> str | None:
    """The base, if this is an adapter without a tokenizer of its own."""
    if (path / "tokenizer.json").is_file() or not is_adapter(reference, path):
        return None
    return _place_of_base(reference, read_peft_config(path / CONFIG))


def _fetch_weights(reference: str, path: Path) -> None:
    hf_hub.locate(reference, [CONFIG, WEIGHTS])
    if not (path / WEIGHTS).is_file():
        raise Refusal(
            f"{reference} has no {WEIGHTS}. Download or copy it again. An {PICKLED_WEIGHTS} is a pickle, "
            "which lehr does not read: load that with peft, and save it with `safe_serialization=True`."
        )


def _place_of_base(reference: str, config: PeftConfig) -> str:
    """A relative path starts from the working folder, as in peft, or else from one that holds the adapter."""
    if not config.base:
        raise Refusal(f"{config.path} names no base. {WAY_OUT}")
    folder = config.path.absolute().parent
    starts = (Path.cwd(), folder, folder.parent) if Path(reference).exists() else (Path.cwd(),)
    places = ((start / config.base).resolve() for start in starts)
    if place := next((place for place in places if place.is_dir() and place != folder.resolve()), None):
        return str(place)
    return f"{config.base}@{config.revision}" if config.revision else config.base


def _open_base(place: str, config: PeftConfig, open_model: Callable[[str], Reader]) -> Reader:
    try:
        if is_adapter(place, hf_hub.locate(place, hf_hub.SETTINGS)):
            raise Refusal(f"{place} is an adapter too.")
        return open_model(place)
    except Refusal as refusal:
        raise Refusal(f"{config.path}: its base cannot be read. {refusal} {WAY_OUT}") from None


def _tokenizer_notices(folder: Path) -> Iterator[str]:
    others = ("tokenizer_config.json", "added_tokens.json", "chat_template.jinja")
    found = [name for name in others if (folder / name).is_file()]
    if found and not (folder / "tokenizer.json").is_file():
        yield f"It has no tokenizer.json, so the base's tokenizer is used, and its own {found[0]} is not."
