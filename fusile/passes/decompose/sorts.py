"""The rule that shares the sort of a long row among a GPU's programs."""

from __future__ import annotations

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op
from fusile.dialects.types import BOOL, INT64, TensorType, kind_of
from fusile.passes.decompose.chunks import padded, span
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import GpuTarget

_LONGEST_RUN = 4096
"""What one program sorts. Each doubling beyond it is one more kernel."""


def merge_sorted_runs(r: Rewriter, op: Op, target: GpuTarget) -> ir.Value | None:
    """Sort runs of each row apart, and then merge them in pairs until one is left."""
    (x,), axis, shape = op.operands, op.attributes["axis"], op.type.shape
    length, dtype = shape[axis], r.type_of(x).dtype
    if not isinstance(length, int) or length <= 4 * _LONGEST_RUN:
        return None
    if r.typical(op.type.size) >= target.processors * length:
        return None
    merges = ((length - 1) // _LONGEST_RUN).bit_length()
    run, order = -(-length >> merges), (*range(axis), *range(axis + 1, len(shape)), axis)
    # The padding is never less than an element, and the sort is stable, so it stays at the end.
    last = np.True_ if dtype == BOOL else identity("fmin", dtype)
    rows = padded(r, r.op("transpose", x, permutation=order), len(shape) - 1, run << merges, last)
    whole = r.type_of(rows)
    within = r.op("argsort", r.op("reshape", rows, shape=(whole.size // run, run)), axis=1)
    place = r.op("iota", shape=(whole.size,))
    source = r.op("add", _multiple_below(r, place, run), r.op("reshape", within, shape=(whole.size,)))
    values = _take(r, r.op("reshape", rows, shape=(whole.size,)), source)
    positions = r.op("subtract", source, _multiple_below(r, place, run << merges))
    for doubling in range(merges):
        source = _merge(r, values, place, run << doubling)
        values, positions = _take(r, values, source), _take(r, positions, source)
    result = span(r, r.op("reshape", positions, shape=whole.shape), len(shape) - 1, 0, length)
    return r.op("transpose", result, permutation=tuple(map(order.index, range(len(shape)))))


def _take(r: Rewriter, values: ir.Value, at: ir.Value) -> ir.Value:
    return r.op("gather", values, at, axes=(0,))


def _multiple_below(r: Rewriter, place: ir.Value, size: int) -> ir.Value:
    """`place - place % size` for an iota, as a reindexing, which costs no division of 64 bits."""
    count = r.type_of(place).size // size
    starts = r.op("multiply", r.op("iota", shape=(count,)), r.splat(size, TensorType((count,), INT64)))
    return r.op("reshape", r.op("broadcast", starts, shape=(count, size), axes=(0,)), shape=r.type_of(place).shape)


def _merge(r: Rewriter, values: ir.Value, place: ir.Value, run: int) -> ir.Value:
    """Where each element comes from when pairs of sorted runs merge.

    Each place searches, a bit at a time, for how many of the places before it are filled from the first run.
    """

    def number(value: int) -> ir.Value:
        return r.splat(value, r.type_of(place))

    def goes_first(at: ir.Value, rival: ir.Value) -> ir.Value:
        """Whether an element of the first run goes ahead of one of the second. It wins a tie, and NaN is last."""
        a, b = _take(r, values, at), _take(r, values, rival)
        wins = r.op("less_equal", a, b)
        return r.op("bitwise_or", wins, r.op("not_equal", b, b)) if kind_of(r.type_of(a).dtype) == "f" else wins

    start = _multiple_below(r, place, 2 * run)
    middle = r.op("add", start, number(run))
    # The next unused elements of the two runs always have this sum.
    both = r.op("add", place, middle)
    at, limit = r.op("maximum", start, r.op("subtract", place, number(run))), r.op("minimum", place, middle)
    for bit in reversed(range(run.bit_length())):
        probe = r.op("add", at, number(1 << bit))
        is_used = goes_first(r.op("subtract", probe, number(1)), r.op("subtract", both, probe))
        at = r.op("where", r.op("bitwise_and", r.op("less_equal", probe, limit), is_used), probe, at)
    rival = r.op("subtract", both, at)
    wins = r.op("bitwise_or", r.op("less_equal", r.op("add", middle, number(run)), rival), goes_first(at, rival))
    return r.op("where", r.op("bitwise_and", r.op("less", at, middle), wins), at, rival)
