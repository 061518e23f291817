"""An export's README.md: what the model is, and the recipe that made it. It names no path of this machine."""

import re
from pathlib import PurePath
from typing import Any

import yaml

from lehr import __version__
from lehr.config import ModelSpec, Plan, Run, run_to_mapping

_LEFT_OUT = ("output", "cache", "guard", "eval", "checkpoint", "export", "report", "time_limit", "device")


def model_card(run: Run, spec: ModelSpec, step: int, in_transformers: bool) -> str:
    plan, settings, base = Plan(run), run_to_mapping(run), run.model and run.model.pretrained
    front: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lehr"]}
    front |= {"library_name": "transformers"} if in_transformers else {}
    front |= {"base_model": base} if base and not PurePath(base).is_absolute() else {}
    if datasets := sorted({source.hub for source in run.sources.values() if source.hub}):
        front["datasets"] = datasets
    recipe = _dump(_without_folders({key: value for key, value in settings.items() if key not in _LEFT_OUT}))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", recipe))))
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
