"""A run file's model and optimizer as plain loops, which read the settings as the manual describes them."""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from lehr.kernels.newton_schulz import orthogonalise

MODEL_DEFAULTS = {
    "vocab_size": 257,
    "tie_embeddings": True,
    "embedding_scale": 1,
    "position_table": 0,
    "bigram_table": 0,
    "final_norm": None,
    "final_norm_eps": None,
    "head_bias": False,
    "logit_scale": 1,
    "logit_cap": 0,
    "mixer": "attention",
    "norm": "rms",
    "norm_eps": 1e-5,
    "norm_position": "pre",
    "residual": True,
    "residual_scale": 1,
    "head_dim": None,
    "qk_norm": False,
    "qk_norm_across_heads": False,
    "attention_scale": None,
    "attention_cap": 0,
    "positions": "rope",
    "rope_base": 10_000,
    "rope_share": 1,
    "rope_scaling": {"factor": 1},
    "window": 0,
    "causal": True,
    "attention_bias": False,
    "attention_out_bias": None,
    "attention_gate": False,
    "state_size": 16,
    "conv_size": 4,
    "expand": 2,
    "dt_rank": None,
    "mamba_norms": False,
    "activation": "silu",
    "gated": True,
    "ffn_bias": False,
}
ACTIVATIONS = {"silu": F.silu, "relu": F.relu}
HF_PARTS = {"down_proj": ".ffn.down."}


