"""8-bit and offloaded state on a mesh is that of one process, wherever the cuts fall."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lehr
from lehr.checkpoint.checkpoint import OPTIMIZER, Checkpoint
from lehr.model.seeding import seed_of
from tests.support import ranks
from tests.support.general_models import save_general
from tests.support.ranks import Launch, needs_ranks

pytestmark = [needs_ranks, pytest.mark.slow]

# Tensor parallelism cuts the 301 columns within a block, and FSDP cuts the odd experts' 130 likewise.
DENSE = {"hidden_size": 24, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_size": 301, "vocab_size": 263}
MODELS = {
    "dense": DENSE,
    "mixture": DENSE
    | {"hidden_size": 21, "head_dim": 4, "experts": 2, "active_experts": 1, "expert_size": 130},
    "general": "hf",
}
USUAL = {"phases": [{"steps": 4, "seq_len": 16}], "tokens_per_step": 80, "micro_batch": 1, "eval": "off"}
USUAL |= {"lr": 1e-3, "report": {"tensorboard": False, "sample_tokens": 0}, "checkpoint": {"every": 2}}


def train(*overrides, stop_after=None):
    """On made-up gradients: the rounding in real ones tips some codes over, and would hide a small fault."""
    trainer = lehr.Trainer(lehr.load_run("run.yaml", *overrides))
    optimizer = trainer.engine.optimizer
    step = optimizer.step

    def step_on_made_up(rate, loss):
        for name, weight in optimizer.parameters.items():
            generator = torch.Generator().manual_seed(seed_of(f"{name}/{trainer.step}"))
            whole = torch.randn(trainer.job.setup.parameters[name].shape, generator=generator)
            weight.grad = whole[trainer.engine.placement.shards.get(name, ())].contiguous()
        return step(rate, loss)

    optimizer.step = step_on_made_up
    trainer.train(stop_after)
    return optimizer.state()


def train_each(layouts, rank):
    """The second layout takes up the checkpoint of the first, which offloads its state."""
    train(*ranks.overrides_of(layouts[0]), "optimizer.offload=true", stop_after=2)
    train(*ranks.overrides_of(layouts[1]))


def state_of(output, like):
    """Put together from its parts."""
    state = {key: torch.empty_like(x) for key, x in like.items()}
    Checkpoint(Path(output, "checkpoints/step-4")).load(OPTIMIZER, state)
    return state


@pytest.mark.parametrize(
    ("model", "optimizer", "layouts"),
    [
        ("dense", "muon", ["tensor=2", "shard=2"]),
        ("dense", "adamw", ["pipeline=2", "tensor=2"]),
        ("mixture", "muon", ["expert=2 context=2", "expert=2 tensor=2"]),
        ("general", "adamw", ["shard=2", "replicate=2"]),
    ],
    ids=str,
)
def test_8bit_state_moves_between_layouts(space, model, optimizer, layouts):
    if model == "general":
        save_general("gpt_neox")
    space.write(**USUAL, model=MODELS[model], optimizer={"name": optimizer, "state": "8bit", "clip": 0.1})
    expected = train("output=one")
    Launch(ranks.size_of(layouts[0]), plant=partial(train_each, layouts)).finish()
    ranks.assert_agree(space, "out", "one")

    for key, found in state_of("out", expected).items():
        if key.endswith("_codes"):
            apart = (found.int() - expected[key].int()).abs()  # the norm's rounding may tip a code over
            assert apart.max() <= 1 and apart.sum() <= 2 + 0.002 * apart.numel(), key
        else:
            assert_close(found, expected[key], rtol=1e-4, atol=1e-8)
