"""A model's adapter as a PEFT folder.

All pairs are given one rank and one scale, as servers such as vLLM read no patterns of them. What peft cannot
adapt is written whole, with its pair merged.
"""

import json
import logging
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lehr.checkpoint.checkpoint import save_tensors
from lehr.checkpoint.seals import CARD
from lehr.config import ModelSpec
from lehr.data.tokenizer import Tokenizer
from lehr.data.tokenizer_folder import write_template_files
from lehr.errors import Failure, Refusal
from lehr.files import explaining_write, read_json, write_json, write_text, writing_folder
from lehr.formats.families.family import TEXT_MODEL_PREFIX
from lehr.formats.heritage import write_generation, write_licence
from lehr.formats.hf_config import NOTES, OWN_TYPE
from lehr.formats.peft.adapter import naming_of
from lehr.formats.peft.config import CONFIG, WEIGHTS, is_among
from lehr.formats.peft.modules import PREFIX, Modules, module_namings, module_of
from lehr.formats.peft.pairs import Pair, flattened
from lehr.formats.peft.tensors import NOTES_FORMAT
from lehr.formats.peft.trained import WHOLE_MODEL, Trained, trained_in
from lehr.model.network import DTYPES
from lehr.spec.general import GeneralSpec

if TYPE_CHECKING:
    from lehr.saved import SavedModel

log = logging.getLogger(__name__)

# transformers loads these with their towers, and others as a text model.
_LOADED_WITH_TOWERS = ("gemma3", "mistral3")
# In these, peft refuses an adapter for `out_proj`.
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass(frozen=True)
class Layout:
    """Where peft finds each change, by transformers' keys."""

    pairs: dict[str, Pair]
    saved_modules: list[str]
    whole: list[str]  # all of those modules' keys, and the parameters that peft loads by their names alone
    has_biases: bool  # those of the adapted layers


def write_adapter(saved: "SavedModel", path: Path, dtype: str | None) -> None:
    trained = trained_in(saved)
    model_type = _model_type(trained, saved.spec)
    modules = _modules(trained, saved.spec, model_type)
    layout = _lay_out(trained, modules, model_type)
    tensors = {PREFIX + key: _rounded(key, x, dtype) for key, x in _tensors(layout, modules, trained).items()}
    # peft would find a short name among the layers for images too, or take it to mean the experts.
    is_ambiguous = model_type in _LOADED_WITH_TOWERS or any(".experts." in key for key in modules.parts)
    config = _config(layout, modules, trained, may_abbreviate=not is_ambiguous)
    tokenizer = saved.tokenizer_if_any()
    remarks = [*_on_base(trained, model_type), *_on_tables(trained, saved.spec, tokenizer)]
    remarks += _on_precision(trained, modules, layout)

    notes = {key: value for key, value in asdict(trained.notes).items() if value not in (None, "fp32")}
    notes["format"] = NOTES_FORMAT
    heritage = saved.heritage()
    with explaining_write(path), writing_folder(path) as folder:
        save_tensors(tensors, folder / WEIGHTS, {"format": "pt", NOTES: json.dumps(notes)})
        write_json(folder / CONFIG, config)
        if tokenizer:
            tokenizer.save(folder)
            write_template_files(folder, tokenizer.chat_templates)
        write_generation(folder, heritage, tokenizer)
        write_licence(folder, heritage)
        if card := saved.card("peft", remark=" ".join(remarks)):
            write_text(folder / CARD, card)
    for remark in remarks:
        log.warning(remark)


def _model_type(trained: Trained, spec: ModelSpec) -> str | None:
    """The base's. None if it is no folder of transformers'."""
    if trained.base and (path := trained.base.folder / "config.json").is_file():
        model_type = read_json(path).get("model_type")
        return None if model_type == OWN_TYPE else model_type
    return None


