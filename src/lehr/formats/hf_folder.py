"""A Hugging Face folder as a saved model, in and out. lehr's own format is one with another config.json."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lehr.config.run import Export
from lehr.config.sharding import Shard
from lehr.errors import Refusal
from lehr.formats import hf_hub
from lehr.formats.hf_config import length_in, mismatch, notes_in, read_config
from lehr.formats.hf_files import has_own_head
from lehr.formats.reader import USUAL_CONTEXT_LENGTH, Reader
from lehr.formats.stored_types import StoredTypes, with_four_bit

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.formats.hf_weights import StoredWeights
    from lehr.saved import SavedModel


class HuggingFaceReader(Reader):
    @classmethod
    def open(cls, reference: str, path: Path) -> Reader:
        """A folder, or its config under any name. What is neither is refused, so this kind is tried last."""
        if not path.is_file():
            path /= "config.json"
            if not path.is_file():
                problem = "is no run folder, checkpoint or Hugging Face model"
                raise Refusal(f"{reference} {problem}: no config.json.")
        elif path.suffix.lower() == ".json":
            reference = str(path.parent)
        else:
            raise Refusal(f"{path} is a file. Name the model's folder, which holds its config.json.")
        try:
            spec, config = read_config(path)
        except Refusal as refusal:
            from lehr.formats.fallback import open_refused  # which needs torch

            return open_refused(reference, path, refusal)
        if spec.tie_embeddings and has_own_head(path.parent):
            spec = replace(spec, tie_embeddings=False)
        length = spec.position_table or length_in(config, "max_position_embeddings", path)
        return cls(reference, path.parent, spec, length or USUAL_CONTEXT_LENGTH, notes_in(config, path))

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        return iter(self.weights().items())

    def weights(self) -> "StoredWeights":
        from lehr.formats.hf_weights import read_weights

        return read_weights(self._fetched(), self.spec)

    def tensors_named(self, names: Collection[str]) -> dict[str, "Tensor"]:
        from lehr.formats.hf_weights import StoredWeights

        weights = StoredWeights(self._fetched(), self.spec)
        return {name: weights[name] for name in names}

    def shards(self, wanted: Mapping[str, Shard]) -> Iterator[tuple[str, "Tensor"]]:
        weights = self.weights()
        return ((name, weights.shard(name, shard)) for name, shard in wanted.items() if name in weights)

    def stored_types(self, may_fetch: bool) -> StoredTypes:
        def nf4_names() -> set[str]:
            from lehr.formats.hf_weights import StoredWeights

            return StoredWeights(self.folder, self.spec).nf4_names()

        return with_four_bit(super().stored_types(may_fetch), self.folder, self.spec, nf4_names)

    def _fetched(self) -> Path:
        return hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)


def export_for_transformers(
    saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None, *, way_out: str
) -> None:
    if reason := mismatch(saved.spec):
        if saved.spec.custom_layers:  # no other program has their code
            way_out = "Try `--format lehr` for a folder that lehr loads."
        raise Refusal(f"{reason} {way_out}")
    _export(saved, path, dtype, shard_bytes, own_format=False)


def export_for_lehr(saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None) -> None:
    _export(saved, path, dtype, shard_bytes, own_format=True)


def _export(
    saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None, *, own_format: bool
) -> None:
    from lehr.formats import hf_weights

    reader = saved.reader
    may_be_trained_on_ids = bool(saved.packing) and not reader.keeps_tokenizer_apart
    tokenizer = saved.tokenizer_if_any() if may_be_trained_on_ids else saved.tokenizer()
    hf_weights.export(
        path,
        saved.spec,
        reader.weights(),
        tokenizer,
        saved.context_length,
        saved.packing,
        dtype=dtype or reader.dtype,
        shard_bytes=shard_bytes or Export.shard_bytes,
        card=saved.card("lehr" if own_format else "hf"),
        heritage=reader.heritage(),
        own_format=own_format,
    )
