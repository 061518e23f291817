"""A model of transformers, tried and listed: its config becomes a `GeneralSpec`, or it is refused by name."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch import nn

from lehr.errors import Refusal
from lehr.model.general import library, parts, trials
from lehr.model.general.calls import Caller
from lehr.model.general.library import Model, text_settings
from lehr.model.general.reads import read_outside
from lehr.model.general.stand_in import in_any_layer, stand_in
from lehr.model.seeding import seeded
from lehr.spec.block import BlockSpec
from lehr.spec.custom import CustomMixerSpec
from lehr.spec.general import Config, GeneralLayerSpec, GeneralSpec, config_of, in_block
from lehr.spec.module import ModuleSpec
from lehr.spec.norm import NO_NORM
from lehr.spec.parameters import Parameters

_POSITION_COUNTS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DELTA_CHUNK = 64
_LAYER_DROPS = ("layerdrop", "decoder_layerdrop")


@lru_cache(maxsize=4)  # a run asks several times as it is resolved
def described_general(spec: ModuleSpec) -> GeneralSpec:
    try:
        config = config_of(spec)
        name = f"`{config['model_type']}`"
    except (ValueError, TypeError, KeyError, AttributeError):
        raise Refusal("its `config` is not the text of a config.json. Name the model with `base`.") from None
    try:
        with torch.device("cpu"), seeded("trial"), warnings.catch_warnings(action="ignore"):
            return _described(spec, stand_in(config), name)
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        raise failure_of(error, config["model_type"]) from error


def failure_of(error: Exception, model_type: str) -> Refusal:
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    problem = f"transformers {library.version()} cannot run this `{model_type}` model on text"
    return Refusal(f"{problem} ({reason:.400}). Check its config.json.")


def _described(spec: ModuleSpec, model: Model, name: str) -> GeneralSpec:
    use = trials.use_of(model)
    if use.logits.shape != (1, trials.LENGTH, spec.vocab_size) or not use.logits.isfinite().all():
        raise Refusal(f"{name} does not give one logit for each token, so lehr cannot use it.")
    if use.changed:
        raise Refusal(f"{name} changes `{use.changed[0]}` as it runs, so lehr could not save what it trains.")
    if use.hides_layers:
        raise Refusal(f"{name} forms its layers' gradients outside of autograd, so lehr cannot train it.")
    blocks = parts.block_names(model, use)
    parameters = parts.parameters_of(model, use, blocks)
    bend = trials.bend_of(model)
    caller = Caller(model, taps_head=bend is not None)
    if not trials.is_causal(model, caller):
        is_encoder = getattr(text_settings(model), "is_decoder", None) is False
        way_out = "Set `is_decoder` in its config.json." if is_encoder else "Choose another model."
        raise Refusal(f"{name} is not causal here: a position sees later tokens or other rows. {way_out}")
    if not trials.blocks_repeat(model, caller, blocks):
        blocks = []
    packs = trials.packs(model, caller)
    caching = trials.caching_of(model, caller)
    exposed = read_outside(model, caller, caching)
    parameters = {
        key: replace(part, stays_fp32=True) if in_any_layer(key) in exposed else part
        for key, part in parameters.items()
    }

    width = model.get_input_embeddings().weight.shape[1]
    width = getattr(text_settings(model), "hidden_size", width)
    layers = [_layer(model, in_block(parameters, block), width) for block in blocks]
    layers = layers or [_layer(model, parameters, width)]
    return GeneralSpec(
        vocab_size=spec.vocab_size,
        hidden_size=width,
        layers=len(layers),
        heads=0,
        kv_heads=0,
        head_dim=0,
        ffn_size=0,
        tie_embeddings=False,
        pattern=tuple(BlockSpec(layer, None, NO_NORM) for layer in layers),
        position_table=_most_positions(model),
        logit_scale=(bend or trials.Bend()).scale,
        logit_cap=(bend or trials.Bend()).cap,
        module=CustomMixerSpec(spec.module.name, spec.module.options, tuple(parameters.items())),
        architecture=type(model).__name__,
        block_names=tuple(blocks),
        fuses_head=bend is not None,
        packs=packs,
        caching=caching,
        steady_positions=_steady_positions(model),
        drops_layers=any(getattr(text_settings(model), name, 0) for name in _LAYER_DROPS),
        notices=tuple(_notices(model, parameters)),
    )


def _layer(model: Model, parameters: Parameters, width: int) -> GeneralLayerSpec:
    settings = text_settings(model)
    heads = getattr(settings, "num_attention_heads", 0)
    heads = heads if isinstance(heads, int) else 0
    return GeneralLayerSpec(
        model.config.model_type,
        weights=tuple(parameters.items()),
        attended=width if heads else 0,
        score_heads=heads if settings._attn_implementation == "eager" else 0,
        scan_bytes=_scan_bytes(model, parameters),
    )


def _scan_bytes(model: Model, parameters: Parameters) -> int:
    """Measured without fused kernels. Mamba keeps its states, and a chunked scan each head's scores."""
    chunks = (getattr(text_settings(model), name, None) for name in ("mamba_chunk_size", "chunk_size"))
    chunk = next(filter(None, chunks), _DELTA_CHUNK)
    decays = (part for name, part in parameters.items() if name.endswith("A_log"))
    return sum(12 * part.size if len(part.shape) in (2, 3) else 24 * part.size * chunk for part in decays)


def positions_in(model: Model) -> int:
    """That its config states, or 0."""
    counts = (getattr(text_settings(model), name, None) for name in _POSITION_COUNTS)
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def _most_positions(model: Model) -> int:
    """0 where RoPE goes on without end. Any other kind of position may be looked up in a table."""
    if ropes := _ropes(model):
        # Beyond its positions the dynamic kind remembers earlier calls, which no checkpoint holds.
        return positions_in(model) if any(rope.get("rope_type") == "dynamic" for rope in ropes) else 0
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx:
            return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts on from its padding
    return positions_in(model)


def _steady_positions(model: Model) -> int:
    switching = (rope for rope in _ropes(model) if rope.get("rope_type") == "longrope")
    return min((rope["original_max_position_embeddings"] for rope in switching), default=0)


def _ropes(model: Model) -> list[Config]:
    """One for all layers, or one for each type."""
    settings = getattr(text_settings(model), "rope_parameters", None) or {}
    by_type = [rope for rope in settings.values() if isinstance(rope, dict)]
    return by_type or ([settings] if settings else [])


def _notices(model: Model, parameters: Parameters) -> Iterator[str]:
    if parts.has_experts(model):
        yield "Its routers learn from the objective alone: no auxiliary loss or bias balances the experts."
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    frozen = {name: parameters[name] for name in trained if not parameters[name].is_trainable}
    if frozen:
        places = dict.fromkeys(".".join(name.split(".")[:2]) for name in frozen)
        count = sum(part.size for part in frozen.values())
        yield (
            f"{count:,} parameters that no text reaches stay as they are, "
            f"and are in the export: {', '.join(places):.200}."
        )
