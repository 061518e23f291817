"""Gives a refusal the key of the run file that it is about, from which its line is found."""

from collections.abc import Iterator
from contextlib import contextmanager

from lehr.errors import Refusal


@contextmanager
def about(key: str) -> Iterator[None]:
    """For a refusal that has no key of its own."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(str(refusal), refusal.key or key) from None


@contextmanager
def within(section: str) -> Iterator[None]:
    """For a refusal whose key is relative to this section."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(str(refusal), f"{section}.{refusal.key}" if refusal.key else section) from None
