"""The rules that leave a scan nothing but carries, and only the work that must wait for them."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from fusile.dialects.counters import counters_in
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, TensorType
from fusile.passes.batch.ops import batch_op
from fusile.passes.rewrite import Rewriter, Turn, Values, plain_scan

_COUNTER = TensorType((), INT64)
_MOST_GROWTH = 16
"""How many times larger than the rows that it comes from an array made ahead of a loop may be."""
_DEEPEST = 6
_Stack = tuple[ir.Value, int | None]
"""A value on every turn, with the axis of the turns if it changes."""


class Loops:
    def __init__(self) -> None:
        self._open: list[tuple[ir.Value, Size]] = []
        """The counter and the length of each scan that is being written."""

    def index_rows(
        self,
        r: Rewriter,
        length: Size,
        carries: Values,
        rows: Values,
        stacked: Sequence[TensorType],
        turn: Turn,
        reverse: bool,
        counter: str | None,
    ) -> Values:
        """Carry the turn's number. A row is then a gather, which fuses, and is stacked by a scatter in place.

        Every turn launches the same kernels on the same memory, so a GPU can replay them as they are.
        """
        count = len(carries)
        if not rows and not stacked:
            return plain_scan(r, length, carries, [], [], turn, False, counter)

        def indexed(*parameters: ir.Value) -> Values:
            *stacks, at = parameters[count:]
            self._open.append((at, length))
            made = turn(*parameters[:count], *(r.op("gather", array, at, axes=(0,)) for array in rows))
            self._open.pop()
            stacks = [r.op("scatter", *pair, at, axes=(0,), combine="replace") for pair in zip(stacks, made[count:])]
            return [*made[:count], *stacks, r.op("add", at, r.splat(-1 if reverse else 1, _COUNTER))]

        empties = [r.op("empty", shape=shape, dtype=dtype) for shape, dtype in stacked]
        first = r.op("size", value=length - 1 if reverse else 0)
        return plain_scan(r, length, [*carries, *empties, first], [], [], indexed, False, counter)[:-1]

    def multiply_all_rows(self, r: Rewriter, op: Op) -> ir.Value | None:
        """A product of a row with a matrix that does not change is one larger product, before the loop."""
        if not self._open or r.home_of(self._open[-1][0]) is not r.frames[-1]:
            return None
        changing = [x for x in op.operands if r.home_of(x) is r.frames[-1]]
        if len(changing) != 1 or not self._is_of_rows(r, changing[0], _DEEPEST):
            return None
        largest = max(r.typical(op.type.size), r.typical(r.type_of(changing[0]).size))
        if largest > _MOST_GROWTH * self._largest_row(r, changing[0]):
            return None
        products, axis = self._stack_op(r, op)
        return r.op("gather", products, self._open[-1][0], axes=(axis,))

    def _is_of_rows(self, r: Rewriter, value: ir.Value, depth: int) -> bool:
        """A checkpoint's values are not: all of them at once would take the memory that it saves."""
        if r.home_of(value) is not r.frames[-1] or self._rows_of(r, value):
            return True
        op = r.producers.get(value)
        if op is None or not depth or op.name == "again" or op.definition.role not in (Role.MAP, Role.REINDEX):
            return False
        return not counters_in(op.attributes) and all(
            self._is_of_rows(r, operand, depth - 1) for operand in op.operands
        )

    def _largest_row(self, r: Rewriter, value: ir.Value) -> int:
        """The size of the largest that a value is made from. A broadcast may make the value itself far larger."""
        if r.home_of(value) is not r.frames[-1]:
            return 0
        if self._rows_of(r, value):
            return r.typical(r.type_of(value).size)
        return max((self._largest_row(r, operand) for operand in r.producers[value].operands), default=0)

    def _rows_of(self, r: Rewriter, value: ir.Value) -> _Stack | None:
        op, at = r.producer(value, "gather"), self._open[-1][0]
        if op is None or op.operands[1:] != [at] or r.home_of(op.operands[0]) is r.frames[-1]:
            return None
        return op.operands[0], op.attributes["axes"][0]

    def _stack(self, r: Rewriter, value: ir.Value) -> _Stack:
        if r.home_of(value) is not r.frames[-1]:
            return value, None
        return self._rows_of(r, value) or self._stack_op(r, r.producers[value])

    def _stack_op(self, r: Rewriter, op: Op) -> _Stack:
        operands, axes = zip(*(self._stack(r, operand) for operand in op.operands))
        return batch_op(r, op, operands, axes, self._open[-1][1])
