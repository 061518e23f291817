"""What `lehr train` shows: the plan, the progress, and how the run ended."""

from contextlib import suppress
from typing import TYPE_CHECKING

from lehr.engine.user_code import needs_plugin_to_open
from lehr.objectives.custom import is_reserved
from lehr.report import metrics, tables
from lehr.report.progress import Progress
from lehr.report.rows import print_rows
from lehr.text import printable, shell_word
from lehr.training.callbacks import Callback, Outcome
from lehr.training.summary import describe_step, summarise

if TYPE_CHECKING:
    from lehr.training.trainer import Trainer


class Display(Callback):
    def on_setup(self, trainer: "Trainer") -> None:
        job = trainer.job
        peak = (job.hardware.peak_flops or 0) * job.hardware.count if job.run.precision == "bf16" else 0
        self._progress = Progress(job.plan, (lambda n: peak / job.spec.flops_per_token(n)) if peak else None)
        if not job.finished and trainer.team.is_first:
            tables.print_plan(summarise(job))
            if job.step:
                print(f"Resuming after step {job.step:,} of {job.plan.steps:,}.", flush=True)

    def on_step(self, trainer: "Trainer", metrics: metrics.Metrics) -> None:
        with suppress(OSError):  # a closed pipe or terminal must not end a run before it has saved
            if trainer.team.is_first:
                self._progress.show(metrics, [name for name in metrics if not is_reserved(name)])

    def on_end(self, trainer: "Trainer", outcome: Outcome) -> None:
        with suppress(OSError):
            self._progress.close()
            if trainer.team.is_first:
                self._sum_up(trainer, outcome)

    def _sum_up(self, trainer: "Trainer", outcome: Outcome) -> None:
        folder = trainer.job.folder
        if trainer.job.finished:
            message = f"This run is already finished, after {outcome.step:,} steps. Its model: {folder.final}"
        elif outcome.state == "finished":
            print()
            tables.print_results(metrics.read(folder.metrics), folder.status()["peak_memory"])
            option = "--chat" if trainer.run.has_samples else '--prompt "The"'
            if not trainer.job.corpus.tokenizer:
                option += " --tokenizer FILE"
            if needs_plugin_to_open(trainer.run):
                option = f"--plugin FILE.py {option}"
            message = (
                f"Finished. The model is in {folder.final}\n"
                f"Try it: lehr generate {shell_word(folder.path)} {option}\n"
                f"See its curves: lehr report {shell_word(folder.path)}"
            )
        elif outcome.state == "stopped":
            cause = f" by {outcome.interrupted_by}" if outcome.interrupted_by else ""
            message = f"Stopped{cause} after step {outcome.step:,}. Run the same command to carry on."
        else:
            return
        print(printable(message), flush=True)


class RowDisplay(Callback):
    """Prints the rows of the first step, and of each one `every` steps later."""

    def __init__(self, every: int) -> None:
        self._every = every

    def on_step(self, trainer: "Trainer", metrics: metrics.Metrics) -> None:
        if (
            trainer.team.is_first
            and (metrics["step"] - 1) % self._every == 0
            and not trainer.plan.skips(metrics["step"])
        ):
            with suppress(OSError):
                print_rows(describe_step(trainer.job, metrics["step"]), trainer.job.corpus.tokenizer)
