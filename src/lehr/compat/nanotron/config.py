"""A nanotron config's batch, devices, optimizer, schedule and checkpoints. Its stages become phases."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lehr.compat.nanotron.model import Architecture, read_model, undecayed
from lehr.compat.nanotron.stages import Budget, read_stages
from lehr.compat.translation import (
    ALL_CHECKPOINTS,
    Section,
    Translation,
    below_one,
    choice,
    count,
    expert_ranks,
    flag,
    natural,
    non_negative,
    positive,
    text,
)
from lehr.config.document import Document, Key
from lehr.config.schema import locate
from lehr.config.sources import RULES
from lehr.errors import Refusal, suggest

_OWN = ("general", "parallelism", "data_stages")
SECTIONS = (*_OWN, "tokens", "checkpoints", "logging", "model", "optimizer", "tokenizer")


class _Ranks(NamedTuple):
    data: int
    tensor: int


def is_nanotron(tree: dict[str, Any]) -> bool:
    return "sources" not in tree and any(isinstance(tree.get(name), dict | list) for name in _OWN)


def translate(document: Document, rules: int = RULES) -> Document:
    """A begun run may have the first `rules`: all listed splits, and no revision of the tokenizer."""
    translation = Translation(document, "nanotron")
    root = translation.root
    root.refuse("lehr does not have this. Remove it, or set it to null.", "lighteval", "s3_upload", "doremi")
    if (key := next(_on_s3(document.tree, ()), None)) is not None:
        raise locate(Refusal("lehr reads nothing from s3://. Name a local copy."), document, key)
    root.ignore("profiler", "metrics_logging")
    root.section("logging").ignore("log_level", "log_level_replica", "iteration_step_info_interval")
    general = root.section("general")
    general.copy("seed", "seed", natural, 42)
    general.ignore(
        "project", "run", "step", "consumed_train_samples", "benchmark_csv_path", "ignore_sanity_checks"
    )

    tokens = root.section("tokens", needed=True)
    optimizer = root.section("optimizer", needed=True)
    parallelism = root.section("parallelism", needed=True)
    ranks = _ranks(parallelism, optimizer)
    budget = _budget(tokens, ranks.data)
    architecture = read_model(root.section("model", needed=True))
    expert_ranks(parallelism, "expert_parallel_size", architecture.has_experts)
    read_stages(root, architecture, ranks.tensor, budget, rules)
    _optimizer(optimizer, architecture)
    _schedule(optimizer.section("learning_rate_scheduler", needed=True), budget.steps)
    _checkpoints(root.section("checkpoints"))
    translation.departs(
        "The loss is the mean over all of a step's targets, not over its micro-batches.",
        "The seeds give other initial weights and another order of the data.",
    )
    for section, name in translation.unknown():
        raise section.refusal(name, f"unknown key. {suggest(name, sorted(section.known))}")
    return translation.finished()


def _budget(tokens: Section, data_ranks: int) -> Budget:
    steps = tokens.need("train_steps", count)
    seq_len = tokens.need("sequence_length", count)
    micro_batch = tokens.copy("micro_batch", "micro_batch_size", count, ...)
    accumulation = tokens.need("batch_accumulation_per_replica", count)
    tokens.ignore("val_check_interval", "limit_val_batches", "limit_test_batches")
    return Budget(steps, seq_len, rows_per_step=micro_batch * accumulation * data_ranks)


def _ranks(parallelism: Section, optimizer: Section) -> _Ranks:
    is_sharded = optimizer.get("zero_stage", natural, 0) > 0
    data = parallelism.copy("parallel.shard" if is_sharded else "parallel.replicate", "dp", count, ...)
    tensor = parallelism.copy("parallel.tensor", "tp", count, ...)
    parallelism.copy("parallel.pipeline", "pp", count, ...)
    parallelism.copy("parallel.context", "context_parallel_size", count, 1)
    parallelism.gives("parallel.replicate" if is_sharded else "parallel.shard", "dp", 1)
    parallelism.gives("parallel.adapt", "", True)
    if parallelism.get("recompute_layer", flag):
        parallelism.gives("recompute", "recompute_layer", "full")
    parallelism.ignore("pp_engine", "tp_mode", "tp_linear_async_communication", "tp_recompute_allgather")
    parallelism.ignore("moe_layer_recompute")
    return _Ranks(data, tensor)


def _optimizer(optimizer: Section, architecture: Architecture) -> None:
    factory = optimizer.section("optimizer_factory", needed=True)
    if factory.copy("optimizer.name", "name", choice("adamw", "sgd"), "adamw") == "adamw":
        betas = [factory.need("adam_beta1", below_one), factory.need("adam_beta2", below_one)]
        factory.gives("optimizer.betas", "adam_beta1", betas)
        factory.copy("optimizer.eps", "adam_eps", positive, ...)
        factory.ignore("torch_adam_is_fused")
    optimizer.copy("optimizer.weight_decay", "weight_decay", non_negative, ...)
    optimizer.copy("optimizer.clip", "clip_grad", positive, 0.0)
    exclusions = "weight_decay_exclude_named_params"
    optimizer.gives("optimizer.no_decay", exclusions, undecayed(optimizer, exclusions))
    if not optimizer.get("accumulate_grad_in_fp32", flag, True) and architecture.precision != "fp32":
        optimizer.translation.departs("Weights, gradients and optimizer state are kept in fp32.")


def _schedule(scheduler: Section, steps: int) -> None:
    peak = scheduler.need("learning_rate", positive)
    floor = scheduler.get("min_decay_lr", non_negative, peak)
    warmup = scheduler.get("lr_warmup_steps", natural, 0)
    is_rising = scheduler.get("lr_warmup_style", choice("linear", "constant"), "linear") == "linear"
    start = scheduler.get("lr_decay_starting_step", natural, warmup)
    span = scheduler.get("lr_decay_steps", natural, max(0, steps - warmup))
    decay = scheduler.get("lr_decay_style", choice("linear", "cosine", "1-sqrt"), "linear")
    lr: dict[str, Any] = {"peak": peak, "warmup": 0, "decay": "none"}
    if not (warmup or span):
        scheduler.translation.departs(
            "With neither warm-up nor decay, the rate is learning_rate, not its square."
        )
    elif is_rising:
        lr |= {"warmup": max(1, warmup), "start_at_zero": True}
    if (warmup or span) and floor != peak:
        lr |= {"decay": decay, "decay_start": start, "decay_span": span, "floor": floor}
        if start < lr["warmup"]:
            lr["overlap"] = True
        # The step after the warm-up has the peak, whatever the decay has come to.
        if start < warmup or (start == warmup and not span):
            lr["hold"] = warmup + 1
    scheduler.gives("lr", "", lr)


def _checkpoints(checkpoints: Section) -> None:
    if not checkpoints.tree:
        return
    output = checkpoints.gives("output", "checkpoints_path", checkpoints.need("checkpoints_path", _from_here))
    checkpoints.copy("checkpoint.every", "checkpoint_interval", count, ...)
    checkpoints.gives("checkpoint.keep", "", ALL_CHECKPOINTS)
    checkpoints.ignore("checkpoints_path_is_shared_file_system", "save_initial_state", "save_final_state")
    _check_resume(checkpoints, output)


def _check_resume(checkpoints: Section, output: str) -> None:
    resume = checkpoints.get("resume_checkpoint_path", _from_here)
    for name in ("load_optimizer", "load_lr_scheduler"):
        if not checkpoints.get(name, flag, True) and resume:
            raise checkpoints.refusal(name, "lehr resumes a run whole. For weights alone, use --model.")
    held = set(os.listdir(resume)) if resume and os.path.isdir(resume) else set()  # noqa: PTH112, PTH208
    if held & {"latest.txt", "checkpoint_metadata.json"}:
        way_out = "Convert it to a Hugging Face folder with nanotron's script, and name that with --model."
        problem = f"{resume} holds a checkpoint in nanotron's own format, which lehr does not read."
        raise checkpoints.refusal("resume_checkpoint_path", f"{problem} {way_out}")
    if held and resume != output:
        problem = (
            "lehr resumes from the newest checkpoint in `checkpoints_path`. Name the run's folder in both."
        )
        raise checkpoints.refusal("resume_checkpoint_path", problem)
    if not resume:
        checkpoints.translation.departs(
            "The same command resumes from `checkpoints_path`, and never overwrites it."
        )


def _from_here(written: str) -> str:
    return os.path.normpath(Path.cwd() / text(written))


def _on_s3(value: Any, key: Key) -> Iterator[Key]:
    if isinstance(value, dict | list):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        for name, item in entries:
            yield from _on_s3(name, key)
            yield from _on_s3(item, (*key, str(name)))
    elif isinstance(value, str) and value.lower().startswith("s3://"):
        yield key
