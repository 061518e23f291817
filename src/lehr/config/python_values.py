"""Settings that a program gives as Python's own values → the tree of text that a run file would give.

The result shares nothing with the program's mapping, and no object is ever taken for its `str`.
"""

import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from lehr.config.document import MAX_DEPTH, MAX_FILE_MB, MAX_VALUES, Key
from lehr.errors import Refusal

LABEL = "settings"  # stands in messages where a file's name and line would

_MAX_CHARS = MAX_FILE_MB * 2**20
_MAX_NAME_CHARS = 255  # of a file, on every system
_FILE_OR_GLOB = re.compile(r"\.\w{1,10}$|\*")
_DATA_WAY_OUT = (
    "Data in memory goes in `lehr.train(run, sources={NAME: data})`, "
    "with `{python: true}` as that source in the settings."
)
_CODE_WAY_OUT = "Code goes in `lehr.train(run, plugins={NAME: code})`, with its name in the settings."


def to_tree(value: Any, key: Key = ()) -> Any:
    """`key` is where the value stands among the settings."""
    return _Converter().convert(value, key)


def to_paths(data: Any) -> list[str]:
    """The keyword `data`: a path, or several."""
    if isinstance(data, str | os.PathLike):
        return [os.fsdecode(data)] if data else []
    if data is None:
        return []
    if not isinstance(data, Iterable):
        raise _refusal(("data",), f"expected paths, found {_described(data)}. {_DATA_WAY_OUT}")
    paths = []
    for entry in data:
        if not isinstance(entry, str | os.PathLike):
            raise _refusal(("data",), f"expected paths, found {_described(entry)}. {_DATA_WAY_OUT}")
        paths.append(os.fsdecode(entry))
    return paths


class _Converter:
    def __init__(self) -> None:
        self._values = 0
        self._chars = 0

    def convert(self, value: Any, key: Key) -> Any:
        self._values += 1
        if len(key) > MAX_DEPTH or self._values > MAX_VALUES:
            raise _refusal(
                key[:3],
                f"past the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values. "
                "Look for a mapping or list that contains itself.",
            )
        if value is None:
            return None
        if isinstance(value, Mapping):
            return self._convert_mapping(value, key)
        if _holds_paths(key):
            _check_is_no_data(value, key)
        if isinstance(value, list | tuple):
            return [self.convert(item, (*key, str(index))) for index, item in enumerate(value)]
        return self._counted(_scalar_text(value, key), key)

    def _convert_mapping(self, mapping: Mapping, key: Key) -> dict[str, Any]:
        tree = {}
        for name, item in mapping.items():
            if not isinstance(name, str):
                raise _refusal(
                    key, f"a key must be a string, and `{name!r:.80}` is {_described(name)}. Quote it."
                )
            if not name:
                raise _refusal(key, "a key must be a word, and one is empty.")
            word = self._counted(_scalar_text(name, key), key)
            tree[word] = self.convert(item, (*key, word))
        return tree

    def _counted(self, text: str, key: Key) -> str:
        self._chars += len(text)
        if self._chars > _MAX_CHARS:
            raise _refusal(key, f"past the limit of {MAX_FILE_MB} MB for all settings. {_DATA_WAY_OUT}")
        return text


def _scalar_text(value: Any, key: Key) -> str:
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, not its name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, Real):
        problem = f"{_described(value)} is no setting. Give a number, string, path, list or mapping."
        raise _refusal(key, f"{problem} {_DATA_WAY_OUT} {_CODE_WAY_OUT}")
    try:
        return repr(int(value) if isinstance(value, Integral) else float(value))
    except (ValueError, OverflowError):
        raise _refusal(key, "this number is too large. Lower it.") from None


def _holds_paths(key: Key) -> bool:
    match key:
        case ("sources",) | ("sources", _) | ("sources", _, "path"):
            return True
        case ("eval", "sources", _) | ("eval", "sources", _, "path"):
            return True
    return False


def _check_is_no_data(value: Any, key: Key) -> None:
    """A list of texts is also a list of paths, and would fail much later as files that are missing."""
    if not isinstance(value, list | tuple | str):
        return
    entries = [value] if isinstance(value, str) else value
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise _refusal(key, f"expected paths, found a list with {_described(entry)}. {_DATA_WAY_OUT}")
        if isinstance(entry, str) and _is_prose(entry):
            raise _refusal(key, f"expected paths, and {entry[:40]!r} is no file or folder. {_DATA_WAY_OUT}")


def _is_prose(entry: str) -> bool:
    if os.path.exists(os.path.expanduser(entry)):  # noqa: PTH110, PTH111, they never raise
        return False
    name = PurePath(entry).name
    if "\n" in entry or len(name) > _MAX_NAME_CHARS:
        return True
    return " " in name and not _FILE_OR_GLOB.search(name)


def _described(value: Any) -> str:
    if isinstance(value, type):
        return f"the class `{value.__name__}`"
    return f"an object of type `{type(value).__name__}`"


def _refusal(key: Key, problem: str) -> Refusal:
    return Refusal(": ".join(filter(None, (LABEL, ".".join(key), problem))))
