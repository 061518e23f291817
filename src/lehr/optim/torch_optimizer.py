"""Any `torch.optim.Optimizer` under lehr's schedule, clipping and guard, saved without a pickle."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lehr.config.parameter_groups import Groups
from lehr.errors import Refusal
from lehr.plugins import accepts

log = logging.getLogger(__name__)

_SEQUENCES = {"list": list, "tuple": tuple}


class TorchOptimizer:
    def __init__(
        self,
        name: str,
        factory: Callable[..., Any],
        parameters: dict[str, Tensor],
        groups: Groups,
        arguments: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.parameters = parameters
        self._factory = factory
        self._arguments = {
            key: value for key, value in arguments.items() if key != "lr" or accepts(factory, key)
        }
        self._members = defaultdict(list)
        for parameter in parameters:
            self._members[groups[parameter]].append(parameter)
        self.reset()

    def reset(self) -> None:
        groups = [
            {"params": [self.parameters[name] for name in names], "weight_decay": group.weight_decay}
            for group, names in self._members.items()
        ]
        self._optimizer = self._factory(groups, **self._arguments)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            found = type(self._optimizer).__name__
            raise Refusal(f"`{self.name}` gives a {found}. Return a torch.optim.Optimizer.")
        if len(self._optimizer.param_groups) != len(groups):
            raise Refusal(f"`{self.name}` regroups its parameters. Keep the groups that it is given.")
        if (
            any(group.weight_decay for group in self._members)
            and "weight_decay" not in self._optimizer.defaults
        ):
            raise Refusal(
                f"has no effect, as `{self.name}` has no such setting. Remove it.", "optimizer.weight_decay"
            )

    def step(self, rate: float, accepted: Tensor) -> None:
        if not accepted:  # the host waits here, as it cannot know how to undo such a step
            return
        for group, theirs in zip(self._members, self._optimizer.param_groups, strict=True):
            theirs["lr"] = rate * group.multiple
        self._optimizer.step()

    def snapshot(self) -> dict[str, Tensor]:
        """Its tensors, and all else as JSON in a tensor of bytes. Plain numbers on the object count too."""
        tensors: dict[str, Tensor] = {}

        def encoded(value: Any) -> Any:
            if isinstance(value, Tensor):
                key = f"optimizer.{self.name}/{len(tensors)}"
                tensors[key] = value.detach().to("cpu", copy=True).contiguous()
                return {"tensor": key}
            if isinstance(value, dict):
                return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
            if type(value) in _SEQUENCES.values():
                return {type(value).__name__: [encoded(item) for item in value]}
            if value is None or isinstance(value, int | float | str):
                return value
            problem = (
                f"`{self.name}` has a {type(value).__name__} in its state_dict, which only a pickle holds."
            )
            raise Refusal(f"{problem} Keep tensors, numbers, text, and lists and dicts of those.")

        numbers = {
            key: value for key, value in vars(self._optimizer).items() if isinstance(value, int | float)
        }
        outline = json.dumps(encoded({"state_dict": self._optimizer.state_dict(), "attributes": numbers}))
        return tensors | {self._outline_key: torch.frombuffer(bytearray(outline.encode()), dtype=torch.uint8)}

    def restore(self, read: Callable[[str], Tensor]) -> None:
        def decoded(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind == "tensor":
                return read(content)
            if kind == "dict":
                return {decoded(key): decoded(item) for key, item in content}
            return _SEQUENCES[kind](decoded(item) for item in content)

        saved = decoded(json.loads(read(self._outline_key).numpy().tobytes()))
        self._optimizer.load_state_dict(saved["state_dict"])
        vars(self._optimizer).update(saved["attributes"])

    @property
    def _outline_key(self) -> str:
        return f"optimizer.{self.name}/outline"


def rehearse(
    build: Callable[[dict[str, Tensor]], TorchOptimizer], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Four steps on small stand-ins, with a resume after two. What goes wrong does so before training."""

    def train(optimizer: TorchOptimizer, steps: range) -> None:
        for step in steps:
            torch.default_generator.manual_seed(step)
            for weight in optimizer.parameters.values():
                weight.grad = torch.randn_like(weight)
            with torch.no_grad():
                optimizer.step(1e-3, torch.tensor(True))

    with torch.random.fork_rng([]):
        unbroken = build({name: torch.ones(shape, requires_grad=True) for name, shape in shapes.items()})
        train(unbroken, range(2))
        resumed = build(
            {name: x.detach().clone().requires_grad_() for name, x in unbroken.parameters.items()}
        )
        resumed.restore(unbroken.snapshot().__getitem__)
        train(unbroken, range(2, 4))
        train(resumed, range(2, 4))
    if not all(torch.equal(weight, resumed.parameters[name]) for name, weight in unbroken.parameters.items()):
        problem = f"The optimizer `{unbroken.name}` keeps state that its state_dict does not give back"
        log.warning(f"{problem}, so a resumed run will differ from an unbroken one.")
