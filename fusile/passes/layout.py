"""Rules that move transposes outward, so that each op runs over its axes in the order that they have in memory.

Fusion can then take a last axis to be the contiguous one, and a temporary is laid out like what it is made from.
"""

from __future__ import annotations

import itertools

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import evaluate, product
from fusile.passes.rewrite import Rewriter

_FEW_ELEMENTS = 64
"""So many stay in registers, or near enough, however they lie."""
_SHORTEST_ROW, _FEWEST_READS = 8, 4
_LARGE = 1 << 18
"""Elements, beside which one more small kernel costs nothing."""


def memory_order(r: Rewriter, value: ir.Value) -> list[int]:
    """The axes of `value`, from the slowest to the fastest."""
    rank = len(r.type_of(value).shape)
    return [axis for axis in _order_in_source(r, value, list(range(rank))) if axis < rank]


def _order_in_source(r: Rewriter, value: ir.Value, axes: list[int]) -> list[int]:
    while (op := r.producers.get(value)) is not None:
        if op.name == "transpose":
            axes = [axes[op.attributes["permutation"].index(axis)] for axis in range(len(axes))]
        elif op.name == "reshape" and r.type_of(op.operands[0]).shape == (*op.type.shape, 1):
            axes.append(len(axes))  # A part of an interleaved complex array.
        elif op.name not in ("slice", "again"):
            return axes
        (value,) = op.operands
    if value not in r.strides:
        return axes
    strides = [abs(evaluate(stride, r.symbols)) or float("inf") for stride in r.strides[value]]
    return [axis for _, axis in sorted(zip(strides, axes), key=lambda pair: -pair[0])]


def follow_memory_order(r: Rewriter, op: Op) -> ir.Value | None:
    """For an elementwise op or a reduction. The first operand that is a whole array decides."""
    leader = next((x for x in op.operands if not r.producer(x, "broadcast") and not r.producer(x, "constant")), None)
    if leader is None:
        return None
    order, shape = memory_order(r, leader), r.type_of(leader).shape
    long = [axis for axis in order if shape[axis] != 1]
    if long == sorted(long):
        return None
    reduced = op.attributes.get("axes", ())
    attributes = op.attributes | ({"axes": tuple(sorted(map(order.index, reduced)))} if reduced else {})
    result = r.op(op.name, *(r.op("transpose", x, permutation=tuple(order)) for x in op.operands), **attributes)
    kept = [axis for axis in order if axis not in reduced]
    return r.op("transpose", result, permutation=tuple(map(kept.index, sorted(kept))))


def transpose_before_loop(r: Rewriter, op: Op) -> ir.Value | None:
    """For an elementwise op in a loop. A fixed array is transposed to suit what changes once, not on every turn."""
    frame = r.frames[-1]
    changing = [x for x in op.operands if r.home_of(x) is frame] if frame.repeats else []
    if not changing or any(_lies_across(r, x) for x in changing):
        return None
    operands = [x if x in changing else _in_order(r, x) for x in op.operands]
    return None if operands == op.operands else r.op(op.name, *operands, **op.attributes)


def gather_before_broadcast(r: Rewriter, op: Op) -> ir.Value | None:
    """For an elementwise op. A column that many rows are combined with, as `w[:, 0]`, is first made contiguous."""
    size, operands = r.typical(op.type.size), list(op.operands)
    for number, x in enumerate(op.operands if size >= _LARGE else ()):
        spread = r.producer(x, "broadcast")
        if spread is not None and spread.attributes["axes"] == (len(op.type.shape) - 1,):
            length = r.typical(r.type_of(spread.operands[0]).size)
            if _FEW_ELEMENTS < length <= size // _FEW_ELEMENTS and _is_column(r, spread.operands[0]):
                operands[number] = r.op("broadcast", r.op("stored", spread.operands[0]), **spread.attributes)
    return None if operands == op.operands else r.op(op.name, *operands, **op.attributes)


def _is_column(r: Rewriter, vector: ir.Value) -> bool:
    """Whether it is a slice whose elements lie further apart than the parts of complex numbers do."""
    reshape = r.producer(vector, "reshape")
    if reshape is None or (cut := r.producer(reshape.operands[0], "slice")) is None:
        return False
    order, shape = memory_order(r, cut.operands[0]), r.type_of(cut.operands[0]).shape
    faster = itertools.takewhile(lambda axis: cut.type.shape[axis] == 1, reversed(order))
    return r.typical(product(shape[axis] for axis in faster)) > 2


def transpose_before_gather(r: Rewriter, op: Op) -> ir.Value | None:
    """Rows that lie across memory, and are each gathered many times, are first made contiguous."""
    table, *indices = op.operands
    shape, producer = r.type_of(table).shape, r.producers.get(table)
    if op.attributes["axes"] != (0,) or r.typical(product(shape[1:])) < _SHORTEST_ROW:
        return None
    if shape[0] == 1 or memory_order(r, table)[-1] != 0 or producer is not None and not _is_whole(r, producer):
        return None
    if r.typical(r.type_of(indices[0]).size) < _FEWEST_READS * r.typical(shape[0]):
        return None
    return r.op("gather", r.op("stored", table), *indices, axes=(0,))


def _lies_across(r: Rewriter, value: ir.Value) -> bool:
    """Whether its last long axis is not the fastest in memory."""
    long = [axis for axis in memory_order(r, value) if r.type_of(value).shape[axis] != 1]
    return bool(long) and long[-1] != max(long)


def _in_order(r: Rewriter, value: ir.Value) -> ir.Value:
    """What is stored is the array under any broadcast, so it takes no more room than the original."""
    if (op := r.producers.get(value)) is None:
        return value
    if op.name in ("broadcast", "reshape"):
        source = _in_order(r, op.operands[0])
        return value if source == op.operands[0] else r.op(op.name, source, **op.attributes)
    if op.name == "transpose" and r.typical(op.type.size) > _FEW_ELEMENTS and _lies_across(r, value):
        return r.op("stored", value) if _is_whole(r, op) else value
    return value


def _is_whole(r: Rewriter, op: Op) -> bool:
    """Whether it reorders an array that has each element once, unlike a window or a broadcast."""
    source = r.producers.get(op.operands[0])
    if source is None or source.definition.role is not Role.REINDEX:
        return True
    return source.name not in ("window", "broadcast") and _is_whole(r, source)


def transpose_before_broadcast(r: Rewriter, op: Op) -> ir.Value | None:
    inner = r.producer(op.operands[0], "broadcast")
    if inner is None:
        return None
    axes = [op.attributes["permutation"].index(axis) for axis in inner.attributes["axes"]]
    x = r.op("transpose", inner.operands[0], permutation=tuple(map(axes.index, sorted(axes))))
    return r.op("broadcast", x, shape=op.type.shape, axes=tuple(sorted(axes)))
