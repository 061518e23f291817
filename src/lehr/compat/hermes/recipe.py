"""hermes-train's flags → the keys of a run that trains as that release does."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.config import ModelSpec, Plan, Run
from lehr.errors import Refusal

log = logging.getLogger(__name__)

LATEST = "1.8.62"
EARLIER = "1.8.58"
MUON_MULTIPLE = 20
SHUFFLE_BUFFER = 8192
_FLAGS = {
    "seed": "--seed",
    "model": "--config",
    "tokenizer": "--tokenizer",
    "clip": "--grad-clip",
    "weight_decay": "--weight-decay",
    "optimizer": "--release",
    "shuffle": "--shuffle-buffer",
    "tokens_per_": "--batch-size, --grad-accum or --seq-len",
    "seq_len": "--seq-len",
    "chunk_length": "--seq-len",
    "sources": "--data",
    "phases": "--epochs or --max-steps",
}


@dataclass(frozen=True)
class Flags:
    config: str
    tokenizer: str
    data: list[str]
    output: str | None = None
    batch_size: int = 8
    grad_accum: int = 1
    epochs: int = 1
    seq_len: int = 256
    seed: int = 0
    lr: float = 3e-4
    weight_decay: float = 0.1
    grad_clip: float = 1.0
    warmup_steps: int = 1000
    schedule: str = "wsd"
    max_steps: int | None = None
    checkpoint_every: int = 100
    checkpoint: str | None = None
    shuffle_buffer: int | None = None
    resume: bool = False
    release: str = LATEST

    def __post_init__(self) -> None:
        if self.release == EARLIER and self.shuffle_buffer is not None:
            raise Refusal(
                f"hermes-train {EARLIER} does not shuffle. Leave out --shuffle-buffer or --release."
            )
        if self.release == EARLIER and len({Path(path).resolve() for path in self.data}) < len(self.data):
            raise Refusal(f"Under --release {EARLIER}, lehr reads a file once an epoch. Name each only once.")

    @property
    def folder(self) -> str:
        return self.output or ("checkpoint" if self.release == LATEST else "checkpoints")

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.grad_accum

    @property
    def window(self) -> int:
        """Of samples that are shuffled among each other; 0 for none."""
        usual = SHUFFLE_BUFFER if self.release == LATEST else 0
        return usual if self.shuffle_buffer is None else self.shuffle_buffer

    @property
    def stages(self) -> dict[str, list[str]]:
        """Each runs all its epochs before the next. The earlier release has one, of all files."""
        groups = [[path] for path in self.data] if self.release == LATEST else [self.data]
        return {f"stage-{number}": paths for number, paths in enumerate(groups, 1)}


def to_settings(flags: Flags, spec: ModelSpec, samples: dict[str, int]) -> dict[str, Any]:
    """`samples` counts the rows of each stage. The model, tokenizer and output are left to the caller."""
    tokens_per_step = flags.rows_per_step * flags.seq_len
    steps = _stage_steps(flags, samples)
    total = sum(steps.values())
    sources = {
        name: {
            "path": flags.stages[name],
            "format": "hermes",
            "kind": "text",
            "shuffle": flags.window > 0,
            "shuffle_window": flags.window or None,
            "tokens_per_pass": samples[name] // flags.rows_per_step * tokens_per_step,
        }
        for name in steps
    }
    return {
        "seed": flags.seed % 2**63,
        "sources": sources,
        "tokens_per_step": tokens_per_step,
        "phases": [
            {"name": name, "steps": steps[name], "seq_len": flags.seq_len, "mix": {name: 1}} for name in steps
        ],
        "lr": _schedule(flags, total),
        "optimizer": _optimizer(flags, spec),
        "guard": {"patience": 1},
        "eval": "off",
        "checkpoint": {"every": flags.checkpoint_every or total, "keep": 2, "background": False},
        "report": {"tensorboard": False},
    }


def position(flags: Flags, run: Run, plan: Plan, step: int) -> dict[str, int]:
    """Where in the data a step ends, as training-state.json has it. Stage and epoch count from 0."""
    (name,) = plan.phase(step).weights
    epoch, last_token = divmod(plan.taken(step)[name] - 1, run.sources[name].tokens_per_pass or 1)
    return {
        "stage": list(flags.stages).index(name),
        "epoch": epoch,
        "samples_in_stage": (last_token + 1) // flags.seq_len,
    }


def flag_of(key: str) -> str:
    """The flags that decide a key of the run."""
    return next((flag for part, flag in _FLAGS.items() if part in key), key)


def _stage_steps(flags: Flags, samples: dict[str, int]) -> dict[str, int]:
    """Of the stages that get any."""
    whole = {name: count // flags.rows_per_step * flags.epochs for name, count in samples.items()}
    available = sum(whole.values())
    total = flags.max_steps or available
    one_step = f"one step of {flags.rows_per_step:,} samples of {flags.seq_len:,} tokens"
    if not available:
        raise Refusal(f"The data is too short for {one_step}. Lower --batch-size, --grad-accum or --seq-len.")
    if total > available:
        raise Refusal(
            f"--max-steps is {total:,}, and the data has {available:,}. Lower it, or raise --epochs."
        )
    steps: dict[str, int] = {}
    remaining = total
    for name, stage_steps in whole.items():
        if not stage_steps:
            log.warning(
                f"{flags.stages[name][0]} is too short for {one_step}, so nothing of it is trained on."
            )
        elif remaining:
            steps[name] = min(stage_steps, remaining)
            remaining -= steps[name]
    return steps


def _schedule(flags: Flags, steps: int) -> dict[str, Any]:
    decay_start = int(0.9 * steps) if flags.schedule == "wsd" else flags.warmup_steps
    return {
        "peak": flags.lr,
        "warmup": flags.warmup_steps,
        # hermes counts steps from 1, which is a schedule from 0 with its first step left out.
        "start_at_zero": True,
        "offset": 1,
        "decay": "cosine",
        "decay_start": decay_start,
        "decay_span": max(1, steps - decay_start),
        "final": 0.1,
        "overlap": True,
    }


def _optimizer(flags: Flags, spec: ModelSpec) -> dict[str, Any]:
    """AdamW decays everything that it trains. Muon takes each matrix of a layer as hermes stores it."""
    parameters = spec.parameters()
    rules: list[dict[str, Any]] = [{"match": "*", "weight_decay": flags.weight_decay}]
    shared = {"weight_decay": flags.weight_decay, "clip": flags.grad_clip, "rules": rules}
    if flags.release == EARLIER:
        return shared | {"name": "adamw", "betas": [0.9, 0.999], "eps": 1e-5}
    muon = {"name": "muon", "multiple": MUON_MULTIPLE, "weight_decay": 0}
    matrices = {name.split(".", 2)[2] for name, part in parameters.items() if part.role == "hidden"}
    rules.append(muon | {"match": "|".join(f"*.{name}" for name in sorted(matrices)), "transpose": True})
    if spec.mambas:
        rules.append(muon | {"match": "*.a_log"})
        fused = ("*.mixer.[xz].weight", "*.mixer.dt_in.weight|*.mixer.[bc].weight")
        rules += [{"match": match, "join": True} for match in fused]
    return shared | {
        "name": "muon",
        "betas": [0.9, 0.95],
        "eps": 1e-8,
        "momentum": 0.95,
        "momentum_warmup": 0,
        "muon_scaling": "aspect",
        "multiples": {
            part.role: MUON_MULTIPLE if part.role == "hidden" else 1 for part in parameters.values()
        },
    }
