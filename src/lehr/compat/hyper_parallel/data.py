"""A hyper_parallel config's `data` → sources, and the one phase that takes a number of samples a step."""

import re
from typing import Any, NamedTuple

from lehr.compat.translation import ENDLESS, Section, choice, count, flag, natural, text
from lehr.config.blend import is_blend, read_blend
from lehr.errors import Refusal

_TYPES = choice("dummy", "hf_datasets", "json_file", "megatron", "preset_pt")
_FOR_TEXT = ("subset", "text_key", "train_size", "template", "streaming")
_FOR_MEGATRON = ("megatron_seed", "eod_token_id", "eod_mask_loss")
_NO_VISION = "this is for vision data, and lehr trains on text only."
_WHOLE_ROWS = "A row has a target at each position, its last one too."


class Budget(NamedTuple):
    steps: int
    epochs: int
    samples_per_step: int


def read_data(data: Section, model: Section, train: Section, budget: Budget) -> int | None:
    """Returns the steps of the schedule, where the data may end the run before it."""
    if str(data.raw("type")).startswith("vl_"):
        raise data.refusal("type", f"`{data.raw('type')}`: {_NO_VISION}")
    data.refuse(f"{_NO_VISION} Remove it.", "image_*", "video_*", "vl_*", "messages_key")
    kind = data.get("type", _TYPES, "dummy")
    shuffle = data.get("shuffle", flag, True)
    phase: dict[str, Any] = {"steps": budget.steps, "seq_len": data.get("max_seq_len", count, 2048)}
    train.gives("samples_per_step", "global_batch_size", budget.samples_per_step)
    is_text = kind in ("hf_datasets", "json_file")
    if kind == "dummy":
        data.gives("sources.data", "type", {"random": ENDLESS})
        data.ignore("train_path")
        data.translation.departs(_WHOLE_ROWS)
    elif kind == "megatron":
        phase["mix"] = _megatron(data, shuffle)
    elif kind == "preset_pt":
        path = data.translation.path(data.need("train_path", text))
        data.gives("sources.data", "train_path", {"path": path, "format": "preset_pt", "shuffle": shuffle})
        data.ignore("max_seq_len")
        phase |= {"seq_len": None, "epochs": budget.epochs}
    else:
        phase |= _text(data, kind, shuffle, budget)
    train.gives("phases.0", "max_steps", phase)
    train.gives("phases.0.epochs", "num_train_epochs", phase.get("epochs"))
    _tokenizer(model, is_text)
    unread = [] if is_text else list(_FOR_TEXT)
    if kind != "megatron":
        unread += _FOR_MEGATRON
    data.ignore(*unread)
    data.ignore("num_workers", "prefetch_factor", "pin_memory", "mmap_bin_files", "pad_token_id")
    return budget.steps if kind == "preset_pt" else None


def _blend(data: Section) -> dict[str, float]:
    """Each prefix's weight."""
    given = data.raw("train_path")
    if isinstance(given, list):
        entries = [word for entry in given for word in (entry if isinstance(entry, list) else [entry])]
        words = [data.parsed("train_path", word, text) for word in entries]
    else:
        whole = data.need("train_path", text)
        words = whole.split() if is_blend(whole.split()) else [whole]
    try:
        return {words[0]: 1.0} if len(words) == 1 else read_blend(words or [""])
    except Refusal as refusal:
        raise data.refusal("train_path", str(refusal)) from None


def _megatron(data: Section, shuffle: bool) -> dict[str, float]:
    """Returns the phase's mix."""
    weights = _blend(data)
    end_id = data.get("eod_token_id", natural)
    seed = data.get("megatron_seed", natural)
    masks_end = data.get("eod_mask_loss", flag)
    if masks_end and end_id is None:
        raise data.refusal("eod_mask_loss", "needs `eod_token_id`. Add that.")
    keys = {
        "format": "megatron",
        "ignore_id": end_id if masks_end else None,
        "seed": seed if shuffle else None,
        "shuffle": shuffle,
    }
    data.translation.departs(_WHOLE_ROWS)
    if not shuffle:
        data.translation.departs("With `shuffle: false`, the files are read in order.")
    mix: dict[str, float] = {}
    for prefix, weight in weights.items():
        path = data.translation.path(re.sub(r"\.(bin|idx)$", "", prefix) + ".bin")
        name = data.translation.source(data, "train_path", path, path, {"path": path} | keys)
        mix[name] = mix.get(name, 0) + weight
    return mix


def _text(data: Section, kind: str, shuffle: bool, budget: Budget) -> dict[str, Any]:
    """Returns the phase's budget."""
    translation = data.translation
    train_size = data.get("train_size", count)
    if kind == "hf_datasets":
        source = translation.dataset(data.need("train_path", text), data.get("subset", text), "train")
        source["kind"] = "text"
        data.ignore("template")
    else:
        paths = data.each("train_path", text) or [data.need("train_path", text)]
        source = {"path": list(map(translation.path, paths)), "format": "json", "kind": "instructions"}
        is_empty = data.get("template", str, "empty") == "empty"
        chat = {"template": "apart"} if is_empty else {"template": "human", "loss": "all"}
        data.gives("chat", "template", chat | {"overlong": "proportional"})
        data.ignore("subset")
    source |= {"shuffle": shuffle, "field": data.get("text_key", text, "text"), "first": train_size}
    data.gives("sources.data", "train_path", source)
    data.gives("separators", "", "own")
    translation.departs(
        "Each text, and each answer that is not cut, is followed by an end token (EOS).",
        "A text longer than max_seq_len keeps its tail, in further rows of the same step.",
    )
    if not data.get("streaming", flag):
        return {"epochs": budget.epochs, "round_epochs": "down"}
    if not train_size:
        return {}
    if train_size < budget.samples_per_step:
        raise data.refusal("train_size", "is less than one step of `global_batch_size` samples. Raise it.")
    return {"steps": min(budget.steps, budget.epochs * (train_size // budget.samples_per_step))}


def _tokenizer(model: Section, is_needed: bool) -> None:
    """Weights bring their own."""
    if not is_needed:
        model.ignore("tokenizer_path")
    elif named := model.get("tokenizer_path", text):
        model.gives("tokenizer", "tokenizer_path", model.translation.reference(named))
    elif not model.raw("weights_path"):
        raise model.refusal("", "text needs a tokenizer. Set `tokenizer_path` or `weights_path`.")
