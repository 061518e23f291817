"""From a file, overrides and shorthand flags to a `Run`, and back to YAML."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lehr.config.blend import is_blend, read_blend, source_name
from lehr.config.document import Document
from lehr.config.paths import is_run_folder
from lehr.config.run import Run
from lehr.config.schema import build, to_plain
from lehr.config.sources import COMPRESSIONS, FORMATS
from lehr.errors import Refusal

MAX_NAMED_SOURCES = 8  # more paths than this after --data are one source
_DATA_SUFFIXES = {*FORMATS, *COMPRESSIONS, ".bin", ".idx", ".ds", ".pt"} - {".json"}  # which is YAML too


def load_run(
    path: str | os.PathLike | None = None,
    *overrides: str,
    data: str | Sequence[str] = (),
    model: str | None = None,
    tokenizer: str | None = None,
    output: str | None = None,
) -> Run:
    """Defaults, then the file (or a run folder's), then the keywords, then `dotted.key=value` overrides."""
    names = {"model": model, "tokenizer": tokenizer, "output": output}
    return complete(read_run_file(path), overrides, data, names)


def read_run_file(path: str | os.PathLike | None) -> Document:
    file = None if path is None else Path(path)
    if file and file.is_dir():
        if not (file := file / "run.yaml").exists():
            raise Refusal(f"{path} has no run.yaml. To train on the text in it, use --data {path}.")
    elif file and file.suffix.lower() in _DATA_SUFFIXES:
        raise Refusal(f"{path} is data, not a run file. To train on it, use --data {path}.")
    document = Document.read(file) if file else Document()
    if file and file.name == "run.yaml" and is_run_folder(file.parent):
        document.set(("output",), str(file.parent))  # a run folder may have been moved or copied
    return document


def complete(
    document: Document, overrides: Sequence[str], data: str | Sequence[str], names: dict[str, str | None]
) -> Run:
    """`names` has the values of top-level keys that were given apart from the file."""
    if data:
        _set_sources(document, [data] if isinstance(data, str) else [str(path) for path in data])
    for key, value in names.items():
        if value is not None:
            document.set((key,), value)
    for override in overrides:
        document.override(override)
    if "sources" not in document.tree:
        build(Run, {**document.tree, "sources": {"data": "."}, "phases": [None]}, (), document)  # typos first
        raise Refusal("There is no text to train on. Add `sources` to the run file, or pass --data FILE.")
    run = replace(build(Run, document.tree, (), document), document=document)
    name = document.path.stem if document.path else source_name(next(iter(run.sources)), ())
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


def _set_sources(document: Document, paths: list[str]) -> None:
    words = paths[0].split() if len(paths) == 1 else paths
    weights = read_blend(words) if is_blend(words) and not os.path.exists(paths[0]) else {}  # noqa: PTH110
    sources: dict[str, Any] = {}
    if not weights and len(paths) > MAX_NAMED_SOURCES:  # a glob that the shell has expanded
        sources[source_name(str(Path(paths[0]).absolute().parent), ())] = {"path": paths}
    else:
        for path in weights or paths:
            sources[source_name(os.path.normpath(Path.cwd() / path), sources)] = path
    document.set(("sources",), sources)
    phases = document.tree.get("phases")
    for index in range(len(phases) if isinstance(phases, list) else 1) if weights else ():
        document.set(("phases", str(index), "mix"), dict(zip(sources, weights.values(), strict=True)))
