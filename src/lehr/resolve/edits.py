"""A run file met again by its run folder. Each edit is applied from now on and reported, or refused by name.

The past is fixed: an edit to the current phase cuts it at the current step and becomes a phase of its own,
so the folder's run.yaml trains the same model again from nothing.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

from lehr.checkpoint.record import Record
from lehr.config import Plan, Run, run_to_mapping
from lehr.config.plan import PlannedPhase
from lehr.config.run import Phase
from lehr.config.schema import flattened
from lehr.errors import Refusal
from lehr.spec.model import LABELS

log = logging.getLogger(__name__)

FIXED = (
    "seed",
    "model",
    "separators",
    "isolate_documents",
    "chunk_length",
    "optimizer",
    "freeze",
    "lora",
    "init",
    "take_over",
    "z_loss",
    "padding_id",
)
LABEL_KEYS = [f"model.{label}" for label in LABELS]
SCHEDULED = ("phases", "lr", "tokens_per_step")  # what the history may hold in another form


class PastChanged(Refusal):
    def __init__(self, key: str, change: str, step: int) -> None:
        super().__init__(
            f"{change}, but the run in this output folder has trained {step:,} steps the earlier way. "
            "To carry on, undo the edit or run `lehr train` on the folder. "
            "For a new run, set another `output`.",
            key,
        )
        self.setting, self.change = key, change


def baseline(asked: Run, record: Record) -> tuple[Run, Run]:
    """What `asked` is an edit of, as written and as resolved: the user's own file, or the folder's."""
    own, folders = (record.asked, record.request), (record.run, record.run)
    if not set(record.run.phase_names) <= set(asked.phase_names):
        return own
    return min(own, folders, key=lambda pair: len(changes(pair[0], asked)))


def changes(old: Run, new: Run) -> dict[str, str]:
    """By dotted key: "old → new"."""
    before, after = (dict(flattened(run_to_mapping(run))) for run in (old, new))
    keys = [key for key in before | after if before.get(key) != after.get(key) and key != "output"]
    keys = [
        key
        for key in keys
        if not key.endswith(".kind") or {before.get(key), after.get(key)} != {None, "text"}
    ]
    return {key: f"{before.get(key, 'not set')} → {after.get(key, 'not set')}" for key in keys}


def check_data(request: Run, data: dict[str, str], record: Record, step: int) -> None:
    earlier = record.run
    for name in Plan(earlier).taken(step):
        key = f"sources.{name}"
        if name not in request.sources:
            raise PastChanged(key, "this source is gone (a weight of 0 retires it)", step)
        for order in ("shuffle", "shuffle_window", "tokens_per_pass", "seed"):
            if getattr(request.sources[name], order) != getattr(earlier.sources[name], order):
                raise PastChanged(f"{key}.{order}", "this has changed", step)
        if data[name] != record.data[name]:
            raise PastChanged(key, "its files, or the way they are read, have changed", step)


def check_settings(request: Run, earlier: Run, step: int) -> None:
    for key, change in changes(earlier, request).items():
        section = key.partition(".")[0]
        if (section in FIXED or (earlier.chat and section == "chat")) and key not in LABEL_KEYS:
            raise PastChanged(key, change, step)
    if request.eval.holdout_buckets != earlier.eval.holdout_buckets:
        shares = (f"{run.eval.holdout_buckets / 100:g}%" for run in (earlier, request))
        raise PastChanged(
            "eval.holdout",
            " → ".join(shares) + " held out (`eval.enabled=false` with the same holdout keeps it)",
            step,
        )
    plans = Plan(earlier), Plan(request)
    edges = {edge for run in (earlier, request) for s in run.skip_steps for edge in (s.first, s.last + 1)}
    for edge in sorted(edge for edge in edges if edge <= step):
        if plans[0].skips(edge) != plans[1].skips(edge):
            raise PastChanged("skip_steps", f"this changes whether step {edge} is skipped", step)


def with_history(request: Run, earlier: Run, history: Run, step: int) -> Run:
    """The request, an edit of `earlier`, with the phases of `history` up to `step`."""
    old, new = Plan(earlier), Plan(request)
    edited = [key for key in changes(earlier, request) if key.split(".")[0] in SCHEDULED]
    if not edited:
        return replace(request, phases=history.phases, lr=history.lr, tokens_per_step=history.tokens_per_step)

    current = old.phases.index(old.phase(step))
    for index in range(current + 1):
        _check_phase(index, earlier, request, step)
    before, after = old.phases[current], new.phases[current]
    unchanged = (before.steps, before.weights, before.schedule) == (
        after.steps,
        after.weights,
        after.schedule,
    )
    cut = before.last_step if unchanged else step
    to_come = [
        phase for phase, planned in zip(request.phases, new.phases, strict=True) if planned.last_step > step
    ]
    if request.lr != earlier.lr and request.lr and all(phase.lr for phase in to_come):
        key = next(key for key in edited if key.startswith("lr"))
        raise PastChanged(key, changes(earlier, request)[key], step)
    phases = [*phases_between(Plan(history), 0, cut), *phases_between(new, cut, new.steps)]
    return replace(request, phases=tuple(phases), lr=None, tokens_per_step=None)


def report(earlier: Run, request: Run, history: Run, run: Run, step: int, finished: bool) -> None:
    """`earlier` became `request`, and so `history` becomes `run`."""
    found = {key: text for key, text in changes(earlier, request).items() if key.split(".")[0] in SCHEDULED}
    plans = Plan(history), Plan(run)
    if found and step < plans[1].steps:
        rates = (f"{plan.rate(step + 1):.4g}" if step < plan.steps else "not set" for plan in plans)
        found[f"the rate of step {step + 1}"] = " → ".join(rates)
    unchanged = (*SCHEDULED, "tokenizer")  # it is the same one, wherever it is now read from
    found |= {key: text for key, text in changes(history, run).items() if key.split(".")[0] not in unchanged}
    if found:
        heading = (
            "Edits that come too late for a finished run:" if finished else "Edits that apply from here on:"
        )
        log.warning("\n  ".join([heading, *(f"{key}: {text}" for key, text in found.items())]))


def phases_between(plan: Plan, done: int, last: int) -> Iterator[Phase]:
    """The plan's steps after `done` and up to `last`, as phases that depend on nothing around them."""
    for phase in plan.phases:
        skipped = max(0, done - phase.steps_before)
        if (steps := min(last, phase.last_step) - phase.steps_before - skipped) > 0:
            yield _standalone(phase, skipped, steps)


