"""A user's file, as `--plugin` takes it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adafactor, RMSprop  # noqa: F401, offered by name

import lehr

PATH = __file__


def from_logits(forward, smoothing=0.0):
    logits = forward.logits().flatten(0, 1)
    total = F.cross_entropy(logits, forward.labels.flatten(), reduction="sum", label_smoothing=smoothing)
    return lehr.Loss(total, {"hits": (logits.argmax(1) == forward.labels.flatten()).sum()})


def log_sum_squared(forward):
    return forward.logits().logsumexp(-1).square()


def weight_size(forward):
    return (forward.model.blocks[0].ffn.up.weight * forward.hidden[0, 0]).sum()


class Pairs(lehr.Objective):
    """Prefers the first row of each pair to the second, so it is no sum over tokens."""

    rows_together = 2

    def count(self, batch):
        return int((batch.labels[::2] >= 0).any(1).sum())

    def loss(self, forward):
        first, second = forward.token_losses().mean(1).view(-1, 2).unbind(1)
        is_real = forward.mask[::2].any(1)
        return lehr.Loss((F.softplus(first - second) * is_real).sum())


class Mlp2(nn.Module):
    def __init__(self, hidden_size, ffn_size, dropout=0.0):
        super().__init__()
        self.up = nn.Linear(hidden_size, ffn_size)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(ffn_size, hidden_size)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.gain * self.down(self.dropout(self.up(x).tanh()))


class Routed(nn.Module):
    """A token goes to one of many experts, so each rank leaves others of them unused."""

    def __init__(self, hidden_size):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(hidden_size, hidden_size, bias=False) for _ in range(16))

    def forward(self, x):
        choices = x[..., :16].argmax(-1)
        y = torch.zeros_like(x)
        for choice in choices.unique().tolist():
            y[choices == choice] = self.experts[choice](x[choices == choice])
        return y


class RunningMean(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.out = nn.Linear(hidden_size, hidden_size)

    def forward(self, x):
        return self.out(x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None])


class _Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mixer = RunningMean(width)
        self.mlp = Mlp2(width, 2 * width, dropout)

    def forward(self, x):
        return x + self.mlp(x + self.mixer(self.norm(x)))


class Gpt(nn.Module):
    """As people write one: a tied head, learned positions, buffers, a frozen weight, and a tuple."""

    def __init__(self, vocab_size, width=16, dropout=0.0, positions=64):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.places = nn.Embedding(positions, width).requires_grad_(False)
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(2))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("scale", torch.rand(width))
        self.register_buffer("prime", torch.tensor(2**61 - 1))
        self.register_buffer("offset", torch.linspace(0, 1, width), persistent=False)

    def _stack(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1])) * self.scale + self.offset
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, ids):
        return self.head(self._stack(ids)), None


class FusedGpt(Gpt):
    def hidden_states(self, ids):
        return self._stack(ids)


class Counting(Gpt):
    """Its buffer changes as it trains, and its logits depend on that."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size, dropout=0.2)
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, ids):
        if self.training:
            self.seen = self.seen + (ids == ord("e")).sum()
        return super().forward(ids)[0] * (1 + self.seen / 1000)


class Noisy(torch.optim.Optimizer):
    """With state of every kind, some of it outside `state`, and with random numbers."""

    def __init__(self, params, lr, noise=0.1):
        super().__init__(params, {"lr": lr, "noise": noise})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                state["recent"] = [*state.get("recent", [])[-1:], weight.grad.clone()]
                state["count"] = state.get("count", 0) + 1
                change = sum(state["recent"]).sign() + group["noise"] * torch.randn_like(weight)
                weight.sub_(change, alpha=3 * group["lr"] / (self.calls + group["seen"] + state["count"]))
