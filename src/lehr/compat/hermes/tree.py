"""A model in the form of hermes's config.json, in which every object knows where its keys were written."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lehr.errors import Refusal

_JSON_STRUCTURE = re.compile(r'"((?:[^"\\]|\\.)*+)"(\s*:)?|[{}]')


@dataclass(frozen=True)
class Text:
    label: str
    content: str

    def place(self, offset: int) -> str:
        line = self.content.count("\n", 0, offset) + 1
        column = offset - self.content.rfind("\n", 0, offset)
        return f"{self.label}:{line}:{column}"

    def refusal(self, offset: int, problem: str) -> Refusal:
        return Refusal(f"{self.place(offset)}: {problem}")


class Node(dict[str, Any]):
    def __init__(self, values: dict[str, Any], text: Text, offsets: dict[str, int]) -> None:
        """`offsets[""]` is the object's own."""
        super().__init__(values)
        self.text = text
        self.offsets = offsets

    def place(self, *keys: str) -> str:
        """Of the first of these keys that was written, or else of the object."""
        return self.text.place(next(self.offsets[key] for key in (*keys, "") if key in self.offsets))

    def refusal(self, problem: str, *keys: str) -> Refusal:
        return Refusal(f"{self.place(*keys)}: {problem}")


def parse_json(text: Text) -> Node:
    try:
        if not isinstance(json.loads(text.content), dict):
            raise text.refusal(0, "expected a JSON object that describes a model.")
        offsets = _key_offsets(text.content)
        return json.loads(text.content, object_hook=lambda values: Node(values, text, next(offsets)))
    except json.JSONDecodeError as error:
        way_out = "Repair it or, if the file is MAL, end its name in .mal."
        raise text.refusal(error.pos, f"not valid JSON ({error.msg}). {way_out}") from None
    except (RecursionError, ValueError):
        raise text.refusal(0, "is nested too deeply, or holds a number of absurd length.") from None


def _key_offsets(content: str) -> Iterator[dict[str, int]]:
    """Of valid JSON, for each object in the order in which they close, as the decoder builds them."""
    open_objects = []
    for match in _JSON_STRUCTURE.finditer(content):
        if match[0] == "{":
            open_objects.append({"": match.start()})
        elif match[0] == "}":
            yield open_objects.pop()
        elif match[2]:
            open_objects[-1][match[1]] = match.start()
