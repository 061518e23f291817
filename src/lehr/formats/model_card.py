"""An export's README.md: what the model is, its base, licence, data and results. It names no local path."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from lehr import __version__
from lehr.checkpoint.record import Record
from lehr.config import ModelSpec, Plan, Run, run_to_mapping
from lehr.config.load import dump_plain
from lehr.config.sources import Source
from lehr.formats.usage import usage_section
from lehr.report import metrics
from lehr.report.views import PLAIN, shown, views_of

MANY_PHASES = 20  # beyond which a recipe in the card of each would cost their square
MANY_SOURCES = 50
_LEFT_OUT = ("output", "cache", "guard", "eval", "checkpoint", "export", "report", "time_limit", "device")
# A text like Qwen's `/no_think` is no path there, and the export's tokenizer has it anyway.
_NO_PATHS = (("tokenizer", "add"), ("chat", "variables"))
_WITHHELD = "withheld"


def model_card(
    record: Record, plan: Plan, spec: ModelSpec, step: int, in_transformers: bool, log: Path | None = None
) -> str:
    """`log` is the run's metrics.jsonl."""
    run = record.run
    is_brief = len(run.phases) > MANY_PHASES and step < plan.steps
    sections = [
        f"---\n{dump_plain(_front_matter(record, in_transformers))}---",
        f"# A {'chat' if run.has_samples else 'language'} model of {spec.parameter_count:,} parameters",
        _summary(record, plan, spec, step),
        usage_section("hf" if in_transformers else "lehr", chats=run.has_samples),
        f"## Licence\n\n{_licence(record)}",
    ]
    if is_brief:
        phase = _code(plan.phase(step).name)
        sections.append(f"This is from the phase {phase}. The final model's card has the data and recipe.")
    else:
        sections.append(f"## Data\n\n{_data(run, plan, step)}")
        sections.append(f"## Held-out results\n\n{_results(run, log, step)}")
        sections.append(f"## Recipe\n\n{_recipe(run)}")
    return "\n\n".join(sections) + "\n"


def _hub_base(run: Run) -> str | None:
    base = run.model.pretrained if run.model else None
    return base if base and not PurePath(base).is_absolute() else None


def _front_matter(record: Record, in_transformers: bool) -> dict[str, Any]:
    front: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lehr"]}
    if in_transformers:
        front["library_name"] = "transformers"
    if base := _hub_base(record.run):
        front["base_model"] = base.partition("@")[0]
    front |= record.heritage.get("licence", {})
    if datasets := sorted({source.hub for source in record.run.sources.values() if source.hub}):
        front["datasets"] = datasets
    return front


def _summary(record: Record, plan: Plan, spec: ModelSpec, step: int) -> str:
    run = record.run
    origin = "random weights"
    if base := _hub_base(run):
        name, _, commit = base.partition("@")
        origin = _code(name) + (f" at commit {_code(commit)}" if commit else "")
    elif run.model and run.model.pretrained:
        origin = f"the local model {_code(folder_name(run.model.pretrained))}"
    method = ""
    if run.lora:
        method = f", with LoRA of rank {run.lora.rank}"
        if run.lora.base == "nf4":
            method += " on a base in NF4 (QLoRA)"
    padding = ", padding included" if run.has_samples else ""
    active = f" Each token meets {spec.active_parameter_count:,} of its parameters." if spec.mixtures else ""
    return (
        f"Trained with lehr {__version__} from {origin}{method}, for {step:,} of {plan.steps:,} steps "
        f"and {plan.tokens(step):,} tokens{padding}. "
        f"Its context is {record.context_length(step):,} tokens.{active}"
    )


def folder_name(folder: str) -> str:
    """A run's own name says more than that of its `final` or its checkpoint."""
    path = PurePath(folder)
    if path.name == "final":
        return path.parent.name
    return path.parent.parent.name if path.parent.name in ("checkpoints", "phases") else path.name


def _licence(record: Record) -> str:
    keys = record.heritage.get("licence", {})
    stated = keys.get("license_name") or keys.get("license") or []
    names = [stated] if isinstance(stated, str) else stated
    if named := ", ".join(map(_code, [*names, *record.heritage.get("files", {})])):
        return f"That of its base: {named}. The data may have terms of its own."
    if record.run.model and record.run.model.pretrained:
        return "Its base states none."
    return "None is stated."


def _data(run: Run, plan: Plan, step: int) -> str:
    taken = plan.taken(step).most_common()
    rows = [
        [_cell(name), _origin(run.sources[name]), run.sources[name].kind or "text", f"{tokens:,}"]
        for name, tokens in taken[:MANY_SOURCES]
    ]
    rest = f"\n\nThe recipe has the other {len(taken) - len(rows):,}." if len(taken) > len(rows) else ""
    amount = "Tokens, padding included" if run.has_samples else "Tokens trained on"
    return _table(["Source", "From", "Kind", amount], rows) + rest


def _origin(source: Source) -> str:
    if source.hub:
        return f"the hub's {_cell(source.hub)}"
    if source.random:
        return "random ids"
    paths = (source.dataset,) if source.dataset else source.path or ()
    names = ", ".join(_cell(PurePath(path).name) for path in paths[:3])
    return f"{names} and {len(paths) - 3:,} more" if len(paths) > 3 else names or "a program"


def _results(run: Run, log: Path | None, step: int) -> str:
    line = metrics.last_evaluation(log, step) if log else None
    if not line:
        return "None was measured."
    view = views_of(run).get(line.get("phase", ""), PLAIN)
    overall = {"": line.get("eval_loss")} if len(view.held_out_parts(line)) > 1 else {}
    rows = []
    for name, loss in (overall | line.get("eval_losses", {})).items():
        measure = view.measure("eval_loss", line, name)
        kind = "Loss, in nats a token" if measure == PLAIN.label else f"Loss of {_cell(measure)}"
        if loss is not None:
            rows.append([_cell(name) if name else "All, as mixed", kind, f"{loss:.4f}"])
    measures = {
        "eval_accuracy": "Preference accuracy",
        "eval_reward": f"Reward {_cell(view.eval_reward)}",
        "eval_exact_match": "Exact answers",
    }
    rows += [
        ["All", title, shown(key, line[key])] for key, title in measures.items() if line.get(key) is not None
    ]
    for name, scores in line.get("eval_choices", {}).items():
        rows.append([_cell(name), "Multiple-choice accuracy", f"{scores['accuracy']:.1%}"])
    return f"After step {line['step']:,}:\n\n{_table(['Data', 'Measure', 'Result'], rows)}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that it stays text."""
    return "`" * max(least, max(map(len, re.findall("`*", text))) + 1)


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _recipe(run: Run) -> str:
    settings = {key: value for key, value in run_to_mapping(run).items() if key not in _LEFT_OUT}
    text = dump_plain(_publishable(settings))
    fence = _fence(text, 3)
    return f"{fence}yaml\n{text}{fence}"


def _publishable(value: Any, keys: tuple[str, ...] = ()) -> Any:
    """Without folders, and without the texts that a plugin gets, as one may be a password."""
    if isinstance(value, dict):
        return {key: _publishable(item, (*keys, key)) for key, item in value.items() if item not in ({}, [])}
    if isinstance(value, list):
        return [_publishable(item, keys) for item in value]
    if not isinstance(value, str) or keys[:2] in _NO_PATHS:
        return value
    if keys[0] != "sources" and any(key.endswith("options") for key in keys[:-1]):
        return _WITHHELD
    return PurePath(value).name if PurePath(value).is_absolute() else value
