"""A nanotron config's `data_stages` → sources and phases, with their tokenizer and vocabulary."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from lehr.compat.nanotron.model import Architecture
from lehr.compat.translation import ENDLESS, Section, choice, count, flag, natural, non_negative, share, text
from lehr.values import Span

_NAMED = "hf_dataset_or_datasets"


def read_stages(
    root: Section, architecture: Architecture, tensor: int, steps: int, seq_len: int, rows: int
) -> None:
    stages, reader = _in_order(root), _Datasets(architecture)
    names = Counter[str]()
    for index, (start, stage) in enumerate(stages.items()):
        if stage.get("sequence_length", count, seq_len) != seq_len:
            raise stage.refusal(
                "sequence_length", f"may only repeat tokens.sequence_length, {seq_len}. Remove it."
            )
        if start > steps:
            stage.known |= {"name", "data"}
            root.owner.ours.notes.append(
                f"The stage from step {start:,} is left out, as the run ends before it."
            )
            continue
        name = re.sub(r"[^\w .+-]+", "-", stage.need("name", text))[:80].strip(" .+-") or "stage"
        names[name.lower()] += 1
        end = min((later for later in stages if start < later <= steps), default=steps + 1)
        phase = {
            "name": name + f"-{start}" * (names[name.lower()] > 1),
            "steps": end - start,
            "seq_len": seq_len,
        }
        keys, is_samples = reader.read(stage.section("data", needed=True))
        stage.gives(f"phases.{index}", "", phase | keys | ({"samples_per_step": rows} if is_samples else {}))
        root.gives("tokens_per_step", "tokens", None if is_samples else rows * seq_len)
    if architecture.masks_documents and "nanoset" in reader.kinds:
        if "text" in reader.kinds:
            problem = (
                "would hold for the stages of text too, unlike in nanotron. Tokenize them, or turn it off."
            )
            raise architecture.config.refusal("_use_doc_masking", problem)
        architecture.config.gives("isolate_documents", "_use_doc_masking", True)
    _vocabulary(root.section("tokenizer"), architecture, tensor, reader)


class _Datasets:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.kinds: set[str] = set()
        self.vocab_size: int | None = None  # as a Nanoset states it

    def read(self, data: Section) -> tuple[dict[str, Any], bool]:
        """The phase's keys that name its sources, and whether they hold samples."""
        dataset, seed = data.section("dataset"), data.get("seed", natural, 42)
        data.ignore("num_loading_workers")
        if not dataset.tree:
            name = data.owner.source(data, "dataset", "random", "random", {"random": ENDLESS, "seed": seed})
            data.owner.departs("A random id's target is the next one, and is not drawn apart.")
            return {"mix": {name: 1}}, False
        if "dataset_folder" in dataset.tree:
            return {"mix": self._nanoset(dataset, seed)}, False
        if _NAMED not in dataset.tree:
            raise dataset.refusal(
                "", f"has neither `dataset_folder` nor `{_NAMED}`. Add one, or set it to null."
            )
        is_samples = bool(dataset.tree.keys() & {"sft_dataloader", "debug_max_samples"})
        return {"sources": self._named(dataset, seed, is_samples)}, is_samples

    def _nanoset(self, dataset: Section, seed: int) -> dict[str, float]:
        self.kinds.add("nanoset")
        if isinstance(given := dataset.raw("dataset_folder"), dict):  # as older files have it
            dataset.refuse("`dataset_folder` has weights already. Remove it.", "dataset_weights")
            folders, weights = (
                list(given),
                [dataset.parsed("dataset_folder", w, non_negative) for w in given.values()],
            )
        else:
            folders, weights = (
                dataset.each("dataset_folder", text),
                dataset.each("dataset_weights", non_negative),
            )
        caps, copies = dataset.each("dataset_max_tokens", count), dataset.each("dataset_read_path", text)
        lists: dict[str, list] = {"dataset_weights": weights, "dataset_max_tokens": caps}
        for name, values in (lists | {"dataset_read_path": copies}).items():
            if values and len(values) != len(folders):
                raise dataset.refusal(
                    name, f"has {len(values)} entries for {len(folders)} folders. Give each one."
                )
        if not folders:
            raise dataset.refusal("dataset_folder", "names no folder. Add one.")
        self._note_vocabulary(dataset)
        drops_starts = dataset.get("return_positions", flag, True) and self._architecture.is_llama
        shared = {
            "format": "datatrove",
            "dtype": dataset.get("token_size_in_bytes", choice(**{"2": "uint16", "4": "uint32"})),
            "predict_starts": False if drops_starts else None,
            "seed": seed,
        }
        dataset.ignore(
            "tokenizer_name", "shuffle_files", "skip_in_stream", "pad_samples_to_global_batch_size"
        )
        dataset.ignore("use_old_brrr_dataloader")
        dataset.owner.departs(
            "Every token of a shard is trained on: its remainder, and those between windows."
        )
        mix: dict[str, float] = {}
        for index, folder in enumerate(map(dataset.owner.path, folders)):
            copy = dataset.owner.path(copies[index]) if copies else folder
            place = copy if os.path.isdir(copy) else folder  # noqa: PTH112, never raises
            keys = {"path": place, "max_tokens": caps[index] if caps else None}
            name = dataset.owner.source(dataset, "dataset_folder", folder, folder, keys | shared)
            mix[name] = mix.get(name, 0) + (weights[index] if weights else 1)
        return mix

    def _note_vocabulary(self, dataset: Section) -> None:
        stated, own = dataset.get("vocab_size", count), self._architecture.vocab_size
        if stated and own and stated > own:
            raise dataset.refusal("vocab_size", f"is more than the model's, {own}. Correct one of them.")
        self.vocab_size = max(filter(None, (self.vocab_size, stated)), default=None)

    def _named(self, dataset: Section, seed: int, is_samples: bool) -> list[str]:
        self.kinds.add("samples" if is_samples else "text")
        translation = dataset.owner
        if isinstance(given := dataset.raw(_NAMED), dict):
            shares = {name: dataset.parsed(_NAMED, value, share) for name, value in given.items()}
        else:
            shares = dict.fromkeys(dataset.each(_NAMED, text), 1.0)
        config, splits = (
            dataset.get("hf_dataset_config_name", text),
            dataset.each("hf_dataset_splits", text) or ["train"],
        )
        for split in (split for split in splits if not re.fullmatch(r"[\w.-]+", split)):
            raise dataset.refusal(
                "hf_dataset_splits", f"lehr takes whole splits, not `{split}`. Give a fraction."
            )
        dataset.ignore("dataset_processing_num_proc_per_process", "dataset_overwrite_cache")
        most = dataset.get("debug_max_samples", count)
        if not any(shares.values()) or (most and (len(shares) * len(splits) > 1 or min(shares.values()) < 1)):
            raise dataset.refusal(_NAMED, "needs a data set, and with `debug_max_samples` just one, whole.")
        if is_samples:
            dataset.raw("sft_dataloader")
            keys: dict[str, Any] = {
                "kind": "samples",
                "fields": {"prompt": "prompt", "completion": "completion"},
            }
            dataset.gives("chat", "", {"template": "bare", "overlong": "end"})
            translation.departs(
                "A prompt and its completion are tokenized apart, so no token holds a part of both."
            )
        else:
            keys = {"kind": "text", "field": dataset.get("text_column_name", text, "text"), "repeat": False}
            dataset.gives("separators", "", "own")
            translation.departs("Each text is followed by an end token (EOS), and its tail is kept.")
        names = []
        for place, part in (pair for pair in shares.items() if pair[1]):
            first = most or (str(Span(share=part)) if part < 1 else None)
            for split in splits:
                source = translation.dataset(place, config, split) | keys | {"first": first, "seed": seed}
                names.append(
                    translation.source(dataset, _NAMED, (place, config, split, is_samples), place, source)
                )
        if len(names) > 1:
            translation.departs(
                "Data sets are mixed by their sizes, which on the hub are estimated from the files."
            )
        return names


