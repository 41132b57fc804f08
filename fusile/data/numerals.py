"""Numbers as people write them: with a decimal point or comma, and perhaps with their thousands marked."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fusile.data.problems import Column, Problem, is_missing

_OTHER = {".": ",", ",": "."}
_NAMES = {".": "point", ",": "comma"}
_MINUS = "\N{MINUS SIGN}\N{EN DASH}"
_GAPS = " '’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGN = f"[-+{_MINUS}]?"


def _pattern(mark: str) -> re.Pattern[str]:
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE]{_SIGN}\d+)?"
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER[mark]}{_GAPS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?"
    return re.compile(f"{_SIGN}(?:{plain}|{grouped})")


_NUMBER = {mark: _pattern(mark).fullmatch for mark in _OTHER}
_PLAIN = {
    mark: str.maketrans({mark: "."} | dict.fromkeys(_MINUS, "-") | dict.fromkeys(other + _GAPS))
    for mark, other in _OTHER.items()
}
"""For each decimal mark, what makes its numbers Python's."""


def is_number(cell: str) -> bool:
    return bool(_NUMBER["."](cell) or _NUMBER[","](cell))


def read_numbers(columns: Sequence[Column], decimal: str | None, has_commas: bool) -> np.ndarray:
    """The columns as float64, in the shape (columns, rows). `has_commas` says that commas separate them."""
    mark = decimal or _decimal_mark(columns, has_commas)
    return np.stack([_converted(column, mark, decimal is not None) for column in columns])


def _converted(column: Column, mark: str, is_given: bool) -> np.ndarray:
    text = "\0".join(column.cells)
    values = None
    if re.fullmatch(f"[-+0-9eE{mark}\0]*", text):  # Of these characters, `float` takes just what the pattern does.
        try:
            values = np.array(text.replace(mark, ".").split("\0"), np.float64)
        except ValueError:
            pass
    if values is None:
        for cell in itertools.filterfalse(_NUMBER[mark], column.cells):
            raise _not_a_number(column, cell, mark, is_given)
        values = np.array(text.translate(_PLAIN[mark]).split("\0"), np.float64)
    for row in np.flatnonzero(np.abs(values) > np.finfo(np.float32).max).tolist():
        raise column.problem(column.cells[row], "is too large for float32.", "correct it, or scale the column.")
    return values


def _not_a_number(column: Column, cell: str, mark: str, is_given: bool) -> Problem:
    if is_missing(cell):
        return column.missing(cell)
    if is_number(cell):
        why = f"decimal={mark!r} was passed" if is_given else f"other numbers have a decimal {_NAMES[mark]}"
        return column.problem(cell, f"has a decimal {_NAMES[_OTHER[mark]]}, but {why}.", "use one mark throughout.")
    if any(map(is_number, column.cells)) or re.fullmatch(r"\W?\s?[-\d.,]+\s?\D{0,3}", cell):
        fix = (
            f"write a plain finite number with no unit, or leave the row out with skip_lines=[{column.line_of(cell)}]."
        )
        return column.problem(cell, "is not a number.", fix)
    fix = f"pass label={column.title} if it holds the classes, or leave it out with ignore={column.title}."
    if re.search(r"\d[\s;|,:]+-?\d", cell):
        fix += " If it holds several columns, pass delimiter=."
    return column.problem(cell, "is not a number, and nor is any other value there.", fix)


def _decimal_mark(columns: Sequence[Column], has_commas: bool) -> str:
    """The mark that the numbers prove. `1,234` and `1.234` prove nothing, and need another number to settle them."""
    texts = ["".join(column.cells) for column in columns]
    used = [mark for mark in _OTHER if any(mark in text for text in texts)]
    if not used or used == ["."] and has_commas:
        return "."
    proven: str | None = None
    has_thousands = False
    doubtful: dict[str, tuple[Column, str]] = {}
    for column in columns:
        for cell in column.cells:
            marks = [mark for mark in used if mark in cell]
            fits = [mark for mark in _OTHER if marks and _NUMBER[mark](cell)]
            if len(fits) == 2:
                doubtful.setdefault(marks[0], (column, cell))
            elif fits and proven in (None, fits[0]):
                proven, has_thousands = fits[0], has_thousands or _OTHER[fits[0]] in cell
                if len(used) == 1:
                    return proven
    # One stray `2,5` must not make thousands of every `1.234`: only a number such as `1.234,5` does that.
    for mark, (column, cell) in doubtful.items():
        if mark != proven and not has_thousands and not (mark == "." and has_commas and proven is None):
            fraction, thousands = cell.translate(_PLAIN[mark]), cell.translate(_PLAIN[_OTHER[mark]])
            fix = f"pass decimal={mark!r} for the first, or decimal={_OTHER[mark]!r} for the second."
            raise column.problem(cell, f"is ambiguous: it may be {fraction} or {thousands}.", fix)
    return proven or "."
