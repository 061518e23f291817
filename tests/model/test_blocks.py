"""Blocks other than a Llama's: their keys, their masks and their dropout."""

import random
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn.attention.flex_attention import create_mask

from lehr.config.model import Model
from lehr.config.run import Kernels
from lehr.engine.stage import Stage
from lehr.kernels import masks
from lehr.kernels.dropout import dropout, subkeys
from lehr.kernels.trials import fastest_attention
from lehr.model import Layout, Transformer, initialise
from lehr.resolve import resolver
from lehr.spec.attention import AttentionSpec
from tests.support.models import HYBRID, TINY, random_model

DROPOUTS = {"dropout": 0.1, "attention_dropout": 0.2, "ffn_dropout": 0.1, "embedding_dropout": 0.1}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (TINY | {"state_size": 8}, "model.state_size: has no effect, as no layer reads it"),
        (TINY | {"mixer": "mamba"}, "model.heads: has no effect"),
        (TINY | {"positions": "none", "rope_base": 5}, "model.rope_base: has no effect"),
        (TINY | {"pattern": [{"heads": 2}, {"heads": 2}]}, "model.heads: has no effect"),
        (
            TINY | {"pattern": ["attention", {"mixer": "mamba", "window": 3}]},
            "model.pattern.1.window: has no",
        ),
        (
            TINY | {"pattern": ["mamba", {"kv_heads": 3}]},
            "model.pattern.1.kv_heads: 3 kv_heads do not divide",
        ),
        (TINY | {"pattern": ["attention"] * 3}, "model.pattern: has 3 blocks for 2 layers"),
        (
            TINY | {"pattern": ["rwkv"]},
            "model.pattern.0.mixer: `rwkv` is not lehr's own. Choose from: attention, mamba",
        ),
        (
            TINY | {"pattern": ["mamab", "attention"]},
            "model.pattern.0.mixer: neither lehr nor a plugin has `mamab`. Did you mean",
        ),
        ({"expand": 3}, "model.expand: has no effect"),
    ],
)
def test_keys_that_do_not_fit_are_refused(space, model, expected):
    space.write(model=model)
    assert expected in space.refusal()


def test_a_pattern_goes_with_a_preset_or_a_chosen_size(space):
    for model in ({"base": "1m"}, {}):
        space.write(model=model | {"pattern": ["mamba", "attention"]})
        assert space.json("plan", "run.yaml")["layers"] == ["mamba", "attention", "mamba"]
    space.write(model={"pattern": ["mamba"] * 7 + ["attention"]})
    assert len(space.json("plan", "run.yaml")["layers"]) == 8


def test_blocks_without_a_residual_get_gradients():
    model = Transformer(Model(**TINY, residual=False).spec(50))
    initialise(model, 0)
    model(torch.randint(50, (2, 8))).sin().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_block_masks_equal_dense_ones(monkeypatch):
    monkeypatch.setattr(masks, "BLOCK", 4)
    rng = random.Random(0)
    for _ in range(30):
        length, spec = rng.randint(2, 30), Model(**TINY, window=rng.choice([0, 1, 4, 9])).spec()
        ids, starts = torch.zeros(2, length), torch.rand(2, length) < rng.choice([0, 0.1, 0.5])
        dense = Layout.of(spec, ids, starts).mask
        blocks = Layout.of(spec, ids, starts, kernels=Kernels(masked_attention="flex")).mask
        visited, whole = (torch.zeros(2, 1, 32, 32, dtype=torch.bool) for _ in range(2))
        lists = (
            (visited, blocks.kv_num_blocks, blocks.kv_indices),
            (whole, blocks.full_kv_num_blocks, blocks.full_kv_indices),
        )
        for marked, counts, indices in lists:
            for row, _, block in torch.ones_like(counts).nonzero().tolist():
                for index in indices[row, 0, block, : counts[row, 0, block]].tolist():
                    marked[row, 0, 4 * block : 4 * block + 4, 4 * index : 4 * index + 4] = True
        inside = create_mask(blocks.mask_mod, 2, 1, length, length, "cpu")
        assert not (visited & whole).any()
        assert torch.equal(whole[..., :length, :length] | (visited[..., :length, :length] & inside), dense)


def test_dropout_is_even_and_unrelated_between_places():
    keys, ones = torch.arange(8), torch.ones(8, 200, 256)
    kept = dropout(ones, 0.3, keys)
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert kept.mean().item() == pytest.approx(1, abs=0.005)
    for other in (*(kept.roll(1, axis) for axis in range(3)), dropout(ones, 0.3, subkeys(keys, -1))):
        assert abs(torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1]) < 0.006
    assert dropout(ones, 0.3, None) is ones


@pytest.mark.parametrize("key", DROPOUTS)
def test_dropout_acts_in_training_alone(key):
    model, ids, keys = (
        random_model(**{key: 0.2}),
        torch.randint(300, (1, 9)).expand(2, -1),
        torch.tensor([1, 2]),
    )
    plain = random_model()
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model(ids), plain(ids))
    assert not torch.allclose(*model(ids, keys=keys))


def test_dropout_follows_the_run_file_alone(space):
    space.write(model=HYBRID | DROPOUTS, isolate_documents=True)
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    space.train()
    space.assert_same_run("out", "unbroken")
    space.train("output=split", "micro_batch=1")
    assert space.column("loss", "split") == pytest.approx(space.column("loss"), rel=1e-5)


def test_a_hybrid_trains_in_bf16(space, bf16_cpu):
    space.write(model=HYBRID | {"norm": "layer", "head_bias": True, "window": 5})
    space.train("precision=bf16")
    space.train("precision=fp32", "output=exact")
    assert space.column("loss") != space.column("loss", "exact")
    assert space.column("loss") == pytest.approx(space.column("loss", "exact"), rel=1e-2)


@pytest.mark.slow
def test_a_compiled_hybrid_follows_the_eager_one(space):
    space.write(model=HYBRID | DROPOUTS, isolate_documents=True, precision="fp32")
    space.train("compile=false", "output=eager")
    assert "Note" not in space.train("compile=true").err
    assert space.column("loss") == pytest.approx(space.column("loss", "eager"), rel=1e-4)


def test_an_attention_kernel_that_fails_its_trial_is_not_chosen(caplog):
    mixers = [AttentionSpec(2, 1, 8)]  # a CPU has a flash kernel, and no cuDNN
    assert fastest_attention(["cudnn", "flash"], mixers, 260, "cpu") == "flash"
    assert not caplog.messages
    assert fastest_attention(["cudnn"], mixers, 260, "cpu") == "portable"
    assert len(caplog.messages) == 1


def test_a_failing_flex_attention_costs_one_notice_and_not_the_compiler(space, monkeypatch):
    monkeypatch.setattr(resolver, "choose_kernels", lambda *_: Kernels(masked_attention="flex"))
    monkeypatch.setattr(Stage, "use_compiler", lambda stage, compiles: None)
    space.write(isolate_documents=True, precision="fp32")
    notices = space.train("compile=true").err  # on a CPU, it has no backward pass
    assert notices.count("Note:") == notices.count("FlexAttention does not work here") == 1
    recorded = yaml.safe_load(Path("out/run.yaml").read_text())
    assert (recorded["compile"], recorded["kernels"]) == (True, {"masked_attention": "portable"})
    space.train("compile=false", "output=plain")
    space.assert_same_run("out", "plain")
