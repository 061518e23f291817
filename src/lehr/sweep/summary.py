"""A sweep in words and tables, which the terminal and the report share, and as `--json` has it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lehr.report import terminal
from lehr.report.ranking import Column, Summary, Table
from lehr.report.views import shown
from lehr.sweep.grid import label_of
from lehr.sweep.measure import ASPECTS, FIGURES, Measure, differences
from lehr.sweep.ranking import Mean, Place, Ranking, leading_figure
from lehr.sweep.standing import Standing

MAX_KEY_COLUMNS = 4
_OTHER_FIGURES = {
    "eval_accuracy": "held-out accuracy",
    "eval_reward": "held-out reward",
    "eval_exact_match": "exact match",
}


def summarise(ranking: Ranking, title: str) -> Summary:
    standings = [place.standing for place in ranking.places]
    tables = [_runs_table(ranking)]
    if ranking.means:
        tables.append(_means_table(ranking))
    caveats = caveats_of([each.measure for each in standings])
    reasons = [f"{each.member.label}: {each.reason}" for each in standings if each.reason]
    return Summary(title, tables, caveats, reasons)


def caveats_of(measures: Sequence[Measure]) -> list[str]:
    """What a reader must know before trusting the order."""
    figure = leading_figure(measures)
    title = FIGURES[figure]
    alike = [each for each in measures if each.figure == figure]
    caveats = []
    if not figure.startswith("eval_"):
        caveats.append(
            f"Nothing is held out, so the runs are ranked by their mean {title} over the last steps, "
            "which favours those that overfit."
        )
    if len(alike) < len(measures):
        caveats.append(
            f"{len(measures) - len(alike)} of the {len(measures)} runs have no {title}, and so no rank."
        )
    if aspects := differences(alike):
        named = " and ".join(filter(None, (", ".join(aspects[:-1]), aspects[-1])))
        way_out = ASPECTS[aspects[0]] if figure.startswith("eval_") else "Evaluate them on the same data."
        caveats.append(
            f"The {title} is not comparable between groups of runs, as they differ in {named}. {way_out}"
        )
    return caveats


def describe(ranking: Ranking) -> dict[str, Any]:
    return {
        "ranked_by": ranking.figure,
        "comparable": not ranking.differences,
        "differences": ranking.differences,
        "warnings": caveats_of([place.standing.measure for place in ranking.places]),
        "runs": [_described(place, ranking.figure) for place in ranking.places],
        "means": list(map(asdict, ranking.means)),
    }


def value_columns(values: Sequence[dict[str, str]]) -> list[Column]:
    """One for each key of a small grid, or else one for all."""
    keys = list(dict.fromkeys(key for each in values for key in each))
    if 0 < len(keys) <= MAX_KEY_COLUMNS:
        return [Column(key, [each.get(key, "-") for each in values], is_text=True) for key in keys]
    return [Column("run", list(map(label_of, values)), is_text=True)]


def _described(place: Place, figure: str) -> dict[str, Any]:
    standing = place.standing
    member = standing.member
    return {
        "overrides": list(member.combination.overrides),
        "values": member.combination.values,
        "try": member.combination.alternative,
        "output": str(member.folder.path),
        "state": standing.state,
        "reason": standing.reason,
        "rank": place.rank,
        "group": place.group,
        "score": standing.score(figure),
        "eval_loss": None,
        **standing.figures,
        "step": standing.step,
        "steps": standing.steps,
        "tokens": standing.tokens,
    }


def _runs_table(ranking: Ranking) -> Table:
    places = ranking.places
    standings = [place.standing for place in places]
    figure = ranking.figure
    columns = [
        Column("rank", [str(place.rank or "") for place in places]),
        *value_columns([each.member.combination.values for each in standings]),
        Column(FIGURES[figure], [_number(each.score(figure)) for each in standings]),
        Column("behind", [_number(place.behind) if place.behind else "" for place in places]),
    ]
    if ranking.differences:
        columns.append(_groups(places))
    for name, title in _OTHER_FIGURES.items():
        if name != figure and any(name in each.figures for each in standings):
            columns.append(Column(title, [shown(name, each.figures.get(name)) for each in standings]))
    if len({each.tokens for each in standings if each.state == "finished"}) > 1:
        columns.append(Column("tokens", [terminal.count(each.tokens) for each in standings]))
    columns.append(Column("", list(map(_state, standings)), is_text=True))
    return Table("Ranking", columns, [each.member.name for each in standings])


def _means_table(ranking: Ranking) -> Table:
    means = ranking.means
    seeds = [
        f"{each.seeds}" if each.scored == each.seeds else f"{each.scored} of {each.seeds}" for each in means
    ]
    columns = [
        *(value_columns([each.values for each in means]) if any(each.values for each in means) else ()),
        Column(f"mean {FIGURES[ranking.figure]}", [_number(each.mean) for each in means]),
        Column("std. dev.", [_number(each.deviation) for each in means]),
        Column("seeds", seeds),
    ]
    if ranking.differences:
        columns.append(_groups(means))
    return Table("Over the seeds", columns)


def _groups(rows: Sequence[Place | Mean]) -> Column:
    return Column("group", [str(row.group or "") for row in rows])


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if abs(value) < 1e4 else f"{value:.3g}"


def _state(standing: Standing) -> str:
    if standing.state == "finished":
        return "recovered" if standing.reason else ""
    if standing.state != "stopped":
        return standing.state
    is_stale = standing.evaluated_at not in (None, standing.step)
    evaluated = f", evaluated at {standing.evaluated_at:,}" if is_stale else ""
    return f"stopped at {standing.step:,} of {standing.steps:,}{evaluated}"
