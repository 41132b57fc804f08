"""Each way in which an exported call can fail, in words for C and as an error for Python."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from fusile.errors import Error, Place, TraceError
from fusile.tools.exporting.interface import Status

DETAIL = "the detail"
"""Among a failure's `values`, the number that its check reports. Any other is a symbol."""

_PROBES = 7_301_904_562_118, 4_417_620_853_907
_BLANK = re.compile(rf"`[^`]*`|\bn\d+\b|-?{_PROBES[0]}")


class Failure(NamedTuple):
    status: Status
    kind: type[Exception] | None
    cause: str
    """A format for `printf`."""
    fix: str | None = None
    place: Place | None = None
    values: tuple[str, ...] = ()
    """What fills in the format, if that is from a check."""

    @property
    def prefix(self) -> str:
        """What its message has before the cause."""
        return f"{os.path.basename(self.place.file)}:{self.place.line}: " if self.place else ""


def store_source() -> str:
    """The module of LLVM IR that keeps each thread's last failure."""
    return Path(__file__).with_name("failures.ll").read_text("ascii")


def literal(text: str) -> str:
    """A format that prints just this."""
    return text.replace("%", "%%").replace("\0", "\\0")


def of_check(make_error: Callable[[int], Error], place: Place | None, unnamed: Collection[str], sign: int) -> Failure:
    """A check words its error in Python. Asking it about numbers that no text has shows where the detail goes.

    The words may depend on the detail's `sign`. The `unnamed` symbols give way to their values, as under the JIT.
    """
    error, other = (make_error(sign * probe) for probe in _PROBES)
    assert isinstance(error, TraceError) and isinstance(other, TraceError)
    detail, values = str(sign * _PROBES[0]), []
    cause = error.cause
    if cause.replace(detail, str(sign * _PROBES[1])) != other.cause:
        cause = f"a check failed on the value {detail}"

    def blank(found: re.Match[str]) -> str:
        if found[0] not in (detail, *unnamed):
            return found[0]
        values.append(DETAIL if found[0] == detail else found[0])
        return "%lld"

    cause = _BLANK.sub(blank, literal(cause))
    return Failure(Status.FAILED_CHECK, error.kind, cause, error.fix, place, tuple(values))
