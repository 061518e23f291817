"""The bytes that each whole parameter takes between steps: on the device, in main memory and on disk."""

from typing import NamedTuple

from lehr.checkpoint.thin import left_to_base
from lehr.config import ModelSpec, Run
from lehr.config.frozen import BYTES_PER_WEIGHT, frozen_types
from lehr.config.parameter_groups import parameter_groups
from lehr.config.trainable import all_parameters
from lehr.optim.sizes import StateBytes
from lehr.optim.table import state_of

NO_STATE = StateBytes(0, 0, 0)


class ParameterBytes(NamedTuple):
    weight: int  # in the type that it is held in
    state: int  # the optimizer's, in the device's memory
    offloaded: int  # and in main memory, where that is another
    saved: int  # in a checkpoint, with the state


def parameter_bytes(run: Run, spec: ModelSpec, device_type: str) -> dict[str, ParameterBytes]:
    frozen = frozen_types(run, spec)
    groups = parameter_groups(run, spec)
    unsaved = left_to_base(run, spec)
    sizes = {}
    for name, part in all_parameters(run, spec).items():
        weight = int(part.size * BYTES_PER_WEIGHT[frozen.get(name, "fp32")])
        state = (
            state_of(groups[name].name, part.shape, run.optimizer, device_type)
            if name in groups
            else NO_STATE
        )
        offloaded = state.offloaded if device_type == "cuda" else 0
        saved = 0 if name in unsaved else weight + state.stored
        sizes[name] = ParameterBytes(weight, state.on_device + state.offloaded - offloaded, offloaded, saved)
    return sizes
