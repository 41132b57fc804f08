"""Each op of the array dialect, over a batch.

The batch is always axis 0. A transpose costs nothing, and `decompose` puts axes in memory order afterwards.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from fusile.dialects.array import OPS, SORTS
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Role, require
from fusile.dialects.reading import Op
from fusile.dialects.segments import OWNERS, count_edges
from fusile.dialects.sizes import Size
from fusile.dialects.types import Shape, TensorType
from fusile.passes.batch.groups import batch_groups


class Members(NamedTuple):
    """What a value is for every member of the batch: one of its rows each if it `varies`, or else the whole of it."""

    value: ir.Value
    varies: bool


def move_axis(b: FlowBuilder, value: ir.Value, source: int, destination: int) -> ir.Value:
    if source == destination:
        return value
    permutation = [axis for axis in range(len(b.type_of(value).shape)) if axis != source]
    permutation.insert(destination, source)
    return b.op("transpose", value, permutation=tuple(permutation))


class Batch:
    """Writes ops over a batch of `size` members."""

    def __init__(self, b: FlowBuilder, size: Size) -> None:
        self.b, self.size = b, size

    def along(self, value: ir.Value, axis: int | None) -> Members:
        return Members(value if axis is None else move_axis(self.b, value, axis, 0), axis is not None)

    def widened(self, member: TensorType, varies: bool) -> TensorType:
        return TensorType((self.size, *member.shape), member.dtype) if varies else member

    def member_shape(self, x: Members) -> Shape:
        return self.b.type_of(x.value).shape[x.varies :]

    def rows(self, x: Members) -> ir.Value:
        """One for each member. A constant stays a constant, which the rules of other passes look for."""
        if x.varies:
            return x.value
        shape, producer = (self.size, *self.member_shape(x)), self.b.producers.get(x.value)
        if producer is not None and producer.name == "constant":
            return self.b.op("constant", value=producer.attributes["value"], shape=shape)
        return self.b.op("broadcast", x.value, shape=shape, axes=tuple(range(1, len(shape))))

    def op(self, name: str, /, *operands: Members, **attributes: Any) -> Members:
        if not any(x.varies for x in operands):
            return Members(self.b.op(name, *(x.value for x in operands), **attributes), False)
        return Members(RULES[name](self, name, operands, **attributes), True)

    def select(self, condition: Members, x: Members, y: Members) -> Members:
        """`condition` is one bool for each member."""
        return self.op("where", self.op("broadcast", condition, shape=self.member_shape(x), axes=()), x, y)

    def for_any(self, truth: Members) -> Members:
        if not truth.varies:
            return truth
        return Members(self.b.op("reduce", truth.value, combine="bitwise_or", axes=(0,)), False)


def batch_op(
    b: FlowBuilder, op: Op, operands: Sequence[ir.Value], axes: Sequence[int | None], size: Size
) -> tuple[ir.Value, int | None]:
    """`op` on `operands`, which have a batch at each of `axes` that is not None: its result, and the batch's axis."""
    batch, b.location = Batch(b, size), op.location
    result = batch.op(op.name, *map(batch.along, operands, axes), **op.attributes)
    return result.value, 0 if result.varies else None


