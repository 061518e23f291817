"""lehr and a peer on one model and the same rows, each in a process of its own.

The peer is transformers' Trainer, or nanochat where its setting names a `checkout`.
"""

import json
import shutil
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import launch, read_metrics, spread
from transformers import AutoModelForCausalLM

import lehr
from lehr.data.batches import evaluation_batches
from lehr.formats.hf_config import OWN_TYPE, to_config
from lehr.kernels import products
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from lehr.saved import SavedModel
from lehr.spec.general import config_of, is_general

WARM_STEPS = 3  # left out of the speed on both sides
SCORED_ROWS = 128
WIDE = 512  # from here on products fill the peer's step: at width 640, fp32 makes 0.7 of bf16's tokens/s


@dataclass(frozen=True)
class Measured:
    tokens_per_second: float
    peak_bytes: int
    seconds: float  # of the whole command


class Contest:
    def __init__(
        self,
        run: Path,
        folder: Path,
        device: str,
        peer_rate: float,
        rows_for_steps: int | None,
        overrides: Sequence[str] = (),
    ) -> None:
        self.run = run
        self.folder = folder
        self.device = device
        self.peer_rate = peer_rate
        self.overrides = overrides
        self.output = folder / "lehr"
        self.job = job = resolve(
            lehr.load_run(run, *overrides, f"device={device}", output=str(self.output)), Inputs("read")
        )
        (self.phase,) = job.plan.phases
        if rows_for_steps == 0:  # there is no peer
            return
        batches = job.batches()
        steps = [batches[step] for step in range(1, (rows_for_steps or job.plan.steps) + 1)]
        np.save(folder / "rows.npy", np.concatenate([batch.input_ids for batch in steps]))
        np.save(folder / "labels.npy", np.concatenate([batch.labels for batch in steps]))
        spec = job.spec
        config = config_of(spec) if is_general(spec) else to_config(spec, self.phase.seq_len)
        (folder / "config.json").write_text(json.dumps(config))

    def lehr(self, *arguments: object, env: dict[str, str] | None = None) -> Measured:
        shutil.rmtree(self.output, ignore_errors=True)
        place = f"device={self.device}", f"output={self.output}"
        done = launch("lehr", "train", self.run, *self.overrides, *place, *arguments, env=env)
        speeds = [line["tokens_per_second"] for line in read_metrics(self.output)[WARM_STEPS:]]
        own_peak = max(json.loads((self.output / "status.json").read_text())["peak_memory"].values())
        return Measured(
            statistics.median(speeds), done.peak_bytes if self.device == "cpu" else own_peak, done.seconds
        )

    def peer(self, setting: dict, stop_after: int, steps: int | None = None) -> Measured:
        options = setting | {
            "steps": steps or self.phase.steps,
            "stop-after": stop_after,
            "rows": self.phase.rows_per_step,
        }
        options["device"] = self.device
        module = "nanochat_peer" if "checkout" in setting else "peer"
        if module == "peer":
            options.setdefault("rate", self.peer_rate)
        done = launch(module, self.folder, *(f"--{name}={value}" for name, value in options.items()))
        result = json.loads(done.output.splitlines()[-1])
        speed = self.phase.tokens_per_step / statistics.median(result["step_seconds"][WARM_STEPS - 1 :])
        return Measured(speed, result["device_peak"] or done.peak_bytes, done.seconds)

    def fastest_peer(
        self,
        steps: int,
        compilations: tuple[int, ...] = (0, 1),
        may_narrow: bool = True,
        sizes: list[int] | None = None,
        shared: dict | None = None,
    ) -> dict:
        """Emulated bf16, a hundred times slower, is not tried; nor is fp32 where bf16 clearly wins."""
        rows, has_bf16 = self.phase.rows_per_step, self.job.hardware.has_bf16 and may_narrow
        on_cpu = self.device == "cpu"
        precisions = {0, int(has_bf16)} if on_cpu and self.job.spec.hidden_size < WIDE else {int(has_bf16)}
        sizes = sizes or [size for size in (8, 16, 32) if rows % size == 0 and not on_cpu] or [rows]
        speeds = []
        for compiled, bf16, size in product(compilations, precisions, sizes):
            setting = {"compile": compiled, "bf16": bf16, "micro-batch": size} | (shared or {})
            try:
                speeds.append((self.peer(setting, steps).tokens_per_second, setting))
                print(f"peer {setting}: {speeds[-1][0]:,.0f} tokens/s", flush=True)
            except RuntimeError as error:  # out of memory, or no compiler
                print(f"peer {setting} failed: {str(error).strip().splitlines()[-1]}", flush=True)
        return max(speeds, key=lambda pair: pair[0])[1]

    def held_out_loss(self, model_folder: Path) -> float:
        """Of an exported model, as transformers computes it if it can."""
        if json.loads((model_folder / "config.json").read_text())["model_type"] == OWN_TYPE:
            own = SavedModel.open(str(model_folder)).load(self.device)
            return self.score(lambda ids: own.logits(own(ids)))
        model = AutoModelForCausalLM.from_pretrained(model_folder).to(self.device)
        return self.score(lambda ids: model(ids).logits)

    @torch.no_grad()
    def score(self, logits_of: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """One function for all sides."""
        seq_len = self.phase.seq_len
        portion = self.job.corpus.held_out(self.job.run, self.job.plan)[0].portion
        nats = targets = 0
        for batch in evaluation_batches(portion, seq_len, SCORED_ROWS * seq_len, 8, isolate=False):
            ids, labels = (
                torch.from_numpy(array).to(self.device) for array in (batch.input_ids, batch.labels)
            )
            logits = logits_of(ids).flatten(0, 1)
            nats += torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum").item()
            targets += batch.supervised
        return nats / targets


def product_rate(dtype: torch.dtype) -> float:
    """FLOP a second in large matrix products on this CPU, by the faster of torch's two libraries."""
    a, b = torch.randn(2, 2048, 2048).to(dtype)
    ways = [torch.mm, products.product]
    return (
        2
        * 2048**3
        / min(statistics.median(timeit.repeat(partial(way, a, b), number=1, repeat=7)) for way in ways)
    )


def compare_speed(
    contest: Contest,
    setting: dict[str, int],
    steps: int,
    rounds: int,
    variants: dict[str, Callable[..., Measured]] | None = None,
) -> None:
    """A round runs each variant of lehr and then the peer."""
    sides = {
        name: partial(run, "--stop-after", steps)
        for name, run in (variants or {"lehr": contest.lehr}).items()
    }
    sides["peer"] = partial(contest.peer, setting, steps)
    found: dict[str, list[Measured]] = {name: [] for name in sides}
    limits, peak = [], contest.job.hardware.peak_flops
    for number in range(1, rounds + 1):
        limits.append(peak or product_rate(torch.bfloat16 if setting["bf16"] else torch.float32))
        for name, side in sides.items():
            found[name].append(side())
        speeds = (f"{name} {each[-1].tokens_per_second:,.0f}" for name, each in found.items())
        print(f"round {number}:", ", ".join(speeds), flush=True)
    flops, limit = contest.job.spec.flops_per_token(contest.phase.seq_len), statistics.median(limits)
    for name, side in found.items():
        speeds, megabytes = [one.tokens_per_second for one in side], [one.peak_bytes / 1e6 for one in side]
        use = f"{statistics.median(speeds) * flops / limit:.0%} of {limit / 1e9:,.0f} GFLOP/s"
        print(f"{name}: {spread(speeds, ',.0f')} tokens/s, {use}, peak {spread(megabytes, ',.0f')} MB")
        if name != "peer":
            pairs = list(zip(side, found["peer"], strict=True))
            print("  speed ratio", spread([a.tokens_per_second / b.tokens_per_second for a, b in pairs]))
            print("  memory ratio", spread([a.peak_bytes / b.peak_bytes for a, b in pairs]), flush=True)