def _modules(trained: Trained, spec: ModelSpec, model_type: str | None) -> Modules:
    """Tied as the base is, whatever has become of its tables."""
    if isinstance(spec, GeneralSpec):
        return Modules.of_general(spec)
    signs = TEXT_MODEL_PREFIX.signs if model_type in _LOADED_WITH_TOWERS else ()
    try:
        naming = naming_of(trained.base, spec)
    except Refusal as refusal:
        raise Refusal(f"{refusal} Export the whole model, with `--format lehr`.") from None
    return Modules.of_family(spec, module_namings(naming, signs)[0])


def _lay_out(trained: Trained, modules: Modules, model_type: str | None) -> Layout:
    def keys_with(names: Collection[str]) -> list[str]:
        return [key for key, parts in modules.parts.items() if any(name in names for name in parts)]

    is_mamba = _is_mamba(modules, model_type)
    adapted = keys_with(trained.pairs)
    whole = {*keys_with(trained.whole), *(key for key in adapted if not _takes_pair(key, modules, is_mamba))}
    layers = {module_of(key) for key in adapted if key not in whole and modules.is_linear(key)}
    biases = {key for layer in layers if (key := f"{layer}.bias") in modules.parts}
    has_biases = not biases.isdisjoint(whole)
    owners = {module_of(key) for key in whole - biases}
    saved_modules = [module for module in modules.keys_by_module if module in owners - modules.containers]
    whole |= {key for module in saved_modules for key in modules.keys_by_module[module]}
    whole |= biases if has_biases else set()

    pairs = {key: modules.fused(key, trained.pairs) for key in adapted if key not in whole}
    if not pairs:
        raise Refusal(f"peft takes an adapter for none of the matrices that this one changes. {WHOLE_MODEL}")
    rank = max(pair.rank for pair in pairs.values())
    scale = next(iter(pairs.values())).scale
    pairs = {key: pair.at_scale(scale).widened(rank) for key, pair in pairs.items()}
    return Layout(pairs, saved_modules, [key for key in modules.parts if key in whole], has_biases)


def _is_mamba(modules: Modules, model_type: str | None) -> bool:
    return model_type in _MAMBA_TYPES or modules.embedding.startswith("backbone.")


def _takes_pair(key: str, modules: Modules, is_mamba: bool) -> bool:
    """transformers multiplies by the weight of a Mamba's `dt_proj` without calling the layer."""
    part = modules.parameter(key)
    if not modules.is_linear(key):
        return part.is_stack
    refused = ("dt_proj", "out_proj") if is_mamba else ("dt_proj",)
    return part.takes_adapter and not is_among(module_of(key), refused)


def _tensors(layout: Layout, modules: Modules, trained: Trained) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, pair in layout.pairs.items():
        module = module_of(key)
        own = [other for other in modules.keys_by_module[module] if other in layout.pairs]
        wrapper = module + ".base_layer" * own[::-1].index(key)  # each wraps the one before
        pair = pair.transposed() if key in modules.inputs_first else pair
        pair = flattened(pair) if modules.parameter(key).is_stack else pair
        tensors |= {f"{wrapper}.lora_A.weight": pair.a, f"{wrapper}.lora_B.weight": pair.b}
    for key in layout.whole:
        module, _, own_name = key.rpartition(".")
        is_wrapped = f"{module}.weight" in layout.pairs
        tensors[f"{module}.base_layer.{own_name}" if is_wrapped else key] = modules.whole(
            key, trained.weights
        )
    return tensors


def _rounded(key: str, tensor: Tensor, dtype: str | None) -> Tensor:
    rounded = tensor.to(DTYPES[dtype or "fp32"]) if tensor.is_floating_point() else tensor
    if not rounded.isfinite().all():
        if tensor.isfinite().all():
            raise Failure(f"`{key}` holds a value that is too large for {dtype}. Export in fp32.")
        raise Failure(f"`{key}` is not finite, so no adapter is written. Take an earlier checkpoint.")
    return rounded.contiguous()


