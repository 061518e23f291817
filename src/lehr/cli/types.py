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


def add_plugin(parser: argparse.ArgumentParser) -> None:
    purpose = "a Python file with your own objective, loss term, optimizer, layer or model; it is run"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=purpose)
