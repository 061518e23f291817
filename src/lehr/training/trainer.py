"""The loop: fetch, step, log, evaluate, save.

Its only state besides the tensors is `step`. A checkpoint is taken after all else that belongs to its step.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from lehr.checkpoint.folder import State
from lehr.checkpoint.saver import Saver
from lehr.config import Run
from lehr.data.batch import Batch
from lehr.distributed.team import Team, join_team
from lehr.engine.engine import QueuedStep
from lehr.errors import Failure, Refusal
from lehr.evaluation import Abandoned, Evaluator, is_evaluated
from lehr.files import explaining_write
from lehr.hardware import explaining_memory
from lehr.model import Transformer
from lehr.model.lora import MergedWeights
from lehr.planning import estimates
from lehr.report.metrics import Metrics
from lehr.resolve.together import resolve_in_team
from lehr.resolve.token_sources import with_own_sources
from lehr.saved import SavedModel
from lehr.signals import handling_signals
from lehr.training.callbacks import Callback, Outcome
from lehr.training.exports import check_export, export
from lehr.training.journal import Follower, Journal
from lehr.training.sampling import samples
from lehr.training.start import start_engine
from lehr.training.stopping import StopRequests, interrupting
from lehr.values import Duration


class Trainer:
    """`started` is when the clock of `time_limit` began, as `time.time` gives it; by default now.

    Under a launcher, processes that name the same `output` train together. `team=Team()` trains alone.
    `sources` has a program's own data by the names of sources: ids, or a sequence of samples.
    """

    def __init__(
        self,
        run: Run,
        callbacks: Sequence[Callback] | None = None,
        started: float | None = None,
        team: Team | None = None,
        sources: Mapping[str, Any] | None = None,
    ) -> None:
        run = with_own_sources(run, sources or {})
        started, self.team = started or time.time(), team or join_team()
        if not team and len(set(self.team.all_gather(run.output))) == self.team.size:
            self.team = Team()
        self.team.watch(run.parallel)
        with interrupting(run.time_limit, started):
            self.job = job = resolve_in_team(run, self.team, sources)
        self.run, self.plan, self.step = job.run, job.plan, job.steps_done
        self._callbacks, self._record, self._finished = callbacks or (), job.record, job.finished
        with self.team.reporting():
            if not job.finished:
                self._journal = Journal(job) if self.team.is_first else Follower(job)
                self.engine = start_engine(job, self.team, may_shrink=run.micro_batch is None)
                self._stop = StopRequests(
                    run.time_limit, started, estimates.written_bytes(job.run, job.spec), self.team
                )
                self._batches = job.corpus.batches(job.run, job.plan, self.engine.share)
                self._evaluator = Evaluator(job)
                boxes = None if job.run.mesh.is_whole else self.engine.boxes
                self._saver = Saver(job.folder, job.corpus.tokenizer, run.checkpoint.keep, self.team, boxes)
                self._saved_step, self._saved_at = self.step, time.monotonic()
                self._unread: tuple[int, QueuedStep | str] | None = None
            self._tell("on_setup")

    @property
    def model(self) -> Transformer:
        """While it trains on several devices, it has only this one's part of the weights."""
        if self.job.finished:
            return SavedModel.open(str(self.job.folder.path)).load(self.job.hardware.device)
        return self.engine.model

    def train(self, stop_after: int | None = None) -> Outcome:
        """To the end, to step `stop_after`, or until a signal or the time limit; then it saves."""
        if self._finished:
            return self._end("finished")
        last = self.plan.steps if stop_after is None else min(stop_after, self.plan.steps)
        self._stop.begin()
        with handling_signals(self._stop.hear), self._working():
            while self.step < last and not self._stop.should_stop():
                self._advance(wait=not self.engine.runs_ahead)
            return self._conclude()

    def train_step(self) -> Metrics:
        """One step, with the evaluation and the save that are due. Returns its line of metrics.jsonl."""
        if self.step == self.plan.steps:
            raise Refusal(f"The run has made all its {self.plan.steps:,} steps. Raise its budget to go on.")
        with self._working():
            self.engine.restart_clock()
            self._advance(wait=True)
            if self.step == self.plan.steps:
                self._conclude()
        return self._latest

    def pass_over(self, steps: int) -> None:
        """Jumps over the run's first steps, all of which are in `skip_steps`, and logs no line for them."""
        assert not steps or any(
            skipped.first == 1 and steps <= skipped.last for skipped in self.run.skip_steps
        )
        self.step = max(self.step, steps)

    def close(self) -> None:
        """After `train_step`: saves the run where it stands and frees its folder."""
        if not self._finished and self._journal.is_open:
            with self._working():
                self._conclude()

    def _advance(self, wait: bool) -> None:
        step, phase = self.step + 1, self.plan.phase(self.step + 1)
        if step == phase.steps_before + 1:
            self.engine.optimizer.begin_phase(phase.reset_optimizer)
        queued = "skip_steps" if self.plan.skips(step) else self._train_on(self._fetch(step), step)
        self._log_unread()  # the step before, while the device works on this one
        self.step, self._unread = step, (step, queued)

        ends_phase = step == phase.last_step
        evaluates = self._evaluator.has_work and (ends_phase or step % (self.run.eval.every or 1) == 0)
        saves = step < self.plan.steps and (ends_phase or self._save_is_due())
        if wait or evaluates or saves or ends_phase:
            self._log_unread(evaluates)
            if (evaluates or ends_phase) and not self._stop.reason:
                self._journal.write_samples(step, samples(self.job, self.engine.scorer, step))
            if ends_phase:
                self._end_phase()
            if saves:
                self._save(wait=not self.run.checkpoint.background)
        if evaluates or saves or ends_phase:
            self.engine.restart_clock()  # throughput counts training alone
        self._collect_save(wait=False)

    def _fetch(self, step: int) -> Batch:
        """A large token file is checked only as it is read."""
        try:
            with record_function("lehr.data"):
                return self._batches[step]
        except Refusal as fault:
            if self.team.size == 1:  # else the others are in the step already
                self._log_unread()
                self._save(wait=True)
            raise Refusal(
                f"Step {step}: {fault} To pass over it, run again with skip_steps={step}."
            ) from None

    def _train_on(self, batch: Batch, step: int) -> QueuedStep | str:
        supervised = self.team.all_reduce_sum(batch.supervised) // self.run.mesh.count(
            "pipeline", "context", "tensor"
        )
        return self.engine.step(batch, self.plan.rate(step), supervised) if supervised else "no targets"

    def _log_unread(self, evaluate: bool = False) -> None:
        if self._unread:
            (step, queued), self._unread = self._unread, None
            result, by_source = (
                (queued, []) if isinstance(queued, str) else (queued.read(), queued.by_source())
            )
            line = self._journal.measure(step, result, self._batches.tokens(step), by_source)
            self._log(line | self._evaluate() if evaluate else line)

    def _log(self, line: Metrics, again: bool = False) -> None:
        self._latest = line
        self._journal.write(line, again)
        self._record = self._journal.amend(
            compile=self.engine.compiles,
            micro_batch=self.engine.scorer.micro_batch,
            kernels=self.model.kernels,
        )
        if not again:
            self._tell("on_step", line)
        if is_evaluated(line):
            self._tell("on_evaluate", line)
        if (streak := line.get("bad_steps_in_a_row", 0)) >= self.run.guard.patience:
            steps = f"{max(line['step'] - streak, self._saved_step) + 1}-{line['step']}"
            raise Failure(
                f"Giving up after {streak} bad steps in a row; none of them changed the weights. "
                f"If the text is at fault, run again with skip_steps={steps}. Otherwise lower the rate, "
                "and delete the checkpoints from after the loss began to rise."
            )

    def _evaluate(self) -> Metrics:
        try:
            return self._evaluator.evaluate(self.engine.scorer, self._stop.should_stop)
        except Abandoned:
            return {"eval_pending": True}  # the next launch makes up for it

    def _end_phase(self) -> None:
        self._export(self.job.folder.phases / self.plan.phase(self.step).name)
        self._journal.write_status("running", self.step)

    def _export(self, path: Path, check: bool = False) -> None:
        def write(fetch: Callable[[str], Tensor]) -> None:
            weights = MergedWeights(self.job.spec, self.run.lora, fetch)
            export(self.job, self.model, self.step, path, weights)
            if check:
                with self.engine.scorer.uncompiled():
                    check_export(self.job, self.model, path, weights)

        self.engine.with_whole_weights(write)

    def _save_is_due(self) -> bool:
        every = self.run.checkpoint.every
        if isinstance(every, Duration):
            return bool(self.team.all_reduce_max(int(time.monotonic() - self._saved_at >= every.seconds)))
        return self.step % every == 0

    def _save(self, wait: bool) -> None:
        self._collect_save(wait=True)
        if self.step > self._saved_step:
            self._saver.save(self.step, self._record, *self.engine.to_save(), copy=not wait)
            self._saved_step, self._saved_at = self.step, time.monotonic()
            self._collect_save(wait)

    def _collect_save(self, wait: bool) -> None:
        if checkpoint := self._saver.finished(wait):
            self._tell("on_save", checkpoint.path)

    def _open(self) -> None:
        """Takes the folder, and does what a stop or an edit left undone at this step."""
        self.team.watch(self.run.parallel, self._abort)
        self._latest = line = self.team.run_on_first(lambda: self._journal.open(self.step)) or {}
        if not self.team.is_first:
            self._journal.open(self.step)
        self.team.all_gather("all see the folder open")
        is_due = line.get("eval_pending") or (self.step == self.plan.steps and not is_evaluated(line))
        if is_due and line.get("step") == self.step and self._evaluator.has_work:
            self._log(
                {key: line[key] for key in line if key != "eval_pending"} | self._evaluate(), again=True
            )
        phase = self.plan.phase(self.step)
        if self.step == phase.last_step and not self.team.run_on_first(
            (self.job.folder.phases / phase.name).exists
        ):
            self._end_phase()
        self.engine.restart_clock()

    def _conclude(self) -> Outcome:
        self._log_unread()
        self._save(wait=True)
        if self.step < self.plan.steps or (self._stop.reason and self._latest.get("eval_pending")):
            return self._end("stopped", self._stop.reason)
        self._export(self.job.folder.final, check=True)
        self._finished = True
        return self._end("finished")

    def _end(self, state: State, reason: str | None = None) -> Outcome:
        outcome = self._leave(state, reason)
        self.team.stop_watching()
        return outcome

    def _abort(self, was_stopped: bool) -> None:
        """From the watchdog's thread. The process is about to end, while the loop may still be at work."""
        state: State = "stopped" if was_stopped else "failed"
        if self._journal.is_open:
            self._journal.write_status(state, self.step)
            self._tell("on_end", Outcome(state, self.step, self.job.folder.path))

    def _leave(self, state: State, reason: str | None = None) -> Outcome:
        if not self.job.finished and self._journal.is_open:
            self._journal.close(state, self.step)
        outcome = Outcome(state, self.step, self.job.folder.path, reason)
        self._tell("on_end", outcome)
        return outcome

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self.team.reporting(), explaining_write(self.job.folder.path), explaining_memory():
                if not self._journal.is_open:
                    self._open()
                yield
        except BaseException as error:
            if self.team.size == 1:  # else the others may never write their parts
                with suppress(Failure):  # the first error is the one to show
                    self._saver.finished(wait=True)
            with suppress(OSError):
                self._leave("failed" if isinstance(error, Exception) else "stopped")
            raise

    def _tell(self, event: str, *details: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self, *details)
