"""Short trials of the fast kernels on the user's own device, each against the portable path.

A kernel that is missing, fails or gives other numbers costs one notice, and is not used.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.kernels.attention import attention
from lehr.kernels.delta_rule import delta_rule
from lehr.kernels.fla_delta_rule import fla_delta_rule
from lehr.kernels.masks import BLOCK, block_mask, dense_mask
from lehr.kernels.native import deltanet, library
from lehr.kernels.scan import selective_scan
from lehr.spec.attention import AttentionSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.mamba import MambaSpec

log = logging.getLogger(__name__)

# Of each result's largest value.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2, torch.float16: 1e-2}
SCAN_STEPS = 144  # two whole chunks and a short one
TIMED_TOKENS = 16_384
TIMED_ROUNDS = 5


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def compiler_fault(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None


def without_compiler_notice(reason: str) -> str:
    return f"torch.compile does not work here, so training is a little slower ({reason})"


def scan_works(mixer: MambaSpec, width: int, isolate: bool, device: str, dtype: torch.dtype) -> bool:
    """Whether Triton's does, at this mixer's sizes."""
    random = _Random(device)
    channels = mixer.expand * width
    u, B, C = (random(dtype, 2, SCAN_STEPS, size) for size in (channels, mixer.state_size, mixer.state_size))
    delta = random(torch.float32, *u.shape).abs() / 8
    A = -4 * random(torch.float32, channels, mixer.state_size).abs()
    starts = random(torch.float32, 2, SCAN_STEPS) > 2 if isolate else None
    fast, portable = (partial(selective_scan, starts=starts, path=path) for path in ("triton", "portable"))
    if fault := _fault(fast, portable, [u, delta, A, B, C], dtype):
        log.warning(f"The Triton scan does not work here, so Mamba layers are slower ({fault})")
    return not fault


def deltanet_works(kernel: str, mixer: DeltaNetSpec, isolate: bool, device: str, dtype: torch.dtype) -> bool:
    """Whether the delta rule of `native` or of `fla` does, at this mixer's sizes."""

    def fast(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        if kernel == "fla":
            return fla_delta_rule(q, k, v, g, beta, starts, dtype)
        return deltanet.delta_rule(q, k, v, g, beta, starts)[0]

    def portable(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return delta_rule(q, k, v, g, beta, starts)[0]

    random = _Random(device)
    q, k = F.normalize(random(torch.float32, 2, 2, SCAN_STEPS, mixer.key_heads, mixer.key_dim), dim=-1)
    v = random(dtype, 2, SCAN_STEPS, mixer.value_heads, mixer.value_dim)
    g = -random(torch.float32, *v.shape[:3]).abs() / 32  # so that much of a state outlasts a chunk
    beta = random(torch.float32, *g.shape).sigmoid()
    starts = random(torch.float32, 2, SCAN_STEPS) > 2.3 if isolate else None
    if fault := _fault(fast, portable, [q.to(dtype), k.to(dtype), v, g, beta], dtype):
        name = "flash-linear-attention" if kernel == "fla" else "The native delta rule"
        log.warning(f"{name} does not work here, so DeltaNet layers are slower ({fault})")
    return not fault


def native_works(dtype: torch.dtype) -> bool:
    """Whether the CPU kernels can be built, and the most intricate one agrees."""

    def fast(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with library.using():
            return attention(q, k, v)

    random = _Random("cpu")
    inputs = [random(dtype, 1, heads, 80, 32) for heads in (2, 1, 1)]
    fault = _fault(fast, attention, inputs, dtype) if library.IS_SUPPORTED else "they need Linux"
    if fault:
        log.warning(f"The native CPU kernels need g++ and do not work here, so training is slower ({fault})")
    return not fault


def flex_works(mixer: AttentionSpec, device: str, dtype: torch.dtype) -> bool:
    """Whether it compiles and agrees, with a window, at this mixer's head size and cap."""
    random = _Random(device)
    length = 2 * BLOCK + 16
    window = BLOCK
    inputs = _attention_inputs(random, mixer, dtype, 1, length)
    earliest = (torch.arange(length, device=device) - window + 1).clamp(min=0)[None]
    compiled = torch.compile(attention, dynamic=False, fullgraph=True)
    fast = partial(compiled, mask=block_mask(earliest), cap=mixer.cap)
    portable = partial(
        attention, mask=dense_mask(length, length, earliest.device, window=window), cap=mixer.cap
    )
    if fault := _fault(fast, portable, inputs, dtype):
        log.warning(f"FlexAttention does not work here, so masks are slower ({fault})")
    return not fault


def fastest_attention(
    candidates: Sequence[str], mixers: Sequence[AttentionSpec], seq_len: int, device: str
) -> str:
    """Of those that work for every mixer: in bf16, forward and backward."""
    random = _Random(device)
    rows = max(1, TIMED_TOKENS // seq_len)
    seconds = {}
    fault = None
    cases = [_attention_inputs(random, mixer, torch.bfloat16, rows, seq_len) for mixer in mixers]
    for name in candidates:
        kernel = partial(attention, kernel=name)
        faults = (_fault(kernel, attention, inputs, torch.bfloat16) for inputs in cases)
        fault = next(filter(None, faults), None)
        if not fault:
            seconds[name] = sum(_seconds(kernel, inputs) for inputs in cases)
    if not seconds:
        log.warning(f"{' and '.join(candidates)} attention does not work here ({fault})")
    return min(seconds, key=seconds.__getitem__, default="portable")


class _Random:
    """Leaves torch's own generator alone."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)


def _attention_inputs(
    random: _Random, mixer: AttentionSpec, dtype: torch.dtype, rows: int, length: int
) -> list[Tensor]:
    """q, k and v, laid out as the projections give them."""
    head_counts = (mixer.heads, mixer.kv_heads, mixer.kv_heads)
    return [random(dtype, rows, length, heads, mixer.head_dim).transpose(1, 2) for heads in head_counts]


def _results(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The output, and the gradients of half its squared length."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, output.detach())]


def _fault(
    fast: Callable[..., Tensor], portable: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype
) -> str | None:
    try:
        for found, expected in zip(_results(fast, inputs), _results(portable, inputs), strict=True):
            if not (found - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max():
                return "it gives other results than the portable path"
    except Exception as error:  # a compiler, a driver and a missing package each have their own
        return first_line(error)
    return None


def _seconds(function: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    started = time.perf_counter()
    for _ in range(TIMED_ROUNDS):
        last = _results(function, inputs)[-1]
    last.sum().item()  # waits for the device
    return time.perf_counter() - started
