"""Distillation's feed: it loads the teacher, and gives the data as it is or the student's own answers."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain

import numpy as np

from lehr.data.batch import Batch
from lehr.data.batches import Batches
from lehr.errors import Failure, Refusal
from lehr.kernels.divergence import Divergence
from lehr.objectives.distillation import Distillation
from lehr.objectives.objective import Objective
from lehr.objectives.table import with_terms
from lehr.training import rollouts
from lehr.training.feeds.feed import Fed, Feed
from lehr.training.teacher import load_teacher
from lehr.values import IGNORED, decided


class DistillationFeed(Feed):
    def build_objective(self) -> Objective:
        settings = self.settings
        kind = Divergence(settings.divergence == "reverse", decided(settings.temperature))
        own_positions = self.launch.engine.placement.own_targets
        self._distillation = Distillation(None, kind, decided(settings.cross_entropy), own_positions)
        return with_terms(self._distillation, settings, self.launch.plugins)

    def begin(self, steps_done: int, should_stop: Callable[[], bool]) -> None:
        if steps_done >= self.phase.last_step:  # only its evaluation is left
            return
        launch = self.launch
        launch.team.all_gather("an earlier phase's model is written")
        try:
            if launch.engine.placement.stages[-1].model.is_last:
                self._distillation.teacher = load_teacher(
                    launch.job, launch.engine, self.phase, launch.plugins
                )
        except Refusal as refusal:  # no step is at fault, and the run was saved when the last phase ended
            raise Failure(str(refusal)) from None
        launch.team.all_gather("the teacher is loaded")

    def end(self) -> None:
        """An export needs the room."""
        self._distillation.teacher = None

    def fetch(self, number: int) -> Fed:
        settings = self.settings
        if not settings.on_policy:
            return super().fetch(number)
        prompts = self._prompts(number)
        groups = rollouts.sample_step(self.launch, self.phase, number, prompts)
        repeated = [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group]
        # Rows that bring values of their own are cut by length.
        given = {"prompt": np.arange(len(prompts)).repeat(decided(settings.group))}
        batch = rollouts.own_rows(self.launch, self.phase, repeated, list(chain(*groups)), given)
        return Fed(batch, rollouts.tokens_in(prompts, groups), rollouts.figures_of(groups))

    def _prompts(self, number: int) -> list[list[int]]:
        """Of the whole step."""
        job = self.launch.job
        if job.run.sources[self.phase.mix.names[0]].kind == "tasks":
            return [task.ids for task in job.corpus.step_tasks(job.plan)[number]]
        return prompts_in(self._all_rows[number])

    @cached_property
    def _all_rows(self) -> Batches:
        return self.launch.job.batches()


def prompts_in(batch: Batch) -> list[list[int]]:
    """Of each sample, all that precedes its last answer."""
    opens = np.zeros(batch.labels.shape, bool) if batch.starts is None else batch.starts.copy()
    opens[:, 0] = True
    cuts = np.flatnonzero(opens)[1:]
    prompts = []
    for ids, labels in zip(
        *(np.split(x.ravel(), cuts) for x in (batch.input_ids, batch.labels)), strict=True
    ):
        answers = np.flatnonzero(np.diff((labels != IGNORED).astype(int), prepend=0) > 0)
        if len(answers):  # else it is padding
            prompts.append(ids[: answers[-1] + 1].tolist())
    return prompts
