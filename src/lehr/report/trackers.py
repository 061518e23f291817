"""Copies of the metrics for TensorBoard and Weights & Biases."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from lehr.errors import Refusal
from lehr.report.metrics import Metrics
from lehr.report.views import View

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def log(self, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class Trackers:
    """One that fails is named and dropped, since a copy is no reason to end a run."""

    def __init__(self, views: Mapping[str, View]) -> None:
        self._views = views
        self._working: dict[str, Tracker] = {}

    def add(self, name: str, start: Callable[[], Tracker]) -> None:
        with self._dropping(name):
            self._working[name] = start()

    def log(self, metrics: Metrics) -> None:
        for name, tracker in list(self._working.items()):
            with self._dropping(name):
                tracker.log(self._kept_apart(metrics))

    def _kept_apart(self, metrics: Metrics) -> Metrics:
        """A figure keeps its name under its first measure. Later it is like `dpo/loss`, and a new curve."""
        view = self._views[metrics["phase"]]
        line = {"step": metrics["step"]}
        for name, value in scalars(metrics).items():
            figure, _, source = name.partition("/")
            measure = view.measure(figure, metrics, source)
            measures = filter(None, (each.measure(figure, each.own, source) for each in self._views.values()))
            is_first = not measure or measure == next(measures)
            line[name if is_first else f"{_as_tag(measure)}/{name}"] = value
        return line

    def close(self) -> None:
        for name in list(self._working):
            with self._dropping(name):
                self._working.pop(name).close()

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # the libraries raise nothing narrower
            if tracker := self._working.pop(name, None):
                with suppress(Exception):
                    tracker.close()
            log.warning(f"Cannot log to {name}: {error}. The run goes on without it.")


def _as_tag(measure: str) -> str:
    return "_".join(re.findall(r"[\w-]+", measure))


def scalars(metrics: Metrics) -> dict[str, float]:
    values = metrics | {f"eval_loss/{name}": loss for name, loss in metrics.get("eval_losses", {}).items()}
    for name, result in metrics.get("eval_choices", {}).items():
        values |= {f"{key}/{name}": result[key] for key in ("accuracy", "accuracy_norm")}
    for name, result in metrics.get("eval_answers", {}).items():
        values |= {f"eval_{key}/{name}": value for key, value in result.items() if key != "task_count"}
    return {key: value for key, value in values.items() if key != "step" and type(value) in (int, float)}


class TensorBoard:
    """Writes events straight to their file: the library's own writer would start a thread and a queue."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.proto import event_pb2
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        self._writer = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.lehr"))
        self._write(file_version="brain.Event:2")
        # Tells TensorBoard to forget the steps that an earlier launch made after its last checkpoint.
        self._write(step=first_step, session_log={"status": event_pb2.SessionLog.START})

    def log(self, metrics: Metrics) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars(metrics).items()]
        self._write(step=metrics["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


class WeightsAndBiases:
    def __init__(self, project: str, identity: str, folder: Path, settings: dict[str, Any]) -> None:
        import wandb

        name = os.environ.get("WANDB_NAME") or folder.name
        try:
            self._run = wandb.init(
                project=project, name=name, id=identity, resume="allow", dir=folder, config=settings
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise Refusal(f"report.wandb: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from None
        self._run.define_metric("*", step_metric="step")  # its own step counter cannot go back after a kill

    @staticmethod
    def check_installed() -> None:
        if not find_spec("wandb"):
            raise Refusal("report.wandb needs the wandb package. Install it with `pip install wandb`.")

    def log(self, metrics: Metrics) -> None:
        self._run.log(scalars(metrics) | {"step": metrics["step"]})

    def close(self) -> None:
        self._run.finish()
