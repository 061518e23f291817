"""Whether what a run names on disk is there. It is asked before anything slow is imported."""

import glob
from collections.abc import Iterator
from pathlib import Path

from lehr.config.run import Run
from lehr.config.schema import locate
from lehr.errors import Refusal

RECORD = "record.json"


def matches(pattern: str) -> list[Path]:
    """What a path or glob names, which is never nothing."""
    path = Path(pattern)
    try:
        if path.exists():
            if not (path.is_file() or path.is_dir()):
                raise Refusal(f"{path} is a pipe or device, and lehr reads data twice. Save it to a file.")
            return [path]
        if pair := megatron_pair(path):
            return [pair]
        # The part that exists is taken literally, as it may hold brackets.
        root = next((parent for parent in path.parents if parent.exists()), Path())
    except OSError as error:
        raise Refusal(f"Cannot read {pattern:.300}: {error.strerror}. Check the path.") from None
    # Unlike Path.glob, it leaves hidden files out, as a shell does.
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        problem = "matches no file" if glob.has_magic(path.name) else "does not exist"
        raise Refusal(
            f"{pattern} {problem}. Paths are relative to the run file, "
            "and on the command line to the working folder."
        )
    return [root / name for name in names]


def is_run_folder(folder: Path) -> bool:
    """By what lehr writes into files whose names could be anybody's. Any will do, as each may be damaged."""
    checkpoints = folder.glob("checkpoints/step-*/checkpoint.json")
    return (
        _opens_with(folder / RECORD, b'"lehr_run"')
        or _opens_with(folder / "events.jsonl", b'"event": "launch", "step"')
        or any(_opens_with(path, b'"record": {') for path in checkpoints)
    )


def _opens_with(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(100)


def megatron_pair(prefix: Path) -> Path | None:
    """One of the two files that Megatron names by their common prefix."""
    pair = (Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx"))
    return next((file for file in pair if file.is_file()), None)


def check_paths(run: Run) -> None:
    for key, pattern in _named_paths(run):
        try:
            matches(pattern)
        except Refusal as refusal:
            raise locate(Refusal(str(refusal), key), run.document) from None


def _named_paths(run: Run) -> Iterator[tuple[str, str]]:
    """Each path or glob, after its key."""
    sections = {"sources": run.sources}
    if run.eval.enabled:
        sections |= {"eval.sources": run.eval.sources, "eval.choices": run.eval.choices}
        sections["eval.answers"] = run.eval.answers
    for section, sources in sections.items():
        for name, source in sources.items():
            for pattern in source.path or ():
                yield f"{section}.{name}", pattern
            if source.dataset:
                yield f"{section}.{name}", source.dataset
    if is_run_folder(Path(run.output or "")):  # a run that has begun has its own copies of the rest
        return
    if run.tokenizer and run.tokenizer.path and Path(run.tokenizer.path).is_absolute():
        yield "tokenizer", run.tokenizer.path
    if run.model and run.model.base and Path(run.model.base).is_absolute():
        yield "model", run.model.base
