import pytest
import torch
from torch.testing import assert_close

from lehr.config import PRESETS
from lehr.config.model import Model
from lehr.config.presets import FAST_PRESETS, HERMES_PRESETS
from lehr.formats.gguf.fit import architecture_for
from lehr.formats.hf_config import mismatch, to_config
from lehr.kernels.head_loss import IGNORED, plain_head_loss
from lehr.model import Transformer, initialise
from tests.support.models import HYBRID, MAMBA, TINY, random_model

KINDS = {
    "llama": {},
    "qk_norm": {"qk_norm": True},
    "window": {"window": 5, "rope_scaling": 2, "norm": "layer", "norm_position": "post"},
    "hybrid": HYBRID,
    "bigrams": {"bigram_table": 101},
    "mamba": MAMBA | {"mamba_norms": True, "conv_size": 1},
    "capped": {"attention_cap": 1.5, "attention_scale": 0.6, "pattern": [{"window": 5}, {"window": 0}]},
    "yarn": {"rope_scaling": {"kind": "yarn", "factor": 4, "original_context": 8, "query_growth": 0.5}},
}


@pytest.mark.parametrize(
    "model", [*map(Model, PRESETS | FAST_PRESETS | HERMES_PRESETS), Model(**TINY, qk_norm=True, head_dim=16)]
)
def test_the_spec_lists_what_the_model_has(model):
    spec = model.spec()
    with torch.device("meta"):
        built = {name: tuple(weight.shape) for name, weight in Transformer(spec).named_parameters()}
    assert built == {name: parameter.shape for name, parameter in spec.parameters().items()}


def test_presets_have_their_known_sizes():
    counts = {name: Model(name).spec().parameter_count for name in PRESETS}
    assert (counts["5m"], counts["100m"], counts["8b"]) == (5_245_184, 99_144_320, 8_030_261_248)
    for name, count in counts.items():
        assert count == pytest.approx(float(name[:-1]) * {"m": 1e6, "b": 1e9}[name[-1]], rel=0.15)
    assert round(Model("100m").spec().flops_per_token(2048) / 1e6) == 847


@pytest.mark.parametrize("name", FAST_PRESETS)
def test_a_fast_preset_has_no_more_arithmetic_than_its_namesake_and_a_stock_architecture(name):
    fast = Model(name).spec()
    namesake = Model(name.removeprefix("fast-")).spec()
    assert fast.vocab_size == namesake.vocab_size
    least_share = 0.7 if name == "fast-5m" else 0.97
    assert fast.flops_per_token(256) > least_share * namesake.flops_per_token(256)
    for seq_len in (256, 2048, 32_768):
        assert fast.flops_per_token(seq_len) <= namesake.flops_per_token(seq_len)
    assert bool(fast.bigram_table) == (name == "fast-5m")
    stock = Model(name, bigram_table=0).spec()
    assert mismatch(stock) is None
    assert to_config(stock, 2048)["model_type"] == "qwen3_5_text"
    assert architecture_for(stock, 2048).name == "qwen35"


def test_initial_weights_depend_on_seed_and_name_alone():
    def weights(seed, layers):
        model = Transformer(Model(**TINY | {"layers": layers}).spec(50))
        initialise(model, seed)
        return model.state_dict()

    shallow, deep, other = weights(1, 1), weights(1, 3), weights(2, 1)
    assert all(torch.equal(weight, deep[name]) for name, weight in shallow.items())
    assert not torch.equal(shallow["embedding.weight"], other["embedding.weight"])
    assert not torch.equal(deep["blocks.0.mixer.k.weight"], deep["blocks.0.mixer.v.weight"])


@pytest.mark.parametrize("kind", KINDS)
def test_cached_decoding_equals_a_full_pass(kind):
    model, ids = random_model(**KINDS[kind]), torch.randint(300, (2, 40))
    cache = model.new_cache()
    with torch.no_grad():
        parts = [model(part, cache=cache) for part in ids.split([3, 1, 1, 7, *[1] * 28], dim=1)]
        assert_close(torch.cat(parts, 1), model(ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("bf16", "length"), [(False, 30), (True, 30), (True, 270)])  # each attention path
@pytest.mark.parametrize("kind", ["llama", "window", "hybrid", "capped", "bigrams"])
def test_isolated_documents_do_not_see_each_other(bf16, length, kind):
    model, ids = random_model(**KINDS[kind]), torch.randint(300, (1, length))
    starts = torch.zeros(1, length, dtype=torch.bool)
    starts[0, [0, 9, 20]] = True
    edited = ids.clone()
    edited[0, 9:20] = torch.randint(300, (11,))
    others = [*range(9), *range(20, length)]
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        assert torch.equal(model(ids, starts)[0, others], model(edited, starts)[0, others])
        assert not torch.equal(model(ids)[0, others], model(edited)[0, others])


@pytest.mark.parametrize("kind", KINDS)
def test_packed_loss_equals_unpacked_loss(kind):
    model, documents = random_model(**KINDS[kind]), [torch.randint(300, (1, n)) for n in (5, 1, 2, 67, 9)]
    labels = [torch.cat([ids[:, 1:], torch.tensor([[IGNORED]])], 1) for ids in documents]
    starts = torch.cat([torch.arange(ids.shape[1])[None] == 0 for ids in documents], 1)
    packed = plain_head_loss(model(torch.cat(documents, 1), starts), model.head_weight, torch.cat(labels, 1))
    alone = (
        plain_head_loss(model(ids), model.head_weight, y) for ids, y in zip(documents, labels, strict=True)
    )
    assert_close(packed, sum(alone))


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    ("sizes", "kinds"),
    [({}, 1), pytest.param(HYBRID | {"dropout": 0.1, "attention_dropout": 0.1}, 2, marks=pytest.mark.slow)],
)
def test_equal_blocks_share_one_unbroken_graph(isolate, sizes, kinds):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    model = random_model(**sizes | {"layers": 4, "qk_norm": True})
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True, dynamic=False)
    for _ in range(2):
        starts = torch.rand(2, 8) < 0.3 if isolate else None
        model(torch.randint(300, (2, 8)), starts, keys=torch.randint(99, (2,))).sum().backward()
    assert len(graphs) == kinds
