"""The names that a release offered, for what has another name now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "lehr.parallel.team": "lehr.distributed.team",
    "lehr.interop.nanotron": "lehr.compat.nanotron",
    "lehr.interop.hyper_parallel": "lehr.compat.hyper_parallel",
}
FORMER_PACKAGES = ("lehr.parallel", "lehr.interop")

TEAM_METHODS = {
    "lead": "run_on_first",
    "share": "broadcast",
    "collect": "all_gather",
    "total": "all_reduce_sum",
    "most": "all_reduce_max",
    "apart": "for_thread",
    "rest": "stop_watching",
}


class FormerModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in MOVED or name in FORMER_PACKAGES:
            return ModuleSpec(name, self, is_package=name in FORMER_PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Python hands out whatever `sys.modules` has once this returns."""
        name = module.__name__
        if name in MOVED:
            sys.modules[name] = import_module(MOVED[name])
            return
        for former, home in MOVED.items():
            package, _, child = former.rpartition(".")
            if package == name:
                setattr(module, child, import_module(home))
