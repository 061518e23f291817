"""Adapters that peft makes and loads, to hold lehr's against."""

import warnings
from pathlib import Path

import pytest
import torch
import transformers

from lehr.kernels.nf4 import bitsandbytes
from lehr.saved import SavedModel
from tests.support.general_models import SETTINGS, save_general
from tests.support.inputs import BYTES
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


def import_peft():
    bitsandbytes()  # first, as its import by another library would ask the hub for a kernel
    return pytest.importorskip("peft")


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


def save_wide(family, **changes):
    """In `hf`, with rows of whole blocks of NF4, as every published model has them."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 257}
    sizes |= {"n_inner": 128, "n_positions": 64} if family == "GPT2" else {"intermediate_size": 128}
    tokens = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**sizes | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained("hf")
    BYTES.save(Path("hf"))


def load_in_four_bits(dtype=torch.float32, **settings):
    bitsandbytes()
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    return load_base(dtype=dtype, quantization_config=transformers.BitsAndBytesConfig(**settings))


def load_base(folder="hf", rows=None, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(folder, attn_implementation="eager", **options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # with which bitsandbytes would round to bf16
            layer.support_avx512bf16_for_cpu = False
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def load_with_peft(folder, base):
    """Every tensor of the file has its place, and none is missing."""
    peft = import_peft()
    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(base, folder)
        report = peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, "cpu"))
    assert not report.unexpected_keys, report.unexpected_keys
    assert not [key for key in report.missing_keys if "lora_" in key], report.missing_keys
    return model.eval()


def save_with_peft(folder="adapter", base=None, saving=None, **settings):
    """With random values in all that it trains."""
    peft = import_peft()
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
