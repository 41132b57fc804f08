"""Conversions between dtypes, and linear quantisation."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx

import fusile as fs
from fusile.importers.onnx.narrow import Narrow, any_dtype_of, bits_of, converted, decoded, is_integer, is_narrow
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.module import Array
from fusile.nn.options import axis_of, choice


@operator("CastLike")
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return converted(x, like.dtype, bool(saturate), choice("round_mode", round_mode, "up", "down", "nearest"))


@operator("Cast", since=6)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return converted(x, any_dtype_of(to), bool(saturate), choice("round_mode", round_mode, "up", "down", "nearest"))


@operator("Cast")
def cast_by_name(x: Array, *, to: str) -> Array:
    return cast(x, to=chosen("type", to, dict(onnx.TensorProto.DataType.items())))


@operator("BitCast")
def reinterpret(x: Any, *, to: int) -> Any:
    dtype = any_dtype_of(to)
    fs.require(bits_of(x.dtype) == bits_of(dtype), f"{x.dtype} and {dtype} do not have the same number of bits.")
    bits = x.codes if isinstance(x, Narrow) else x
    return Narrow(bits.view(np.uint8), dtype) if is_narrow(dtype) else bits.view(dtype)


def _spread(parameter: Any, x: Any, axis: int, block_size: int) -> Array:
    """A scale or a zero point for each element of `x`, from one in all, one for each index or one for each block."""
    parameter = decoded(parameter)
    if block_size and parameter.ndim == x.ndim:
        axis = axis_of(x.shape, axis)
        blocks = -(-x.shape[axis] // block_size)
        fs.require(parameter.shape[axis] == blocks, "There must be one scale and one zero point for each block.")
        return np.repeat(parameter, block_size, axis)[(*[slice(None)] * axis, slice(x.shape[axis]))]
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(x.shape, axis)
    fits = parameter.shape == (x.shape[axis],)
    fs.require(fits, "There must be one scale and one zero point in all, or one for each index along the axis.")
    return parameter[(..., *[None] * (x.ndim - 1 - axis))]


@operator("QuantizeLinear")
def quantize(
    x: Array,
    scale: Any,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    """x / scale + zero_point. An integer is rounded to even before the zero point is added, and then clipped."""
    dtype = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    dtype = any_dtype_of(output_dtype) if output_dtype else dtype
    scale = _spread(scale, x, axis, block_size)
    working = dtype_of(precision) if precision else np.float64 if is_integer(scale.dtype) else scale.dtype
    steps = (x.astype(working) / scale.astype(working)).astype(np.promote_types(working, np.float32))
    if is_integer(dtype):
        steps = np.rint(steps)
    if zero_point is not None:
        steps = steps + _spread(zero_point, x, axis, block_size).astype(steps.dtype)
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        steps = np.clip(steps, limits.min, limits.max)
    return converted(steps, dtype, bool(saturate))


@operator("DequantizeLinear")
def dequantize(
    x: Any, scale: Any, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    """(x - zero_point) * scale."""
    steps, scale = decoded(x).astype(np.float32), _spread(scale, x, axis, block_size)
    if zero_point is not None:
        steps = steps - _spread(zero_point, x, axis, block_size).astype(np.float32)
    return (steps * scale.astype(np.float32)).astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_over_own_range(x: Array) -> tuple[Array, Array, Array]:
    """uint8 over the range of `x` and 0, with the scale and the zero point."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero_point = np.rint(np.clip(-low / scale, 0, 255)).astype(np.uint8)
    return quantize(x, scale, zero_point), scale, zero_point
