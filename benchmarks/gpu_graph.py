"""The kernels and the bytes moved in a compiled step on an H100, counted without a GPU. Nothing is timed.

    python benchmarks/gpu_graph.py [--run recipes/hanse-100m.yaml] [--each] [key=value ...]

A step of the run's first phase is made on the meta device, with the shortcuts off and on; with `--each`, also
with each one alone off. Inductor lowers and fuses every compiled graph as for that card, and stops before it
would write code. Outside those graphs, an operator counts as one kernel. A kernel's bytes are the sizes of
what it reads and writes, so caches and a product's repeated reads are left out. It leans on the insides of
torch 2.13.
"""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

REPOSITORY = Path(__file__).parent.parent
sys.path.insert(0, str(REPOSITORY))

from tests.support.meta_gpu import as_on_a_gpu, planned  # noqa: E402

GPU = torch.device("cuda:0")
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65_536, 2048, 1024, 32)
SHORTCUTS = ("head", "projections", "residual", "casts")
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm")
WITHOUT_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
ONLY_WRITE = ("copy_", "_foreach_copy_", "fill_", "zero_")  # their first argument
KINDS = ("products", "attention", "others")


@dataclass
class Count:
    kernels: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)

    def add(self, operator: str, size: int) -> None:
        kind = "products" if operator in PRODUCTS else "attention" if "attention" in operator else "others"
        self.kernels[kind] += 1
        self.moved[kind] += size


class Step(TorchDispatchMode):
    """Counts the operators outside graphs itself, and is the compiler of the others."""

    def __init__(self) -> None:
        super().__init__()
        self.count = Count()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)  # the step's figures
        result = function(*args, **kwargs)
        name = function.overloadpacket.__name__
        if function.namespace == "profiler" or function.is_view or name in WITHOUT_KERNEL:
            return result
        written = args[0] if result is None else result
        if name.endswith("_like") or name.startswith("new_"):
            read = ()
        elif name == "embedding":  # of the table, only the rows that it gives
            read = result
        else:
            read = args[1:] if name in ONLY_WRITE else args
        if size := _size(read) + _size(written):
            self.count.add(name, size)
        return result

    def compile(self, graph: GraphModule, inputs: list) -> Callable:
        count = _scheduled(graph)
        (output,) = graph.graph.find_nodes(op="output")
        results = [node and node.meta["val"] for node in output.args[0]]
        layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in results]

        def run(inputs: list) -> list:
            inputs.clear()
            self.count.kernels += count.kernels
            self.count.moved += count.moved
            return [x and torch.empty_strided(x[0], x[1], dtype=x[2], device="meta") for x in layouts]

        run._boxed_call = True
        return run


def _size(values: object) -> int:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta)
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def _scheduled(traced: GraphModule) -> Count:
    """Of a graph on the meta device, which Inductor would leave as it is."""
    graph = GraphModule(traced, copy.deepcopy(traced.graph))
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: GPU, (node.args, dict(node.kwargs)))
    fake = FakeTensorMode(shape_env=ShapeEnv())
    with (
        _disable_current_modes(),
        torch._guards.tracing(None),
        _h100(),
        fake,
        V.set_fake_mode(fake),
        torch.no_grad(),
    ):
        given = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU) for x in given]
        view_to_reshape(graph)
        FakeTensorProp(graph, fake).propagate_dont_convert_inputs(*inputs)
        post_grad_passes(graph, is_inference=False)
        lowering = GraphLowering(graph, inputs, fake.shape_env)
        with (
            V.set_graph_handler(lowering),
            V.set_extern_kernel_nodes([]),
            V.set_debug_handler(DebugContext()),
        ):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            count = Count()
            lowering._update_scheduler()
            for node in lowering.scheduler.nodes:
                if size := node.get_read_write_buffers_sizes():
                    operator = getattr(node.node, "op_overload", None) if node.is_extern() else None
                    count.add(operator.overloadpacket.__name__ if operator else "fused", size)
    return count


@contextmanager
def _h100() -> Iterator[None]:
    properties = SimpleNamespace(major=9, minor=0, multi_processor_count=H100.multi_processor_count)
    stubs = [
        (DeviceProperties, "create", lambda _: H100),
        (torch.cuda, "get_device_properties", lambda *_: properties),
        (torch.cuda, "get_device_capability", lambda *_: (9, 0)),
        (scheduler, "has_triton", lambda: True),
    ]
    with ExitStack() as stack:
        for stub in stubs:
            stack.enter_context(mock.patch.object(*stub))
        yield


def counted(run: Path, *settings: str) -> Count:
    step = Step()
    backend = aot_autograd(
        fw_compiler=step.compile,
        decompositions=select_decomp_table(),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
    )
    torch.compiler.reset()
    with as_on_a_gpu(), mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        job = planned("compile=true", *settings, file=run)
        with step:
            job.step()
    return step.count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--run", type=Path, default=REPOSITORY / "recipes/hanse-100m.yaml")
    parser.add_argument("--each", action="store_true")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    cases = {"shortcuts off": SHORTCUTS, "shortcuts on": ()}
    if options.each:
        cases |= {f"all but {key}": (key,) for key in SHORTCUTS}
    print("| | Kernels | " + " | ".join(KINDS) + " | GB moved | " + " | ".join(KINDS) + " |")
    print("|---" * (3 + 2 * len(KINDS)) + "|")
    for name, off in cases.items():
        count = counted(options.run, *options.settings, *(f"kernels.{key}=portable" for key in off))
        kernels = [
            f"{number:,}" for number in (count.kernels.total(), *(count.kernels[kind] for kind in KINDS))
        ]
        moved = [
            f"{size / 1e9:,.1f}" for size in (count.moved.total(), *(count.moved[kind] for kind in KINDS))
        ]
        print("| " + " | ".join([name, *kernels, *moved]) + " |", flush=True)
    print("These are counts. No speed has been measured.")


if __name__ == "__main__":
    main()
