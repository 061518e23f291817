"""Notices when a program has changed a built model in more than its values.

The optimizer, the checkpoints and the exports all follow the run file. After such a change, lehr would train
one model and save another.
"""

from collections.abc import Iterator
from functools import cache
from typing import cast

from torch import nn

from lehr.errors import Refusal
from lehr.model.layers import Dropout

_WAY_OUT = (
    "lehr would train one model and save another. Name your own layer or model in the run (`model.ffn`, "
    "`model.mixer` or `model.module`) and pass its class in `plugins=`; to freeze parameters, set `freeze`."
)


class ModelOutline:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._held = list(model.parameters())  # so that no new one can get the id of an old one
        # FSDP puts other tensors in the place of its own while it computes.
        self._sharded = {name for name, x in model.named_parameters() if type(x) is not nn.Parameter}
        self._facts = dict(self._describe())

    def check(self) -> None:
        facts = dict(self._describe())
        for name in self._facts | facts:
            if name not in self._facts:
                raise Refusal(f"`{name}` was added to the model after it was built. {_WAY_OUT}")
            if facts.get(name) != self._facts[name]:
                raise Refusal(f"`{name}` of the model was changed after it was built. {_WAY_OUT}")

    def _describe(self) -> Iterator[tuple[str, object]]:
        for path, module in self._model.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            yield path or "model", (module, type(module), vars(module).get("forward"))
            for name, weight in module.named_parameters(path, recurse=False):
                is_sharded = name in self._sharded
                yield (
                    name,
                    True if is_sharded else (id(weight), weight.shape, weight.dtype, weight.requires_grad),
                )
            for name, _ in module.named_buffers(path, recurse=False):
                yield name, True
            if _has_fixed_settings(cast(type, type(module))):
                for name, value in vars(module).items():
                    if isinstance(value, str | int | float) and name != "training" and name[0] != "_":
                        yield prefix + name, value


@cache
def _has_fixed_settings(kind: type) -> bool:
    """lehr's own have, but for a rate of dropout, which no export depends on."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    is_lehrs = "lehr" in packages and packages <= {"lehr", "torch", "abc", "builtins"}
    return is_lehrs and not issubclass(kind, Dropout)
