"""The routed and shared experts of a mixture, with no sorting: every expert sees every token."""

import torch
import torch.nn.functional as F

from lehr.model.mlp import ACTIVATIONS


def plain_mixture(layer, x):
    spec = layer.spec
    logits = F.linear(x, layer.router.weight)
    scores = logits.sigmoid() if spec.router == "sigmoid" else logits.softmax(-1)
    steered = scores if layer.balance_bias is None else scores + layer.balance_bias
    weights = scores * torch.zeros_like(scores).scatter(-1, steered.topk(spec.active).indices, 1.0)
    if spec.normalises:
        weights = weights / weights.sum(-1, keepdim=True)

    def through(part, index):
        activation = ACTIVATIONS[spec.activation]
        up = F.linear(x, part.up.weight[index])
        inner = activation(F.linear(x, part.gate.weight[index])) * up if spec.gated else activation(up)
        return F.linear(inner, part.down.weight[index])

    mixed = spec.scale * sum(weights[..., [e]] * through(layer.experts, e) for e in range(spec.experts))
    if spec.shared_size:
        gate = F.linear(x, layer.shared_gate.weight).sigmoid() if spec.shared_gate else 1
        mixed = mixed + gate * through(layer.shared, ...)
    return mixed
