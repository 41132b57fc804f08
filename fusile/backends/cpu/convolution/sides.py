"""The rows, the columns or the steps of a tile, as one run of numbers though they may be several loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusile.backends.cpu.blocks import Scope, Span
from fusile.backends.cpu.emit import Emitter, Val
from fusile.backends.cpu.indices import evaluate, smaller
from fusile.backends.cpu.loops import sweep
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, coefficient_of

Spans = dict[str, Span]


class Stretch(NamedTuple):
    """Part of one loop."""

    name: str
    start: Val
    length: int | Val
    most: int
    """The greatest length, or more. It spaces the loop around this one."""
    lengths: frozenset[int] | None
    """All that the length can be, if that is known."""

    @classmethod
    def of(cls, op: Op, start: int | Val, scope: Scope) -> Stretch:
        """One block of a range."""
        name, block, extent = (op.attributes[key] for key in ("name", "block", "extent"))
        emit, is_known = scope.emit, isinstance(extent, int)
        length = extent if is_known else evaluate(emit, extent, scope.symbols)
        whole = cls(name, emit.constant(0), length, block, frozenset([extent]) if is_known else None)
        return whole.part(emit.constant(start) if isinstance(start, int) else start, block)

    def part(self, first: Val, most: int) -> Stretch:
        """`first` is a multiple of `most`."""
        lengths = self.lengths and frozenset(n for size in self.lengths for n in (min(size, most), size % most) if n)
        length = min(lengths) if lengths and len(lengths) == 1 else smaller(self.length - first, most)
        return Stretch(self.name, self.start + first, length, most, lengths)

    def longer(self, more: int) -> Stretch:
        lengths = self.lengths and frozenset(length + more for length in self.lengths)
        return Stretch(self.name, self.start, self.length + more, self.most + more, lengths)

    def ragged(self, step: int) -> int | None:
        """The length of the last of its pieces of `step`, if there is only one that it can be."""
        rests = {length % step for length in self.lengths or ()} - {0}
        return None if self.lengths is None or len(rests) > 1 else max(rests, default=0)

    @property
    def is_full(self) -> bool:
        return self.lengths == {self.most}


class Side:
    """Its elements are numbered in C order, as if every stretch had its greatest length."""

    def __init__(self, *stretches: Stretch, fixed: Spans | None = None) -> None:
        self.stretches, self.inner, self._fixed = stretches, stretches[-1], fixed or {}
        self.most = math.prod(stretch.most for stretch in stretches)
        self.is_full = all(stretch.is_full for stretch in stretches)

    @property
    def end(self) -> int | Val:
        """One more than the last number."""
        end = self.stretches[0].length
        for stretch in self.stretches[1:]:
            end = (end - 1) * stretch.most + stretch.length
        return end

    def joined(self, ops: Sequence[Op]) -> Side:
        """With longer inner stretches, wherever running past the end of one is to `ops` the same as starting the next."""
        *outer, inner = self.stretches
        if not outer or not inner.is_full:
            return self
        last = outer.pop()
        for size in (size for op in ops for size in op.sizes):
            slope = coefficient_of(size, inner.name)
            if slope is None or coefficient_of(size, last.name) != slope * inner.most:
                return self
        lengths = last.lengths and frozenset(length * inner.most for length in last.lengths)
        both = Stretch(inner.name, inner.start, last.length * inner.most, last.most * inner.most, lengths)
        return Side(*outer, both, fixed=self._fixed | {last.name: Span(last.start)}).joined(ops)

    def is_along(self, ops: Sequence[Op], most_step: int = 1) -> bool:
        """Whether any load or store is contiguous, or nearly, along the inner stretch."""
        offsets: list[Size] = [op.attributes["offset"] for op in ops if op.name in ("load", "store")]
        slopes = (coefficient_of(offset, self.inner.name) for offset in offsets)
        return any(isinstance(slope, int) and 0 < abs(slope) <= most_step for slope in slopes)

    def each(self, block: int, is_vector: bool, visit: Callable[[Val, Span, Spans], None]) -> None:
        """Visit pieces of the inner stretch, each with the number of its first element."""
        inner = self.inner
        emit: Emitter = inner.start.emit

        def nested(depth: int, number: Val, spans: Spans) -> None:
            stretch = self.stretches[depth]

            def piece(span: Span, _: Sequence[Val]) -> None:
                here = spans | {stretch.name: Span(stretch.start + span.start, span.size, span.live)}
                at = number * stretch.most + span.start
                visit(at, span, here) if stretch is inner else nested(depth + 1, at, here)

            if stretch is inner:
                sweep(emit, 0, inner.length, block, is_vector, inner.ragged(block), [], piece)
            else:
                emit.loop(0, stretch.length, 1, [], lambda at: piece(Span(at), ()))

        nested(0, emit.constant(0), self._fixed)