class PlainModel:
    """Takes each weight by its stored name, and insists on the shape that the settings give it."""

    def __init__(self, settings, weights):
        self.settings = MODEL_DEFAULTS | settings["model"]
        self.padding_id = settings.get("padding_id")
        self.weights = weights
        self.used = set()

    def weight(self, name, *shape):
        assert self.weights[name].shape == shape, name
        self.used.add(name)
        return self.weights[name]

    def linear(self, name, x, outputs, has_bias=False):
        y = x @ self.weight(f"{name}.weight", outputs, x.shape[-1]).T
        return y + self.weight(f"{name}.bias", outputs) if has_bias else y

    def norm(self, name, x, kind, eps):
        if kind == "none":
            return x
        if kind == "layer":
            x = x - x.mean(-1, keepdim=True)
        y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * self.weight(f"{name}.weight", x.shape[-1])
        return y + self.weight(f"{name}.bias", x.shape[-1]) if kind == "layer" else y

    def block_settings(self, layer):
        pattern = self.settings.get("pattern", [{}])
        return SimpleNamespace(**self.settings | pattern[layer % len(pattern)])

    def logits(self, ids):
        """Of one document."""
        model = SimpleNamespace(**self.settings)
        table = self.weight("embedding.weight", model.vocab_size, model.hidden_size)
        x = F.embedding(ids, table, self.padding_id) * model.embedding_scale
        if model.position_table:
            x = x + self.weight("position_table.weight", model.position_table, model.hidden_size)[: len(ids)]
        if model.bigram_table:
            pairs = [(before + 1) * 1_000_003 + token for before, token in pairwise([-1, *ids.tolist()])]
            rows = [pair * 1_597_334_677 % (2**31 - 1) % model.bigram_table for pair in pairs]
            x = x + self.weight("bigram_table.weight", model.bigram_table, model.hidden_size)[rows]
        for layer in range(model.layers):
            block = self.block_settings(layer)
            mixer = self.mamba if block.mixer == "mamba" else self.attention
            x = self.part(f"blocks.{layer}.mixer", mixer, x, block)
            x = self.part(f"blocks.{layer}.ffn", self.feed_forward, x, block)
        first = self.block_settings(0)
        x = self.norm("norm", x, model.final_norm or first.norm, model.final_norm_eps or first.norm_eps)
        logits = x @ table.T if model.tie_embeddings else self.linear("head", x, model.vocab_size)
        if model.head_bias:
            logits = logits + self.weight("head_bias", model.vocab_size)
        assert self.used == self.weights.keys()
        return capped(logits * model.logit_scale, model.logit_cap)

    def part(self, name, compute, x, block):
        norm = partial(self.norm, f"{name}_norm", kind=block.norm, eps=block.norm_eps)
        change = compute(name, norm(x) if block.norm_position in ("pre", "sandwich") else x, block)
        if block.norm_position in ("output", "sandwich"):
            change = self.norm(f"{name}_out_norm", change, block.norm, block.norm_eps)
        change = change * block.residual_scale
        x = x + change if block.residual else change
        return norm(x) if block.norm_position == "post" else x

    def feed_forward(self, name, x, block):
        activate = ACTIVATIONS[block.activation]
        up = self.linear(f"{name}.up", x, block.ffn_size, block.ffn_bias)
        if block.gated:
            hidden = activate(self.linear(f"{name}.gate", x, block.ffn_size, block.ffn_bias)) * up
        else:
            hidden = activate(up)
        return self.linear(f"{name}.down", hidden, block.hidden_size, block.ffn_bias)

    def attention(self, name, x, block):
        size = block.head_dim or block.hidden_size // block.heads

        def heads(letter, count):
            y = self.linear(f"{name}.{letter}", x, count * size, block.attention_bias)
            if block.qk_norm_across_heads and letter != "v":
                y = self.norm(f"{name}.{letter}_norm", y, block.norm, block.norm_eps)
            y = y.view(len(x), count, size).repeat_interleave(block.heads // count, 1).transpose(0, 1)
            if letter == "v":
                return y
            if block.qk_norm:
                y = self.norm(f"{name}.{letter}_norm", y, block.norm, block.norm_eps)
            return rotated(y, block) if block.positions == "rope" else y

        scores = heads("q", block.heads) @ heads("k", block.kv_heads).mT
        scores = capped(scores * (block.attention_scale or 1 / math.sqrt(size)), block.attention_cap)
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        if block.causal:
            scores = scores.masked_fill(distance < 0, -math.inf)
        if block.window:
            scores = scores.masked_fill(distance.abs() >= block.window, -math.inf)
        mixed = (scores.softmax(-1) @ heads("v", block.kv_heads)).transpose(0, 1).flatten(1)
        if block.attention_gate:
            mixed = mixed * self.linear(f"{name}.gate", x, block.heads * size, block.attention_bias).sigmoid()
        has_bias = block.attention_bias if block.attention_out_bias is None else block.attention_out_bias
        return self.linear(f"{name}.out", mixed, block.hidden_size, has_bias)

    def mamba(self, name, x, block):
        channels = block.expand * block.hidden_size
        earlier = F.pad(self.linear(f"{name}.x", x, channels).T, (block.conv_size - 1, 0))
        filters = self.weight(f"{name}.conv_weight", channels, 1, block.conv_size)
        u = F.silu(F.conv1d(earlier, filters, self.weight(f"{name}.conv_bias", channels), groups=channels).T)

        def selected(part, size):
            y = self.linear(f"{name}.{part}", u, size)
            return self.norm(f"{name}.{part}_norm", y, "rms" if block.mamba_norms else "none", block.norm_eps)

        dt = selected("dt_in", block.dt_rank or math.ceil(block.hidden_size / 16))
        dt = F.softplus(
            self.linear(f"{name}.dt_out", dt, channels) + self.weight(f"{name}.dt_bias", channels)
        )
        decay = self.weight(f"{name}.a_log", channels, block.state_size).exp()
        b = selected("b", block.state_size)
        c = selected("c", block.state_size)
        state = torch.zeros_like(decay)
        outputs = []
        for t in range(len(x)):
            state = state * (-dt[t, :, None] * decay).exp() + (dt[t] * u[t])[:, None] * b[t]
            outputs.append(state @ c[t])
        y = torch.stack(outputs) + u * self.weight(f"{name}.skip", channels)
        return self.linear(
            f"{name}.out", y * F.silu(self.linear(f"{name}.z", x, channels)), block.hidden_size
        )


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


def rotated(x, block):
    half = int(x.shape[-1] * block.rope_share) // 2
    frequencies = block.rope_base ** (-torch.arange(half) / half) / block.rope_scaling["factor"]
    angles = torch.arange(x.shape[1])[:, None] * frequencies
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)


