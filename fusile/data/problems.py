"""What is wrong with a CSV file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusile.data.files import Path
from fusile.nn.errors import BadValue, bad_value

_MISSING = {"", "-", "--", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"}


class Problem(Exception):
    """Raised where the file's name is not known. `read_csv` adds it."""

    def __init__(self, cause: str, fix: str | None = None, line: int | None = None) -> None:
        self.cause, self.fix, self.line = cause, fix, line

    def located(self, path: Path) -> BadValue:
        return bad_value(f"{path}{f', line {self.line}' if self.line else ''}: {self.cause}", self.fix)


class Column(NamedTuple):
    title: str
    """Its name in quotes, or its position."""
    cells: Sequence[str]
    lines: Sequence[int]

    def line_of(self, cell: str) -> int:
        return self.lines[self.cells.index(cell)]

    def problem(self, cell: str, cause: str, fix: str) -> Problem:
        """`cause` goes on from the value: "is not a number."."""
        return Problem(f"{cell[:80]!r} in column {self.title} {cause}", fix, self.line_of(cell))

    def missing(self, cell: str) -> Problem:
        fix = f"fill it in, or leave the row out with skip_lines=[{self.line_of(cell)}]."
        return self.problem(cell, "is a missing value.", fix)


def is_missing(cell: str) -> bool:
    """Whether it is empty, a usual word for that, or a spreadsheet's error such as #DIV/0!."""
    cell = cell.lower()
    return cell in _MISSING or cell.startswith(("#n/a", "#div/0", "#value!", "#ref!", "#name?", "#num!", "#null!"))
