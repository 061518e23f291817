"""Adapters that peft makes and loads, to hold lehr's against."""

import warnings
from pathlib import Path

import torch
import transformers

from lehr.saved import SavedModel
from tests.support.general_models import SETTINGS, save_general
from tests.support.mixtures import MIXTURES, save_mixture
from tests.support.published import MULTIMODAL, PUBLISHED, save_published
from tests.support.transformers_oracle import assert_equal_logits, save_theirs

LENGTH = 12
# Two large steps move both factors of every adapter.
TUNING = {
    "model": "hf",
    "tokenizer": None,
    "eval": "off",
    "lora": {"rank": 2, "alpha": 3},
    "lr": {"peak": 0.05, "warmup": 0, "final": 1},
    "tokens_per_step": 32,
    "phases": [{"steps": 2, "seq_len": 16}],
    "report": {"sample_tokens": 0},
}


def save_base(name):
    """In `hf`."""
    if name in SETTINGS:
        save_general(name)
    elif name in MIXTURES:
        save_mixture(name)
    elif name in PUBLISHED | MULTIMODAL:
        save_published(name)
    else:
        save_theirs(name)


def load_base(folder="hf", rows=None, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(folder, attn_implementation="eager", **options)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def load_with_peft(folder, base):
    """Every tensor of the file has its place, and none is missing."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(base, folder)
        report = peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, "cpu"))
    assert not report.unexpected_keys
    assert not [key for key in report.missing_keys if "lora_" in key]
    return model.eval()


def save_with_peft(folder="adapter", base=None, saving=None, **settings):
    """With random values in all that it trains."""
    import peft

    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3} | settings)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base or load_base(), config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.15 * torch.randn_like(weight)
        model.save_pretrained(folder, **saving or {})
    return model


def assert_computes(reference, theirs):
    assert_equal_logits(SavedModel.open(str(reference)).load("cpu"), theirs, LENGTH)


def assert_exports(space, model="out", folder="adapter", base=None):
    """peft computes with the export what lehr does with the model, and so does lehr. Gives the notices."""
    notices = space.lehr("export", model, folder, "--format", "peft").err
    theirs = load_with_peft(folder, base or load_base())
    assert_computes(model, theirs)
    assert_computes(folder, theirs)
    assert Path(folder, "README.md").is_file()
    return notices
