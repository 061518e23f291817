"""Another trainer's YAML on its way to a run file.

Every key of theirs is read, listed as ignored, or refused. Nothing here opens data or uses the network.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lehr.config.blend import source_name
from lehr.config.document import COMMAND_LINE, Document, Key, Origin
from lehr.config.schema import locate
from lehr.errors import Refusal
from lehr.values import number, whole_number

T = TypeVar("T")

ENDLESS = 10**12  # random ids
ALL_CHECKPOINTS = 10**6  # neither trainer deletes any

_TRUE = ("true", "yes", "on", "y", "t", "1")
_FALSE = ("false", "no", "off", "n", "f", "0")

count = whole_number(1)
natural = whole_number(0)
positive = number("a number above 0", lambda value: value > 0)
non_negative = number("a number of 0 or more", lambda value: value >= 0)
below_one = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
share = number("a number from 0 to 1", lambda value: 0 <= value <= 1)


def flag(word: str) -> bool:
    if word.lower() not in _TRUE + _FALSE:
        raise ValueError("true or false")
    return word.lower() in _TRUE


def count_or_open(word: str) -> int | None:
    """Both trainers write -1 for a number that follows from the rest."""
    return None if word == "-1" else count(word)


def text(word: str) -> str:
    if not word or "\0" in word:
        raise ValueError("text")
    return word


def choice(*words: str, **meanings: str) -> Callable[[str], str]:
    """One of their words, in any letter case, and what lehr calls it."""
    known = {word: word for word in words} | meanings

    def parse(word: str) -> str:
        if word.lower() not in known:
            raise ValueError(f"one of those that lehr has ({', '.join(known)})")
        return known[word.lower()]

    return parse


class Section:
    """A mapping of their file. A key that is null counts as absent."""

    def __init__(self, translation: "Translation", key: Key, tree: Any) -> None:
        self.translation = translation
        self.key = key
        self.tree = {} if tree is None else tree
        self.known: set[str] = set()
        if not isinstance(self.tree, dict):
            raise self.refusal("", "expected a mapping of `key: value` lines.")
        translation.sections.append(self)

    def raw(self, name: str) -> Any:
        self.known.add(name)
        return self.tree.get(name)

    def get(self, name: str, parse: Callable[[str], T], default: Any = None) -> T | Any:
        value = self.raw(name)
        return default if value is None else self.parsed(name, value, parse)

    def need(self, name: str, parse: Callable[[str], T]) -> T:
        self._check_given(name)
        return self.parsed(name, self.raw(name), parse)

    def each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Of a list, or of one value."""
        given = self.raw(name)
        if given is None:
            return []
        values = given if isinstance(given, list) else [given]
        return [self.parsed(name, value, parse) for value in values]

    def parsed(self, name: str, value: Any, parse: Callable[[str], T]) -> T:
        try:
            return parse(value if isinstance(value, str) else "")
        except ValueError as expected:
            found = f"`{value:.80}`" if isinstance(value, str) else "no single value"
            raise self.refusal(name, f"expected {expected}, found {found}.") from None

    def section(self, name: str, needed: bool = False) -> "Section":
        if needed:
            self._check_given(name)
        return Section(self.translation, (*self.key, name), self.raw(name))

    def matching(self, *patterns: str) -> list[str]:
        """The keys that are set."""
        names = [name for name in self.tree if any(fnmatchcase(name, pattern) for pattern in patterns)]
        self.known.update(patterns, names)
        return [name for name in names if self.tree[name] is not None]

    def ignore(self, *patterns: str) -> None:
        self.translation.ignored += [(*self.key, name) for name in self.matching(*patterns)]

    def refuse(self, reason: str, *patterns: str) -> None:
        """If any such key is set."""
        if names := self.matching(*patterns):
            raise self.refusal(names[0], reason)

    def refusal(self, name: str, problem: str) -> Refusal:
        return locate(Refusal(problem), self.translation.theirs, self._key_of(name))

    def gives(self, key: str, name: str, value: Any) -> Any:
        """Sets lehr's dotted `key`, whose faults are then reported at this section's `name`."""
        self.translation.set(key, value, self._key_of(name))
        return value

    def copy(self, key: str, name: str, parse: Callable[[str], T], default: Any = None) -> T | Any:
        """A default of ... means that the key must be there."""
        value = self.need(name, parse) if default is ... else self.get(name, parse, default)
        return self.gives(key, name, value)

    def _key_of(self, name: str) -> Key:
        """An empty name stands for the section itself."""
        return (*self.key, name) if name else self.key

    def _check_given(self, name: str) -> None:
        if self.raw(name) is None:
            near = [other for other in self.tree if other not in self.known and is_near(other, [name])]
            way_out = f"Is it `{near[0]}`?" if near else "Add it."
            raise self.refusal("", f"`{name}` is missing. {way_out}")


