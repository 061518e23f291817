"""The one step: forward and backward over each micro-batch, a sum over ranks, and the optimizer's update.

It queues its work and never waits for the device. It decides nothing: `Execution` says how to compute.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor
from torch.profiler import record_function

from lehr.data.batch import Batch
from lehr.engine.balance import Balance
from lehr.engine.integrity import ModelOutline
from lehr.engine.loss_scale import LossScale
from lehr.engine.micro_batches import parts_of
from lehr.engine.placement import Placement, State
from lehr.engine.scorer import Scorer
from lehr.engine.setup import Execution, Setup
from lehr.engine.shortcuts import shortcuts
from lehr.engine.stage import Rows
from lehr.engine.totals import QueuedStep, Totals, now
from lehr.hardware import using_tf32
from lehr.kernels.native import library
from lehr.model.seeding import seeded
from lehr.objectives.custom import checked
from lehr.objectives.head import Head
from lehr.objectives.next_token import NextToken
from lehr.objectives.objective import Forward, Objective
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.values import IGNORED, decided

log = logging.getLogger(__name__)

NEXT_TOKEN = NextToken()


class Engine:
    def __init__(self, setup: Setup, placement: Placement, plugins: Plugins = NO_PLUGINS) -> None:
        self.placement = placement
        self.device = placement.device
        self.model = placement.stages[0].model
        self.optimizer = placement.build_optimizer(setup, plugins)
        self.loss_scale = LossScale(self.device) if setup.execution.precision == "fp16" else None
        self._balance = Balance(setup, placement)
        for stage in placement.stages:
            stage.new_tallies = self._balance.new_tallies
        self._setup = setup
        self._outlines = [ModelOutline(stage.model.module) for stage in placement.stages]
        self._has_warned_of_unused = False
        self._clock = now(self.device)
        self.execute_as(setup.execution)

    def step(
        self,
        batch: Batch,
        rate: float,
        supervised: int | None = None,
        objective: Objective = NEXT_TOKEN,
        number: int = 0,
    ) -> QueuedStep:
        """`batch` has this rank's rows. `supervised` is the objective's count of the whole step."""
        totals = self.accumulate(batch, supervised or objective.count(batch), objective, number)
        return self.update(totals, rate, number)

    def accumulate(self, batch: Batch, count: int, objective: Objective, number: int) -> Totals:
        """Sets the gradients of the step's mean loss. After an error, one device may try it again."""
        placement = self.placement
        if not objective.uses_dropout:
            batch = replace(batch, keys=None)
        parts = parts_of(batch, self.execution, objective.rows_together)
        is_counted = bool(self._setup.spec.mixtures)
        placed = [
            Rows.of(part.batch, self.device, is_counted).for_head(placement.own_targets) for part in parts
        ]
        if self.loss_scale:
            self.loss_scale.begin_step(count)
        if is_counted:
            counted = torch.cat([decided(rows.counted).flatten() for rows in placed])
            self._balance.begin_step(counted, self.loss_scale.scale if self.loss_scale else 1.0)
        finish = partial(self._totals, objective, count, number)

        key = f"{number}/{placement.data_rank.index}"
        with record_function("lehr.micro_batches"), self._training(key, objective.uses_dropout):
            results = []
            for part, rows in zip(parts, placed, strict=True):
                results += placement.schedule.train(rows, part.micro_batch_rows, finish)
            self._warn_of_unused(placement.reduce_gradients(self.optimizer.parameters))
            if self.loss_scale:
                self.loss_scale.unscale(self.optimizer.parameters.values())

        totals = reduce(Totals.plus, results, Totals.nothing(placed[0].sources, self.device))
        names = objective.metric_names
        if names is None:
            names = tuple(placement.names_on_any_rank(list(totals.metrics)))
        return totals.reduced(placement.sum_over_ranks, names)._replace(loads=self._balance.loads())

    def update(self, totals: Totals, rate: float, number: int) -> QueuedStep:
        with record_function("lehr.optimizer"), self._computing(str(number)):
            verdict = self.optimizer.step(rate, totals.loss)
            scaling = None
            if self.loss_scale:
                scaling = self.loss_scale.update(totals.loss, verdict.gradient_norm)
                verdict = verdict._replace(rejected_in_a_row=self.optimizer.guard.excuse(scaling.overflowed))
            self._balance.update(totals.loads, verdict.accepted)
            self.placement.share_updates()
        queued = QueuedStep(totals, verdict, self._clock, scaling)
        self._clock = queued.ended
        return queued

    def row_losses(self, batch: Batch, rows_together: int = 1) -> Tensor:
        """As the scorer's, but by a step's kernels and micro-batches: so as fast, and rounded alike."""
        losses = torch.zeros(len(batch.labels), device=self.device)
        with self._computing("scores"), self._shortcuts():
            for part in parts_of(replace(batch, keys=None), self.execution, rows_together):
                scorer = Scorer(self.placement, part.micro_batch_rows)
                losses[part.rows] = scorer.row_losses(part.batch)[: len(part.rows)]
        return losses

    def _totals(
        self, objective: Objective, count: int, number: int, hidden: Tensor, head: Head, rows: Rows
    ) -> Totals:
        """Every micro-batch's sum is divided by the whole step's count, so the split changes nothing."""
        if self.loss_scale:
            head = self.loss_scale.reaching(head, count)
        forward = Forward(
            rows.ids, rows.labels, hidden, head, self.model.module, number, rows.starts, rows.given
        )
        loss = checked(objective.loss(forward))
        metrics = {
            name: torch.as_tensor(value, device=self.device).detach().float().sum() / count
            for name, value in loss.metrics.items()
        }
        by_source = Totals.nothing(rows.sources, self.device).by_source
        if rows.sources is not None and loss.token_losses is not None:
            by_row = [loss.token_losses.detach().sum(1), (rows.labels != IGNORED).sum(1)]
            with using_tf32(False):  # which would round the counts
                by_source = rows.sources.T @ torch.stack(by_row, 1)
        mean = loss.total.float() / count
        return Totals(self.loss_scale.scaled(mean) if self.loss_scale else mean, metrics, by_source)

    def execute_as(self, execution: Execution) -> None:
        """Takes up another micro-batch size, other kernels or no compiler, and drops all gradients."""
        self.execution = execution
        self.scorer = Scorer(self.placement, execution.micro_batch)
        for stage in self.placement.stages:
            stage.model.kernels = execution.kernels
            stage.zero_grad()

    def check_model(self) -> None:
        """Refuses a model that a program has changed since it was built."""
        for outline in self._outlines:
            outline.check()

    def weights(self) -> dict[str, Tensor]:
        return self.placement.weights()

    def begin_phase(self, reset: bool) -> None:
        self.optimizer.begin_phase(reset)
        if reset:
            self._balance.reset()

    def state(self) -> dict[str, Tensor]:
        """The live tensors besides the weights, to be saved or loaded into."""
        return self.optimizer.state() | self._balance.state()

    def to_save(self) -> State:
        scale = self.loss_scale.state() if self.loss_scale else {}
        state = State(self.weights(), self.state() | self.optimizer.plugin_state() | scale)
        return self.placement.to_save(state)

    @property
    def runs_ahead(self) -> bool:
        """Whether `step` returns while the device is still at work."""
        return self.device.type == "cuda"

    def restart_clock(self) -> None:
        """A step's time runs from the end of the one before, or from here."""
        self._clock = now(self.device)

    @contextmanager
    def _training(self, key: str, uses_dropout: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._computing(key))
            stack.enter_context(self._shortcuts())
            for stage in self.placement.stages:
                stage.use_compiler(self.execution.compile)
                if not self.execution.compile:
                    stack.enter_context(stage.uncompiled())
                if self._setup.spec.custom_layers and uses_dropout:  # lehr's own layers have no modes
                    stack.callback(stage.train().eval)
            yield

    @contextmanager
    def _shortcuts(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self.placement.stages:
                stack.enter_context(shortcuts(stage.model, self.execution, self._setup.in_fp8))
            yield

    @contextmanager
    def _computing(self, key: str) -> Iterator[None]:
        """`key` seeds what a user's code draws, so that a resumed run draws the same."""
        with ExitStack() as stack:
            stack.enter_context(library.using(self.execution.kernels.cpu == "native"))
            if self.execution.kernels.fp32_products == "tf32":
                stack.enter_context(using_tf32())
            if self.execution.deterministic:
                stack.callback(
                    torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()
                )
                torch.use_deterministic_algorithms(True)
            if self._setup.has_user_code:
                stack.enter_context(seeded(f"{self._setup.seed}/step/{key}", self.device))
            yield

    def _warn_of_unused(self, names: list[str]) -> None:
        if names and not self._has_warned_of_unused:
            self._has_warned_of_unused = True
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            log.warning(f"The loss of this step does not depend on {', '.join(names[:3])}{more}.")
