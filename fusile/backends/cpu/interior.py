"""The stretch of an innermost loop in which its guards all hold, as they do away from the edges of a padded array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from fusile.backends.cpu.blocks import Scope
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import evaluate, larger, smaller
from fusile.backends.cpu.loops import Loop
from fusile.dialects import sizes
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, coefficient_of, substitute, symbols_of

_FEWEST_GUARDS = 6
_FEWEST_BLOCKS = 4
"""With fewer of either, a second copy of the body is not worth compiling."""
_TYPICAL_SIZE = 1024
_SLOPES = range(-2, 3)
"""The parts of complex numbers lie two apart."""


class Interior(NamedTuple):
    guards: frozenset[Size]
    start: Val
    stop: Val


def find_interior(body: Sequence[Op | Loop], scope: Scope, extents: Mapping[str, Size]) -> Interior | None:
    """`body` starts at the loop's range. Only the guards that hold in the middle of the kernel's loops count."""
    ops = [op for op in body if isinstance(op, Op)]
    name, block, emit = ops[0].attributes["name"], ops[0].attributes["block"], scope.emit
    typical = dict.fromkeys(scope.symbols, _TYPICAL_SIZE)
    if len(ops) < len(body) or sizes.evaluate(extents[name], typical) < _FEWEST_BLOCKS * block:
        return None
    values = scope.symbols | {
        axis: emit.constant(span.start) if isinstance(span.start, int) else span.start
        for axis, span in scope.spans.items()
        if span.size == 1 and axis != name and axis in extents
    }
    middle = typical | {axis: sizes.evaluate(extent, typical) // 2 for axis, extent in extents.items()}
    guards = [
        guard
        for guard in dict.fromkeys(guard for op in ops for guard in op.attributes.get("guards", ()))
        if symbols_of(guard) <= {name, *values} and coefficient_of(guard, name) in _SLOPES
        if sizes.evaluate(guard, middle) >= 0
    ]
    if len(guards) < _FEWEST_GUARDS:
        return None
    start, stop = emit.constant(0), evaluate(emit, extents[name], values)
    for guard in guards:
        slope = cast(int, coefficient_of(guard, name))
        at_first = evaluate(emit, substitute(guard, {name: 0}) // (abs(slope) or 1), values)
        if slope > 0:
            start = larger(start, -at_first)
        else:
            stop = smaller(stop, at_first + 1) if slope else emit.select(at_first >= 0, stop, 0)
    return Interior(frozenset(guards), start, stop)
