"""Builds each plain module that a spec names, tries it on a few tokens, and lists its parameters.

So a module that cannot be trained is refused before training starts.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lehr.errors import Refusal
from lehr.model.custom import CustomModel, build_layer, build_module, is_built_in, logits_in
from lehr.model.general.describe import described_general
from lehr.model.network import distinct_weights
from lehr.model.seeding import seeded
from lehr.plugins import Plugins, refusal_for
from lehr.spec.custom import CustomFeedForwardSpec, CustomLayerSpec
from lehr.spec.general import is_general
from lehr.spec.layer import LayerSpec
from lehr.spec.model import LABELS, ModelSpec
from lehr.spec.module import ModuleSpec
from lehr.spec.parameters import Parameter, Role

log = logging.getLogger(__name__)

Layer = TypeVar("Layer", bound=LayerSpec | None)

ROWS = 2
LENGTH = 8
SAVED_TYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def described(spec: ModelSpec, plugins: Plugins) -> ModelSpec:
    if spec.is_described:
        return spec
    if isinstance(spec, ModuleSpec):
        try:
            found = described_general(spec) if is_general(spec) else _described_module(spec, plugins)
            return replace(found, **{label: getattr(spec, label) for label in LABELS})
        except Exception as error:
            raise refusal_for(error, f"`{spec.module.name}`", "model.module") from error

    def layer(spec_of_layer: Layer, key: str) -> Layer:
        if not isinstance(spec_of_layer, CustomLayerSpec):
            return spec_of_layer
        try:
            weights = _layer_weights(spec_of_layer, spec.hidden_size, plugins)
        except Exception as error:
            raise refusal_for(error, f"`{spec_of_layer.name}`", f"model.{key}") from error
        return replace(spec_of_layer, weights=weights)

    cycle = [
        replace(block, mixer=layer(block.mixer, "mixer"), ffn=layer(block.ffn, "ffn")) for block in spec.cycle
    ]
    return replace(spec, pattern=tuple(cycle))


@lru_cache(maxsize=16)  # a run asks several times as it is resolved
def _layer_weights(spec: CustomLayerSpec, width: int, plugins: Plugins) -> tuple[tuple[str, Parameter], ...]:
    module = build_layer(spec, width, plugins, seed="trial")
    weights = _weights_of(module, is_users=not is_built_in(spec))
    ending = [name for name, part in weights.items() if part.role == "hidden" and part.shape[0] == width]
    if ending:
        weights[ending[-1]] = replace(weights[ending[-1]], is_output=True)

    with seeded("trial"):
        x = torch.randn(ROWS, LENGTH, width)
        _shake(module)
    other = x.clone()
    other[:, LENGTH // 2] += 1
    changed = _changed_positions(spec.name, module.eval(), x, other, width)
    if changed[: LENGTH // 2].any():
        _warn_of_lookahead(spec.name)
    elif isinstance(spec, CustomFeedForwardSpec) and changed[LENGTH // 2 + 1 :].any():
        raise Refusal(f"`{spec.name}` looks across positions, which only a mixer may. Name it as `mixer`.")
    return tuple(weights.items())


@lru_cache(maxsize=4)
def _described_module(spec: ModuleSpec, plugins: Plugins, may_resize: bool = True) -> ModuleSpec:
    """A module may have a vocabulary of its own, or round up the one that it is given."""
    name = spec.module.name
    module = build_module(spec, plugins, seed=0).eval()
    model = CustomModel(spec, module)
    with torch.no_grad(), seeded("trial"):
        probe = _logits(model, torch.zeros(ROWS, LENGTH, dtype=torch.long))
    if isinstance(probe, Tensor) and probe.ndim == 3 and probe.shape[2] != spec.vocab_size and may_resize:
        return _described_module(replace(spec, vocab_size=probe.shape[2]), plugins, may_resize=False)
    weights = _weights_of(module)
    if not any(part.is_trainable for part in weights.values()):
        raise Refusal(f"`{name}` has no parameter to train. Check that they require gradients.")
    head = _head_of(module, spec.vocab_size)
    for key, tensor in model.weights().items():
        if head is not None and tensor is head.weight:
            weights[key] = replace(weights[key], role="head")

    with seeded("trial"):
        ids = torch.randint(spec.vocab_size, (ROWS, LENGTH))
        _shake(module)
    ids[0, 0] = spec.vocab_size - 1
    other = ids.clone()
    other[:, LENGTH // 2] = (ids[:, LENGTH // 2] + 1) % spec.vocab_size

    logits = partial(_logits, model)
    if _changed_positions(name, logits, ids, other, spec.vocab_size)[: LENGTH // 2].any():
        _warn_of_lookahead(name)
    if model.head_weight is not None and type(module).forward is not nn.Module.forward:
        with torch.no_grad():
            if not torch.allclose(logits(ids), logits_in(module(ids)), rtol=1e-3, atol=1e-4):
                problem = f"`{name}` gives other logits in `forward` than its `head` of its `hidden_states`."
                raise Refusal(f"{problem} Make them agree, or remove `hidden_states`.")

    tables = [part.shape[1] for part in weights.values() if part.role in ("embedding", "head")]
    width = max(tables or [min(part.shape, default=1) for part in weights.values()])
    custom = replace(spec.module, weights=tuple(weights.items()))
    return ModuleSpec.around(custom, spec.vocab_size, width)


def try_longest_row(spec: ModuleSpec, plugins: Plugins, length: int) -> None:
    """A module with learned positions has only so many."""
    try:
        with torch.no_grad(), seeded("trial"):
            CustomModel(spec, build_module(spec, plugins, seed=0).eval())(
                torch.zeros(1, length, dtype=torch.long)
            )
    except Exception as error:
        refusal = refusal_for(error, f"on a row of {length:,} tokens, `{spec.module.name}`")
        raise Refusal(
            f"{refusal}. Lower `seq_len`, or set `model.context_length`.", "model.module"
        ) from error


def _logits(model: CustomModel, ids: Tensor) -> Tensor:
    hidden = model(ids)
    return model.logits(hidden) if isinstance(hidden, Tensor) else hidden


def _weights_of(module: nn.Module, is_users: bool = True) -> dict[str, Parameter]:
    weights = {}
    for name, tensor in distinct_weights(module).items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in SAVED_TYPES:
            way_out = "Make it a tensor of real numbers, or a buffer with persistent=False."
            raise Refusal(f"`{name}` of the module's state_dict cannot be saved. {way_out}")
        role = _role(module, name, tensor)
        weights[name] = Parameter(
            tuple(tensor.shape),
            role,
            is_trainable=role != "buffer" and tensor.requires_grad,
            exact_type=None if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch."),
            stays_fp32=is_users,
        )
    return weights


def _role(module: nn.Module, name: str, tensor: Tensor) -> Role:
    """By the kind of module that holds it. `state` has AdamW and no weight decay, which suits any tensor."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    if not isinstance(tensor, nn.Parameter):
        return "buffer"
    if key == "bias":
        return "bias"
    if key == "weight" and isinstance(owner, nn.Linear):
        return "hidden"
    if key == "weight" and isinstance(owner, nn.Embedding):
        return "embedding"
    if key == "weight" and isinstance(owner, nn.LayerNorm | nn.RMSNorm):
        return "norm"
    return "state"


