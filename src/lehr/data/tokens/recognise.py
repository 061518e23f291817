"""Whether a source's paths name token files, and which format each has."""

import re
from pathlib import Path, PurePath

import numpy as np

from lehr.config.paths import matches
from lehr.config.sources import Source
from lehr.data.discover import files_under, format_of
from lehr.data.tokens import flat
from lehr.data.tokens.datatrove import SIDECARS, DatatroveFile
from lehr.data.tokens.file import DAMAGED, Mapped, TokenFile
from lehr.data.tokens.megatron import MegatronFile
from lehr.errors import Refusal

PRESET_SUFFIXES = (".pt", ".pth")
_SUFFIXES = {"megatron": (".bin",), "datatrove": (".ds",), "bin": (".bin",), "preset_pt": PRESET_SUFFIXES}
_FOR_EVALUATION = re.compile(r"(^|[-_.])(val|valid|validation|eval|evaluation|test)[-_.]", re.IGNORECASE)


def token_paths(source: Source) -> tuple[list[Path], list[Path]]:
    """The files of ids, and those of a folder that are passed over. Both are empty for a source of text."""
    if not source.has_tokens and (source.format or source.kind or source.fields):
        return [], []
    found = {pattern: _of_pattern(pattern, source) for pattern in source.path or ()}
    paths = list(dict.fromkeys(path for named, _ in found.values() for path in named))
    for pattern in (pattern for pattern, (named, _) in found.items() if not named):
        if paths or source.has_tokens:
            suffixes = ", ".join(_suffixes(source))
            raise Refusal(f"{pattern} holds no token file ({suffixes}). Text needs a source of its own.")
    return paths, [path for _, passed_over in found.values() for path in passed_over]


def is_preset(path: Path, source: Source) -> bool:
    return source.format == "preset_pt" or (not source.format and path.suffix.lower() in PRESET_SUFFIXES)


def open_file(path: Path, source: Source) -> TokenFile:
    stated = np.dtype(source.dtype).newbyteorder("<") if source.dtype else None
    file = _opened(path, source, stated)
    if stated and file.dtype.itemsize != stated.itemsize:
        raise file.data.refusal(f"has a token width of {file.dtype.name}, not {stated.name}", "Correct that.")
    return file


def _opened(path: Path, source: Source, stated: np.dtype | None) -> TokenFile:
    if source.format == "datatrove" or (not source.format and path.suffix.lower() == ".ds"):
        return DatatroveFile(path, stated)
    if source.format == "megatron" or (not source.format and _has_index(path)):
        return MegatronFile(path)
    data = Mapped(path)
    if manifest := flat.hanse_manifest(path):
        return flat.open_hanse(data, manifest)
    return flat.open_llmc(data) if flat.is_llmc(data) else flat.open_bare(data, stated)


def _suffixes(source: Source) -> tuple[str, ...]:
    return _SUFFIXES.get(source.format or "", (".bin", ".ds", *PRESET_SUFFIXES))


def _of_pattern(pattern: str, source: Source) -> tuple[list[Path], list[Path]]:
    named, suffixes = matches(pattern), _suffixes(source)
    if len(named) == 1 and named[0].is_file():
        path = _data_of(named[0])
        return [path] if source.has_tokens or path.suffix.lower() in suffixes else [], []
    files = [path for match in named for path in (_in_folder(match, suffixes) if match.is_dir() else [match])]
    paths = sorted({p for p in map(_data_of, files) if p.suffix.lower() in suffixes}, key=PurePath.as_posix)
    if not paths or (not source.has_tokens and _is_text(files, paths)):
        return [], []
    for path in (path for path in paths if not path.exists()):
        raise Refusal(f"{path} is missing, though its index is there. {DAMAGED}")
    apart = [path for path in paths if path not in named and _FOR_EVALUATION.search(path.name)]
    return ([path for path in paths if path not in apart], apart) if apart != paths else (paths, [])


def _in_folder(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Shards that lie directly in it make the set, as writers leave their drafts in folders below."""
    files = files_under(folder)
    direct = [path for path in files if path.parent == folder]
    has_shards = any(path.suffix.lower() in suffixes for path in direct)
    return direct + [path for path in files if path.parent != folder and (format_of(path) or not has_shards)]


def _data_of(path: Path) -> Path:
    """The file of ids that an index belongs to."""
    if path.suffix.lower() == ".idx":
        return path.with_suffix(".BIN" if path.suffix.isupper() else ".bin")
    is_index = path.suffix == SIDECARS[0] and path.stem.lower().endswith(".ds")
    return path.with_suffix("") if is_index else path


def _has_index(path: Path) -> bool:
    return any(path.with_suffix(suffix).exists() for suffix in (".idx", ".IDX"))


def _is_text(files: list[Path], paths: list[Path]) -> bool:
    """Text wins over token files beside it, unless it is only what their writers leave there."""
    texts = [path for path in files if format_of(path) and not path.name.lower().startswith("readme")]
    if any(format_of(path) != "json" for path in texts):
        return True
    is_certain = (p.suffix.lower() == ".ds" or _has_index(p) or flat.hanse_manifest(p) for p in paths)
    return bool(texts) and not any(is_certain)
