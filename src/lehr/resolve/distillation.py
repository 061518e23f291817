"""The keys of `distill` that depend on each other and on the data."""

from collections.abc import Mapping
from dataclasses import replace

from lehr.config import Run
from lehr.config.objective import METHODS, Objective
from lehr.config.schema import filled
from lehr.config.teachers import lessons
from lehr.errors import Refusal


def fill_distillation(run: Run, kinds: list[Mapping[str, str]]) -> Run:
    """`kinds` has the kind of each source, for each phase."""
    by_key: dict[str, dict[str, str]] = {}
    for lesson in lessons(run):
        by_key.setdefault(lesson.key, {}).update(kinds[lesson.place])

    def of(objective: Objective | None, key: str) -> Objective | None:
        return _filled(objective, by_key[key], key) if objective and key in by_key else objective

    phases = tuple(
        replace(phase, objective=of(phase.objective, f"phases.{index}.objective"))
        for index, phase in enumerate(run.phases)
    )
    return replace(run, objective=of(run.objective, "objective"), phases=phases)


def _filled(objective: Objective, kinds: Mapping[str, str], key: str) -> Objective:
    tasks = [name for name, kind in kinds.items() if kind == "tasks"]
    texts = [name for name, kind in kinds.items() if kind == "text"]
    if tasks and objective.on_policy is False:
        problem = f"`{tasks[0]}` has tasks, on which only the student's own answers can be distilled."
        raise Refusal(f"{problem} Remove this key.", f"{key}.on_policy")
    if tasks and len(tasks) < len(kinds) and not objective.on_policy:
        raise Refusal("is shared by phases with and without tasks. Give each phase its own.", key)
    if not (tasks or objective.on_policy):
        for name in ("group", "max_tokens"):
            if getattr(objective, name):
                raise Refusal(
                    "has no effect without `on_policy: true`. Add that, or remove it.", f"{key}.{name}"
                )
        return filled(objective, on_policy=False, divergence="forward")
    if texts:
        problem = f"`{texts[0]}` is text, and has no prompts for the student to answer."
        raise Refusal(f"{problem} Name tasks, chats or instructions, or remove this key.", f"{key}.on_policy")
    if objective.cross_entropy:
        problem = "would have the student imitate its own answers."
        raise Refusal(
            f"{problem} Remove it, or give it to a phase that is not on-policy.", f"{key}.cross_entropy"
        )
    max_tokens = METHODS["grpo"].defaults["max_tokens"]
    return filled(objective, on_policy=True, divergence="reverse", group=1, max_tokens=max_tokens)
