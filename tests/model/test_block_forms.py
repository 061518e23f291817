"""Norms on a layer's output, and the scales and caps of attention, the residual stream and the logits."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from lehr.config.model import Model, differences
from lehr.config.schema import to_plain
from lehr.kernels import attention as kernels
from lehr.kernels.head_loss import plain_head_loss
from lehr.kernels.native import library
from lehr.model import Transformer, initialise
from tests.support.models import TINY, random_model
from tests.support.plain_training import PlainModel
from tests.support.tensors import assert_close_gradients, largest_tensor

FORMS = {
    "norm_position": "sandwich",
    "qk_norm_across_heads": True,
    "attention_scale": 0.6,
    "attention_cap": 1.5,
    "residual_scale": 0.4,
    "logit_scale": 0.7,
    "logit_cap": 2.0,
}


@pytest.mark.parametrize(
    ("settings", "is_native"),
    [
        (FORMS, False),
        (FORMS | {"norm_position": "output", "window": 5}, False),
        (FORMS | {"norm_position": "post", "attention_cap": 0, "causal": False}, False),
        pytest.param(
            FORMS | {"attention_cap": 0, "head_dim": 32},
            True,
            marks=[pytest.mark.slow, pytest.mark.skipif(not library.IS_SUPPORTED, reason="needs Linux")],
        ),
    ],
)
def test_logits_and_gradients_equal_a_plain_models(monkeypatch, settings, is_native):
    monkeypatch.setattr(kernels, "UNFUSED_QUERIES", 8)
    model = random_model(**settings)
    weights = {name: weight.detach().clone().requires_grad_() for name, weight in model.named_parameters()}
    ids = torch.randint(300, (21,))
    outer = torch.randn(21, 300)
    expected = PlainModel({"model": TINY | {"vocab_size": 300} | settings}, weights).logits(ids)
    expected.backward(outer)
    with library.using() if is_native else nullcontext():
        found = model.logits(model(ids[None]))[0]
        found.backward(outer)
    assert_close(found, expected, rtol=0, atol=1e-4)
    assert_close_gradients(model, {name: weight.grad for name, weight in weights.items()})


def test_attention_with_dropout_is_capped_too():
    model = random_model(**FORMS, attention_dropout=1e-9)
    ids = torch.randint(300, (2, 21))
    assert_close(model(ids, keys=torch.arange(2)), model(ids), rtol=0, atol=1e-4)


def test_capped_attention_keeps_no_scores(monkeypatch):
    monkeypatch.setattr(kernels, "UNFUSED_QUERIES", 32)
    model = random_model(layers=1, attention_cap=1.5)
    length = 512
    kept = []
    with largest_tensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            hidden = model(torch.randint(300, (1, length)))
        hidden.sum().backward()
    assert largest.size <= TINY["heads"] * 32 * length
    assert sum(kept) < TINY["heads"] * length**2


@pytest.mark.parametrize("key", FORMS)
def test_a_form_is_a_difference_and_is_stated_only_where_it_is_used(key):
    usual = Model(**TINY, window=5, qk_norm=True).spec()
    spec = Model(**TINY, window=5, qk_norm=True, **{key: FORMS[key]}).spec()
    assert list(differences(spec, usual)) == list(differences(usual, spec)) == [key]
    assert Model.of(spec).spec() == spec
    assert FORMS.keys() & to_plain(Model.of(usual)).keys() == {"norm_position"}


def test_the_usual_scale_is_the_same_model_when_it_is_written_out():
    assert Model(**TINY, attention_scale=1 / 8**0.5).spec() == Model(**TINY).spec()


@pytest.mark.parametrize("norm", ["rms", "rms_offset", "layer"])
@pytest.mark.parametrize("position", ["output", "sandwich"])
def test_new_weights_before_an_output_norm_get_moderate_gradients(position, norm):
    model = Transformer(Model(**TINY, norm_position=position, norm=norm, tie_embeddings=False).spec(50))
    initialise(model, seed=0)
    ids, labels = torch.randint(50, (2, 4, 32))
    (plain_head_loss(model(ids), model.head_weight, labels) / labels.numel()).backward()
    sizes = [weight.grad.norm() for weight in model.parameters()]
    assert min(sizes) > 0
    assert max(sizes) < 5
