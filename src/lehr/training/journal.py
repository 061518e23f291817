"""Everything that a launch writes down as it goes: the record, status.json, metrics and their copies."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from lehr.checkpoint.folder import State
from lehr.config import run_to_mapping
from lehr.engine.setup import Execution
from lehr.engine.totals import QueuedStep, StepResult
from lehr.errors import Failure, Refusal
from lehr.evaluation import finite
from lehr.files import writing_folder
from lehr.hardware import peak_memory
from lehr.report import events, metrics
from lehr.report.metrics import Metrics
from lehr.report.trackers import TensorBoard, Tracker, WeightsAndBiases
from lehr.resolve.job import Job
from lehr.text import shell_word

log = logging.getLogger(__name__)

STATUS_SECONDS = 10
SHARED_FOLDER_SECONDS = 40  # a network file system may take this long to show a new file


class Journal:
    """Holds the run folder's lock from `open` to `close`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = job.folder
        self._held = ExitStack()
        self._trackers: list[Tracker] = []
        self._status = self._folder.status()
        self._peak_memory: dict[str, int] = self._status.get("peak_memory", {}) if job.step else {}
        self._status_at = 0.0
        self.is_open = False
        self.record = job.record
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
            folder.keep_edited_run_file(job.run.document.path)
            folder.write_record(self.record)
            folder.clear_after(step)
            folder.prune(job.run.checkpoint.keep)
            if job.corpus.tokenizer and not (job.step and folder.tokenizer.exists()):
                with writing_folder(folder.tokenizer) as path:
                    job.tokenizer.save(path)
            last = metrics.keep_until(folder.metrics, step)
            self._trackers = []
            if job.run.report.tensorboard:
                self._trackers.append(TensorBoard(folder.path / "tensorboard", step + 1))
            if project := job.run.report.wandb:
                self._trackers.append(WeightsAndBiases(project, folder.path, run_to_mapping(job.run)))
            for tracker in self._trackers:
                held.callback(tracker.close)
            self.write_status("running", step)
            if not step:
                folder.events.unlink(missing_ok=True)
            events.append(
                folder.events, "launch", step, devices=f"{job.hardware.count} x {job.hardware.name}"
            )
            self._held = held.pop_all()
            self.is_open = True
        return last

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
        if result.spike:
            line["spike"] = True
        if not result.accepted:
            line["skipped"] = "spike" if result.spike else "non-finite"
            line["bad_steps_in_a_row"] = result.rejected_in_a_row
        if result.spike or not result.accepted:
            self._report_trouble(line, result)
        return line

    def write(self, line: Metrics, again: bool = False) -> None:
        if again:
            metrics.replace_last(self._folder.metrics, line)
        else:
            metrics.append(self._folder.metrics, line)
        for tracker in self._trackers:
            tracker.log(line)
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

    def _write_record(self) -> None:
        self._folder.write_record(self.record)

    def write_status(self, state: State, step: int) -> None:
        job = self._job
        phase = job.plan.phase(step).name
        if self.is_open or state != "running":
            peak = peak_memory(torch.device(job.hardware.device))
            self._peak_memory[phase] = max(peak, self._peak_memory.get(phase, 0))
            events.append(self._folder.events, "memory", step, bytes=peak)
        self._folder.write_status(
            state, step, world_size=job.hardware.count, steps=job.plan.steps, peak_memory=self._peak_memory
        )
        self._status = self._folder.status()
        self._status_at = time.monotonic()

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
