"""hermes's model and trainer, written out slowly on its own tensors. It shares no code with lehr."""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {"SwiGLU": F.silu, "SiLU": F.silu, "GELU": F.gelu, "ReLU": F.relu}
ACTIVATIONS |= dict.fromkeys(("GELUNew", "GELUTanh"), lambda x: F.gelu(x, approximate="tanh"))


def layers(config):
    pattern = config["pattern"] or [config["block"]]
    return [pattern[n % len(pattern)] for n in range(config["num_layers"])]


def random_weights(config):
    d, vocab_size, shapes = config["hidden_size"], config["vocab_size"], {}

    def linear(name, inputs, outputs, bias=False):
        shapes.update({f"{name}.weight": (inputs, outputs)} | ({f"{name}.bias": (outputs,)} if bias else {}))

    def norm(name, settings):
        parts = {"None": (), "RmsNorm": ("gamma",), "LayerNorm": ("gamma", "beta")}[settings["norm_type"]]
        shapes.update({f"{name}.{part}": (d,) for part in parts})

    shapes["embedding.weight"] = (vocab_size, d)
    for n, block in enumerate(layers(config)):
        at, ssm, attention, ffn = f"layers.{n}", block["ssm"], block["attention"], block["ffn"]
        norm(f"{at}.attn_norm", block["norm"])
        norm(f"{at}.ffn_norm", block["norm"])
        if ssm:
            E, N, R = ssm["expand"] * d, ssm["state_dim"], ssm["dt_rank"] or math.ceil(d / 16)
            for name, *sizes in (("in", d, 2 * E), ("out", E, d), ("x", E, R + 2 * N), ("dt", R, E, True)):
                linear(f"{at}.ssm.{name}_proj", *sizes)
            own = {
                "conv1d.weight": (E, 1, ssm["conv_kernel"]),
                "conv1d.bias": (E,),
                "a_log": (E, N),
                "d": (E,),
            }
            shapes.update({f"{at}.ssm.{name}": shape for name, shape in own.items()})
        else:
            heads = attention["num_heads"] or 12
            kv = (attention["num_kv_heads"] or heads) * d // heads
            for name, outputs in zip("qkvo", (d, kv, kv, d), strict=True):
                linear(f"{at}.attention.{name}_proj", d, outputs, attention["bias"])
            shapes.update(
                {f"{at}.attention.{x}_norm.gamma": (d // heads,) for x in "qk" * attention["qk_norm"]}
            )
        size = ffn["hidden_dim"] or 4 * d
        for name, *sizes in [("gate", d, size)] * ffn["gate"] + [("up", d, size), ("down", size, d)]:
            linear(f"{at}.feed_forward.{name}_proj", *sizes, ffn["bias"])
    norm("final_norm", config["output"]["norm"] or layers(config)[0]["norm"])
    if not config["embeddings"]["tie_weights"]:
        linear("lm_head", d, vocab_size, config["output"]["bias"])
    elif config["output"]["bias"]:
        shapes["tied_output_bias"] = (vocab_size,)
    return {name: 0.2 * torch.randn(shape) + name.endswith("gamma") for name, shape in shapes.items()}


def rope(x, theta, scaling):
    """x is [..., positions, head_dim]."""
    pairs = torch.arange(x.shape[-1] // 2)
    angle = torch.arange(x.shape[-2])[:, None] * theta ** (-2 * pairs / x.shape[-1]) / (scaling or 1)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1).flatten(-2)


def logits(config, w, ids):
    def linear(name, x):
        return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def norm(name, settings, x):
        if settings["norm_type"] == "None":
            return x
        x = x - x.mean(-1, keepdim=True) if settings["norm_type"] == "LayerNorm" else x
        eps = settings["eps"] if settings["eps"] > 0 else 1e-5
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w[f"{name}.gamma"] + w.get(
            f"{name}.beta", 0
        )

    def attention(at, block, x):
        own, at = block["attention"], f"{at}.attention"
        heads = own["num_heads"] or 12
        size = x.shape[-1] // heads
        q, k, v = (linear(f"{at}.{name}_proj", x).unflatten(-1, (-1, size)).transpose(1, 2) for name in "qkv")
        if own["qk_norm"]:
            rms = block["norm"] | {"norm_type": "RmsNorm"}
            q, k = norm(f"{at}.q_norm", rms, q), norm(f"{at}.k_norm", rms, k)
        if own["position_encoding"] != "None":
            q, k = (rope(part, **own["position_encoding"]["Rope"]) for part in (q, k))
        shared = torch.arange(heads) // (heads // k.shape[1])
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        hidden = (distance < 0) & own["causal"]
        if own["window_size"] is not None:
            hidden |= distance.abs() > own["window_size"]
        weights = (q @ k[:, shared].mT / size**0.5).masked_fill(hidden, -math.inf).softmax(-1)
        return linear(f"{at}.o_proj", (weights @ v[:, shared]).transpose(1, 2).flatten(2))

    def mamba(at, block, x):
        at, N, K = f"{at}.ssm", block["ssm"]["state_dim"], block["ssm"]["conv_kernel"]
        u, z = linear(f"{at}.in_proj", x).chunk(2, -1)
        u = F.conv1d(
            F.pad(u.mT, (K - 1, 0)), w[f"{at}.conv1d.weight"], w[f"{at}.conv1d.bias"], groups=u.shape[-1]
        )
        u = F.silu(u.mT)
        dt, B, C = linear(f"{at}.x_proj", u).tensor_split([-2 * N, -N], -1)
        dt, h, ys = F.softplus(linear(f"{at}.dt_proj", dt))[..., None], 0, []
        for t in range(x.shape[1]):
            h = (dt[:, t] * -w[f"{at}.a_log"].exp()).exp() * h + dt[:, t] * B[:, t, None] * u[:, t, :, None]
            ys.append((h * C[:, t, None]).sum(-1) + w[f"{at}.d"] * u[:, t])
        return linear(f"{at}.out_proj", torch.stack(ys, 1) * F.silu(z))

    def feed_forward(at, block, x):
        at, activate = f"{at}.feed_forward", ACTIVATIONS[block["ffn"]["activation"]]
        up = linear(f"{at}.up_proj", x)
        hidden = activate(linear(f"{at}.gate_proj", x)) * up if block["ffn"]["gate"] else activate(up)
        return linear(f"{at}.down_proj", hidden)

    x = w["embedding.weight"][ids] * (config["embeddings"]["scale"] or 1)
    for n, block in enumerate(layers(config)):
        at = f"layers.{n}"
        for name, part in (("attn_norm", mamba if block["ssm"] else attention), ("ffn_norm", feed_forward)):
            if block["norm_position"] == "Pre":
                x = x * block["residual"] + part(at, block, norm(f"{at}.{name}", block["norm"], x))
            else:
                x = norm(f"{at}.{name}", block["norm"], x * block["residual"] + part(at, block, x))
    x = norm("final_norm", config["output"]["norm"] or layers(config)[0]["norm"], x)
    if config["embeddings"]["tie_weights"]:
        return x @ w["embedding.weight"].T + w.get("tied_output_bias", 0)
    return linear("lm_head", x)


def rate(step, total, lr, warmup, schedule):
    if step < warmup:
        return lr * step / warmup
    start = int(0.9 * total) if schedule == "wsd" else warmup
    progress = min(1, (step - start) / max(1, total - start))
    return lr if step < start else lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))


