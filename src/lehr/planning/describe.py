"""A run's memory, its layout and the others that it could have, as `lehr plan --json` shows them."""

from dataclasses import replace
from typing import Any

from lehr.config import ModelSpec, Plan, Run
from lehr.config.schema import to_plain
from lehr.config.sharding import Sharding
from lehr.hardware import Hardware
from lehr.planning import estimates, layouts
from lehr.planning.advice import Advice
from lehr.planning.teachers import teacher_memory

SUGGESTIONS = 5


def describe_layout(run: Run, spec: ModelSpec, hardware: Hardware) -> dict[str, Any]:
    described = {"device": hardware.name, "devices": hardware.count, "recompute": run.recompute or "none"}
    if hardware.count == 1:
        return described
    return described | {
        "parallel": to_plain(run.parallel),
        "layout": str(run.mesh),
        "stage_layers": [len(layers) for layers in Sharding.of(run, spec).stages],
    }


def describe_memory(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> dict[str, int]:
    """`memory_bytes` is of a device and `offloaded_bytes` of a node. The others are of the whole model."""
    return {
        "memory_bytes": estimates.peak_memory_bytes(run, spec, plan, hardware),
        "frozen_bytes": estimates.frozen_bytes(run, spec),
        "optimizer_bytes": estimates.optimizer_bytes(run, spec),
        "offloaded_bytes": estimates.offloaded_bytes(run, spec, hardware),
        "teacher_bytes": teacher_memory(run, hardware.kind).weights,
        "checkpoint_bytes": estimates.checkpoint_bytes(run, spec),
    }


def describe_advice(advice: Advice | None) -> dict[str, Any] | None:
    if advice is None:
        return None
    return {
        "arguments": list(advice.arguments),
        "memory_bytes": advice.memory_bytes,
        "offloaded_bytes": advice.offloaded_bytes,
    }


def compare_layouts(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> dict[str, Any]:
    """`layout_estimates` are for one device, and for a step of the phase with the longest rows."""
    if hardware.count == 1:
        return {}
    chosen = layouts.option_of(run, spec, plan, hardware)
    memory = estimates.peak_memory(run, spec, plan, hardware)
    left_open = replace(run, parallel=None, micro_batch=None, recompute=None)
    options = layouts.options(left_open, spec, plan, hardware)
    return {
        "layout_estimates": {
            "memory_bytes": memory._asdict(),
            "device_memory_bytes": hardware.memory,
            "sent_bytes_per_step": chosen.sent,
            "seconds_per_step": chosen.seconds,
        },
        "suggestions": [
            {
                "layout": str(option.mesh),
                "parallel": to_plain(option.mesh.written_into(None)),
                "recompute": option.recompute or "none",
                "micro_batch": option.rows,
                "memory_bytes": option.memory,
                "sent_bytes_per_step": sum(option.sent.values()),
                "seconds_per_step": option.seconds,
            }
            for option in options[:SUGGESTIONS]
            if option.fits
        ],
    }