def _in_order(root: Section) -> dict[int, Section]:
    """By their first steps."""
    if not isinstance(listed := root.raw("data_stages"), list):
        raise root.refusal("data_stages", "expected a list of stages, with `- ` before each.")
    stages: dict[int, Section] = {}
    for index, entry in enumerate(listed):
        stage = Section(root.owner, ("data_stages", str(index)), entry)
        if stages.setdefault(stage.need("start_training_step", count), stage) is not stage:
            raise stage.refusal("start_training_step", "another stage starts at this step. Change one.")
    if 1 not in stages:
        raise root.refusal("data_stages", "no stage has `start_training_step: 1`. Steps count from 1.")
    return dict(sorted(stages.items()))


def _vocabulary(tokenizer: Section, architecture: Architecture, tensor: int, data: _Datasets) -> None:
    """Token files need no tokenizer, so one is taken for them only if it is at hand."""
    translation, key = tokenizer.owner, "tokenizer_name_or_path"
    size, multiple = architecture.vocab_size or data.vocab_size, architecture.vocab_multiple * tensor
    if size:
        architecture.config.gives("model.vocab_size", "vocab_size", -(-size // multiple) * multiple)
    elif multiple > 1 or not tokenizer.raw(key):
        raise architecture.config.refusal(
            "vocab_size", "-1 needs the `vocab_size` of a Nanoset. State one of them."
        )
    tokenizer.ignore("tokenizer_revision", "tokenizer_max_length")
    if data.kinds & {"text", "samples"} or not size:
        tokenizer.gives("tokenizer", key, translation.reference(tokenizer.need(key, text)))
    elif named := tokenizer.get(key, text):
        place = Path(translation.path(named))
        if data.kinds and (os.path.isfile(place) or os.path.isfile(place / "tokenizer.json")):  # noqa: PTH113
            tokenizer.gives("tokenizer", key, str(place))
        else:
            translation.departs(
                f"The tokenizer {named} is not loaded. To have it in the model, pass --tokenizer."
            )
