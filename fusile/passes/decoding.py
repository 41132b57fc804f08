"""Recognises an operand of a product that is decoded from packed integers, as quantised weights are.

Whoever keeps a matrix in few bits does not want its floats in memory, even where making them again takes longer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import typical
from fusile.dialects.types import kind_of

_MOST_COST = 160
"""Of all its ops, including those that run once for each block."""
_DENSEST = 32
"""Elements from one integer."""
_MOVES = ("transpose", "reshape", "slice", "broadcast")


def decoding_of(value: ir.Value, producer: Callable[[ir.Value], Op | None], hints: Mapping[str, int]) -> set[ir.Value]:
    """The values on the way to `value`, if it is floats made cheaply from arguments of at most half its bytes."""

    def size(x: ir.Value) -> int:
        return typical(type_of(x).size, hints)

    if kind_of(type_of(value).dtype) != "f":
        return set()
    elements, cost, codes = size(value), 0, 0
    room = elements * type_of(value).dtype.itemsize // 2
    found: set[ir.Value] = set()
    pending, read = [value], dict[ir.Value, int]()
    while pending:
        x = pending.pop()
        least = size(x)
        while (op := producer(x)) is not None and op.name in _MOVES:
            found.add(x)
            (x,) = op.operands
            least = min(least, size(x))
        if op is None:
            read[x] = max(read.get(x, 0), least)
        elif op.definition.role not in (Role.MAP, Role.SOURCE) and op.name not in ("concatenate", "gather"):
            return set()
        elif x not in found:
            found.add(x)
            pending += op.operands
            if (cost := cost + op.definition.cost) > _MOST_COST:
                return set()
    for x, count in read.items():
        room -= count * type_of(x).dtype.itemsize
        codes += count * (kind_of(type_of(x).dtype) in "iu")
    return found if room >= 0 and codes * _DENSEST >= elements else set()
