"""From a file, overrides and shorthand flags to a `Run`, and back to YAML."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from lehr.config.document import Document
from lehr.config.run import Run
from lehr.config.schema import build, to_plain
from lehr.errors import Refusal

MAX_NAMED_SOURCES = 8  # more paths than this after --data are one source
_DATA_NAME = re.compile(r"\.(txt|md|jsonl|ndjson|csv|tsv|parquet|arrow|zst|gz)$", re.IGNORECASE)


def load_run(
    path: str | os.PathLike | None = None,
    *overrides: str,
    data: str | Sequence[str] = (),
    model: str | None = None,
    tokenizer: str | None = None,
    output: str | None = None,
) -> Run:
    """Defaults, then the file (or a run folder's), then the keywords, then `dotted.key=value` overrides."""
    file = None if path is None else Path(path)
    if file and file.is_dir():
        if not (file := file / "run.yaml").exists():
            raise Refusal(f"{path} has no run.yaml. To train on the text in it, use --data {path}.")
    elif file and _DATA_NAME.search(file.name):
        raise Refusal(f"{path} is data, not a run file. To train on it, use --data {path}.")
    document = Document.read(file) if file else Document()
    if file and file.name == "run.yaml" and file.with_name("record.json").exists():
        document.set(("output",), str(file.parent))  # a run folder may have been moved or copied
    if data:
        document.set(("sources",), _named([data] if isinstance(data, str) else [str(path) for path in data]))
    for key, value in (("model", model), ("tokenizer", tokenizer), ("output", output)):
        if value is not None:
            document.set((key,), value)
    for override in overrides:
        document.override(override)
    if "sources" not in document.tree:
        build(Run, {**document.tree, "sources": {"data": "."}, "phases": [None]}, (), document)  # typos first
        raise Refusal("There is no text to train on. Add `sources` to the run file, or pass --data FILE.")
    run = replace(build(Run, document.tree, (), document), document=document)
    name = file.stem if file else _stem(next(iter(run.sources)))
    return replace(run, output=run.output or str(Path.cwd() / "runs" / name))


def run_from_mapping(mapping: dict[str, Any], *overrides: str) -> Run:
    document = Document(mapping)
    for override in overrides:
        document.override(override)
    return replace(build(Run, document.tree, (), document), document=document)


def run_to_mapping(run: Run) -> dict[str, Any]:
    return to_plain(run)


def dump_run(run: Run) -> str:
    return yaml.safe_dump(to_plain(run), sort_keys=False, allow_unicode=True, default_flow_style=None)


def _named(paths: Sequence[str]) -> dict[str, Any]:
    if len(paths) > MAX_NAMED_SOURCES:  # a glob that the shell has expanded
        return {_stem(str(Path(paths[0]).parent)): {"path": list(paths)}}
    sources: dict[str, Any] = {}
    for path in paths:
        names = (f"{_stem(path)}-{n}" if n > 1 else _stem(path) for n in count(1))
        sources[next(name for name in names if name not in sources)] = path
    return sources


def _stem(path: str) -> str:
    """`books` for books.jsonl.zst, books/ and books/*.txt alike."""
    parts = Path(os.path.normpath(Path.cwd() / path)).parts
    names = (part.split(".")[0] for part in reversed(parts) if not re.search(r"[*?]", part))
    return next(filter(None, (re.sub(r"[^\w-]+", "-", name).strip("-") for name in names)), "data")
