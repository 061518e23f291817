"""Tiny models of each kind."""

import torch

from lehr.config.document import Document
from lehr.config.model import Model
from lehr.config.schema import build
from lehr.model import Transformer

TINY = {"hidden_size": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_size": 64}
HYBRID = TINY | {"pattern": ["mamba", "attention"], "state_size": 4}
MAMBA = TINY | {"mixer": "mamba", "heads": None, "kv_heads": None, "ffn_size": 0}
QWEN3_5 = TINY | {"pattern": ["deltanet", "attention"], "norm": "rms_offset", "qk_norm": True}
QWEN3_5 |= {"attention_gate": True, "rope_share": 0.5, "key_heads": 2, "value_heads": 4, "key_dim": 6}


def random_model(**sizes):
    """With no zero or unit weights, behind which a fault could hide."""
    model = Transformer(build(Model, TINY | {"vocab_size": 300} | sizes, (), Document()).spec())
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 1.0 if weight.ndim == 1 else 0.0, 0.2)
    return model
