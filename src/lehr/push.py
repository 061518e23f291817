"""Uploads an export to the Hugging Face hub, as one commit."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from lehr import __version__
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.seals import CARD
from lehr.errors import Failure, Refusal
from lehr.files import read_json, write_text
from lehr.formats import hf_hub
from lehr.formats.heritage import LICENCE_FILES
from lehr.formats.hf_files import INDEX, weight_files
from lehr.formats.model_card import folder_name
from lehr.formats.peft.config import CONFIG as ADAPTER_CONFIG
from lehr.formats.tensors import shapes_in
from lehr.formats.usage import THIS_MODEL
from lehr.saved import SavedModel

log = logging.getLogger(__name__)

_BASE_KEY = "base_model_name_or_path"
# Of each kind of export. Nothing else leaves the machine, whatever has been put into the folder.
_WHOLE = tuple(hf_hub.WEIGHTS)
_ADAPTER = ("adapter_model.safetensors", ADAPTER_CONFIG)
_GGUF = ("*.gguf", "Modelfile")
_SETTINGS = (*hf_hub.SETTINGS, "tokenizer.model", "vocab.json", "merges.txt")


@dataclass(frozen=True)
class Repository:
    id: str
    url: str
    is_private: bool
    files: list[str]


def check_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise Refusal(f"`{name}` is no name of a repository. Give one like `my-name/my-model`.") from None


def ready_export(path: Path) -> Path | None:
    """The folder that can be uploaded as it is, if `path` is one or is a run that has finished with one."""
    run = RunFolder(path)
    if run.is_run:
        is_whole = run.final.exists() and not run.sealed_model(run.final).damage()
        return run.final if run.status().get("state") == "finished" and is_whole else None
    files = _files_in(path) if path.is_dir() else []
    is_described = "config.json" in files and _matching(files, _WHOLE)
    is_adapter = set(_ADAPTER) <= set(files)
    return path if is_described or is_adapter or _matching(files, ("*.gguf",)) else None


@contextmanager
def exported(saved: SavedModel, format: str, dtype: str | None) -> Iterator[Path]:
    with TemporaryDirectory(prefix="lehr-push-") as scratch:
        folder = Path(scratch) / "export"
        saved.export(folder, format, dtype)
        if format == "hermes" and (card := saved.card("hermes")):  # its own folders have none
            write_text(folder / CARD, card)
        yield folder


def upload(folder: Path, name: str, public: bool) -> Repository:
    files = _files_to_upload(folder)
    _check_weights(folder, files)
    api = HfApi(library_name="lehr", library_version=__version__)
    with _explaining_hub(name):
        repository = _created_or_found(api, name, public)
        _check_target(repository, files, public)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(file, _content(folder / file, repository.id)) for file in files
        ]
        if stale := _stale(repository, files):
            log.warning(f"The repository's earlier {', '.join(stale)} will be only in its history.")
            operations.extend(map(CommitOperationDelete, stale))
        api.create_commit(repository.id, operations, commit_message=f"Upload with lehr {__version__}")
        if public and repository.is_private:
            api.update_repo_settings(repository.id, private=False)
    return Repository(repository.id, repository.url, not public, files)


def _files_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _matching(files: list[str], patterns: tuple[str, ...]) -> list[str]:
    def matches(file: str, pattern: str) -> bool:
        return file.count("/") == pattern.count("/") and fnmatchcase(file, pattern)

    return [file for file in files if any(matches(file, pattern) for pattern in patterns)]


def _files_to_upload(folder: Path) -> list[str]:
    present = _files_in(folder)
    files = _matching(present, (*_WHOLE, *_ADAPTER, *_GGUF, *_SETTINGS))
    if others := sorted({file.partition("/")[0] for file in present if file not in files}):
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        log.warning(f"These are no part of the model, and are not uploaded: {', '.join(others[:5])}{more}.")
    return files


def _check_weights(folder: Path, files: list[str]) -> None:
    """Refuses a missing shard, and a file that is cut short."""
    shards = weight_files(folder) if INDEX in files else ()
    for path in {*shards, *(folder / file for file in _matching(files, ("*.safetensors",)))}:
        shapes_in(path)


def _content(path: Path, repository: str) -> Path | bytes:
    if path.name == CARD:
        return path.read_bytes().replace(THIS_MODEL.encode(), repository.encode())
    return _without_local_base(path) if path.name == ADAPTER_CONFIG else path


def _without_local_base(path: Path) -> Path | bytes:
    config = read_json(path)
    base = str(config.get(_BASE_KEY))
    if not Path(base).is_absolute():
        return path
    name = folder_name(base)
    log.warning(
        f"The adapter's base {base} is not on the hub, and the upload calls it `{name}`. "
        "Others need a copy of it under that name, or else `--base`."
    )
    return json.dumps(config | {_BASE_KEY: name}, indent=2).encode()


def _created_or_found(api: HfApi, name: str, public: bool) -> Repository:
    try:
        url = api.create_repo(name, private=not public)
        return Repository(url.repo_id, str(url), not public, [])
    except HfHubHTTPError as error:
        # It exists, or the token may write only to those that do.
        if error.response.status_code not in (403, 409):
            raise
    url = api.create_repo(name, private=not public, exist_ok=True)
    info = api.model_info(url.repo_id)
    files = [file.rfilename for file in info.siblings or ()]
    return Repository(url.repo_id, str(url), bool(info.private), files)


def _check_target(repository: Repository, files: list[str], public: bool) -> None:
    if not (public or repository.is_private):
        raise Refusal(f"{repository.url} is public. Add --public to upload to it, or name a new repository.")
    # transformers would load the two as one model.
    for ours, theirs, what in ((_WHOLE, _ADAPTER, "an adapter"), (_ADAPTER, _WHOLE, "a whole model")):
        if _matching(files, ours) and not _matching(files, theirs) and _matching(repository.files, theirs):
            raise Refusal(f"{repository.url} holds {what}, which would be mixed with this. Name another.")


def _stale(repository: Repository, files: list[str]) -> list[str]:
    """An earlier upload's weights would be loaded in place of new shards, and its template with them."""
    if not _matching(files, (*_WHOLE, *_ADAPTER)):
        return []
    kept = {*files, *_matching(repository.files, (CARD, *LICENCE_FILES))}
    return [file for file in _matching(repository.files, (*_WHOLE, *_SETTINGS)) if file not in kept]


@contextmanager
def _explaining_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # the client has many, and they differ between its versions
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403):
            way_out = "Run `hf auth login` with a token that has write access, or set HF_TOKEN."
            problem = "The hub does not let your token write" if get_token() else "You need a token to write"
            raise Refusal(f"{problem} to `{name}`. {way_out}") from None
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise Failure(f"The upload to `{name}` failed ({reason}). Run the command again to go on.") from None
