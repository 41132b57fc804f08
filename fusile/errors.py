"""The errors that fusile raises."""

from __future__ import annotations

import functools
import linecache
from typing import Any, NamedTuple


class Error(Exception):
    """Base of every fusile error."""


class IRError(Error):
    """IR that does not parse, or that breaks a rule of its dialect."""


class CheckFailed(Error):
    """A `check` op stopped the program. The frontend turns it into the error that NumPy would raise."""

    def __init__(self, number: int, detail: int) -> None:
        super().__init__(number, detail)
        self.number, self.detail = number, detail


class RecompileWarning(UserWarning):
    """A jitted function keeps compiling for new values of the same thing."""


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}, in {self.function}" + (f"\n    {source}" if source else "")


class TraceError(Error):
    """The user's code cannot be compiled or run: where, why, and the way out."""

    kind: type[Exception] | None = None
    """The class that NumPy or Python raises for the same mistake, if either does."""

    def __init__(self, cause: str, fix: str | None = None, place: Place | None = None) -> None:
        Exception.__init__(self, cause)
        self.cause, self.fix, self.place = cause, fix, place

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.place, self.cause, self.fix and f"Fix: {self.fix}") if part)

    def __reduce__(self) -> tuple[Any, ...]:
        return make_error, (self.cause, self.fix, self.kind, self.place)


@functools.cache
def error_class(kind: type[Exception] | None) -> type[TraceError]:
    """The subclass of `Error` that is also a `kind`, so that code which catches NumPy's error catches ours."""
    if kind is None or kind is Exception:
        return TraceError
    if issubclass(kind, TraceError):
        return kind
    return type(kind.__name__, (TraceError, kind), {"kind": kind, "__module__": __name__})


def make_error(
    cause: str, fix: str | None = None, kind: type[Exception] | None = None, place: Place | None = None
) -> TraceError:
    return error_class(kind)(cause, fix, place)  # type: ignore[arg-type]
