"""A whole model: a stack of GRUs, which knows nothing of lehr.

python examples/model.py TEXTS [key=value ...]
lehr train --data TEXTS --plugin examples/model.py model=Recurrent
"""

import sys

from torch import nn

import lehr


class Recurrent(nn.Module):
    """It gets `vocab_size` and `module_options`, and maps [rows, length] ids to logits."""

    def __init__(self, vocab_size, width=128, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, layers, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, vocab_size)

    def hidden_states(self, ids):
        """Optional. With this and a linear `head`, lehr's fused loss never holds all the logits."""
        hidden, _ = self.gru(self.embedding(ids))
        return self.dropout(hidden)

    def forward(self, ids):
        return self.head(self.hidden_states(ids))


if __name__ == "__main__":
    settings = {
        "output": "runs/model",
        "model": {"module": "Recurrent", "module_options": {"layers": 1}},
        "phases": [{"steps": 100}],
    }
    run = lehr.load_run(settings, *sys.argv[2:], data=sys.argv[1])
    lehr.train(run, plugins={"Recurrent": Recurrent})
