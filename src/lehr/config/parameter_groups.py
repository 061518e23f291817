"""Each parameter's optimizer, learning rate and weight decay: by its role, then by the run file's rules."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from lehr.config.optimizer import Optimizer, Rule
from lehr.config.run import Run
from lehr.config.trainable import matching, trainable
from lehr.errors import Refusal
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter, Parameters
from lehr.values import decided

UNDECAYED = ("norm", "bias", "state")
TABLES = ("embedding", "head")


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with equal settings are updated together."""

    name: str  # of the optimizer
    multiple: float  # of the base learning rate
    weight_decay: float
    transpose: bool = False
    joined: str | None = None  # the first of the parameters that Muon takes as one matrix


FROZEN = ParameterGroup("frozen", 0.0, 0.0)

Groups = dict[str, ParameterGroup]  # by the parameter's name


def parameter_groups(run: Run, spec: ModelSpec) -> Groups:
    return assign_groups(run.optimizer, trainable(run, spec))


def assign_groups(settings: Optimizer, parameters: Parameters) -> Groups:
    groups = {name: _by_role(settings, name, parameter) for name, parameter in parameters.items()}
    for index, rule in enumerate(settings.rules):
        groups |= _by_rule(rule, f"optimizer.rules.{index}", groups, parameters)
    for name, group in groups.items():
        first = group.joined or name
        if groups[first] != group or _inputs(parameters[first]) != _inputs(parameters[name]):
            problem = f"{first} and {name} are joined, so they need the same inputs and the same settings."
            raise Refusal(problem, "optimizer.rules")
    return groups


def _inputs(parameter: Parameter) -> tuple[int, ...]:
    """Its shape without the outputs."""
    shape = parameter.shape
    return (shape[0], shape[2]) if parameter.is_stack else shape[1:]


def _by_role(settings: Optimizer, name: str, parameter: Parameter) -> ParameterGroup:
    optimizer = settings.name
    if optimizer == "muon" and parameter.role != "hidden":
        optimizer = "adamw"
    multiple = settings.multiples.get(parameter.rate_key, settings.multiples[parameter.role])
    if settings.no_decay is None:
        decays = parameter.role not in UNDECAYED
    else:
        decays = not any(fnmatchcase(name, pattern) for pattern in settings.no_decay)
    decay = decided(settings.weight_decay)
    if parameter.role in TABLES and not parameter.is_hashed and settings.table_decay is not None:
        decay = settings.table_decay
    return ParameterGroup(optimizer, multiple, decay if decays else 0.0)


def _by_rule(rule: Rule, key: str, groups: Groups, parameters: Parameters) -> Groups:
    """Those that it matches, as it changes them."""
    matched = matching(groups, rule.match, f"{key}.match")
    given = {name: value for name, value in vars(rule).items() if value is not None and name != "match"}
    if not given:
        raise Refusal("has no effect. Set `name`, `multiple` or `weight_decay`.", key)
    for_muon = [setting for setting in ("join", "transpose") if setting in given]
    given.pop("join", None)

    changed = {}
    first_of_layer: dict[str, str] = {}
    for name in matched:
        if rule.name == "muon" and len(parameters[name].shape) != 2 and not parameters[name].is_stack:
            raise Refusal(f"Muon takes matrices only, and this matches {name}. Narrow it.", key)
        group = replace(groups[name], **given)
        if for_muon and group.name != "muon":
            raise Refusal(
                f"is for Muon, which does not train {name}. Narrow `match`.", f"{key}.{for_muon[0]}"
            )
        if rule.join is not None:
            first = first_of_layer.setdefault(name.rsplit(".", 2)[0], name)
            group = replace(group, joined=first if rule.join else None)
        changed[name] = group
    return changed
