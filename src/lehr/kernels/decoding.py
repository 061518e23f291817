"""What generation does for each new token, on any device and with the native kernels."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lehr.kernels.attention import PORTABLE_BACKENDS
from lehr.kernels.native import library
from lehr.kernels.native.functions import HEAD_MULTIPLE
from lehr.kernels.native.library import takes
from lehr.kernels.pointwise import soft_cap
from lehr.kernels.products import product
from lehr.spec.attention import AttentionSpec

LOWEST = -80.0  # of a logit below the highest: it keeps `exp` off its slow path, and -inf out of the entropy
SCRATCH_PARTS = 7  # as in decoding.cpp
UNIT = "decoding"

call = partial(library.call, unit=UNIT)


def _record(*fields: int | Tensor | None) -> Tensor:
    """A struct of numbers and pointers. Its owner keeps the tensors alive."""
    return torch.tensor([x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in fields], device="cpu")


class Adapter(NamedTuple):
    """It stays apart from the weight, as in training: in 16 bits their sum would lose a small change."""

    down: Tensor
    up: Tensor  # with the scale


class Matrix:
    """A linear layer whose weights are in the products' type already."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, adapter: Adapter | None, dtype: torch.dtype
    ) -> None:
        self._weight = weight.to(dtype)
        self._bias = bias if bias is None else bias.to(dtype)
        self._adapter = adapter and Adapter(*(x.to(dtype) for x in adapter))

    def __call__(self, x: Tensor, is_wide: bool = False) -> Tensor:
        rows = x.to(self._weight.dtype).flatten(0, -2)
        y = product(rows, self._weight.T)
        if self._adapter:
            y.addmm_(rows @ self._adapter.down.T, self._adapter.up.T)
        if self._bias is not None:
            y += self._bias
        return (y.float() if is_wide else y).unflatten(0, x.shape[:-1])


class PackedMatrix:
    """The same in the order in which the native kernels read it."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, adapter: Adapter | None, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.outputs, self.inputs = weight.shape
        self.rank = 0
        matrices = [weight]
        if adapter:
            odd = len(adapter.down) % 2  # a word holds two
            self.rank = len(adapter.down) + odd
            matrices += [F.pad(adapter.down, (0, 0, 0, odd)), F.pad(adapter.up, (0, odd))]
        panels, down, up, *_ = *map(self._packed, matrices), None, None
        bias = bias if bias is None else F.pad(bias.float(), (0, -self.outputs % _panel_width(dtype)))
        self._kept = (panels, down, up, bias)
        self.record = _record(self.inputs, self.outputs, self.rank, *self._kept)

    def _packed(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        panels = weight.new_empty(outputs + -outputs % _panel_width(self.dtype), inputs, dtype=self.dtype)
        weight = (weight if weight.dtype == self.dtype else weight.float()).contiguous()
        sources = (None, weight) if weight.dtype == self.dtype else (weight, None)
        call("pack", self.dtype, outputs, inputs, *sources, panels)
        return panels

    def __call__(self, x: Tensor, is_wide: bool = False) -> Tensor:
        x = x.to(self.dtype).contiguous()
        rows = x.numel() // self.inputs
        y = x.new_empty(*x.shape[:-1], self.outputs, dtype=torch.float32 if is_wide else None)
        thin = x.new_empty(rows, self.rank) if self.rank else None
        call("packed_product", self.dtype, self.record, rows, x, thin, *((y, None) if is_wide else (None, y)))
        return y


@cache
def _panel_width(dtype: torch.dtype) -> int:
    return library.load(dtype, UNIT).panel_width()


def can_pack(weight_shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> bool:
    """Where a processor has matrix units for bf16, torch's products use them, and these would not."""
    if weight_shape[1] % 2 or not takes(torch.empty(0, device=device, dtype=dtype)):
        return False
    return _panel_width(dtype) > 0 and not (dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())


class Spans:
    """Where each row's keys lie in a pool: a run of slots for its prompt, and one for its own tokens."""

    def __init__(self, rows: Sequence[tuple[int, int, int, int]], device: torch.device) -> None:
        """Each row gives the first slot and the length of both. The last of its own is the new token's."""
        self.table = torch.tensor(rows, device=device)
        self.lengths = (self.table[:, 1] + self.table[:, 3])[:, None]
        self._longest = max(prompt_length + own_length for _, prompt_length, _, own_length in rows)
        self._seen: dict[int | None, tuple[Tensor, Tensor]] = {}

    @cached_property
    def newest(self) -> Tensor:
        return self.table[:, 2] + self.table[:, 3] - 1

    def seen(self, window: int | None) -> tuple[Tensor, Tensor]:
        """Each row's last slots, and which of them it has. The others repeat its first, which is finite."""
        if window not in self._seen:
            prompt, prompt_length, own, _ = self.table.T[..., None]
            count = min(window or self._longest, self._longest)
            positions = self.lengths + torch.arange(-count, 0, device=self.table.device)
            slots = positions.clamp(min=0) + prompt.where(positions < prompt_length, own - prompt_length)
            self._seen[window] = (slots, (positions >= 0)[:, None])
        return self._seen[window]


