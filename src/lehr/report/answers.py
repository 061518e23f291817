"""The sampled answers of each step, with their rewards: one compressed file a step, which appears whole."""

import gzip
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lehr.errors import Refusal
from lehr.files import check_format, writing_file

FORMAT = 1
BYTES_PER_TOKEN = 5  # its id and its text, compressed

_NAME = re.compile(r"step-(\d+)\.json\.gz")


@dataclass(frozen=True)
class Scored:
    text: str  # as the reward saw it
    ids: list[int]  # as they were sampled, with the stop token
    stopped: bool  # else it was cut off
    reward: float
    advantage: float


@dataclass(frozen=True)
class Group:
    source: str
    origin: str  # the task's file and line
    prompt: str
    prompt_ids: list[int]
    answers: list[Scored]

    @property
    def has_signal(self) -> bool:
        return any(answer.advantage for answer in self.answers)


def write(folder: Path, step: int, groups: Sequence[Group]) -> None:
    content = {"format": FORMAT, "step": step, "groups": [asdict(group) for group in groups]}
    folder.mkdir(exist_ok=True)
    with writing_file(_path(folder, step)) as partial:
        partial.write_bytes(gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 6, mtime=0))


def read(folder: Path, step: int) -> list[Group] | None:
    """None for a step that has none."""
    path = _path(folder, step)
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
        check_format(path, content, FORMAT)
        return [
            Group(**group | {"answers": [Scored(**answer) for answer in group["answers"]]})
            for group in content["groups"]
        ]
    except FileNotFoundError:
        return None
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        raise Refusal(f"{path} is damaged. Training does not need it, so it can be deleted.") from None


def kept_steps(folder: Path) -> list[int]:
    found = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)


def keep_until(folder: Path, step: int) -> None:
    """Those of later steps will be sampled again."""
    for later in kept_steps(folder):
        if later > step:
            _path(folder, later).unlink()


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.json.gz"
