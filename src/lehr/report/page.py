"""One run or several as an HTML page that needs no network and no script. All text is escaped."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import jinja2
import numpy as np

from lehr.report import charts, load, terminal
from lehr.report.answers import Group
from lehr.report.charts import Chart, Curve, Mark
from lehr.report.events import Event
from lehr.report.history import BY_NAME, History, Measured, Point
from lehr.report.ranking import Summary
from lehr.report.views import NO_SIGNAL, PLAIN, View
from lehr.text import printable

T = TypeVar("T")

SIGNATURE = '<meta name="generator" content="lehr report">'
COLOURS = 10
# What a page shows at most, however long and many its runs are.
POINTS = 600
MARKS = 150
SAMPLES = 48
GROUPS = 6
ANSWERS = 4  # of a group
SETTINGS = 300
TEXT_CHARS = 600
LAYERS = 32
EXPERTS = 64
# Where each shade of an expert's load ends, in multiples of the mean.
SHADES = (load.IDLE_BELOW, 0.5, 0.8, 1.25, 2, 4)
# Figure → title, and whether its axis starts at 0.
_CHARTS = {
    "reward": ("Reward", False),
    "eval_reward": ("Held-out reward", False),
    "eval_exact_match": ("Share of held-out answers that are exact", True),
    "eval_answers": ("Held-out reward by source", False),
    "divergence": ("Divergence from the teacher", False),
    "answer_length": ("Answer length, in tokens", True),
    "entropy": ("Entropy, in nats a token", True),
    "uniform_groups": ("Share of groups with equal rewards", True),
    "cut_off": ("Share of answers that are cut off", True),
    "accuracy": ("Preference accuracy", False),
    "eval_accuracy": ("Held-out preference accuracy", False),
    "margin": ("Margin", False),
    "eval_margin": ("Held-out margin", False),
    "loss": ("Training loss", False),
    "eval_loss": ("Held-out loss", False),
    "chosen_reward": ("Reward of the chosen answers", False),
    "rejected_reward": ("Reward of the rejected answers", False),
    "sft_loss": ("Cross-entropy of the chosen answers", False),
    "cross_entropy": ("Cross-entropy", False),
    "kl": ("KL divergence from the reference", False),
    "clipped": ("Share of tokens that are clipped", True),
    "losses": ("Training loss by source", False),
    "eval_losses": ("Held-out loss by source", False),
    "eval_choices": ("Multiple-choice accuracy", False),
    "lr": ("Learning rate", True),
    "grad_norm": ("Gradient norm, before clipping", True),
    "expert_load_max": ("The busiest expert's load, over the mean", True),
    "expert_idle_share": ("Share of idle experts", True),
    "tokens_per_second": ("Throughput, in tokens a second", True),
    "memory": ("Peak memory, in GB", True),
}
_OF_EXAMS = ("eval_reward", "eval_exact_match", "eval_answers")
_OVERALL = {"eval_losses": "eval_loss", "eval_answers": "eval_reward"}


@dataclass(frozen=True)
class Shown:
    """All that a page has of one run."""

    name: str
    history: History
    events: dict[str, list[Event]]
    facts: dict[str, str]
    phases: list[dict[str, Any]]  # name, steps, batch and mix
    settings: dict[str, str]  # by dotted key
    findings: list[str]
    groups: Sequence[Group] = ()  # of sampled answers, at the last step that has any
    groups_step: int = 0
    is_wrecked: bool = False  # it has diverged or failed
    folder: str = ""


class Cell(NamedTuple):
    """One expert in the map of loads."""

    expert: int
    load: float  # over the mean
    shade: int


def points_for(runs: int) -> int:
    """In each curve."""
    return max(30, min(POINTS, 3 * POINTS // runs))


def render(runs: Sequence[Shown], sweep: Summary | None = None) -> str:
    """A sweep may have no run that has begun."""
    ends = [run.history.tokens[-1] for run in runs if run.history.tokens]
    by_tokens = len({tokens // step for step, tokens in ends}) > 1
    sources = list(dict.fromkeys(name for run in runs for phase in run.phases for name in phase["mix"]))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_cut)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        runs=runs,
        sweep=sweep,
        folder_colours={run.folder: number % COLOURS for number, run in enumerate(runs)},
        facts=list(dict.fromkeys(key for run in runs for key in run.facts)),
        axis="tokens" if by_tokens else "steps",
        charts=_charts(runs, sources, by_tokens),
        stride=max((run.history.stride for run in runs), default=1),
        source_colours={name: number % COLOURS for number, name in enumerate(sources)},
        skipped=[sum((reasons for _, reasons in run.history.skipped), Counter()) for run in runs],
        samples=[_samples(run, max(2, SAMPLES // len(runs))) for run in runs],
        groups=[_groups(run.groups, max(2, GROUPS // len(runs))) for run in runs],
        loads=[_load_map(run.history.loads, len(runs)) for run in runs],
        shades=SHADES,
        settings=_settings(runs),
        limits={"settings": SETTINGS, "sources": COLOURS, "phases": max(4, 60 // (len(runs) or 1))},
        frame=charts,
        colours=COLOURS,
        count=terminal.count,
    )


def _charts(runs: Sequence[Shown], sources: list[str], by_tokens: bool) -> list[Chart]:
    curves: dict[Measured, list[Curve]] = defaultdict(list)
    marks: list[Mark] = []
    for number, run in enumerate(runs):
        x_of = _axis(run.history, by_tokens)
        own = f"{run.name}: " if len(runs) > 1 else ""
        memory = _spaced(run.events["memory"], points_for(len(runs)))
        gigabytes = [(event["step"], event["bytes"] / 1e9) for event in memory]
        peaks = [Point(step, peak, peak, peak) for step, peak in gigabytes]
        figures = {Measured("memory"): {"": peaks}, **run.history.curves}
        for figure, by_name in figures.items():
            for name, points in by_name.items():
                if not name:
                    colour = number
                elif len(runs) == 1 and name in sources:
                    colour = sources.index(name)
                else:
                    colour = len(curves[figure])
                placed = [(x_of(step), mean, low, high) for step, mean, low, high in points]
                if placed:
                    label = own + name if name else run.name
                    curves[figure].append(Curve(label, colour % COLOURS, placed, run.is_wrecked))
        marks += [
            mark._replace(x=x_of(mark.x), text=own + mark.text) for mark in _marks(run, MARKS // len(runs))
        ]
    return _drawn(curves, marks, [view for run in runs for view in run.history.views]) if curves else []


def _drawn(curves: dict[Measured, list[Curve]], marks: list[Mark], views: Collection[View]) -> list[Chart]:
    """One chart for each measure of a figure. With several objectives, each has a span of its own."""
    labels = list(dict.fromkeys(key.measure for key in curves if key.figure == "loss"))
    is_plain = labels in ([], [PLAIN.label])
    divergences = {view.label for view in views if view.loss_name == "divergence"}
    start, end = _span([curve for own in curves.values() for curve in own])
    whole = (min([start, *(mark.x for mark in marks)]), end)

    def place(key: Measured) -> tuple[int, int]:
        """By objective. The scores of tasks lead with the last one, and what all share comes after it."""
        if key.figure in _OF_EXAMS:
            return len(labels) - 1, list(_CHARTS).index(key.figure)
        return labels.index(key.measure) if key.measure in labels else len(labels), list(_CHARTS).index(
            key.figure
        )

    drawn = []
    for key in sorted(curves, key=place):
        own = curves[key]
        if key.figure in _OVERALL and len(own) <= len(
            curves.get(key._replace(figure=_OVERALL[key.figure]), ())
        ):
            continue  # with one source each, it is the overall figure again
        is_divergence = key.figure == "loss" and key.measure in divergences
        title, from_zero = _CHARTS["divergence" if is_divergence else key.figure]
        if key.measure and not is_plain:
            title = f"{title}: {key.measure}"
        if key.figure in BY_NAME and len(own) > 2 * COLOURS:
            title = f"{title} ({2 * COLOURS} of {len(own)})"
            own = own[: 2 * COLOURS]
        span = whole
        if len(labels) > 1 and (objective := place(key)[0]) < len(labels):
            span = _span([*own, *curves[Measured("loss", labels[objective])]])
        inside = [mark for mark in marks if span[0] <= mark.x <= span[1]]
        drawn.append(charts.chart(title, own, inside, span, from_zero))
    return drawn


def _span(curves: list[Curve]) -> tuple[float, float]:
    xs = [point[0] for curve in curves for point in curve.points]
    return min(xs), max(xs)


def _axis(history: History, by_tokens: bool) -> Callable[[float], float]:
    steps, tokens = zip((0, 0), *history.tokens, strict=True)
    return (lambda step: float(np.interp(step, steps, tokens))) if by_tokens else float


def _marks(run: Shown, most: int) -> list[Mark]:
    phases = [
        Mark(step - 1, "phase", f"phase {name}, from step {step:,}") for step, name in run.history.phases[1:]
    ]
    resumes = [
        Mark(event["step"], "resume", f"resumed after step {event['step']:,} on {event.get('devices')}")
        for event in run.events["launch"][1:]
    ]
    skips = [
        Mark(
            step,
            "skip",
            f"skipped from step {step:,}: " + ", ".join(f"{n:,} {why}" for why, n in reasons.items()),
        )
        for step, reasons in run.history.skipped
        if reasons.keys() != {NO_SIGNAL}
    ]
    return [mark for own in (phases, resumes, skips) for mark in _spaced(own, max(2, most // 2))]


def _samples(run: Shown, most: int) -> dict[str, list[Event]]:
    """By prompt."""
    by_prompt = defaultdict(list)
    for event in run.events["sample"]:
        by_prompt[event["prompt"]].append(event)
    shown = list(by_prompt)[: most // 2]
    return {prompt: _spaced(by_prompt[prompt], min(12, most // len(shown))) for prompt in shown}


def _groups(groups: Sequence[Group], most: int) -> list[Group]:
    """Those with a signal first, each with a spread from its best answer to its worst."""
    shown = sorted(groups, key=lambda group: not group.has_signal)[:most]
    ranked = (sorted(group.answers, key=lambda answer: -answer.reward) for group in shown)
    spreads = ([replace(each, text=_ends(each.text)) for each in _spaced(own, ANSWERS)] for own in ranked)
    return [replace(group, answers=own) for group, own in zip(shown, spreads, strict=True)]


def _ends(answer: str) -> str:
    """A reward mostly goes by how it ends."""
    half = TEXT_CHARS // 2 - 1
    return f"{answer[:half]}…{answer[-half:]}" if len(answer) > TEXT_CHARS else answer


def _load_map(loads: load.Loads, runs: int) -> dict[int, list[Cell]]:
    """By layer. Of too many experts it has a spread from the idlest to the busiest."""
    rows = {}
    for layer in _spaced(list(loads), max(4, LAYERS // runs)):
        by_load = sorted(enumerate(load.over_mean(loads[layer])), key=lambda pair: pair[1])
        shown = sorted(_spaced(by_load, EXPERTS if runs <= 4 else EXPERTS // 4))
        rows[layer] = [Cell(expert, own, bisect_right(SHADES, own)) for expert, own in shown]
    return rows


def _settings(runs: Sequence[Shown]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return {key: [run.settings.get(key, "") for run in runs] for key in keys}


def _spaced(items: Sequence[T], most: int) -> list[T]:
    """Evenly, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[n * (len(items) - 1) // (most - 1)] for n in range(most)]


def _cut(value: Any) -> Any:
    """For all that the template prints. Coordinates go through `safe`, and so are no plain `str`."""
    if type(value) is not str:
        return value
    return printable(f"{value[:TEXT_CHARS]}…" if len(value) > TEXT_CHARS else value)
