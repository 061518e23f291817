"""lehr trains language models: `lehr.train(lehr.load_run("run.yaml"))`.

Names are imported on first use, so that `lehr --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lehr.config import Run
    from lehr.errors import Failure, Refusal
    from lehr.interop.run_files import load_run
    from lehr.training import Callback, Trainer, train

__version__ = "0.1.0"
__all__ = ["Callback", "Failure", "Refusal", "Run", "Trainer", "load_run", "train"]

_HOMES = {
    "Run": "config",
    "load_run": "interop.run_files",
    "Failure": "errors",
    "Refusal": "errors",
    "Callback": "training",
    "Trainer": "training",
    "train": "training",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lehr' has no attribute {name!r}")
    return getattr(import_module(f"lehr.{_HOMES[name]}"), name)
