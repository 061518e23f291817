"""Everything that a launch writes down as it goes: the record, status.json, metrics and their copies."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from lehr.checkpoint.folder import State
from lehr.config import run_to_mapping
from lehr.engine.setup import Execution
from lehr.engine.totals import QueuedStep, StepResult
from lehr.errors import Failure, Refusal
from lehr.evaluation import finite
from lehr.hardware import peak_memory
from lehr.history.collapse import CollapseWatch
from lehr.history.divergence import DivergenceWatch
from lehr.history.gaps import describe_gaps
from lehr.report import answers, events, load, metrics
from lehr.report.metrics import Metrics
from lehr.report.trackers import TensorBoard, Trackers, WeightsAndBiases
from lehr.report.views import views_of
from lehr.resolve.job import Job
from lehr.text import shell_word
from lehr.training.repairs import repair_unfinished

log = logging.getLogger(__name__)

STATUS_SECONDS = 10
SHARED_FOLDER_SECONDS = 40  # a network file system may take this long to show a new file


class Journal:
    """Holds the run folder's lock from `open` to `close`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = job.folder
        self._held = ExitStack()
        self._trackers = Trackers(views_of(job.run))
        self._has_lost_metrics = False
        self._status = self._folder.status()
        self._peak_memory: dict[str, int] = self._status.get("peak_memory", {}) if job.step else {}
        self._status_at = 0.0
        self.is_open = False
        self.has_given_up = False
        self.record = job.record
        self.watch = DivergenceWatch(job.record)
        self._collapse = CollapseWatch(job.run, job.spec)
        self._has_told_of_collapse = False
        if job.run.report.wandb:
            WeightsAndBiases.check_installed()

    def open(self, step: int) -> Metrics | None:
        """Takes the folder back to `step`, and returns that step's metrics."""
        job = self._job
        folder = self._folder
        with ExitStack() as held:
            held.enter_context(folder.locked())
            if folder.status() != self._status:
                raise Refusal(f"Another process has just trained in {folder.path}. Run the command again.")
            folder.write_record(self.record)
            folder.clear_after(step)
            answers.keep_until(folder.answers, step)
            folder.prune(job.run.checkpoint.keep)
            repair_unfinished(job)
            last = self._take_up_metrics(step)
            held.callback(self._trackers.close)
            self._start_trackers(step)
            self.write_status("running", step)
            if not step:
                with suppress(OSError):
                    folder.events.unlink()
            events.append(
                folder.events, "launch", step, devices=f"{job.hardware.count} x {job.hardware.name}"
            )
            self._held = held.pop_all()
            self.is_open = True
        return last

    def _take_up_metrics(self, step: int) -> Metrics | None:
        path = self._folder.metrics
        last = None
        with self._writing_metrics():
            last = metrics.keep_until(path, step)
        self.watch = DivergenceWatch.after(path, self.record)
        if self.watch.ongoing:
            log.warning(self.watch.ongoing.message)
        self._collapse = CollapseWatch.after(path, self._job.run, self._job.spec)
        self._tell_of_collapse()
        if gaps := describe_gaps(self._folder, self._job.run, step):
            log.warning(gaps)
        return last

    def _start_trackers(self, step: int) -> None:
        run = self._job.run
        path = self._folder.path
        if run.report.tensorboard:
            self._trackers.add("TensorBoard", lambda: TensorBoard(path / "tensorboard", step + 1))
        if project := run.report.wandb:
            self._trackers.add(
                "Weights & Biases",
                lambda: WeightsAndBiases(project, self.record.wandb_id, path, run_to_mapping(run)),
            )

    @contextmanager
    def _writing_metrics(self) -> Iterator[None]:
        """Each step tries again. If the whole disk is full, the next checkpoint ends the run."""
        try:
            yield
        except OSError as error:
            if not self._has_lost_metrics:
                log.warning(f"Cannot write {self._folder.metrics}: {error.strerror}. The run goes on.")
            self._has_lost_metrics = True

    def close(self, state: State, step: int) -> None:
        with self._held:
            self.is_open = False
            self.write_status(state, step)

    def measure(self, step: int, queued: QueuedStep | str, tokens: int) -> Metrics:
        """The step's line, once the device has made it. A step that was passed over has the reason."""
        plan = self._job.plan
        phase = plan.phase(step)
        line: Metrics = {
            "step": step,
            "phase": phase.name,
            "loss": None,
            "lr": plan.rate(step),
            "grad_norm": None,
            "tokens": plan.tokens(step),
            "tokens_per_second": 0.0,
        }
        if isinstance(queued, str):
            return line | {"skipped": queued}
        result = queued.read()
        line["loss"] = finite(result.loss)
        line["grad_norm"] = finite(result.grad_norm)
        line["tokens_per_second"] = round((tokens or phase.tokens_per_step) / result.seconds, 1)
        line |= {name: finite(value) for name, value in result.metrics.items()}
        if result.by_source:
            line["losses"] = dict(zip(phase.mix.names, map(finite, result.by_source), strict=True))
        figures = load.figures(result.loads, step, ends_phase=step == phase.last_step) if result.loads else {}
        if result.loss_scale:
            figures["loss_scale"] = result.loss_scale
        if taken := sorted(figures.keys() & result.metrics.keys()):
            raise Failure(f"The metrics have a figure `{taken[0]}` already. Rename the objective's.")
        line |= figures
        if result.overflowed:  # which is how the scale finds its level
            return line | {"skipped": "fp16 overflow"}
        if result.spike:
            line["spike"] = True
        if not result.accepted:
            line["skipped"] = "spike" if result.spike else "non-finite"
            line["bad_steps_in_a_row"] = result.rejected_in_a_row
        if result.spike or not result.accepted:
            self._report_trouble(line, result)
        return line

    def write(self, line: Metrics, again: bool = False) -> None:
        with self._writing_metrics():
            (metrics.replace_last if again else metrics.append)(self._folder.metrics, line)
        self._trackers.log(line)
        if not again and self.watch.see(line) and self.watch.ongoing:
            log.warning(self.watch.ongoing.message)
        self._collapse.see(line)
        self._tell_of_collapse()
        if time.monotonic() - self._status_at > STATUS_SECONDS:
            with suppress(OSError):  # no reason to end a run
                self.write_status("running", line["step"])

    def write_samples(self, step: int, samples: Iterable[tuple[str, str]]) -> None:
        for prompt, text in samples:
            events.append(self._folder.events, "sample", step, prompt=prompt, text=text)

    def record_execution(self, execution: Execution) -> None:
        """After a fallback, or a resume would round differently."""
        actual = {key: getattr(execution, key) for key in ("compile", "micro_batch", "kernels")}
        if any(getattr(self.record.run, key) != value for key, value in actual.items()):
            self.record = replace(self.record, run=replace(self.record.run, **actual))
            self._write_record()

    def record_reference(self, step: int, weights_hash: str) -> None:
        self.record = replace(self.record, references=self.record.references | {str(step): weights_hash})
        self._write_record()

    def _write_record(self) -> None:
        self._folder.write_record(self.record)

    def write_status(self, state: State, step: int) -> None:
        job = self._job
        phase = job.plan.phase(step).name
        if self.is_open or state != "running":
            peak = peak_memory(torch.device(job.hardware.device))
            self._peak_memory[phase] = max(peak, self._peak_memory.get(phase, 0))
            events.append(self._folder.events, "memory", step, bytes=peak)
        details: dict[str, Any] = {
            "world_size": job.hardware.count,
            "steps": job.plan.steps,
            "peak_memory": self._peak_memory,
        }
        if self.has_given_up and state == "failed":
            details["diverged"] = True
        self._folder.write_status(state, step, **details)
        self._status = self._folder.status()
        self._status_at = time.monotonic()

    def _tell_of_collapse(self) -> None:
        if self._collapse.notice and not self._has_told_of_collapse:
            self._has_told_of_collapse = True
            log.warning(self._collapse.notice)

    def _report_trouble(self, line: Metrics, result: StepResult) -> None:
        step = line["step"]
        trouble = (
            f"the loss spiked to {result.loss:.3f}" if result.spike else "the loss or gradient is not finite"
        )
        command = f"lehr batch {shell_word(self._folder.path)} --step {step}"
        effect = "" if result.accepted else ", so the update was skipped"
        log.warning(f"Step {step}: {trouble}{effect}. See its text with: {command}")


class Follower(Journal):
    """Of every process but the first. It measures the same lines, and writes nothing."""

    def open(self, step: int) -> None:
        """After the first process has opened the folder."""
        deadline = time.monotonic() + SHARED_FOLDER_SECONDS
        while self._folder.status().get("state") != "running":
            if time.monotonic() > deadline:
                raise Failure(
                    f"Not all nodes see the same {self._folder.path}. Put `output` on a shared disk."
                )
            time.sleep(0.2)
        self.is_open = True

    def write(self, line: Metrics, again: bool = False) -> None:
        pass

    def write_status(self, state: State, step: int) -> None:
        pass

    def _write_record(self) -> None:
        pass
