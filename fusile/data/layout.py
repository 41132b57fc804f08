"""Which rows of a CSV file are its title, header and totals. Where one may be data too, the caller must say."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from fusile.data.labels import folded
from fusile.data.numerals import is_number
from fusile.data.problems import Problem, is_missing
from fusile.data.rows import SAMPLE, Row

_TOTAL = r"(grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|somme|suma|итого|合计|合計"
_ANYWHERE = re.compile(rf"({_TOTAL}):?", re.IGNORECASE)
_AT_THE_END = re.compile(rf"({_TOTAL}|average|avg|mean)\b.*|.* total:?", re.IGNORECASE)


def shown(row: Row) -> str:
    return repr(list(row.cells)) if len(row.cells) <= 6 else repr(list(row.cells[:6]))[:-1] + ", ...]"


def _is_name(cell: str) -> bool:
    """`5 cm`, `$5`, `inf` and `n/a` are spoilt numbers."""
    word = cell.lower().lstrip("+-")
    return bool(re.match(r"[\W_]*[^\W\d_]", cell)) and not is_missing(cell) and word not in ("inf", "infinity")


def without_title(rows: list[Row], header: bool | None, names: Collection[str]) -> list[Row]:
    """The rows from the table's first. `names` are those that the caller expects in the header."""
    widths = Counter(len(row.cells) for row in rows[:SAMPLE] if any(map(is_number, row.cells)))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    start = next(n for n, row in enumerate(rows) if len(row.cells) >= width)
    first = rows[start].cells
    is_named = not set(map(folded, names)).isdisjoint(map(folded, first))
    if header is not False and (is_named or all(_is_name(cell) for cell in first if cell)):
        # Short rows above a header are notes, unless they begin as data does.
        return rows[next((n for n in range(start) if is_number(rows[n].cells[0])), start) :]
    # Over `1,5` and `2,25`, a line of text may as well be the header of one column with decimal commas.
    if header or not start or all(is_number(",".join(row.cells)) for row in rows[start:]):
        return rows
    values = {cell for row in rows[start:] for cell in row.cells}
    return list(itertools.dropwhile(lambda row: _is_title(row) and row.cells[0] not in values, rows))


def _is_title(row: Row) -> bool:
    """Whether it is plain text, and not a row of data with another delimiter or in one pair of quotes."""
    text = row.cells[0]
    has_numbers = re.search(r"[;,|\t]\s*[-+.]?\d", text) or sum(map(is_number, text.split())) > 1
    return row.fields == 1 and _is_name(text) and not has_numbers


def has_header(rows: list[Row], numeric: Sequence[int], label: int | None) -> bool:
    """Whether the first row names the columns, given the positions of those that must hold numbers."""
    first = rows[0]
    cells = [first.cells[n] if n < len(first.cells) else "" for n in numeric]
    own_label = first.cells[label : label + 1] if label is not None else ()
    others = (row.cells for row in rows[1:] if row.cells != first.cells)
    labels = Counter(other[label] for other in others if label is not None and label < len(other))
    if not any(map(is_number, cells)) and any(map(_is_name, cells)):
        is_lone = len(first.cells) == 1 < first.fields and any(len(row.cells) > 1 for row in rows[1:2])
        if not is_lone and not any(cell in labels or is_number(cell) for cell in own_label):
            return True
    elif not any(map(_is_name, cells)):
        has_odd_label = any(_is_odd(cell, labels) for cell in own_label)
        counts = _counts_up(first) and (first.cells[:2] == ("0", "1") or not all(map(_counts_up, rows[1:2])))
        heads_numbers = any(_is_name(a) and is_number(b) for row in rows[1:2] for a, b in zip(first.cells, row.cells))
        if not (has_odd_label or counts or heads_numbers):
            return False
    if len(rows) > 1 and any(n < len(rows[1].cells) and _is_name(rows[1].cells[n]) for n in numeric):
        if any(map(is_number, cells)) and any(map(is_number, rows[1].cells)):
            return False  # A column of text is the likelier fault, and has its own message.
    fix = f"pass header=True or header=False, or skip_lines=[{first.line}] if it is neither."
    raise Problem(f"{shown(first)} may be the header or a row of data.", fix, first.line)


def _is_odd(cell: str, labels: Counter[str]) -> bool:
    """Whether it may be the name of this column of labels: text that occurs once, where labels repeat."""
    if cell in labels or not _is_name(cell) or not labels:
        return False
    is_usual = folded(cell) in ("class", "label", "target", "category", "y")
    return is_usual or labels.total() >= 2 * len(labels) or all(map(is_number, labels))


def _counts_up(row: Row) -> bool:
    """Whether its numbers rise in even steps, as years, wavelengths and pandas' default names do."""
    numbers = [cell for cell in row.cells if is_number(cell)]
    if not all(cell.isdecimal() and len(cell) < 10 for cell in numbers):
        return False
    steps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
    return steps == {1} or len(numbers) > 2 and len(steps) == 1 and min(steps) > 0


def require_even(rows: list[Row], first: Row, width: int) -> None:
    for row in rows:
        if not len(row.cells) <= width <= row.fields:
            count = len(row.cells) if len(row.cells) > width else row.fields
            cause = f"{shown(row)} has {count} values, but line {first.line}, {shown(first)}, has {width}."
            fix = "put quotes around a value with a separator in it" if count > width else "add what is missing"
            if width == 1 and is_number(",".join(row.cells)):
                fix = "pass decimal=',' if that is one number"
            raise Problem(cause, f"{fix}, or list the lines that are not data in skip_lines=.", row.line)


def refuse_named_totals(rows: list[Row], columns: Sequence[Sequence[str]], texts: Collection[int]) -> None:
    """A row that calls itself a total. `texts` are the columns that need not hold numbers."""
    for position, cells in enumerate(columns):
        if _AT_THE_END.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
            raise _totals(rows[-1], f"{cells[-1]!r} marks a row of totals.", is_last=True)
        for cell in filter(_ANYWHERE.fullmatch, dict.fromkeys(cells) if position in texts else ()):
            raise _totals(rows[cells.index(cell)], f"{cell!r} marks a row of totals.", is_last=False)


def refuse_sums(rows: list[Row], values: np.ndarray) -> None:
    """A last row that is the sum of the others in every column. `values` has the shape (columns, rows)."""
    above, last = values[:, :-1], values[:, -1]
    if (np.count_nonzero(above, axis=1) >= 3).any() and last.any() and np.allclose(above.sum(axis=1), last, 1e-4, 0):
        raise _totals(rows[-1], f"{shown(rows[-1])} is the sum of the rows above, so it may be their totals.", True)


def _totals(row: Row, cause: str, is_last: bool) -> Problem:
    drop = "totals=True" if is_last else f"skip_lines=[{row.line}]"
    return Problem(cause, f"pass {drop} to leave it out, or totals=False if it is data.", row.line)
