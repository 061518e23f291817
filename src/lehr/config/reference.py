"""The run file's keys as a JSON Schema and as a table, both made from the dataclasses and their comments."""

import inspect
import json
import re
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from lehr import values
from lehr.config.model import Model
from lehr.config.run import Run
from lehr.config.schema import default_of, hints_of, is_section, parser_of, required, sections_in, to_plain

_NUMBER = r"^[+-]?[\d_.]+([eE][+-]?\d+)?\s*"
_AUTO = {"enum": ["auto", None]}
_HEADING = """# Every key of the run file

`lehr schema --markdown` makes this page from the code; [the run file](run-file.md) explains how the keys work together. A key without a default is left open, for lehr to choose. `lehr schema` prints the same as a [JSON Schema](../run.schema.json), which editors use through a first line like `# yaml-language-server: $schema=run.schema.json`.
"""  # noqa: E501, one paragraph


def json_schema() -> dict[str, Any]:
    sections = {section.__name__: _section_schema(section) for section in _sections()}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A run file of lehr"}
    return heading | sections.pop(Run.__name__) | {"definitions": sections}


def schema_text() -> str:
    """With a line for each key."""

    def written(value: Any, indent: str = "") -> str:
        if not isinstance(value, dict) or isinstance(value.get("description"), str):
            return json.dumps(value)
        lines = (f"{indent} {json.dumps(key)}: {written(item, indent + ' ')}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return written(json_schema()) + "\n"


def markdown() -> str:
    parts = [_HEADING]
    for section, places in _sections().items():
        title = ", ".join(f"`{place}`" for place in places if place) or "Top level"
        parts.append(f"## {title}\n")
        if hasattr(section, "shorthand"):
            parts.append(f"A bare value stands for `{section.shorthand}`.\n")
        if section is Model:
            parts.append("It also takes the keys of a block, for every layer.\n")
        parts.append("| Key | Takes | Default | Meaning |\n|---|---|---|---|")
        for name, hint in hints_of(section).items():
            if any(name in hints_of(other) for other in _sections() if other in section.__bases__):
                continue  # its own table has it
            default = _default(section, name)
            if isinstance(default, bool):
                default = str(default).lower()
            shown = "" if default is None else f"`{default}`"
            cells = f"`{name}`", _takes(hint), shown, _comments(section).get(name, "")
            parts.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        parts.append("")
    return "\n".join(parts)


@cache
def _sections() -> dict[Any, list[str]]:
    """With the keys under which each stands."""
    found: dict[Any, list[str]] = {}
    for section, prefix in sections_in(Run):
        found.setdefault(section, []).append(prefix.rstrip("."))
    return found


def _section_schema(section: Any) -> dict[str, Any]:
    properties = {}
    for name, hint in hints_of(section).items():
        properties[name] = _schema(hint) | {
            "description": f"{_comments(section).get(name, '')} Takes {_takes(hint)}."
        }
        default = _default(section, name)
        if default is not None:
            properties[name]["default"] = default
    # `sources` may come from --data.
    needed = [f.name for f in fields(section) if default_of(f) is MISSING and section is not Run]
    return {"type": "object", "properties": properties, "additionalProperties": False, "required": needed}


def _schema(hint: Any) -> dict[str, Any]:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if required(hint) is not hint:
        return {"anyOf": [_schema(required(hint)), _AUTO]}
    if is_section(hint):
        short = [_schema(hints_of(hint)[hint.shorthand])] if hasattr(hint, "shorthand") else []
        return {"anyOf": [{"$ref": f"#/definitions/{hint.__name__}"}, *short, {"type": "null"}]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if origin is tuple:
        return {"anyOf": [{"type": "array", "items": _schema(arguments[0])}, _schema(arguments[0])]}
    if origin is Annotated and isinstance(arguments[1], values.CodeName):
        return {"type": "string", "examples": list(arguments[1].built_in)}  # which editors offer
    if hint == values.Option:
        return {"type": ["string", "number", "boolean", "array", "null"]}
    if origin is Literal:
        return {"enum": list(arguments)}
    kind = arguments[0] if origin is Annotated else hint
    if kind is bool:
        return {"enum": [True, False, "on", "off", "yes", "no"]}
    suffix = {int: "[kKmMbBtT]?$", float: "%?$", values.Span: "[kKmMbBtT%]?$"}.get(kind, "")
    return {"type": ["string", "number"]} | ({} if kind is str else {"pattern": _NUMBER + suffix})


def _takes(hint: Any) -> str:
    hint = required(hint)
    origin = get_origin(hint)
    arguments = get_args(hint)
    if is_section(hint):
        return "a mapping"
    if origin is dict:
        return f"names, each with {_takes(arguments[1])}"
    if origin is tuple:
        return f"a list, each {_takes(arguments[0])}"
    if origin is Annotated and isinstance(arguments[1], str):
        return f"a {arguments[1]}"
    try:
        parser_of(hint, Path())("")
    except ValueError as expected:  # as every parser says of nothing
        return re.sub(r" \(written like.*", "", str(expected))
    raise AssertionError(hint)


def _default(section: Any, name: str) -> Any:
    default = default_of(next(field for field in fields(section) if field.name == name))
    is_shown = (
        default not in (MISSING, None, (), {})
        and not is_section(type(default))
        and not isinstance(default, tuple)
    )
    return to_plain(default) if is_shown else None


@cache
def _comments(section: Any) -> dict[str, str]:
    """The comment beside each field, or else the one on the lines above it."""
    source = "".join(inspect.getsource(owner) for owner in reversed(section.__mro__[:-1]))
    found = re.findall(r"(?m)^((?:    # .*\n)*)    (\w+): (?:.*?  # (?!noqa)(.*))?", source)
    return {
        name: f"{text[0].upper()}{text[1:].rstrip('.')}."
        for above, name, beside in found
        if (text := beside or " ".join(line.removeprefix("    # ") for line in above.splitlines()))
    }
