"""A model's text on its way to the terminal, and a user's on its way in."""

import sys
from collections.abc import Iterable

from lehr.chat import Conversation
from lehr.text import printable


def decoded(text: str) -> str:
    """In a locale that is not UTF-8, bytes arrive as surrogates."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def show(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(printable(piece), end="", flush=True)
        text += piece
    print()
    return text


def converse(conversation: Conversation) -> str:
    """Answers each line of standard input, and returns the last answer."""
    is_typed = sys.stdin.isatty()
    answer = ""
    if is_typed:
        print("Type a message and press Enter. Ctrl-C ends the chat.")
    try:
        while True:
            if line := decoded(input("\n> " if is_typed else "")).strip():
                answer = show(conversation.answer(line))
    except (EOFError, KeyboardInterrupt):
        if is_typed:
            print()
    return answer
