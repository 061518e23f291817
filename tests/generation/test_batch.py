"""Many answers at once against full forward passes, one token at a time."""

import shutil
from dataclasses import replace

import pytest
import torch

from lehr import Refusal
from lehr.config.document import Document
from lehr.config.model import Model
from lehr.config.optimizer import Lora
from lehr.config.run import Kernels
from lehr.config.schema import build
from lehr.generation import Sampling, generate_batch, pooled
from lehr.generation.keyed import answer_key, draw
from lehr.kernels import decoding
from lehr.kernels.native import library
from lehr.model import Transformer
from lehr.model.custom import CustomModel
from lehr.model.describe import described
from lehr.model.frozen import hold_frozen
from lehr.model.lora import add_adapters
from lehr.plugins import Plugins
from lehr.saved import SavedModel
from lehr.spec import decoding as limits
from lehr.spec.custom import CustomMixerSpec
from lehr.spec.module import ModuleSpec
from tests.support.general_models import SETTINGS, save_general
from tests.support.matrix import IS_FULL
from tests.support.models import HYBRID, QWEN3_5, TINY, random_model
from tests.support.plugin import Gpt, RunningMean

needs_native = pytest.mark.skipif(
    not (library.IS_SUPPORTED and shutil.which("g++")), reason="needs Linux and g++"
)

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [3], [5, 6, 7, 20], [9, 4]]
SAMPLING = Sampling(max_tokens=6, temperature=0.9, seed=3)
VOCABULARY = 250
STOPS = range(0, VOCABULARY, 7)
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.7], "long_factor": [1.5, 2.0, 5.0, 9.0]}
KINDS = {
    "bigrams": {"bigram_table": 101, "head_dim": 32},
    "llama": {},
    "windows and caps": {"pattern": [{"window": 3}, {"attention_cap": 2.0}], "logit_cap": 5.0},
    "learned positions": {"positions": "none", "position_table": 9, "norm": "layer", "head_bias": True},
    "longrope": {"rope_scaling": {"kind": "longrope", "factor": 4, "original_context": 5, **FACTORS}},
    "mamba": HYBRID,
    "deltanet": QWEN3_5,
    "mixture": {"experts": 4, "active_experts": 2},
}
WIDE_HEADS = {"head_dim": 32, "heads": 5, "kv_heads": 1, "ffn_size": 42}
NATIVE_KINDS = {
    "llama": WIDE_HEADS,
    "qwen": WIDE_HEADS
    | {"qk_norm": True, "attention_bias": True, "rope_share": 0.5, "heads": 4, "kv_heads": 2},
    "windows and caps": WIDE_HEADS | KINDS["windows and caps"],
    "gated hybrid": QWEN3_5 | WIDE_HEADS,
}


def answers_of(model, prompts=PROMPTS, sampling=SAMPLING, **options):
    options = {"group": 2, "stop_ids": STOPS, "vocab_size": VOCABULARY} | options
    return generate_batch(model, prompts, sampling, **options)


def ids_of(answers):
    return [[answer.ids for answer in group] for group in answers]


@torch.no_grad()
def assert_as_full_passes(model, answers, prompts=PROMPTS, tolerance=2e-4):
    """Each token is the draw from its own pass over all before it, unless the tolerance is that of bf16."""
    positions = model.spec.position_table or 99
    for key, (prompt, group) in enumerate(zip(prompts, answers, strict=True)):
        for sample, answer in enumerate(group):
            rows = (torch.tensor([prompt + answer.ids[:place]]) for place in range(len(answer.ids)))
            logits = torch.stack([model.logits(model(row)[0, -1])[:VOCABULARY].float() for row in rows])
            expected = torch.distributions.Categorical(logits=logits / SAMPLING.temperature)
            found = torch.tensor([answer.log_probabilities, answer.entropies])
            wanted = torch.stack([expected.log_prob(torch.tensor(answer.ids)), expected.entropy()])
            torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)
            if tolerance < 0.01:
                keys = [answer_key(SAMPLING.seed, key, sample)] * len(logits)
                assert draw(logits, SAMPLING, keys, range(len(logits))).tokens.tolist() == answer.ids
            assert not set(answer.ids[:-1]) & set(STOPS)
            assert answer.stopped == (answer.ids[-1] in STOPS)
            assert answer.stopped or len(answer.ids) == min(SAMPLING.max_tokens, positions - len(prompt) + 1)


def adapted(model, base):
    matrices = {name: base for name, part in model.spec.parameters().items() if part.role == "hidden"}
    hold_frozen(model, model.spec.parameters(), matrices)
    add_adapters(model, Lora(rank=3, alpha=6))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_gives_the_answers_of_full_passes(kind):
    model = random_model(**KINDS[kind])
    assert_as_full_passes(model, answers_of(model))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_copied"), [("llama", False), ("mamba", True), ("mixture", True)])
def test_adapters_on_nf4_give_the_answers_of_full_passes(kind, is_copied, monkeypatch):
    if not is_copied:
        monkeypatch.setattr(limits, "MOST_COPIED", 0)
    model = adapted(random_model(**KINDS[kind]), "nf4")
    assert_as_full_passes(model, answers_of(model, PROMPTS[:2]), PROMPTS[:2])


