"""YaRN and LongRoPE against transformers, and LongRoPE's switch in batches, packed rows and generation."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

from lehr.config import ModelSpec
from lehr.data.batch import Batch
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal
from lehr.formats.families import FAMILIES
from lehr.model.sequence import SequenceInfo
from lehr.values import IGNORED
from tests.support.models import random_model

SWITCH = 12
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 256}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.7], "long_factor": [1.5, 2.0, 5.0, 9.0]}
LONGROPE = {"rope_type": "longrope", ORIGINAL: SWITCH, **FACTORS}
OWN_LONGROPE = {"kind": "longrope", "factor": 4, "original_context": SWITCH, **FACTORS}


def config_of(model_type, rope, head_dim):
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": head_dim}
    rope = rope | {"rope_theta": 500.0}
    return sizes | {"model_type": model_type, "max_position_embeddings": 768, "rope_parameters": rope}


def their_rotation(config, length):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    return rotary(torch.zeros(1), torch.arange(length)[None])


def our_rotation(spec: ModelSpec, length):
    sequence = SequenceInfo.of(spec, torch.zeros(1, length))
    sin = sequence.sin.chunk(2, -1)[1]
    return sequence.cos[:, :, 0], torch.cat([sin, sin], -1)[:, :, 0]


@pytest.mark.parametrize(
    ("model_type", "rope", "head_dim"),
    [
        ("llama", YARN, 32),
        ("qwen2", YARN | {"factor": None}, 32),
        ("qwen3", YARN | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2}, 32),
        ("llama", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False}, 32),
        ("llama", YARN | {"mscale": 0.7, "beta_fast": 4, "beta_slow": 4, "truncate": False}, 32),
        ("llama", YARN | {ORIGINAL: 4}, 32),  # no frequency turns even once
        ("llama", YARN | {ORIGINAL: 2**30}, 32),  # and all of them many times
        ("llama", LONGROPE, 8),
        ("qwen3", LONGROPE | {"factor": 8.0}, 8),
        ("qwen2", LONGROPE | {"attention_factor": 1.2}, 8),
        ("qwen3_5_text", YARN | {"partial_rotary_factor": 0.5}, 32),
        ("qwen3_5_text", LONGROPE | {"partial_rotary_factor": 0.25}, 32),
    ],
)
def test_angles_equal_those_of_transformers_as_read_and_as_written(model_type, rope, head_dim):
    family = FAMILIES[model_type]
    config = config_of(model_type, rope, head_dim)
    if model_type == "qwen3_5_text":
        config["layer_types"] = ["full_attention"]
    spec = family.read(config, Path("config.json"))
    written = family.write(spec, context_length=64)
    assert family.read(written, Path("config.json")) == spec
    for length in (SWITCH, SWITCH + 1, 40):
        for theirs in (config, written):
            assert_close(our_rotation(spec, length), their_rotation(theirs, length), rtol=0, atol=1e-5)


def test_queries_grow_only_past_the_original_context():
    yarn = {"kind": "yarn", "factor": 4, "original_context": SWITCH}
    usual = random_model(layers=1, rope_scaling=yarn)
    growing = random_model(layers=1, rope_scaling=yarn | {"query_growth": 0.5})
    sharper = random_model(layers=1, rope_scaling=yarn, attention_scale=(1 + 0.5 * math.log(2)) / 8**0.5)
    growing.load_state_dict(usual.state_dict())
    sharper.load_state_dict(usual.state_dict())
    ids = torch.randint(300, (2, 2 * SWITCH))
    expected = torch.cat([usual(ids)[:, :SWITCH], sharper(ids)[:, SWITCH:]], 1)
    assert_close(growing(ids), expected, rtol=0, atol=1e-4)


@torch.no_grad()
def test_each_document_of_a_packed_row_switches_by_its_own_length():
    model = random_model(rope_scaling=OWN_LONGROPE)
    rows = [[SWITCH, SWITCH + 1, 3], [5, 23]]
    ids = torch.randint(300, (2, 28))
    starts = torch.stack([torch.cat([torch.arange(length) == 0 for length in row]) for row in rows])
    alone = [torch.cat([model(part) for part in ids[[n]].split(row, 1)], 1) for n, row in enumerate(rows)]
    assert_close(model(ids, starts), torch.cat(alone), rtol=0, atol=1e-4)


def test_padding_does_not_carry_a_scored_row_past_the_switch():
    scorer = Scorer.of(random_model(rope_scaling=OWN_LONGROPE), "fp32", micro_batch=3)
    lengths = np.array([SWITCH, SWITCH + 1, 20])
    ids = torch.randint(300, (3, 20)).numpy()
    labels = np.where(np.arange(20) < lengths[:, None], ids, IGNORED)
    alone = [Batch(ids[[n], :length], labels[[n], :length], None) for n, length in enumerate(lengths)]
    assert_close(scorer.row_losses(Batch(ids, labels, None)), torch.cat(list(map(scorer.row_losses, alone))))


@torch.no_grad()
@pytest.mark.parametrize("pieces", [[SWITCH - 1, 1, 1, 1], [5, 10, 2], [SWITCH + 1, 1]])
def test_decoding_across_the_switch_equals_a_full_pass(pieces):
    model = random_model(pattern=["mamba", {"rope_scaling": OWN_LONGROPE}])
    ids = torch.randint(300, (2, sum(pieces)))
    cache = model.new_cache()
    for piece in ids.split(pieces, 1):
        found = model(piece, cache=cache)
        assert_close(found, model(ids[:, : cache.length])[:, -piece.shape[1] :], rtol=0, atol=1e-4)
    assert cache.length == sum(pieces)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"rope_scaling": {"kind": "yarn", "factor": 4}}, "original_context: is needed with `kind: yarn`"),
        ({"rope_scaling": {"factor": 4, "beta_fast": 8}}, "beta_fast: has no effect without `kind: yarn`"),
        ({"rope_scaling": {"kind": "yarn", "original_context": 8, "beta_slow": 33}}, "below beta_slow"),
        ({"rope_scaling": {"kind": "yarn", "original_context": 8}, "rope_base": 1}, "rope_base: must be"),
        ({"rope_scaling": OWN_LONGROPE | {"original_context": 1}}, "original_context: must be above 1"),
        ({"rope_scaling": OWN_LONGROPE, "rope_share": 0.5}, "has 4 numbers, and RoPE turns 2 pairs"),
    ],
)
def test_a_scaling_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(Refusal, match=message):
        random_model(**sizes)
