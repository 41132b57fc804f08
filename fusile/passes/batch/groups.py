"""A batch of products over groups of rows is one such product, over the rows of all members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlir import ir

from fusile.dialects.groups import MATMUL
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, Shape

if TYPE_CHECKING:
    from fusile.passes.batch.ops import Batch, Members


def batch_groups(batch: Batch, name: str, operands: Sequence[Members]) -> ir.Value:
    """Members that share their matrices also share their groups, so each matrix is still read once."""
    b, (lhs, rhs, ends) = batch.b, operands
    (rows, _), (groups,), members = batch.member_shape(lhs), batch.member_shape(ends), batch.size
    is_shared = name == MATMUL and not rhs.varies
    total, shape = groups if is_shared else members * groups, (members, rows)

    def spread(x: ir.Value, shape: Shape, *axes: int) -> ir.Value:
        return b.op("broadcast", x, shape=shape, axes=axes)

    def positions(shape: Shape, axis: int) -> ir.Value:
        return spread(b.op("iota", shape=(shape[axis],)), shape, axis)

    def number(value: Size) -> ir.Value:
        return spread(b.op("size", value=value), shape)

    def count_up_to(x: ir.Value, limits: ir.Value) -> ir.Value:
        below = b.op("cast", b.op("less_equal", x, limits), dtype=INT64)
        return b.op("reduce", below, combine="add", axes=(len(b.type_of(x).shape) - 1,))

    def merged(x: ir.Value) -> ir.Value:
        first, second, *rest = b.type_of(x).shape
        return b.op("reshape", x, shape=(first * second, *rest))

    pairs = (members, rows, groups)
    keys = count_up_to(spread(batch.rows(ends), pairs, 0, 2), positions(pairs, 1))
    if not is_shared:
        own = b.op("add", b.op("multiply", positions(shape, 0), number(groups)), keys)
        keys = b.op("where", b.op("less", keys, number(groups)), own, number(total))
    order = b.op("argsort", merged(keys), axis=0)
    # A row that is in no group has the greatest key, and is counted in a place of its own.
    one, none = (b.op("constant", value=INT64.type(n), shape=s) for n, s in ((1, shape), (0, (total + 1,))))
    sizes = b.op("scatter", none, one, keys, axes=(0,), combine="add")
    joint = b.op("cumulate", b.op("slice", sizes, starts=(0,), steps=(1,), shape=(total,)), combine="add", axis=0)

    def sorted_rows(x: Members) -> ir.Value:
        return b.op("gather", merged(batch.rows(x)), order, axes=(0,))

    if name != MATMUL:
        result = b.op(name, sorted_rows(lhs), sorted_rows(rhs), joint)
        return b.op("reshape", result, shape=(members, groups, *b.type_of(result).shape[1:]))
    result = b.op(name, sorted_rows(lhs), rhs.value if is_shared else merged(rhs.value), joint)
    places = b.op("reshape", b.op("argsort", order, axis=0), shape=shape)
    return b.op("gather", result, places, axes=(0,))
