"""A program may change a built model's values. Anything else would train one model and save another."""

import pytest
import torch
from torch import nn

import lehr

CHANGES = {
    "blocks.0.ffn": lambda model: setattr(model.blocks[0], "ffn", nn.Identity()),
    "blocks.1.mixer.q": lambda model: setattr(model.blocks[1].mixer, "q", nn.Linear(32, 32, bias=False)),
    "blocks.0.gain": lambda model: setattr(model.blocks[0], "gain", nn.Parameter(torch.ones(1))),
    "norm.weight": lambda model: setattr(model.norm, "weight", nn.Parameter(torch.ones(32))),
    "embedding.weight": lambda model: model.embedding.requires_grad_(False),
    "blocks.1.ffn.activation": lambda model: setattr(model.blocks[1].ffn, "activation", "relu"),
    "norm": lambda model: setattr(model.norm, "forward", torch.tanh),
    "blocks.1": lambda model: model.blocks.pop(1),
    "blocks.0.scale": lambda model: model.blocks[0].register_buffer("scale", torch.ones(1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_refused_before_anything_is_written(space, name):
    trainer = space.trainer()
    CHANGES[name](trainer.model)
    with pytest.raises(lehr.Refusal, match=f"`{name}` .* after it was built.*`plugins=`"):
        trainer.train()
    assert not (space.path / "out").exists()


@pytest.mark.parametrize("step", [3, 8])
def test_a_change_by_a_callback_is_neither_trained_nor_saved(space, step):
    class Surgeon(lehr.Callback):
        def on_step(self, trainer, metrics):
            if metrics["step"] == step:
                CHANGES["blocks.1.ffn.activation"](trainer.model)

    with pytest.raises(lehr.Refusal, match="after it was built"):
        space.trainer(callbacks=[Surgeon()]).train()
    assert space.steps_logged() == step
    assert not list(space.path.glob("out/**/*.safetensors"))


def test_new_values_and_watching_hooks_are_fine(space):
    trainer = space.trainer("lr=1e-12")
    calls = []
    trainer.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    trainer.model.norm.weight.data = torch.full((32,), 3.0)
    trainer.train()
    assert len(calls) > 8
    torch.testing.assert_close(space.weights()["model.norm.weight"], torch.full((32,), 3.0))
