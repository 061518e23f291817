"""A Hugging Face folder's tensors ↔ lehr's. Both turn halves of a head in RoPE, so no row moves."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from lehr.checkpoint.seals import CARD
from lehr.checkpoint.shards import PIECE, pieces, write_in_turn
from lehr.config import ModelSpec
from lehr.config.frozen import NF4_BLOCK
from lehr.config.run import Export
from lehr.config.sharding import Shard
from lehr.data.tokenizer import Tokenizer
from lehr.data.tokenizer_folder import TEMPLATE_FILE, TEMPLATE_FOLDER, write_template_files
from lehr.errors import Failure, Refusal
from lehr.files import aside, explaining_write, sync_file, write_json, write_text, writing_folder
from lehr.formats.families.mixtures import OWN_KEYS, implementation_for
from lehr.formats.general import exported_config
from lehr.formats.general_weights import Published
from lehr.formats.heritage import Heritage, write_generation, write_licence, write_processors
from lehr.formats.hf_config import NOTES, family_of, own_config, read_naming
from lehr.formats.hf_files import EMBEDDINGS, HEAD, HEADS, INDEX, has_own_head, warn_of_adapter, weight_files
from lehr.formats.names import Naming, matches
from lehr.formats.tensors import Names, four_bit_keys, misplaced, nf4_keys, shapes_in, tensor_in
from lehr.formats.writers import ALONE, Writers
from lehr.model.lazy_weights import LazyWeights
from lehr.model.network import DTYPES, type_of
from lehr.spec.general import GeneralSpec
from lehr.spec.parameters import Parameter, Parameters

log = logging.getLogger(__name__)

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_DRAFT_LAYER = re.compile(r"(model\.layers\.\d+\.)eh_proj\.")  # after the last, to predict a further token


class _KeepingLast(LazyWeights):
    """So that a stack is fetched once for all its experts."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._names = weights
        self._weights = weights
        self._last: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._last:
            self._last.clear()
            self._last[name] = self._weights[name]
        return self._last[name]


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer | None,
    context_length: int,
    packing: dict[str, Any],
    *,
    dtype: str | None = None,
    shard_bytes: int = Export.shard_bytes,
    card: str | None = None,
    heritage: Heritage | None = None,
    own_format: bool = False,
    writers: Writers = ALONE,
) -> None:
    """`packing` is how documents were joined in training, which `lehr eval` does likewise.

    Each of the `writers` writes some of the weights. The first makes the folder and the rest, and commits it.
    """
    family = None if own_format else family_of(spec)
    names = Names(spec, family.naming if family else Naming())
    weights = _KeepingLast(weights)
    outline = _outline(names, weights, dtype)

    def fetch(key: str) -> Tensor:
        """It gets the outline's type as it is written."""
        tensor = names.joined(key, weights)
        is_buffer = names.parameters[names.parts[key][0]].role == "buffer"  # a mask may hold -inf
        if not (is_buffer or _is_finite(tensor, outline[key].dtype)):
            if dtype and _is_finite(tensor, tensor.dtype):
                raise Failure(f"`{key}` holds a value that is too large for {dtype}. Export in fp32.")
            raise Failure(f"`{key}` is not finite, so no model is written. Take an earlier checkpoint.")
        return tensor

    heritage = heritage or {}
    general = spec if isinstance(spec, GeneralSpec) and not own_format else None
    if general:
        config = exported_config(general, context_length, packing)
    else:
        config = family.write(spec, context_length) if family else own_config(spec, context_length)
        if family:
            config |= implementation_for(spec)
        config = heritage.get("config", {}) | config | {NOTES: packing}
    if tokenizer and config["model_type"] == "qwen2" and not tokenizer.has_qwen2_steps:
        log.warning(
            f"Load the tokenizer of {path} with `PreTrainedTokenizerFast`. For a qwen2 model, transformers 5 "
            "has `AutoTokenizer` take Qwen's steps in place of this one's, which changes ids or added words."
        )
    first_dtype = str(next(iter(outline.values())).dtype).removeprefix("torch.")
    config |= {"dtype": first_dtype, "torch_dtype": first_dtype}  # for transformers 5 and 4

    team = writers.team
    with explaining_write(path):
        with writing_folder(path) if team.is_first else nullcontext(aside(path)) as folder:
            writers.meet()
            # An error is told before the folder goes, or the others' loss of it might be heard first.
            with team.reporting(), explaining_write(path):
                if general:
                    published = Published(config, outline, fetch)
                    _write_shards(
                        folder, published.outline, published.fetch, published.sources, shard_bytes, writers
                    )
                else:
                    _write_shards(folder, outline, fetch, names.parts.__getitem__, shard_bytes, writers)
                writers.meet()
            if not team.is_first:
                return
            if tokenizer:
                tokenizer.save(folder)
                write_template_files(folder, tokenizer.chat_templates)
            generation = write_generation(folder, heritage, tokenizer)
            write_json(folder / "config.json", config if general else config | _token_ids(generation, spec))
            write_licence(folder, heritage)
            write_processors(folder, heritage)
            if card:
                write_text(folder / CARD, card)
            shutil.rmtree(path / TEMPLATE_FOLDER, ignore_errors=True)  # no folder can replace another
            written = {file.name for file in folder.iterdir()}
        for file in path.iterdir():  # an earlier export may have had other shards and templates
            if (_WEIGHT_FILE.fullmatch(file.name) or file.name == TEMPLATE_FILE) and file.name not in written:
                file.unlink()


