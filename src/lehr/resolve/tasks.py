"""That a run's tasks can be answered and scored, before any is."""

import logging

from lehr.config import ModelSpec, Plan, Run
from lehr.config.objective import Objective
from lehr.config.refusals import about
from lehr.config.reward import REWARDS, Reward
from lehr.corpus.corpus import Corpus
from lehr.corpus.exams import exams_of
from lehr.data.kinds.tasks import TaskData, Tasks
from lehr.rewards.reward import open_reward

log = logging.getLogger(__name__)


def check_rewards(run: Run, is_only_shown: bool) -> None:
    """Before any data is read. To show a step's answers, the code that has scored them is not needed."""
    for key, reward in run.rewards.items():
        if not is_only_shown or _is_at_hand(reward, run):
            open_reward(reward, run.plugins, run.guard, key)


def _is_at_hand(reward: Reward, run: Run) -> bool:
    return all(name in REWARDS or name in run.plugins for name in reward.parts)


def check_tasks(run: Run, spec: ModelSpec, plan: Plan, corpus: Corpus) -> None:
    scored: dict[tuple[Tasks, str], Reward] = {}  # each set once for each reward
    posed: dict[Tasks, None] = {}
    for phase in plan.phases:
        objective = phase.objective or run.objective or Objective()
        for data in (corpus.training[name] for name in phase.mix.names):
            if isinstance(data, TaskData):
                _warn_of_little_room(data.training_samples, phase.seq_len, objective.max_tokens or 0)
                if objective.reward:
                    scored[data.training_samples, repr(objective.reward)] = objective.reward
        exams = exams_of(run, corpus, phase)
        posed |= dict.fromkeys(exams.tasks.values())
        scored |= {(tasks, repr(exams.reward)): exams.reward for tasks in exams.tasks.values()}
    for (tasks, _), reward in scored.items():
        if _is_at_hand(reward, run):
            with about(tasks.key):
                open_reward(reward, run.plugins, run.guard).check(tasks)
    for tasks in posed:
        tasks.check_positions(spec.position_table)
    if run.eval.enabled and not posed and all(data.is_exact for data in corpus.all):
        _warn_of_no_exam(run)


def _warn_of_no_exam(run: Run) -> None:
    for key in ("reward", "max_tokens", "max_tasks"):
        if getattr(run.eval, key):
            log.warning(
                f"`eval.{key}` has no effect, as no task is evaluated. Name some with `eval.answers`."
            )
    if any(run.objective_of(phase).reward for phase in run.phases):
        log.warning("No tasks are held out. Name some in `eval.answers`, or raise `eval.holdout`.")


def _warn_of_little_room(tasks: Tasks, seq_len: int, max_tokens: int) -> None:
    lengths = tasks.index["length"]
    if count := int(((lengths < seq_len) & (lengths + max_tokens > seq_len)).sum()):
        log.warning(
            f"{tasks.key}: in seq_len {seq_len:,}, {count:,} of {len(tasks):,} prompts leave less than "
            f"`max_tokens`, {max_tokens:,}, for their answers. These are cut off sooner."
        )
