"""What one device needs of its memory under a layout, by arithmetic on what the layers say of themselves."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from lehr.config import ModelSpec, Run
from lehr.config.mesh import Mesh, MicroBatches
from lehr.config.run import Recompute
from lehr.config.sharding import SHARDING
from lehr.config.trainable import trains_head
from lehr.engine.schedules import lane_count
from lehr.hardware import Hardware
from lehr.kernels.frozen_products import CPU_SLICE, GPU_SLICE
from lehr.kernels.head_loss import chunk_rows, padding_rows
from lehr.optim.moments import Storage
from lehr.optim.optimizer import MAX_STACK_ELEMENTS, slice_bytes, stack_elements
from lehr.planning.holdings import WEIGHT_BYTES, Device, Holdings, Share, Weights
from lehr.planning.kernels import expects_native_deltanet
from lehr.planning.sampling import WholeModel, sampling_bytes, starting_model_bytes
from lehr.planning.teachers import teacher_memory
from lehr.spec.block import BlockSpec
from lehr.spec.layer import Workload
from lehr.spec.parameters import Parameter
from lehr.values import Duration

PROCESS_BYTES = 330e6  # Python with torch and the other libraries
COMPILER_BYTES = 180e6
HEAP_SLACK = 1.15  # freed blocks that the allocator keeps


class Memory(NamedTuple):
    state: int  # weights, a teacher's too, and optimizer state
    gradients: int
    gathered: int  # weights from other shards, their gradients, and a pipeline's buffers
    activations: int  # or the optimizer's working memory or sampling's, if that is more
    overhead: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def tensors(self) -> int:
        return self.total - self.overhead


class Footprint:
    def __init__(self, run: Run, spec: ModelSpec, hardware: Hardware) -> None:
        self._run = run
        self._spec = spec
        self._hardware = hardware
        self.holdings = holdings = Holdings(run, spec, hardware)
        self._itemsize = holdings.itemsize
        self._parameters = holdings.parameters
        self._groups = holdings.groups
        self._frozen = holdings.frozen
        self._has_narrow_head = any(self._parameters[name].role == "head" for name in self._frozen)
        self._storage = Storage.of(run.optimizer)
        self._largest_trained = max((self._parameters[name].size for name in self._groups), default=0)
        self._has_native_deltanet = expects_native_deltanet(run, hardware)
        matrices = Counter[tuple[tuple[int, ...], int]]()
        for part in self._parameters.values():
            if part.role == "hidden":
                size = math.prod(part.shape[-2:])
                matrices[part.shape[-2:], size] += part.size // size
        self._largest_matrix = max((size for _, size in matrices), default=0)
        largest_stack = max((size * count for (_, size), count in matrices.items()), default=0)
        self._stack = min(MAX_STACK_ELEMENTS, largest_stack)
        self._widened = self._widened_bytes()
        self._teacher = teacher_memory(run, hardware.kind)
        self._whole = WholeModel(
            held_bytes=sum(size.weight for size in holdings.bytes.values()),
            wide=sum(part.size for name, part in self._parameters.items() if name not in self._frozen),
            trained_bytes=sum(holdings.bytes[name].weight for name in self._groups),
        )
        self._sampling = cache(lambda mesh: sampling_bytes(run, spec, mesh, self._whole))
        self._trains_head = trains_head(self._parameters, self._groups)

    def lanes(self, mesh: Mesh, recompute: Recompute | None) -> int:
        """Micro-batches that are under way at once."""
        if self._run.compile or mesh.size > 1:
            return 1
        return lane_count(self._spec, self._hardware.kind, recompute, self.holdings.has_user_code)

    def memory(self, mesh: Mesh, recompute: Recompute | None, seq_len: int, cut: MicroBatches) -> Memory:
        """Of the fullest device."""
        width = self._spec.hidden_size
        cycle = self._spec.cycle
        shards = mesh.count(*SHARDING)
        lanes = self.lanes(mesh, recompute)
        tokens = cut.rows * seq_len / mesh.count("context", "tensor")
        kept = [self._kept(block, mesh, recompute, seq_len) for block in cycle]
        # Of a token, while one block goes backward.
        passing = 24 * width + max(
            block.mixer.backward_bytes * block.mixer.channels(width) for block in cycle
        )
        if recompute in ("selective", "full"):
            passing += int(max(self._kept(block, mesh, None, seq_len) for block in cycle))
        buffers = 8 * cut.number * tokens * width * mesh.stages_per_device if mesh.pipeline > 1 else 0

        def on(device: Device) -> Memory:
            waiting = _waiting(mesh, device.index_in_pipeline, cut.number)
            work = tokens * waiting * sum(kept[layer % len(cycle)] for layer in device.layers)
            has_head = device.index_in_pipeline == mesh.pipeline - 1
            teaching = cut.rows * seq_len * self._teacher.per_token + self._teacher.widened
            head = max(self._head(mesh, tokens, device), teaching) if has_head else 0
            work += max(head, tokens * passing + self._widened / mesh.tensor)
            experts = self.holdings.experts(mesh, device)
            state = (device.blocks.state_bytes + device.ends.state_bytes) / shards
            state += experts.weights.state_bytes / experts.shards
            state += self._teacher.weights if has_head else 0
            saved = (device.blocks.saved_bytes + device.ends.saved_bytes) / shards
            saved += experts.weights.saved_bytes / experts.shards
            trained = (device.blocks.trained + device.ends.trained) / shards
            gradients = WEIGHT_BYTES * (trained + experts.weights.trained / experts.shards) * lanes
            gathered = self._gathered(mesh, recompute, device) + buffers
            update = slice_bytes(self._hardware.kind, self._storage, self._largest_trained)
            sampling = self._sampling(mesh) - gradients - gathered  # those are gone between steps
            activations = max(lanes * work, update + self._muon(mesh, device), sampling)
            overhead = self._overhead(mesh, state + gradients + gathered + activations, saved)
            return Memory(int(state), int(gradients), int(gathered), int(activations), int(overhead))

        return max(map(on, self.holdings.devices(mesh)), key=sum)

    def _kept(self, block: BlockSpec, mesh: Mesh, recompute: Recompute | None, seq_len: int) -> float:
        """What one block keeps of each of this device's tokens for the backward pass."""
        width = self._spec.hidden_size
        itemsize = self._itemsize
        stream = 2 if self.holdings.kernels(mesh).residual == "bf16" else 4
        if recompute == "full":
            return stream * width
        gathered = itemsize * width * (mesh.tensor - 1)  # an input at the positions of the axis's other ranks
        if recompute == "selective":
            products = sum(
                _outputs(part) for part in block.parameters(width).values() if part.role == "hidden"
            )
            mixed = block.mixer.channels(width) * (1 if mesh.context == 1 else 4)
            return stream * width + itemsize * (products + mixed) + 2 * gathered
        workload = Workload(
            seq_len,
            itemsize,
            bool(self._run.compile),
            self._run.isolates,
            self._hardware.kind,
            self._has_native_deltanet,
        )
        # Uncompiled, a norm keeps its input in fp32 whatever the stream is.
        spared = (4 - stream) * width if self._run.compile and block.norm_position != "output" else 0
        return (gathered - spared) * len(block.layers) + block.activation_bytes(width, workload)

    def _head(self, mesh: Mesh, tokens: float, device: Device) -> float:
        """One chunk of logits beside the head's gradient if it has one, or that gradient twice."""
        vocabulary = self._spec.vocab_size // mesh.tensor
        is_aligned = self.holdings.kernels(mesh).head == "aligned"
        by_table = is_aligned and self._trains_head
        most_rows = chunk_rows(vocabulary, self._hardware.kind, self._spec.hidden_size, by_table)
        rows = min(most_rows, tokens * mesh.tensor)
        if self._hardware.kind == "cpu" and mesh.tensor == 1:
            logit_bytes = self._itemsize
        elif self._run.compile:
            logit_bytes = 2 * self._itemsize
        else:
            logit_bytes = 3 * self._itemsize + 5
        if self._run.precision == "fp16":
            logit_bytes += 4
        if self._teacher.weights:  # half as many rows have both models' logits, and uncompiled three copies
            logit_bytes = max(logit_bytes, 2 * self._itemsize if self._run.compile else self._itemsize + 8)
        table = vocabulary * self._spec.hidden_size
        has_fsdp = mesh.count("replicate", *SHARDING) > 1
        is_narrow = self._has_narrow_head or (has_fsdp and self.holdings.table_itemsize(mesh) == 2)
        is_copied = (self._itemsize == 2 and not is_narrow) or (is_aligned and padding_rows(vocabulary))
        cast = (2 if is_narrow else self._itemsize) * table if is_copied else 0
        gradient = WEIGHT_BYTES * table if device.ends.trained >= table else 0
        return max(rows * vocabulary * logit_bytes + cast + gradient, 2 * gradient)

    def _gathered(self, mesh: Mesh, recompute: Recompute | None, device: Device) -> float:
        itemsize = self._itemsize
        layers = len(device.layers)
        casts = 2 if itemsize == 2 else 0

        def whole(weights: Weights, itemsize: int, shards: int) -> float:
            """Without shards, what is frozen in a narrow type has no second copy."""
            gathered = weights.gathered_bytes(itemsize) if shards > 1 else itemsize * weights.wide
            return gathered + WEIGHT_BYTES * weights.trained

        def of(share: Share) -> float:
            weights = share.weights
            if share.shards * share.replicas == 1:  # autocast's copies, which recomputation does not keep
                return casts * weights.wide / (layers if recompute in ("selective", "full") else 1)
            if share.shards > 1 and mesh.pipeline == 1:  # one block at work, one arriving and one leaving
                return (3 * weights.gathered_bytes(itemsize) + (itemsize + 8) * weights.trained) / layers
            return whole(weights, itemsize, share.shards)

        ends = device.ends
        dense = Share(device.blocks, mesh.count(*SHARDING), mesh.replicate)
        has_fsdp = dense.shards * dense.replicas > 1
        tables = whole(ends, self.holdings.table_itemsize(mesh), dense.shards) if has_fsdp else 0
        # A joined copy takes the place of autocast's, if there is one.
        has_copies = self.holdings.kernels(mesh).projections == "joined" and (has_fsdp or not casts)
        joined = itemsize * device.blocks.joinable if has_copies else 0
        joined /= layers if recompute in ("selective", "full") else 1
        return tables + joined + of(dense) + of(self.holdings.experts(mesh, device))

    def _widened_bytes(self) -> float:
        """Of frozen weights in the products' type at once: two slices, or on a GPU a stack."""
        is_cpu = self._hardware.kind == "cpu"
        most = 2 * (CPU_SLICE if is_cpu else GPU_SLICE)
        parts = (
            self._parameters[name] for name, kind in self._frozen.items() if kind != self._run.product_type
        )
        sizes = (
            part.size if part.is_stack and not is_cpu else min(part.size, most)
            for part in parts
            if part.role != "embedding"
        )
        return self._itemsize * max(sizes, default=0)

    def _muon(self, mesh: Mesh, device: Device) -> float:
        stack = min(self._stack, stack_elements(self._hardware.kind, self._storage))
        in_place = 16 * max(self._largest_matrix, stack)
        if mesh.size == 1:
            return in_place if device.blocks.muon or device.experts.muon else 0
        experts = self.holdings.experts(mesh, device)  # each rank takes its own, a few at a time
        for_experts = min(in_place, 16 * experts.weights.muon / experts.shards)
        elements = device.blocks.muon
        if not elements:
            return for_experts
        owned = min(self._stack, elements * mesh.tensor / mesh.stride("pipeline"))
        exchanged = (8 + 2 * self._itemsize) * elements / mesh.count(*SHARDING)
        return max(for_experts, exchanged + 20 * max(owned, self._largest_matrix))

    def _overhead(self, mesh: Mesh, tensors: float, saved: float) -> float:
        """Only a CPU's memory is that of the whole process."""
        if self._hardware.kind != "cpu":
            return 0
        overhead = (
            PROCESS_BYTES + (HEAP_SLACK - 1) * tensors + starting_model_bytes(self._run, mesh, self._whole)
        )
        if self._run.compile or mesh.size > 1:
            overhead += COMPILER_BYTES
        return overhead + saved if _saves_midway(self._run) else overhead


def _outputs(matrix: Parameter) -> int:
    """For one token."""
    return matrix.active_experts * matrix.shape[1] if matrix.is_stack else matrix.shape[0]


def _waiting(mesh: Mesh, index: int, micro_batches: int) -> float:
    """The micro-batches whose activations a device of the pipeline holds at once."""
    by_schedule = {
        "afab": micro_batches,
        "1f1b": mesh.pipeline - index,
        "interleaved": mesh.pipeline * (1 + 1 / mesh.stages_per_device),
    }
    return min(micro_batches, by_schedule[mesh.schedule])


def _saves_midway(run: Run) -> bool:
    """Such a save holds a copy of the state while training goes on."""
    every = run.checkpoint.every
    is_due = len(run.phases) > 1 or isinstance(every, Duration) or every < (run.phases[0].steps or 0)
    return is_due and run.checkpoint.background
