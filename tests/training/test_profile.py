"""`--profile`, the utilisation on display, and what keeps a GPU busy that can be shown without one."""

import json
import re
from dataclasses import replace
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lehr import hardware
from lehr.resolve import resolver
from lehr.training.profile import parts_of
from tests.support.models import HYBRID, TINY
from tests.support.ranks import needs_ranks

WORK = ("data", "forward", "head and loss", "backward", "optimizer")


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_profile_covers_a_step_and_changes_nothing(space, threads):
    torch.set_num_threads(threads)
    space.train("output=plain")
    profile = space.json("train", "run.yaml", "--profile")["profile"]
    space.assert_same_run("out", "plain")
    assert all(profile["seconds_a_step"][name] > 0 for name in WORK)
    assert profile["seconds_a_step"]["communication"] == 0
    names = [event.get("name") for event in json.loads(Path(profile["trace"]).read_text())["traceEvents"]]
    assert names.count("lehr.optimizer") == 3


def test_a_profile_takes_the_steps_that_there_are(space):
    assert "steps 1 to 2" in space.train("--profile", "--stop-after", 2).out
    assert "steps 5 to 7" in space.train("--profile").out
    assert "no step left to profile" in space.train("--profile").err


def test_the_table_goes_above_the_live_panel(space, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    before, _, _ = space.train("--profile").out.partition("steps 3 to 5")
    assert "\x1b[2K" in before.rpartition("tokens/s")[2], "the panel was not erased first"


@needs_ranks
@pytest.mark.slow
def test_a_profile_of_two_processes_shows_their_communication(space):
    result = space.process("train", "run.yaml", "--profile", "--nproc", 2, "parallel.shard=2", "--json")
    parts = json.loads(result.out)["profile"]["seconds_a_step"]
    assert all(parts[name] > 0 for name in (*WORK, "communication"))


def test_a_gpus_kernels_count_for_the_part_that_launched_them():
    def event(name, start, end, device="CPU", **kernels):
        return SimpleNamespace(
            name=name,
            time_range=SimpleNamespace(start=start * 1e6, end=end * 1e6),
            device_type=SimpleNamespace(name=device),
            kernels=[SimpleNamespace(name=key, duration=value * 1e6) for key, value in kernels.items()],
        )

    events = [event("lehr.micro_batches", 0, 4), event("lehr.forward", 0, 1), event("lehr.optimizer", 4, 5)]
    events += [
        event("mm", 0.5, 0.6, gemm=3),
        event("mm", 2, 3, gemm=6, ncclAllReduce=9),
        event("add", 4, 5, add=1),
    ]
    events += [event("ncclAllReduce", 5, 7, "CUDA"), event("ncclAllGather", 6, 8, "CUDA")]
    assert list(parts_of(events, 12, on_gpu=True).values()) == [0, 3, 0, 6, 1, 2, 3]


def test_utilisation_is_shown_for_a_known_device(space, monkeypatch):
    assert "MFU" not in space.train("output=unknown").out
    known = replace(hardware.detect("cpu"), has_bf16=True, peak_flops=1e6)
    monkeypatch.setattr(resolver, "detect", lambda device: known)
    line = [line for line in space.train("precision=bf16").out.splitlines() if "MFU" in line][-1]
    figures = re.search(r"([\d,]+) tokens/s +MFU ([\d,]+)%", line).groups()
    speed, shown = (float(text.replace(",", "")) for text in figures)
    job = space.trainer("precision=bf16").job
    assert shown / 100 == pytest.approx(
        speed * job.spec.flops_per_token(job.plan.phases[0].seq_len) / 1e6, rel=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [TINY, HYBRID | {"dropout": 0.1}])
def test_each_kind_of_block_is_one_graph_that_is_never_compiled_again(space, monkeypatch, model):
    graphs = []
    recording = partialmethod(torch.nn.Module.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch.nn.Module, "compile", recording)
    torch.compiler.reset()
    space.write(model=model, compile=True, isolate_documents=True, eval={"every": 2, "tokens": 256})
    trainer = space.trainer()
    trainer.train()
    assert trainer.engine.execution.compile
    assert len(graphs) == len(set(trainer.job.spec.layer_kinds))