def batches(tokens, seq_len, rows):
    """One epoch of one stage, in order."""
    samples = [tokens[n : n + seq_len + 1] for n in range(0, len(tokens) - seq_len, seq_len)]
    return [torch.tensor(samples[n : n + rows]) for n in range(0, len(samples) - rows + 1, rows)]


def train(config, weights, steps, rates, with_muon=True):
    """Changes `weights`, and yields each step's loss and gradient norm."""
    for weight in weights.values():
        weight.requires_grad_()
    muon = {
        name: 0 for name, w in weights.items() if with_muon and name.startswith("layers.") and w.ndim == 2
    }
    betas, eps = ((0.9, 0.95), 1e-8) if with_muon else ((0.9, 0.999), 1e-5)
    adamw = torch.optim.AdamW([w for name, w in weights.items() if name not in muon], 0, betas, eps, 0.1)
    for batch, lr in zip(steps, rates, strict=True):
        loss = F.cross_entropy(logits(config, weights, batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adamw.param_groups[0]["lr"] = lr
        adamw.step()
        for name, weight in weights.items():
            if name in muon:
                muon[name] = 0.95 * muon[name] + weight.grad
                x, (rows, columns) = weight.grad + 0.95 * muon[name], weight.shape
                x = (x.T if rows > columns else x) / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    x = 3.4445 * x + (-4.775 * x @ x.T + 2.0315 * (x @ x.T) @ (x @ x.T)) @ x
                weight.data -= 20 * lr * max(1, rows / columns) ** 0.5 * (x.T if rows > columns else x)
            weight.grad = None
        yield loss.item(), norm.item()