class _Source(NamedTuple):
    name: str
    keys: dict[str, Any]


class Translation:
    """`ours` is filled in as the sections of `theirs` are read."""

    def __init__(self, theirs: Document, trainer: str) -> None:
        self.theirs = theirs
        self.trainer = trainer
        self.ours = Document(origins={(): Origin(theirs.origin(()).label, Path.cwd())}, path=theirs.path)
        self.sections: list[Section] = []
        self.ignored: list[Key] = []
        self._departures: list[str] = []
        self._sources: dict[Any, _Source] = {}
        self.root = Section(self, (), theirs.tree)

    def set(self, key: str, value: Any, origin: Key = ()) -> None:
        """`origin` is their key, at which a fault in the value is reported."""
        if value is None:
            return
        parts = tuple(key.split("."))
        self.ours.set(parts, value)
        label = self.theirs.origin(origin).label
        if origin:
            label += f" ({'.'.join(origin)})"
        origins = self.ours.origins
        origins[parts] = Origin(label, Path.cwd())
        for depth in range(1, len(parts)):
            if origins[parts[:depth]].label == COMMAND_LINE:  # a section that this key has brought about
                origins[parts[:depth]] = origins[()]

    def source(self, at: Section, name: str, identity: Any, label: str, keys: dict[str, Any]) -> str:
        """The name of the source with this identity, which is added at its first use."""
        keys = {key: value for key, value in keys.items() if value is not None}
        if identity not in self._sources:
            taken = [source.name for source in self._sources.values()]
            self._sources[identity] = _Source(source_name(label, taken), keys)
            at.gives(f"sources.{self._sources[identity].name}", name, keys)
        first = self._sources[identity]
        for key in sorted((first.keys.keys() | keys.keys()) - {"seed", "dtype"}):
            if first.keys.get(key) != keys.get(key):
                problem = f"{label} carries on from an earlier stage, which has another `{key}` for it."
                raise at.refusal(name, f"{problem} Give both the same.")
        return first.name

    def note(self, note: str) -> None:
        self.ours.notes.append(note)

    def departs(self, *ways: str) -> None:
        """Records where lehr does otherwise than their trainer, on purpose."""
        self._departures += [way for way in ways if way not in self._departures]

    def path(self, written: str) -> str:
        """From the working folder, as they take it; or from the file's, if it is only there."""
        places = [os.path.normpath(base / os.path.expanduser(written)) for base in self._bases()]  # noqa: PTH111
        return next((place for place in places if os.path.exists(place)), places[0])  # noqa: PTH110, never raises

    def reference(self, written: str) -> str:
        """A path, or else a name on the hub."""
        is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", written) and not written.endswith(".json")
        return written if is_name and not os.path.exists(self.path(written)) else self.path(written)  # noqa: PTH110

    def dataset(self, written: str, config: str | None, split: str) -> dict[str, Any]:
        """The keys of a source for what `datasets` would load."""
        place = self.reference(written)
        if os.path.isfile(place):  # noqa: PTH113, never raises
            return {"path": place}
        return {"dataset" if Path(place).is_absolute() else "hub": place, "config": config, "split": split}

    def unknown(self) -> Iterator[tuple[Section, str]]:
        for section in self.sections:
            for name in section.tree:
                if name not in section.known:
                    yield section, name

    def finished(self) -> Document:
        self.set("eval.enabled", False)  # neither validates
        if self.ignored:
            keys = (re.sub(r"\.\d+\.", ".*.", ".".join(key)) for key in self.ignored)
            listed = ", ".join(dict.fromkeys(keys))
            self.note(f"Ignored, as they only tune {self.trainer}'s speed or change no result: {listed}.")
        heading = f"Where lehr departs from {self.trainer} on purpose:"
        self.note("\n  ".join([heading, *self._departures]))
        return self.ours

    def _bases(self) -> list[Path]:
        return [Path.cwd(), self.theirs.path.parent] if self.theirs.path else [Path.cwd()]


def is_near(name: str, known: Iterable[str]) -> bool:
    """So near that it is a slip of the hand."""
    return bool(get_close_matches(name.lower(), list(known), cutoff=0.8 if len(name) < 8 else 0.88))


def expert_ranks(section: Section, name: str, has_experts: bool) -> None:
    ranks = section.get(name, count, 1)
    if ranks == 1:
        return
    if not has_experts:
        raise section.refusal(name, "the model has no experts to share out. Set it to 1.")
    section.gives("parallel.expert", name, ranks)


def precision(section: Section, name: str) -> str:
    types = choice(bfloat16="bf16", bf16="bf16", float16="fp16", fp16="fp16", float32="fp32", fp32="fp32")
    return section.get(name, types, "bf16")
