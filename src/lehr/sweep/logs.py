"""What each run has printed, launch after launch. It is also where a failed run's reason is kept."""

import os
from collections.abc import Sequence
from typing import BinaryIO

from lehr.files import explaining_write
from lehr.sweep.folder import Member
from lehr.text import printable, shell_command

PROMPT = "$ lehr "
ERROR = "lehr: "
TAIL_BYTES = 2**16


def open_log(member: Member, words: Sequence[str]) -> BinaryIO:
    """For a launch with these arguments."""
    with explaining_write(member.log):
        member.log.parent.mkdir(parents=True, exist_ok=True)
        file = member.log.open("ab", buffering=0)
        gap = "\n" if file.tell() else ""
        file.write(printable(f"{gap}{PROMPT}{shell_command(words)}\n").encode())
    return file


def last_words(member: Member) -> str:
    """Of its latest launch: lehr's message, or else the last line, which in a traceback is the error."""
    try:
        with member.log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = "\n" + file.read().decode(errors="replace")
    except OSError:
        return ""
    _, prompt, launch = text.rpartition(f"\n{PROMPT}")
    lines = [line for line in launch.splitlines()[bool(prompt) :] if line.strip()]
    messages = [line.removeprefix(ERROR) for line in lines if line.startswith(ERROR)]
    return (messages or lines or [""])[-1].strip()
