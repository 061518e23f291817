"""The import paths that a release offered, for modules that live elsewhere now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "lehr.parallel": "lehr.distributed",
    "lehr.parallel.team": "lehr.distributed.team",
    "lehr.interop": "lehr.compat",
    "lehr.interop.nanotron": "lehr.compat.nanotron",
    "lehr.interop.hyper_parallel": "lehr.compat.hyper_parallel",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        """Python hands out whatever `sys.modules` has once this returns."""
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
