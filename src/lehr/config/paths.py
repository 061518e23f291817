"""Whether what a run names on disk is there. It is asked before anything slow is imported."""

import glob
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
    if not (record := folder / RECORD).is_file():
        return False
    with record.open("rb") as file:
        return b'"lehr_run"' in file.read(100)  # the name alone could be anybody's


def megatron_pair(prefix: Path) -> Path | None:
    """One of the two files that Megatron names by their common prefix."""
    pair = (Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx"))
    return next((file for file in pair if file.is_file()), None)


def check_paths(run: Run) -> None:
    sections = {"sources": run.sources, "eval.sources": run.eval.sources if run.eval.enabled else {}}
    sections["eval.choices"] = run.eval.choices if run.eval.enabled else {}
    named = [
        (f"{section}.{name}", pattern)
        for section, sources in sections.items()
        for name, source in sources.items()
        for pattern in source.path or filter(None, [source.dataset])
    ]
    if not is_run_folder(Path(run.output or "")):  # a run that has begun has its own copies of these
        others = {"tokenizer": run.tokenizer and run.tokenizer.path, "model": run.model and run.model.base}
        named += [(key, place) for key, place in others.items() if place and Path(place).is_absolute()]
    for key, pattern in named:
        try:
            matches(pattern)
        except Refusal as refusal:
            raise locate(Refusal(str(refusal), key), run.document) from None
