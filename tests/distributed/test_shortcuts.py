"""The shortcuts of a GPU's step on a mesh, where the tables travel in bf16."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp

from lehr import hardware
from tests.support import ranks
from tests.support.matrix import in_full_matrix
from tests.support.models import TINY

pytestmark = [ranks.needs_ranks, pytest.mark.slow]

KERNELS = {"projections": "joined", "residual": "bf16"}
USUAL = {
    "precision": "bf16",
    "kernels": KERNELS,
    "micro_batch": 1,
    "lr": 1e-3,
    "eval": {"tokens": 64, "holdout": "5%"},
}
USUAL |= {"phases": [{"steps": 3, "seq_len": 32}], "report": {"tensorboard": False, "sample_tokens": 0}}
UNTIED = TINY | {"tie_embeddings": False, "head_bias": True, "attention_bias": True, "position_table": 32}


def note_gathered_tables(vocab_size, rank):
    hardware.cpu_has_bf16 = lambda: True
    gather = fsdp.foreach_all_gather
    types = []

    def noting(parameters, *arguments, **keywords):
        result = gather(parameters, *arguments, **keywords)
        if any(each._orig_size[0] == vocab_size for each in parameters):
            types.append(str(result.all_gather_output.dtype))
            ranks.note(rank, types=types)
        return result

    fsdp.foreach_all_gather = noting


@pytest.mark.parametrize(
    ("residual", "dtype"), [("bf16", torch.bfloat16), in_full_matrix("portable", torch.float32)]
)
def test_the_tables_are_gathered_once_a_step_in_the_streams_type(space, bf16_cpu, residual, dtype):
    space.write(**USUAL | {"eval": "off"}, model=TINY | {"vocab_size": 322})
    space.train("output=one", f"kernels.residual={residual}")
    ranks.train("shard=2", f"kernels.residual={residual}", plant=partial(note_gathered_tables, 322))
    assert ranks.notes() == [{"types": [str(dtype)] * 3}] * 2
    for key in ("loss", "grad_norm"):
        assert space.column(key) == pytest.approx(space.column(key, "one"), rel=3e-3)
    assert {weight.dtype for weight in space.weights().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        in_full_matrix("shard=2 tensor=2", UNTIED),
        in_full_matrix("replicate=2 pipeline=2", TINY),
        in_full_matrix("pipeline=2 context=2", UNTIED),
        in_full_matrix("replicate=2", TINY),
    ],
)
def test_a_layout_with_shortcuts_trains_what_one_process_trains(space, bf16_cpu, layout, model):
    space.write(**USUAL, model=model)
    space.train("output=one")
    ranks.train(layout, plant=partial(note_gathered_tables, 0))
    for key, tolerance in {"loss": 3e-3, "eval_loss": 3e-3, "grad_norm": 2e-2}.items():
        found, expected = ([x for x in space.column(key, output) if x] for output in ("out", "one"))
        assert found and found == pytest.approx(expected, rel=tolerance)
