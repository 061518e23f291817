"""What one device holds and sends under a layout, by arithmetic on the model's sizes."""

from collections import Counter, defaultdict
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

from lehr.config import ModelSpec, Run
from lehr.config.mesh import Mesh
from lehr.config.parameter_groups import parameter_groups
from lehr.config.run import Recompute
from lehr.config.sharding import SHARDING, TABLE, Sharding, balanced_stages
from lehr.config.trainable import all_parameters
from lehr.engine.lanes import lanes_of
from lehr.hardware import Hardware
from lehr.kernels.delta_rule import CHUNK
from lehr.kernels.head_loss import chunk_rows
from lehr.optim.optimizer import MAX_STACK_ELEMENTS, stack_elements
from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec, MixerSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.mamba import MambaSpec
from lehr.values import Duration

BYTES_PER_WEIGHT = {"sgd": 4, "muon": 8, "adamw": 12}  # with its optimizer state
PROCESS_BYTES = 330e6  # Python with torch and the other libraries
COMPILER_BYTES = 180e6
HEAP_SLACK = 1.15  # freed blocks that the allocator keeps


class Memory(NamedTuple):
    state: int  # weights and optimizer state
    gradients: int
    gathered: int  # weights from other shards, their gradients, and a pipeline's buffers
    activations: int  # or Muon's working memory, if that is more
    overhead: int

    @property
    def total(self) -> int:
        return sum(self)


@dataclass
class _Weights:
    """Of one layer or end of the model, on one device of the tensor axis."""

    elements: float = 0
    trained: float = 0
    muon: float = 0
    state: float = 0  # in bytes


class _Device(NamedTuple):
    """One along the pipeline."""

    layers: list[int]
    blocks: _Weights
    ends: _Weights  # the tables and the last norm, as far as they are here


