"""Which parameters a run trains: the model's that are not frozen, and LoRA's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Set
from fnmatch import fnmatchcase
from functools import partial

from lehr.config.optimizer import Lora
from lehr.config.run import Run
from lehr.errors import Refusal
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import ZEROS, Parameter, Parameters, uniform, within


def matching(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """`pattern` is globs with | between them. It may name a module, and must match something."""
    names = list(names)
    globs = [glob + suffix for glob in pattern.split("|") for suffix in ("", ".*")]
    matched = [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]
    if not matched:
        examples = ", ".join(dict.fromkeys([*names[:3], *names[-1:]]))
        raise Refusal(f"matches no parameter. `lehr plan --parameters` lists them: {examples}, ...", key)
    return matched


def trains_head(parameters: Parameters, trained: Iterable[str]) -> bool:
    return any(parameters[name].role == "head" for name in trained)


def condensed(chosen: Set[str], names: Iterable[str]) -> list[str]:
    """Globs for exactly the chosen of these names: one for all layers, where all have it."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in names:
        alike[re.sub(r"^blocks\.\d+", "blocks.*", name)].append(name)
    globs = []
    for glob, own in alike.items():
        globs += [glob] if chosen >= set(own) else [name for name in own if name in chosen]
    return globs


def adapted(lora: Lora | None, spec: ModelSpec) -> list[str]:
    """The linear layers that get an adapter."""
    if not lora:
        return []
    parameters = spec.parameters().items()
    matrices = {name: part for name, part in parameters if part.role == "hidden" and part.takes_adapter}
    if lora.targets:
        _refuse_routers(lora.targets, spec)
        chosen = all_matching(matrices, lora.targets, "lora.targets")
    else:
        chosen = {name for name, part in matrices.items() if not part.is_narrow}
    return [name.removesuffix(".weight") for name in matrices if name in chosen]


def _refuse_routers(targets: tuple[str, ...], spec: ModelSpec) -> None:
    for index, pattern in enumerate(targets):
        if spec.mixtures and "router" in pattern:
            problem = "a router is too small for an adapter. Name it in `lora.train` to train it whole."
            raise Refusal(problem, f"lora.targets.{index}")


def adapter(weight: Parameter, rank: int) -> Parameters:
    """The factor that shares the weight's split dimension is split with it. A stack's are stacks."""
    *experts, outputs, inputs = weight.shape
    dim = weight.split.dim if weight.split else None
    factor = partial(Parameter, role="adapter", active_experts=weight.active_experts)
    return {
        "lora_a": factor(
            (*experts, rank, inputs), start=uniform(inputs), split=weight.split if dim == 1 else None
        ),
        "lora_b": factor((*experts, outputs, rank), start=ZEROS, split=weight.split if dim == 0 else None),
    }


def all_parameters(run: Run, spec: ModelSpec) -> Parameters:
    parameters = spec.parameters()
    if run.lora:
        for layer in adapted(run.lora, spec):
            parameters |= within(layer, adapter(parameters[f"{layer}.weight"], run.lora.rank))
    return parameters


def trainable(run: Run, spec: ModelSpec) -> Parameters:
    parameters = all_parameters(run, spec)
    frozen = all_matching(parameters, run.freeze, "freeze")
    frozen |= {name for name, parameter in parameters.items() if not parameter.is_trainable}
    if run.lora:
        own = spec.parameters()
        frozen |= own.keys() - all_matching(own, run.lora.train or (), "lora.train")
    if frozen >= parameters.keys():
        raise Refusal("leaves nothing to train. Narrow it.", "freeze")
    return {name: parameter for name, parameter in parameters.items() if name not in frozen}


def all_matching(names: Iterable[str], patterns: tuple[str, ...], key: str) -> set[str]:
    matched: set[str] = set()
    for index, pattern in enumerate(patterns):
        matched.update(matching(names, pattern, f"{key}.{index}"))
    return matched
