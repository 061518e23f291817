"""What a GPU's step does for speed: an aligned head, few shapes and TF32; and which kernels a run gets."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lehr
from lehr.cli.outline import outlined
from lehr.config.mesh import TIMEOUT, Mesh
from lehr.config.optimizer import ZLoss
from lehr.config.run import Kernels
from lehr.config.schema import to_plain
from lehr.data.batch import Batch
from lehr.engine.micro_batches import parts_of
from lehr.engine.setup import Execution
from lehr.kernels import head_loss
from lehr.objectives.head import Head, HeadKernels
from lehr.planning import estimates
from lehr.planning.kernels import untried_kernels
from lehr.planning.layouts import option_of
from lehr.resolve.execution import fill_execution
from lehr.values import IGNORED
from tests.support.inputs import sentences, write_jsonl
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY
from tests.support.steps import Calls, assert_close_results, results
from tests.support.tensors import assert_twins

slow = partial(pytest.param, marks=pytest.mark.slow)
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")


def sized(model, seq_len):
    return (
        f"model={json.dumps(model)}",
        f"phases.0={{steps: 9, seq_len: {seq_len}}}",
        f"tokens_per_step={seq_len}",
    )


@pytest.mark.parametrize(
    ("z_loss", "cap", "frozen_type"),
    [(None, 0.0, None), (ZLoss(0.1), 2.0, None), (None, 0.0, torch.bfloat16)],
)
def test_a_padded_vocabulary_changes_no_loss_and_no_gradient(monkeypatch, z_loss, cap, frozen_type):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)
    labels = torch.randint(41, (3, 111)).where(torch.rand(3, 111) < 0.8, IGNORED)
    table = torch.randn(41, 8, dtype=frozen_type)

    def loss(is_aligned, hidden, bias, table=table):
        kernels = HeadKernels.of("cuda", torch.float32, z_loss, is_aligned)
        return Head(table, bias, kernels, cap=cap).loss(hidden, labels).total

    tensors = [torch.randn(3, 111, 8), torch.randn(41)]
    assert_twins(partial(loss, True), partial(loss, False), tensors if frozen_type else [*tensors, table])


@pytest.mark.parametrize(
    ("settings", "is_aligned"),
    [
        ([], True),
        (["kernels.head=portable"], False),
        slow(["precision=fp16", "model.head_bias=true"], True),
        slow(["lora={rank: 8, base: bf16, tables: bf16}"], True),
    ],
)
def test_a_gpus_head_has_only_aligned_products(settings, is_aligned):
    with meta_gpu():
        job = planned(*sized(TINY | {"layers": 1, "vocab_size": 50_257}, 64), "optimizer=sgd", *settings)
        with Calls(*PRODUCTS, note=lambda *tensors: [(*x.shape, *x.stride()) for x in tensors]) as calls:
            job.step()
    sizes = {size for call in calls.noted for sizes in call for size in sizes if size > 50_000}
    assert sizes == {50_304 if is_aligned else 50_257}


@pytest.mark.parametrize(("is_aligned", "is_trained", "chunks"), [(1, 1, 2), (1, 0, 8), (0, 1, 8)])
def test_a_large_table_that_is_trained_gets_large_chunks(is_aligned, is_trained, chunks):
    hidden = torch.empty(8192, 4096, device="meta", requires_grad=True)
    table = torch.empty(128_256, 4096, device="meta", requires_grad=bool(is_trained))
    head = Head(table, None, HeadKernels.of("cuda", torch.bfloat16, is_aligned=bool(is_aligned)))
    with meta_gpu(), Calls("_log_softmax") as calls:
        head.loss(hidden, torch.zeros(8192, dtype=torch.long, device="meta"))
    assert len(calls.noted) == chunks


@pytest.mark.parametrize("together", [1, 2])
def test_a_compiled_step_of_samples_has_few_shapes(together):
    def shapes(kernel):
        execution = Execution(
            "cuda", "bf16", True, 40, "none", Kernels(shapes=kernel), Mesh(), TIMEOUT, False
        )
        found = set()
        for count in range(together, 130, together):
            ids = np.zeros((count, 2), np.int64)
            (part,) = parts_of(Batch(ids, ids, None), execution, together)
            last = (len(part.batch.labels) - 1) % 40 + 1
            assert part.batch.supervised == 2 * count and last % together == 0
            assert len(part.batch.labels) - count < last / 3
            found.add(last)
        return found

    assert len(shapes("portable")) == 40 // together
    assert len(shapes("bucketed")) == {1: 11, 2: 9}[together]


def test_rows_that_fill_a_bucket_change_no_loss_and_no_gradient(space, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **options: None)
    write_jsonl("data.jsonl", sentences(40, words=(8, 9)))
    space.write(tokens_per_step=None, samples_per_step=5, micro_batch=8, compile=True, eval="off")
    trainer = space.trainer()
    engine = trainer.engine
    batch = trainer.job.batches()[1].rows([0, 1, 2, 3, 4])
    rows = []
    trainer.model.embedding.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    found = results(engine, batch) | {"rows": engine.row_losses(batch)}
    engine.execute_as(replace(engine.execution, kernels=Kernels()))
    assert_close_results(found, results(engine, batch) | {"rows": engine.row_losses(batch)}, 1e-5)
    assert rows == [6, 6, 5, 5]


@pytest.mark.parametrize("kernel", ["auto", slow("portable")])
def test_tf32_is_on_for_a_steps_products_and_no_longer(kernel):
    def note(*tensors):
        return tensors[0].dtype, tensors[0].ndim, torch.backends.cuda.matmul.allow_tf32

    model = {"hidden_size": 32, "layers": 1, "mixer": "deltanet", "vocab_size": 320}
    with meta_gpu():
        job = planned(*sized(model, 16), "optimizer=sgd", f"kernels.fp32_products={kernel}")
        with Calls(*PRODUCTS, note=note) as calls:
            job.step()
    # DeltaNet's are stacks. The one plain product sums the figures of each source.
    in_fp32 = {(ndim, is_on) for dtype, ndim, is_on in calls.noted if dtype == torch.float32}
    assert in_fp32 == {(3, kernel == "auto"), (2, False)}
    assert not torch.backends.cuda.matmul.allow_tf32


def outline(*settings, devices=1, card="h100"):
    return outlined(lehr.load_run(None, "model=1m", "compile=true", *settings, data="."), devices, card)


def chosen(run, spec, plan, hardware):
    return to_plain(untried_kernels(run, spec, hardware, run.mesh))


USUAL = {"head": "aligned", "projections": "joined", "residual": "bf16", "casts": "once"}


@pytest.mark.parametrize(
    ("settings", "where", "changes"),
    [
        ([], {}, {}),
        (["compile=false", "recompute=full"], {}, {"residual": None, "casts": None}),
        (["precision=fp32"], {}, {"residual": None, "casts": None, "fp32_products": "tf32"}),
        (["precision=fp32", "model=moe-20m"], {}, {"residual": None, "casts": None}),
        (["precision=fp32"], {"card": "t4"}, {"residual": None, "casts": None}),
        ([], {"card": "t4"}, {"residual": None}),
        (["model.pattern=[mamba, deltanet, attention]"], {}, {"residual": None, "fp32_products": "tf32"}),
        (["parallel.shard=2"], {"devices": 2}, {"projections": None, "casts": None}),
        (["kernels.projections=portable"], {}, {"projections": "portable"}),
        (["device=cpu"], {"card": None}, dict.fromkeys(USUAL)),
    ],
)
def test_a_new_run_takes_the_kernels_that_pay(settings, where, changes):
    assert chosen(*outline(*settings, **where)) == {key: x for key, x in (USUAL | changes).items() if x}


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [({}, dict.fromkeys(USUAL, "portable") | {"casts": "once"}), (USUAL, USUAL)],
    ids=["before there were any", "with them"],
)
def test_a_begun_run_keeps_the_kernels_that_round_otherwise(recorded, expected):
    run, spec, plan, hardware = outline()
    record = SimpleNamespace(hardware=hardware.name, asked=run, run=replace(run, kernels=Kernels(**recorded)))
    assert chosen(fill_execution(run, spec, plan, hardware, record), spec, plan, hardware) == expected


def test_a_plan_counts_narrow_tables_once_a_step():
    def figures(residual):
        settings = ("model.vocab_size=4096", "parallel.shard=2", "micro_batch=1")
        phase = ("phases.0={steps: 9, seq_len: 64}", "tokens_per_step=512")
        run, spec, plan, hardware = outline(*settings, *phase, f"kernels.residual={residual}", devices=2)
        option = option_of(run, spec, plan, hardware)
        return spec, option.sent["shard"], estimates.peak_memory(run, spec, plan, hardware)

    spec, wide_sent, wide = figures("portable")
    _, narrow_sent, narrow = figures("bf16")
    ends = sum(part.size for name, part in spec.parameters().items() if not name.startswith("blocks."))
    assert wide.gathered - narrow.gathered == 2 * ends
    assert wide_sent - narrow_sent == ends  # of two bytes, half come from the other rank
