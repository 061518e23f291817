"""Which tasks an evaluation poses in a phase, and how their answers are bounded and scored."""

from dataclasses import dataclass

from lehr.config import Plan, Run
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


def exams_of(run: Run, corpus: Corpus, plan: Plan, phase: PlannedPhase) -> Exams:
    """Other phases take the reward of the run's first that has one, so that the curve is one measure."""
    settings = run.eval
    objectives = [phase.objective or run.objective or Objective() for phase in (phase, *plan.phases)]
    rewarded = next((objective for objective in objectives if objective.reward), Objective())
    tasks = {
        name: data.training_samples for name, data in corpus.answers.items() if isinstance(data, TaskData)
    }
    is_holdout = False
    trains_on_tasks = any(source.kind == "tasks" for source in run.sources.values())
    if not settings.answers and (objectives[0].reward or not trains_on_tasks):
        tasks = corpus.held_out_tasks(run, phase)
        is_holdout = not tasks.keys() <= corpus.evaluation.keys()
    return Exams(
        tasks=tasks,
        reward=settings.reward or rewarded.reward or Reward(),
        max_tokens=settings.max_tokens or rewarded.max_tokens or USUAL_MAX_TOKENS,
        max_tasks=settings.max_tasks or (MOST_HELD_OUT if is_holdout else None),
    )
