"""Which parameters a run trains: the model's that are not frozen, and LoRA's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Set
from fnmatch import fnmatchcase
from itertools import chain

from lehr.config.run import Lora, Run
from lehr.errors import Refusal
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter, Parameters

_NARROW = (".dt_in.weight", ".b.weight", ".c.weight", ".dt_out.weight")  # of a low rank as they are


def matching(names: Iterable[str], pattern: str, key: str) -> list[str]:
    """`pattern` is globs with | between them. It may name a module, and must match something."""
    names, globs = list(names), pattern.split("|")
    matched = [
        name for name in names if any(fnmatchcase(name, g) or fnmatchcase(name, f"{g}.*") for g in globs)
    ]
    if not matched:
        examples = ", ".join(dict.fromkeys([*names[:3], names[-1]]))
        raise Refusal(f"matches no parameter. `lehr plan --parameters` lists them: {examples}, ...", key)
    return matched


def condensed(chosen: Set[str], names: Iterable[str]) -> list[str]:
    """Globs for exactly the chosen of these names: one for all layers, where all have it."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in names:
        alike[re.sub(r"^blocks\.\d+", "blocks.*", name)].append(name)
    globs = ([glob] if chosen >= set(own) else [n for n in own if n in chosen] for glob, own in alike.items())
    return list(chain(*globs))


def adapted(lora: Lora | None, spec: ModelSpec) -> list[str]:
    """The linear layers that get an adapter."""
    if not lora:
        return []
    matrices = [name for name, parameter in spec.parameters().items() if parameter.role == "hidden"]
    chosen = _all_matching(matrices, lora.targets, "lora.targets") if lora.targets else None
    wanted = (name for name in matrices if (name in chosen if chosen else not name.endswith(_NARROW)))
    return [name.removesuffix(".weight") for name in wanted]


def all_parameters(run: Run, spec: ModelSpec) -> Parameters:
    parameters = spec.parameters()
    for layer in adapted(run.lora, spec):
        assert run.lora
        (outputs, inputs), rank = parameters[f"{layer}.weight"].shape, run.lora.rank
        parameters[f"{layer}.lora_a"] = Parameter((rank, inputs), "adapter")
        parameters[f"{layer}.lora_b"] = Parameter((outputs, rank), "adapter")
    return parameters


def trainable(run: Run, spec: ModelSpec) -> Parameters:
    parameters = all_parameters(run, spec)
    frozen = _all_matching(parameters, run.freeze, "freeze")
    if run.lora:
        own = spec.parameters()
        frozen |= own.keys() - _all_matching(own, run.lora.train or (), "lora.train")
    if frozen >= parameters.keys():
        raise Refusal("leaves nothing to train. Narrow it.", "freeze")
    return {name: parameter for name, parameter in parameters.items() if name not in frozen}


def _all_matching(names: Iterable[str], patterns: tuple[str, ...], key: str) -> set[str]:
    return {
        name for index, pattern in enumerate(patterns) for name in matching(names, pattern, f"{key}.{index}")
    }
