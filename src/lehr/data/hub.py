"""A data set on the Hugging Face hub as segments of remote files, at one revision.

The listing is cached by commit, so a prepared run needs no network. A file is downloaded when its segment
is built, carries on from the byte at which it was interrupted, and is removed once it is tokenized.
"""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers

from lehr.config.run import Source
from lehr.data.cache import Cache, key_of
from lehr.data.discover import DataFile
from lehr.data.hub_layout import select_files
from lehr.data.permutation import Permutation
from lehr.data.prepare import Input, Segment
from lehr.errors import Refusal

log = logging.getLogger(__name__)

SEGMENT_FILES = 4
SEGMENT_BYTES = 2**30
RETRY_PAUSES = (1, 2, 4, 8, 15, 30, 60)  # in seconds

Result = TypeVar("Result")


class Unreachable(Refusal):
    """The hub gave no answer, as opposed to the answer no."""


def list_segments(source: Source, seed: int, cache: Cache, patient: bool) -> tuple[str, list[Segment]]:
    """The commit, and the segments in the order in which the run reads them."""
    commit, files = _listing(source, cache, patient)
    inputs = [
        Input(f"{source.hub}/{name}", size, oid, partial(_downloaded, source, commit, name, size, oid, cache))
        for name, size, oid in files
    ]
    if source.shuffle and not source.first:
        order = Permutation(len(inputs), seed)
        inputs = [inputs[order[n]] for n in range(len(inputs))]
    groups: list[list[Input]] = [[]]
    for file in inputs:
        if len(groups[-1]) == SEGMENT_FILES or sum(held.size for held in groups[-1]) >= SEGMENT_BYTES:
            groups.append([])
        groups[-1].append(file)
    return commit, [Segment(source, tuple(group)) for group in groups]


def _listing(source: Source, cache: Cache, patient: bool) -> tuple[str, list[tuple[str, int, str]]]:
    def key(revision: str | None) -> str:
        return key_of(source.hub, source.config, source.split, revision)

    if known := cache.note("listings", key(source.revision)):
        return json.loads(known)
    api = HfApi()
    repository = str(source.hub)
    ask = partial(_retrying, source, patient=patient)
    info = ask(lambda: api.dataset_info(repository, revision=source.revision, timeout=10))

    def tree(folder: str) -> dict[str, RepoFile]:
        entries = partial(api.list_repo_tree, recursive=True, revision=info.sha, repo_type="dataset")
        listed = ask(lambda: list(entries(repository, folder or None)))
        return {entry.path: entry for entry in listed if isinstance(entry, RepoFile)}

    card: dict[str, Any] = info.card_data.to_dict() if info.card_data else {}
    files = select_files(source, card.get("configs") or [], tree)
    listing = str(info.sha), [(f.path, f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files]
    for revision in {info.sha, source.revision}:
        if revision and listing[0].startswith(revision) and re.fullmatch(r"[0-9a-f]{7,}", revision):
            cache.keep("listings", key(revision), json.dumps(listing))  # a branch would move on
    return listing


@contextmanager
def _downloaded(
    source: Source, commit: str, name: str, size: int, oid: str, cache: Cache
) -> Iterator[DataFile]:
    url = hf_hub_url(str(source.hub), name, repo_type="dataset", revision=commit)
    label = f"{source.hub}/{name}"

    def download_the_rest(path: Path) -> None:
        if constants.HF_HUB_OFFLINE:
            raise OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
        with path.open("ab", buffering=0) as file:
            headers = build_hf_headers()
            shown = PurePosixPath(name).name
            http_get(url, file, resume_size=file.tell(), headers=headers, displayed_filename=shown)

    with cache.writing("downloads", key_of(oid)) as path:
        path.touch()
        if path.stat().st_size < size:
            log.info(f"Downloading {label} ({size / 1e6:,.0f} MB)")
            _retrying(source, partial(download_the_rest, path), patient=True)
        if _object_id(path, oid) != oid:
            path.unlink()
            raise Refusal(f"{label} arrived damaged and was discarded. Run the same command again.")
        yield DataFile.at(path, source, label)


def discard_downloads(segment: Segment, cache: Cache) -> None:
    for file in segment.inputs:
        with cache.writing("downloads", key_of(file.digest)) as path:
            path.unlink(missing_ok=True)


def _object_id(path: Path, like: str) -> str:
    """The hub names a large file by its SHA-256, and a small one as git does."""
    start = hashlib.sha256() if len(like) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def _retrying(source: Source, request: Callable[[], Result], patient: bool) -> Result:
    pauses = iter(RETRY_PAUSES if patient and not constants.HF_HUB_OFFLINE else ())
    while True:
        try:
            return request()
        except Exception as error:  # which ones a dropped connection raises depends on the client's version
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status in (400, 401, 403, 404) or isinstance(error, ValueError):
                raise Refusal(
                    f"the hub has no data set {source.hub} with these files at revision "
                    f"{source.revision or 'main'}, or keeps it from you. Check the names, or `hf auth login`."
                ) from None
            if type(error) is OSError and error.errno:  # the disk, not the network
                raise
            if (pause := next(pauses, None)) is None:
                raise Unreachable(
                    f"cannot reach the hub for {source.hub} ({error}). "
                    "Check the network and run the same command again; nothing downloaded is lost."
                ) from None
            log.warning(f"{source.hub}: {error}. Trying again in {pause} s.")
            time.sleep(pause)
