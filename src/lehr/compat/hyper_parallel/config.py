"""A hyper_parallel config's `train`: batch, optimizer, schedule, devices and checkpoints."""

import os
from pathlib import Path
from typing import Any

from lehr.compat.hyper_parallel.data import Budget, read_data
from lehr.compat.hyper_parallel.model import MODEL_NAMES, read_model
from lehr.compat.translation import (
    ALL_CHECKPOINTS,
    Section,
    Translation,
    below_one,
    choice,
    count,
    count_or_open,
    expert_ranks,
    flag,
    is_near,
    natural,
    non_negative,
    positive,
    precision,
    share,
    text,
)
from lehr.config.document import COMMAND_LINE, Document
from lehr.errors import suggest
from lehr.values import number

SECTIONS = ("model", "data", "train")
_LATER_SECTIONS = ("training", "dataset")
_TELLING = {
    "model": {"config_overrides", "weights_path", "tokenizer_path", "freeze_modules", "_target_"},
    "data": {"type", "train_path", "max_seq_len"},
    "train": {
        "max_steps",
        "num_train_epochs",
        "global_batch_size",
        "micro_batch_size",
        "seed",
        "accelerator",
        "optimizer",
        "checkpoint",
        "mixed_precision",
        "gradient_checkpointing",
        "debug",
        "logging",
    },
}
_RECOMPUTE = choice("full", "selective", "none", off="none", false="none", no="none")


def is_hyper_parallel(tree: dict[str, Any]) -> bool:
    if "sources" in tree or "phases" in tree:
        return False
    sections = {name: value for name, value in tree.items() if isinstance(value, dict)}
    if any(keys & sections.get(name, {}).keys() for name, keys in _TELLING.items()):
        return True
    if sections.get("model", {}).get("name") in MODEL_NAMES and tree.keys() <= set(SECTIONS):
        return True
    has_empty_train = "train" in tree and tree["train"] in (None, {})
    return has_empty_train or sections.keys() >= set(_LATER_SECTIONS)


def translate(document: Document) -> Document:
    translation = Translation(document, "hyper_parallel")
    root = translation.root
    model = root.section("model")
    data = root.section("data")
    train = root.section("train")
    later = "this is the schema of a later hyper_parallel. lehr reads the one of `model`, `data` and `train`."
    root.refuse(later, "_target_", *_LATER_SECTIONS)
    for section in (model, data, train):
        section.refuse(later, "_target_")
    for name in root.tree:
        if name not in SECTIONS:
            raise root.refusal(name, f"unknown key. {suggest(name, SECTIONS)}")

    train.copy("seed", "seed", natural, 42)
    batch_size = train.get("global_batch_size", count, 8)
    micro_batch = train.copy("micro_batch", "micro_batch_size", count, 1)
    budget = Budget(train.get("max_steps", count, 100), train.get("num_train_epochs", count, 1), batch_size)
    has_experts = read_model(model)
    schedule_length = read_data(data, model, train, budget)
    optimizer = train.section("optimizer")
    _optimizer(optimizer)
    _schedule(optimizer, schedule_length)
    accelerator = train.section("accelerator")
    data_ranks = _data_ranks(accelerator)
    expert_ranks(accelerator, "ep", has_experts)
    if batch_size % (micro_batch * data_ranks):
        translation.departs(
            f"A step has all {batch_size} samples, though micro-batches and devices do not divide them."
        )
    _execution(train)
    _checkpoints(train.section("checkpoint"), budget)
    translation.departs("The seed gives another order of the data.")
    _report_unknown_keys(translation)
    return translation.finished()


def _report_unknown_keys(translation: Translation) -> None:
    """hyper_parallel ignores them, so only one that was surely meant to count is refused."""
    for section, name in translation.unknown():
        is_typed = translation.theirs.origin((*section.key, name)).label == COMMAND_LINE
        is_slip = is_near(name, section.known) and not name.endswith("_token_id")
        if is_typed or is_slip or section.key[-1] == "config_overrides":
            raise section.refusal(name, f"unknown key. {suggest(name, sorted(section.known))}")
        translation.note(str(section.refusal(name, "unknown key, which hyper_parallel ignores too.")))


def _optimizer(optimizer: Section) -> None:
    translation = optimizer.translation
    kind = optimizer.get("type", text, "adamw")
    if kind.lower() != "adamw":
        translation.note(f"train.optimizer.type is {kind}, but hyper_parallel and so lehr use AdamW.")
    optimizer.gives("optimizer.name", "type", "adamw")
    optimizer.gives("optimizer.betas", "betas", optimizer.each("betas", below_one) or [0.9, 0.999])
    optimizer.copy("optimizer.eps", "eps", positive, 1e-8)
    optimizer.copy("optimizer.weight_decay", "weight_decay", non_negative, 0.01)
    optimizer.gives("optimizer.no_decay", "weight_decay", ["*bias*", "*norm*"])
    clip = optimizer.get("max_grad_norm", number("a number", lambda value: True), 1.0)
    optimizer.gives("optimizer.clip", "max_grad_norm", max(0.0, clip))
    if optimizer.get("loss_aggregation", choice("token_weighted", "rank_average")) == "rank_average":
        translation.departs("The loss is weighted by token, as `token_weighted` and not as `rank_average`.")
    optimizer.ignore("foreach", "bsz_warmup_ratio")


