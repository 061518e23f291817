"""Which of a run's matrices are multiplied in fp8."""

from lehr.config.frozen import frozen_types
from lehr.config.run import Run
from lehr.spec.model import ModelSpec
from lehr.spec.module import ModuleSpec

# As (outputs, inputs). A matrix gains if it exceeds one of these in both; in a smaller one, scaling and
# rounding take longer than the products save. They are torchao's, from its timings of row scales on an H100.
GAINS_ABOVE = ((4096, 1024), (2048, 2048))


def fp8_layers(run: Run, spec: ModelSpec) -> frozenset[str]:
    """Of lehr's own layers, but for routed experts. It goes by whole matrices, so any layout has the same."""
    if run.precision != "fp8" or isinstance(spec, ModuleSpec):
        return frozenset()
    frozen = frozen_types(run, spec)
    plugins = tuple(
        f"blocks.{index}.{name}."
        for index, block in enumerate(spec.blocks)
        for name, layer in block.layers.items()
        if layer in spec.custom_layers
    )
    return frozenset(
        name.removesuffix(".weight")
        for name, part in spec.parameters().items()
        if part.role == "hidden" and not part.is_stack and _gains(*part.shape)
        if name not in frozen and not name.startswith(plugins)
    )


def _gains(outputs: int, inputs: int) -> bool:
    return any(outputs > rows and inputs > columns for rows, columns in GAINS_ABOVE)
