"""The names in a run that are not lehr's own, and what such code rules out."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from lehr.config import Run
from lehr.config.objective import METHODS
from lehr.model.custom import PLAIN_FEED_FORWARDS
from lehr.objectives.table import OBJECTIVES
from lehr.optim.table import OPTIMIZERS
from lehr.spec.block import FEED_FORWARDS, MIXERS
from lehr.spec.general import TRANSFORMERS, names_transformers


class Named(NamedTuple):
    """A name that a run uses for code."""

    kind: Literal["model", "model of", "layer", "optimizer", "objective", "loss term"]
    name: str
    key: str
    built_in: Collection[str] = ()  # lehr's own names for this key

    @property
    def is_built_in(self) -> bool:
        return self.name in self.built_in

    @property
    def is_plugin(self) -> bool:
        return not self.is_built_in and self.kind != "model of"


def named_code(run: Run) -> Iterator[Named]:
    if run.model:
        if names_transformers(run.model.module, run.model.module_options):
            yield Named("model of", TRANSFORMERS, "model")
        elif run.model.module:
            yield Named("model", run.model.module, "model.module")
        pattern = {f"model.pattern.{index}": block for index, block in enumerate(run.model.pattern or ())}
        for key, block in {"model": run.model, **pattern}.items():
            if block.mixer:
                yield Named("layer", block.mixer, f"{key}.mixer", MIXERS)
            if block.ffn:
                yield Named("layer", block.ffn, f"{key}.ffn", [*FEED_FORWARDS, *PLAIN_FEED_FORWARDS])

    if not run.optimizer.is_left_open:
        yield Named("optimizer", run.optimizer.name, "optimizer.name", OPTIMIZERS)
    for index, rule in enumerate(run.optimizer.rules):
        if rule.name:
            yield Named("optimizer", rule.name, f"optimizer.rules.{index}.name", OPTIMIZERS)

    of_phases = {f"phases.{index}.objective": phase.objective for index, phase in enumerate(run.phases)}
    for key, objective in {"objective": run.objective, **of_phases}.items():
        if objective:
            methods = [name for name in METHODS if name != objective.name or objective.method(run.plugins)]
            own = list(dict.fromkeys([*OBJECTIVES, *methods]))
            yield Named("objective", objective.name, f"{key}.name", own)
            yield from (Named("loss term", name, f"{key}.terms.{name}") for name in objective.terms or ())


def user_code(run: Run) -> list[Named]:
    return [named for named in named_code(run) if not named.is_built_in]


def needs_plugin_to_open(run: Run) -> bool:
    """Whether the models that it saves do."""
    return any(named.kind in ("model", "layer") for named in user_code(run))


def closed_axes(run: Run) -> dict[str, Named]:
    """Each axis that the run cannot use, with the code that is the reason.

    Only lehr's own code is written for parts of a layer, a row or the stack. Any module can be sharded, but
    an optimizer may need to see whole matrices.
    """
    closed: dict[str, Named] = {}
    for named in user_code(run):
        closed |= dict.fromkeys(("tensor", "context", "pipeline", "expert"), named)
        if named.kind == "optimizer":
            closed["shard"] = named
    return closed
