"""The output head and cross-entropy in one, a few rows at a time, so that the full logits never exist.

Gradients are formed in the forward pass, while a chunk's logits are still at hand.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.config.optimizer import ZLoss
from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes
from lehr.kernels.products import accumulate, product
from lehr.values import IGNORED

# Logits in one chunk. A CPU wants them in its cache; a GPU wants few, large products.
CPU_CHUNK = 2**22
GPU_CHUNK = 2**27
MIN_CHUNK_ROWS = 128
FEW_CHUNKS = 4  # the weight's gradient of up to so many is summed in the products' own type

# (logits, targets, supervised) → each row's loss, and the gradient of their sum by the logits.
ChunkLoss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def plain_head_loss(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None = None) -> Tensor:
    logits = F.linear(hidden, weight, bias).float()
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED, reduction="sum")


def chunk_loss(logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32 whatever the logits are. Compiled, it makes no fp32 copy of them."""
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = (log_probabilities.exp() - is_target.float()).to(logits.dtype)
    return -log_probabilities.gather(1, targets) * supervised, gradient


def chunk_loss_in_place(logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
    """One pass over the logits, which become the gradient. It branches on values, so it is for CPUs."""
    if takes(logits):
        return native.cross_entropy(logits, targets) * supervised, logits
    probabilities = torch.softmax(logits, 1, out=logits)
    likelihood = probabilities.gather(1, targets)
    losses = -likelihood.float().log()
    if losses.max() > 80:
        raise FloatingPointError("a target's probability is too small for its logarithm")
    # In bf16, `scatter_` would copy all of them to fp32 and back.
    probabilities[torch.arange(len(targets))[:, None], targets] = likelihood - 1
    return losses * supervised, probabilities


def chunk_loss_with_z(
    z_loss: ZLoss, logits: Tensor, targets: Tensor, supervised: Tensor
) -> tuple[Tensor, Tensor]:
    wide = logits.float()
    total = wide.logsumexp(1, keepdim=True)
    extra, factor = z_terms(z_loss, total, wide.amax(1, keepdim=True))
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = ((wide - total).exp() * factor - is_target.float()).to(logits.dtype)
    return (total - wide.gather(1, targets) + extra) * supervised, gradient


def z_terms(z_loss: ZLoss, total: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """From the logits' log-sum-exp: what the loss gains, and the factor on the gradient's probabilities."""
    z = total - largest if z_loss.shifted else total
    return z_loss.weight * z.square(), 1 + 2 * z_loss.weight * z


def chunk_rows(vocab_size: int, device_type: str, width: int = 0) -> int:
    """Each chunk goes over the whole table, so on a CPU its logits may be as many as the table's weights."""
    rows = max(CPU_CHUNK // vocab_size, width) if device_type == "cpu" else GPU_CHUNK // vocab_size
    return max(MIN_CHUNK_ROWS, rows // 64 * 64)


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    dtype: torch.dtype,
    loss_of: ChunkLoss = chunk_loss,
    bias: Tensor | None = None,
    rows_per_chunk: int | None = None,
    pending: list[Tensor] | None = None,
    each: list[Tensor] | None = None,
) -> Tensor:
    """The summed loss of all positions whose label is not IGNORED, with products in `dtype`.

    Passes whose losses are scaled alike may share a list `pending`. While they wait for their backward
    passes, they then add up one gradient of the weight, which the first of those hands on. A list `each`
    gets the losses of the single positions.
    """
    if bias is not None:  # as one more input that is always 1; the padding keeps a GPU's products aligned
        hidden = F.pad(F.pad(hidden, (0, 1), value=1.0), (0, 7))
        weight = torch.cat([weight, F.pad(bias[:, None], (0, 7))], 1)
    wants_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    rows = min(len(hidden), rows_per_chunk or chunk_rows(len(weight), hidden.device.type, weight.shape[1]))
    total, losses = _HeadLoss.apply(
        hidden, weight, labels, dtype, loss_of, wants_gradient, max(1, rows), pending
    )
    if each is not None:
        each.append(losses)
    return total


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        dtype: torch.dtype,
        loss_of: ChunkLoss,
        wants_gradient: bool,
        rows: int,
        pending: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        supervised, targets = (labels != IGNORED)[:, None], labels.clamp(min=0)[:, None]
        # An ignored row is zeroed here and in the result, which is cheaper than in its logits.
        inputs, table = (hidden * supervised).to(dtype), weight.to(dtype)
        buffer = inputs.new_empty(rows, len(table))
        losses = inputs.new_empty(len(inputs), 1, dtype=torch.float32)
        if wants_gradient:
            input_gradient = torch.empty_like(inputs)
        ctx.pending, weight_gradient = pending, None
        wants_weight = wants_gradient and ctx.needs_input_grad[1]
        if wants_weight and (pending is not None or len(inputs) > FEW_CHUNKS * rows):
            weight_gradient = pending.pop() if pending else torch.zeros_like(weight)
        for start in range(0, len(inputs), rows):
            chunk = slice(start, start + rows)
            x = inputs[chunk]
            try:
                logits = product(x, table.T, buffer[: len(x)])
                losses[chunk], gradient = loss_of(logits, targets[chunk], supervised[chunk])
            except FloatingPointError:
                losses[chunk], gradient = chunk_loss(x @ table.T, targets[chunk], supervised[chunk])
            if wants_gradient:
                input_gradient[chunk] = product(gradient, table)
            if wants_weight:
                weight_gradient = accumulate(weight_gradient, gradient.T, x)
        if pending is not None and weight_gradient is not None:
            pending.append(weight_gradient)
        if wants_gradient:
            own = weight_gradient if pending is None else None
            ctx.save_for_backward(input_gradient.to(hidden.dtype).mul_(supervised), own)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        input_gradient, own = ctx.saved_tensors
        weight_gradient = ctx.pending.pop() if ctx.pending else own
        return (
            input_gradient * scale,
            None if weight_gradient is None else weight_gradient * scale,
            *[None] * 6,
        )
