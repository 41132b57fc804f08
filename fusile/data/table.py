"""Reading features and labels from a CSV file."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.data import labels, layout
from fusile.data.files import Path
from fusile.data.numerals import read_numbers
from fusile.data.problems import Column, Problem
from fusile.data.rows import Row, read_rows
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value

Columns = str | int | Sequence[str | int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """What `read_csv` gives. It unpacks as `x, y`, and `split` deals it into two tables."""

    x: np.ndarray
    """The features, in float32 and the shape (rows, features)."""
    y: np.ndarray | None
    """Labels in int64 and the shape (rows,), or targets in float32 and the shape (rows, targets)."""
    x_names: tuple[str, ...] | None
    """The names of the columns of `x`, if the file has a header."""
    y_names: tuple[str, ...] | None
    classes: labels.Classes | None
    """What each label stands for. None if the labels are the file's own numbers."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y))


class _Choice(NamedTuple):
    """Columns, as the caller gave them or as positions."""

    features: list[Any]
    target: list[Any]
    label: list[Any]
    ignore: list[Any]


def read_csv(
    path: Path,
    *,
    label: str | int | None = None,
    target: Columns = None,
    features: Columns = None,
    ignore: Columns = None,
    classes: Sequence[str] | Sequence[int] | None = None,
    header: bool | None = None,
    totals: bool | None = None,
    skip_lines: Iterable[int] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a CSV file, which may be gzipped. Columns go by name, or by position from 0.

    `y` is the `label` column of classes, or the `target` columns of numbers. `x` is the `features`, by default every
    other column but those to `ignore`. `classes` fixes the labels' numbers: pass the training file's for a test file.

    The rest is found from the file, and an error asks for what the file leaves in doubt: whether the first row is a
    `header` and the last holds `totals`, the `skip_lines` (from 1) that are not data, and the marks in use.
    """
    given = {"features": features, "target": target, "label": label, "ignore": ignore}
    choice = _Choice(**{name: _listed(name, value) for name, value in given.items()})
    if label is not None and target is not None:
        raise bad_value("Both `label` and `target` were passed.", "pass `label` for classes, or `target` for numbers.")
    if len(choice.label) > 1:
        raise bad_value(f"`label` must be one column, but is {label!r}.")
    if classes is not None and label is None:
        raise bad_value("`classes` was passed with no `label`.", "name the column that holds them with label=.")
    _check_format(header, totals, skip_lines, delimiter, decimal)
    skipped = [whole("skip_lines", line) for line in skip_lines]
    known = None if classes is None else labels.as_classes(classes)
    try:
        rows, delimiter = read_rows(path, encoding, delimiter, decimal, skipped)
        names, rows, choice = _arranged(rows[:-1] if totals else rows, header, choice)
        return _table(names, rows, choice, known, totals is None, decimal, delimiter == ",")
    except Problem as problem:
        raise problem.located(path) from None


def _listed(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    columns = list(value) if isinstance(value, Iterable) and not isinstance(value, str | set) else [value]
    if any(isinstance(column, bool) or not isinstance(column, str | numbers.Integral) for column in columns):
        raise bad_type(f"`{name}` takes the names or positions of columns, but is {value!r}.")
    if not columns and name != "ignore":
        raise bad_value(f"`{name}` names no column.", "name one, or pass None.")
    return columns


def _check_format(header: Any, totals: Any, skip_lines: Any, delimiter: Any, decimal: Any) -> None:
    for name, value in (("header", header), ("totals", totals)):
        if not isinstance(value, bool | None):
            raise bad_type(f"`{name}` must be True, False or None, but is {value!r}.")
    if not isinstance(skip_lines, Iterable):
        raise bad_type(f"`skip_lines` must list line numbers, but is {skip_lines!r}.", "write it as skip_lines=[1, 2].")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise bad_value(f"`delimiter` must be one character that is no quote or line end, but is {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise bad_value(f"`decimal` must be '.' or ',', but is {decimal!r}.")


def _arranged(rows: list[Row], header: bool | None, choice: _Choice) -> tuple[list[str] | None, list[Row], _Choice]:
    """The header's names, the rows of data, and the positions of the chosen columns."""
    if not rows:
        raise Problem("The file has no rows of data.")
    wanted = [column for columns in choice for column in columns if isinstance(column, str)]
    if wanted and header is False:
        raise Problem(f"With header=False, no column is called {wanted[0]!r}.", "give its position, from 0.")
    rows = layout.without_title(rows, header, wanted)
    first = rows[0]
    width = len(first.cells)
    if first.fields > width:  # Its last value may be missing, or the separator may be a spare one.
        width = min(first.fields, max(len(row.cells) for row in rows))
    names = [labels.composed(name) for name in first.cells] + [""] * (width - len(first.cells))
    names[0] = names[0].removeprefix("# ")  # As np.savetxt writes it.
    is_implied, choice = not choice.features, _positions(choice, names, first)
    if header is None:
        header = bool(wanted) or layout.has_header(rows, choice.features + choice.target, (*choice.label, None)[0])
    if header and len(rows) == 1:
        raise Problem(f"The file has the header {layout.shown(first)}, but no rows of data.", line=first.line)
    layout.require_even(rows[header:], first, width)
    for position in choice.features if header and is_implied else ():
        if not names[position]:
            cause = (
                f"Column {position} has no name in the header {layout.shown(first)}, so it may be the rows' numbers."
            )
            raise Problem(cause, f"leave it out with ignore={position}, or list it in features=.", first.line)
    return names if header else None, rows[header:], choice


def _positions(choice: _Choice, names: list[str], first: Row) -> _Choice:
    found = _Choice(*([_position(column, names, first) for column in columns] for columns in choice))
    used = [position for positions in found for position in positions]
    for position in used:
        if used.count(position) > 1:
            raise Problem(f"Column {position} ({names[position]!r}) is chosen twice.", "give each column one role.")
    features = found.features or [position for position in range(len(names)) if position not in used]
    if not features:
        cause = f"No column of {layout.shown(first)} is left for the features."
        raise Problem(cause, "pass delimiter= if that is several columns.", first.line)
    return found._replace(features=features)


def _position(column: str | int, names: list[str], first: Row) -> int:
    if not isinstance(column, str):
        if not -len(names) <= column < len(names):
            cause = f"There is no column {column}: {layout.shown(first)} has {len(names)}."
            raise Problem(cause, "count positions from 0.", first.line)
        return int(column) % len(names)
    for spelt in (labels.composed, labels.folded):
        matches = [position for position, name in enumerate(names) if spelt(name) == spelt(column)]
        if len(matches) > 1:
            raise Problem(f"The columns {matches} are all called {column!r}.", "give a position.", first.line)
        if matches:
            return matches[0]
    fix = f"use one of those names or a position, or pass skip_lines=[{first.line}] if the header is further down."
    raise Problem(f"No column is called {column!r}. The line has {names[:30]}.", fix, first.line)


def _table(
    names: list[str] | None,
    rows: list[Row],
    choice: _Choice,
    classes: labels.Classes | None,
    may_have_totals: bool,
    decimal: str | None,
    has_commas: bool,
) -> Table:
    lines, cells = [row.line for row in rows], list(itertools.zip_longest(*(row.cells for row in rows), fillvalue=""))
    numeric = choice.features + choice.target

    def column(n: int) -> Column:
        title = repr(names[n]) if names and names[n] else str(n)
        return Column(title, cells[n] if n < len(cells) else ("",) * len(rows), lines)

    def names_of(positions: list[int]) -> tuple[str, ...] | None:
        return tuple(names[n] for n in positions) if names and positions else None

    if may_have_totals:
        layout.refuse_named_totals(rows, cells, set(range(len(cells))).difference(numeric))
    label = column(choice.label[0]) if choice.label else None
    numeric_label = [label] if label and labels.is_numeric(label, classes) else []
    values = read_numbers([*map(column, numeric), *numeric_label], decimal, has_commas)
    if may_have_totals:
        layout.refuse_sums(rows, values[: len(numeric)])
    y = np.ascontiguousarray(values[len(choice.features) :].T, np.float32) if choice.target else None
    if label and numeric_label:
        y, classes = labels.from_numbers(label, values[-1], classes)
    elif label:
        y, classes = labels.from_text(label, classes)
    x = np.ascontiguousarray(values[: len(choice.features)].T, np.float32)
    return Table(x, y, names_of(choice.features), names_of(choice.target + choice.label), classes)
