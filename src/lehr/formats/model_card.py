"""An export's README.md: what the model is, and the recipe that made it. It names no path of this machine."""

import re
from pathlib import PurePath
from typing import Any

import yaml

from lehr import __version__
from lehr.config import ModelSpec, Plan, Run, run_to_mapping

_LEFT_OUT = ("output", "cache", "guard", "eval", "checkpoint", "export", "report", "time_limit", "device")


def model_card(run: Run, spec: ModelSpec, step: int, in_transformers: bool) -> str:
    plan = Plan(run)
    base = run.model.pretrained if run.model else None
    front: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lehr"]}
    if in_transformers:
        front["library_name"] = "transformers"
    if base and not PurePath(base).is_absolute():
        front["base_model"] = base
    if datasets := sorted({source.hub for source in run.sources.values() if source.hub}):
        front["datasets"] = datasets
    settings = {key: value for key, value in run_to_mapping(run).items() if key not in _LEFT_OUT}
    recipe = _dump(_without_folders(settings))
    longest_backticks = max(map(len, re.findall("`*", recipe)))
    fence = "`" * max(3, longest_backticks + 1)
    origin = "from the weights named under `model.base`" if base else "from random weights"
    return (
        f"---\n{_dump(front)}---\n\n# A language model of {spec.parameter_count:,} parameters\n\n"
        f"Trained with lehr {__version__} {origin}, for {step:,} of {plan.steps:,} steps "
        f"and {plan.tokens(step):,} tokens.\n\n## Recipe\n\n{fence}yaml\n{recipe}{fence}\n"
    )


def _dump(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items() if item not in ({}, [])}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value
