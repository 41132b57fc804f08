"""The rows, the columns or the steps of a tile, as one run of numbers though they may be several loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusile.backends.cpu.blocks import Scope, Span
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, smaller
from fusile.backends.cpu.loops import sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import coefficient_of, symbols_of
from fusile.dialects.sizes import evaluate as evaluate_size

Spans = dict[str, Span]
_FAR = 1 << 62


class Stretch(NamedTuple):
    """Part of one loop."""

    name: str
    start: Val
    length: int | Val
    most: int
    """The greatest length, or more."""
    lengths: frozenset[int] | None
    """All that the length can be, if that is known."""
    has_lanes: bool
    """Whether the ops' types have an axis for it. They have none for a range whose blocks are of one."""

    @classmethod
    def of(cls, op: Op, start: int | Val, scope: Scope) -> Stretch:
        """One block of a range."""
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        emit, is_known = scope.emit, isinstance(extent, int)
        length = extent if is_known else evaluate(emit, extent, scope.symbols)
        whole = cls(name, emit.constant(0), length, block, frozenset([extent]) if is_known else None, block > 1)
        return whole.part(emit.constant(start) if isinstance(start, int) else start, block)

    def part(self, first: Val, most: int) -> Stretch:
        """`first` is a multiple of `most`."""
        lengths = self.lengths and frozenset(n for size in self.lengths for n in (min(size, most), size % most) if n)
        length = min(lengths) if lengths and len(lengths) == 1 else smaller(self.length - first, most)
        return self._replace(start=self.start + first, length=length, most=most, lengths=lengths)

    def swept(self, other: Stretch, ratio: int) -> Stretch:
        """All that `self + ratio*other` takes, from its least."""
        pairs = itertools.product(self.lengths or (), other.lengths or ())
        lengths = frozenset(a + ratio * (b - 1) for a, b in pairs) or None
        length = self.length + (other.length - 1) * ratio
        return self._replace(length=length, most=self.most + (other.most - 1) * ratio, lengths=lengths)

    def ragged(self, step: int) -> int | None:
        """The length of the last of its pieces of `step`, if there is only one that it can be."""
        rests = {length % step for length in self.lengths or ()} - {0}
        return None if self.lengths is None or len(rests) > 1 else max(rests, default=0)


class Side:
    """A step along a stretch adds its pitch to the number. By default they are those of C order, with no gaps."""

    def __init__(self, *stretches: Stretch, pitches: Sequence[int | Val] = (), fixed: Spans | None = None) -> None:
        self.stretches, self.inner, self.fixed = stretches, stretches[-1], fixed or {}
        self.pitches = pitches or c_order([stretch.length for stretch in stretches])
        self.most = math.prod(stretch.most for stretch in stretches)

    @classmethod
    def spaced(cls, *stretches: Stretch, fixed: Spans | None = None) -> Side:
        """Numbered as if every stretch had its greatest length."""
        return cls(*stretches, pitches=c_order([stretch.most for stretch in stretches]), fixed=fixed)

    @property
    def end(self) -> int | Val:
        """No number is as large."""
        return self.stretches[0].length * self.pitches[0]

    def joined(self, ops: Sequence[Op]) -> Side:
        """With a longer inner stretch, if to `ops` running past its end is the same as starting the next."""
        *outer, inner = self.stretches
        if not outer or not isinstance(inner.length, int) or self.pitches[-2] != inner.length:
            return self
        last = outer.pop()
        for size in (size for op in ops for size in op.sizes):
            slope = coefficient_of(size, inner.name)
            if slope is None or coefficient_of(size, last.name) != slope * inner.length:
                return self
        lengths = last.lengths and frozenset(length * inner.length for length in last.lengths)
        both = inner._replace(length=last.length * inner.length, most=last.most * inner.length, lengths=lengths)
        fixed = self.fixed | {last.name: Span(last.start)}
        return Side(*outer, both, pitches=[*self.pitches[:-2], 1], fixed=fixed).joined(ops)

    def is_along(self, ops: Sequence[Op], most_step: int = 1) -> bool:
        """Whether any load or store is contiguous, or nearly, along the inner stretch."""
        return any(0 < step <= most_step for step in steps_along(ops, self.inner.name))

    def each(self, block: int, is_vector: bool, visit: Callable[[Val, Span, Spans], None]) -> None:
        """Visit pieces of the inner stretch, each with the number of its first element."""
        emit, block = self.inner.start.emit, block if self.inner.has_lanes else 1

        def nested(depth: int, number: Val, spans: Spans) -> None:
            stretch, is_inner = self.stretches[depth], depth == len(self.stretches) - 1

            def piece(span: Span, _: Sequence[Val] = ()) -> None:
                here = spans | {stretch.name: Span(stretch.start + span.start, span.size, span.live)}
                at = number + span.start * self.pitches[depth]
                visit(at, span, here) if is_inner else nested(depth + 1, at, here)

            if is_inner:
                sweep(emit, 0, stretch.length, block, is_vector, 0 if block == 1 else stretch.ragged(block), [], piece)
            elif isinstance(stretch.length, int) and stretch.length == 1:
                piece(Span(0))
            else:
                emit.loop(0, stretch.length, 1, [], lambda at: piece(Span(at)))

        nested(0, emit.constant(0), self.fixed)


def c_order(lengths: Sequence[Any]) -> list[Any]:
    return [math.prod(lengths[depth + 1 :]) for depth in range(len(lengths))]


def steps_along(ops: Sequence[Op], name: str) -> list[int]:
    """The typical distance between the elements of each load and store."""
    slopes = (coefficient_of(op.attributes["offset"], name) for op in ops if op.name in ("load", "store"))
    return [
        _FAR if slope is None else abs(evaluate_size(slope, dict.fromkeys(symbols_of(slope), 64))) for slope in slopes
    ]
