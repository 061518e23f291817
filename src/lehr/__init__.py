"""lehr trains language models: `lehr.train(lehr.load_run("run.yaml"))`.

Names are imported on first use, so that `lehr --help` does not wait for torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lehr.aliases import FORMER_PACKAGES, FormerModules

if TYPE_CHECKING:
    from lehr.compat.run_files import load_run
    from lehr.config import Run
    from lehr.errors import Failure, Refusal
    from lehr.objectives.objective import Forward, Loss, Objective
    from lehr.training import Callback, Trainer, train

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Failure",
    "Forward",
    "Loss",
    "Objective",
    "Refusal",
    "Run",
    "Trainer",
    "load_run",
    "train",
]

_HOMES = {
    "Run": "config",
    "load_run": "compat.run_files",
    "Failure": "errors",
    "Refusal": "errors",
    "Forward": "objectives.objective",
    "Loss": "objectives.objective",
    "Objective": "objectives.objective",
    "Callback": "training",
    "Trainer": "training",
    "train": "training",
}


sys.meta_path.insert(0, FormerModules())


def __getattr__(name: str) -> object:
    if f"lehr.{name}" in FORMER_PACKAGES:
        return import_module(f"lehr.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'lehr' has no attribute {name!r}")
    return getattr(import_module(f"lehr.{_HOMES[name]}"), name)