class KeyValuePool:
    """One layer's keys and values for all rows, in slots of one token each."""

    def __init__(self, spec: AttentionSpec, slots: int, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.keys, self.values = torch.empty(
            2, spec.kv_heads, slots, spec.head_dim, device=device, dtype=dtype
        )
        self.record = None
        if takes(self.keys) and spec.head_dim % HEAD_MULTIPLE == 0:
            sizes = (spec.heads, spec.kv_heads, spec.head_dim, slots, spec.window)
            self.record = _record(*sizes, self.keys, self.values)

    def store(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """k and v are [kv_heads, tokens, size]."""
        self.keys[:, slots] = k.to(self.keys.dtype)
        self.values[:, slots] = v.to(self.keys.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        """Of each row's new token, [rows, heads, size], which it stores first."""
        spec = self.spec
        q, k, v = (x.to(self.keys.dtype).contiguous() for x in (q, k, v))
        if self.record is not None:
            y = torch.empty_like(q)
            call("attend_to_pool", q.dtype, self.record, len(q), spans.table, float(spec.cap), q, k, v, y)
            return y
        self.store(spans.newest, k.transpose(0, 1), v.transpose(0, 1))
        slots, visible = spans.seen(spec.window)
        keys, values = (
            x.index_select(1, slots.flatten()).unflatten(1, slots.shape) for x in (self.keys, self.values)
        )
        queries = q.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1)  # heads that share keys, as positions
        if spec.cap:
            scores = soft_cap((queries @ keys.mT).float() / spec.head_dim**0.5, spec.cap)
            mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(q.dtype) @ values
        else:
            with sdpa_kernel(PORTABLE_BACKENDS):  # cuDNN would build a kernel for each length
                mixed = F.scaled_dot_product_attention(queries, keys, values, visible[None])
        return mixed.transpose(0, 1).flatten(1, 2)


class FusedBlock:
    """A block of RMSNorm, attention, RMSNorm and SwiGLU as one native call, for one new token in each row."""

    def __init__(
        self, pool: KeyValuePool, matrices: Sequence[PackedMatrix], gains: Sequence[Tensor | None], eps: float
    ) -> None:
        """Both lists are in the order of `UsualBlock` in decoding.cpp."""
        self._kept = (pool, matrices, gains)
        self._record = _record(pool.record, *(matrix.record for matrix in matrices), *gains)
        self._constants = (float(eps), float(pool.spec.cap))
        self._widest = max(max(matrix.inputs, matrix.outputs, matrix.rank) for matrix in matrices)
        self._dtype = pool.keys.dtype

    def __call__(self, x: Tensor, spans: Spans, cos: Tensor | None, sin: Tensor | None) -> Tensor:
        """In place, on x in fp32."""
        rows = len(x)
        scratch = x.new_empty(SCRATCH_PARTS, rows * self._widest, dtype=self._dtype)
        turned = 0 if cos is None else cos.shape[-1]
        step = (rows, spans.table, turned, cos, sin, scratch.shape[1], scratch, x)
        call("decode_block", self._dtype, self._record, *self._constants, *step)
        return x


class Weighed(NamedTuple):
    """Of each row's scores: its logits less the highest, over the temperature."""

    best: Tensor  # [rows]: the first token with the highest
    sums: Tensor  # [rows, blocks], of e^score
    moments: Tensor  # [rows]: the sum of score x e^score


def weigh_logits(logits: Tensor, temperature: float, block: int) -> Weighed:
    """Of logits in fp32. The sums are NaN if one is NaN, or the highest is not finite."""
    rows, size = logits.shape
    if takes(logits):
        best = logits.new_empty(rows, dtype=torch.int64)
        found = Weighed(best, logits.new_empty(rows, -(-size // block)), logits.new_empty(rows))
        call("weigh_logits", logits.dtype, rows, size, block, float(temperature), logits.contiguous(), *found)
        return found
    highest, best = logits.max(1)
    scores = (logits - highest[:, None]).div_(temperature).clamp_(min=LOWEST)
    weights = scores.exp()
    whole = F.pad(weights, (0, -size % block)) if size % block else weights
    return Weighed(best, whole.view(rows, -1, block).sum(2), scores.mul_(weights).sum(1))
