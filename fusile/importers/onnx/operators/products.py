"""Matrix products, of floats and of quantised integers."""

from __future__ import annotations

import numpy as np

from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.registry import operator
from fusile.nn.floats import product, widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return product(a, b)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Array:
    dtype = a.dtype
    if is_float(a):
        a, b, c = widened(a)[0], widened(b)[0], None if c is None else widened(c)[0]
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        y = y + np.broadcast_to(c if beta == 1 else beta * c, y.shape)
    return y.astype(dtype, copy=False)


def centred(x: Array, zero_point: Array | None) -> Array:
    """Quantised integers less their zero point, in the 32 bits that their products are summed in."""
    if x.dtype.kind not in "iu":
        raise Unsupported(f"the dtype {x.dtype}")
    return x.astype(np.int32) if zero_point is None else x.astype(np.int32) - zero_point.astype(np.int32)


def requantised(sums: Array, left_scale: Array, right_scale: Array, scale: Array, zero_point: Array) -> Array:
    """Sums of products of integers at two scales, as integers at a third."""
    factor = widened(left_scale)[0] * widened(right_scale)[0] / widened(scale)[0]
    limits = np.iinfo(zero_point.dtype)
    y = np.rint(sums.astype(np.float32) * factor) + zero_point
    return np.clip(y, limits.min, limits.max).astype(zero_point.dtype)


def _by_row(values: Array | None) -> Array:
    return values[:, None] if values is not None and values.ndim == 1 and values.size != 1 else values


@operator("MatMulInteger", since=10)
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    return centred(a, _by_row(a_zero_point)) @ centred(b, b_zero_point)


@operator("QLinearMatMul", since=10)
def quantised_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantised(sums, _by_row(a_scale), b_scale, y_scale, y_zero_point)
