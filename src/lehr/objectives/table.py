"""The run file's `objective` → the object that computes it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from lehr.config import objective as settings
from lehr.errors import Refusal
from lehr.objectives.custom import FromFunction, WeightedTerm, WithTerms, is_reserved
from lehr.objectives.kto import Kto
from lehr.objectives.next_token import NextToken
from lehr.objectives.objective import Objective
from lehr.objectives.pairs import Dpo, Orpo, SimPo
from lehr.objectives.preference import Preference
from lehr.plugins import Plugins, refusal_for

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": NextToken,
}
# Each takes its own keys of the run file. Their rows come from a feed of their own.
PREFERENCES: dict[str, Callable[..., Preference]] = {"dpo": Dpo, "orpo": Orpo, "simpo": SimPo, "kto": Kto}


def rows_together(asked: settings.Objective, plugins: Plugins, key: str = "objective") -> int:
    """A plugin's objective is built to find out."""
    method = asked.method(plugins)
    return (
        settings.METHODS[method].rows_together
        if method
        else build_objective(asked, plugins, key).rows_together
    )


def build_objective(asked: settings.Objective, plugins: Plugins, key: str = "objective") -> Objective:
    code = OBJECTIVES.get(asked.name) or plugins.find(asked.name, key, OBJECTIVES).code
    built = _with_options(asked.name, code, asked.options or {}, key)
    return with_terms(built if isinstance(built, Objective) else FromFunction(built), asked, plugins, key)


def build_preference(asked: settings.Objective) -> Preference:
    """Once it is resolved."""
    return PREFERENCES[asked.name](**{key: getattr(asked, key) for key in asked.method_keys})


def with_terms(
    objective: Objective, asked: settings.Objective, plugins: Plugins, key: str = "objective"
) -> Objective:
    terms = {}
    for name, term in (asked.terms or {}).items():
        term_key = f"{key}.terms.{name}"
        if is_reserved(name):
            raise Refusal("the metrics have a figure of this name already. Rename the term.", term_key)
        function = _with_options(name, plugins.find(name, term_key).code, term.options or {}, term_key)
        terms[name] = WeightedTerm(function, term.weight)
    return WithTerms(objective, terms) if terms else objective


def _with_options(name: str, code: Callable[..., Any], options: dict[str, Any], key: str) -> Any:
    """A class takes them in its constructor, and a function after the forward pass."""
    try:
        if inspect.isclass(code):
            built = code(**options)
        else:
            inspect.signature(code).bind("forward", **options)
            built = partial(code, **options) if options else code
    except Exception as error:
        raise refusal_for(error, f"with the options {options}, `{name}`", key) from error
    members = [built, *getattr(built, "__dict__", {}).values()]
    modules = [member for member in members if isinstance(member, nn.Module)]
    weights = [*members, *(weight for module in modules for weight in module.parameters())]
    if any(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in weights):
        way_out = "Make them a part of the model, or freeze them."
        raise Refusal(f"`{name}` has parameters of its own, which would never be trained. {way_out}", key)
    if not callable(built):
        raise Refusal(f"`{name}` is neither a function nor a lehr.Objective. Make it one.", key)
    return built
