"""Names → the harness's tasks with their data. All is checked before any of a task's code is imported."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from traceback import walk_tb
from typing import Any

from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager

from lehr.errors import Refusal
from lehr.harness import own_files
from lehr.plugins import Plugins


def load_tasks(names: Sequence[str], folder: Path | None, plugins: Plugins, files: Sequence[str]) -> Any:
    """`files` are those of the plugins."""
    manager = _manager(names, folder)
    chosen = list(dict.fromkeys(found for name in names for found in _matching(name, manager.all_tasks)))
    plugin_files = {Path(file).resolve() for file in files}
    for name in _with_members(chosen, manager):
        if entry := manager.task_index.get(name):
            if any(key == "unsafe_code" and value for key, value in own_files.values_in(entry.cfg)):
                raise _unsafe(name)
            if entry.yaml_path and folder:
                own_files.check_file(entry.yaml_path, plugins, plugin_files)
    try:
        loaded = manager.load(chosen)
    except Exception as error:  # the harness and `datasets` raise nothing narrower
        raise refusal_for(error, chosen) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise _unsafe(name)
        if getattr(task, "MULTIMODAL", False):
            raise Refusal(
                f"The task `{name}` has images or sound, and lehr's models read text. Leave it out."
            )
    return loaded


def refusal_for(error: Exception, names: Iterable[str]) -> Refusal:
    """It names the task whose method the error came through."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    own = [frame for frame in frames if isinstance(frame.f_locals.get("self"), Task)]
    settings = getattr(own[-1].f_locals["self"], "_config", None) if own else None
    name = getattr(settings, "task", None) or ", ".join(names)
    if isinstance(error, Refusal):
        return Refusal(f"The task `{name}`: {error}") if own else error
    cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(".")
    if isinstance(error, ImportError):
        return Refusal(f"The task `{name}` needs a package that is missing ({cause}). Install it.")
    if any(frame.f_code.co_name == "download" for frame in own):
        data_set = own[-1].f_locals["self"].DATASET_PATH
        return Refusal(
            f"Cannot load the data set `{data_set}` of the task `{name}` ({cause}). Check the network and "
            "your access to the hub, or name a task of your own on local files with --task-folder."
        )
    return Refusal(f"The task `{name}` cannot be run ({cause}). Check its file, and the options.")


def _manager(names: Sequence[str], folder: Path | None) -> TaskManager:
    """Listing the harness's own tasks takes many seconds, so it is done only for a name that needs it."""
    if folder is None:
        return TaskManager(include_path=own_files.BUILT_IN, include_defaults=False)
    own_files.check_folder(folder)
    own = TaskManager(include_path=folder, include_defaults=False)
    if _with_members(names, own) <= own.task_index.keys():
        return own
    return TaskManager(include_path=[own_files.BUILT_IN, folder], include_defaults=False)


def _matching(name: str, known: list[str]) -> list[str]:
    found = [name] if name in known else [each for each in known if fnmatchcase(each.lower(), name.lower())]
    if found:
        return found
    nearest = get_close_matches(name.lower(), known, n=1)
    way_out = f"Did you mean `{nearest[0]}`? " if nearest else ""
    raise Refusal(
        f"lm-evaluation-harness has no task `{name}`. {way_out}`lm-eval ls tasks` lists its own, "
        "and --task-folder names a folder of yours."
    )


def _with_members(names: Iterable[str], manager: TaskManager) -> set[str]:
    """Those of groups and tags, at any depth."""
    found = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        entry = None if name in found else manager.task_index.get(name)
        found.add(name)
        if entry and entry.cfg is None:  # a tag
            waiting += entry.tags
        elif entry:
            named = (value for key, value in own_files.values_in(entry.cfg) if key in ("task", "group"))
            waiting += [value for value in named if isinstance(value, str)]
    return found


def _unsafe(name: str) -> Refusal:
    return Refusal(
        f"The task `{name}` is marked as unsafe, as it runs code that the model writes. lehr never does. "
        "Export the model, and run `lm-eval` on it in a sandbox."
    )
