"""A model that transformers computes is called only in ways that give what transformers gives."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from lehr.errors import Refusal
from lehr.model.general.describe import described_general
from lehr.saved import SavedModel
from tests.support.general_models import save_general
from tests.support.transformers_oracle import assert_equal_logits, edit_json

slow = pytest.mark.slow


@pytest.fixture
def patch_forward(monkeypatch):
    """Changes what a class of transformers returns, and forgets the trials made without that."""

    def patch(kind, change):
        forward = kind.forward
        monkeypatch.setattr(kind, "forward", lambda *given, **named: change(forward(*given, **named)))

    described_general.cache_clear()
    yield patch
    described_general.cache_clear()


def assert_documents_are_alone(ours, theirs):
    ids = torch.randint(3, 256, (2, 48))
    lengths = [(7, 30, 11), (48,)]
    starts = torch.zeros_like(ids, dtype=torch.bool)
    starts[0, [7, 37]] = True
    with torch.no_grad():
        alone = [
            theirs(part[None]).logits[0]
            for row, cut in zip(ids, lengths, strict=True)
            for part in row.split(cut)
        ]
        assert_close(ours.logits(ours(ids, starts)).flatten(0, 1), torch.cat(alone), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "packs", "has_cache"),
    [
        ("gpt_neox", True, True),
        pytest.param("opt", True, True, marks=slow),
        pytest.param("cohere", True, True, marks=slow),
        pytest.param("vaultgemma", True, True, marks=slow),
        pytest.param("mamba2", False, True, marks=slow),
        pytest.param("lfm2", False, True, marks=slow),
        pytest.param("bloom", False, True, marks=slow),
        pytest.param("roberta", False, True, marks=slow),
        pytest.param("ernie4_5_moe", True, True, marks=slow),
        pytest.param("llama4_text", False, True, marks=slow),
        pytest.param("openai-gpt", False, False, marks=slow),
    ],
)
def test_plain_packed_and_cached_calls_give_transformerss_logits(model_type, packs, has_cache):
    theirs = save_general(model_type)
    ours = SavedModel.open("hf").load("cpu")
    assert (ours.spec.fuses_head, ours.spec.packs, ours.spec.caching != "none") == (True, packs, has_cache)
    assert len(ours.own_blocks()) == 2
    assert_equal_logits(ours, theirs, length=48)
    assert_documents_are_alone(ours, theirs)

    ids = torch.randint(3, 256, (1, 30))
    cache = ours.new_cache()
    with torch.no_grad():
        found = torch.cat([ours.logits(ours(part, cache=cache)) for part in ids.split((22, 1, 7), 1)], 1)
        assert_close(found, theirs(ids).logits, rtol=0, atol=1e-4)


@slow
def test_the_cache_is_renewed_where_longrope_changes_its_frequencies():
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "original_max_position_embeddings": 16}
    theirs = save_general("cohere", rope_parameters={"rope_type": "longrope", "rope_theta": 50.0} | factors)
    ours = SavedModel.open("hf").load("cpu")
    ids = torch.randint(3, 256, (1, 20))
    cache = ours.new_cache()
    with torch.no_grad():
        ours(ids[:, :14], cache=cache)
        found = ours.logits(ours(ids[:, 14:], cache=cache))
        assert_close(found[:, -1], theirs(ids).logits[:, -1], rtol=0, atol=1e-4)


@slow
def test_a_cap_and_a_scale_are_found_although_the_logits_are_small():
    save_general("vaultgemma", "capped", final_logit_softcapping=500.0)
    save_general("cohere", "scaled")
    capped = SavedModel.open("capped").spec
    scaled = SavedModel.open("scaled").spec
    assert (capped.logit_scale, capped.logit_cap, scaled.logit_scale, scaled.logit_cap) == (1, 500, 0.25, 0)


@pytest.mark.parametrize("bend", [lambda x: x.clamp(max=40), lambda x: x + x.roll(1, -1) / 100])
def test_logits_that_the_fused_head_cannot_give_are_the_models_own(patch_forward, bend):
    patch_forward(transformers.GPTNeoXForCausalLM, lambda out: type(out)(logits=bend(out.logits)))
    theirs = save_general("gpt_neox")
    ours = SavedModel.open("hf").load("cpu")
    assert ours.head_weight is None
    assert_equal_logits(ours, theirs)


def test_a_leak_as_faint_as_rounding_rules_out_packing(patch_forward):
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    patch_forward(mlp, lambda x: x + 1e-7 * x.cumsum(1))
    save_general("gpt_neox")
    assert not SavedModel.open("hf").spec.packs


def test_layers_that_do_not_repeat_are_not_recomputed(patch_forward):
    seen = []

    def by_calls(x):
        seen.append(x)
        return x * (1 + (len(seen) - 1) % 2)  # a pass calls it twice, once in each layer

    patch_forward(transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP, by_calls)
    save_general("gpt_neox")
    assert SavedModel.open("hf").spec.block_names == ()


@slow
def test_a_wide_model_is_tried_with_narrow_matrices_and_loaded_whole():
    theirs = save_general("gpt_neox", hidden_size=160, intermediate_size=160)
    ours = SavedModel.open("hf").load("cpu")
    assert ours.spec.packs and ours.spec.fuses_head
    assert sum(part.role == "hidden" for part in ours.spec.parameters().values()) == 8
    assert_equal_logits(ours, theirs)


@slow
def test_a_model_that_is_not_causal_is_refused_even_with_weights_that_hide_it():
    model = save_general("roberta")
    for weight in model.parameters():
        weight.data.zero_()
    model.save_pretrained("hf")
    edit_json("hf/config.json", is_decoder=False)
    with pytest.raises(Refusal, match=r"`roberta` is not causal.*is_decoder"):
        SavedModel.open("hf")


@slow
@pytest.mark.parametrize(("model_type", "positions"), [("opt", 64), ("roberta", 62), ("gpt_neox", 0)])
def test_a_table_of_positions_limits_the_rows(model_type, positions):
    save_general(model_type)
    assert SavedModel.open("hf").spec.position_table == positions
