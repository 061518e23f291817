"""Another trainer's YAML on its way to a run file.

Every key of theirs is read, listed as ignored, or refused. Nothing here opens data or uses the network.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from lehr.config.blend import source_name
from lehr.config.document import Document, Key, Origin
from lehr.config.schema import locate
from lehr.errors import Refusal
from lehr.values import number, whole_number

T = TypeVar("T")

ENDLESS = 10**12  # random ids
ALL_CHECKPOINTS = 10**6  # neither trainer deletes any

count, natural = whole_number(1), whole_number(0)
positive = number("a number above 0", lambda value: value > 0)
non_negative = number("a number of 0 or more", lambda value: value >= 0)
below_one = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
share = number("a number from 0 to 1", lambda value: 0 <= value <= 1)


def flag(word: str) -> bool:
    if word.lower() not in ("true", "yes", "on", "y", "t", "1", "false", "no", "off", "n", "f", "0"):
        raise ValueError("true or false")
    return word.lower() in ("true", "yes", "on", "y", "t", "1")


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

    def __init__(self, owner: "Translation", key: Key, tree: Any) -> None:
        self.owner, self.key, self.tree = owner, key, {} if tree is None else tree
        self.known: set[str] = set()
        if not isinstance(self.tree, dict):
            raise self.refusal("", "expected a mapping of `key: value` lines.")
        owner.sections.append(self)

    def raw(self, name: str) -> Any:
        self.known.add(name)
        return self.tree.get(name)

    def get(self, name: str, parse: Callable[[str], T], default: Any = None) -> T | Any:
        return default if (value := self.raw(name)) is None else self.parsed(name, value, parse)

    def need(self, name: str, parse: Callable[[str], T]) -> T:
        self._check_given(name)
        return self.parsed(name, self.raw(name), parse)

    def each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Of a list, or of one value."""
        values = [] if (value := self.raw(name)) is None else value if isinstance(value, list) else [value]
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
        return Section(self.owner, (*self.key, name), self.raw(name))

    def matching(self, *patterns: str) -> list[str]:
        """The keys that are set."""
        self.known |= {*patterns, *(n for n in self.tree if any(fnmatchcase(n, p) for p in patterns))}
        return [n for n in self.tree if self.tree[n] is not None and any(fnmatchcase(n, p) for p in patterns)]

    def ignore(self, *patterns: str) -> None:
        self.owner.ignored += [(*self.key, name) for name in self.matching(*patterns)]

    def refuse(self, reason: str, *patterns: str) -> None:
        """If any such key is set."""
        for name in self.matching(*patterns):
            raise self.refusal(name, reason)

    def refusal(self, name: str, problem: str) -> Refusal:
        return locate(Refusal(problem), self.owner.theirs, (*self.key, *filter(None, [name])))

    def gives(self, key: str, name: str, value: Any) -> Any:
        """Sets lehr's dotted `key`, whose faults are then reported at this section's `name`."""
        self.owner.set(key, value, (*self.key, *filter(None, [name])))
        return value

    def copy(self, key: str, name: str, parse: Callable[[str], T], default: Any = None) -> T | Any:
        """A default of ... means that the key must be there."""
        return self.gives(
            key, name, self.need(name, parse) if default is ... else self.get(name, parse, default)
        )

    def _check_given(self, name: str) -> None:
        if self.raw(name) is None:
            near = [other for other in self.tree if other not in self.known and is_near(other, [name])]
            raise self.refusal("", f"`{name}` is missing. " + (f"Is it `{near[0]}`?" if near else "Add it."))


class Translation:
    def __init__(self, theirs: Document, trainer: str) -> None:
        self.theirs, self.trainer = theirs, trainer
        self.ours = Document(origins={(): Origin(theirs.origin(()).label, Path.cwd())}, path=theirs.path)
        self.sections: list[Section] = []
        self.ignored: list[Key] = []
        self._departures: list[str] = []
        self._sources: dict[Any, tuple[str, dict[str, Any]]] = {}
        self.root = Section(self, (), theirs.tree)

    def set(self, key: str, value: Any, origin: Key = ()) -> None:
        if value is not None:
            self.ours.set(parts := tuple(key.split(".")), value)
            place = Origin(
                self.theirs.origin(origin).label + f" ({'.'.join(origin)})" * bool(origin), Path.cwd()
            )
            known = self.ours.origins
            for depth in range(1, len(parts) + 1):
                if known[parts[:depth]].label == "command line":
                    known[parts[:depth]] = place if depth == len(parts) else known[()]

    def source(self, at: Section, name: str, identity: Any, label: str, keys: dict[str, Any]) -> str:
        """The name of the source with this identity, which is added at its first use."""
        keys = {key: value for key, value in keys.items() if value is not None}
        if identity not in self._sources:
            self._sources[identity] = source_name(label, [own for own, _ in self._sources.values()]), keys
            at.gives(f"sources.{self._sources[identity][0]}", name, keys)
        own, earlier = self._sources[identity]
        for key in sorted((earlier.keys() | keys.keys()) - {"seed", "dtype"}):
            if earlier.get(key) != keys.get(key):
                problem = f"{label} carries on from an earlier stage, which has another `{key}` for it."
                raise at.refusal(name, f"{problem} Give both the same.")
        return own

    def departs(self, *ways: str) -> None:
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
        return ((part, name) for part in self.sections for name in part.tree if name not in part.known)

    def finished(self) -> Document:
        self.set("eval.enabled", False)  # neither validates
        if self.ignored:
            listed = ", ".join(
                dict.fromkeys(re.sub(r"\.\d+\.", ".*.", ".".join(key)) for key in self.ignored)
            )
            self.ours.notes.append(
                f"Ignored, as they only tune {self.trainer}'s speed or change no result: {listed}."
            )
        heading = f"Where lehr departs from {self.trainer} on purpose:"
        self.ours.notes.append("\n  ".join([heading, *self._departures]))
        return self.ours

    def _bases(self) -> list[Path]:
        return [Path.cwd(), *([self.theirs.path.parent] if self.theirs.path else [])]


def is_near(name: str, known: Iterable[str]) -> bool:
    """So near that it is a slip of the hand."""
    return bool(get_close_matches(name.lower(), list(known), cutoff=0.8 if len(name) < 8 else 0.88))


def precision(section: Section, name: str) -> str:
    return section.get(name, choice(bfloat16="bf16", bf16="bf16", float32="fp32", fp32="fp32"), "bf16")
