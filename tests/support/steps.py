"""One step's loss and gradients, and the products that it took."""

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lehr.engine.engine import NEXT_TOKEN


def results(engine, batch):
    loss = engine.accumulate(batch, batch.supervised, NEXT_TOKEN, 1).loss
    return {"loss": loss} | {name: weight.grad for name, weight in engine.optimizer.parameters.items()}


def assert_close_results(found, expected, tolerance):
    """Of each tensor's largest value."""
    for name, value in expected.items():
        assert_close(found[name], value, rtol=0, atol=tolerance * value.abs().max().item(), msg=name)


def disturb(model):
    """Zeros would hide a fault."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.05 * torch.randn_like(weight)


class Calls(TorchDispatchMode):
    """What `note` makes of the arguments, for each call of the operators with these names."""

    def __init__(self, *names, note=lambda *arguments: arguments):
        super().__init__()
        self.noted = []
        self._names = names
        self._note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in self._names:
            self.noted.append(self._note(*args))
        return function(*args, **kwargs or {})
