"""Which teachers a run names, and how they are held."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from lehr.config.frozen import types_for
from lehr.config.objective import Objective
from lehr.config.optimizer import FrozenType
from lehr.config.run import Precision, Run, product_type
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters
from lehr.values import decided


class Lesson(NamedTuple):
    """A phase that has a teacher."""

    place: int  # among the phases
    name: str
    settings: Objective
    key: str  # of the objective

    @property
    def teacher(self) -> str:
        return decided(self.settings.teacher)


def lessons(run: Run) -> Iterator[Lesson]:
    for place, (name, phase) in enumerate(zip(run.phase_names, run.phases, strict=True)):
        settings = run.objective_of(phase)
        if settings.teacher:
            yield Lesson(
                place, name, settings, f"phases.{place}.objective" if phase.objective else "objective"
            )


def teachers_of(run: Run) -> dict[str | None, str]:
    """By the name of the phase whose own objective has each, and under None that of the run's."""
    objectives = {name: phase.objective for name, phase in zip(run.phase_names, run.phases, strict=True)}
    named: dict[str | None, Objective | None] = {None: run.objective, **objectives}  # type: ignore[dict-item]
    return {name: objective.teacher for name, objective in named.items() if objective and objective.teacher}


def with_teachers(run: Run, change: Callable[[str | None, str], str]) -> Run:
    """`change` gets each entry of `teachers_of`."""
    return _changed(run, lambda name, each: replace(each, teacher=change(name, decided(each.teacher))))


def with_teacher_specs(run: Run, specs: Mapping[str, ModelSpec]) -> Run:
    """For the estimates. `specs` are by teacher."""
    return _changed(run, lambda _, each: replace(each, teacher_spec=specs.get(decided(each.teacher))))


def _changed(run: Run, change: Callable[[str | None, Objective], Objective]) -> Run:
    def changed(name: str | None, objective: Objective | None) -> Objective | None:
        return change(name, objective) if objective and objective.teacher else objective

    phases = tuple(
        replace(phase, objective=changed(name, phase.objective))
        for name, phase in zip(run.phase_names, run.phases, strict=True)
    )
    return replace(run, objective=changed(None, run.objective), phases=phases)


def teacher_types(parameters: Parameters, settings: Objective, precision: Precision) -> dict[str, FrozenType]:
    """Of those that are not held in fp32."""
    usual = product_type(precision)
    return types_for(parameters, settings.teacher_base or usual, usual, frozenset())