def _head_of(module: nn.Module, vocab_size: int) -> nn.Linear | None:
    linears = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    return next(reversed([layer for layer in linears if layer.out_features == vocab_size]), None)


def _shake(module: nn.Module) -> None:
    """Weights that start at zero would hide what a module does."""
    with torch.no_grad():
        for weight in module.parameters():
            if not weight.any():
                weight.normal_(std=0.1)


@torch.no_grad()
def _changed_positions(
    name: str, function: Callable[[Tensor], Tensor], x: Tensor, other: Tensor, channels: int
) -> Tensor:
    """Where the outputs differ, for two inputs that differ at one position."""
    with seeded("trial"):
        first = function(x)
    expected = (ROWS, LENGTH, channels)
    if not isinstance(first, Tensor) or first.shape != expected:
        found = (
            f"the shape {tuple(first.shape)}" if isinstance(first, Tensor) else f"a {type(first).__name__}"
        )
        raise Refusal(f"for {ROWS} rows of {LENGTH}, `{name}` gives {found}. Return a tensor of {expected}.")
    with seeded("trial"):
        second = function(other)
    return (first - second).abs().amax((0, 2)) > 1e-4 * first.abs().max()


def _warn_of_lookahead(name: str) -> None:
    log.warning(f"`{name}` is not causal: it sees the token to be predicted, so the loss will mislead.")
