"""The output head and cross-entropy in one, a few rows at a time, so that the full logits never exist.

Gradients are formed in the forward pass, while a chunk's logits are still at hand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.config.optimizer import ZLoss
from lehr.kernels.frozen_products import Frozen, times
from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes
from lehr.kernels.pointwise import soft_cap
from lehr.kernels.products import accumulate
from lehr.values import IGNORED

# Logits in one chunk. A CPU wants them in its cache; a GPU wants few, large products.
CPU_CHUNK = 2**22
GPU_CHUNK = 2**27
MIN_CHUNK_ROWS = 128
GPU_TABLE_ROWS = 4096  # beside the products of so many, a trip through the table's gradient is short
# cuBLAS has its fast kernels for sizes that the first divides. Others are padded to a multiple of the second.
ALIGNMENT = 8
PADDED_MULTIPLE = 64
FEW_CHUNKS = 4  # the table's gradient of up to so many is summed in the products' own type

# (logits, targets, supervised) → each row's loss, and the gradient of their sum by the logits.
ChunkLoss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class HeadLoss(NamedTuple):
    total: Tensor  # the weighted sum, which has the gradient
    token_losses: Tensor  # of the labels' shape, without weights or gradient; 0 where a label is IGNORED


def scaled_and_capped(logits: Tensor, scale: float, cap: float) -> Tensor:
    return soft_cap(logits if scale == 1 else logits * scale, cap)


def plain_head_loss(
    hidden: Tensor,
    table: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
) -> Tensor:
    losses = cross_entropy(scaled_and_capped(F.linear(hidden, table, bias), scale, cap), labels)
    return losses.sum() if weights is None else (losses * weights).sum()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each position, in fp32."""
    flat = logits.float().flatten(0, -2)
    return F.cross_entropy(flat, labels.flatten(), ignore_index=IGNORED, reduction="none").view_as(labels)