class Footprint:
    def __init__(self, run: Run, spec: ModelSpec, hardware: Hardware) -> None:
        self._run, self._spec, self._hardware = run, spec, hardware
        self._item, self._blocks = 2 if run.precision == "bf16" else 4, spec.blocks
        self._parameters, self._treatments = all_parameters(run, spec), parameter_groups(run, spec)
        self._longest = max(phase.seq_len or 1 for phase in run.phases)
        shapes = Counter(part for part in self._parameters.values() if part.role == "hidden")
        self._largest = max(part.size for part in shapes)
        self._stack = min(MAX_STACK_ELEMENTS, max(part.size * n for part, n in shapes.items()))
        self._by_layer, self._by_device = cache(self._weights_by_layer), cache(self._weights_by_device)

    def lanes(self, mesh: Mesh, recompute: Recompute | None) -> int:
        """Passes that are under way at once."""
        alone = replace(self._run, parallel=None, recompute=recompute)
        return 1 if alone.compile or mesh.size > 1 else lanes_of(alone, self._spec, self._hardware.kind)

    def layers_by_device(self, mesh: Mesh) -> list[list[int]]:
        """Along the pipeline."""
        stages = balanced_stages(self._spec, self._longest, mesh.stages)
        return [list(chain(*stages[index :: mesh.pipeline])) for index in range(mesh.pipeline)]

    def memory(
        self, mesh: Mesh, recompute: Recompute | None, seq_len: int, rows: int, passes: int = 1
    ) -> Memory:
        """Of the fullest device, with `rows` in each of a step's `passes`."""
        width, cycle, shards = self._spec.hidden_size, self._spec.cycle, mesh.count(*SHARDING)
        tokens, at_once = rows * seq_len / mesh.count("context", "tensor"), self.lanes(mesh, recompute)
        kept = [self._kept(block, mesh, recompute, seq_len) for block in cycle]
        scans = (_channels(block.mixer, width) for block in cycle if block.mixer.kind != "attention")
        passing = 24 * width + 40 * max(scans, default=0)  # of a token, while one block goes backward
        if recompute in ("selective", "full"):
            passing += int(max(self._kept(block, mesh, None, seq_len) for block in cycle))
        buffers = 8 * passes * tokens * width * mesh.stages_per_device * (mesh.pipeline > 1)

        found = []
        for index, device in enumerate(self._devices(mesh)):
            saved = _waiting(mesh, index, passes) * sum(kept[layer % len(cycle)] for layer in device.layers)
            work = tokens * (saved + passing) + self._head(mesh, tokens) * (index == mesh.pipeline - 1)
            state = (device.blocks.state + device.ends.state) / shards
            gradients = 4 * (device.blocks.trained + device.ends.trained) / shards * at_once
            activations = max(at_once * work, self._muon(mesh, device))
            parts = state, gradients, self._gathered(mesh, device) + buffers, activations
            overhead = 0.0
            if self._hardware.kind == "cpu":
                overhead = PROCESS_BYTES + COMPILER_BYTES * bool(self._run.compile or mesh.size > 1)
                overhead += (HEAP_SLACK - 1) * sum(parts) + state * saves_midway(self._run)
            found.append(Memory(*map(int, (*parts, overhead))))
        return max(found, key=sum)

    def sent(
        self, mesh: Mesh, recompute: Recompute | None, seq_len: int, rows: int, passes: int
    ) -> dict[str, int]:
        """Bytes in a step, by axis, from the device of the pipeline that has the most weights."""
        layers, blocks, ends = max(self._devices(mesh), key=lambda it: it.blocks.elements + it.ends.elements)
        width, item, shards = self._spec.hidden_size, self._item, mesh.count(*SHARDING)
        tokens, directions = passes * rows * seq_len / mesh.context, 3 if recompute == "full" else 2
        trained = blocks.trained + ends.trained

        def away(devices: int) -> float:
            return 1 - 1 / devices

        times, gathers = (passes, 2) if mesh.pipeline == 1 else (1, 1)
        sharding = times * (gathers * item * blocks.elements + 4 * ends.elements + 4 * trained)
        around = across = 0.0  # a token's values that go around the tensor axis, and across the context axis
        for block in (self._blocks[layer] for layer in layers):
            around += 2 * width * bool(block.ffn)
            if not isinstance(mixer := block.mixer, AttentionSpec):
                exchanged = (2 if isinstance(mixer, MambaSpec) else 4) * _channels(mixer, width)
                across += exchanged / mesh.tensor * away(mesh.context * mesh.tensor)
            else:
                keys = max(mixer.kv_heads, mesh.context * mesh.tensor)
                around += 2 * width
                across += 2 * (mixer.heads + keys) * mixer.head_dim / mesh.tensor * away(mesh.context)
        sent = {
            "replicate": 2 * away(mesh.replicate) * (4 * trained + item * blocks.muon) / shards,
            "shard": away(shards) * sharding,
            "tensor": directions * item * tokens * around * away(mesh.tensor),
            "context": directions * item * tokens * across,
            "pipeline": 8 * tokens * width / mesh.tensor * mesh.stages_per_device * (mesh.pipeline > 1),
            "muon": (4 + item) * blocks.muon / shards / mesh.replicate * away(shards * mesh.tensor),
        }
        return {cause: int(size) for cause, size in sent.items()}

    def _head(self, mesh: Mesh, tokens: float) -> float:
        """One chunk of logits, and the head's gradient."""
        vocabulary, item, kind = self._spec.vocab_size // mesh.tensor, self._item, self._hardware.kind
        rows = chunk_rows(vocabulary, kind, self._spec.hidden_size)
        logits = min(tokens * mesh.tensor, rows) * vocabulary
        each = item if kind == "cpu" and mesh.tensor == 1 else 2 * item if self._run.compile else item + 17
        return logits * each + 8 * vocabulary * self._spec.hidden_size

    def _gathered(self, mesh: Mesh, device: _Device) -> float:
        (layers, blocks, ends), item, shards = device, self._item, mesh.count(*SHARDING)
        if shards * mesh.replicate == 1:
            return 2 * (blocks.elements + ends.elements) * (item == 2)  # autocast's copies
        tables = 4 * (ends.elements + ends.trained)
        if shards > 1 and mesh.pipeline == 1:  # one block at work, one arriving and one leaving
            return tables + (3 * item * blocks.elements + (item + 8) * blocks.trained) / len(layers)
        return tables + item * blocks.elements + 4 * blocks.trained

    def _muon(self, mesh: Mesh, device: _Device) -> float:
        elements = device.blocks.muon
        if mesh.size == 1 or not elements:
            stack = max(self._largest, min(self._stack, stack_elements(self._hardware.kind)))
            return 16 * stack * bool(elements)
        owned = min(self._stack, elements * mesh.tensor / mesh.stride("pipeline"))
        return (8 + 2 * self._item) * elements / mesh.count(*SHARDING) + 20 * max(owned, self._largest)

    def _devices(self, mesh: Mesh) -> list[_Device]:
        return self._by_device(
            Mesh(mesh.pipeline, tensor=mesh.tensor, stages_per_device=mesh.stages_per_device)
        )

    def _weights_by_layer(self, tensor: int) -> dict[int, _Weights]:
        """The first stage's own are layer -1, and the last one's follow the last layer."""
        sharding = Sharding(Mesh(tensor=tensor), self._spec, self._parameters, self._longest)
        layers: dict[int, _Weights] = defaultdict(_Weights)
        for name, parameter in self._parameters.items():
            end = -1 if name in (TABLE, "position_table.weight") else self._spec.layers
            weights = layers[int(name.split(".")[1]) if name.startswith("blocks.") else end]
            size = parameter.size / (1 if sharding.tensor_dim(name) is None else tensor)
            treatment = self._treatments.get(name)
            weights.elements += size
            weights.state += size * (BYTES_PER_WEIGHT[treatment.name] if treatment else 4)
            weights.trained += size * bool(treatment)
            weights.muon += size * bool(treatment and treatment.name == "muon")
        return layers

    def _weights_by_device(self, mesh: Mesh) -> list[_Device]:
        def added(layers: list[int]) -> _Weights:
            each = (astuple(self._by_layer(mesh.tensor)[layer]) for layer in layers)
            return _Weights(*map(sum, zip(*each, strict=True)))

        found = []
        for index, layers in enumerate(self.layers_by_device(mesh)):
            is_last = index == mesh.pipeline - 1
            has_table = index == 0 or (is_last and self._spec.tie_embeddings)
            ends = [-1] * has_table + [self._spec.layers] * is_last
            found.append(_Device(layers, added(layers), added(ends)))
        return found

    def _kept(self, block: BlockSpec, mesh: Mesh, recompute: Recompute | None, seq_len: int) -> float:
        """What one layer keeps of each of this device's tokens for the backward pass."""
        mixer, ffn, item, width = block.mixer, block.ffn, self._item, self._spec.hidden_size
        if recompute == "full":
            return 4 * width
        gathered = item * width * (mesh.tensor - 1)  # an input at the positions of the axis's other devices
        if recompute == "selective":
            products = sum(p.shape[0] for p in block.parameters(width).values() if p.role == "hidden")
            mixed = _channels(mixer, width)
            return 4 * width + item * (products + mixed * (1 if mesh.context == 1 else 4)) + 2 * gathered
        return gathered * (1 + bool(ffn)) + _saved_bytes(self._run, block, width, seq_len, self._hardware)


