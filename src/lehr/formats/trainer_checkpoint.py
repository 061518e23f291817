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
from lehr.formats.hf_config import text_config
from lehr.formats.hf_families import FAMILIES
from lehr.formats.hf_weights import names_in
from lehr.formats.pickled import load_plain
from lehr.formats.tensors import Names

STATE, OPTIMIZER = "trainer_state.json", "optimizer.pt"
_UNDECAYED = re.compile(r"bias|layernorm|[._]norm\.|\.ln_")
_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq"}
_WAY_OUT = "To start from its weights alone, name it as `model`."


@dataclass(frozen=True)
class TrainerCheckpoint:
    path: Path
    step: int
    last_step: int  # of the Trainer's schedule

    @classmethod
    def open(cls, path: Path) -> "TrainerCheckpoint":
        for name in (name for name in (STATE, OPTIMIZER, "config.json") if not (path / name).is_file()):
            raise Refusal(f"{path} has no {name}. Name a whole checkpoint-N folder of transformers' Trainer.")
        state = read_json(path / STATE)
        for key in (
            key for key in ("global_step", "max_steps") if type(state.get(key)) is not int or state[key] < 1
        ):
            raise Refusal(f"{path / STATE}: `{key}` is not a number of steps. Restore the file.")
        return cls(path, state["global_step"], state["max_steps"])

    def settings(self, spec: ModelSpec) -> dict[str, Any]:
        """Of the parameters that decay, with `lr` as the rate of the next step. It checks the moments too."""
        return self._read(spec)[0]

    def moments(self, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
        """Under the keys of lehr's optimizer state."""
        _, names, states = self._read(spec)
        for key, state in states.items():
            for ours, theirs in _MOMENTS.items():
                if not state[theirs].isfinite().all():
                    raise Refusal(
                        f"{self.path / OPTIMIZER}: the moments of `{key}` are not finite. {_WAY_OUT}"
                    )
                yield from ((f"{name}/{ours}", part) for name, part in names.split(key, state[theirs]))
            steps = state["exp_avg"].new_zeros((), dtype=float) + state["step"]
            yield from ((f"{name}/steps", steps) for name in names.parts[key])

    def _read(self, spec: ModelSpec) -> tuple[dict[str, Any], Names, dict[str, dict[str, Any]]]:
        path, model_type = (
            self.path / OPTIMIZER,
            text_config(read_json(self.path / "config.json"))["model_type"],
        )
        content, names = load_plain(path), names_in(spec, model_type)
        try:
            groups = content["param_groups"]
            states = [content["state"][number] for group in groups for number in group["params"]]
            shapes = [{tuple(state[moment].shape) for moment in _MOMENTS.values()} for state in states]
            settings = {key: float(groups[0][key]) for key in ("lr", "eps", "weight_decay")}
            described: dict[str, Any] = settings | {"betas": tuple(map(float, groups[0]["betas"]))}
            is_coupled = groups[0].get("decoupled_weight_decay") is False and settings["weight_decay"]
            described["norm_decay"] = float(groups[-1]["weight_decay"])
            if is_coupled or any(group.get("amsgrad") or group.get("maximize") for group in groups):
                raise ValueError
            if min(float(state["step"]) for state in states) < 0:
                raise ValueError
        except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError):
            raise Refusal(
                f"{path} does not hold the state of torch's AdamW, without AMSGrad. {_WAY_OUT}"
            ) from None
        keys = _in_module_order(
            list(names.parts), FAMILIES[model_type].order if model_type in FAMILIES else ()
        )
        keys.sort(key=lambda key: len(groups) > 1 and bool(_UNDECAYED.search(key)))
        if len(groups) > 2 or shapes != [{names.shape(key)} for key in keys]:
            raise Refusal(
                f"{path} has moments for {len(states)} parameters in {len(groups)} groups, which are not the "
                f"model's {len(keys)} as the Trainer lists them. Were some frozen? {_WAY_OUT}"
            )
        return described, names, dict(zip(keys, states, strict=True))


def _in_module_order(keys: list[str], order: tuple[str, ...]) -> list[str]:
    """lehr's order differs only within a layer."""
    firsts: dict[str, int] = {}

    def place(key: str) -> tuple[int, int]:
        layer = re.match(r".*?\.\d+(?=\.)|.*", key)
        assert layer
        within = key[layer.end() :]
        return firsts.setdefault(layer[0], len(firsts)), next(
            (n for n, part in enumerate(order) if part in within), 0
        )

    return sorted(keys, key=place)
