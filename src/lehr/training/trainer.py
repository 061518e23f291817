"""The loop: fetch, step, evaluate, log, export, save.

Its only state besides the tensors is `step`. A checkpoint is taken after all else that belongs to its step.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.profiler import record_function

from lehr.checkpoint.folder import State
from lehr.compat.run_files import load_run
from lehr.config import Run
from lehr.distributed.team import Team, join_team
from lehr.engine.totals import QueuedStep
from lehr.errors import Failure, Refusal
from lehr.evaluation import Abandoned, Evaluator
from lehr.files import explaining_write
from lehr.history.divergence import DivergenceWatch
from lehr.objectives.table import rows_together
from lehr.planning import estimates
from lehr.plugins import Plugins
from lehr.report.metrics import Metrics, is_evaluated
from lehr.resolve.together import resolve_in_team
from lehr.saved import SavedModel
from lehr.signals import handling_signals
from lehr.training import giving_up
from lehr.training.callbacks import Callback, Outcome
from lehr.training.checkpoints import Checkpoints
from lehr.training.examiner import Examiner
from lehr.training.exports import export
from lehr.training.fallbacks import accumulate_alone, explaining_memory
from lehr.training.feeds.feed import Fed, Feed, Launch, SharedRefusal
from lehr.training.feeds.table import open_feed
from lehr.training.journal import Follower, Journal
from lehr.training.repairs import repair_finished, rewriting
from lehr.training.sampling import samples
from lehr.training.start import start_engine
from lehr.training.stopping import StopRequests, interrupting
from lehr.values import Steps, decided

# Those that hold their run folder between calls of `train_step`.
_paused: WeakValueDictionary[Path, "Trainer"] = WeakValueDictionary()


@dataclass(frozen=True)
class _Step:
    """One that has been made, with what is due after it."""

    number: int
    queued: QueuedStep | str  # or the reason why it was passed over
    tokens: int
    figures: Mapping[str, Any]  # the feed's
    evaluates: bool
    ends_phase: bool
    saves: bool

    @property
    def has_more_to_do(self) -> bool:
        return self.evaluates or self.ends_phase or self.saves


class Trainer:
    """`started` is when the clock of `time_limit` began, as `time.time` gives it; by default now.

    Under a launcher, processes that name the same `output` train together. `team=Team()` trains alone.
    `sources` has a program's own data by the names of sources, and `plugins` its own code by the names that
    the run uses.
    """

    def __init__(
        self,
        run: Run | Mapping[str, Any],
        callbacks: Sequence[Callback] | None = None,
        started: float | None = None,
        team: Team | None = None,
        sources: Mapping[str, Any] | None = None,
        plugins: Mapping[str, Any] | None = None,
    ) -> None:
        started = started or time.time()
        if not isinstance(run, Run):
            run = load_run(run)
        run = replace(run, plugins=run.plugins | Plugins.of(plugins))
        self._plugins = run.plugins
        self._callbacks = callbacks or ()
        self._may_shrink = run.micro_batch is None
        self.team = team or _team_for(run)
        _close_paused(run)

        self.team.watch(run.parallel)
        with interrupting(run.time_limit, started):
            self.job = resolve_in_team(run, self.team, sources)
        self.run = self.job.run
        self.plan = self.job.plan
        self.step = self.job.steps_done
        self._finished = self.job.finished
        with self.team.reporting():
            if not self._finished:
                self._build(started)
            else:
                self.team.run_on_first(lambda: repair_finished(self.job))
            self._tell("on_setup")

    def _build(self, started: float) -> None:
        job = self.job
        self._journal = Journal(job) if self.team.is_first else Follower(job)
        together = math.lcm(*(rows_together(asked, self._plugins) for asked in job.setup.objectives.values()))
        self.engine, base = start_engine(job, self.team, self._plugins, together)
        self.job = job = replace(job, record=replace(job.record, base=base))
        self._journal.record = job.record
        if not job.step and (runaway := self._runaway()):
            raise giving_up.before_training(runaway, job)
        batches = job.batches(self.engine.placement.data_rank)
        self._launch = Launch(job, self.engine, self.team, self._plugins, batches, self._journal)
        self._feed: Feed | None = None
        self._evaluator = Evaluator(job)
        self._examiner = Examiner(self._launch)
        self._checkpoints = Checkpoints(job, self.engine, self.team, lambda path: self._tell("on_save", path))
        checkpoint_bytes = estimates.written_bytes(job.run_as_saved, job.spec)
        self._stop = StopRequests(job.run.time_limit, started, checkpoint_bytes, self.team)

    @property
    def model(self) -> nn.Module:
        """While it trains on several devices, it has only this rank's part of the weights."""
        if self.job.finished:
            return (
                SavedModel.open(str(self.job.folder.path), self._plugins)
                .load(self.job.hardware.device)
                .module
            )
        return self.engine.model.module

    @property
    def _watch(self) -> DivergenceWatch:
        """On several devices, only the first one's has seen the losses."""
        if self.job.finished:
            return DivergenceWatch.after(self.job.folder.metrics, self.job.record)
        return self._journal.watch

    def train(self, stop_after: int | None = None) -> Outcome:
        """To the end, to step `stop_after`, or until a signal or the time limit; then it saves."""
        if self._finished:
            return self._end("finished")
        last = self.plan.steps if stop_after is None else min(stop_after, self.plan.steps)
        self._stop.begin()
        with handling_signals(self._stop.hear), self._working():
            self._loop(last, self._stop.should_stop)
            return self._conclude()

    def train_step(self) -> Metrics:
        """One step, with the evaluation and the save that are due. Returns its line of metrics.jsonl."""
        if self.step == self.plan.steps:
            raise Refusal(f"The run has made all its {self.plan.steps:,} steps. Raise its budget to go on.")
        with self._working():
            self._loop(self.step + 1, should_stop=lambda: False)
            if self.step == self.plan.steps:
                self._conclude()
            else:
                _paused[self.job.folder.path.resolve()] = self
        return self._latest

    def pass_over(self, steps: int) -> None:
        """Jumps over the run's first steps, all of which are in `skip_steps`, and logs no line for them."""
        if steps and not any(skipped.first == 1 and steps <= skipped.last for skipped in self.run.skip_steps):
            raise ValueError(f"the first {steps} steps are not all in skip_steps")
        self.step = max(self.step, steps)

    def close(self) -> None:
        """After `train_step`: saves the run where it stands and frees its folder."""
        if not self._finished and self._journal.is_open:
            with self._working():
                self._conclude()

    # The loop.

    def _loop(self, last: int, should_stop: Callable[[], bool]) -> None:
        self.engine.restart_clock()
        for step in self._steps(last, should_stop):
            line = self._journal.measure(step.number, step.queued, step.tokens)
            line |= step.figures
            if step.evaluates:
                line |= self._evaluate(line)
            self._log(line)
            if line.get("bad_steps_in_a_row", 0) >= min(self.run.guard.patience, self.plan.steps):
                self._give_up(line)

            if (step.evaluates or step.ends_phase) and not self._stop.reason:
                self._journal.write_samples(step.number, samples(self.job, self.engine.scorer, step.number))
            if step.ends_phase:
                decided(self._feed).end()
                self._export_phase()
            if step.saves:
                self._save(wait=not self.run.checkpoint.background)
            if step.has_more_to_do:
                self.engine.restart_clock()  # throughput counts training alone
            self._checkpoints.collect(wait=False)

    def _steps(self, last: int, should_stop: Callable[[], bool]) -> Iterator[_Step]:
        """Trains. On a GPU, a step after which nothing is due is handed on once the next is under way."""
        held_back: list[_Step] = []
        while self.step < last and not should_stop():
            number = self.step + 1
            try:
                feed = self._feed_of(number, should_stop)
                fed = self._fetch(feed, number)
            except Abandoned:
                break
            except Refusal as fault:  # a large token file is checked only as it is read
                yield from held_back
                raise self._saved_before(number, fault) from None
            queued = self._train_on(fed, feed, number)
            yield from held_back
            self.step = number
            step = self._with_what_is_due(number, queued, fed, feed)
            held_back = [step] if self.engine.runs_ahead and not step.has_more_to_do else []
            if not held_back:
                yield step
        yield from held_back

    def _feed_of(self, number: int, should_stop: Callable[[], bool]) -> Feed:
        phase = self.plan.phase(number)
        if self._feed is None or self._feed.phase is not phase:
            self._feed = None  # so that a teacher makes room for the next
            feed = open_feed(self._launch, phase)
            feed.begin(self.step, should_stop)
            self._feed = feed
            self.engine.restart_clock()
        return self._feed

    def _fetch(self, feed: Feed, number: int) -> Fed | None:
        with record_function("lehr.data"):
            return None if self.plan.skips(number) else feed.fetch(number)

    def _train_on(self, fed: Fed | None, feed: Feed, number: int) -> QueuedStep | str:
        phase = self.plan.phase(number)
        if number == phase.steps_before + 1:
            self.engine.begin_phase(phase.reset_optimizer)
        if fed is None:
            return "skip_steps"
        if fed.skipped:
            self.engine.restart_clock()
            return fed.skipped
        ranks_with_the_same_rows = self.run.mesh.count("pipeline", "context", "tensor")
        count = (
            fed.count or self.team.all_reduce_sum(feed.objective.count(fed.batch)) // ranks_with_the_same_rows
        )
        if not count:
            return "no targets"
        self.engine.check_model()
        updates = [self._update(fed, feed, count, number, index) for index in range(fed.updates)]
        return updates[-1].timed_with(updates[0])

    def _update(self, fed: Fed, feed: Feed, count: int, number: int, index: int) -> QueuedStep:
        feed.begin_update(index, fed)
        if self.team.size == 1:
            totals = accumulate_alone(self.engine, fed.batch, count, feed.objective, number, self._may_shrink)
        else:
            totals = self.engine.accumulate(fed.batch, count, feed.objective, number)
        self._journal.record_execution(self.engine.execution)
        return self.engine.update(totals, self.plan.rate(number), number)

    def _with_what_is_due(self, number: int, queued: QueuedStep | str, fed: Fed | None, feed: Feed) -> _Step:
        ends_phase = number == self.plan.phase(number).last_step
        saves = number < self.plan.steps and (ends_phase or self._checkpoints.is_due(number))
        has_work = self._evaluator.has_work or feed.evaluates or self._examiner.has_work(number)
        evaluates = has_work and self._evaluator.is_due(number)
        tokens = fed.tokens if fed else 0
        return _Step(number, queued, tokens, fed.figures if fed else {}, evaluates, ends_phase, saves)

    def _evaluate(self, line: Metrics, again: bool = False) -> Metrics:
        """What it adds to the step's line. If a reward fails, it logs that line, saves and gives up."""
        should_stop = self._stop.should_stop
        try:
            of_objective = self._feed_of(self.step, should_stop).evaluate(should_stop)
            of_answers = self._examiner.evaluate(self.step, should_stop)
            usual = self._evaluator.evaluate(self.engine.scorer, should_stop)
            losses = usual.get("eval_losses", {}) | of_objective.get("eval_losses", {})
            return usual | of_answers | of_objective | ({"eval_losses": losses} if losses else {})
        except Abandoned:
            return {"eval_pending": True}  # the next launch makes up for it
        except SharedRefusal as fault:
            self._log(line | {"eval_pending": True}, again)
            self._save_together()
            raise Refusal(f"The evaluation of step {self.step}: {fault}") from None

    def _log(self, line: Metrics, again: bool = False) -> None:
        self._latest = line
        self._journal.write(line, again)
        if not again:
            self._tell("on_step", line)
        if is_evaluated(line):
            self._tell("on_evaluate", line)

    def _export_phase(self) -> None:
        self._export(self.job.folder.phases / self.plan.phase(self.step).name)
        self._journal.write_status("running", self.step)

    def _export(self, path: Path, check: bool = False) -> None:
        self._check_weights()
        folder = self.job.folder
        with self.team.entered_by_first(lambda: rewriting(folder, folder.sealed_model(path), self.team)):
            export(self.job, self.engine, self.team, self.step, path, check)

    def _save(self, wait: bool) -> None:
        self._check_weights()
        self._checkpoints.save(self.step, self._journal.record, wait)

    def _save_together(self) -> None:
        self._save(wait=True)
        self.team.all_gather("none ends the launch before all have saved")

    def _saved_before(self, number: int, fault: Refusal) -> Refusal:
        if self.team.size == 1 or isinstance(fault, SharedRefusal):  # else the others are in the step already
            self._save_together()
        skipping = giving_up.skipping_also(self.run, Steps(number, number))
        return Refusal(f"Step {number}: {fault} To pass over it, run again with {skipping}.")

    # Giving up.

    def _runaway(self) -> str | None:
        return giving_up.describe_runaway(self.engine.weights(), self.job, self.team)

    def _check_weights(self) -> None:
        """The guard judges a step by its loss and gradient, and cannot know what the update then does."""
        if runaway := self._runaway():
            self._fail(lambda: giving_up.after_runaway(runaway, self.step, self.job, self._watch))

    def _give_up(self, line: Metrics) -> None:
        self._check_weights()
        saved = self._checkpoints.saved_step
        self._fail(lambda: giving_up.after_bad_steps(line, saved, self.job, self._watch))

    def _fail(self, explain: Callable[[], str]) -> None:
        self._journal.has_given_up = True
        self._checkpoints.collect(wait=True)  # the advice depends on what has been saved
        raise Failure(self.team.run_on_first(explain))

    # Taking the run folder, and leaving it.

    @contextmanager
    def _working(self) -> Iterator[None]:
        _paused.pop(self.job.folder.path.resolve(), None)
        try:
            with (
                self.team.reporting(),
                explaining_write(self.job.folder.path),
                explaining_memory(self.job, self.engine),
            ):
                self.engine.check_model()
                if not self._journal.is_open:
                    self._open()
                yield
        except BaseException as error:
            self._checkpoints.finish_after_error()
            with suppress(OSError):
                self._leave("failed" if isinstance(error, Exception) else "stopped")
            raise

    def _open(self) -> None:
        """Takes the folder, and does what a stop or an edit left undone at this step."""
        self.team.watch(self.run.parallel, self._abort)
        self._latest = line = self.team.run_on_first(lambda: self._journal.open(self.step)) or {}
        if not self.team.is_first:
            self._journal.open(self.step)
        self.team.all_gather("all see the folder open")
        lacks_evaluation = line.get("eval_pending") or (
            self.step == self.plan.steps and not is_evaluated(line)
        )
        if lacks_evaluation and line.get("step") == self.step and self.run.eval.enabled:
            line.pop("eval_pending", None)
            if results := self._evaluate(line, again=True):
                self._log(line | results, again=True)
        phase = self.plan.phase(self.step)
        exported = self.job.folder.phases / phase.name
        if self.step == phase.last_step and not self.team.run_on_first(exported.exists):
            self._export_phase()

    def _conclude(self) -> Outcome:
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

    def _leave(self, state: State, reason: str | None = None) -> Outcome:
        if not self.job.finished and self._journal.is_open:
            self._journal.close(state, self.step)
        outcome = Outcome(state, self.step, self.job.folder.path, reason, self._watch.divergence)
        self._tell("on_end", outcome)
        return outcome

    def _abort(self, was_stopped: bool) -> None:
        """From the watchdog's thread. The process is about to end, while the loop may still be at work."""
        state: State = "stopped" if was_stopped else "failed"
        if self._journal.is_open:
            self._journal.write_status(state, self.step)
            self._tell("on_end", Outcome(state, self.step, self.job.folder.path))

    def _tell(self, event: str, *details: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self, *details)


def _team_for(run: Run) -> Team:
    team = join_team()
    each_has_its_own_folder = len(set(team.all_gather(run.output))) == team.size
    return Team() if each_has_its_own_folder else team


def _close_paused(run: Run) -> None:
    """A notebook's cell that is run again makes a new trainer while the old one holds the folder."""
    earlier = _paused.get(Path(run.output or "").resolve())
    if earlier is not None:
        with suppress(Refusal):  # its model has been changed, so its last steps are trained again
            earlier.close()
