"""Rules that free a scatter from its order, so that a GPU can make all of its writes at once.

One that none of them restates, and that has no atomic instruction, takes its indices one after another.
"""

from __future__ import annotations

import numpy as np
from mlir import ir

from fusile.dialects.reading import Op
from fusile.dialects.tile import is_atomic
from fusile.dialects.types import FLOAT32, HALVES, INT32, INT64, DType, kind_of
from fusile.passes.rewrite import Rewriter

_FEW_INDICES = 16
"""So few are written in order as soon as three more kernels could start."""


def unorder_scatter(r: Rewriter, op: Op) -> ir.Value | None:
    base, updates, *indices = op.operands
    combine, dtype, count = op.attributes["combine"], op.type.dtype, r.type_of(indices[0]).size
    if combine == "any" or is_atomic(combine, dtype) or isinstance(count, int) and count <= _FEW_INDICES:
        return None
    if combine == "replace":
        return _write_last(r, op)
    if combine == "subtract":
        return _scatter(r, op, base, r.op("negative", updates), "add")
    wide = FLOAT32 if dtype in HALVES else INT32
    if dtype.itemsize < 4 and (is_atomic(combine, wide) or _is_extremum(combine, wide)):
        result = _scatter(r, op, r.op("cast", base, dtype=wide), r.op("cast", updates, dtype=wide), combine)
        return r.op("cast", result, dtype=dtype)
    return _compare_as_integers(r, op) if _is_extremum(combine, dtype) else None


def _is_extremum(combine: str, dtype: DType) -> bool:
    return combine in ("maximum", "minimum", "fmax", "fmin") and kind_of(dtype) == "f"


def _scatter(r: Rewriter, op: Op, base: ir.Value, updates: ir.Value, combine: str) -> ir.Value:
    return r.op("scatter", base, updates, *op.operands[2:], axes=op.attributes["axes"], combine=combine)


def _write_last(r: Rewriter, op: Op) -> ir.Value:
    """Find the last index that names each place, and have all that name it write that one's update."""
    base, updates, *indices = op.operands
    axes, index = op.attributes["axes"], r.type_of(indices[0])
    dtype = INT32 if isinstance(index.size, int) and index.size < 2**31 else INT64
    positions = r.op("reshape", r.op("cast", r.op("iota", shape=(index.size,)), dtype=dtype), shape=index.shape)
    # Only the places that are named are ever touched, so the cost does not grow with the array.
    table = r.op("empty", shape=tuple(op.type.shape[axis] for axis in axes), dtype=dtype)
    every = tuple(range(len(axes)))
    for combine in ("any", "maximum"):
        table = r.op("scatter", table, positions, *indices, axes=every, combine=combine)
    last = r.op("cast", r.op("gather", table, *indices, axes=every), dtype=INT64)
    rows = r.op("reshape", updates, shape=(index.size, *r.type_of(updates).shape[len(index.shape) :]))
    return _scatter(r, op, base, r.op("gather", rows, last, axes=(0,)), "any")


def _compare_as_integers(r: Rewriter, op: Op) -> ir.Value:
    """Floats have the order of their bits once a negative one's are flipped. A NaN goes to the end that it needs."""
    combine, integer = op.attributes["combine"], np.dtype(f"i{op.type.dtype.itemsize}")
    limits = np.iinfo(integer)

    def flip(bits: ir.Value) -> ir.Value:
        like = r.type_of(bits)
        sign = r.op("right_shift", bits, r.splat(limits.bits - 1, like))
        return r.op("bitwise_xor", bits, r.op("bitwise_and", sign, r.splat(limits.max, like)))

    def key(x: ir.Value) -> ir.Value:
        bits = flip(r.op("bitcast", x, dtype=integer))
        nan = r.splat(limits.max if combine in ("maximum", "fmin") else limits.min, r.type_of(bits))
        return r.op("where", r.op("equal", x, x), bits, nan)

    base, updates = map(key, op.operands[:2])
    best = _scatter(r, op, base, updates, "maximum" if combine in ("maximum", "fmax") else "minimum")
    return r.op("bitcast", flip(best), dtype=op.type.dtype)
