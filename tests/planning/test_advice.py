"""A job that does not fit names the cheapest change, in words that can be typed back, and then it fits."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lehr import hardware
from lehr.engine.schedules import InTurn
from lehr.planning import footprint
from lehr.planning.layouts import TIGHT_MEMORY_SHARE
from lehr.resolve import resolver
from lehr.training import start
from tests.support.chats import chats, write_base
from tests.support.large_models import write_config
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY

ROWS = ("phases.0.seq_len=2048", "phases.0.steps=10", "tokens_per_step=8192", "optimizer.name=adamw")
LORA = "lora.rank=16"


def typed_back(message):
    return re.search(r"with `([^`]+)` it needs", message)[1].split()


def plan_for(space, card, *words, **changes):
    model = write_config("llama-8b", **changes)
    return space.lehr("plan", "--model", model, "--device-type", card, *ROWS, *words, "--json")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("card", "layers", "asked", "advised"),
    [
        ("rtx4090", 8, [LORA, "micro_batch=4", "recompute=none", "lora.base=fp32"], "micro_batch=1"),
        slow("rtx4090", 32, [LORA, "lora.base=bf16", "recompute=none"], "recompute=full"),
        slow("rtx4090", 16, [], LORA),
        slow("rtx4090", 32, [LORA, "lora.base=fp32"], "lora.base=bf16"),
        slow("rtx3060", 32, [LORA, "lora.base=bf16"], "lora.base=nf4"),
        slow("rtx4090", 2, [], "optimizer.state=8bit"),
        slow("rtx4090", 4, [], "optimizer.offload=true"),
        slow("rtx3060", 40, [LORA, "lora.base=nf4", "phases.0.seq_len=8192"], "phases.0.seq_len=4096"),
        slow("rtx4060", 48, [LORA, "lora.base=nf4"], "--nproc 2"),
    ],
)
def test_the_advice_of_a_plan_fits_when_it_is_typed_back(space, card, layers, asked, advised):
    first = plan_for(space, card, *asked, num_hidden_layers=layers)
    before = json.loads(first.out)
    words = typed_back(first.err)
    assert words == before["advice"]["arguments"] == advised.split()
    after = json.loads(plan_for(space, card, *asked, *words, num_hidden_layers=layers).out)
    assert (after["warnings"], after["advice"]) == ([], None)
    needed = after["estimates"]["memory_bytes"]
    assert needed == before["advice"]["memory_bytes"]
    assert needed <= TIGHT_MEMORY_SHARE * hardware.named_gpus(card, 1).memory


@pytest.mark.slow
def test_a_step_that_follows_the_advice_fits_by_its_count(space):
    words = typed_back(plan_for(space, "t4", "tokens_per_step=4096").err)
    assert words == [LORA, "lora.base=nf4"]
    with meta_gpu() as gpu:
        job = planned("model=llama-8b", *ROWS, "tokens_per_step=4096", *words, card="t4")
        assert gpu.peak_of(job.step) < hardware.named_gpus("t4", 1).memory


@pytest.mark.parametrize(
    ("card", "stored", "base", "notice"),
    [
        ("rtx3060", "bfloat16", "nf4", "matrices in NF4 (QLoRA). In bf16 it would need"),
        slow("t4", "float16", "nf4", "In fp16 it would need"),
        slow("rtx4090", "float32", "bf16", "matrices in bf16, and its embedding and head in bf16"),
        slow("h100", "float32", "fp32", ""),
    ],
)
def test_left_open_the_base_is_the_most_exact_that_fits(space, card, stored, base, notice):
    result = plan_for(space, card, LORA, torch_dtype=stored)
    assert json.loads(result.out)["lora"]["base"] == base
    assert notice in result.err
    assert ("Set `lora.base`" in result.err) == bool(notice)


@pytest.mark.slow
def test_where_nothing_helps_there_is_no_advice(space):
    plan = space.json(
        "plan", "--model", "70b", "--device-type", "rtx4060", "--devices", 8, "parallel.shard=8"
    )
    assert plan["advice"] is None
    assert plan["warnings"][0].endswith("Use more devices, or a smaller model.")


def test_a_model_alone_is_planned_for_this_machine(space):
    model = ("plan", "--model", write_config("llama-8b", num_hidden_layers=1), LORA, "device=cpu")
    assert space.json(*model) == space.json(*model, "--devices", 1)


def test_a_plan_for_chats_needs_none_of_the_weights(space):
    write_base(template="chatml")
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats(40))))
    space.write(
        model="base", tokenizer=None, sources={"chats": "chats.jsonl"}, lora=2, eval="off", phases=None
    )
    whole = space.json("plan", "run.yaml")["estimates"]
    Path("base/model.safetensors").unlink()
    assert space.json("plan", "run.yaml")["estimates"] == whole
    assert "has no model.safetensors" in space.train(expect=2).err


def test_training_is_refused_before_it_starts_and_runs_with_the_advice(space, monkeypatch):
    phases = [{"steps": 1, "seq_len": 32}]
    space.write(tokens_per_step=2048, phases=phases, micro_batch=64, recompute="none")
    monkeypatch.setattr(footprint, "PROCESS_BYTES", 0)
    needed = space.json("plan", "run.yaml")["estimates"]["memory_bytes"]
    small = replace(hardware.detect("cpu"), memory=needed // 3)
    monkeypatch.setattr(resolver, "detect", lambda _: small)
    words = typed_back(space.refusal())
    assert words == ["micro_batch=16"]
    assert "memory" not in space.train(*words).err


@pytest.mark.slow
def test_a_device_that_runs_out_in_a_step_is_advised_and_the_run_goes_on(space, monkeypatch):
    space.write(model=TINY | {"layers": 4}, phases=[{"steps": 2, "seq_len": 512}], tokens_per_step=512)
    space.train("--stop-after", 1)

    def running_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(InTurn, "train", running_out)
        words = typed_back(space.train(expect=1).err)
    assert {word.partition("=")[0] for word in words} == {"recompute", "micro_batch"}  # no other result
    space.train(*words)
    assert space.status()["state"] == "finished"


def test_a_device_that_cannot_hold_the_state_is_advised_to_hold_less(space, monkeypatch):
    def running_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(start, "_fill", running_out)
        words = typed_back(space.train(expect=1).err)
    assert "optimizer.state=8bit" in words
    space.train(*words, "--stop-after", 1)
