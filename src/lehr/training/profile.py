"""`--profile`: a trace of a few steps, and where their time goes. The run itself is the same."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.profiler import ProfilerActivity, profile

from lehr.files import explaining_write
from lehr.report.metrics import Metrics
from lehr.report.tables import print_table
from lehr.text import printable
from lehr.training.callbacks import Callback, Outcome

if TYPE_CHECKING:
    from lehr.training.trainer import Trainer

log = logging.getLogger(__name__)

WARM_STEPS = 2  # the first ones compile and allocate
TRACED_STEPS = 3
TRACE = "trace.json"


class Profile(Callback):
    """Of the first process. `last` is the step after which this launch is to stop."""

    def __init__(self, last: int | None = None) -> None:
        self._last = last
        self._profiler: profile | None = None
        self.result: dict[str, Any] | None = None

    def on_setup(self, trainer: "Trainer") -> None:
        last = min(self._last or trainer.plan.steps, trainer.plan.steps)
        self._first = trainer.step + max(0, min(WARM_STEPS, last - trainer.step - TRACED_STEPS)) + 1
        self._last = min(last, self._first + TRACED_STEPS - 1)
        if trainer.step >= last and trainer.team.is_first:
            log.warning("There is no step left to profile. Choose another `output`, or a later --stop-after.")
        elif trainer.step + 1 == self._first:
            self._start(trainer)

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if self._profiler and trainer.step >= (self._last or 0):
            self._finish(trainer, self._profiler)
        elif not (self._profiler or self.result) and trainer.step + 1 >= self._first:
            self._start(trainer)

    def on_end(self, trainer: "Trainer", outcome: Outcome) -> None:
        if self._profiler:
            self._finish(trainer, self._profiler)

    def _start(self, trainer: "Trainer") -> None:
        if not trainer.team.is_first:
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its own remarks
        activities = [ProfilerActivity.CPU]
        if trainer.engine.runs_ahead:
            activities.append(ProfilerActivity.CUDA)
        lanes_too = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        self._profiler = profile(activities=activities, experimental_config=lanes_too, acc_events=True)
        self._profiler.start()
        self._began = _now(trainer)
        self._before = trainer.step

    def _finish(self, trainer: "Trainer", profiler: profile) -> None:
        seconds = _now(trainer) - self._began
        steps = trainer.step - self._before
        self._profiler = None
        profiler.stop()
        if not steps:
            return
        path = trainer.job.folder.path / TRACE
        with explaining_write(path):
            profiler.export_chrome_trace(str(path))
        parts = parts_of(profiler.events(), seconds, trainer.engine.runs_ahead)
        self.result = {
            "trace": str(path),
            "seconds_a_step": {name: part / steps for name, part in parts.items()},
        }
        rows = ([name, f"{1e3 * part / steps:,.1f}", f"{part / seconds:.1%}"] for name, part in parts.items())
        print_table((f"steps {self._before + 1} to {trainer.step}", "ms a step", "share"), rows, left=(0,))
        print("Communication runs within the other parts. Tracing itself slows a step.")
        print(printable(f"Open {path} in Perfetto or chrome://tracing."), flush=True)


def _now(trainer: "Trainer") -> float:
    if trainer.engine.runs_ahead:
        torch.cuda.synchronize()
    return time.perf_counter()


def parts_of(events: Sequence[Any], seconds: float, on_gpu: bool) -> dict[str, float]:
    """On a GPU, a part's time is that of the kernels that it launched."""
    on_host = [event for event in events if event.device_type.name == "CPU"]

    def spent(name: str) -> float:
        marks = [event for event in on_host if event.name == f"lehr.{name}"]
        if not on_gpu:
            lanes = len({mark.thread for mark in marks}) or 1  # they run side by side
            return sum(mark.time_range.elapsed_us() for mark in marks) / lanes / 1e6
        spans = [mark.time_range for mark in marks]
        inside = (event for event in on_host if any(s.start <= event.time_range.start < s.end for s in spans))
        kernels = (kernel for event in inside for kernel in event.kernels)
        return sum(kernel.duration for kernel in kernels if "nccl" not in kernel.name.lower()) / 1e6

    forward = spent("forward")
    head = spent("head")  # it makes its gradients with its loss
    parts = {
        "data": spent("data"),
        "forward": forward,
        "head and loss": head,
        "backward": max(0.0, spent("micro_batches") - forward - head),
        "optimizer": spent("optimizer"),
    }
    parts["waiting and other" if on_gpu else "other"] = max(0.0, seconds - sum(parts.values()))
    exchanges = (event.time_range for event in events if event.name.lower().startswith(("gloo:", "nccl")))
    return parts | {"communication": _covered(exchanges) / 1e6}


def _covered(spans: Iterable[Any]) -> float:
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total
