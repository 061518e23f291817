"""The parts of a model of transformers in lehr's terms: its blocks, and each parameter's role."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from lehr.model.general.library import Model, text_settings
from lehr.model.general.stand_in import in_any_layer
from lehr.model.general.trials import Use
from lehr.model.network import distinct_weights
from lehr.spec.parameters import Parameter, Parameters, Role

_ROUTER = re.compile(r"(^|\.)(router|gate)(\.(layer|proj|wg|classifier))?$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def block_names(model: Model, use: Use) -> list[str]:
    """The entries of its outermost lists of layers that a text passes, as far as they share no weight."""
    uses = _uses(model)

    def is_block(name: str, layer: nn.Module) -> bool:
        weights = dict(layer.named_parameters(name))
        is_passed = any(weight.ndim > 1 for key, weight in weights.items() if key in use.reached)
        is_layer = next(layer.children(), None) is not None and type(layer).forward is not nn.Module.forward
        return is_passed and is_layer and all(uses[weight] == 1 for weight in weights.values())

    return [name for name, layer in _listed(model, "") if is_block(name, layer)]


def _uses(model: Model) -> Counter[Tensor]:
    return Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))


def _listed(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _listed(child, f"{prefix}{name}.")


def parameters_of(model: Model, use: Use, blocks: list[str]) -> Parameters:
    """What lies outside the blocks, and what no text reaches, is frozen: towers for images and sound."""
    reached = set(map(in_any_layer, use.reached))
    linear = {in_any_layer(name): is_plain for name, is_plain in use.linear.items()}
    inside = tuple(f"{block}." for block in blocks)
    uses = _uses(model)
    parameters = {}
    for name, tensor in distinct_weights(model).items():
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            exact_type = str(tensor.dtype).removeprefix("torch.")
            parameters[name] = Parameter(
                tuple(tensor.shape), "buffer", is_trainable=False, exact_type=exact_type
            )
            continue
        is_used = in_any_layer(name) in reached or name.startswith(inside)
        part = _parameter(model, name, tensor, linear)
        if part.role == "hidden" and uses[tensor] > 1:  # an adapter would act in one place, and merged in all
            part = replace(part, takes_adapter=False)
        if part.role == "head" and not linear.get(in_any_layer(_head_name(model)), True):
            part = replace(part, stays_fp32=True)
        parameters[name] = replace(part, is_trainable=tensor.requires_grad and is_used)
    return parameters


def _head_name(model: Model) -> str:
    return next(name for name, layer in model.named_modules() if layer is model.get_output_embeddings())


def _parameter(model: Model, name: str, tensor: Tensor, linear: dict[str, bool]) -> Parameter:
    """`linear` says of each linear layer that is called whether it is a plain one."""
    path, _, key = name.rpartition(".")
    owner = model.get_submodule(path)
    shape = tuple(tensor.shape)
    experts = _setting(model, _EXPERT_COUNTS)
    role: Role = "state"  # which has AdamW and no weight decay, and suits any tensor
    if tensor is getattr(model.get_output_embeddings(), "weight", None):
        role = "head"
    elif key.endswith("bias"):
        role = "bias"
    elif "Norm" in type(owner).__name__:
        role = "norm"
    elif isinstance(owner, nn.Embedding):
        role = "embedding"
    elif len(shape) == 2 and shape[0] == experts and _ROUTER.search(path):
        role = "router"
    elif len(shape) == 3 and shape[0] == experts and "Conv" not in type(owner).__name__:
        active = _setting(model, _ACTIVE_COUNTS) or 1
        return Parameter(shape, "hidden", active_experts=active, takes_adapter=False)
    elif key == "weight" and type(owner).__name__ == "Conv1D":
        role = "hidden"
    elif key == "weight" and isinstance(owner, nn.Linear) and linear.get(in_any_layer(path), True):
        # An adapter works when its layer is called, and some models only read the weight.
        return Parameter(shape, "hidden", takes_adapter=in_any_layer(path) in linear)
    return Parameter(shape, role)


def has_experts(model: Model) -> bool:
    return _setting(model, _EXPERT_COUNTS) > 1


def _setting(model: Model, names: tuple[str, ...]) -> int:
    """A number that architectures have under several names, or 0."""
    values = (getattr(text_settings(model), name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
