"""Frozen weights in 16 bits and in NF4 on many devices, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import lehr
from tests.support import ranks
from tests.support.general_models import save_general
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = needs_ranks
slow = partial(pytest.param, marks=pytest.mark.slow)

# Two tensor ranks part the feed-forward layer between blocks, and the attention's output within one.
WHOLE_BLOCKS = {"hidden_size": 64, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_size": 128}
# No row ends with a block, and the feed-forward layer's last block is short.
ODD = {"hidden_size": 24, "layers": 2, "heads": 6, "kv_heads": 3, "ffn_size": 37, "vocab_size": 263}
ODD |= {"pattern": ["mamba", "attention"], "state_size": 3, "ffn_bias": True, "tie_embeddings": False}
MIXTURE = {"hidden_size": 24, "layers": 2, "heads": 2, "experts": 4, "active_experts": 2, "expert_size": 21}
MIXTURE |= {"shared_expert_size": 16}
MODELS = {"whole blocks": WHOLE_BLOCKS, "odd": ODD, "mixture": MIXTURE}
BRIEF = {"phases": [{"steps": 3, "seq_len": 17}], "tokens_per_step": 5 * 17, "micro_batch": 2, "lr": 3e-3}
BRIEF |= {"eval": {"tokens": 34, "holdout": "5%"}, "report": {"tensorboard": False, "sample_tokens": 0}}


def write(space, model, base, **settings):
    """A run that adapts a model with random weights."""
    if model in MODELS:
        space.write(**BRIEF, model=MODELS[model], output="hf")
        trainer = space.trainer()
        for weight in trainer.model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        trainer.train()
    else:
        save_general(model)
    lora = {"rank": 3, "base": base, "tables": "bf16" if base == "nf4" else base}
    adamw = {"name": "adamw", "eps": 1e-6}
    space.write(**BRIEF | settings, model="hf", tokenizer=None, lora=lora, optimizer=adamw)


@pytest.mark.parametrize(
    ("model", "base", "layout"),
    [
        slow("whole blocks", "nf4", "shard=2 tensor=2"),
        slow("odd", "nf4", "tensor=2 pipeline=2"),
        slow("odd", "bf16", "replicate=2 context=2"),
        slow("mixture", "nf4", "shard=3"),
        slow("mixture", "fp16", "replicate=2 expert=2"),
        slow("ernie4_5_moe", "nf4", "shard=2"),
    ],
)
def test_a_layout_trains_and_exports_as_one_process_does(space, model, base, layout):
    write(space, model, base)
    space.train("output=one")
    ranks.train(layout)
    assert_agree(space, "out", "one")


@pytest.mark.slow
def test_a_checkpoint_with_nf4_has_the_same_values_on_any_layout(space):
    write(space, "whole blocks", "nf4", checkpoint={"self_contained": True})
    space.train("output=one")
    ranks.train("tensor=2", "--stop-after", 1)
    ranks.train("shard=3")
    assert_agree(space, "out", "one")
    found, expected = (space.trainer(f"output={name}").job.folder.checkpoint(3) for name in ("out", "one"))
    stored = expected.tensors("model.safetensors")
    names = [
        f"blocks.1.{layer}.weight_{part}"
        for layer in ("ffn.down", "mixer.out")
        for part in ("codes", "scales")
    ]
    wanted = {name: stored.whole(name) for name in names}
    read = {name: torch.empty_like(x) for name, x in wanted.items()}
    found.load("model.safetensors", read)
    assert_same_tensors(read, wanted)


def _measure(rank):
    trainer = lehr.Trainer(lehr.load_run("run.yaml", "parallel.shard=2"))
    gathered = []

    def recording(gather, output, *rest, **options):
        gathered.append(output.nbytes)
        return gather(output, *rest, **options)

    for name in {"all_gather_into_tensor", "all_gather_single"} & vars(dist).keys():  # by torch's version
        setattr(dist, name, partial(recording, getattr(dist, name)))
    trainer.train_step()
    held = sum(x.untyped_storage().nbytes() for x in trainer.engine.weights().values())
    ranks.note(rank, held=held, gathered=sorted(set(gathered)))
    trainer.close()


@pytest.mark.slow
def test_shards_are_held_and_gathered_in_their_small_form(space):
    write(space, "whole blocks", "nf4", precision="fp16")
    weights = space.trainer("output=one").engine.weights()
    matrices = {name: x.nbytes for name, x in weights.items() if x.ndim > 1}
    block = sum(size for name, size in matrices.items() if name.startswith("blocks.0."))
    ranks.Launch(2, plant=_measure).finish()
    for note in ranks.notes():
        assert note["held"] < 0.55 * sum(x.nbytes for x in weights.values())
        assert note["gathered"] == pytest.approx(sorted([block, matrices["embedding.weight"]]), rel=0.1)
