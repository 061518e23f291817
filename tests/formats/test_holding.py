"""A model that does not fit in fp32 is scored and sampled in less memory, with the same results."""

import pytest
import torch

from lehr.formats import holding
from lehr.saved import SavedModel
from tests.support.chats import write_base


def held_bytes(model):
    return sum(weight.nbytes for weight in model.weights().values())


def logits(model):
    return model.logits(model(torch.arange(40)[None]))


def test_a_run_on_nf4_keeps_its_base_in_nf4_and_its_adapters_apart(space, monkeypatch):
    write_base(hidden_size=64)
    space.write(model="base", tokenizer=None, lora={"rank": 2, "base": "nf4"}, eval="off", lr=0.05)
    space.train("phases.0.steps=2", "export=bf16")
    whole = SavedModel.open("out").load("cpu")
    monkeypatch.setattr(holding, "WEIGHTS_SHARE", 0)
    small = SavedModel.open("out").load("cpu")
    assert held_bytes(small) < 0.5 * held_bytes(whole)
    torch.testing.assert_close(logits(small), logits(whole), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_any_other_model_is_held_in_16_bits_with_a_notice_if_that_rounds(space, monkeypatch, dtype):
    write_base()
    space.lehr("export", "base", "bf16", "--dtype", "bf16")
    space.lehr("export", "bf16", "fp32", "--dtype", "fp32")
    generate = ("--temperature", "0", "--max-tokens", "8")
    expected = space.lehr("generate", "bf16", *generate).out
    whole = SavedModel.open("bf16").load("cpu")
    monkeypatch.setattr(holding, "WEIGHTS_SHARE", 0)
    result = space.lehr("generate", dtype, *generate)
    assert result.out == expected
    assert ("rounded to bf16" in result.err) == (dtype == "fp32")
    small = SavedModel.open(dtype).load("cpu")
    assert held_bytes(small) < 0.55 * held_bytes(whole)
    torch.testing.assert_close(logits(small), logits(whole), atol=1e-4, rtol=1e-4)
