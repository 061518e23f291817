"""A run file met again by its run folder. Each edit is applied from now on and reported, or refused by name.

The past is fixed: an edit to the current phase cuts it at the current step and becomes a phase of its own,
so the folder's run.yaml trains the same model again from nothing.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lehr.config import Plan, Run
from lehr.config.chat import Chat
from lehr.config.plan import PlannedPhase
from lehr.config.run import Phase
from lehr.config.sources import Tokenizer
from lehr.data.source import Listing
from lehr.history.blame import changed_files, own_edits
from lehr.history.past import FIXED, FREE_KEYS, Past, PastChanged, changes

log = logging.getLogger(__name__)

SCHEDULED = ("phases", "lr", "tokens_per_step")  # what the history may hold in another form


def check_data(run: Run, listings: Mapping[str, Listing], past: Past) -> None:
    trained = past.record.run
    for name in Plan(trained).taken(past.step):
        key = f"sources.{name}"
        if name not in run.sources:
            raise PastChanged(key, "this source is gone (a weight of 0 retires it)", past.step)
        for order in ("shuffle", "shuffle_window", "tokens_per_pass", "seed"):
            if getattr(run.sources[name], order) != getattr(trained.sources[name], order):
                raise PastChanged(f"{key}.{order}", "this has changed", past.step)
        if listings[name].training_fingerprint != past.record.data[name]:
            raise _changed_data(name, run, listings[name], past)


def _changed_data(name: str, run: Run, listing: Listing, past: Past) -> PastChanged:
    key = f"sources.{name}"
    content = "items" if run.sources[name].python else "files"
    causes = [
        f"{edit.removeprefix(key + '.')}: {change}"
        for edit, change in own_edits(run, past).items()
        if edit.startswith(f"{key}.") and edit != f"{key}.path"
    ]
    before = past.record.files.get(name, {})
    if (before or not causes) and (files := changed_files(before, listing.files, past.recorded_at)):
        causes.append(files)
    if listing.differs_only_in_validation(past.record.data[name]):
        causes = ["a validation split has come or gone, which decides what is held out"]
    details = f" ({'; '.join(causes)})" if causes else ""
    change = f"its {content}, or the way they are read, have changed{details}"
    return PastChanged(key, change, past.step, f"bring back the {content} and the source's keys")


def check_tokenizer(fingerprint: str, template_fingerprint: str, chat: Chat | None, past: Past) -> None:
    """A fingerprint is empty where there is nothing to take it of."""
    if fingerprint and past.record.tokenizer not in ("", fingerprint):
        if chat and chat.template == "chatml" and not past.record.run.chat:
            raise PastChanged("chat", "ChatML adds tokens (`chat: human` does not)", past.step)
        raise PastChanged("tokenizer", "this is another tokenizer", past.step)
    if past.record.template not in ("", template_fingerprint):
        raise PastChanged("chat", "this is another template", past.step)


def with_past(request: Run, past: Past, kept_tokenizer: Path) -> Run:
    """The run as it is trained: what the folder has done, and from there what is requested."""
    trained = past.record.run
    _check_settings(request, trained, past.step)
    run = _with_phases(request, past)
    is_same = run.sources.keys() == trained.sources.keys() and run.tokenizer == trained.tokenizer
    if run.tokenizer and run.tokenizer.train and not is_same:
        # Trained again on other sources, it would not be the tokenizer that the run has.
        return replace(run, tokenizer=Tokenizer(str(kept_tokenizer)))
    return run


def report(request: Run, run: Run, past: Past, finished: bool) -> None:
    """The baseline became `request`, and so what was trained becomes `run`."""
    trained = past.record.run
    found = _scheduled_changes(past.baseline.resolved, request)
    step = past.step + 1
    old = Plan(trained)
    new = Plan(run)
    if found and step <= new.steps:
        before = f"{old.rate(step):.4g}" if step <= old.steps else "not set"
        found[f"the rate of step {step}"] = f"{before} → {new.rate(step):.4g}"
    unchanged = (*SCHEDULED, "tokenizer")  # it is the same one, wherever it is now read from
    found |= {key: text for key, text in changes(trained, run).items() if _section(key) not in unchanged}
    if found:
        heading = (
            "Edits that come too late for a finished run:" if finished else "Edits that apply from here on:"
        )
        log.warning("\n  ".join([heading, *(f"{key}: {text}" for key, text in found.items())]))


def phases_between(plan: Plan, done: int, last: int) -> Iterator[Phase]:
    """The plan's steps after `done` and up to `last`, as phases that depend on nothing around them."""
    for phase in plan.phases:
        skipped = max(0, done - phase.steps_before)
        steps = min(last, phase.last_step) - phase.steps_before - skipped
        if steps > 0:
            yield _standalone(phase, skipped, steps)


