"""A GPU's compiled step, traced on CPU tensors and run without a code generator, against the CPU's own."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lehr.config.run import Kernels
from lehr.kernels import attention
from lehr.objectives.head import HeadKernels
from tests.support.models import HYBRID, TINY
from tests.support.steps import assert_close_results, disturb, results

DEEP = {"layers": 4, "hidden_size": 64}
CAPPED = TINY | {"attention_cap": 0.5, "logit_cap": 0.5, "logit_scale": 2, "norm_position": "sandwich"}
SHORTCUTS = {"projections": "joined", "residual": "bf16", "casts": "once"}
ISOLATED = "isolate_documents=true"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "settings", "kernels", "has_kernel", "kinds_of_block"),
    [
        pytest.param(TINY, ["precision=bf16"], {"attention": "flash"} | SHORTCUTS, True, 1, id="flash"),
        slow(
            TINY, ["precision=bf16", "recompute=selective"], SHORTCUTS | {"casts": None}, True, 1, id="joined"
        ),
        slow(TINY | {"window": 50}, [ISOLATED], {"masked_attention": "flex"}, True, 1, id="flex"),
        slow(HYBRID | {"dropout": 0.1}, [ISOLATED, "recompute=full"], {}, True, 2, id="mamba"),
        slow(TINY | {"mixer": "deltanet", "heads": None, "kv_heads": None}, [], {}, True, 1, id="deltanet"),
        # The first block's input needs no gradient.
        slow(TINY, ["lora={rank: 2}", "model=base/final"], {}, True, 2, id="lora"),
        slow(TINY, [ISOLATED, "recompute=selective"], {}, False, 1, id="in-parts"),
        slow(CAPPED, ["z_loss=0.1"], {"masked_attention": "flex"}, True, 1, id="capped-flex"),
        slow(CAPPED, ["precision=bf16"], {}, True, 1, id="capped-in-parts"),
    ],
)
def test_a_gpus_branches_give_the_cpus_results_from_one_graph_for_each_kind_of_block(
    space, bf16_cpu, monkeypatch, graphs, model, settings, kernels, has_kernel, kinds_of_block
):
    space.write(model=model | DEEP, tokens_per_step=320, micro_batch=1, phases=[{"steps": 2, "seq_len": 160}])
    if "model=base/final" in settings:
        space.train("output=base")
    trainer = space.trainer(*settings)
    engine = trainer.engine
    disturb(trainer.model)
    batches = trainer.job.batches()
    expected = results(engine, batches[1])

    monkeypatch.setattr(attention, "_is_cpu", lambda _: False)
    monkeypatch.setattr(attention, "has_fused_kernel", lambda *_: has_kernel)
    monkeypatch.setattr(attention, "UNFUSED_QUERIES", 96)
    engine.placement.stages[0].head_kernels = HeadKernels.of(
        "cuda", engine.execution.dtype, trainer.run.z_loss, is_aligned=True
    ).compiled()
    engine.execute_as(replace(engine.execution, compile=True, kernels=Kernels(**kernels)))
    found = results(engine, batches[1])
    tolerance = 5e-2 if engine.execution.precision == "bf16" else 3e-4
    assert_close_results(found, expected, tolerance)

    engine.step(batches[2], 1e-3)
    engine.scorer.evaluate(batches[2])
    assert graphs.frame_count == kinds_of_block + 1  # and the head's loss


def test_compiled_graphs_are_cached_apart_for_each_instruction_set(space, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **options: None)
    tags = []
    for instructions in ("AVX512", "AVX2"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=instructions: name)
        with torch.compiler.config.patch(cache_key_tag="mine"):
            for _ in range(2):
                space.trainer().engine.placement.stages[0].use_compiler(True)
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags == ["mineAVX512", "mineAVX2"]
