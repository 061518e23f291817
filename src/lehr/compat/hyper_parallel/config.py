"""A hyper_parallel config's `train`: batch, optimizer, schedule, devices and checkpoints."""

import os
from pathlib import Path
from typing import Any

from lehr.compat.hyper_parallel.data import Budget, read_data
from lehr.compat.hyper_parallel.model import NO_EXPERTS, read_model
from lehr.compat.translation import (
    ALL_CHECKPOINTS,
    Section,
    Translation,
    below_one,
    choice,
    count,
    flag,
    is_near,
    natural,
    non_negative,
    positive,
    precision,
    share,
    text,
)
from lehr.config.document import Document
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
    sections = {name: value for name, value in tree.items() if isinstance(value, dict)}
    is_telling = any(keys & sections.get(name, {}).keys() for name, keys in _TELLING.items())
    names_family = sections.get("model", {}).get("name") in ("qwen3_5", "glm5") and tree.keys() <= set(
        SECTIONS
    )
    has_own = tree.get("train", ...) in (None, {}) or sections.keys() >= set(_LATER_SECTIONS)
    return not tree.keys() & {"sources", "phases"} and (is_telling or names_family or has_own)


def translate(document: Document) -> Document:
    translation = Translation(document, "hyper_parallel")
    root = translation.root
    model, data, train = (root.section(name) for name in SECTIONS)
    later = "this is the schema of a later hyper_parallel. lehr reads the one of `model`, `data` and `train`."
    for section in (root, model, data, train):
        section.refuse(later, "_target_", *_LATER_SECTIONS * (section is root))
    for name in root.tree.keys() - set(SECTIONS):
        raise root.refusal(name, f"unknown key. {suggest(name, SECTIONS)}")

    train.copy("seed", "seed", natural, 42)
    rows, micro = (
        train.get("global_batch_size", count, 8),
        train.copy("micro_batch", "micro_batch_size", count, 1),
    )
    budget = Budget(train.get("max_steps", count, 100), train.get("num_train_epochs", count, 1), rows)
    read_model(model)
    length = read_data(data, model, train, budget)
    _optimizer(train.section("optimizer"), length)
    if rows % (micro * _devices(train.section("accelerator"))):
        translation.departs(
            f"A step has all {rows} samples, though micro-batches and devices do not divide them."
        )
    _execution(train)
    _checkpoints(train.section("checkpoint"), budget)
    translation.departs("The seed gives another order of the data.")

    for section, name in translation.unknown():
        hint = suggest(name, sorted(section.known))
        is_typed = document.origin((*section.key, name)).label == "command line"
        is_slip = is_near(name, section.known) and not name.endswith("_token_id")
        if is_typed or is_slip or section.key[-1] == "config_overrides":
            raise section.refusal(name, f"unknown key. {hint}")
        translation.ours.notes.append(
            str(section.refusal(name, "unknown key, which hyper_parallel ignores too."))
        )
    return translation.finished()


def _optimizer(optimizer: Section, length: int | None) -> None:
    """`length` is that of the schedule, if the run may end before it."""
    translation = optimizer.owner
    if (kind := optimizer.get("type", text, "adamw")).lower() != "adamw":
        translation.ours.notes.append(
            f"train.optimizer.type is {kind}, but hyper_parallel and so lehr use AdamW."
        )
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

    lr = {
        "peak": optimizer.get("lr", positive, 1e-4),
        "warmup_ratio": optimizer.get("lr_warmup_ratio", share, 0.1),
    }
    lr |= {"start_at_zero": True, "decay": "none", "length": length}
    floor, style = (
        optimizer.get("lr_min", non_negative, 1e-5),
        optimizer.get("lr_decay_style", text, "cosine"),
    )
    if style != "constant":
        lr |= {"decay": "cosine", "decay_span": "100%", "floor": floor}
    if style not in ("constant", "cosine"):
        translation.ours.notes.append(
            f"train.optimizer.lr_decay_style is {style}, which there and so here is a cosine."
        )
    optimizer.gives("lr", "lr", lr)


def _devices(accelerator: Section) -> int:
    """Those along the data axes, as far as the file says."""
    if accelerator.get("ep", count, 1) > 1:
        raise accelerator.refusal("ep", NO_EXPERTS)

    def or_rest(word: str) -> int | None:
        return None if word == "-1" else count(word)

    shards = accelerator.copy("parallel.shard", "dp_shard", or_rest, accelerator.get("dp", or_rest, 1))
    replicas = accelerator.copy("parallel.replicate", "dp_replicate", count, 1)
    for axis, name in {"tensor": "tp", "context": "cp", "pipeline": "pp"}.items():
        accelerator.copy(f"parallel.{axis}", name, count, 1)
    accelerator.gives("parallel.adapt", "", True)
    accelerator.ignore("zero_stage", "reshard_after_forward", "comm_fusion", "cpu_offload", "async_cp")
    accelerator.ignore("ulysses_degree", "pp_*", "etp", "moe_token_dispatcher_type", "npu_nums_per_device")
    return (shards or 1) * replicas


def _execution(train: Section) -> None:
    mixed, debug = train.section("mixed_precision"), train.section("debug")
    dtype = precision(mixed, "param_dtype") if mixed.get("enabled", flag) else "fp32"
    if mixed.gives("precision", "param_dtype", dtype) == "bf16":
        train.owner.departs("Weights, gradients and optimizer state are kept in fp32; products are in bf16.")
    mixed.known.add("param_dtype")
    mixed.ignore("reduce_dtype", "output_dtype")
    train.section("gradient_checkpointing").copy("recompute", "activation_checkpoint", _RECOMPUTE, "none")
    debug.copy("deterministic", "deterministic", flag)
    debug.gives("guard.patience", "check_nan_inf", 1 if debug.get("check_nan_inf", flag) else None)
    debug.ignore("gc_steps", "deterministic_warn_only")
    if (monitor := train.section("moe_monitor")).get("enabled", flag):
        raise monitor.refusal("enabled", NO_EXPERTS)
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
    if not (every := checkpoint.get("save_steps", natural, 500)):
        checkpoint.owner.departs("The end of the run is saved, though `save_steps` is 0.")
    checkpoint.gives("checkpoint.every", "save_steps", every or budget.steps)
    checkpoint.gives("checkpoint.keep", "", ALL_CHECKPOINTS)
    checkpoint.copy("checkpoint.background", "save_async", flag, False)
    if checkpoint.get("save_hf_weights", flag, True):
        checkpoint.owner.departs(
            "Only final/ is a Hugging Face folder. `lehr export` makes one of any checkpoint."
        )
    checkpoint.refuse(
        "lehr does not read checkpoints in hyper_parallel's own format, and resumes its own from "
        "`output_dir` unasked. Remove it, and for weights alone set model.weights_path.",
        "load_path",
    )
