"""A layer describes itself once, and what lehr does not know is an error."""

from dataclasses import dataclass, replace

import pytest

from lehr import Refusal
from lehr.config.mesh import Mesh
from lehr.config.model import Model
from lehr.config.sharding import Sharding
from lehr.distributed.splitting import SPLITTERS
from lehr.model import Transformer
from lehr.model.transformer import MODULES
from lehr.spec.block import FEED_FORWARDS, MIXERS, BlockSpec
from lehr.spec.mlp import FeedForwardSpec
from tests.support.models import TINY

KINDS = [{"mixer": name} for name in MIXERS] + [{"ffn": name} for name in FEED_FORWARDS]


@pytest.mark.parametrize("keys", KINDS, ids=str)
def test_a_kind_is_in_every_table_and_its_keys_give_it_back(keys):
    block = BlockSpec.from_keys(keys, 64)
    assert keys.items() <= block.stated().items()
    assert BlockSpec.from_keys(block.stated(), 64) == block
    for layer in block.layers.values():
        assert type(layer) in MODULES and type(layer) in SPLITTERS


def test_a_layer_without_a_module_is_not_taken_for_a_like_one():
    @dataclass(frozen=True)
    class Other(FeedForwardSpec):
        pass

    spec = Model(**TINY).spec(50)
    with pytest.raises(KeyError, match="Other"):
        Transformer(spec.with_blocks([replace(spec.block(0), ffn=Other(8))]))


@pytest.mark.parametrize("model", [Model(hidden_size=32, layers=1, mixer="other"), Model(module="other")])
def test_an_unknown_layer_has_no_parameters_to_guess(model):
    with pytest.raises(Refusal, match="`other` is not lehr's own"):
        model.spec(50).parameters()


def test_an_unknown_parameter_has_no_shard():
    spec = Model(**TINY).spec(50)
    with pytest.raises(KeyError, match="other"):
        Sharding(Mesh(tensor=2), spec, spec.parameters(), 8).shard("blocks.0.ffn.other.weight", 0)
