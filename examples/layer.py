"""A layer in lehr's own model: a gated causal convolution as the mixer of every other block.

python examples/layer.py TEXTS [key=value ...]
lehr train --data TEXTS --plugin examples/layer.py model=1m 'model.pattern=[ShortConvolution, attention]'
"""

import sys

import torch.nn.functional as F
from torch import nn

import lehr


class ShortConvolution(nn.Module):
    """It gets the model's width and `mixer_options`, and maps [rows, length, width] to the same shape."""

    def __init__(self, hidden_size, taps=3):
        super().__init__()
        self.project = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.convolution = nn.Conv1d(hidden_size, hidden_size, taps, groups=hidden_size)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)
        self.reach = taps - 1

    def forward(self, x):
        values, gate = self.project(x).chunk(2, -1)
        earlier = F.pad(values.mT, (self.reach, 0))  # on the left, so no position sees a later one
        return self.out(self.convolution(earlier).mT * F.silu(gate))


if __name__ == "__main__":
    pattern = [{"mixer": "ShortConvolution", "mixer_options": {"taps": 4}}, "attention"]
    settings = {
        "output": "runs/layer",
        "model": {"base": "1m", "pattern": pattern},
        "phases": [{"steps": 100}],
    }
    run = lehr.load_run(settings, *sys.argv[2:], data=sys.argv[1])
    lehr.train(run, plugins={"ShortConvolution": ShortConvolution})