def chunk_loss(logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32 whatever the logits are. It makes one fp32 copy of them, and compiled none."""
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    losses = -log_probabilities.gather(1, targets) * supervised
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return losses, log_probabilities.exp_().add_(is_target, alpha=-1).to(logits.dtype)


def chunk_loss_in_place(logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
    """One sweep over the logits, which become the gradient. It branches on values, so it is for CPUs."""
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


def chunk_loss_with_cap(
    loss_of: ChunkLoss, cap: float, logits: Tensor, targets: Tensor, supervised: Tensor
) -> tuple[Tensor, Tensor]:
    """Any chunk's loss, behind a soft cap. Uncompiled, it takes room for the logits once more."""
    squashed = (logits / cap).tanh_()
    capped = squashed * cap if torch.compiler.is_compiling() else torch.mul(squashed, cap, out=logits)
    losses, gradient = loss_of(capped, targets, supervised)
    return losses, gradient.addcmul_(gradient, squashed.square_(), value=-1)


def chunk_loss_with_padding(
    loss_of: ChunkLoss, vocab_size: int, logits: Tensor, targets: Tensor, supervised: Tensor
) -> tuple[Tensor, Tensor]:
    """Any chunk's loss, which never sees the logits past the vocabulary."""
    losses, gradient = loss_of(logits[:, :vocab_size], targets, supervised)
    return losses, F.pad(gradient, (0, logits.shape[1] - vocab_size))


def z_terms(z_loss: ZLoss, total: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """From the logits' log-sum-exp: what the loss gains, and the factor on the gradient's probabilities."""
    z = total - largest if z_loss.shifted else total
    return z_loss.weight * z.square(), 1 + 2 * z_loss.weight * z


def chunk_rows(vocab_size: int, device_type: str, width: int = 0, by_table: bool = False) -> int:
    """Each chunk goes over the whole table, so on a CPU its logits may be as many as the table's weights.

    With `by_table` a GPU's may be twice as many, which pays where each chunk adds to the table's gradient.
    """
    if device_type == "cpu":
        rows = max(CPU_CHUNK // vocab_size, width)
    else:
        rows = max(GPU_CHUNK // vocab_size, min(2 * width, GPU_TABLE_ROWS) if by_table else 0)
    return max(MIN_CHUNK_ROWS, rows // 64 * 64)


def padding_rows(vocab_size: int) -> int:
    """Those that an aligned head adds to the table."""
    return -vocab_size % PADDED_MULTIPLE if vocab_size % ALIGNMENT else 0


class SharedGradient:
    """One gradient of the table for micro-batches that wait together for their backward passes.

    The first of those hands it on, so all their losses must be scaled alike.
    """

    def __init__(self) -> None:
        self.total: Tensor | None = None

    def take(self) -> Tensor | None:
        total = self.total
        self.total = None
        return total


@dataclass(frozen=True)
class HeadKernel:
    dtype: torch.dtype = torch.float32  # of the products
    loss_of: ChunkLoss = chunk_loss
    rows_per_chunk: int | None = None
    always_sums_in_fp32: bool = False  # the table's gradient, however few the chunks
    shared_gradient: SharedGradient | None = None
    with_cap: Callable[..., tuple[Tensor, Tensor]] = chunk_loss_with_cap  # or that, compiled
    is_aligned: bool = False  # for a GPU: the vocabulary is padded, and chunks are sized by the table
    with_padding: Callable[..., tuple[Tensor, Tensor]] = chunk_loss_with_padding  # or that, compiled


def head_loss(
    hidden: Tensor,
    table: Tensor,
    labels: Tensor,
    kernel: HeadKernel,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
) -> HeadLoss:
    """Over the positions whose label is not IGNORED. `weights` has a constant factor for each position."""
    own_bias = None
    if bias is not None and table.itemsize == 2:  # a frozen table is not to be copied
        own_bias = bias * scale
    elif bias is not None:  # as one more input that is always 1; the padding keeps a GPU's products aligned
        hidden = F.pad(F.pad(hidden, (0, 1), value=1.0), (0, 7))
        table = torch.cat([table, F.pad(bias[:, None], (0, 7))], 1)
    if scale != 1:  # the hidden states are far fewer than the logits
        hidden = hidden * scale
    if weights is not None:
        weights = weights.detach().float().where(labels != IGNORED, 0.0).reshape(-1, 1)
    is_learnt = any(x is not None and x.requires_grad for x in (hidden, table, own_bias))
    wants_gradient = torch.is_grad_enabled() and is_learnt
    total, losses = _HeadLoss.apply(
        hidden.flatten(0, -2), table, own_bias, labels.flatten(), weights, kernel, cap, wants_gradient
    )
    return HeadLoss(total, losses.view_as(labels))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        table: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor | None,
        kernel: HeadKernel,
        cap: float,
        wants_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        vocab_size, width = table.shape
        wants_table = wants_gradient and ctx.needs_input_grad[1]
        by_table = kernel.is_aligned and wants_table
        rows = kernel.rows_per_chunk or chunk_rows(vocab_size, hidden.device.type, width, by_table)
        loss_of = kernel.loss_of
        exact_loss_of: ChunkLoss = chunk_loss
        if cap:
            rows //= 2 if hidden.is_cpu else 1  # a CPU's loss works in place, and now has its logits twice
            loss_of = partial(kernel.with_cap, loss_of, cap)
            exact_loss_of = partial(chunk_loss_with_cap, chunk_loss, cap)
        # A frozen table in 16 bits is widened a slice at a time, if the products have another type.
        table = table.to(kernel.dtype) if table.itemsize > 2 else table
        if kernel.is_aligned and (padding := padding_rows(vocab_size)):
            table = F.pad(table, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
            loss_of = partial(kernel.with_padding, loss_of, vocab_size)
        held = Frozen.of(table)
        rows = max(1, min(rows, len(hidden)))
        supervised = (labels != IGNORED)[:, None]
        targets = labels.clamp(min=0)[:, None]
        # Rows are zeroed and weighted here and in the result, which is cheaper than in their logits.
        inputs = (hidden * supervised).to(kernel.dtype)
        weighted_inputs = inputs if weights is None else (hidden * weights).to(kernel.dtype)
        buffer = inputs.new_empty(rows, len(table))
        losses = inputs.new_empty(len(inputs), 1, dtype=torch.float32)
        input_gradient = torch.empty_like(inputs)

        shared = kernel.shared_gradient if wants_table else None
        table_gradient = shared.take() if shared else None
        sums_in_fp32 = kernel.always_sums_in_fp32 or shared or len(inputs) > FEW_CHUNKS * rows
        if wants_table and table_gradient is None and sums_in_fp32:
            table_gradient = torch.zeros_like(table, dtype=torch.promote_types(table.dtype, torch.float32))
        factors = supervised if weights is None else weights
        wants_bias = wants_gradient and ctx.needs_input_grad[2]
        bias_gradient = losses.new_zeros(len(table)) if wants_bias else None

        def logits_of(x: Tensor, out: Tensor | None = None) -> Tensor:
            logits = times(x, held, transposed=True, out=out)
            return logits if bias is None else logits.add_(bias)

        for start in range(0, len(inputs), rows):
            chunk = slice(start, start + rows)
            x = inputs[chunk]
            try:
                logits = logits_of(x, buffer[: len(x)])
                losses[chunk], gradient = loss_of(logits, targets[chunk], supervised[chunk])
            except FloatingPointError:
                losses[chunk], gradient = exact_loss_of(logits_of(x), targets[chunk], supervised[chunk])
            if wants_gradient:
                input_gradient[chunk] = times(gradient, held, transposed=False)
            if wants_table:
                table_gradient = accumulate(table_gradient, gradient.T, weighted_inputs[chunk])
            if bias_gradient is not None:
                bias_gradient += (factors[chunk].T.to(gradient.dtype) @ gradient)[0]

        ctx.vocab_size = vocab_size
        ctx.shared = shared
        if shared:
            shared.total = table_gradient
        if wants_gradient:
            ctx.save_for_backward(
                input_gradient.to(hidden.dtype).mul_(factors),
                None if shared else table_gradient,
                bias_gradient,
            )
        ctx.mark_non_differentiable(losses)
        return (losses if weights is None else losses * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        input_gradient, table_gradient, bias_gradient = ctx.saved_tensors
        if ctx.shared:
            table_gradient = ctx.shared.take()
        if table_gradient is not None:
            table_gradient = table_gradient[: ctx.vocab_size] * scale
        if bias_gradient is not None:
            bias_gradient = bias_gradient[: ctx.vocab_size] * scale
        return input_gradient * scale, table_gradient, bias_gradient, None, None, None, None, None
