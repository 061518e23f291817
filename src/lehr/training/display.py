"""What `lehr train` shows: the plan, the progress, and how the run ended."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from lehr.engine.user_code import needs_plugin_to_open
from lehr.history.gaps import describe_gaps
from lehr.objectives.custom import is_reserved
from lehr.report import metrics, tables
from lehr.report.progress import Progress
from lehr.report.rows import print_rows
from lehr.report.views import views_of
from lehr.resolve.job import Job
from lehr.text import printable, shell_word
from lehr.training.callbacks import Callback, Outcome
from lehr.training.giving_up import way_back
from lehr.training.summary import describe_step, summarise

if TYPE_CHECKING:
    from lehr.training.trainer import Trainer

log = logging.getLogger(__name__)


class Display(Callback):
    def on_setup(self, trainer: "Trainer") -> None:
        job = trainer.job
        peak = (job.hardware.peak_flops or 0) * job.hardware.count if job.run.precision != "fp32" else 0
        self._views = views_of(job.run)
        peak_speed = (lambda seq_len: peak / job.spec.flops_per_token(seq_len)) if peak else None
        self._progress = Progress(job.plan, self._views, peak_speed)
        with suppress(OSError):  # a closed pipe or terminal must not end a run before it has saved
            if not job.finished and trainer.team.is_first:
                tables.print_plan(summarise(job))
                if job.step:
                    print(f"Resuming after step {job.step:,} of {job.plan.steps:,}.", flush=True)

    def on_step(self, trainer: "Trainer", metrics: metrics.Metrics) -> None:
        with suppress(OSError):
            if trainer.team.is_first:
                figures = [name for name, value in metrics.items() if not isinstance(value, dict)]
                self._progress.show(metrics, [name for name in figures if not is_reserved(name)])

    def on_end(self, trainer: "Trainer", outcome: Outcome) -> None:
        with suppress(OSError):
            self._progress.close()
            if trainer.team.is_first:
                self._sum_up(trainer, outcome)

    def _sum_up(self, trainer: "Trainer", outcome: Outcome) -> None:
        job = trainer.job
        folder = job.folder
        if outcome.state == "failed":
            return
        if job.finished:
            model = f"Its model: {folder.final}" if folder.final.exists() else "Its model has been removed."
            lines = [f"This run is already finished, after {outcome.step:,} steps. {model}"]
        elif outcome.state == "finished":
            print()
            peak_memory = folder.status().get("peak_memory", {})
            tables.print_results(metrics.read_steps(folder.metrics), self._views, peak_memory)
            lines = [f"Finished. The model is in {folder.final}"]
        else:
            cause = f" by {outcome.interrupted_by}" if outcome.interrupted_by else ""
            lines = [f"Stopped{cause} after step {outcome.step:,}. Run the same command to carry on."]
        diverged = outcome.diverged
        is_wrecked = diverged is not None and not diverged.recovered_at
        if diverged:
            lines.append(diverged.message + (f" {way_back(job, diverged.step)}" if is_wrecked else ""))
        if outcome.state == "finished" and not job.finished:
            if not is_wrecked:
                lines.append(f"Try it: lehr generate {shell_word(folder.path)} {_options_to_generate(job)}")
            lines.append(f"See its curves: lehr report {shell_word(folder.path)}")
        if outcome.state == "finished" and (gaps := describe_gaps(folder, job.run, outcome.step)):
            log.warning(gaps)
        print(printable("\n".join(lines)), flush=True)


def _options_to_generate(job: Job) -> str:
    is_chat = job.run.has_samples and job.corpus.tokenizer and job.corpus.tokenizer.chat_template
    options = "--chat" if is_chat else '--prompt "The"'
    if not job.corpus.tokenizer:
        options += " --tokenizer FILE"
    return f"--plugin FILE.py {options}" if needs_plugin_to_open(job.run) else options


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