def _is_finite(tensor: Tensor, dtype: torch.dtype) -> bool:
    return all(piece.to(dtype).isfinite().all() for piece in pieces(tensor))


def _token_ids(generation: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """For config.json, from which transformers takes the embedding's padding row."""
    ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    has_row = ids["pad_token_id"] in range(spec.vocab_size)
    return ids if has_row else ids | {"pad_token_id": None}


def _outline(names: Names, weights: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """Each tensor's shape and type in the export, without its values."""
    outline: dict[str, Tensor] = {}
    for key, parts in names.parts.items():
        if parts[0] in weights:
            stored_as = DTYPES[dtype] if dtype else weights[parts[0]].dtype
        elif names.is_padded(key):
            stored_as = next(iter(outline.values())).dtype
        else:
            continue
        if stored_as not in DTYPES.values():
            stored_as = torch.float32
        stored_as = type_of(names.parameters[parts[0]], stored_as)
        outline[key] = torch.empty(names.shape(key), dtype=stored_as, device="meta")
    return outline


def _write_shards(
    folder: Path,
    outline: dict[str, Tensor],
    fetch: Callable[[str], Tensor],
    sources: Callable[[str], list[str]],
    shard_bytes: int,
    writers: Writers,
) -> None:
    """`sources` gives the names of the weights that a key is made of."""
    split = split_torch_state_dict_into_shards(outline, max_shard_size=shard_bytes)
    sizes = {key: like.nbytes for key, like in outline.items()}
    own = writers.own_keys(split.filename_to_tensors, sizes, lambda key: tuple(sources(key)))
    for name, keys in split.filename_to_tensors.items():
        if share := [key for key in own if split.tensor_to_filename[key] == name]:
            in_file = {key: outline[key] for key in keys}
            write_in_turn(folder / name, in_file, fetch, share=share if len(share) < len(keys) else None)
            if not writers.team.is_first:  # whose own sync may not reach another node's cache
                sync_file(folder / name)
    if split.is_sharded and writers.team.is_first:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


class StoredWeights(LazyWeights):
    """A folder's tensors under lehr's names, each read when it is asked for.

    A missing, surplus or misshapen one is refused at once.
    """

    _names: Parameters

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        paths = weight_files(folder)
        keys = {key for path in paths for key in shapes_in(path)}
        naming = read_naming(folder).as_stored(keys)
        if spec.tie_embeddings and HEAD in keys and not any(key.endswith(EMBEDDINGS) for key in keys):
            # Of a tensor with two names, safetensors' `save_model` keeps the first in the alphabet.
            naming = replace(naming, renames=((r"^embedding\.weight$", HEAD), *naming.renames))
        packed = four_bit_keys(paths)
        if packed and naming.transposed:  # transformers turns a Conv1D into a linear layer to pack it
            plain = (key for key in keys - packed if matches(naming.transposed, key))
            naming = replace(naming, transposed=f"^({'|'.join(map(re.escape, plain))})$")
        self._folder = folder
        self._names = spec.parameters()
        self._mapping = Names.as_found(spec, naming, keys)
        self._files = self._mapping.check(paths)
        drafts = tuple(match[1] for key in keys if (match := _DRAFT_LAYER.match(key)))
        self._left_out = {key for key in keys if matches(naming.left_out, key) or key.startswith(drafts)}
        for key in sorted(keys - self._mapping.parts.keys() - self._left_out):
            is_tied_copy = key in HEADS and spec.tie_embeddings and not has_own_head(folder)
            if not is_tied_copy and not matches(naming.derived, key):
                raise misplaced(self._files[key], key)
        for key in filter(self._mapping.is_padded, self._mapping.parts):
            if not matches(naming.derived, key):
                self._check_padding(key)

    def _check_padding(self, key: str) -> None:
        tensor = tensor_in(self._files[key], key)
        kept = sum(part.count_nonzero() for _, part in self._mapping.split(key, tensor))
        if tensor.count_nonzero() != kept:
            raise Refusal(
                f"{self._files[key]}: `{key}` has values where lehr's export had zeros. "
                f"To read it whole, remove `{OWN_KEYS}` from config.json."
            )

    def nf4_names(self) -> set[str]:
        """Those whose codes lehr can keep. A fused matrix may have blocks that reach across its parts."""
        parts = (self._mapping.parts.get(key, ()) for key in nf4_keys(weight_files(self._folder)))
        return {
            name
            for names in parts
            for name in names
            if len(names) == 1 or self._names[name].shape[-1] % NF4_BLOCK == 0
        }

    def warn_of_the_rest(self) -> None:
        warn_of_adapter(self._folder)
        if count := len(self._left_out):
            log.warning(f"Only the text model is read: {count:,} tensors for images and drafts are left out.")

    def shard(self, name: str, shard: Shard) -> Tensor:
        return self._mapping.read_one(self._files, name, shard)

    def __getitem__(self, name: str) -> Tensor:
        return self.shard(name, ())


def _in_parts(weights: Mapping[str, Tensor], name: str, part: Parameter) -> Iterator[tuple[Shard, Tensor]]:
    """Runs of a weight's rows. Those of a stored table leave memory before the next is read."""
    if not part.shape:
        yield (), weights[name]
        return
    rows = max(1, 4 * PIECE * part.shape[0] // max(1, part.size))
    shards = [(slice(start, start + rows),) for start in range(0, part.shape[0], rows)]
    if isinstance(weights, StoredWeights):
        yield from ((shard, weights.shard(name, shard)) for shard in shards)
    else:
        whole = weights[name]
        yield from ((shard, whole[shard]) for shard in shards)


def holds_exactly(
    stored: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    names: Sequence[str],
    spec: ModelSpec,
    dtype: str,
) -> bool:
    """Whether an export in that type has the named ones of these weights."""
    parameters = spec.parameters()

    def holds(name: str) -> bool:
        exact = weights[name]
        stored_as = type_of(parameters[name], DTYPES[dtype])
        parts = _in_parts(stored, name, parameters[name])
        return all(torch.equal(part, exact[shard].to("cpu", stored_as)) for shard, part in parts)

    order = names if isinstance(stored, StoredWeights) else stored  # in which others read each layer once
    return all(holds(name) for name in order if name in stored and name in names)


def read_weights(folder: Path, spec: ModelSpec) -> StoredWeights:
    """With a notice of what else the folder holds."""
    weights = StoredWeights(folder, spec)
    weights.warn_of_the_rest()
    return weights
