"""Which optimizer, rate and decay each parameter gets: by its role, then by the run file's rules."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from lehr.config.model import ModelSpec
from lehr.config.run import Optimizer, OptimizerName, Run
from lehr.config.trainable import matching, trainable
from lehr.errors import Refusal
from lehr.spec.parameters import OUTPUTS, Parameters

UNDECAYED = ("norm", "bias", "state")


@dataclass(frozen=True)
class ParameterGroup:
    name: OptimizerName | Literal["frozen"]
    multiple: float  # of the base rate
    weight_decay: float
    transpose: bool = False
    joined: str | None = None  # the first of the parameters that Muon takes as one matrix


FROZEN = ParameterGroup("frozen", 0.0, 0.0)


def parameter_groups(run: Run, spec: ModelSpec) -> dict[str, ParameterGroup]:
    return treatments(run.optimizer, spec, trainable(run, spec))


def treatments(
    settings: Optimizer, spec: ModelSpec, trained: Parameters | None = None
) -> dict[str, ParameterGroup]:
    """Of the `trained` parameters, which by default are all of the model's."""
    assert settings.weight_decay is not None, "the run is not resolved"
    parameters = trained or spec.parameters()

    def decays(name: str) -> bool:
        if settings.no_decay is None:
            return parameters[name].role not in UNDECAYED
        return not any(fnmatchcase(name, pattern) for pattern in settings.no_decay)

    def multiple(name: str) -> float:
        usual = settings.multiples[parameters[name].role]
        return settings.multiples.get("output", usual) if name.endswith(OUTPUTS) else usual

    table = {
        name: ParameterGroup(
            "adamw" if settings.name == "muon" and parameter.role != "hidden" else settings.name,
            multiple(name),
            settings.weight_decay if decays(name) else 0.0,
        )
        for name, parameter in parameters.items()
    }
    for index, rule in enumerate(settings.rules):
        key = f"optimizer.rules.{index}"
        matched = matching(table, rule.match, f"{key}.match")
        settings_given = {name for name, value in vars(rule).items() if value is not None} - {"match"}
        if not settings_given:
            raise Refusal("has no effect. Set `name`, `multiple` or `weight_decay`.", key)
        changes = {name: getattr(rule, name) for name in settings_given - {"join"}}
        for name in matched:
            if rule.name == "muon" and len(parameters[name].shape) != 2:
                raise Refusal(f"Muon takes matrices only, and this matches {name}. Narrow it.", key)
            table[name] = replace(table[name], **changes)
            for setting in settings_given & {"join", "transpose"} if table[name].name != "muon" else ():
                raise Refusal(
                    f"is for Muon, which does not train {name}. Narrow `match`.", f"{key}.{setting}"
                )
        if rule.join is not None:
            firsts: dict[str, str] = {}
            for name in matched:
                first = firsts.setdefault(name.rsplit(".", 2)[0], name)
                table[name] = replace(table[name], joined=first if rule.join else None)
    for name, treatment in table.items():
        first = treatment.joined or name
        if table[first] != treatment or parameters[first].shape[1:] != parameters[name].shape[1:]:
            problem = f"{first} and {name} are joined, so they need the same inputs and the same settings."
            raise Refusal(problem, "optimizer.rules")
    return table
