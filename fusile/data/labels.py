"""From a column of labels to the numbers of their classes."""

from __future__ import annotations

import difflib
import numbers
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusile.data.numerals import is_number
from fusile.data.problems import Column, is_missing
from fusile.nn.errors import bad_type, bad_value

Classes = tuple[str, ...] | tuple[int, ...]

_LIST_THEM = "or list every class with classes=."


def composed(text: str) -> str:
    """An accent may be part of its letter or a character of its own."""
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    """What is left without differences of case, width and spacing, and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def as_classes(classes: Any) -> Classes:
    given = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset) else []
    if given and all(isinstance(name, str) for name in given):
        names: Classes = tuple(composed(str(name).strip()) for name in given)
    elif given and all(isinstance(name, numbers.Integral) and not isinstance(name, bool) for name in given):
        names = tuple(map(int, given))
    else:
        raise bad_type(f"`classes` must be a list of strings or of integers, but is {classes!r}.")
    if len(set(names)) < len(names):
        raise bad_value(f"`classes` has a class twice: {list(names)}.")
    return names


def is_numeric(column: Column, classes: Classes | None) -> bool:
    if classes is not None:
        return isinstance(classes[0], int)
    return all(map(is_number, set(column.cells)))


def from_numbers(column: Column, values: np.ndarray, classes: Classes | None) -> tuple[np.ndarray, Classes | None]:
    """Numbers from 0 up stay as they are, so a file that lacks a class still numbers the others alike."""
    for row in np.flatnonzero((values != np.round(values)) | (np.abs(values) >= 2**53)).tolist():
        fix = f"pass target={column.title} for numbers to predict, or list the classes as strings with classes=."
        raise column.problem(column.cells[row], "is not the number of a class.", fix)
    labels = values.astype(np.int64)
    if classes is None and labels.min() >= 0:
        return labels, None
    classes = classes or tuple(np.unique(labels).tolist())
    return _numbered(column, labels.tolist(), classes), classes


def from_text(column: Column, classes: Classes | None) -> tuple[np.ndarray, Classes]:
    classes = classes or _classes_in(column)
    return _numbered(column, list(map(composed, column.cells)), classes), classes


def _numbered(column: Column, labels: list[Any], classes: Classes) -> np.ndarray:
    positions = {name: position for position, name in enumerate(classes)}
    try:
        return np.array([positions[label] for label in labels], np.int64)
    except KeyError as error:
        cell = column.cells[labels.index(error.args[0])]
    if is_missing(cell):
        raise column.missing(cell)
    close = difflib.get_close_matches(cell, map(str, classes), 1)
    fix = f"correct it if it means {close[0]!r}, or add it to classes=." if close else "add it to classes=."
    raise column.problem(cell, f"is not one of the {len(classes)} classes that were passed.", fix)


def _classes_in(column: Column) -> tuple[str, ...]:
    """The names in order. A slip of the keyboard must not become a class, which would renumber the others."""
    cells = Counter(column.cells)
    has_mostly_numbers = 2 * sum(count for cell, count in cells.items() if is_number(cell)) >= len(column.cells)
    spellings: dict[str, str] = {}
    for cell in cells:
        if is_missing(cell):
            fix = f"fill it in, leave the row out with skip_lines=[{column.line_of(cell)}], {_LIST_THEM}"
            raise column.problem(cell, "is a missing value.", fix)
        if any(unicodedata.category(character) == "Cc" or character in "\u200b\ufeff" for character in cell):
            raise column.problem(cell, "has a line break or a hidden character in it.", f"remove that, {_LIST_THEM}")
        if is_number(cell) != has_mostly_numbers:
            cause = "is text among numbers." if has_mostly_numbers else "is a number among names."
            raise column.problem(cell, cause, f"correct it, {_LIST_THEM}")
        first = spellings.setdefault(folded(cell), cell)
        if composed(first) != composed(cell):
            cause = f"is another spelling of {first!r} on line {column.line_of(first)}."
            raise column.problem(cell, cause, f"spell them alike, {_LIST_THEM}")
    return tuple(sorted(set(map(composed, cells))))
