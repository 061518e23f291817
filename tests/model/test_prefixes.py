"""Documents as a tree against the same in rows."""

import pytest
import torch

from lehr.kernels.attention import attention, plain_attention
from lehr.kernels.masks import TreeMask
from lehr.kernels.native import library
from lehr.model.prefixes import PrefixTree, can_share_prefixes
from lehr.values import IGNORED
from tests.support.chats import chats, write_base
from tests.support.inputs import write_jsonl
from tests.support.models import HYBRID, random_model
from tests.support.tensors import assert_close_gradients, assert_twins

needs_compiler = pytest.mark.skipif(not library.can_build(), reason="needs Linux and g++")
SIZES = {"heads": 2, "kv_heads": 1, "head_dim": 32}


def branching_rows(rows, length):
    """Ids, starts and labels. With two ids, documents part at every depth, and some lie within others."""
    ids = torch.randint(2, (rows, length))
    starts = torch.rand(rows, length) < 0.1
    return ids, starts, torch.randint(300, ids.shape).where(torch.rand(ids.shape) < 0.3, IGNORED)


def test_a_tree_has_each_prefix_of_a_target_once():
    ids, starts, labels = branching_rows(4, 60)
    tree = PrefixTree.of(ids, starts, labels)
    sees = TreeMask(tree.ends).dense()[0, 0]
    found = [tuple(tree.ids[0, seen].tolist()) for seen in sees]
    expected = set()
    for row, place in (labels != IGNORED).nonzero().tolist():
        start = max([0, *starts[row, : place + 1].nonzero().flatten().tolist()])
        prefix = tuple(ids[row, start : place + 1].tolist())
        assert found[tree.places[row, place]] == prefix
        expected |= {prefix[: end + 1] for end in range(len(prefix))}
    assert sorted(found) == sorted(expected)
    assert tree.positions[0].tolist() == [len(prefix) - 1 for prefix in found]


@needs_compiler
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("rows", "length", "is_packed"), [(1, 9, False), (6, 70, True), (3, 75, False)])
def test_the_native_attention_over_a_tree(dtype, tolerance, rows, length, is_packed):
    ids, starts, labels = branching_rows(rows, length)
    ids[:, : length // 2] = 0
    mask = TreeMask(PrefixTree.of(ids, starts if is_packed else None, labels, multiple=3).ends)

    def fast(*inputs):
        with library.using():
            return attention(*(x.to(dtype) for x in inputs), mask)

    inputs = [torch.randn(1, heads, len(mask.ends), 32) for heads in (4, 2, 2)]
    assert_twins(fast, lambda *inputs: plain_attention(*inputs, mask.dense()), inputs, tolerance)


@pytest.mark.parametrize("sizes", [{}, {"qk_norm": True, "position_table": 40, "rope_share": 0.5}])
def test_a_model_gives_the_states_and_gradients_of_its_rows(sizes):
    model = random_model(**SIZES, **sizes)
    assert can_share_prefixes(model.spec, 40)
    ids, starts, labels = branching_rows(3, 40)
    is_target = labels != IGNORED
    expected = model(ids, starts)[is_target]
    weights = torch.randn_like(expected)
    expected.backward(weights)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    found = model.forward_tree(PrefixTree.of(ids, starts, labels, multiple=8))[is_target]
    found.backward(weights)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert_close_gradients(model, gradients)


@pytest.mark.parametrize(
    "sizes", [HYBRID, {"experts": 4}, {"dropout": 0.1}, {"window": 39}, {"attention_cap": 5}, {"head_dim": 8}]
)
def test_what_forbids_sharing(sizes):
    assert not can_share_prefixes(random_model(**SIZES | sizes).spec, 40)


@needs_compiler
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), pytest.param("bf16", 3e-2, marks=pytest.mark.slow)]
)
def test_shared_prefixes_change_only_the_rounding(space, bf16_cpu, monkeypatch, precision, tolerance):
    write_base(template="chatml", **SIZES)
    write_jsonl(space.path / "data.jsonl", chats(40))
    run = {"model": "base", "tokenizer": None, "lora": {"rank": 4, "base": "bf16"}, "precision": precision}
    steps = {"tokens_per_step": None, "samples_per_step": 6, "phases": [{"steps": 3, "seq_len": 128}]}
    space.write(**run, **steps, kernels={"cpu": "native"}, eval="off", report=None)
    trees = []
    make = PrefixTree.of
    monkeypatch.setattr(PrefixTree, "of", lambda *rows: trees.append(make(*rows)) or trees[-1])
    space.train("output=rows", "kernels.prefixes=portable")
    assert not trees
    space.train("output=unbroken")
    assert trees
    space.train("--stop-after", 2)
    space.train()
    space.assert_same_run("out", "unbroken")
    space.train("output=small", "micro_batch=1", "recompute=selective")
    for output in ("unbroken", "small"):
        for key in ("loss", "grad_norm"):
            assert space.column(key, output) == pytest.approx(space.column(key, "rows"), rel=tolerance)


def test_a_run_without_the_key_is_not_told_of_an_edit(space):
    space.write(phases=[{"steps": 1, "seq_len": 16}], eval="off", report=None)
    space.train()
    assert "prefixes" not in space.lehr("plan", "run.yaml").err
