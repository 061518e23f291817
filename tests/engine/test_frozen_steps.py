"""Steps on narrow frozen weights: compiled, in a CPU's lanes, and by a GPU's branches."""

import json
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lehr.engine.engine import NEXT_TOKEN
from lehr.engine.schedules import InTurn, Lanes
from tests.support.chats import write_base
from tests.support.general_models import save_general
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.mixtures import save_mixture
from tests.support.models import TINY


def started(space, *settings):
    lora = {"rank": 2, "base": "nf4", "tables": "bf16"}
    space.write(model="hf", tokenizer=None, lora=lora, micro_batch=1, phases=[{"steps": 1, "seq_len": 20}])
    trainer = space.trainer("tokens_per_step=40", *settings)
    for weight in trainer.engine.optimizer.parameters.values():  # zeros would hide a fault
        weight.data += 0.05 * torch.randn_like(weight)
    return trainer.engine, trainer.job.batches()[1]


def gradients(engine, batch):
    engine.model.zero_grad()
    engine.accumulate(batch, batch.supervised, NEXT_TOKEN, 1)
    return {name: weight.grad for name, weight in engine.optimizer.parameters.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "recompute"),
    [
        (lambda: write_base("hf", layers=1), "none"),
        (lambda: save_mixture("Mixtral", {"num_hidden_layers": 1}), "selective"),
        (lambda: save_general("ernie4_5_moe"), "full"),
    ],
    ids=["dense", "mixture", "transformers"],
)
def test_a_compiled_step_is_the_eager_one(space, monkeypatch, save, recompute):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *given, **how: compile(*given, **how | {"backend": "aot_eager"})
    )
    save()
    engine, batch = started(space, f"recompute={recompute}")
    expected = gradients(engine, batch)
    engine.execute_as(replace(engine.execution, compile=True))
    assert_close(gradients(engine, batch), expected, rtol=1e-3, atol=1e-5)
    torch.compiler.reset()


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="lanes need OpenMP")
def test_lanes_widen_their_own_slices(space):
    write_base("hf")
    torch.set_num_threads(2)
    engine, batch = started(space)
    assert isinstance(engine.placement.schedule, Lanes)
    found = gradients(engine, batch)
    engine.placement.schedule = InTurn(engine.placement.stages[0])
    assert_close(found, gradients(engine, batch))


@pytest.mark.parametrize(("base", "precision", "experts"), [("nf4", "bf16", 4), ("bf16", "fp32", None)])
def test_on_a_gpu_a_step_reads_no_value_and_widens_one_matrix_at_a_time(base, precision, experts):
    model = TINY | {"vocab_size": 320, "hidden_size": 256, "ffn_size": 512, "layers": 3, "experts": experts}
    with meta_gpu() as gpu:
        job = planned(
            f"model={json.dumps(model)}",
            f"lora={{rank: 1, base: {base}, tables: bf16}}",
            f"precision={precision}",
            "phases.0={steps: 10, seq_len: 2}",
            "tokens_per_step=2",
            "recompute=none",
        )
        held = gpu.live
        widest = max(part.size for part in job.engine.model.spec.parameters().values())
        wide_bytes = widest * job.engine.execution.dtype.itemsize
        assert wide_bytes < gpu.peak_of(job.step) - held < 2 * wide_bytes
