"""A plan of memory and layout for a model alone, before there is any text."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.config import ModelSpec, Plan, Run
from lehr.config.model import Model
from lehr.config.schema import to_plain
from lehr.formats.gguf.export import obstacle
from lehr.formats.stored_types import StoredTypes
from lehr.hardware import Hardware, detect_several, named_gpus
from lehr.model.describe import described
from lehr.planning import layouts, sizing
from lehr.planning.describe import compare_layouts, describe_advice, describe_layout, describe_memory
from lehr.resolve.adapter import with_lora_of
from lehr.resolve.advice import advise_without_data
from lehr.resolve.architecture import with_architecture
from lehr.resolve.execution import fill_execution, memory_shortcomings
from lehr.resolve.frozen import with_frozen_types
from lehr.resolve.plugins import check_names, with_plugin_model
from lehr.resolve.recipe import fill_recipe
from lehr.resolve.teachers import Teachers
from lehr.saved import SavedModel


def outlined(run: Run, devices: int | None, name: str | None) -> tuple[Run, ModelSpec, Plan, Hardware]:
    """Of the first phase. Row length, batch and budget are the usual ones for the model, unless given."""
    run = with_plugin_model(run)
    check_names(run)
    model = with_architecture(run).model or Model()
    count = devices or run.mesh.size
    if run.objective_of(run.phases[0]).teacher:
        run = Teachers(run, None, RunFolder(Path(run.output or "")), may_fetch=False).run
    phase = run.phases[0]
    base = SavedModel.open(model.pretrained, run.plugins) if model.pretrained else None
    spec = described(base.spec if base else model.spec(), run.plugins)
    run = with_lora_of(base, run) if base else run
    stored = base.reader.under(run.lora).stored_types(may_fetch=False) if base else StoredTypes()
    hardware = named_gpus(name, count) if name else detect_several(run.device, count, count)
    layouts.check(run, spec, count)
    seq_len = phase.seq_len or sizing.usual_seq_len(spec)
    tokens = phase.tokens or sizing.TOKENS_PER_PARAMETER * spec.parameter_count
    batch = (
        (run.samples_in(phase) or 0) * seq_len
        or phase.tokens_per_step
        or run.tokens_per_step
        or sizing.usual_batch(tokens, seq_len)
    )
    steps = phase.steps or max(1, tokens // batch)
    phase = replace(phase, seq_len=seq_len, steps=steps, mix=dict.fromkeys(run.sources, 1.0), sources=None)
    run = fill_recipe(replace(run, phases=(phase,), samples_per_step=None, tokens_per_step=batch), spec)
    run = with_frozen_types(run, spec, stored, hardware)
    plan = Plan(run)
    return fill_execution(run, spec, plan, hardware, None), spec, plan, hardware


def outline(asked: Run, devices: int | None, name: str | None) -> dict[str, Any]:
    run, spec, plan, hardware = outlined(asked, devices, name)
    advice = advise_without_data(run, asked, spec, hardware)
    return {
        **describe_layout(run, spec, hardware),
        **compare_layouts(run, spec, plan, hardware),
        "parameters": spec.parameter_count,
        "active_parameters": spec.active_parameter_count,
        "not_in_gguf": _gguf_obstacle(run, spec, plan.phases[0].seq_len),
        "steps": plan.steps,
        "seq_len": plan.phases[0].seq_len,
        "tokens_per_step": run.tokens_per_step,
        **{
            key: to_plain(getattr(run, key))
            for key in ("precision", "compile", "micro_batch", "lora", "optimizer")
        },
        "estimates": describe_memory(run, spec, plan, hardware),
        "advice": describe_advice(advice),
        "warnings": [str(lack) for lack in memory_shortcomings(run, spec, plan, hardware, advice)],
    }


def _gguf_obstacle(run: Run, spec: ModelSpec, seq_len: int) -> str | None:
    """A trained model brings its tokenizer and its context."""
    if not (run.model and run.model.pretrained):
        return obstacle(spec, spec.longest_row or seq_len, tokenizer=None)
    base = SavedModel.open(run.model.pretrained, run.plugins)
    return obstacle(spec, max(base.context_length, seq_len), base.tokenizer_if_any())
