"""What a run is, as frozen dataclasses and arithmetic. No torch, so mistakes are answered at once."""

from lehr.config.load import dump_run, load_run, run_from_mapping, run_to_mapping
from lehr.config.model import PRESETS, ModelSpec
from lehr.config.plan import Plan
from lehr.config.run import Run

__all__ = [
    "PRESETS",
    "ModelSpec",
    "Plan",
    "Run",
    "dump_run",
    "load_run",
    "run_from_mapping",
    "run_to_mapping",
]
