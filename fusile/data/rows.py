"""From a CSV file to rows of cells, each with the number of its line."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fusile.data.files import Path, opened
from fusile.data.numerals import is_number
from fusile.data.problems import Problem

_DELIMITERS = "\t;|,"
"""The first wins a tie, since a comma has other uses."""
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
SAMPLE = 200
"""How many rows a guess at the file's layout rests on."""


class Row(NamedTuple):
    line: int
    cells: Sequence[str]
    """With no spaces around them, and up to the last that is not empty."""
    fields: int
    """How many cells there were, with the empty ones at the end."""


def read_rows(
    path: Path, encoding: str | None, delimiter: str | None, decimal: str | None, skip_lines: Collection[int]
) -> tuple[list[Row], str]:
    """The rows that hold anything, and the delimiter."""
    with opened(path, "a CSV file") as stream:
        lines = io.StringIO(_decoded(stream.read(), encoding), newline=None).readlines()
    for line in skip_lines:
        if line > len(lines):
            raise Problem(f"`skip_lines` has {line}, but the file has only {len(lines)} lines.")
        lines[line - 1] = "\n"
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        lines[0], delimiter = "\n", delimiter or hint[1]
    delimiter = delimiter or _delimiter_of(lines, decimal)
    rows = list(_parsed(lines, delimiter, strict=True))
    while rows and not any(row.cells[0] for row in rows):  # A table need not start in a sheet's first column.
        rows = [Row(row.line, row.cells[1:], row.fields - 1) for row in rows]
    return rows, delimiter


def _decoded(data: bytes, encoding: str | None) -> str:
    try:
        # JSON tells UTF-8, UTF-16 and UTF-32 apart as any text can be, by a byte-order mark or the place of the zeros.
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise Problem(f"Python has no text encoding called {encoding!r}.") from None
    except UnicodeDecodeError as error:
        # Where a part is UTF-8, Windows-1252 would give one name two spellings.
        if encoding or error.encoding != "utf-8" or not data.decode("utf-8", "ignore").isascii():
            line = data[: error.start].decode(error.encoding, "replace").count("\n") + 1
            cause = f"{error.object[error.start : error.end]!r} is not {encoding or error.encoding} text."
            raise Problem(cause, "pass the file's own encoding=, or save it as UTF-8.", line) from None
        return _decoded(data, "windows-1252")
    if "\0" in text:
        cause = "There is a NUL character, so this is not CSV text."
        raise Problem(cause, "save it as CSV in UTF-8.", text.count("\n", 0, text.index("\0")) + 1)
    return text.removeprefix("\ufeff")


def _parsed(lines: list[str], delimiter: str, strict: bool) -> Iterator[Row]:
    """Only a strict parser notices a quote that swallows the rows after it. It takes no space after a closing one."""
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    trimmed = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader, line = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for fields in reader:
            cells = tuple(map(str.strip, fields))
            while cells and not cells[-1]:
                cells = cells[:-1]
            if cells:
                yield Row(line, cells, len(fields))
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            cause = f"A quote in {lines[line - 1].strip()[:80]!r} does not close where its value ends ({error})."
            raise Problem(cause, 'close the quote, and write one inside a value as "".', line) from None


def _delimiter_of(lines: list[str], decimal: str | None) -> str:
    """Of those that split most rows, the one that leaves the most text in cells that are numbers: `1,5;2,5` has two."""

    def score(delimiter: str) -> tuple[int, int]:
        rows = list(itertools.islice(_parsed(lines, delimiter, strict=False), SAMPLE))
        split = sum(row.fields > 1 for row in rows)
        # With a decimal comma, `1,5` may be the only column.
        if not (2 * split > len(rows) or rows and rows[-1].fields > 1 or decimal == "," and delimiter == ";"):
            return -1, delimiter == ","
        return sum(len(cell) for row in rows for cell in row.cells if is_number(cell)), split

    return max(_DELIMITERS, key=score)
