"""A job as plain values: what `lehr plan --json` prints, and what the tables for people are made from."""

from dataclasses import asdict
from typing import Any

from lehr.config.model import Model
from lehr.config.parameter_groups import FROZEN, parameter_groups
from lehr.config.schema import to_plain
from lehr.config.trainable import all_parameters, trainable
from lehr.data.stream import StepRow
from lehr.errors import Refusal
from lehr.formats.hf_config import mismatch
from lehr.planning import estimates, layouts, sampling
from lehr.planning.describe import describe_layout, describe_memory
from lehr.planning.preference_work import relative_work
from lehr.resolve.job import Job
from lehr.training.step_answers import describe_answers


def summarise(job: Job) -> dict[str, Any]:
    run = job.run_as_saved
    spec = job.spec
    plan = job.plan
    hardware = job.hardware
    update_seconds = estimates.muon_seconds(run, spec, hardware) + estimates.offload_seconds(
        run, spec, hardware
    )
    work = relative_work(run, plan, job.corpus.training) | sampling.training_work(run)
    return {
        "output": run.output,
        "parameters": spec.parameter_count,
        "active_parameters": spec.active_parameter_count,
        "trainable_parameters": sum(part.size for part in trainable(run, spec).values()),
        "lora": to_plain(run.lora),
        "chat": to_plain(run.chat),
        "model": to_plain(Model.of(spec)),
        "layers": spec.layer_kinds,
        "not_in_transformers": mismatch(spec),
        "base": run.model.base if run.model else None,
        "tokenizer": to_plain(run.tokenizer) | {"size": job.corpus.vocabulary.size},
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
                "samples_per_step": phase.samples_per_step,
                "mix": phase.mix.shares,
                "lr": to_plain(phase.schedule),
                "reset_optimizer": phase.reset_optimizer,
            }
            for phase in plan.phases
        ],
        "sources": {name: _describe_source(job, name) for name in job.corpus.training},
        "eval_sources": {name: data.describe() for name, data in job.corpus.evaluation.items()},
        "eval_answers": {name: data.describe() for name, data in job.corpus.answers.items()},
        **describe_layout(run, spec, hardware),
        "precision": run.precision,
        "compile": run.compile,
        "kernels": to_plain(run.kernels),
        "micro_batch": to_plain(run.micro_batch),
        "estimates": {
            **describe_memory(run, spec, plan, hardware),
            "disk_bytes": estimates.disk_bytes(run, spec, plan, hardware),
            "seconds": round(
                layouts.slowdown(run, spec, plan, hardware)
                * estimates.seconds(spec, plan, hardware, run.precision, job.steps_done, work)
                + (plan.steps - job.steps_done) * update_seconds
                + sampling.sampling_seconds(run, spec, plan, hardware, job.steps_done)
            ),
        },
        "warnings": job.warnings,
    }


def _describe_source(job: Job, name: str) -> dict[str, Any]:
    data = job.corpus.training[name]
    taken = {
        "planned_tokens": job.plan.taken(job.plan.steps)[name],
        "taken_tokens": job.plan.taken(job.steps_done)[name],
    }
    return data.describe() | taken | data.describe_use(name, job.plan)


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
    batches = job.batches()
    batch = batches.fetch(step)
    rows = [
        {
            "source": row.source,
            "has_samples": job.corpus.training[row.source].sample_sizes is not None,
            "origins": [str(origin) for origin in row.origins()],
            "input_ids": input_ids.tolist(),
            "labels": labels.tolist(),
            **_describe_answer(job, row),
        }
        for row, input_ids, labels in zip(batches.rows(step), batch.input_ids, batch.labels, strict=True)
    ]
    counts = {"input_tokens": batches.tokens(step), "target_tokens": batch.supervised}
    phase = plan.phase(step).name
    result = {"step": step, "phase": phase, "lr": plan.rate(step), **counts, "rows": rows}
    return result | describe_answers(job, step) if job.setup.methods[phase] == "grpo" else result


def _describe_answer(job: Job, row: StepRow) -> dict[str, Any]:
    """Of a row of preferences. `length` is without its padding."""
    if "desirable" not in row.given:
        return {}
    is_pair = job.run.sources[row.source].kind == "pairs"
    good, bad = ("chosen", "rejected") if is_pair else ("desirable", "undesirable")
    return {"answer": good if row.given["desirable"] else bad, "length": row.tokens}
