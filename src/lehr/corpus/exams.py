"""Which tasks an evaluation poses in a phase, and how their answers are bounded and scored."""

from dataclasses import dataclass

from lehr.config import Run
from lehr.config.objective import Objective
from lehr.config.plan import PlannedPhase
from lehr.config.reward import USUAL_MAX_TOKENS, Reward
from lehr.corpus.corpus import Corpus
from lehr.data.kinds.tasks import TaskData, Tasks

MOST_HELD_OUT = 256  # of a source's holdout, which grows with the source


@dataclass(frozen=True)
class Exams:
    tasks: dict[str, Tasks]  # by name
    reward: Reward
    max_tokens: int
    max_tasks: int | None  # of each set


def exams_of(run: Run, corpus: Corpus, phase: PlannedPhase) -> Exams:
    """A phase without a reward leaves its tasks alone, as they may have nothing to be scored by."""
    objective = phase.objective or run.objective or Objective()
    named = corpus.answers.items()
    tasks = {name: data.training_samples for name, data in named if isinstance(data, TaskData)}
    is_holdout = False
    trains_on_tasks = any(source.kind == "tasks" for source in run.sources.values())
    if not run.eval.answers and (objective.reward or not trains_on_tasks):
        tasks = corpus.held_out_tasks(run, phase)
        is_holdout = not tasks.keys() <= corpus.evaluation.keys()
    scoring = run.evaluated_by(objective)
    return Exams(
        tasks=tasks,
        reward=scoring.reward or Reward(),
        max_tokens=scoring.max_tokens or USUAL_MAX_TOKENS,
        max_tasks=run.eval.max_tasks or (MOST_HELD_OUT if is_holdout else None),
    )
