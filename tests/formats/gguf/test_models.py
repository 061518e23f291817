"""llama.cpp computes what lehr does, in each architecture; what it would compute otherwise is refused."""

import pytest
import torch

from lehr import Refusal
from lehr.config.block_keys import BLOCK_KEYS
from lehr.config.document import Document
from lehr.config.model import TRAINING_KEYS, Model
from lehr.config.presets import MIXTURE_PRESETS, PRESETS
from lehr.config.schema import build
from lehr.formats.gguf.architectures import ARCHITECTURES, USUAL
from lehr.formats.gguf.fit import architecture_for
from lehr.saved import SavedModel
from tests.support.inputs import BYTES
from tests.support.llama_cpp import exported, needs_llama_cpp, saved_model, serving
from tests.support.models import MAMBA, QWEN3_5, TINY
from tests.support.published import PUBLISHED, save_published

UNTIED = {"tie_embeddings": False}
BIASES = {"attention_bias": True, "ffn_bias": True}
QWEN2 = {"attention_bias": True, "attention_out_bias": False}
YARN = {"kind": "yarn", "factor": 4, "original_context": 64}
LLAMA3 = {"kind": "llama3", "factor": 8, "original_context": 32, "low_freq_factor": 1, "high_freq_factor": 4}
GEMMA = {
    "norm": "rms_offset",
    "norm_position": "sandwich",
    "activation": "gelu_tanh",
    "embedding_scale": 32**0.5,
}
GPT2 = BIASES | {"norm": "layer", "positions": "none", "activation": "gelu_tanh", "gated": False}
GPT2 |= {"position_table": 256, "kv_heads": 4}
SCALES = {"embedding_scale": 3, "residual_scale": 0.5, "logit_scale": 0.7, "attention_scale": 0.2}
EXPERTS = {"experts": 4, "active_experts": 2, "expert_size": 24}
SOFTMAX = EXPERTS | {"router": "softmax"}
GATED_SHARED = {"shared_expert_size": 40, "shared_expert_gate": True}
JAMBA = {"pattern": ["mamba", "attention"], "positions": "none", "mamba_norms": True, "state_size": 4}
DELTANET = QWEN3_5 | {"key_dim": 8, "layers": 3}

# By architecture. Windows are shorter than the test's text.
MODELS = {
    "llama-tied": {},
    "llama-biases-wide-heads": UNTIED | BIASES | {"head_dim": 16, "vocab_size": 300, "norm": "rms_offset"},
    "llama-folded-scales": {"attention_scale": 0.2, "logit_scale": 0.7, "rope_scaling": 3, "window": 256},
    "llama-3": {"rope_scaling": LLAMA3, "rope_base": 500},
    "llama-own-yarn": {"rope_scaling": YARN | {"beta_fast": 4, "truncate": False}},
    "llama-mixtral": SOFTMAX,
    "qwen2-yarn": QWEN2 | {"rope_scaling": YARN | {"attention_factor": 1.4}},
    "qwen3-yarn": {"qk_norm": True, "head_dim": 16, "attention_scale": 0.4, "rope_scaling": YARN},
    "phi3-part-turned": {"rope_share": 0.5},
    "granite-no-positions": SCALES | BIASES | {"positions": "none"},
    "smollm3-untied": UNTIED | {"layers": 4, "pattern": [{}, {}, {}, {"positions": "none"}]},
    "gemma2-27b": GEMMA | {"layers": 45, "head_dim": 4, "attention_cap": 2, "logit_cap": 3, "window": 9},
    "gemma3-stretched": GEMMA
    | UNTIED
    | {"qk_norm": True, "pattern": [{"window": 9, "rope_base": 50}, {"rope_scaling": 8}]},
    "gemma3-all-windows": GEMMA | {"qk_norm": True, "window": 9, "logit_cap": 3},
    "olmo2-tied": {"norm_position": "output", "qk_norm_across_heads": True},
    "gpt2-tied": GPT2,
    "qwen3moe-wide-heads": SOFTMAX | {"qk_norm": True, "head_dim": 16},
    "qwen2moe-tied": SOFTMAX | QWEN2 | GATED_SHARED | {"router_norm": False},
    "olmoe-untied": SOFTMAX | UNTIED | {"qk_norm_across_heads": True, "kv_heads": 4, "router_norm": False},
    "granitemoe-shared": SOFTMAX | SCALES | {"shared_expert_size": 40},
    "glm4moe-lehr": EXPERTS,
    "glm4moe-dense-first": QWEN2
    | {
        "qk_norm": True,
        "rope_share": 0.5,
        "pattern": [{}, EXPERTS | {"shared_expert_size": 40, "router_scale": 2.5}],
    },
    "glm4moe-softmax": SOFTMAX | {"qk_norm": True, "router_norm": False},
    "step35-mistral": {"window": 9},
    "step35-mixed": {
        "qk_norm": True,
        "rope_share": 0.5,
        "pattern": [SOFTMAX | {"rope_scaling": YARN}, {"window": 9, "rope_base": 50}],
    },
    "step35-sparse": EXPERTS | {"window": 9},
    "mamba-tied": MAMBA,
    "jamba-dense": JAMBA,
    "jamba-sparse": JAMBA
    | {"pattern": [{"mixer": "mamba"}, SOFTMAX | {"expert_size": 64, "router_norm": False}]},
    "qwen35-grouped": DELTANET,
    "qwen35moe-untied": DELTANET | UNTIED | SOFTMAX | GATED_SHARED,
}
REFUSED = {
    "`activation: silu` (here relu)": {"activation": "relu"},
    "`causal: true` (here false)": {"causal": False},
    "`head_bias: false` (here true)": {"head_bias": True},
    "`attention_cap: 0` (here 5)": {"attention_cap": 5},
    "`window: 0` (here 9)": QWEN2 | {"window": 9},
    "`ffn_size: 64` (here 48 in layer 1)": {"pattern": [{}, {"ffn_size": 48}]},
    "`final_norm_eps: 1e-05` (here 0.01)": {"final_norm_eps": 0.01},
    "`rope_scaling: 1` (here llama3 by 8)": MODELS["olmo2-tied"] | {"rope_scaling": LLAMA3},
    "`experts: 4` (here 0 in layer 1)": {"pattern": [EXPERTS, {}]},
    "`tie_embeddings: true` (here false)": MODELS["gemma2-27b"] | UNTIED,
    "`positions: none` (here rope in layer 1)": JAMBA | {"positions": "rope"},
    "`value_dim: 8` (here 4)": DELTANET | {"value_dim": 4},
    "`mixer: deltanet` and `mixer: mamba`": MAMBA | {"mixer": None, "pattern": ["mamba", "deltanet"]},
    "`squared_relu`": {"ffn": "squared_relu"},
    "512 `experts`": {"experts": 513},
}


