"""The state that each kind of sum carries through its loops. Every lane sums for itself until the very end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import identity
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, kind_of
from fusile.passes.tiling.nest import Node

if TYPE_CHECKING:
    from fusile.passes.tiling.writer import KernelWriter


class Accumulator:
    """A plain reduction, or a sum of products."""

    has_runs = False

    def __init__(self, writer: KernelWriter, node: Node) -> None:
        self.node, self._writer, self._op = node, writer, writer.builder.op
        self._combine = node.detail or "add"
        self._identity = identity(self._combine, (node.operands[0] if node.kind == "argreduce" else node).dtype)
        self.state = self._initial()

    def add(self, operands: list[ir.Value]) -> None:
        writer, term = self._writer, self.node.operands[0]
        fuses = writer.schedule.sums_pairs and (self.node.detail, term.kind) == ("add", "multiply")
        if fuses and not writer.axes(self.node.bound) and len(factors := writer.computed(term.operands)) == 2:
            self.state[0] = self._op("multiply_add", *factors, self.state[0])
        else:
            self.state[0] = self._op(self._combine, self.state[0], self._term(operands))

    def start_run(self) -> None:
        """Called before each stretch of the innermost loop, if any accumulator in the pass has runs."""

    def end_run(self) -> None:
        """And this after it."""

    def result(self) -> ir.Value:
        return self._across_lanes(self.state[0], self._combine)

    def _initial(self) -> list[ir.Value]:
        return [self._filled(self._identity)]

    def _term(self, operands: list[ir.Value]) -> ir.Value:
        return self._masked(self._op("multiply", *operands) if self.node.kind == "contract" else operands[0])

    def _filled(self, value: Any) -> ir.Value:
        return self._op("constant", value=value, axes=self._writer.axes(self.node.free.union(self.node.bound)))

    def _scalar(self, value: Any) -> ir.Value:
        return self._op("constant", value=value, axes=())

    def _masked(self, value: ir.Value) -> ir.Value:
        live = self._writer.live(self.node.bound)
        return value if live is None else self._op("where", live, value, self._scalar(self._identity))

    def _across_lanes(self, value: ir.Value, combine: str) -> ir.Value:
        for axis, _ in self._writer.axes(self.node.bound):
            value = self._op("reduce", value, combine=combine, axis=axis)
        return value


class _OneBlock(Accumulator):
    """A sum with no loop, which needs no running total."""

    def _initial(self) -> list[ir.Value]:
        return []

    def add(self, operands: list[ir.Value]) -> None:
        self.state = [self._term(operands)]

    def result(self) -> ir.Value:
        total = super().result()
        return self._op("add", total, self._scalar(self._identity)) if self._combine == "add" else total  # No -0.0.


class _Compensated(Accumulator):
    """A long sum of floats: short runs are added plainly, and each run's total with its rounding error kept."""

    has_runs = True

    def _initial(self) -> list[ir.Value]:
        self._zero = self._filled(self._identity)
        return [self._zero, self._zero]

    def start_run(self) -> None:
        self.state.insert(0, self._zero)

    def end_run(self) -> None:
        op, (run, total, error) = self._op, self.state
        after = op("add", total, run)
        # Exact unless the run outweighs the total, and then no worse than one more addition within the run.
        lost = op("subtract", run, op("subtract", after, total))
        self.state = [after, op("add", error, lost)]

    def result(self) -> ir.Value:
        op, (total, error) = self._op, self.state
        # The error of an infinite total is NaN or the opposite infinity, so correcting it gives NaN.
        corrected = op("add", total, error)
        return self._across_lanes(op("where", op("equal", corrected, corrected), corrected, total), "add")


class _Position(Accumulator):
    """The first NaN, or else the first extremum."""

    def _initial(self) -> list[ir.Value]:
        return [self._filled(self._identity), self._filled(INT64.type(0))]

    def add(self, operands: list[ir.Value]) -> None:
        op, (value, position), (best, at) = self._op, operands, self.state
        value = self._masked(value)
        low, high = (value, best) if self._combine == "maximum" else (best, value)
        better = op("invert", op("less_equal", low, high))
        if kind_of(self.node.operands[0].dtype) == "f":
            better = op("bitwise_and", better, op("equal", best, best))
        self.state = [op("where", better, value, best), op("where", better, position, at)]

    def result(self) -> ir.Value:
        op, (best, at) = self._op, self.state
        if not self._writer.axes(self.node.bound):
            return at
        # A lane that never improved still holds position 0, which is right exactly when no lane did.
        wins = op("bitwise_or", op("equal", best, self._across_lanes(best, self._combine)), op("not_equal", best, best))
        return self._across_lanes(op("where", wins, at, self._scalar(INT64.type(np.iinfo(INT64).max))), "minimum")


class _Dot(Accumulator):
    def _initial(self) -> list[ir.Value]:
        return [self._op("constant", value=self._identity, axes=self._writer.axes(self.node.free))]

    def add(self, operands: list[ir.Value]) -> None:
        self.state = [
            self._op(
                "dot", *operands, self.state[0], axis=self.node.bound[0], streams=int(self._writer.schedule.streams)
            )
        ]

    def result(self) -> ir.Value:
        return self.state[0]


class _Convolution(_Dot):
    def add(self, operands: list[ir.Value]) -> None:
        assert self._writer.schedule.dot is not None
        name, attributes = self._writer.schedule.dot
        self.state = [self._op(name, *operands, self.state[0], **attributes)]


def accumulator_for(writer: KernelWriter, node: Node, steps: Size, is_dot: bool) -> Accumulator:
    if is_dot:
        return (_Convolution if writer.schedule.dot else _Dot)(writer, node)
    if node.kind == "argreduce":
        return _Position(writer, node)
    if not writer.has_loop(node) and node.operands[0].free.issuperset(node.bound):
        return _OneBlock(writer, node)
    is_long = not isinstance(steps, int) or steps > 2 * writer.schedule.run
    is_float_sum = node.detail in ("add", None) and kind_of(node.dtype) == "f"
    return (_Compensated if is_long and is_float_sum else Accumulator)(writer, node)
