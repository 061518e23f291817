"""Which optimizer, rate and decay each parameter gets: by its role, then by the run file's rules."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from lehr.config.model import ModelSpec
from lehr.config.run import Optimizer, OptimizerName
from lehr.errors import Refusal


UNDECAYED = ("norm", "bias", "state")


@dataclass(frozen=True)
class Treatment:
    name: OptimizerName
    multiple: float  # of the base rate
    weight_decay: float


def treatments(settings: Optimizer, spec: ModelSpec) -> dict[str, Treatment]:
    assert settings.weight_decay is not None, "the run is not resolved"
    parameters = spec.parameters()
    table = {
        name: Treatment(
            settings.name if parameter.role == "hidden" else "adamw",
            settings.multiples[parameter.role],
            0.0 if parameter.role in UNDECAYED else settings.weight_decay,
        )
        for name, parameter in parameters.items()
    }
    for index, rule in enumerate(settings.rules):
        key = f"optimizer.rules.{index}"
        matched = [name for name in table if fnmatchcase(name, rule.match)]
        if not matched:
            raise Refusal("matches no parameter. `lehr plan --parameters` lists them.", f"{key}.match")
        changes = {name: value for name, value in vars(rule).items() if value is not None and name != "match"}
        if not changes:
            raise Refusal("has no effect. Set `name`, `multiple` or `weight_decay`.", key)
        for name in matched:
            if rule.name == "muon" and len(parameters[name].shape) != 2:
                raise Refusal(f"Muon takes matrices only, and this matches {name}. Narrow it.", key)
            table[name] = replace(table[name], **changes)
    return table
