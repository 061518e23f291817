"""A sweep's tables, as text that both the terminal and the page can show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lehr.report.tables import print_table


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_text: bool = False  # and else numbers


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    folders: Sequence[str] = ()  # where each row is a run

    @property
    def filled(self) -> list[Column]:
        return [column for column in self.columns if any(column.cells)]

    def print(self) -> None:
        columns = self.filled
        rows = zip(*(column.cells for column in columns), strict=True)
        left = [index for index, column in enumerate(columns) if column.is_text]
        print_table([column.title for column in columns], rows, left)


@dataclass(frozen=True)
class Summary:
    title: str
    tables: list[Table]
    caveats: list[str]
    reasons: list[str]  # of the runs that have diverged or failed
