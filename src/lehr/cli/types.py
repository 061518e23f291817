"""The run file's parsers as types of command-line arguments."""

import argparse
from collections.abc import Callable
from typing import Any


def typed(parser: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_argument(text: str) -> Any:
        try:
            return parser(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"expected {expected}, found {text!r}") from None

    return parse_argument
