"""Shows a run as hermes-train would, and keeps hermes's files level with the run's checkpoints."""

import json
from contextlib import suppress
from pathlib import Path

from lehr.compat.hermes.output import Output
from lehr.compat.hermes.recipe import LATEST, MUON_MULTIPLE, Flags, position
from lehr.compat.hermes.tree import Node
from lehr.compat.hermes.weights import write_weights
from lehr.config.parameter_groups import parameter_groups
from lehr.files import write_json
from lehr.formats.run_folder import packing_of
from lehr.report.metrics import Metrics, keep_until
from lehr.resolve.job import Job
from lehr.saved import SavedModel
from lehr.text import printable
from lehr.training import Callback, Outcome, Trainer


class Mirror(Callback):
    def __init__(self, flags: Flags, output: Output, definition: Node, samples: dict[str, int]) -> None:
        self._flags = flags
        self._output = output
        self._definition = definition
        self._samples = samples
        self._is_latest = flags.release == LATEST

    def on_setup(self, trainer: Trainer) -> None:
        job = trainer.job
        flags = self._flags
        write_json(self._output.config, self._definition)
        keep_until(self._output.metrics, job.step or self._output.start_step)
        self._publish(job, job.step)  # a kill may have come between a checkpoint and its weights

        kinds = parameter_groups(job.run, job.spec)
        matrices = {kind.joined or name for name, kind in kinds.items() if kind.name == "muon"}
        samples = "streaming" if flags.max_steps else ",".join(map(str, self._samples.values()))
        facts = {"model": self._definition["name"], "params": job.spec.parameter_count}
        facts |= {"muon_matrices": len(matrices)} if self._is_latest else {}
        facts |= {"device": job.hardware.device, "stage_samples" if self._is_latest else "samples": samples}
        facts |= {"steps": job.plan.steps} | ({"shuffle_buffer": flags.window} if self._is_latest else {})
        _show(" ".join(f"{key}={value}" for key, value in facts.items()))

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if "skipped" in metrics:
            return
        step = metrics["step"]
        rate = metrics["lr"]
        stage, epoch, _ = position(self._flags, trainer.run, trainer.plan, step).values()
        line = {key: metrics[key] for key in ("loss", "lr", "step", "tokens")} | {"epoch": epoch + 1}
        mantissa, exponent = f"{rate:.3e}".split("e")
        text = f"epoch={epoch + 1} step={step}/{trainer.plan.steps} loss={line['loss']:.6f}"
        text += f" lr={mantissa}e{int(exponent)}"
        if self._is_latest:
            line |= {"grad_norm": metrics["grad_norm"], "muon_lr": MUON_MULTIPLE * rate, "stage": stage + 1}
            text = f"stage={stage + 1}/{len(self._samples)} {text} grad_norm={line['grad_norm']:.3f}"
        with self._output.metrics.open("ab") as file:
            file.write(json.dumps(line, sort_keys=True, separators=(",", ":")).encode() + b"\n")
        _show(text)

    def on_save(self, trainer: Trainer, path: Path) -> None:
        """lehr also saves at the end of each stage, which hermes-train does not."""
        step = int(path.name.removeprefix("step-"))
        every = self._flags.checkpoint_every
        if every and step % every == 0:
            self._publish(trainer.job, step)
            _show(f"checkpointed {self._output.path}")

    def on_end(self, trainer: Trainer, outcome: Outcome) -> None:
        if outcome.state != "failed" and outcome.step in trainer.job.folder.checkpoint_steps():
            self._publish(trainer.job, outcome.step)
        if outcome.state == "finished":
            _show(f"saved {self._output.path}")
        elif outcome.state == "stopped":
            _show(f"stopped after step {outcome.step}; carry on with --resume")

    def _publish(self, job: Job, step: int) -> None:
        """Never an earlier step than the output has, which a lost checkpoint would bring."""
        if not step or (self._output.weights.exists() and self._output.state().get("step", 0) >= step):
            return
        is_saved = step in job.folder.checkpoint_steps()
        path = job.folder.checkpoint(step).path if is_saved else job.folder.final
        weights = dict(SavedModel.open(str(path), job.run.plugins).tensors())
        notes = {
            "config": self._definition,
            "context_length": self._flags.seq_len,
            "packing": packing_of(job.run),
        }
        write_weights(self._output.weights, job.spec, weights, notes)
        self._output.write_state({"step": step} | position(self._flags, job.run, job.plan, step))


def _show(line: str) -> None:
    with suppress(OSError):  # a closed pipe or terminal must not end a run before it has saved
        print(printable(line), flush=True)