def _config(layout: Layout, modules: Modules, trained: Trained, may_abbreviate: bool) -> dict[str, Any]:
    def listed(names: list[str]) -> list[str]:
        return _abbreviated(names, modules) if may_abbreviate else names

    pair = next(iter(layout.pairs.values()))
    alpha = float(f"{pair.scale * pair.rank:.12g}")
    is_path = Path(trained.place).is_absolute() or Path(trained.place).exists()
    base, _, revision = (
        (str(Path(trained.place).absolute()), "", "") if is_path else trained.place.partition("@")
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": pair.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "target_modules": listed([module_of(key) for key in layout.pairs if modules.is_linear(key)]),
        "modules_to_save": listed(layout.saved_modules) or None,
        "bias": "lora_only" if layout.has_biases else "none",
        "fan_in_fan_out": any(map(modules.is_conv1d, layout.pairs)),
        "inference_mode": True,
    }
    # Earlier releases of peft do not know these two.
    if stacks := [key for key in layout.pairs if not modules.is_linear(key)]:
        config["target_parameters"] = stacks
    if modules.is_tied and modules.embedding in layout.whole:
        config["ensure_weight_tying"] = True
    return config


def _abbreviated(chosen: list[str], modules: Modules) -> list[str]:
    """By the last part of their names, where every module with that one is among them."""
    others = {_last(module) for module in {*modules.keys_by_module, *modules.containers} - set(chosen)}
    names = (name if _last(name) in others or _last(name).isdigit() else _last(name) for name in chosen)
    return list(dict.fromkeys(names))


def _last(module: str) -> str:
    return module.rpartition(".")[2]


def _on_base(trained: Trained, model_type: str | None) -> Iterable[str]:
    if trained.base and not model_type:
        yield (
            "transformers cannot load this adapter's base as it is. Write that out with `lehr export`, "
            f"and name the result in {CONFIG}."
        )
    if model_type == "mistral3":
        yield "Load the base with `AutoModelForImageTextToText`, and this with `PeftModel.from_pretrained`."


def _on_tables(trained: Trained, spec: ModelSpec, tokenizer: Tokenizer | None) -> Iterable[str]:
    rows = spec.vocab_size
    if trained.base and rows != trained.base.spec.vocab_size:
        resize = f"Before `PeftModel.from_pretrained`, call `resize_token_embeddings({rows})` on the base"
        if tokenizer and tokenizer.size == rows > trained.base.spec.vocab_size:
            yield f"{resize}; `AutoPeftModelForCausalLM` does that by itself."
        else:
            yield f"{resize}, which `AutoPeftModelForCausalLM` would not do."


def _on_precision(trained: Trained, modules: Modules, layout: Layout) -> Iterable[str]:
    """How transformers comes to the frozen weights that the adapter has learnt on."""
    kind = trained.notes.base
    stored = trained.base.stored_types(may_fetch=False).matrices if trained.base else None
    if kind in (None, "fp32", stored):
        return
    if kind != "nf4":
        yield f"This adapter was trained on its base rounded to {kind}."
        return
    rounded = {key for key, names in modules.parts.items() if trained.frozen.get(names[0]) == "nf4"}
    linear = (key for key in modules.parts if key == modules.head or _is_quantizable(key, modules))
    plain = [module_of(key) for key in linear if key not in rounded or key in layout.whole]
    settings = 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'
    if len(plain) > 1:
        settings += f", llm_int8_skip_modules={json.dumps(plain)}"
    yield (
        "This adapter was trained on its base in NF4. For the same logits, load the base with "
        f"`quantization_config=BitsAndBytesConfig({settings})`."
    )
    if any(modules.parameter(key).is_stack for key in rounded):
        yield "transformers does not quantize the experts, so its logits still differ by their rounding."


def _is_quantizable(key: str, modules: Modules) -> bool:
    part = modules.parameter(key)
    return modules.is_linear(key) or (part.role == "router" and len(part.shape) == 2)
