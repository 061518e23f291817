"""lehr against transformers, in both directions."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from lehr.data.tokenizer import Tokenizer
from lehr.formats import hf_weights
from lehr.generation import Sampling, generate, pick
from lehr.saved import SavedModel
from tests.support.downloads import download_or_skip
from tests.support.inputs import BYTES, EOS, sentences, write_jsonl
from tests.support.models import HYBRID, MAMBA, TINY, random_model
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import assert_equal_logits, load_strictly

VARIANTS = [
    {},
    {"tie_embeddings": False, "kv_heads": 4},
    {"qk_norm": True, "head_dim": 16, "rope_base": 77.0, "norm_eps": 0.01},
    {"attention_bias": True, "ffn_bias": True, "activation": "gelu_tanh", "rope_scaling": 4, "dropout": 0.1},
    {"window": 7, "activation": "relu"},
    {"qk_norm": True, "pattern": [{"window": 0}, {"window": 7}]},
    MAMBA,
    MAMBA | {"tie_embeddings": False, "conv_size": 2, "expand": 1, "dt_rank": 5, "norm_eps": 0.01},
    HYBRID | {"layers": 5, "mamba_norms": True, "positions": "none"},
]


def export_random(folder="hf", **sizes):
    model = random_model(vocab_size=257, **sizes)
    hf_weights.export(Path(folder), model.spec, model.state_dict(), BYTES, 64, {})
    return model


@pytest.mark.parametrize("sizes", VARIANTS)
def test_an_export_has_equal_logits_and_tokens(sizes):
    ours = export_random(**sizes)
    assert_equal_logits(ours, load_strictly("hf"))
    assert_same_tensors(SavedModel.open("hf").load("cpu").state_dict(), ours.state_dict())
    text = "größe  12 玻璃\n"
    assert AutoTokenizer.from_pretrained("hf")(text).input_ids == list(text.encode())


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (HYBRID, "JambaForCausalLM, has `mamba_norms: true` (here false), `positions: none` (here rope)"),
        (MAMBA | {"norm": "layer"}, "MambaForCausalLM, has `norm: rms` (here layer)"),
        (
            TINY | {"gated": False, "head_bias": True},
            "`head_bias: false` (here true), `gated: true` (here false)",
        ),
        (TINY | {"pattern": [{"window": 5}, {"window": 7}]}, "MistralForCausalLM, has `window: 5` (here 7)"),
    ],
)
def test_a_model_that_transformers_lacks_is_kept_in_lehrs_format(space, model, expected):
    space.write(model=model)
    assert expected in " ".join(space.train().out.split())
    assert expected in space.lehr("export", "out", "hf", expect=2).err
    space.lehr("export", "out/checkpoints/step-8", "own", "--format", "lehr")
    assert_same_tensors(SavedModel.open("own").load("cpu").state_dict(), space.weights())
    assert SavedModel.open("out/final").spec == SavedModel.open("out").spec


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "unheard_of"}, "`unheard_of`"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope scaling: dynamic"),
        ({"hidden_act": "mush"}, "found `mush`"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"intermediate_size": 8}, "config.json says"),
        ({"hidden_size": "wide"}, "config.json: hidden_size: expected a whole number"),
    ],
)
def test_a_model_that_would_load_wrongly_is_refused(space, change, expected):
    export_random()
    Path("hf/config.json").write_text(json.dumps(json.loads(Path("hf/config.json").read_text()) | change))
    assert expected in space.lehr("generate", "hf", expect=2).err


def test_pickled_weights_are_never_read(space):
    export_random()
    Path("hf/model.safetensors").rename("hf/pytorch_model.bin")
    assert "no pickled weights" in space.lehr("generate", "hf", expect=2).err


def test_any_checkpoint_exports_with_tokenizer_template_and_stops(space):
    Path("tok").mkdir()
    BYTES.save(Path("tok"))
    Path("tok/chat_template.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    Path("tok/generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 10]}))
    trainer = space.trainer("tokenizer=tok")
    trainer.train(stop_after=5)
    Path("out/checkpoints/step-5").rename("alone")
    space.lehr("export", "alone", "hf")
    theirs, tokenizer = load_strictly("hf"), AutoTokenizer.from_pretrained("hf")
    assert_equal_logits(trainer.model, theirs)
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert (theirs.generation_config.eos_token_id, tokenizer.eos_token_id) == ([EOS, 10], EOS)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<hi>"
    assert "is not empty" in space.lehr("export", "alone", "hf", expect=2).err


def test_a_model_trained_with_bos_gets_it_in_prompts(space):
    space.train("tokenizer={train: 300}", "separators=bos_eos")
    assert AutoTokenizer.from_pretrained("out/final")("the").input_ids[0] == 1
    assert Tokenizer.load(Path("out/final")).leading_ids == [1]


def test_training_starts_from_the_base_and_resumes_without_it(space):
    export_random()
    space.write(model={"base": "hf"}, tokenizer=None)
    space.train("output=still", "phases.0.steps=1", "lr={warmup: 1, start_at_zero: true}")
    assert_same_tensors(space.weights("still"), space.weights(".", "hf"))
    assert "model.layers: the weights" in space.refusal("model.layers=3")
    assert "gives other ids" in space.refusal("tokenizer={train: 280}")
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    Path("hf/model.safetensors").unlink()
    space.train()
    space.assert_same_run("out", "unbroken")
    assert json.loads(Path("out/final/config.json").read_text())["max_position_embeddings"] == 64


def test_eval_equals_the_loss_of_transformers(space):
    export_random()
    texts = sentences(9)
    write_jsonl("held.jsonl", [{"body": text} for text in texts])
    result = space.json("eval", "hf", "--data", "held.jsonl", "field=body", "--seq-len", 50)
    ids, theirs = (
        torch.tensor([token for text in texts for token in [*text.encode(), EOS]]),
        load_strictly("hf"),
    )
    nats = sum(
        torch.nn.functional.cross_entropy(theirs(inputs[None]).logits[0], targets, reduction="sum").item()
        for inputs, targets in zip(ids[:-1].split(50), ids[1:].split(50), strict=True)
    )
    assert result["loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(texts)), rel=1e-5)


def test_greedy_text_equals_that_of_transformers(space):
    export_random(tie_embeddings=False)
    ids = load_strictly("hf").generate(torch.tensor([list(b"the kiln")]), do_sample=False, max_new_tokens=40)
    expected = bytes(token for token in ids[0, 8:].tolist() if token != EOS).decode(errors="replace")
    command = ("generate", "hf", "--prompt", "the kiln", "--max-tokens", 40)
    assert space.json(*command, "--temperature", 0)["text"] == expected
    assert (
        space.json(*command, "--top-k", 1)["text"]
        == space.json(*command, "--top-p", 0.001)["text"]
        == expected
    )
    assert space.json(*command, "--seed", 1) == space.json(*command, "--seed", 1)
    assert space.json(*command, "--seed", 1)["text"] != space.json(*command, "--seed", 2)["text"]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(temperature=1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=1, top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(temperature=1, top_p=0.8), [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        (Sampling(temperature=0.5, top_k=2), [0, 0.8, 0, 0.2]),
    ],
)
def test_sampling_draws_from_the_right_distribution(sampling, expected):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    picks = torch.tensor([pick(logits, sampling, generator) for _ in range(3000)])
    assert (picks.bincount(minlength=4) / 3000).tolist() == pytest.approx(expected, abs=0.025)


def test_text_streams_in_whole_characters_and_stops_at_the_end_token(space):
    write_jsonl("data.jsonl", ["玻璃🔥!"] * 300)
    space.train("phases.0.steps=80", "eval=off")
    pieces = generate(SavedModel.open("out").load("cpu"), BYTES, "玻", Sampling(temperature=0))
    assert [piece for piece in pieces if piece] == ["璃", "🔥", "!"]


def test_models_are_described_without_weights(space):
    export_random()
    Path("hf/model.safetensors").unlink()
    assert space.json("model", "hf") == space.json("model", "hf/config.json")
    assert space.json("model", "hf")["layers"] == ["attention"] * TINY["layers"]
    assert space.json("model", "8B")["parameters"] == space.json("model")["presets"]["8b"]
    assert "Choose from: 1m" in space.lehr("model", "7b", expect=2).err


@pytest.mark.slow
def test_a_published_model_and_its_tokenizer_load_by_hub_id(space):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download_or_skip(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    ours, theirs = (
        SavedModel.open(name).load("cpu"),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    assert_close(ours.logits(ours(ids)), theirs(ids).logits, rtol=0, atol=2e-4)
    space.train(f"tokenizer={name}")
    exported, chat = AutoTokenizer.from_pretrained("out/final"), [{"role": "user", "content": "Hello, 123"}]
    assert exported.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
