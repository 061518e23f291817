"""A user's own task files, which may run no code but a plugin's.

The harness trusts them: it imports what `!function` names, renders templates outside a sandbox, loads an
unknown metric as a script, and lets `datasets` unpickle. So they are read here first, and it runs guarded.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lm_eval.api.task
import lm_eval.utils
import yaml
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.api.registry import metric_registry

from lehr.errors import Refusal, suggest
from lehr.files import read_text
from lehr.plugins import Plugins
from lehr.text import shell_word

BUILT_IN = Path(lm_eval.__file__).resolve().parent / "tasks"

_SHUT_KEYS = ("unsafe_code", "use_prompt", "storage_options")
_UNUSUAL_ADDRESS = re.compile(r"::|^(?!(https?|hf)://).*://")  # fsspec has file systems that run templates


@dataclass(frozen=True)
class _Function:
    name: str  # like utils.process_docs
    line: int


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: _Function(str(node.value), node.start_mark.line + 1))


def check_folder(folder: Path) -> None:
    """The harness would pass over a broken file in silence."""
    files = [path for path in sorted(folder.glob("**/*.yaml")) if path.is_file()]
    if not files:
        raise Refusal(f"{folder} is no folder with task files, whose names end in .yaml. Check the path.")
    for path in files:
        _with_includes(path)


def check_file(path: Path, plugins: Plugins, plugin_files: Collection[Path]) -> None:
    """Of a task or a group that is about to be loaded."""
    for file, settings in _with_includes(path).items():
        if file.resolve().is_relative_to(BUILT_IN):
            continue
        for key, value in values_in(settings):
            if isinstance(value, _Function):
                _check_function(value, file, plugins, plugin_files)
            elif key in _SHUT_KEYS:
                raise Refusal(f"{file}: `{key}` can make the harness run code. Remove it.")
            elif key == "dataset_path" and value == "pandas":
                raise Refusal(f"{file}: `pandas` reads pickles, which run code. Use json, csv or parquet.")
            elif key in ("dataset_path", "dataset_kwargs"):
                _check_addresses(value, file)


def values_in(settings: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value at any depth, with the key that it stands under."""
    waiting = [(key, settings)]
    seen = set()  # an alias may repeat a part, or hold itself
    while waiting:
        key, value = waiting.pop()
        yield key, value
        if isinstance(value, dict | list) and (key, id(value)) not in seen:
            seen.add((key, id(value)))
            waiting += value.items() if isinstance(value, dict) else [(key, item) for item in value]


@contextmanager
def guarded() -> Iterator[None]:
    """Templates run in Jinja's sandbox, and only the harness's own metrics are found by name."""
    plain = lm_eval.utils.env
    get_metric = lm_eval.api.task.get_metric

    def registered_metric(name: str, hf_evaluate_metric: bool = False) -> Any:
        if hf_evaluate_metric or name not in metric_registry:
            way_out = "Remove `hf_evaluate`." if name in metric_registry else suggest(name, metric_registry)
            raise Refusal(f"with --task-folder, the metric `{name}` is not loaded as a script. {way_out}")
        return get_metric(name)

    sandbox = SandboxedEnvironment(undefined=plain.undefined, keep_trailing_newline=True)
    sandbox.filters = plain.filters
    lm_eval.utils.env = sandbox
    lm_eval.api.task.get_metric = registered_metric
    try:
        yield
    finally:
        lm_eval.utils.env = plain
        lm_eval.api.task.get_metric = get_metric


def _with_includes(path: Path, above: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    path = path.expanduser().resolve()  # as the harness does, before it looks for neighbours
    if path in above:
        raise Refusal(f"{path} includes itself. Remove the `include` in {above[-1]}.")
    try:
        settings = yaml.load(read_text(path, limit_mb=16), _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        raise Refusal(f"{place}: this is not plain YAML ({getattr(error, 'problem', error)}).") from None
    if not isinstance(settings, dict):
        raise Refusal(f"{path} holds no keys of a task. Move it out of the folder.")
    files = {path: settings}
    included = settings.get("include", [])
    for name in included if isinstance(included, list) else [included]:
        if not isinstance(name, str):
            raise Refusal(f"{path}: `include` takes the path of a file, or a list of them.")
        files |= _with_includes(path.parent / name, (*above, path))
    return files


def _check_function(
    function: _Function, file: Path, plugins: Plugins, plugin_files: Collection[Path]
) -> None:
    module, _, name = function.name.rpartition(".")
    source = (file.parent / f"{module.replace('.', '/')}.py").resolve()
    place = f"{file}:{function.line}: `!function {function.name}`"
    if not source.is_file():
        raise Refusal(f"{place} names no Python file beside it. Put the function in one, for --plugin.")
    if source not in plugin_files:
        raise Refusal(f"{place} runs code. If you trust it, add `--plugin {shell_word(source)}`.")
    if name not in plugins:
        raise Refusal(f"{place}: {source.name} defines no `{name}`. Define it there, with no leading `_`.")


def _check_addresses(settings: Any, file: Path) -> None:
    for _, value in values_in(settings):
        if isinstance(value, str) and _UNUSUAL_ADDRESS.search(value):
            raise Refusal(
                f"{file}: lehr does not open `{value:.100}`. Name a file, or an https or hf address."
            )
