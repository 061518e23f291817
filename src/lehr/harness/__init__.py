"""lm-evaluation-harness on lehr's own model. Only this package imports it, and this module does not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from lehr.config.chat import Chat
from lehr.errors import Refusal
from lehr.saved import SavedModel

OLDEST_VERSION = (0, 4, 13)


@dataclass(frozen=True)
class Request:
    names: Sequence[str]  # of tasks, groups and tags, or globs of them
    few_shot: int | None = None  # by default each task's own
    limit: int | None = None  # of documents in each task
    chat: Chat | None = None  # without it, prompts are plain text
    folder: str | None = None  # of a user's own task files
    plugin_files: Sequence[str] = ()  # whose functions those may name
    seq_len: int | None = None
    device: str | None = None


def evaluate_tasks(saved: SavedModel, request: Request) -> dict[str, dict[str, Any]]:
    """The figures of each task and group."""
    _check_installed()
    from lehr.harness.run import run_tasks

    return run_tasks(saved, request)


def _check_installed() -> None:
    oldest = ".".join(map(str, OLDEST_VERSION))
    way_out = f'Install it with `pip install "lm-eval>={oldest}"`, which is the extra `eval`.'
    try:
        version = metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        raise Refusal(f"--tasks needs lm-evaluation-harness. {way_out}") from None
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_VERSION:
        raise Refusal(f"--tasks needs a newer lm-evaluation-harness than {version}. {way_out}")
