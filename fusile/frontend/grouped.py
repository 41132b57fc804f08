"""The product of groups of rows with a matrix each, for code that runs with or without a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.array import OPS
from fusile.dialects.groups import MATMUL
from fusile.dialects.types import BFLOAT16, ELEMENT_NAMES, FLOAT16, FLOAT32, INT64, DType
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.assertions import require
from fusile.frontend.calls import call
from fusile.frontend.trace import fail

_SHAPES = "pass rows (N, K), matrices (G, K, M) and sizes (G,). Use fs.vmap for more axes."


def grouped_matmul(x: Any, w: Any, group_sizes: Any) -> Any:
    """The first `group_sizes[0]` rows of `x` times `w[0]`, the next `group_sizes[1]` times `w[1]`, and so on.

    `x` has the shape (N, K), `w` (G, K, M), `group_sizes` (G,) and the result (N, M). Rows past the last group give
    zeros. The sizes are run-time values, and the matrix of an empty group is never read.
    """
    x, w, sizes = (call(np.asarray, operand) for operand in (x, w, group_sizes))
    if (x.ndim, w.ndim, sizes.ndim) != (2, 3, 1) or x.shape[1] != w.shape[1] or sizes.shape[0] != w.shape[0]:
        shapes = f"{x.shape}, {w.shape} and {sizes.shape}"
        raise fail(f"grouped_matmul cannot take operands of the shapes {shapes}.", _SHAPES, ValueError)
    dtype, ends = _result_dtype(x.dtype, w.dtype), _ends(sizes, x.shape[0])
    x, w = x.astype(dtype, copy=False), w.astype(dtype, copy=False)
    if dtype.kind != "c":
        return _multiply(x, w, ends)
    result = (_multiply(x.real, w.real, ends) - _multiply(x.imag, w.imag, ends)).astype(dtype)
    result.imag = _multiply(x.real, w.imag, ends) + _multiply(x.imag, w.real, ends)
    return result


def _result_dtype(first: DType, second: DType) -> DType:
    dtypes = [dtype.newbyteorder("=") for dtype in (first, second)]
    if all(dtype in ELEMENT_NAMES or dtype.kind == "c" for dtype in dtypes) and (first.kind, second.kind) != ("b", "b"):
        return FLOAT32 if set(dtypes) == {FLOAT16, BFLOAT16} else np.result_type(*dtypes)
    raise fail(f"grouped_matmul is not defined for the dtypes {first} and {second}.", "pass numbers.", TypeError)


def _ends(sizes: Any, rows: Any) -> Any:
    if sizes.dtype.kind not in "iu" and sizes.shape[0] != 0:
        raise fail(f"The group sizes have the dtype {sizes.dtype}.", "pass integers.", TypeError)
    sizes = sizes.astype(INT64)
    require(sizes >= 0, "A group has the size {}.\nFix: pass sizes that are not negative.", sizes)
    ends = sizes.cumsum()
    # The sum of huge sizes may wrap around.
    reach = call(np.maximum, ends, sizes)
    require(reach <= rows, "The groups have {} rows, which is more than `x` has.\nFix: count each row once.", reach)
    return ends


def _multiply(x: Any, w: Any, ends: Any) -> Any:
    if type(x) is np.ndarray:
        evaluate = OPS[MATMUL].evaluate
        assert evaluate is not None
        with np.errstate(all="ignore"):
            return evaluate(x, w, ends)
    # The guards make these sizes equal, but not yet one expression.
    matrices = values.restate(w.load(), (w.sizes[0], x.sizes[1], w.sizes[2]))
    return Tracer.new(values.op(MATMUL, x.load(), matrices, values.restate(ends.load(), w.sizes[:1])))
