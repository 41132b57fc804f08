"""An operand of a tile, as the array that it is windows over: each element once, and the padding apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from fusile.backends.cpu import casts
from fusile.backends.cpu.access import pick
from fusile.backends.cpu.blocks import Block, Scope, Span
from fusile.backends.cpu.convolution.sides import Side, Spans, Stretch, steps_along
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import Lanes, Position, larger, smaller
from fusile.dialects.reading import Op, read, type_of
from fusile.dialects.sizes import coefficient_of

_PLANE = 512
"""Elements, from which a step is taken to leave a plane."""
_LONG_RUN = 256
"""Elements, from which the hardware's prefetching keeps up."""


def prefetch_plane(scope: Scope, ops: Sequence[Op], spans: Spans, name: str | None) -> None:
    """A tile takes a short run from each of many planes, which the hardware does not foresee. `name` counts them."""
    if name is not None:
        later = scope.child(**spans | {name: Span(spans[name].start + 1)})
        for op in ops:
            if op.name in ("load", "store"):
                later.prefetch(op)


class Footprint(NamedTuple):
    """The elements that a block of windows covers."""

    stretches: list[Stretch]
    fixed: Spans
    follows: dict[str, tuple[str, int]]
    """For each loop that is fixed, the one that runs on in its stead, and by how many steps for each of its own."""

    @classmethod
    def of(cls, loops: Sequence[Stretch], slides: Sequence[int]) -> Footprint:
        """`slides` is the op's attribute."""
        stretches, fixed, follows = dict(enumerate(loops)), {}, {}
        for runner, follower, ratio in zip(slides[::3], slides[1::3], slides[2::3]):
            other = stretches.pop(follower)
            stretches[runner] = loops[runner].swept(other, abs(ratio))
            fixed[other.name] = Span(other.start if ratio > 0 else other.start + (other.length - 1))
            follows[other.name] = loops[runner].name, ratio
        return cls(list(stretches.values()), fixed, follows)


class Operand:
    def __init__(self, value: ir.Value, ops: list[Op], scope: Scope) -> None:
        """`ops` compute it."""
        self._value, self.ops, self._scope = value, ops, scope

    def in_memory_order(self, stretches: Sequence[Stretch]) -> list[Stretch]:
        return sorted(stretches, key=lambda stretch: -max(steps_along(self.ops, stretch.name), default=0))

    def is_apart(self, stretch: Stretch) -> bool:
        """Whether its steps are planes, and not rows."""
        return max(steps_along(self.ops, stretch.name), default=0) >= _PLANE

    def has_long_runs(self, stretch: Stretch) -> bool:
        """Whether it is an array as it lies, but for casts, and contiguous for a long way along `stretch`."""
        load, *rest = self.ops
        if load.name != "load" or load.attributes["guards"] or any(op.name != "cast" for op in rest):
            return False
        is_contiguous = coefficient_of(load.attributes["offset"], stretch.name) == 1
        return is_contiguous and stretch.has_lanes and stretch.most >= _LONG_RUN

    def block(self, spans: Spans) -> Block:
        scope = self._scope.child(**spans)
        for op in self.ops:
            scope.compute(op)
        return scope.values[self._value]

    def interior(self, side: Side, others: Sequence[str], lanes: int, ahead: str | None) -> Interior:
        """Testing for padding at each element would cost more than all the rest. `others` are its other loops."""
        emit, padding = self._scope.emit, self._padding()
        names = [stretch.name for stretch in side.stretches]
        guards = padding[0].attributes["guards"] if padding else ()
        slopes = [{name: s for name in (*names, *others) if (s := coefficient_of(g, name)) != 0} for g in guards]
        if not padding or any(list(s.values()) not in ([1], [-1]) or s.keys() & set(others) for s in slopes):
            zero = emit.constant(0, type_of(self._value).dtype, lanes)
            return Interior(side.joined(self.ops), 0, zero, False, self._putter(self._scope, zero, ahead))

        inside, fill_ops = padding
        scope = self._scope.child(**side.fixed, **{stretch.name: Span(stretch.start) for stretch in side.stretches})
        corner = scope.position([x for x in inside.operands if scope.names[x] in scope.spans], {})
        stretches, first = [], emit.constant(0)
        for stretch, pitch in zip(side.stretches, side.pitches):
            bounds = [
                (slope[stretch.name], corner.first(g)) for g, slope in zip(guards, slopes) if stretch.name in slope
            ]
            low, high = emit.constant(0), emit.constant(0) + stretch.length
            for slope, room in bounds:
                low, high = (larger(low, -room), high) if slope == 1 else (low, smaller(high, room + 1))
            inner = stretch._replace(start=stretch.start + low, length=larger(high - low, 0), lengths=None)
            stretches.append(inner if bounds else stretch)
            first += low * pitch

        # Outside the padding an element is in its array, so the guards that protect loads hold too.
        assumed = frozenset(guard for op in self.ops for guard in op.attributes.get("guards", ()))
        fill = emit.constant(fill_ops[0].attributes["value"], fill_ops[0].type.dtype)
        for op in fill_ops[1:]:
            fill = casts.cast(fill, op.type.dtype)
        fill = emit.splat(fill, lanes)
        box = Side(*stretches, pitches=side.pitches, fixed=side.fixed)
        return Interior(
            box.joined(self.ops), first, fill, True, self._putter(replace(self._scope, assumed=assumed), fill, ahead)
        )

    def _padding(self) -> tuple[Op, list[Op]] | None:
        """If the operand is one array padded with a constant: the test, and that constant with the casts after it."""
        tests = [op for op in self.ops if op.name in ("inside", "bind")]
        if len(tests) != 1:
            return None
        path = [read(self._value.owner)]
        while path[0].name == "cast":
            path.insert(0, read(path[0].operands[0].owner))
        if path[0].name != "where" or path[0].operands[0] != tests[0].result:
            return None
        path[0] = read(path[0].operands[2].owner)
        return (tests[0], path) if path[0].name == "constant" else None

    def _putter(self, outer: Scope, fill: Val, ahead: str | None) -> Callable[[Val, Spans], None]:
        emit, lanes = outer.emit, fill.lanes

        def put(pointer: Val, spans: Spans) -> None:
            prefetch_plane(outer, self.ops, spans, ahead)
            scope = outer.child(**spans)
            for op in self.ops:
                scope.compute(op)
            vector = scope.values[self._value].at({})
            live = next(span.live for span in spans.values() if span.live is not None)
            is_live = Position(emit, {}, {}, Lanes("", lanes, live)).live_mask()
            emit.store(pointer, emit.select(is_live, pick(vector, range(vector.lanes), lanes), fill))

        return put


class Interior(NamedTuple):
    """The part of a side that is not padding."""

    side: Side
    first: int | Val
    """Its first number in the whole side."""
    fill: Val
    is_padded: bool
    put: Callable[[Val, Spans], None]
    """Stores a whole vector of the operand, with the fill in the lanes that are off."""
