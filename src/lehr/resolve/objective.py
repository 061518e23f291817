"""Each phase's objective: which it is, where the data decides, and whether it fits the data."""

from dataclasses import replace

from lehr.config import Run
from lehr.config.objective import METHODS, Objective
from lehr.config.run import Phase
from lehr.config.schema import filled
from lehr.errors import Refusal

BY_KIND = {"pairs": "dpo", "labelled": "kto", "tasks": "grpo"}
SAMPLES_PER_STEP = {"pairs": 16, "labelled": 32, "tasks": 16}


def with_own_keys(run: Run) -> Run:
    """Of the objectives that the run names."""
    phases = tuple(
        replace(phase, objective=_with_keys(run, phase.objective, f"phases.{index}.objective"))
        for index, phase in enumerate(run.phases)
    )
    return replace(run, objective=_with_keys(run, run.objective, "objective"), phases=phases)


def fill_objectives(run: Run) -> Run:
    """Its sources have their kinds."""
    phases = tuple(_for_its_data(run, phase) for phase in run.phases)
    return with_own_keys(replace(run, phases=phases))


def _for_its_data(run: Run, phase: Phase) -> Phase:
    kinds = [run.sources[name].kind for name in phase.source_names or run.sources]
    kind = next((kind for kind in kinds if kind in BY_KIND), None)
    if kind is None:
        return phase
    if not (phase.objective or run.objective):
        phase = replace(phase, objective=Objective(BY_KIND[kind]))
    return phase if run.samples_in(phase) else replace(phase, samples_per_step=SAMPLES_PER_STEP[kind])


def _with_keys(run: Run, objective: Objective | None, key: str) -> Objective | None:
    if objective is None:
        return None
    method = objective.method(run.plugins)
    defaults = METHODS[method].defaults if method else {}
    for name in objective.method_keys:
        if name not in defaults:
            way_out = "Remove it." if method else "Move it to `options`, where a plugin gets its arguments."
            raise Refusal(f"has no effect on `{objective.name}`. {way_out}", f"{key}.{name}")
    return filled(objective, **defaults)
