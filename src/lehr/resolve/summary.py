"""A job as plain values: what `lehr plan --json` prints, and what the tables for people are made from."""

from dataclasses import asdict
from typing import Any

from lehr.config.model import Model
from lehr.config.schema import to_plain
from lehr.config.treatment import treatments
from lehr.errors import Refusal
from lehr.interop.hf_config import mismatch
from lehr.resolve import estimates
from lehr.resolve.job import Job
from lehr.resolve.sources import SourceData


def summarise(job: Job) -> dict[str, Any]:
    run, spec, plan, hardware = job.run, job.spec, job.plan, job.hardware
    assert run.chunk_length
    taken, so_far = plan.taken(plan.steps), plan.taken(job.step)
    return {
        "output": run.output,
        "parameters": spec.parameter_count,
        "model": to_plain(Model.of(spec)),
        "layers": spec.layer_kinds,
        "not_in_transformers": mismatch(spec),
        "base": run.model and run.model.base,
        "tokenizer": to_plain(run.tokenizer) | {"size": job.corpus.vocab_size},
        "optimizer": to_plain(run.optimizer),
        "steps": plan.steps,
        "tokens": plan.tokens(plan.steps),
        "steps_done": job.step,
        "chosen": job.chosen,
        "phases": [
            {
                "name": phase.name,
                "steps": phase.steps,
                "tokens": phase.steps * phase.tokens_per_step,
                "seq_len": phase.seq_len,
                "tokens_per_step": phase.tokens_per_step,
                "mix": phase.mix.shares,
                "lr": to_plain(phase.schedule),
                "reset_optimizer": phase.reset_optimizer,
            }
            for phase in plan.phases
        ],
        "sources": {
            name: describe_source(data) | _use(data, run.chunk_length, taken[name], so_far[name])
            for name, data in job.corpus.training.items()
        },
        "eval_sources": {name: describe_source(data) for name, data in job.corpus.evaluation.items()},
        "device": hardware.name,
        "precision": run.precision,
        "compile": run.compile,
        "kernels": to_plain(run.kernels),
        "micro_batch": to_plain(run.micro_batch),
        "estimates": {
            "memory_bytes": estimates.peak_memory_bytes(run, spec, plan, hardware),
            "disk_bytes": estimates.disk_bytes(run, spec, plan, hardware),
            "seconds": round(estimates.seconds(spec, plan, hardware, run.precision, job.step)),
        },
        "warnings": job.warnings,
    }


def describe_source(data: SourceData) -> dict[str, Any]:
    manifests = [store.manifest for store in data.stores]
    if not data.is_exact:
        return {"exact": False, "documents": None, "tokens": data.pass_tokens(1) or None}
    return {
        "exact": True,
        "documents": sum(manifest.documents for manifest in manifests),
        "tokens": sum(manifest.tokens - manifest.documents * manifest.separators for manifest in manifests),
        "separator_tokens": sum(manifest.documents * manifest.separators for manifest in manifests),
        "held_out_tokens": sum(part.held_out.tokens for part in data.splits),
        "skipped_records": sum(manifest.bad_records for manifest in manifests),
    }


def _use(data: SourceData, chunk_length: int, planned: int, so_far: int) -> dict[str, Any]:
    length = data.pass_tokens(chunk_length)
    available = sum(part.training.tokens for part in data.splits) if data.is_exact else length
    return {
        "planned_tokens": planned,
        "taken_tokens": so_far,
        "passes": planned / length if length else None,
        "unread_tokens": max(0, available - planned) if length else None,
    }


def describe_parameters(job: Job) -> list[dict[str, Any]]:
    table = treatments(job.run.optimizer, job.spec)
    return [
        {"parameter": name, "shape": list(part.shape), "role": part.role} | asdict(table[name])
        for name, part in job.spec.parameters().items()
    ]


def describe_step(job: Job, step: int) -> dict[str, Any]:
    plan = job.plan
    if step > plan.steps:
        raise Refusal(f"There is no step {step:,}. The run has steps 1 to {plan.steps:,}.")
    phase, streams = plan.phase(step), job.corpus.streams(job.run)
    batch = job.corpus.batches(job.run, plan).fetch(step)
    rows = [
        {
            "source": row.source,
            "origins": [str(origin) for origin in streams[row.source].origins(row.start, phase.seq_len)],
            "input_ids": input_ids.tolist(),
            "labels": labels.tolist(),
        }
        for row, input_ids, labels in zip(plan.rows(step), batch.input_ids, batch.labels, strict=True)
    ]
    return {"step": step, "phase": phase.name, "lr": plan.rate(step), "rows": rows}
