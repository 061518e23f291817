"""Tiny models of transformers with the settings in published.yaml."""

import json
from pathlib import Path

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.inputs import BYTES

_CONFIGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
PUBLISHED = _CONFIGS["text"]
MULTIMODAL = _CONFIGS["multimodal"]


def write_config(name, **changes):
    file = Path("hf/config.json")
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((PUBLISHED | MULTIMODAL)[name] | changes))
    return file


def save_published(name, **changes):
    """In `hf`, with random weights and the config as it was published."""
    write_config(name, **changes)
    auto = AutoModelForImageTextToText if name in MULTIMODAL else AutoModelForCausalLM
    config = AutoConfig.from_pretrained("hf")
    model = auto.from_config(config, attn_implementation="eager").eval()  # sdpa has no cap on the scores
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained("hf")
    BYTES.save(Path("hf"))
    write_config(name, **changes)
    return model
