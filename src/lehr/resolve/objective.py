"""Each phase's objective: which it is, where the data decides, and whether it fits the data."""

import logging
from dataclasses import replace

from lehr.config import Run
from lehr.config.objective import METHODS, Objective
from lehr.config.run import Phase
from lehr.config.schedule import Schedule
from lehr.config.schema import filled
from lehr.errors import Refusal
from lehr.resolve.distillation import fill_distillation
from lehr.resolve.grpo import check_grpo

log = logging.getLogger(__name__)

BY_KIND = {"pairs": "dpo", "labelled": "kto", "tasks": "grpo"}
SAMPLES_PER_STEP = {"pairs": 16, "labelled": 32, "tasks": 16}
DESCRIPTIONS = {
    "text": "text",
    "samples": "chats or instructions",
    "pairs": "pairs (`chosen` and `rejected`)",
    "labelled": "labelled answers (`prompt`, `completion` and `label`)",
    "tasks": "tasks (`prompt`)",
}
FOR_PLUGINS = ("text", "samples", "pairs", "labelled")


def with_own_keys(run: Run) -> Run:
    """Of the objectives that the run names."""
    phases = tuple(
        replace(phase, objective=_with_keys(run, phase.objective, f"phases.{index}.objective"))
        for index, phase in enumerate(run.phases)
    )
    return replace(run, objective=_with_keys(run, run.objective, "objective"), phases=phases)


def fill_objectives(run: Run, asked: Run) -> Run:
    """Its sources have their kinds."""
    run = with_own_keys(replace(run, phases=tuple(_with_objective(run, phase) for phase in run.phases)))
    for index, phase in enumerate(run.phases):
        _check_data(run, phase, f"phases.{index}")
    run = fill_distillation(run, [_kinds(run, phase) for phase in run.phases])
    phases = tuple(_with_batch(run, asked, index) for index in range(len(run.phases)))
    return _with_own_schedules(replace(run, phases=phases), asked)


def _with_keys(run: Run, objective: Objective | None, key: str) -> Objective | None:
    if objective is None:
        return None
    method = objective.method(run.plugins)
    defaults = METHODS[method].defaults if method else {}
    for name in objective.method_keys:
        if name not in defaults:
            way_out = "Remove it." if method else "Move it to `options`, where a plugin gets its arguments."
            raise Refusal(f"has no effect on `{objective.name}`. {way_out}", f"{key}.{name}")
    if defaults and objective.options:
        own = ", ".join(f"`{name}`" for name in defaults)
        problem = f"is for a plugin's objective, and no plugin has `{objective.name}`."
        raise Refusal(
            f"{problem} Name its file with --plugin, or use the keys of lehr's own: {own}.", f"{key}.options"
        )
    if "teacher" in defaults and not objective.teacher:
        raise Refusal(
            "is missing. Name the model to learn from, like `teacher: runs/large`.", f"{key}.teacher"
        )
    objective = filled(objective, **defaults)
    if method == "grpo":
        check_grpo(objective, key)
    return objective


def _kinds(run: Run, phase: Phase) -> dict[str, str]:
    """By source. Token ids, and instructions that are read as text, are text here."""
    sources = {name: run.sources[name] for name in phase.source_names or run.sources}
    return {
        name: source.kind if source.kind in BY_KIND else "samples" if source.has_samples else "text"
        for name, source in sources.items()
    }


def _with_objective(run: Run, phase: Phase) -> Phase:
    kinds = set(_kinds(run, phase).values())
    deciding = next((kind for kind in ("tasks", "labelled", "pairs") if kind in kinds), None)
    if phase.objective or run.objective or deciding is None:
        return phase
    name = BY_KIND[deciding]
    if name in run.plugins:
        problem = f"the data asks for `{name}`, which both lehr and a plugin have."
        raise Refusal(f"{problem} Name it here for the plugin's, or rename that.", "objective")
    return replace(phase, objective=Objective(name))


def _check_data(run: Run, phase: Phase, key: str) -> None:
    method = run.method_of(phase)
    fitting = METHODS[method].data if method else FOR_PLUGINS
    kinds = _kinds(run, phase)
    suitable = [name for name, kind in kinds.items() if kind in fitting]
    for name, kind in kinds.items():
        if kind in fitting:
            continue
        wanted = " or ".join(DESCRIPTIONS[each] for each in fitting)
        problem = (
            f"`{run.objective_of(phase).name}` learns from {wanted}, and `{name}` has {DESCRIPTIONS[kind]}."
        )
        if suitable:
            way_out = (
                f"Give this phase `sources: [{', '.join(suitable)}]`, and the others a phase of their own."
            )
            raise Refusal(f"{problem} {way_out}", key)
        way_out = f"Name other data, or the objective `{BY_KIND.get(kind, 'next_token')}`."
        raise Refusal(f"{problem} {way_out}", f"{key}.objective" if phase.objective else "objective")
    apart = [name for name, kind in kinds.items() if kind in BY_KIND]
    if apart and len(apart) < len(kinds):
        problem = f"`{apart[0]}` has {DESCRIPTIONS[kinds[apart[0]]]}, which share no step with text or chats."
        raise Refusal(f"{problem} Give them a phase of their own, with `sources`.", key)


def _with_batch(run: Run, asked: Run, index: int) -> Phase:
    phase = run.phases[index]
    kind = next(iter(_kinds(run, phase).values()))
    if run.objective_of(phase).on_policy:
        kind = "tasks"
    if run.method_of(phase) == "kto" and run.samples_in(phase) == 1:
        problem = "KTO measures its distance from the reference on the answers of a step's other samples."
        key = (
            f"phases.{index}.samples_per_step" if asked.phases[index].samples_per_step else "samples_per_step"
        )
        raise Refusal(f"{problem} Take at least two.", key)
    if kind not in BY_KIND or run.samples_in(phase):
        return phase
    if asked.phases[index].tokens_per_step:
        problem = f"steps of {DESCRIPTIONS[kind]} are counted in those."
        raise Refusal(f"{problem} Use `samples_per_step`.", f"phases.{index}.tokens_per_step")
    return replace(phase, samples_per_step=SAMPLES_PER_STEP[kind])


def _with_own_schedules(run: Run, asked: Run) -> Run:
    """The rate at which a model imitates would undo it in a phase that learns from feedback."""
    if all(run.learns_from_feedback(phase) for phase in run.phases):
        return run
    phases = list(run.phases)
    for index, phase in enumerate(run.phases):
        if phase.lr or not run.learns_from_feedback(phase):
            continue
        if asked.lr:
            problem = f"`{run.objective_of(phase).name}` needs a far lower learning rate than imitation"
            log.warning(f"{problem}, and shares their `lr`. Give it its own with `phases.{index}.lr`.")
        else:
            phases[index] = replace(phase, lr=Schedule())
    return replace(run, phases=tuple(phases))
