"""Users' text on its way to a terminal or a shell, where it must stay text."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters are shown, so that no text can give the terminal orders."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shell_word(path: Path) -> str:
    """The path as it can be pasted into a command."""
    short = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shell_command([short])


def shell_command(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
