"""Small files and whole folders on disk. What is written here appears whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lehr.errors import Failure, Refusal

PARTIAL_SUFFIX = ".lehr-partial"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def read_text(path: Path, limit_mb: int) -> str:
    """A settings file of the user's."""
    try:
        if path.stat().st_size > limit_mb << 20:
            raise Refusal(f"{path} is larger than the limit of {limit_mb} MB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, limit_mb=256))
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}:{error.lineno}: not valid JSON ({error.msg}). Restore the file.") from None
    except RecursionError:
        raise Refusal(f"{path} is nested too deeply. Is it the right file?") from None
    except ValueError:
        raise Refusal(f"{path} has a number with too many digits. Restore the file.") from None
    if not isinstance(value, dict):
        raise Refusal(f"{path} does not hold a JSON object. Is it the right file?")
    return value


def check_format(path: Path, content: dict[str, Any], newest: int) -> None:
    if content["format"] > newest:
        raise Refusal(
            f"{path} has format {content['format']}, and this lehr reads up to {newest}. Upgrade lehr."
        )


def tensor_spans(path: Path) -> dict[str, range]:
    """The bytes that a safetensors file's header gives each tensor. A garbled one raises what Python does."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
    offsets = {key: entry["data_offsets"] for key, entry in header.items() if key != "__metadata__"}
    return {key: range(8 + length + start, 8 + length + end) for key, (start, end) in offsets.items()}


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lack_of_disk(path: Path, needed: int) -> str | None:
    free = shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
    if needed <= free:
        return None
    return f"need {needed / 1e6:,.0f} MB of disk in {path}, and {free / 1e6:,.0f} MB are free."


def aside(path: Path) -> Path:
    """Where `path` is assembled or taken apart, under a name that no reader looks for."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def move(source: Path, target: Path) -> None:
    """Windows refuses while a job script or a virus scanner has either open, which is soon over."""
    for pause in (0.01, 0.1, 0.4, 1.5, 3.0):
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """Yields a path whose file replaces `path` once it is complete and on disk."""
    partial = aside(path)
    try:
        yield partial
        sync_file(partial)
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_text(path: Path, text: str) -> None:
    with writing_file(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `path` once it is complete and on disk.

    No portable call swaps two folders, so in one that exists each file is replaced atomically instead.
    """
    partial = aside(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for entry in partial.rglob("*"):
            if entry.is_dir():
                sync_folder(entry)
            else:
                sync_file(entry)
        sync_folder(partial)
        if path.exists():
            _move_files(partial, path)
        else:
            move(partial, path)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    for entry in sorted(source.iterdir()):
        if entry.is_dir() and (target / entry.name).is_dir():
            _move_files(entry, target / entry.name)
        else:
            move(entry, target / entry.name)
    sync_folder(target)


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under the real name."""
    shutil.rmtree(aside(path), ignore_errors=True)
    shutil.rmtree(path.rename(aside(path)))


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explaining_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Make room or mend the cause, then run the same command again."
        ) from None


@contextmanager
def explaining_map(path: Path) -> Iterator[None]:
    """A map counts whole against the address space, which job schedulers often limit."""
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:  # from Python, safetensors and torch
        if os.strerror(errno.ENOMEM) not in str(error):
            raise
        raise Refusal(
            f"Cannot map {path} ({path.stat().st_size / 1e6:,.0f} MB) into memory, most likely for a limit "
            "on the address space. Raise it with `ulimit -v`, or in the job's settings."
        ) from None
