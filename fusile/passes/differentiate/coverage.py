"""Which cotangents reach every element of their value, so that a product with one need not look for hidden rows.

A loss's own cotangent does, and most ops keep it so. A `where` parts it in two, and the sum of both parts is whole
again, as for a leaky ReLU. So is a sum with one whole term, as on a residual path: that term reads every row.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from fusile.dialects.opdef import OpDef, Role
from fusile.dialects.reading import type_of

_ELEMENTWISE = ("negative", "multiply", "scale", "cast")
_MOVES = ("broadcast", "reshape", "transpose", "slice")
_SUMS = ("reduce", "contract")


class _Part(NamedTuple):
    """The elements at which a condition has this truth."""

    condition: ir.Value
    truth: bool


class Coverage:
    def __init__(self) -> None:
        self.whole: set[ir.Value] = set()
        self._parts: dict[ir.Value, _Part] = {}
        self._chosen: set[ir.Value] = set()
        """Formulas of a `where`. As a softmax's weights do, they may hide whole rows of a product."""

    def part(self, taken: ir.Value, cotangent: ir.Value, condition: ir.Value, truth: bool) -> None:
        """Note that `taken` is one branch's share of a cotangent."""
        if cotangent in self.whole:
            self._parts[taken] = _Part(condition, truth)

    def follow(self, definition: OpDef, operands: list[ir.Value], masked: list[ir.Value], result: ir.Value) -> None:
        """Note what an op's result reaches. `masked` are the operands that may hold the zeros of a `where`."""
        name, is_chosen = definition.name, bool(masked) or not self._chosen.isdisjoint(operands)
        if name == "where" or is_chosen and definition.role in (Role.MAP, Role.REINDEX):
            self._chosen.add(result)
        parts = [self._parts[x] for x in operands if x in self._parts]
        has_whole = not self.whole.isdisjoint(operands)
        if name == "add":
            if has_whole or len(parts) == 2 and parts[0] == (parts[1].condition, not parts[1].truth):
                self.whole.add(result)
        elif name in _ELEMENTWISE and len(parts) == len(masked) == 1:
            self._parts[result] = parts[0]
        elif has_whole and not masked:
            if name in _ELEMENTWISE + _MOVES or name in _SUMS and self._sums_something(operands, result):
                self.whole.add(result)

    def _sums_something(self, operands: list[ir.Value], result: ir.Value) -> bool:
        """Whether each element surely has a term: no factor hides rows, and none is empty unless the result is."""
        lacked = {size for x in operands for size in type_of(x).shape}.difference(type_of(result).shape)
        is_filled = all(isinstance(size, int) and size > 0 for size in lacked)
        return is_filled and self._chosen.isdisjoint(set(operands) - self.whole)