@pytest.mark.slow  # they must be built
@needs_native
@pytest.mark.parametrize("kind", NATIVE_KINDS)
def test_the_native_kernels_give_the_answers_of_full_passes(kind, monkeypatch):
    called = set()
    call = decoding.call
    monkeypatch.setattr(decoding, "call", lambda name, *rest: called.add(name) or call(name, *rest))
    model = random_model(**NATIVE_KINDS[kind])
    model = adapted(model, "bf16") if kind == "llama" else model
    model.kernels = Kernels(cpu="native")
    prompts = [list(range(1, 36)), *PROMPTS[1:]]
    assert_as_full_passes(model, answers_of(model, prompts, group=3), prompts)
    attends = "attend_to_pool" if "hybrid" in kind else "decode_block"
    assert called == {"pack", "packed_product", "weigh_logits", attends}


@pytest.mark.parametrize(
    "kernels", ["portable", pytest.param("native", marks=[needs_native, pytest.mark.slow])]
)
def test_in_bf16_the_answers_repeat_and_are_near_those_of_full_passes(kernels):
    model = adapted(random_model(**WIDE_HEADS), "nf4")
    model.kernels = Kernels(cpu=kernels)
    before = {name: (type(layer), dict(layer._modules)) for name, layer in model.named_modules()}
    with torch.autocast("cpu", torch.bfloat16):
        answers = answers_of(model)
        assert answers == answers_of(model)
    assert_as_full_passes(model, answers, tolerance=0.25)
    assert before == {name: (type(layer), dict(layer._modules)) for name, layer in model.named_modules()}


@pytest.mark.parametrize("kind", ["mamba", pytest.param("longrope", marks=pytest.mark.slow)])
def test_an_answer_depends_on_its_key_and_not_on_the_room_or_its_neighbours(kind, monkeypatch):
    model = random_model(**KINDS[kind])
    together = ids_of(answers_of(model, group=3))
    assert ids_of(answers_of(model, PROMPTS[:1:-1], keys=[3, 2], group=3)) == together[:1:-1]
    assert ids_of(answers_of(model, sampling=replace(SAMPLING, seed=4), group=3)) != together
    monkeypatch.setattr(pooled, "READ_TOKENS", 4)
    for rows, tokens in [(8, 99), (2, 99), (8, 25)]:
        monkeypatch.setattr(limits.DecodingRoom, "rows", rows)
        monkeypatch.setattr(limits.DecodingRoom, "tokens", tokens)
        assert ids_of(answers_of(model, group=3)) == together


def test_a_prompt_is_read_once_and_a_finished_answer_never_again(monkeypatch):
    model = random_model(**WIDE_HEADS)
    embedded = []
    model.embedding.register_forward_hook(lambda layer, ids, output: embedded.append(ids[0].shape))
    answers = [answer for group in answers_of(model, group=5) for answer in group]
    assert len({len(answer.ids) for answer in answers}) > 2
    assert embedded[0] == (1, sum(map(len, PROMPTS)) - 3)  # two begin alike
    assert sum(rows for rows, _ in embedded[1:]) == sum(len(answer.ids) - 1 for answer in answers)

    monkeypatch.setattr(limits, "MOST_ROWS", 3)
    embedded.clear()
    answers_of(model, group=5)
    assert max(rows for rows, _ in embedded) == 3


def test_answers_end_at_the_longest_row_or_where_the_caller_says():
    model = random_model()
    bounded = answers_of(model, stop_ids=(), max_length=7, group=1)
    assert [(len(answer.ids), answer.stopped) for (answer,) in bounded] == [(n, False) for n in (0, 6, 3, 5)]
    ended = answers_of(model, stop_ids=(), is_finished=lambda ids: len(ids) == 2, group=1)
    assert [(len(answer.ids), answer.stopped) for (answer,) in ended] == [(2, True)] * 4
    assert answers_of(model, []) == []


def test_damaged_weights_and_a_prompt_beyond_the_positions_are_refused():
    with pytest.raises(Refusal, match="has 10 tokens, and the model 9 positions"):
        answers_of(random_model(**KINDS["learned positions"]), [[1] * 10])
    model = random_model()
    model.norm.weight.data[0] = torch.nan
    with pytest.raises(Refusal, match="damaged or have diverged"):
        answers_of(model, sampling=replace(SAMPLING, top_p=0.5))


def test_a_mixer_of_a_plugin_beside_lehrs_own_gives_the_answers_of_full_passes():
    plugins = Plugins.of({"mean": RunningMean})
    settings = TINY | {"vocab_size": 300, "layers": 3, "pattern": ["attention", "mean", "mamba"]}
    model = Transformer(described(build(Model, settings, (), Document()).spec(), plugins), plugins=plugins)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 1.0 if weight.ndim == 1 else 0.0, 0.2)
    assert_as_full_passes(model, answers_of(model))


def test_a_plain_module_gives_the_answers_of_full_passes():
    model = CustomModel(ModuleSpec.around(CustomMixerSpec("gpt", weights=()), 257, 16), Gpt(257).eval())
    assert_as_full_passes(model, answers_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SETTINGS if IS_FULL else ["vaultgemma", "lfm2", "rwkv"])
def test_a_model_of_transformers_gives_the_answers_of_full_passes(model_type, space):
    save_general(model_type)
    model = SavedModel.open("hf").load("cpu")
    assert_as_full_passes(model, answers_of(model))


@pytest.mark.slow
def test_greedy_answers_are_those_of_transformers(space):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.MistralConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, sliding_window=4, **sizes
    )
    theirs = transformers.MistralForCausalLM(config).eval()
    for weight in theirs.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained("hf")
    ids = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in PROMPTS])
    expected = theirs.generate(
        ids, attention_mask=ids > 0, max_new_tokens=12, eos_token_id=None, pad_token_id=0
    )
    answers = answers_of(SavedModel.open("hf").load("cpu"), PROMPTS, Sampling(12, 0), group=1, stop_ids=())
    assert [answer.ids for (answer,) in answers] == expected[:, 7:].tolist()