def group_of(name, weight, optimizer):
    """How an attention model's parameter is trained. `optimizer` leaves none of its settings open."""
    role = "norm" if weight.ndim == 1 else "hidden"
    if name == "embedding.weight":
        role = "head"  # as it is tied
    group = {"name": optimizer["name"] if role == "hidden" else "adamw", "join": False, "transpose": False}
    group["multiple"] = optimizer["multiples"][role]
    if name.endswith((".out.weight", ".down.weight")):
        group["multiple"] = optimizer["multiples"].get("output", group["multiple"])
    is_spared = any(fnmatchcase(name, glob) for glob in optimizer.get("no_decay", ["*norm*"]))
    decay = optimizer["weight_decay"]
    if role in ("embedding", "head"):
        decay = optimizer.get("table_decay", decay)
    group["weight_decay"] = 0 if is_spared else decay
    for rule in optimizer.get("rules", []):
        if any(fnmatchcase(name, glob) for glob in rule["match"].split("|")):
            group |= rule
    return SimpleNamespace(**group)


class PlainMuon:
    """For one matrix, which may be several parameters on top of each other."""

    def __init__(self, parts, rate, group, optimizer):
        self.parts = parts
        self.rate = rate
        self.group = group
        self.optimizer = optimizer
        self.velocity = 0
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        progress = min(1, self.steps / max(1, self.optimizer["momentum_warmup"]))
        momentum = self.optimizer["momentum"] * (2 + progress) / 3
        gradient = torch.cat([part.grad for part in self.parts])
        self.velocity = momentum * self.velocity + (1 - momentum) * gradient
        update = orthogonalise((momentum * self.velocity + (1 - momentum) * gradient)[None], torch.float32)[0]
        aspect = update.shape[0] / update.shape[1]
        if self.optimizer["muon_scaling"] == "aspect":
            update = update * max(1, 1 / aspect if self.group.transpose else aspect) ** 0.5
        for part, own in zip(self.parts, update.split([len(part) for part in self.parts]), strict=True):
            part -= self.rate * (self.group.weight_decay * part + own)


def make_optimizers(weights, settings):
    optimizer = settings["optimizer"]
    groups = {}
    members = defaultdict(list)
    for name, weight in weights.items():
        group = group_of(name, weight, optimizer)
        owner = name.rsplit(".", 2)[0] if group.join else name
        groups[owner] = group
        members[owner].append(weight)
    made = []
    for owner, group in groups.items():
        rate = settings["lr"]["peak"] * group.multiple
        if group.name == "muon":
            made.append(PlainMuon(members[owner], rate, group, optimizer))
        else:
            betas = tuple(optimizer["betas"])
            made.append(torch.optim.AdamW(members[owner], rate, betas, optimizer["eps"], group.weight_decay))
    return made


def objective(model, rows, settings):
    """With isolation, each document is a row of its own, and none predicts the next one's start."""
    logits = []
    labels = []
    for ids, targets in rows:
        ends = [len(ids)]
        if settings.get("isolate_documents"):
            ends = sorted({len(ids), *(n + 1 for n, token in enumerate(ids) if token == 256)})
        logits += [model.logits(torch.tensor(ids[a:b])) for a, b in zip([0, *ends], ends, strict=False)]
        labels += targets
    labels = torch.tensor(labels)
    logits = torch.cat(logits)[labels >= 0]
    loss = F.cross_entropy(logits, labels[labels >= 0])
    z_loss = settings.get("z_loss", {"weight": 0})
    z = logits.logsumexp(-1)
    if z_loss.get("shifted"):
        z = z - logits.amax(-1).detach()
    return loss + z_loss["weight"] * z.square().mean()


def train(settings, start, batches):
    """Returns the weights after all phases, at a constant rate. A batch is a list of (ids, labels)."""
    weights = {name: weight.clone().requires_grad_() for name, weight in start.items()}
    frozen = [HF_PARTS[part] for part in settings.get("freeze_hf", [])]
    trained = {name: weight for name, weight in weights.items() if not any(part in name for part in frozen)}
    model = PlainModel(settings, weights)
    optimizers = make_optimizers(trained, settings)
    batches = iter(batches)
    for phase in settings["phases"]:
        if phase.get("reset_optimizer"):
            optimizers = make_optimizers(trained, settings)
        for _ in range(phase["steps"]):
            objective(model, next(batches), settings).backward()
            if settings["optimizer"]["clip"]:
                torch.nn.utils.clip_grad_norm_(trained.values(), settings["optimizer"]["clip"])
            for optimizer in optimizers:
                optimizer.step()
            for weight in weights.values():
                weight.grad = None
    return {name: weight.detach() for name, weight in weights.items()}
