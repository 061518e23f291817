"""The part of an evaluation in which the model answers tasks. The ranks deal them out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from lehr.corpus.exams import Exams, exams_of
from lehr.data.kinds.tasks import Tasks
from lehr.evaluation import Abandoned
from lehr.exam import TASKS_AT_ONCE, Graded, figures, grade
from lehr.generation.sampling import NotFinite
from lehr.model.network import Network
from lehr.report.metrics import Metrics
from lehr.rewards.reward import Rewarder, open_reward
from lehr.training.feeds.feed import Launch
from lehr.training.policy import sampling_model
from lehr.training.rollouts import shared_out


class Examiner:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        job = launch.job
        self._exams = {phase.name: exams_of(job.run, job.corpus, phase) for phase in job.plan.phases}
        self._rewarders: dict[str, Rewarder] = {}

    def has_work(self, step: int) -> bool:
        return bool(self._exams_at(step).tasks)

    def evaluate(self, step: int, should_stop: Callable[[], bool]) -> Metrics:
        """On all ranks alike, it may raise `Abandoned` or a `SharedRefusal`."""
        exams = self._exams_at(step)
        if not exams.tasks:
            return {}
        with sampling_model(self._launch.engine) as model:
            graded = {
                name: self._graded(model, tasks, exams, should_stop) for name, tasks in exams.tasks.items()
            }
        overall = figures([each for own in graded.values() for each in own])
        return {
            "eval_reward": overall["reward"],
            "eval_exact_match": overall["exact_match"],
            "eval_answers": {name: figures(own) for name, own in graded.items()},
        }

    def _exams_at(self, step: int) -> Exams:
        return self._exams[self._launch.job.plan.phase(step).name]

    def _graded(
        self, model: Network, tasks: Tasks, exams: Exams, should_stop: Callable[[], bool]
    ) -> list[Graded]:
        team = self._launch.team
        chosen = tasks.to_pose(model.spec.position_table, exams.max_tasks)
        graded: list[Graded | None] = []
        at_once = TASKS_AT_ONCE * team.size
        for first in range(0, len(chosen), at_once):
            if should_stop():
                raise Abandoned
            part = chosen[first : first + at_once]
            graded += shared_out(team, len(part), partial(self._own_share, model, tasks, part, exams))
        return [] if None in graded else cast(list[Graded], graded)

    def _own_share(
        self, model: Network, tasks: Tasks, chosen: list[int], exams: Exams, places: range
    ) -> Sequence[Graded | None]:
        key = repr(exams.reward)
        if key not in self._rewarders:
            self._rewarders[key] = open_reward(exams.reward, self._launch.plugins, self._launch.job.run.guard)
        own = [tasks[chosen[place]] for place in places]
        try:
            return grade(model, tasks.prompter.tokenizer, own, self._rewarders[key], exams.max_tokens)
        except NotFinite:  # as with a loss, it is for the guard to end such a run
            return [None for _ in own]
