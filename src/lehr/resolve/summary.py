"""A job as plain values: what `lehr plan --json` prints, and what the tables for people are made from."""

from dataclasses import asdict, replace
from typing import Any

from lehr.config import ModelSpec, Plan, Run
from lehr.config.model import Model
from lehr.config.parameter_groups import FROZEN, parameter_groups
from lehr.config.schema import to_plain
from lehr.config.sharding import Sharding
from lehr.config.trainable import all_parameters, trainable
from lehr.data.samples import SampleSplit
from lehr.errors import Refusal
from lehr.formats.hf_config import mismatch
from lehr.hardware import Hardware
from lehr.planning import estimates, layouts
from lehr.resolve.job import Job
from lehr.resolve.sources import SourceData

SUGGESTIONS = 5


def summarise(job: Job) -> dict[str, Any]:
    run, spec, plan, hardware = job.run, job.spec, job.plan, job.hardware
    assert run.chunk_length
    taken, so_far = plan.taken(plan.steps), plan.taken(job.steps_done)
    return {
        "output": run.output,
        "parameters": spec.parameter_count,
        "trainable_parameters": sum(part.size for part in trainable(run, spec).values()),
        "lora": to_plain(run.lora),
        "chat": to_plain(run.chat),
        "model": to_plain(Model.of(spec)),
        "layers": spec.layer_kinds,
        "not_in_transformers": mismatch(spec),
        "base": run.model and run.model.base,
        "tokenizer": to_plain(run.tokenizer) | {"size": job.corpus.vocab_size},
        "optimizer": to_plain(run.optimizer),
        "steps": plan.steps,
        "tokens": plan.tokens(plan.steps),
        "steps_done": job.steps_done,
        "chosen": job.chosen,
        "phases": [
            {
                "name": phase.name,
                "steps": phase.steps,
                "tokens": phase.steps * phase.tokens_per_step,
                "seq_len": phase.seq_len,
                "tokens_per_step": phase.tokens_per_step,
                "samples_per_step": phase.rows_per_step if phase.by_sample else None,
                "mix": phase.mix.shares,
                "lr": to_plain(phase.schedule),
                "reset_optimizer": phase.reset_optimizer,
            }
            for phase in plan.phases
        ],
        "sources": {
            name: describe_source(data) | _use(job, name, taken[name], so_far[name])
            for name, data in job.corpus.training.items()
        },
        "eval_sources": {name: describe_source(data) for name, data in job.corpus.evaluation.items()},
        **describe_layout(run, spec, hardware),
        "precision": run.precision,
        "compile": run.compile,
        "kernels": to_plain(run.kernels),
        "micro_batch": to_plain(run.micro_batch),
        "estimates": {
            "memory_bytes": estimates.peak_memory_bytes(run, spec, plan, hardware),
            "disk_bytes": estimates.disk_bytes(run, spec, plan, hardware),
            "seconds": round(
                layouts.slowdown(run, spec, plan, hardware)
                * estimates.seconds(spec, plan, hardware, run.precision, job.steps_done)
                + (plan.steps - job.steps_done) * estimates.muon_seconds(run, spec, hardware)
            ),
        },
        "warnings": job.warnings,
    }


def describe_layout(run: Run, spec: ModelSpec, hardware: Hardware) -> dict[str, Any]:
    described = {"device": hardware.name, "devices": hardware.count, "recompute": run.recompute or "none"}
    if hardware.count == 1:
        return described
    return described | {
        "parallel": to_plain(run.parallel),
        "layout": str(run.mesh),
        "stage_layers": [len(layers) for layers in Sharding.of(run, spec).stages],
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


def describe_source(data: SourceData) -> dict[str, Any]:
    if not data.is_exact:
        return {"exact": False, "documents": None, "tokens": data.pass_tokens(1) or None}
    held_out = [data.samples.held_out] if data.samples else [part.held_out for part in data.splits]
    counts = {"separator_tokens": 0, "skipped_records": 0} | data.counts
    return {"exact": True, "held_out_tokens": sum(part.tokens for part in held_out)} | counts


def _use(job: Job, name: str, planned: int, so_far: int) -> dict[str, Any]:
    data, length = job.corpus.training[name], job.corpus.pass_length(name, job.run, job.plan)
    is_text = data.is_exact and not data.samples
    available = sum(part.training.tokens for part in data.splits) if is_text else length
    return {
        "planned_tokens": planned,
        "taken_tokens": so_far,
        "passes": planned / length if length else None,
        "unread_tokens": max(0, available - planned) if length else None,
    } | ({"samples": _describe_samples(job, name, data.samples)} if data.samples else {})


def _describe_samples(job: Job, name: str, split: SampleSplit) -> dict[str, Any]:
    samples, phases = split.training, (phase for phase in job.plan.phases if name in phase.mix.names)
    tables = {phase.seq_len: samples.table(phase.seq_len, phase.by_sample) for phase in phases}
    return {
        "count": len(samples),
        "held_out": len(split.held_out),
        "answerless": samples.answerless + split.held_out.answerless,
        "answer_tokens": int(samples.index["targets"].sum()),
        "packing": [
            {"seq_len": seq_len, "rows": len(table.rows), "fill": table.tokens / seq_len / len(table.rows)}
            | {"overlong": table.overlong, "answers_cut": table.answers_cut}
            for seq_len, table in tables.items()
        ],
    }


def describe_parameters(job: Job) -> list[dict[str, Any]]:
    table = parameter_groups(job.run, job.spec)
    return [
        {"parameter": name, "shape": list(part.shape), "role": part.role} | asdict(table.get(name, FROZEN))
        for name, part in all_parameters(job.run, job.spec).items()
    ]


def describe_step(job: Job, step: int) -> dict[str, Any]:
    plan = job.plan
    if step > plan.steps:
        raise Refusal(f"There is no step {step:,}. The run has steps 1 to {plan.steps:,}.")
    phase, batches = plan.phase(step), job.corpus.batches(job.run, plan)
    batch = batches.fetch(step)
    rows = [
        {
            "source": row.source,
            "has_samples": job.corpus.training[row.source].samples is not None,
            "origins": [str(origin) for origin in batches.origins(row, phase.seq_len)],
            "input_ids": input_ids.tolist(),
            "labels": labels.tolist(),
        }
        for row, input_ids, labels in zip(batches.rows(step), batch.input_ids, batch.labels, strict=True)
    ]
    counts = {"input_tokens": batches.tokens(step), "target_tokens": batch.supervised}
    return {"step": step, "phase": phase.name, "lr": plan.rate(step), **counts, "rows": rows}