def _after_batch(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _on_rows(restate: Callable[..., dict[str, Any]]) -> Callable[..., ir.Value]:
    """The rule for an op that takes an added axis as it is. `restate` gives the attributes that then change."""

    def rule(batch: Batch, name: str, operands: Sequence[Members], **attributes: Any) -> ir.Value:
        return batch.b.op(name, *map(batch.rows, operands), **attributes | restate(batch.size, **attributes))

    return rule


def _region(size: Size, starts: Shape, steps: tuple[int, ...]) -> dict[str, Any]:
    return {"starts": (0, *starts), "steps": (1, *steps)}


def _contract(batch: Batch, name: str, operands: Sequence[Members], subscripts: str) -> ir.Value:
    """An operand that all members share is not repeated, so a batch of vectors meets it as one matrix."""
    label = next((letter for letter in string.ascii_letters if letter not in subscripts), "")
    require(label, f"a product has at most {len(string.ascii_letters)} axes, so merge some before vmap adds one")
    given, result = subscripts.split("->")
    parts = ",".join(label * x.varies + part for x, part in zip(operands, given.split(",")))
    return batch.b.op(name, *(x.value for x in operands), subscripts=f"{parts}->{label}{result}")


def _with_member_index(batch: Batch, indices: Sequence[Members]) -> list[ir.Value]:
    """The batch comes first among the indices' axes, so a member's updates stay in their order."""
    number = Members(batch.b.op("iota", shape=(batch.size,)), True)
    spread = batch.op("broadcast", number, shape=batch.member_shape(indices[0]), axes=())
    return [spread.value, *map(batch.rows, indices)]


def _gather(batch: Batch, name: str, operands: Sequence[Members], axes: tuple[int, ...]) -> ir.Value:
    b, (table, *indices) = batch.b, operands
    if not table.varies:
        return b.op(name, table.value, *map(batch.rows, indices), axes=axes)
    if any(index.varies for index in indices):
        return b.op(name, table.value, *_with_member_index(batch, indices), axes=(0, *_after_batch(axes)))
    result = b.op(name, table.value, *(index.value for index in indices), axes=_after_batch(axes))
    return move_axis(b, result, len(batch.member_shape(indices[0])), 0)


def _scatter(batch: Batch, name: str, operands: Sequence[Members], axes: tuple[int, ...], combine: str) -> ir.Value:
    b, (base, updates), indices = batch.b, map(batch.rows, operands[:2]), operands[2:]
    if any(index.varies for index in indices):
        places, axes = _with_member_index(batch, indices), (0, *_after_batch(axes))
    else:
        places, axes = [index.value for index in indices], _after_batch(axes)
        updates = move_axis(b, updates, 0, len(batch.member_shape(indices[0])))
    return b.op(name, base, updates, *places, axes=axes, combine=combine)


def _owners(batch: Batch, name: str, operands: Sequence[Members], length: Size) -> ir.Value:
    (edges,) = operands
    return count_edges(batch.op, edges, batch.member_shape(edges)[0], length).value


def _check(batch: Batch, name: str, operands: Sequence[Members], number: int) -> ir.Value:
    """It reports the first member that fails."""
    b, (failed, details) = batch.b, map(batch.rows, operands)
    first = b.op("argreduce", b.op("cast", failed, dtype=np.dtype(np.int8)), combine="maximum", axis=0)
    detail = b.op("gather", details, first, axes=(0,))
    return b.op(name, batch.for_any(Members(failed, True)).value, detail, number=number)


RULES: dict[str, Callable[..., ir.Value]] = {
    **dict.fromkeys(
        [*(name for name, op in OPS.items() if op.role is Role.MAP), "stop_gradient", "again", "stored"],
        _on_rows(lambda size, **_: {}),
    ),
    **dict.fromkeys(
        ["window", "concatenate", "argreduce", "cumulate", *SORTS],
        _on_rows(lambda size, axis, **_: {"axis": axis + 1}),
    ),
    "broadcast": _on_rows(lambda size, shape, axes: {"shape": (size, *shape), "axes": (0, *_after_batch(axes))}),
    "transpose": _on_rows(lambda size, permutation: {"permutation": (0, *_after_batch(permutation))}),
    "reshape": _on_rows(lambda size, shape: {"shape": (size, *shape)}),
    "slice": _on_rows(lambda size, shape, **region: {"shape": (size, *shape), **_region(size, **region)}),
    "update_slice": _on_rows(_region),
    "reduce": _on_rows(lambda size, axes, combine: {"axes": _after_batch(axes)}),
    "contract": _contract,
    **dict.fromkeys(GROUPED, batch_groups),
    "gather": _gather,
    "scatter": _scatter,
    OWNERS: _owners,
    "check": _check,
}
"""For each op that has operands, what to write when any of them varies."""
