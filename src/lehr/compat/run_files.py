"""Whatever may stand for a run: lehr's own file or folder, or the YAML of nanotron or hyper_parallel."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lehr.compat import hyper_parallel, nanotron
from lehr.config import Run
from lehr.config.blend import is_blend
from lehr.config.document import Document
from lehr.config.load import complete, read_run_file
from lehr.config.schema import is_key, to_plain
from lehr.errors import Refusal

_TRAINERS = {nanotron: nanotron.is_nanotron, hyper_parallel: hyper_parallel.is_hyper_parallel}


class Conversion(NamedTuple):
    settings: dict[str, Any]
    text: str
    notes: list[str]


def load_run(
    path: str | os.PathLike | None = None,
    *overrides: str,
    data: str | Sequence[str] = (),
    model: str | None = None,
    tokenizer: str | None = None,
    output: str | None = None,
) -> Run:
    """Defaults, then the file (or a run folder's), then the keywords, then `dotted.key=value` overrides.

    Over another trainer's file, an override may name a key of lehr's or one of that trainer's.
    """
    if path and Path(path).suffix.lower() == ".py":
        raise Refusal(
            f"{path} is a Python program, and lehr runs no code from a config. Save its config as YAML, "
            'in nanotron with `config.save_as_yaml("config.yaml")`, and name that file.'
        )
    document, names = read_run_file(path), {"model": model, "tokenizer": tokenizer, "output": output}
    for trainer in (trainer for trainer, is_its in _TRAINERS.items() if is_its(document.tree)):
        theirs = [override for override in overrides if _is_theirs(override, trainer.SECTIONS)]
        for override in theirs:
            document.override(override)
        overrides = tuple(override for override in overrides if override not in theirs)
        return _completed(trainer.translate(document), overrides, data, names)
    return complete(document, overrides, data, names)


def converted(path: str, overrides: Sequence[str], data: Sequence[str], names: dict[str, Any]) -> Conversion:
    """Its paths are absolute, so the text can be saved anywhere."""
    run = load_run(path, *overrides, data=data, **names)
    settings = to_plain(run, brief=True)
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=110)
    return Conversion(settings, text, run.document.notes)


def _is_theirs(override: str, sections: Sequence[str]) -> bool:
    key = override.partition("=")[0].strip().split(".")
    is_family = key == ["model", "name"]  # to lehr only a label
    return key[0] in sections and (is_family or not is_key(".".join(key[:2])))


def _completed(document: Document, overrides: Sequence[str], data: str | Sequence[str], names: dict) -> Run:
    """Other weights or data take the place of the file's, whose sizes and phases stay."""
    if base := names.pop("model"):
        document.set(("model", "base"), base)
    paths, own = (
        [data] if isinstance(data, str) else list(map(str, data)),
        document.tree["sources"].get("data", {}),
    )
    if paths and "path" in own and not is_blend(" ".join(paths).split()):
        document.set(("sources", "data", "path"), paths)  # they are read as the file says
        return complete(document, overrides, (), names)
    for phase in document.tree["phases"] if paths else ():
        phase.update(mix=None, sources=None)
    return complete(document, overrides, data, names)
