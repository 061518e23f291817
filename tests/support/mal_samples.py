"""MAL texts that between them say all that the language can."""

import json
from pathlib import Path

from safetensors.torch import save_file

from lehr.compat.hermes.definition import read_definition
from tests.support import hermes_oracle

HYBRID = """
ffn narrow { hidden_dim: 24 }
block recall { ssm: { state_dim: 4 conv_kernel: 3 dt_rank: 3 } ffn: narrow }
block attend { attention: { num_heads: 4 num_kv_heads: 2 qk_norm: true } ffn: narrow }
model mixed-up { max_seq_len: 64 hidden_size: 16 num_layers: 3 pattern: [recall, attend]
                 embeddings { tie_weights: true } }
"""
CLASSIC = """
model classic {
    d_model: 24 depth: 2 context_length: 64
    block: {
        attention: { n_heads: 3 bias: true window_size: 4
                     position_encoding: rope { base: 50 rope_scaling: 2.5 } }
        ffn: { intermediate_size: 20 activation: gelu gate: false bias: true }
        norm: layernorm { norm_eps: 1e-2 }
    }
    embeddings { scale: 3 } output { bias: true norm: rmsnorm { } }
}
"""
ODD = """
block bare { attention: { num_heads: 6 kv_heads: 1 causal: false window_size: 2 position_encoding: none }
             ffn: { activation: relu } norm: none residual: false }
block late { attention: { num_heads: 3 qk_norm: true bias: true } ffn: { activation: gelu_tanh }
             norm: layernorm { } norm_position: post }
block still { ssm: { d_conv: 1 expand: 1 } ffn: { activation: silu } norm_position: post }
model odd { embed_dim: 18 n_layers: 4 pattern: [bare, late, still,]
            embeddings { tie_weights: true } output { bias: true } }
"""
DROPPING = """
model dropping { hidden_size: 16 num_layers: 2 embeddings { dropout: 0.1 }
                 block: { attention: { num_heads: 2 dropout: 0.2 } ffn: { dropout: 0.3 } dropout: 0.15 } }
"""
ALL = {"hybrid": HYBRID, "classic": CLASSIC, "odd": ODD, "dropping": DROPPING}


def write_mal(text, name="model.mal"):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return Path(name)


def as_hermes_writes(text, folder="theirs", vocab_size=257):
    """A folder with a config.json and random weights, which are also returned."""
    config = json.loads(json.dumps(read_definition(write_mal(text)))) | {"vocab_size": vocab_size}
    weights = hermes_oracle.random_weights(config)
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, Path(folder, "weights.safetensors"), {"producer": "burn"})
    return config, weights
