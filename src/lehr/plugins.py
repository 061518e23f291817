"""A user's own code, under the names that a run file may use for it.

It comes only from `--plugin FILE.py` or `plugins={name: object}`. A run file never makes lehr run code.
"""

import hashlib
import importlib.util
import inspect
import logging
import re
import sys
import traceback
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from lehr.errors import Refusal, suggest
from lehr.values import CODE_NAME

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plugin:
    code: Callable[..., Any]
    digest: str  # of its file, or of its own source
    is_imported: bool = False  # into its file, which may have done so for another use
    is_ambiguous: bool = False  # other code has the same name
    file: str | None = None  # that offers it, unless a program has passed it


class Plugins:
    """Names are compared in lower case, as a run file's choices are."""

    def __init__(self, named: Mapping[str, Plugin] | None = None) -> None:
        self._named = dict(named or {})

    @classmethod
    def of(cls, given: "Mapping[str, Any] | Plugins | None") -> "Plugins":
        if isinstance(given, Plugins):
            return given
        if not isinstance(given or {}, Mapping):
            raise Refusal("`plugins` is a mapping of names to code, like plugins={'lion': Lion}.")
        named = {}
        for name, code in (given or {}).items():
            if not isinstance(name, str) or not CODE_NAME.fullmatch(name):
                raise Refusal(f"{name!r} cannot name a plugin. Use letters, digits and dashes.")
            if not callable(code):
                raise Refusal(f"The plugin `{name}` is neither a class nor a function. Pass one.")
            if name.lower() in named:
                raise Refusal(f"Two plugins are named `{name}`, but for their case. Rename one.")
            named[name.lower()] = Plugin(code, _digest(_source_of(code).encode()))
        return cls(named)

    @classmethod
    def from_files(cls, paths: Iterable[str]) -> "Plugins":
        """Runs each file, which offers what it defines and the modules and optimizers that it imports."""
        named: dict[str, Plugin] = {}
        for path in dict.fromkeys(Path(path).resolve() for path in paths):
            for name, plugin in _load(path):
                earlier = named.get(name)
                if earlier is None or earlier.is_imported:
                    named[name] = plugin
                elif not plugin.is_imported and plugin.code is not earlier.code:
                    named[name] = replace(plugin, is_ambiguous=True)
        return cls(named)

    def __or__(self, other: "Plugins") -> "Plugins":
        return Plugins(self._named | other._named)

    def __bool__(self) -> bool:
        return bool(self._named)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._named

    def __reduce__(self) -> tuple[object, ...]:
        """Code does not travel between ranks. Each has loaded its own."""
        return Plugins, ()

    def __deepcopy__(self, memo: object) -> "Plugins":
        return self

    def find(self, name: str, key: str | None = None, built_in: Iterable[str] = ()) -> Plugin:
        """`built_in` has lehr's own names for this key, which the caller has tried."""
        if name not in self:
            known = [*built_in, *(name for name, plugin in self._named.items() if not plugin.is_imported)]
            suggestion = f"{suggest(name, known)} " if known else ""
            way_out = "For your own, name its file with --plugin, or pass `plugins=` in Python."
            raise Refusal(f"neither lehr nor a plugin has `{name}`. {suggestion}{way_out}", key)
        plugin = self._named[name.lower()]
        if plugin.is_ambiguous:
            raise Refusal(f"the plugins define `{name}` twice, perhaps in another case. Rename one.", key)
        return plugin

    def check_not_hidden(self, built_in: str, key: str) -> None:
        """lehr's own would be taken, and the user's passed over in silence."""
        if built_in not in self:
            return
        if not self._named[built_in].is_imported:
            raise Refusal(f"both lehr and a plugin have `{built_in}`. Rename the plugin's.", key)
        log.warning(f"`{built_in}` is lehr's own. For the one that the plugin imports, give it another name.")


NO_PLUGINS = Plugins()


def accepts(code: Callable[..., Any], argument: str) -> bool:
    """Whether it names this argument."""
    return argument in inspect.signature(code).parameters


def refusal_for(error: Exception, doing: str, key: str | None = None) -> Refusal:
    """For an error in a user's code before training starts, with the last line of that code."""
    if isinstance(error, Refusal):
        return Refusal(str(error), error.key or key)
    libraries = (str(Path(__file__).parent), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(libraries) and "site-packages" not in f.filename]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return Refusal(f"{doing} raised {type(error).__name__}{place}: {error}", key)


def _load(path: Path) -> list[tuple[str, Plugin]]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read the plugin {path}: {error.strerror}. Name a Python file.") from None
    digest = _digest(source.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n"))
    spec = importlib.util.spec_from_file_location(f"lehr_plugin_{digest}", path)
    if spec is None:
        raise Refusal(f"The plugin {path} is no Python file. Name one that ends in .py.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up
    if str(path.parent) not in sys.path:  # it may import its neighbours, as a script does
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))  # the very bytes that were hashed, and no .pyc
    except Exception as error:
        raise refusal_for(error, f"The plugin {path}") from error
    found = []
    for name, code in vars(module).items():
        if name.startswith("_") or not callable(code):
            continue
        is_its_own = isinstance(code, partial) or getattr(code, "__module__", None) == spec.name
        # Of what it imports, a run file or a model's config may not call just anything.
        if is_its_own or hasattr(code, "state_dict") or hasattr(code, "rows_together"):
            found.append((name.lower(), Plugin(code, digest, is_imported=not is_its_own, file=str(path))))
    return found


def _source_of(code: Any) -> str:
    """A notebook keeps no source of a class, so that goes by the bytecode of its methods."""
    if isinstance(code, partial):
        arguments = re.sub(r" at 0x\w+", "", repr((code.args, code.keywords)))
        return _source_of(code.func) + arguments
    if not (inspect.isclass(code) or inspect.isroutine(code)):
        return _source_of(type(code))
    with suppress(OSError, TypeError):
        return inspect.getsource(code)
    members = vars(code).values() if inspect.isclass(code) else [code]
    return "".join(_bytecode(member.__code__) for member in members if hasattr(member, "__code__"))


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
