"""A `checkpoint-N` folder of transformers' Trainer: its step, and AdamW's moments under lehr's names.

The optimizer's file numbers its parameters: first those that decay, then the others, each in the order in
which the model's modules hold them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.files import read_json
from lehr.formats.hf_config import read_config, read_naming
from lehr.formats.names import matches
from lehr.formats.pickled import load_plain
from lehr.formats.tensors import Names

STATE = "trainer_state.json"
OPTIMIZER = "optimizer.pt"
_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq"}
_IN_LAYER = re.compile(r"(?P<layer>.*?\.\d+)(?P<within>\..*)")
_WAY_OUT = "To start from its weights alone, name it as `model`."


@dataclass(frozen=True)
class _OptimizerFile:
    settings: dict[str, Any]
    names: Names
    states: dict[str, dict[str, Any]]  # by transformers' names


@dataclass(frozen=True)
class TrainerCheckpoint:
    path: Path
    step: int
    last_step: int  # of the Trainer's schedule

    @classmethod
    def open(cls, path: Path) -> "TrainerCheckpoint":
        for name in (STATE, OPTIMIZER, "config.json"):
            if not (path / name).is_file():
                way_out = "Name a whole checkpoint-N folder of transformers' Trainer."
                raise Refusal(f"{path} has no {name}. {way_out}")
        state = read_json(path / STATE)
        for key in ("global_step", "max_steps"):
            if type(state.get(key)) is not int or state[key] < 1:
                raise Refusal(f"{path / STATE}: `{key}` is not a number of steps. Restore the file.")
        return cls(path, state["global_step"], state["max_steps"])

    def settings(self, spec: ModelSpec) -> dict[str, Any]:
        """Of the parameter group that decays, with the next step's learning rate. Checks the moments too."""
        return self._read(spec).settings

    @property
    def adds_balance_loss(self) -> bool:
        return bool(read_config(self.path / "config.json")[1].get("output_router_logits"))

    def moments(self, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
        """Under the keys of lehr's optimizer state."""
        file = self._read(spec)
        for key, state in file.states.items():
            for ours, theirs in _MOMENTS.items():
                if not state[theirs].isfinite().all():
                    problem = f"the moments of `{key}` are not finite."
                    raise Refusal(f"{self.path / OPTIMIZER}: {problem} {_WAY_OUT}")
                for name, part in file.names.split(key, state[theirs]):
                    yield f"{name}/{ours}", part
            steps = state["exp_avg"].new_zeros((), dtype=float) + state["step"]
            for name in file.names.parts[key]:
                yield f"{name}/steps", steps

    def _read(self, spec: ModelSpec) -> _OptimizerFile:
        path = self.path / OPTIMIZER
        content = load_plain(path)
        try:
            groups = content["param_groups"]
            states = [content["state"][number] for group in groups for number in group["params"]]
            shapes = [{tuple(state[moment].shape) for moment in _MOMENTS.values()} for state in states]
            settings = _adamw_settings(groups, states)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError):
            raise Refusal(
                f"{path} does not hold the state of torch's AdamW, without AMSGrad. {_WAY_OUT}"
            ) from None
        naming = read_naming(self.path)
        names = Names(spec, naming.with_variants(*naming.variants))
        trained = [key for key, parts in names.parts.items() if names.parameters[parts[0]].role != "buffer"]
        keys = _in_module_order(trained, naming.module_order)
        if spec.mixtures and len(states) > len(keys):
            problem = "has moments for each expert apart, as transformers 4 keeps them, and not for stacks."
            raise Refusal(f"{path} {problem} {_WAY_OUT}")
        if len(groups) > 1:
            keys.sort(key=lambda key: matches(naming.undecayed, key))
        if len(groups) > 2 or shapes != [{names.shape(key)} for key in keys]:
            raise Refusal(
                f"{path} has moments for {len(states)} parameters in {len(groups)} groups, which are not the "
                f"model's {len(keys)} as the Trainer lists them. Were some frozen? {_WAY_OUT}"
            )
        return _OptimizerFile(settings, names, dict(zip(keys, states, strict=True)))


def _adamw_settings(groups: list[dict[str, Any]], states: list[dict[str, Any]]) -> dict[str, Any]:
    """Raises ValueError for any other update rule."""
    first = groups[0]
    settings: dict[str, Any] = {key: float(first[key]) for key in ("lr", "eps", "weight_decay")}
    settings["betas"] = tuple(map(float, first["betas"]))
    settings["norm_decay"] = float(groups[-1]["weight_decay"])
    if first.get("decoupled_weight_decay") is False and settings["weight_decay"]:
        raise ValueError("Adam with an L2 penalty")
    if any(group.get("amsgrad") or group.get("maximize") for group in groups):
        raise ValueError("a variant of AdamW")
    if min(float(state["step"]) for state in states) < 0:
        raise ValueError("a negative step")
    return settings


def _in_module_order(keys: list[str], order: tuple[str, ...]) -> list[str]:
    """lehr's order differs only within a layer."""
    layers: dict[str, int] = {}
    places = {}
    for key in keys:
        match = _IN_LAYER.fullmatch(key)
        layer = match["layer"] if match else key
        within = match["within"] if match else ""
        module = next((index for index, part in enumerate(order) if part in within), 0)
        places[key] = (layers.setdefault(layer, len(layers)), module)
    return sorted(keys, key=lambda key: places[key])