def spec_of(keys):
    return build(Model, TINY | keys, (), Document()).spec()


def assert_same_in_llama_cpp(saved, dtype="fp32", tolerance=5e-3):
    """After a text that is read at once, and after each of some further tokens."""
    ids = torch.randint(256, (44,)).tolist()
    model = saved.load("cpu")
    expected = model.logits(model(torch.tensor([ids])))[0, :, : BYTES.size].log_softmax(-1)
    with serving(exported(saved, dtype)) as server:
        found = [server.log_probabilities(ids[:length], BYTES.size) for length in range(41, 45)]
    assert expected.std(-1).min() > 0.1
    torch.testing.assert_close(torch.stack(found), expected[40:], rtol=0, atol=tolerance)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_lehrs_probabilities(name):
    tolerance = 0.1 if name == "gemma2-27b" else 5e-3  # llama.cpp's GELU is a table in fp16, in 45 layers
    assert_same_in_llama_cpp(saved_model(**MODELS[name]), tolerance=tolerance)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_them_too(name):
    save_published(name)
    assert_same_in_llama_cpp(SavedModel.open("hf"))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.05), ("bf16", 0.3), ("q8_0", 0.5), ("q4_0", 3)])
def test_narrow_types_run_beside_rows_that_are_no_whole_blocks(dtype, tolerance):
    assert_same_in_llama_cpp(saved_model(ffn_size=48), dtype, tolerance)


def test_each_architecture_is_chosen_for_a_model_that_llama_cpp_checks():
    chosen = {name: architecture_for(spec_of(keys), 256).name for name, keys in MODELS.items()}
    assert chosen == {name: name.partition("-")[0] for name in MODELS}
    checked_as_published = {"mistral3"}
    assert {*chosen.values(), *checked_as_published} == {architecture.name for architecture in ARCHITECTURES}


def test_every_preset_has_an_architecture():
    for name in PRESETS | MIXTURE_PRESETS:
        assert architecture_for(Model(name).spec(), 2048).name == ("llama" if name in PRESETS else "glm4moe")


def test_no_key_of_a_block_is_left_unjudged():
    """A new one must get a line in `USUAL`, unless every architecture that has its layer reads it."""
    sizes = "heads kv_heads head_dim ffn_size experts active_experts expert_size state_size conv_size dt_rank"
    sizes += " key_heads value_heads key_dim value_dim"
    others = "mixer norm_eps rope_base rope_scaling attention_scale mixer_options ffn_options"
    assert set(BLOCK_KEYS) - {*USUAL, *TRAINING_KEYS} == {*sizes.split(), *others.split()}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(reason):
    with pytest.raises(Refusal) as refusal:
        architecture_for(spec_of(REFUSED[reason]), 256)
    assert reason in str(refusal.value)
