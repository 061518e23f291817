"""The two ways in which lehr gives up. Each carries one message for the user and needs no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

# Exit statuses.
REFUSED = 2
FAILED = 1
STOPPED = 75


class Refusal(Exception):
    """Bad input, found before anything is trained or overwritten.

    `key` is the dotted run-file key at fault, from which a caller can look up the line.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key

    def __reduce__(self) -> tuple[object, ...]:
        """For the way to another process. By default the message would go to a subclass's `__init__`."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class Failure(Exception):
    """A run that has started cannot go on."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The way out of a misspelling: the nearest valid word, or else all of them."""
    choices = list(valid)
    nearest = get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}."


def explained(error: BaseException) -> tuple[int, str]:
    """The exit status and the message."""
    if isinstance(error, Refusal):
        return REFUSED, f"{error.key}: {error}" if error.key else str(error)
    if isinstance(error, KeyboardInterrupt):
        return STOPPED, "stopped. Run the same command to carry on from what was saved."
    return FAILED, str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
