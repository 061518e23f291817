"""The delta rule against a plain loop, and Qwen3.5 against transformers."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close

from lehr.formats.hf_weights import read_weights
from lehr.kernels.delta_rule import delta_rule, plain_delta_rule
from lehr.saved import SavedModel
from tests.support.models import QWEN3_5, random_model
from tests.support.tensors import assert_close_gradients, assert_same_tensors, assert_twins
from tests.support.transformers_oracle import assert_equal_logits, load_strictly, save_theirs, stored

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("length", "key_heads", "decay", "isolate"),
    [(150, 2, 0.02, False), (131, 1, 0.3, True), (64, 2, 30.0, False), (1, 1, 0.3, False)],
)
def test_the_chunked_rule_equals_a_plain_loop(device, length, key_heads, decay, isolate):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    starts = torch.zeros(2, length, dtype=torch.bool) if isolate else None
    if isolate:
        starts[0, [0, 9, 10, 63, 64]] = starts[1, 100] = True
    q, k = F.normalize(torch.randn(2, 2, length, key_heads, 5), dim=-1)
    gates = -decay * torch.rand(2, length, 2), torch.rand(2, length, 2)

    def run(rule, device):
        def outputs(*inputs):
            arguments = (x if x is None else x.to(device) for x in (*inputs[:5], starts, inputs[5]))
            return torch.cat([part.flatten().cpu() for part in rule(*arguments)])

        return outputs

    inputs = [q, k, torch.randn(2, length, 2, 3), *gates, torch.randn(2, 2, 5, 3)]
    assert_twins(run(delta_rule, device), run(plain_delta_rule, "cpu"), inputs)


def test_logits_and_gradients_equal_transformerss():
    theirs = save_theirs("qwen3.5")
    ours, ids = SavedModel.open("hf").load("cpu").requires_grad_(), torch.randint(257, (2, 150))
    logits = ours.logits(ours(ids)), theirs(ids, use_cache=False).logits
    assert_close(*logits, rtol=0, atol=1e-4)
    for one in logits:
        F.cross_entropy(one.flatten(0, 1), ids.roll(1).flatten()).backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    theirs.save_pretrained("gradients")
    assert_close_gradients(ours, dict(read_weights(Path("gradients"), ours.spec)))


def test_the_keys_size_the_mixer():
    mixer = (
        random_model(**QWEN3_5 | {"key_heads": 1, "value_heads": 3, "key_dim": 5, "value_dim": 7})
        .blocks[0]
        .mixer
    )
    assert [len(linear.weight) for linear in (mixer.k, mixer.b, mixer.v)] == [5, 3, 21]


def test_an_isolated_document_is_as_if_alone():
    model, ids = random_model(**QWEN3_5), torch.randint(300, (1, 200))
    starts = torch.isin(torch.arange(200), torch.tensor([0, 50, 180]))[None]
    edited = torch.where(torch.arange(200) < 50, 7, ids)
    with torch.no_grad():
        packed = model(ids, starts)
        assert_close(packed[:, 50:180], model(ids[:, 50:180]), rtol=0, atol=1e-4)
        assert torch.equal(packed[:, 50:], model(edited, starts)[:, 50:])


def test_generation_equals_a_full_pass_from_a_state_of_constant_size():
    model, ids = random_model(**QWEN3_5), torch.randint(300, (1, 150))
    cache, sizes, parts = model.new_cache(), set(), []
    with torch.no_grad():
        for part in ids.split([2, 1, 70, 1, 1, 75], 1):
            parts.append(model(part, cache=cache))
            sizes.add(sum(x.untyped_storage().nbytes() for x in vars(cache.mixers[0]).values()))
        assert_close(torch.cat(parts, 1), model(ids), rtol=0, atol=1e-4)
    assert len(sizes) == 1


def test_a_new_hybrid_learns_resumes_and_loads_in_transformers(space):
    space.write(model=QWEN3_5, isolate_documents=True, phases=[{"steps": 12, "seq_len": 32}])
    weights = space.trainer().model.state_dict()
    assert not any(weights[f"{name}.weight"].any() for name in ("norm", "blocks.1.mixer.q_norm"))
    assert weights["blocks.0.mixer.out_norm.weight"].eq(1).all()
    space.train("output=unbroken")
    space.train("--stop-after", 5)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert space.column("loss")[-1] < 0.7 * space.column("loss")[0]
    theirs = load_strictly("out/final")
    assert type(theirs).__name__ == "Qwen3_5ForCausalLM"
    assert_equal_logits(SavedModel.open("out").load("cpu"), theirs)
    assert (
        "hermes has no `mixer: deltanet`"
        in space.lehr("export", "out", "h", "--format", "hermes", expect=2).err
    )
    assert (
        "`attention_gate: true`"
        in space.json("plan", "run.yaml", "model.attention_gate=false")["not_in_transformers"]
    )


def test_a_published_folder_gives_its_text_model_and_its_first_layers(space):
    save_theirs("qwen3.5")
    tensors, config = stored("hf"), json.loads(Path("hf/config.json").read_text())
    wrapped = {key.replace("model.", "model.language_model.", 1): value for key, value in tensors.items()}
    others = {"model.visual.pos_embed.weight": torch.ones(2), "mtp.norm.weight": torch.ones(2)}
    save_file(wrapped | others, "hf/model.safetensors")
    Path("hf/config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": config}))
    assert "2 tensors for images and drafts are left out" in space.lehr("export", "hf", "text").err
    assert_same_tensors(stored("text"), tensors)

    space.write(model={"base": "hf", "layers": 2}, tokenizer=None, lora=2)
    assert "model.layers: the weights of" in space.refusal()
    weights = space.trainer("init.surplus_layers=drop").model.state_dict()
    assert torch.equal(weights["blocks.1.ffn.up.weight"], tensors["model.layers.1.mlp.up_proj.weight"])
    space.train("init.surplus_layers=drop")
    assert load_strictly("out/final").config.layer_types == ["linear_attention", "full_attention"]


def test_in_bf16_it_trains_close_to_fp32(space, bf16_cpu):
    space.write(model=QWEN3_5, phases=[{"steps": 4, "seq_len": 32}])
    space.train("precision=bf16")
    space.train("precision=fp32", "output=exact")
    assert space.column("loss") == pytest.approx(space.column("loss", "exact"), rel=2e-2)


@pytest.mark.slow
def test_a_block_compiles_to_one_graph():
    model, ids = random_model(**QWEN3_5), torch.randint(300, (1, 130))
    starts, weights = (torch.arange(130) % 50 == 0)[None], list(model.blocks[0].parameters())
    expected = torch.autograd.grad(model(ids, starts).square().sum(), weights)
    model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    found = torch.autograd.grad(model(ids, starts).square().sum(), weights)
    assert_close(found, expected, rtol=1e-3, atol=1e-3)
