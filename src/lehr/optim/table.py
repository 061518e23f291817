"""lehr's own optimizers. Any other name is a plugin's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lehr.config.optimizer import Optimizer
from lehr.optim.adamw import AdamW
from lehr.optim.expert_muon import ExpertMuon
from lehr.optim.muon import Muon
from lehr.optim.sgd import SGD
from lehr.optim.sizes import StateBytes, bytes_of_moments
from lehr.optim.update import Members, Update


class OptimizerKind(NamedTuple):
    constructor: Callable[[Members], Update]
    moments: int  # of each parameter
    defaults: dict[str, Any]  # of the run file's `optimizer`
    stacks_matrices: bool = False


def _muon(members: Members) -> Update:
    return ExpertMuon(members) if members.forms[0].is_stack else Muon(members)


OPTIMIZERS = {
    "muon": OptimizerKind(
        _muon, 1, {"momentum": 0.95, "momentum_warmup": 200, "muon_scaling": "aspect"}, True
    ),
    "adamw": OptimizerKind(AdamW, 2, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
    "sgd": OptimizerKind(SGD, 0, {"weight_decay": 0.0}),
}


def state_bytes(name: str) -> int:
    """For each weight. A plugin's is taken to be as large as AdamW's."""
    return 4 * OPTIMIZERS.get(name, OPTIMIZERS["adamw"]).moments


def state_of(name: str, shape: tuple[int, ...], settings: Optimizer, device_type: str) -> StateBytes:
    """Of a whole parameter that this optimizer trains. A plugin's is taken to be as large as AdamW's."""
    return bytes_of_moments(OPTIMIZERS.get(name, OPTIMIZERS["adamw"]).moments, shape, settings, device_type)