def _channels(mixer: MixerSpec, width: int) -> int:
    """Of what it mixes across positions."""
    return mixer.parameters(width)["out.weight"].shape[1]


def _waiting(mesh: Mesh, index: int, passes: int) -> float:
    """Passes whose activations a device of the pipeline holds at once."""
    interleaved = mesh.pipeline * (1 + 1 / mesh.stages_per_device)
    return min(
        passes, {"afab": passes, "1f1b": mesh.pipeline - index, "interleaved": interleaved}[mesh.schedule]
    )


def _saved_bytes(run: Run, block: BlockSpec, width: int, seq_len: int, hardware: Hardware) -> int:
    """What one layer keeps of each token for the backward pass."""
    mixer, ffn, item = block.mixer, block.ffn, 2 if run.precision == "bf16" else 4
    copies = 2.5 if item == 2 and not run.compile else 1  # autocast makes one for each product
    saved = (4 + copies * item + 2 * bool(block.dropout)) * width * (2 if ffn else 1)
    if ffn:
        saved += (item * (2 + 2 * ffn.gated - bool(run.compile)) + bool(ffn.dropout)) * ffn.size
    if isinstance(mixer, MambaSpec):
        states = 4 * mixer.state_size / (64 if hardware.kind == "cuda" else 16)
        return int(saved + mixer.expand * width * (states + (4 + 6 * item if run.compile else 20 + 5 * item)))
    if isinstance(mixer, DeltaNetSpec):  # most of it in fp32, whatever the precision
        within_chunks = 5 * CHUNK + mixer.key_dim * mixer.value_dim / CHUNK + 3 * mixer.key_dim
        each = mixer.value_heads * (within_chunks + 9 * mixer.value_dim) + 8 * mixer.key_heads * mixer.key_dim
        return int(saved + 4 * each)
    queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    is_masked = run.isolates or (mixer.window or seq_len) < seq_len or not mixer.causal
    is_fused = hardware.kind == "cuda" and (run.compile if is_masked else item == 2)
    keys = keys if hardware.kind == "cpu" or is_fused else queries
    saved += 2 * item * (queries + keys) + 8 * (queries + keys) * mixer.qk_norm
    saved += 2 * item * queries * mixer.gate
    scores = (2 + 2 * item) * mixer.heads if mixer.dropout else item * (is_masked and not is_fused)
    return int(saved + scores * seq_len)


def saves_midway(run: Run) -> bool:
    """Such a save holds a copy of the state while training goes on."""
    every = run.checkpoint.every
    is_due = len(run.phases) > 1 or isinstance(every, Duration) or every < (run.phases[0].steps or 0)
    return is_due and run.checkpoint.background
