"""The rule that shares the sort of a long row among a GPU's programs."""

from __future__ import annotations

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op
from fusile.dialects.sizes import ceil_divide, product
from fusile.dialects.types import BOOL, INT64, Shape, TensorType, kind_of
from fusile.passes.decompose.chunks import padded, span
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import GpuTarget

_RUN = 4096
"""What one program sorts. It is a power of two, so that no merge has to divide."""
_MOST_BITS = 40
"""In a symbolic length. The positions in a longer row would take 8 TiB."""
_NUMBER = TensorType((), INT64)


def merge_sorted_runs(r: Rewriter, op: Op, target: GpuTarget) -> ir.Value | None:
    """Sort runs of each row apart, and then merge them in pairs until one is left. All merges are turns of one loop."""
    (x,), axis, shape = op.operands, op.attributes["axis"], op.type.shape
    length, dtype = shape[axis], r.type_of(x).dtype
    if r.typical(length) <= 4 * _RUN or r.typical(op.type.size) >= target.processors * r.typical(length):
        return None
    order, runs = (*range(axis), *range(axis + 1, len(shape)), axis), ceil_divide(length, _RUN)
    count = product(shape[number] for number in order[:-1])
    # The padding is never less than an element, and the sort is stable, so it stays at the end.
    last = np.True_ if dtype == BOOL else identity("fmin", dtype)
    rows = padded(r, r.op("transpose", x, permutation=order), len(shape) - 1, runs * _RUN, last)
    within = r.op("argsort", r.op("reshape", rows, shape=(count * runs, _RUN)), axis=1)
    merger = _Merger(r, (count, runs * _RUN))
    positions = r.op("add", merger.first_of(merger.number(_RUN)), r.op("reshape", within, shape=merger.shape))
    keys = _ordered(r, merger.take(r.op("reshape", rows, shape=merger.shape), positions))
    carries = [keys, positions, r.splat(_RUN, _NUMBER)]

    def turn(keys: ir.Value, positions: ir.Value, run: ir.Value) -> list[ir.Value]:
        source = merger.sources(keys, run, (length - 1).bit_length() if isinstance(length, int) else _MOST_BITS)
        return [merger.take(keys, source), merger.take(positions, source), r.op("add", run, run)]

    types = list(map(r.type_of, carries))
    body = r.body(types, turn, "merge", repeats=True)
    if isinstance(runs, int):
        merged = r.scan((runs - 1).bit_length(), carries, [], body)
    else:
        test = r.body(types, lambda *now: [r.op("less", now[2], r.op("size", value=length))], "test", repeats=True)
        merged = r.while_(carries, test, body)
    result = span(r, r.op("reshape", merged[1], shape=r.type_of(rows).shape), len(shape) - 1, 0, length)
    return r.op("transpose", result, permutation=tuple(map(order.index, range(len(shape)))))


def _ordered(r: Rewriter, x: ir.Value) -> ir.Value:
    """Values that `less_equal` puts in the order of the sort, in which NaN is last and the two zeros are equal."""
    type_ = r.type_of(x)
    if kind_of(type_.dtype) != "f":
        return x
    signed = TensorType(type_.shape, np.dtype(f"i{type_.dtype.itemsize}"))
    bits, most = r.op("bitcast", x, dtype=signed.dtype), r.splat(np.iinfo(signed.dtype).max, signed)
    magnitude = r.op("bitwise_and", bits, most)
    key = r.op("where", r.op("equal", bits, magnitude), magnitude, r.op("negative", magnitude))
    return r.op("where", r.op("equal", x, x), key, most)


class _Merger:
    """Works on rows of one shape. No array is made from the indices alone, since the loop would have it stored."""

    def __init__(self, r: Rewriter, shape: Shape) -> None:
        self._r, self.shape = r, shape
        self._row, self._column = (
            r.op("broadcast", r.op("iota", shape=(shape[axis],)), shape=shape, axes=(axis,)) for axis in (0, 1)
        )

    def number(self, value: int) -> ir.Value:
        return self._r.splat(value, TensorType(self.shape, INT64))

    def first_of(self, run: ir.Value) -> ir.Value:
        """The column at which each element's run starts."""
        return self._r.op("bitwise_and", self._column, self._r.op("negative", run))

    def take(self, rows: ir.Value, at: ir.Value) -> ir.Value:
        return self._r.op("gather", rows, self._row, at, axes=(0, 1))

    def sources(self, keys: ir.Value, run: ir.Value, bits: int) -> ir.Value:
        """Where each element comes from when pairs of sorted runs merge. The last pair of a row may be cut short.

        Each place searches, a bit at a time, for the last element of the first run that goes before it.
        """
        op, place, one = self._r.op, self._column, self.number(1)
        run, length = (
            op("broadcast", scalar, shape=self.shape, axes=()) for scalar in (run, op("size", value=self.shape[1]))
        )

        def goes_first(at: ir.Value, rival: ir.Value) -> ir.Value:
            return op("less_equal", self.take(keys, at), self.take(keys, rival))

        start = self.first_of(op("add", run, run))
        middle = op("minimum", op("add", start, run), length)
        end = op("minimum", op("add", middle, run), length)
        # That element and the next unused one of the second run always have this sum.
        both = op("add", place, op("subtract", middle, one))
        used = op("maximum", op("subtract", start, one), op("subtract", both, end))
        limit = op("subtract", op("minimum", place, middle), one)
        for bit in reversed(range(bits)):
            probe = op("minimum", op("add", used, self.number(1 << bit)), limit)
            used = op("where", goes_first(probe, op("subtract", both, probe)), probe, used)
        at, rival = op("add", used, one), op("subtract", both, used)
        wins = op("bitwise_or", op("less_equal", end, rival), goes_first(at, rival))
        return op("where", op("bitwise_and", op("less", at, middle), wins), at, rival)
