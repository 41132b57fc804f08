"""The rule that leaves a scan nothing but carries."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, TensorType
from fusile.passes.rewrite import Rewriter, Turn, Values, plain_scan

_COUNTER = TensorType((), INT64)


def index_rows(
    r: Rewriter, length: Size, carries: Values, rows: Values, stacked: Sequence[TensorType], turn: Turn, reverse: bool
) -> Values:
    """Carry the turn's number. A row is then a gather, which fuses, and is stacked by a scatter in place.

    Every turn launches the same kernels on the same memory, so a GPU can replay them as they are.
    """
    count = len(carries)
    if not rows and not stacked:
        return plain_scan(r, length, carries, [], [], turn, False)

    def indexed(*parameters: ir.Value) -> Values:
        *stacks, at = parameters[count:]
        made = turn(*parameters[:count], *(r.op("gather", array, at, axes=(0,)) for array in rows))
        stacks = [r.op("scatter", *pair, at, axes=(0,), combine="replace") for pair in zip(stacks, made[count:])]
        return [*made[:count], *stacks, r.op("add", at, r.splat(-1 if reverse else 1, _COUNTER))]

    empties = [r.op("empty", shape=shape, dtype=dtype) for shape, dtype in stacked]
    first = r.op("size", value=length - 1 if reverse else 0)
    return plain_scan(r, length, [*carries, *empties, first], [], [], indexed, False)[:-1]
