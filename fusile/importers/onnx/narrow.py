"""The dtypes of 8 bits or fewer that NumPy lacks, such as float8 and int4. A program holds them as bytes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.module import Array

_NAMES = (
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 "
    "float6_e2m3fn float6_e3m2fn"
)
_DTYPES = {code: np.dtype(getattr(ml_dtypes, name)) for code, name in enumerate(_NAMES.split(), 17)}

_TAKING = "BitCast Cast CastLike DequantizeLinear Identity IsInf IsNaN QuantizeLinear Shape Size".split()
"""The operators whose functions take narrow tensors."""
_MOVING = "Flatten Pad Reshape Squeeze TensorScatter Transpose Unsqueeze".split()
"""Those that ONNX lets move narrow elements about, which they do as bytes."""


@dataclasses.dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of such a dtype. `codes` is uint8, with each element in the low bits of a byte, as in `ml_dtypes`."""

    codes: Array
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size


def is_narrow(dtype: np.dtype) -> bool:
    return dtype in _DTYPES.values()


def any_dtype_of(code: int) -> np.dtype:
    """The dtype for a value of `TensorProto.DataType`, which may be narrow."""
    return _DTYPES[code] if code in _DTYPES else dtype_of(code)


def wrapped(value: Any) -> Any:
    """A caller's or a file's value, as a program can take it."""
    if isinstance(value, np.ndarray) and is_narrow(value.dtype):
        return Narrow(value.view(np.uint8), value.dtype)
    return value


def unwrapped(value: Any) -> Any:
    return np.asarray(value.codes).view(value.dtype) if isinstance(value, Narrow) else value


def apply(op_type: str, function: Callable[..., Any], inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """Call an operator's function, whether or not its inputs are narrow."""
    dtypes = [x.dtype for x in inputs if isinstance(x, Narrow)]
    if not dtypes or op_type in _TAKING:
        return function(*inputs, **attributes)
    if op_type not in _MOVING:
        raise Unsupported(f"the element type {dtypes[0]}")
    return Narrow(function(*[x.codes if isinstance(x, Narrow) else x for x in inputs], **attributes), dtypes[0])


def is_integer(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("int", "uint"))


def bits_of(dtype: np.dtype) -> int:
    if not is_narrow(dtype):
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if is_integer(dtype) else ml_dtypes.finfo)(dtype).bits


@functools.cache
def _numbers(dtype: np.dtype) -> np.ndarray:
    """What each byte stands for."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@functools.cache
def _special_codes(dtype: np.dtype) -> list[int]:
    """The codes of the greatest number, of one that overflows, of NaN and of -0."""
    return np.array([ml_dtypes.finfo(dtype).max, np.inf, np.nan, -0.0], float).astype(dtype).view(np.uint8).tolist()


def decoded(x: Any) -> Array:
    """The numbers of a narrow tensor, exactly, as int8 or float32. Any other array is left as it is."""
    if not isinstance(x, Narrow):
        return x
    if not is_integer(x.dtype):
        return _numbers(x.dtype)[x.codes]
    spare = 8 - bits_of(x.dtype)
    high = x.codes << spare
    return ((high if x.dtype.name.startswith("u") else high.astype(np.int8)) >> spare).astype(np.int8)


def converted(x: Any, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Any:
    """`x.astype(dtype)`, where either dtype may be narrow. With `saturate`, a float8 does not overflow."""
    if x.dtype == dtype:
        return x
    x = decoded(x)
    if not is_narrow(dtype):
        return x.astype(dtype, copy=False)
    if is_integer(dtype):
        codes = x.astype(np.int32) & (2 ** bits_of(dtype) - 1)
    else:
        x = x.astype(np.promote_types(x.dtype, np.float32))
        has_fraction = ml_dtypes.finfo(dtype).nmant > 0
        codes = _rounded(x, dtype, saturate) if has_fraction else _exponents(x, saturate, round_mode)
    return Narrow(np.asarray(codes).astype(np.uint8), dtype)


def _rounded(x: Array, dtype: np.dtype, saturate: bool) -> Array:
    """The code of the nearest float, or of the even one. A code counts steps, which double at each power of 2."""
    limits = ml_dtypes.finfo(dtype)
    greatest, overflow, nan, negative_zero = _special_codes(dtype)
    magnitude = np.fmin(np.abs(x), 2 * float(limits.max))
    exponent = np.frexp(np.maximum(magnitude, 2.0**limits.minexp))[1] - 1
    steps = np.rint(np.ldexp(magnitude, limits.nmant - exponent)).astype(np.int32)
    codes = ((exponent - limits.minexp) << limits.nmant) + steps
    codes = np.where(np.isnan(x), nan, np.where(codes > greatest, greatest if saturate else overflow, codes))
    signed = np.where(codes == 0, negative_zero, codes | 1 << limits.bits - 1)
    return np.where(np.signbit(x), signed, codes)


def _exponents(x: Array, saturate: bool, round_mode: str) -> Array:
    """The code c of a power of two, 2 ** (c - 127). 255 is NaN."""
    magnitude = np.abs(x)
    fraction, exponent = np.frexp(magnitude)
    codes = exponent + 126 + {"down": False, "nearest": fraction >= 0.75, "up": fraction > 0.5}[round_mode]
    codes = np.where(magnitude < 2.0**-127, 0 if saturate else 255, codes)
    return np.where(np.isnan(x), 255, np.where(magnitude > 2.0**127, 254 if saturate else 255, codes))