def _schedule(optimizer: Section, length: int | None) -> None:
    """`length` is that of the schedule, if the run may end before it."""
    lr = {
        "peak": optimizer.get("lr", positive, 1e-4),
        "warmup_ratio": optimizer.get("lr_warmup_ratio", share, 0.1),
        "start_at_zero": True,
        "decay": "none",
        "length": length,
    }
    floor = optimizer.get("lr_min", non_negative, 1e-5)
    style = optimizer.get("lr_decay_style", text, "cosine")
    if style != "constant":
        lr |= {"decay": "cosine", "decay_span": "100%", "floor": floor}
    if style not in ("constant", "cosine"):
        optimizer.translation.note(
            f"train.optimizer.lr_decay_style is {style}, which there and so here is a cosine."
        )
    optimizer.gives("lr", "lr", lr)


def _data_ranks(accelerator: Section) -> int:
    """Sets every axis, and counts the data-parallel ranks as far as the file says."""
    data_parallel = accelerator.get("dp", count_or_open, 1)
    shards = accelerator.copy("parallel.shard", "dp_shard", count_or_open, data_parallel)
    replicas = accelerator.copy("parallel.replicate", "dp_replicate", count, 1)
    for axis, name in {"tensor": "tp", "context": "cp", "pipeline": "pp"}.items():
        accelerator.copy(f"parallel.{axis}", name, count, 1)
    accelerator.gives("parallel.adapt", "", True)
    accelerator.ignore("zero_stage", "reshard_after_forward", "comm_fusion", "cpu_offload", "async_cp")
    accelerator.ignore("ulysses_degree", "pp_*", "etp", "moe_token_dispatcher_type", "npu_nums_per_device")
    return (shards or 1) * replicas


def _execution(train: Section) -> None:
    mixed = train.section("mixed_precision")
    debug = train.section("debug")
    dtype = precision(mixed, "param_dtype") if mixed.get("enabled", flag) else "fp32"
    mixed.gives("precision", "param_dtype", dtype)
    if dtype != "fp32":
        train.translation.departs(
            f"Weights, gradients and optimizer state are kept in fp32; products are in {dtype}."
        )
    mixed.known.add("param_dtype")
    mixed.ignore("reduce_dtype", "output_dtype")
    train.section("gradient_checkpointing").copy("recompute", "activation_checkpoint", _RECOMPUTE, "none")
    debug.copy("deterministic", "deterministic", flag)
    if debug.get("check_nan_inf", flag):
        debug.gives("guard.patience", "check_nan_inf", 1)
    debug.ignore("gc_steps", "deterministic_warn_only")
    monitor = train.section("moe_monitor")
    if monitor.get("enabled", flag):
        way_out = "Turn it off: lehr always logs the experts' load, and `model.balance` evens it."
        raise monitor.refusal("enabled", f"lehr does not have this callback. {way_out}")
    monitor.ignore("lr", "num_recomputations")
    train.section("logging").ignore(
        "log_steps",
        "report_to",
        "report_global_loss",
        "report_throughput",
        "model_flops_per_token",
        "peak_tflops",
    )
    train.ignore("eval", "tensorboard", "wandb", "profile", "memory_monitor")
    train.ignore("backend", "comm_backend", "init_device", "local_rank")


def _checkpoints(checkpoint: Section, budget: Budget) -> None:
    output = Path.cwd() / checkpoint.get("output_dir", text, "outputs")
    checkpoint.gives("output", "output_dir", os.path.normpath(output))
    every = checkpoint.get("save_steps", natural, 500)
    if not every:
        checkpoint.translation.departs("The end of the run is saved, though `save_steps` is 0.")
    checkpoint.gives("checkpoint.every", "save_steps", every or budget.steps)
    checkpoint.gives("checkpoint.keep", "", ALL_CHECKPOINTS)
    checkpoint.copy("checkpoint.background", "save_async", flag, False)
    if checkpoint.get("save_hf_weights", flag, True):
        checkpoint.translation.departs(
            "Only final/ is a Hugging Face folder. `lehr export` makes one of any checkpoint."
        )
    checkpoint.refuse(
        "lehr does not read checkpoints in hyper_parallel's own format, and resumes its own from "
        "`output_dir` unasked. Remove it, and for weights alone set model.weights_path.",
        "load_path",
    )
