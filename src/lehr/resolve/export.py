"""The type of a run's models, where that is left open."""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Run
from lehr.history.past import Past

log = logging.getLogger(__name__)

LARGE_MODEL = 2_000_000_000  # parameters


def with_export_type(run: Run, spec: ModelSpec, past: Past | None) -> Run:
    """fp32 is exact. But whoever needs NF4 has little room, and an 8B model would take 32 GB twice."""
    if run.export.dtype:
        return run
    if past and not past.baseline.written.export.dtype:
        return replace(run, export=replace(run.export, dtype=past.baseline.resolved.export.dtype))
    if not (run.lora and run.lora.base == "nf4" and spec.parameter_count > LARGE_MODEL):
        return replace(run, export=replace(run.export, dtype="fp32"))
    log.info("The run's models are written in bf16, to halve their size. `export.dtype=fp32` is exact.")
    return replace(run, export=replace(run.export, dtype="bf16"))
