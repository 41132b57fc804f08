"""The starts and lengths of slices, as expressions that hold for every value of their symbols.

Every length has the form `max(0, min(a, b, ...))` with the terms flattened, so that slices which are equally long are
spelled alike: `x[2:]`, `x[1:-1]` and `x[1:][1:]` all have `max(0, N - 2)` elements. So adding them needs no guard.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusile.dialects.sizes import (
    Call,
    Size,
    calls_in,
    ceil_divide,
    is_nonnegative,
    maximum,
    minimum,
    product,
    symbol,
    symbols_of,
    terms_of,
    total,
)
from fusile.frontend.trace import current

_LONGEST = 2**61
_MOST_CLAMPS = 3


def count_within(*spans: Size, step: int = 1) -> Size:
    """How many of 0, step, 2*step... lie below all of `spans`."""
    terms = {ceil_divide(term, step) for span in spans for term in _flattened(span)}
    needed: list[Size] = []
    for term in sorted(terms, key=str):
        if not any(is_nonnegative(term - other) for other in needed):
            needed = [other for other in needed if not is_nonnegative(other - term)] + [term]
    return maximum(0, functools.reduce(minimum, needed))


def _flattened(span: Size) -> Iterator[Size]:
    """Terms whose least is `span` where that is positive, and is not positive elsewhere."""
    for atoms, coefficient in terms_of(span):
        if len(atoms) != 1 or not isinstance(call := atoms[0], Call) or call.function == "//":
            continue
        rest = span - coefficient * symbol(call)
        options = [rest + coefficient * argument for argument in (call.left, call.right)]
        if (call.function == "min") != (coefficient > 0):
            # The greater of two matters only where it is positive.
            options = [option for option in options if not is_nonnegative(-option)]
            if len(options) == 2:
                continue
        for option in options or [0]:
            yield from _flattened(option)
        return
    yield span


def resolve_slice(start: Size | None, stop: Size | None, step: int, size: Size) -> tuple[Size, Size]:
    """The first index and the length. The index is not clamped on the side where the slice would be empty."""
    if start is None and stop is None and abs(step) == 1:
        return 0 if step > 0 else size - 1, size
    start, stop, size = _limited(start), _limited(stop), _tamed(size)
    if step > 0:
        first = 0 if start is None else _absolute(start, size)
        end = size if stop is None else _absolute(stop, size)
        return count_within(first), count_within(end - first, size - first, end, size, step=step)
    first = size - 1 if start is None else _absolute(start, size)
    end = -1 if stop is None else _absolute(stop, size)
    return minimum(first, size - 1), count_within(first - end, first + 1, size - 1 - end, size, step=-step)


def _limited(bound: Size | None) -> Size | None:
    """Python allows a bound of any magnitude, and a kernel's arithmetic has 64 bits."""
    return max(-_LONGEST, min(bound, _LONGEST)) if isinstance(bound, int) else bound and _tamed(bound)


def _tamed(size: Size) -> Size:
    """`size`, with its clamps decided by guards if it has many.

    Each round of slicing and joining again can multiply their number, and a proof's time is exponential in it.
    """
    return _unclamped(size) if sum(call.function != "//" for call in calls_in(size)) > _MOST_CLAMPS else size


def _unclamped(size: Size) -> Size:
    def decide(atom: str) -> Size:
        if not isinstance(atom, Call):
            return symbol(atom)
        left, right = _unclamped(atom.left), _unclamped(atom.right)
        if atom.function == "//":
            return left // right
        return left if current().holds(left - right) == (atom.function == "max") else right

    return total(coefficient * product(map(decide, atoms)) for atoms, coefficient in terms_of(size))


def _absolute(bound: Size, size: Size) -> Size:
    """A bound counted from the start of the axis. It may lie outside."""
    # `x[: len(x) - 1]` is negative only on an empty axis, where no bound matters.
    if is_nonnegative(bound) or is_nonnegative(bound - size + 1):
        return bound
    if from_spec(bound):
        return bound + size * minimum(1, maximum(0, -bound))
    return bound if current().holds(bound) else bound + size


def from_spec(size: Size) -> frozenset[str]:
    """The symbols in `size` that a Spec named.

    Its program cannot be traced again, so slower code for all sizes is better there than a guard.
    """
    return symbols_of(size) & current().invented
