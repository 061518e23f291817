"""GRPO: a step's prompts are answered by the model as it is, and the answers rewarded and compared."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lehr.config.plan import PlannedPhase
from lehr.data.batch import Batch
from lehr.data.prompts import answer_text
from lehr.data.tasks import Task
from lehr.engine.micro_batches import parts_of
from lehr.engine.stage import Rows, Stage
from lehr.generation import Answer
from lehr.objectives.advantages import advantages_of
from lehr.objectives.head import Head, HeadKernels
from lehr.objectives.objective import Objective
from lehr.objectives.policy_gradient import ADVANTAGE, REFERENCE, ROW, Clipping, Policy, PolicyGradient
from lehr.objectives.table import with_terms
from lehr.report import answers as kept_answers
from lehr.report.answers import Group, Scored
from lehr.report.views import NO_SIGNAL
from lehr.rewards.reward import open_reward
from lehr.training import rollouts
from lehr.training.feeds.feed import Fed, Feed, Launch
from lehr.training.no_signal import SignalWatch
from lehr.training.policy import sampling_model
from lehr.training.starting_weights import StartingWeights
from lehr.values import decided

log = logging.getLogger(__name__)


class GrpoFeed(Feed):
    def __init__(self, launch: Launch, phase: PlannedPhase) -> None:
        super().__init__(launch, phase)
        job = launch.job
        self._tasks = job.corpus.step_tasks(job.plan)
        self._reward = open_reward(self.settings.reward, launch.plugins, job.run.guard)
        self._watch = SignalWatch(job.folder.path, decided(self.settings.max_tokens))
        self._starting_weights: StartingWeights | None = None
        self._has_lost_answers = False

    def build_objective(self) -> Objective:
        settings = self.settings
        clipping = Clipping(decided(settings.clip_low), decided(settings.clip_high))
        self._policy_gradient = PolicyGradient(
            decided(settings.temperature), decided(settings.kl), clipping if settings.updates != 1 else None
        )
        return with_terms(self._policy_gradient, settings, self.launch.plugins)

    def begin(self, steps_done: int, should_stop: Callable[[], bool]) -> None:
        if self.settings.kl:
            self._starting_weights = StartingWeights(self.launch, self.phase, steps_done)

    def fetch(self, number: int) -> Fed:
        settings = self.settings
        tasks = self._tasks[number]
        prompts = [task.ids for task in tasks]
        sampled = rollouts.sample_step(self.launch, self.phase, number, prompts)
        groups = rollouts.shared_out(
            self.launch.team,
            len(tasks),
            lambda places: self._scored([tasks[n] for n in places], [sampled[n] for n in places]),
        )
        if self.launch.team.is_first:
            self._keep(number, groups)
            self._watch.see(number, groups)

        answers = [answer for group in groups for answer in group.answers]
        figures = {
            "reward": fmean(answer.reward for answer in answers),
            **rollouts.figures_of(sampled),
            "uniform_groups": fmean(not group.has_signal for group in groups),
        }
        fed = Fed(self._rows(groups), rollouts.tokens_in(prompts, sampled), figures)
        if not len(fed.batch.labels):
            return replace(fed, skipped=NO_SIGNAL, figures=figures | {"loss": 0.0, "grad_norm": 0.0})
        count = sum(len(answer.ids) for answer in answers if self._counts(answer.stopped))
        return replace(fed, count=count, updates=decided(settings.updates))

    def begin_update(self, index: int, fed: Fed) -> None:
        engine = self.launch.engine
        guard = engine.optimizer.guard
        guard.forget_losses()  # this loss has no level from which it could spike
        if index:  # patience is counted in steps
            guard.excuse(guard.state["rejected_in_a_row"] > 0)
        self._policy_gradient.begin_update(index, fed.batch.labels.shape, engine.device)

    def _scored(self, tasks: Sequence[Task], sampled: Sequence[Sequence[Answer]]) -> list[Group]:
        tokenizer = self.launch.job.tokenizer
        size = decided(self.settings.group)
        texts = [answer_text(tokenizer, answer.ids) for answers in sampled for answer in answers]
        rewards = self._reward.score([task for task in tasks for _ in range(size)], texts)
        groups = []
        for index, (task, answers) in enumerate(zip(tasks, sampled, strict=True)):
            own = slice(index * size, (index + 1) * size)
            advantages = advantages_of(rewards[own], decided(self.settings.scale_advantages))
            scored = [
                Scored(
                    text,
                    answer.ids,
                    answer.stopped,
                    reward,
                    advantage if self._counts(answer.stopped) else 0.0,
                )
                for answer, text, reward, advantage in zip(
                    answers, texts[own], rewards[own], advantages, strict=True
                )
            ]
            groups.append(Group(task.source, task.origin, task.prompt, task.ids, scored))
        return groups

    def _counts(self, stopped: bool) -> bool:
        """Whether an answer is in the loss. One that is not still counts in its group's mean."""
        return stopped or not self.settings.drop_cut_off

    def _rows(self, groups: Sequence[Group]) -> Batch:
        """Of the answers that have a gradient, so the others cost nothing more."""
        has_other_terms = self.settings.kl or self.settings.terms
        prompts = []
        answers = []
        for group in groups:
            for answer in group.answers:
                if answer.advantage or (has_other_terms and self._counts(answer.stopped)):
                    prompts.append(group.prompt_ids)
                    answers.append(answer)
        advantages = np.array([answer.advantage for answer in answers], np.float32)
        batch = rollouts.own_rows(self.launch, self.phase, prompts, answers, {ADVANTAGE: advantages})
        given = {**batch.given, ROW: np.arange(1, len(batch.labels) + 1)}
        if self._starting_weights and answers:
            with self._starting_weights.in_place():
                given[REFERENCE] = self._log_probabilities(batch)
        return replace(batch, given=given)

    def _log_probabilities(self, batch: Batch) -> np.ndarray:
        """Of this rank's targets, in the micro-batches of a step, so that they are rounded alike."""
        engine = self.launch.engine

        def finish(hidden: Tensor, head: Head, rows: Rows) -> Tensor:
            return Policy.of(head, hidden, decided(self.settings.temperature)).log_probabilities(rows.labels)

        values = np.zeros(batch.labels.shape, np.float32)
        with sampling_model(engine) as model:
            stage = Stage(model, HeadKernels.of(engine.device.type, engine.execution.dtype))
            for part in parts_of(batch, engine.execution, together=1):
                micro_batches = Rows.of(part.batch, engine.device).split(part.micro_batch_rows)
                found = torch.cat([stage(None, rows, finish) for rows in micro_batches])
                values[part.rows, : found.shape[1]] = found.cpu().numpy()
        return values

    def _keep(self, number: int, groups: Sequence[Group]) -> None:
        """Each step tries again. If the whole disk is full, the next checkpoint ends the run."""
        folder = self.launch.job.folder.answers
        try:
            kept_answers.write(folder, number, groups)
        except OSError as error:
            if not self._has_lost_answers:
                log.warning(f"Cannot keep the step's answers in {folder}: {error.strerror}. The run goes on.")
            self._has_lost_answers = True
