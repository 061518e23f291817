"""A stand-in for a GPU: tensors on the meta device have shapes and types, no values, and take no memory.

So a model of any size makes its uncompiled step here, by the branches that are not the CPU's.
"""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # before any stub, which its tables of torch's functions would keep
import torch.nn.functional as F
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lehr
from lehr.cli.outline import outlined
from lehr.config import Run
from lehr.config.schema import filled
from lehr.data.batch import Batch
from lehr.engine.engine import Engine
from lehr.engine.placement import OneDevice
from lehr.engine.setup import Setup
from lehr.kernels import attention
from lehr.model import layers
from lehr.planning import estimates
from lehr.planning.footprint import Memory
from lehr.planning.kernels import untried_kernels
from lehr.plugins import NO_PLUGINS

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)
_attention = F.scaled_dot_product_attention
_LAYOUTS = {}  # of the results of calls that make one new tensor


class MetaGpu(TorchDispatchMode):
    """Counts live bytes, and fails on what a GPU would refuse or wait for. Copies to the host give zeros."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self.copies_to_host = 0
        self._storages = weakref.WeakSet()

    def peak_of(self, work):
        self.peak = self.live
        work()
        return self.peak

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors((args, kwargs))
        if any(x.is_meta for x in inputs):
            if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return self._on_host(args[0], kwargs.get("dtype") or args[0].dtype)
            if function is aten.copy_.default and args[0].is_cpu:  # into pinned memory, with no wait
                assert args[0].dtype == args[1].dtype, "a copy that also casts would wait for the device"
                return args[0]
            _check(function, inputs)
        result = _call(function, args, kwargs, inputs)
        for x in _tensors(result):
            if x.is_meta:
                assert x.dtype != torch.float64, f"{function} makes float64, which an Apple GPU lacks"
                self._count(x.untyped_storage())
        return result

    def _on_host(self, x, dtype):
        assert dtype == x.dtype, "an Apple GPU may get a copy wrong that also casts"
        self.copies_to_host += 1
        return torch.zeros(x.shape, dtype=dtype)

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def _call(function, args, kwargs, inputs):
    """torch works out most shapes in Python, slowly, and the layers of a model ask for the same ones."""
    key = repr((function, [_layout(x) if torch.is_tensor(x) else x for x in tree_leaves((args, kwargs))]))
    if key in _LAYOUTS:
        shape, strides, dtype, device = _LAYOUTS[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    result = function(*args, **kwargs)
    is_tensor = torch.is_tensor(result) and result.is_meta
    if is_tensor and all(x.untyped_storage() is not result.untyped_storage() for x in inputs):
        _LAYOUTS[key] = _layout(result)
    return result


def _layout(x):
    return x.shape, x.stride(), x.dtype, x.device


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _check(function, inputs):
    assert torch.Tag.data_dependent_output not in function.tags, f"{function} reads a value"
    if function is not aten.copy_.default:
        assert all(x.is_meta or not x.ndim for x in inputs), f"{function} mixes devices"
    if function.overloadpacket in PRODUCTS:
        assert len({x.dtype for x in inputs}) == 1, f"{function} mixes types"


class Autocast:
    """torch has none for the meta device. This one casts the inputs of the products in lehr's layers."""

    def __init__(self):
        self.dtype = None

    @contextmanager
    def __call__(self, device_type, dtype=torch.bfloat16, enabled=True, cache_enabled=None):
        before = self.dtype
        if device_type == "meta":
            self.dtype = dtype if enabled else None
        try:
            yield
        finally:
            self.dtype = before

    def around(self, function):
        def cast(x):
            return x.to(self.dtype) if self.dtype and torch.is_tensor(x) and x.is_floating_point() else x

        return lambda *inputs, **options: function(*map(cast, inputs), **options)


def _fused_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """What CUDA's kernels keep. The meta device's own choice would keep every head's scores."""
    if not q.is_meta:  # the trials of a model of transformers
        return _attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal)[0]
    mask = attn_mask
    if mask is not None:
        mask = torch.where(mask, q.new_zeros(()), -torch.inf).expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, is_causal=is_causal)[0]


@contextmanager
def meta_gpu(has_attention_kernel=True):
    with as_on_a_gpu(has_attention_kernel), MetaGpu() as gpu:
        yield gpu


@contextmanager
def as_on_a_gpu(has_attention_kernel=True):
    """Autocast and attention for the meta device, without the checks and the count."""
    autocast = Autocast()
    attend = _fused_attention if has_attention_kernel else F.scaled_dot_product_attention
    stubs = [
        (torch, "autocast", autocast),
        (torch.amp, "autocast", autocast),  # this and the next two are for recomputation
        (torch.amp, "is_autocast_available", lambda _: True),
        (
            checkpoint,
            "_get_autocast_kwargs",
            lambda device_type: ({"dtype": autocast.dtype}, {"enabled": False}),
        ),
        (layers, "_product_type", lambda x: autocast.dtype or x.dtype),
        (F, "linear", autocast.around(F.linear)),
        (F, "scaled_dot_product_attention", autocast.around(attend)),
        (attention, "has_fused_kernel", lambda *_: has_attention_kernel),
        (torch.Tensor, "__matmul__", autocast.around(torch.matmul)),
    ]
    with ExitStack() as stack:
        for stub in stubs:
            stack.enter_context(mock.patch.object(*stub))
        yield


@dataclass
class Planned:
    engine: Engine
    batch: Batch  # of a whole step
    run: Run
    memory: Memory  # as it is estimated

    @property
    def estimate(self):
        return self.memory.total

    def step(self):
        return self.engine.step(self.batch, 1e-3)

    def evaluate(self):
        return self.engine.scorer.evaluate(replace(self.batch, keys=None))


def planned(*overrides, kind="cuda", card="h100", file=None):
    """Within `meta_gpu`: a run without data, as it is planned for that card. `kind` is for the estimate."""
    asked = lehr.load_run(
        file, "compile=false", "kernels.attention=flash", *overrides, data=None if file else "."
    )
    run, spec, plan, hardware = outlined(asked, 1, card)
    hardware = replace(hardware, device=kind)
    untried = untried_kernels(run, spec, hardware, run.mesh)
    run = replace(run, kernels=filled(run.kernels, **vars(untried)))
    memory = estimates.peak_memory(run, spec, plan, hardware)
    setup = Setup.of(replace(run, device="meta"), spec)
    (phase,) = plan.phases
    ids = np.zeros((phase.rows_per_step, phase.seq_len), np.int64)
    starts = ids > 0 if run.isolates else None
    batch = Batch(ids, ids, starts, keys=np.arange(len(ids)), sources=np.ones((len(ids), 2), np.float32))
    return Planned(Engine(setup, OneDevice.for_training(setup, NO_PLUGINS)), batch, run, memory)
