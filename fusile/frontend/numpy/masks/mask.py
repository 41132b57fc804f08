"""Which places along an axis hold elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from mlir import ir

from fusile.dialects.sizes import Size, product
from fusile.dialects.types import BOOL, INT64, Shape
from fusile.errors import Error
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.numpy.common import cut, np_, positions, size_scalar
from fusile.frontend.trace import current

_LONGEST_COMPARISON = 200


@dataclass(frozen=True, eq=False)
class Mask:
    """Nothing is kept of what its methods compute, since the loop or branch that asked may have ended."""

    flags: Tracer
    """A bool for each place."""
    error: Error
    """For a use that needs the length while tracing. It is made early, so as to name the line that selects."""
    run: tuple[Tracer, Tracer] | None = None
    """The first place and the count, if the places are consecutive."""
    shape: Shape = ()
    """That of the condition, if the flags are one in C order."""

    @staticmethod
    def of(condition: Tracer, error: Error) -> Mask:
        """The present contents of a boolean array, in C order."""
        flags = Tracer.new(values.reshape(condition.load(), (product(condition.sizes),)))
        return Mask(flags, error, shape=condition.sizes)

    @staticmethod
    def consecutive(size: Size, count: Tracer, error: Error, start: Tracer | None = None) -> Mask:
        place = positions((size,), 0)
        flags = place < count if start is None else (place >= start) & (place < start + count)
        return Mask(flags, error, (size_scalar(0) if start is None else start, count))

    @property
    def size(self) -> Size:
        return self.flags.sizes[0]

    def count(self) -> Tracer:
        return self.run[1] if self.run else self.flags.sum()

    def ranks(self) -> Tracer:
        """For each place that holds an element, that element's index."""
        return positions((self.size,), 0) - self.run[0] if self.run else self.flags.cumsum() - 1

    def places(self, index: Tracer) -> Tracer:
        """Where the elements at `index` lie. An index past the count gives any place."""
        if self.run:
            return index + self.run[0]
        place = positions((self.size,), 0)
        # The empty places all write to one more entry, which is never read.
        entry = np_.where(self.flags, self.ranks(), size_scalar(self.size))
        table = values.constant(0, INT64, (self.size + 1,))
        table = values.op("scatter", table, place.load(), entry.load(), axes=(0,), combine="any")
        return gathered(cut(Tracer.new(table), 0, 0, self.size), index, 0)

    def end(self, is_last: bool) -> Tracer:
        """The place of the first or last element, found with no table."""
        place, size = positions((self.size,), 0), size_scalar(self.size)
        return place.max(where=self.flags, initial=0) if is_last else place.min(where=self.flags, initial=size)

    def packed(self) -> Mask:
        """As many places, all at the front."""
        return Mask.consecutive(self.size, self.count(), self.error)

    def along(self, axis: int, rank: int) -> Tracer:
        """The flags, ready to broadcast."""
        return self.flags[(slice(None), *[None] * (rank - 1 - axis))]

    def is_surely(self, other: Mask) -> bool:
        """Whether the two are one expression, as in `x[x < 0] = -x[x < 0]`. A no only costs time."""
        return self is other or same_value(self.flags.load(), other.flags.load())


Extent: TypeAlias = "Mask | Size"
"""What an axis holds: the elements under a mask, or so many with no gaps."""


def size_of(extent: Extent) -> Size:
    """How many places it has."""
    return extent.size if isinstance(extent, Mask) else extent


def count_of(extent: Extent) -> Tracer:
    return extent.count() if isinstance(extent, Mask) else size_scalar(extent)


def ranks_of(extent: Extent) -> Tracer:
    return extent.ranks() if isinstance(extent, Mask) else positions((extent,), 0)


def flags_of(extent: Extent) -> Tracer:
    return extent.flags if isinstance(extent, Mask) else Tracer.new(values.constant(True, BOOL, (extent,)))


def gathered(x: Tracer, index: Tracer, axis: int) -> Tracer:
    """`x.take(index, axis)` with no check: an index out of range reads some element. Only axis 0 takes any rank."""
    value = values.op("gather", x.load(), index.load(), axes=(axis,))
    return np_.moveaxis(Tracer.new(value), 0, axis) if axis else Tracer.new(value, scalar=True)


def counted_by(number: Tracer) -> Tracer | None:
    """The boolean array whose true elements `number` counts, if that is how it was made."""
    trace = current()
    total = trace.producer(number.load())
    if number.ndim or total is None or total.name != "reduce" or total.attributes["combine"] != "add":
        return None
    cast = trace.producer(total.operands[0])
    is_count = cast and cast.name == "cast" and values.dtype_of(cast.operands[0]) == BOOL and number.dtype == INT64
    return Tracer.new(cast.operands[0]) if cast and is_count else None


def same_value(a: ir.Value, b: ir.Value) -> bool:
    """Whether the same ops make both from the same values."""
    pending, seen, producer = [(a, b)], set[tuple[ir.Value, ir.Value]](), current().producer
    while pending:
        pair = pending.pop()
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        first, second = map(producer, pair)
        if not (first and second) or len(seen) > _LONGEST_COMPARISON:
            return False
        if (first.name, repr(first.attributes)) != (second.name, repr(second.attributes)):
            return False
        pending += zip(first.operands, second.operands)
    return True