def name_before_edits(name: str | None) -> str:
    """Of the phase from which this one was cut."""
    return re.sub(r"(-from-\d+)+$", "", name or "")


def _section(key: str) -> str:
    return key.partition(".")[0]


def _scheduled_changes(earlier: Run, request: Run) -> dict[str, str]:
    return {key: text for key, text in changes(earlier, request).items() if _section(key) in SCHEDULED}


def _check_settings(request: Run, trained: Run, step: int) -> None:
    fixed = (*FIXED, "chat") if trained.chat else FIXED
    for key, change in changes(trained, request).items():
        if _section(key) in fixed and key not in FREE_KEYS:
            raise PastChanged(key, change, step)
    if request.eval.holdout_buckets != trained.eval.holdout_buckets:
        shares = " → ".join(f"{run.eval.holdout_buckets / 100:g}%" for run in (trained, request))
        change = f"{shares} held out (`eval.enabled=false` with the same holdout keeps it)"
        raise PastChanged("eval.holdout", change, step)
    old = Plan(trained)
    new = Plan(request)
    skipped = (*trained.skip_steps, *request.skip_steps)
    for edge in sorted({edge for steps in skipped for edge in (steps.first, steps.last + 1)}):
        if edge <= step and old.skips(edge) != new.skips(edge):
            raise PastChanged("skip_steps", f"this changes whether step {edge} is skipped", step)


def _with_phases(request: Run, past: Past) -> Run:
    """With the phases that were trained, up to the past's step."""
    earlier = past.baseline.resolved
    trained = past.record.run
    edited = _scheduled_changes(earlier, request)
    if not edited:
        return replace(request, phases=trained.phases, lr=trained.lr, tokens_per_step=trained.tokens_per_step)

    old = Plan(earlier)
    new = Plan(request)
    current = sum(phase.last_step < past.step for phase in old.phases)
    _check_begun_phases(old.phases[: current + 1], new.phases, edited, past.step)
    to_come = [phase for n, phase in enumerate(request.phases) if new.phases[n].last_step > past.step]
    if request.lr != earlier.lr and request.lr and all(phase.lr for phase in to_come):
        key = next(key for key in edited if _section(key) == "lr")
        raise PastChanged(key, edited[key], past.step)
    before = old.phases[current]
    after = new.phases[current]
    is_edited = any(getattr(before, key) != getattr(after, key) for key in ("steps", "weights", "schedule"))
    cut = past.step if is_edited else before.last_step
    phases = (*phases_between(Plan(trained), 0, cut), *phases_between(new, cut, new.steps))
    return replace(request, phases=phases, lr=None, tokens_per_step=None)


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
        samples_per_step=phase.samples_per_step,
        objective=phase.objective,
    )


def _check_begun_phases(
    begun: list[PlannedPhase], requested: list[PlannedPhase], edited: dict[str, str], step: int
) -> None:
    """A phase that has begun keeps its rows. One that has no steps left keeps everything."""
    edited_keys = defaultdict(list)
    for key in edited:
        if _section(key) == "phases":
            edited_keys[int(key.split(".")[1])].append(key)
    for index, before in enumerate(begun):
        if index >= len(requested):
            raise PastChanged("phases", f"the phase `{before.name}` is gone", step)
        after = requested[index]
        fixed = {"name", "seq_len", "reset_optimizer", "samples_per_step", "objective"}
        if before.last_step < step or after.last_step < step:
            fixed |= {"steps"}
        if after.last_step <= step:
            fixed |= {"mix", "lr"}
        for key in edited_keys[index]:
            if key.split(".")[2] in fixed:
                raise PastChanged(key, edited[key], step)
        if before.tokens_per_step != after.tokens_per_step:
            change = f"{before.tokens_per_step} → {after.tokens_per_step} (a new phase may have its own)"
            raise PastChanged("tokens_per_step", change, step)
