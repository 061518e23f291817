"""The parts that llama.cpp cannot do without and a model may lack. They are stored as zeros."""

from dataclasses import replace

from lehr.formats.gguf.architectures import Architecture
from lehr.spec.block import BlockSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.model import ModelSpec

LEAST_SHARED_SIZE = 32  # a block of the quantized types


def padded(architecture: Architecture, spec: ModelSpec) -> ModelSpec:
    blocks = [_with_whole_mixture(architecture, block) for block in spec.blocks]
    if architecture.name == "glm4moe":  # Ollama's older llama.cpp needs the biases
        blocks = [
            replace(block, mixer=replace(mixer, bias=True))
            for block, mixer in zip(blocks, spec.attentions, strict=True)
        ]
    if architecture.has_windows and all(mixer.window for mixer in spec.attentions):
        # llama.cpp aborts unless some layer sees the whole context.
        blocks.append(replace(blocks[-1], mixer=replace(spec.attentions[-1], window=None)))
    return spec.with_blocks(blocks)


def _with_whole_mixture(architecture: Architecture, block: BlockSpec) -> BlockSpec:
    mixture = block.ffn
    if not (architecture.pads_mixture and isinstance(mixture, ExpertsSpec)):
        return block
    shared_size = mixture.shared_size or LEAST_SHARED_SIZE
    if architecture.name == "glm4moe":  # it counts shared experts of the routed ones' size
        shared_size = max(1, -(-mixture.shared_size // mixture.size)) * mixture.size
    return replace(block, ffn=replace(mixture, shared_size=shared_size, balance="bias"))
