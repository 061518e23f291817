"""Which figures tell of each objective, and which of them may be compared between phases and runs."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from lehr.config import Run
from lehr.config.objective import NEXT_TOKEN, Objective
from lehr.report import terminal
from lehr.report.metrics import Metrics

SHARES = ("accuracy", "eval_accuracy", "eval_exact_match", "uniform_groups", "cut_off", "clipped")
NO_SIGNAL = "no signal"  # why a step made no update, though nothing is wrong with it

_OF_ANSWERS = ("answer_length", "entropy", "cut_off")
_OF_EXAMS = {"eval_reward": "held-out reward", "eval_exact_match": "exact match"}
_HELD_OUT_LOSSES = ("eval_loss", "eval_losses")


@dataclass(frozen=True)
class View:
    """Of a phase's objective."""

    label: str = NEXT_TOKEN  # losses under one label are alike
    loss_name: str = "loss"
    leading: tuple[str, ...] = ("loss",)  # in a line of progress; the first is drawn as a curve
    own: tuple[str, ...] = ()  # the objective's other figures, which the report charts
    # The figures that sum a phase up, with their titles.
    summary: Mapping[str, str] = field(default_factory=lambda: {"loss": "loss", "eval_loss": "held out"})
    preference_sources: frozenset[str] = frozenset()  # whose held-out loss is the objective's own
    eval_reward: str = "exact"  # what scores an evaluation's answers
    has_usual_cost: bool = True  # a token costs one pass forward and back, so the MFU is known

    def measure(self, figure: str, beside: Container[str], source: str = "") -> str:
        """Values of a figure are alike where this is the same. `beside` has the others of its line."""
        if figure in _HELD_OUT_LOSSES:  # the cross-entropy whatever is trained, but for held-out preferences
            is_own = source in self.preference_sources if source else "eval_accuracy" in beside
            return self.label if is_own else NEXT_TOKEN
        if figure in ("eval_reward", "eval_answers"):
            return self.eval_reward
        return self.label if figure in ("loss", "losses", *self.leading, *self.own) else ""

    def held_out_parts(self, line: Metrics) -> dict[str, float | None]:
        """The losses by source that make up the line's held-out loss."""
        overall = self.measure("eval_loss", line)
        losses = line.get("eval_losses", {})
        return {name: x for name, x in losses.items() if self.measure("eval_losses", line, name) == overall}

    def summary_with(self, figures: Iterable[str]) -> dict[str, str]:
        """An evaluation may pose tasks in any phase."""
        present = set(figures)
        titles = dict(self.summary) | {name: title for name, title in _OF_EXAMS.items() if name in present}
        if "eval_loss" in titles.keys() & present and self.label != self.measure("eval_loss", present):
            titles["eval_loss"] = "held-out cross-entropy"
        return titles


PLAIN = View()
_PREFERENCE = View(
    leading=("loss", "accuracy", "margin"),
    own=("eval_accuracy", "eval_margin", "chosen_reward", "rejected_reward", "sft_loss", "kl"),
    summary={
        **PLAIN.summary,
        "eval_accuracy": "held-out accuracy",
        "margin": "margin",
    },
    has_usual_cost=False,
)
_VIEWS = {
    **dict.fromkeys(("dpo", "orpo", "simpo", "kto"), _PREFERENCE),
    "distill": View(
        loss_name="divergence",
        own=("divergence", "cross_entropy", *_OF_ANSWERS),
        summary={"loss": "divergence", "eval_loss": "held out"},
        has_usual_cost=False,
    ),
    "grpo": View(
        leading=("reward", "answer_length", "entropy", "uniform_groups", "cut_off"),
        own=("kl", "clipped"),
        summary={"reward": "reward", **_OF_EXAMS, "answer_length": "answer length", "entropy": "entropy"},
        has_usual_cost=False,
    ),
}


def views_of(run: Run) -> dict[str, View]:
    """By phase, of a resolved run."""
    objectives = [run.objective_of(phase) for phase in run.phases]
    sources = run.sources | run.eval.sources
    preferences = frozenset(name for name, source in sources.items() if source.has_preferences)
    views = {}
    for name, objective in zip(run.phase_names, objectives, strict=True):
        scoring = run.evaluated_by(objective).reward
        view = _view(objective)
        if "eval_accuracy" in view.own:
            view = replace(view, preference_sources=preferences)
        views[name] = replace(view, eval_reward=" + ".join(scoring.parts)) if scoring else view
    return views


def shown(figure: str, value: float | None) -> str:
    if value is None or figure.endswith("loss"):
        return terminal.loss(value)
    return f"{value:.1%}" if figure in SHARES else f"{value:.4g}"


def _view(objective: Objective) -> View:
    """Only lehr's own objectives have keys of their own. A plugin may have the name of one."""
    view = _VIEWS.get(objective.name, PLAIN) if objective.method_keys else PLAIN
    details: list[str] = [] if objective.variant in (None, "sigmoid") else [objective.variant]
    if objective.divergence:
        details.append(f"{objective.divergence} KL")
    if objective.cross_entropy:
        details.append("cross-entropy")
        summary = {"divergence": "divergence", "loss": "loss", "eval_loss": "held out"}
        view = replace(view, loss_name="loss", leading=("divergence",), summary=summary)
    details += objective.reward.parts if objective.reward else []
    details += [name for name, term in (objective.terms or {}).items() if term.weight]
    return replace(view, label=objective.name + (f" ({' + '.join(details)})" if details else ""))