def _standalone(phase: PlannedPhase, skipped: int, steps: int) -> Phase:
    schedule = replace(phase.schedule, offset=phase.schedule.offset + skipped)
    return Phase(
        name=f"{phase.name}-from-{phase.steps_before + skipped + 1}" if skipped else phase.name,
        steps=steps,
        seq_len=phase.seq_len,
        tokens_per_step=phase.tokens_per_step,
        mix=phase.weights,
        lr=replace(schedule, length=None) if schedule.length == schedule.offset + steps else schedule,
        reset_optimizer=phase.reset_optimizer and not skipped,
        samples_per_step=phase.rows_per_step if phase.by_sample else None,
    )


def _check_phase(index: int, earlier: Run, request: Run, step: int) -> None:
    """A phase that has begun keeps its rows. One that has no steps left keeps everything."""
    if index >= len(request.phases):
        raise PastChanged("phases", f"the phase `{earlier.phase_names[index]}` is gone", step)
    before, after = Plan(earlier).phases[index], Plan(request).phases[index]
    fixed = {"name", "seq_len", "reset_optimizer", "samples_per_step"}
    if before.last_step < step or after.last_step < step:
        fixed |= {"steps"}
    if after.last_step <= step:
        fixed |= {"mix", "lr"}
    for key, change in changes(earlier, request).items():
        if key.startswith(f"phases.{index}.") and key.split(".")[2] in fixed:
            raise PastChanged(key, change, step)
    if before.tokens_per_step != after.tokens_per_step:
        change = f"{before.tokens_per_step} → {after.tokens_per_step} (a new phase may have its own)"
        raise PastChanged("tokens_per_step", change, step)
