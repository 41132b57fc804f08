"""Triton's ops on NumPy arrays: the builder of Triton's interpreter, repaired to mean what compiled code means.

As in compiled code, an integer has no sign of its own: it is held as signed, and each op says how to read it. What
compiled code leaves undefined gives junk.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

_TAG = 50
"""A pointer has the number of its buffer from this bit up, so that it keeps it through any op."""


@functools.cache
def _dtype_named(name: str) -> np.dtype:
    if name == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    name = "int64" if name.startswith("pointer") else name.removeprefix("u").replace("fp", "float")
    return np.dtype(bool if name == "int1" else name)


def numpy_dtype(type: Any) -> np.dtype:
    return _dtype_named(type.scalar.name)


def handle(data: np.ndarray, dtype: Any) -> Any:
    """A `TensorHandle`, without the checks that take longer than most ops."""
    result = object.__new__(TensorHandle)
    result.data, result.dtype = data, dtype
    return result


def junk(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """No sum, extremum or product with zero hides them all."""
    return np.resize(_junk_values(dtype), shape)


@functools.cache
def _junk_values(dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "biu":
        return np.array([0x5B5B5B5B5B5B5B5B, -0x5B5B5B5B5B5B5B5B, 0x3D3D3D3D3D3D3D3D]).astype(dtype)
    large = 6e4 if dtype == np.float16 else 1e37
    return np.array([np.nan, large, -large]).astype(dtype)


def _unsigned(data: np.ndarray) -> np.ndarray:
    return data if data.dtype.kind == "b" else data.view(f"u{data.itemsize}")


def _on_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = function(_unsigned(x), _unsigned(y))
        return result if result.dtype.kind == "b" else result.view(x.dtype)

    return apply


def _junk_where(is_undefined: np.ndarray, data: np.ndarray) -> np.ndarray:
    return np.where(is_undefined, junk(data.shape, data.dtype), data) if is_undefined.any() else data


def _dividing(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if y.min() > 0:
            return function(x, y)
        return _junk_where((y == 0) | ((y == -1) & (x == np.iinfo(x.dtype).min)), function(x, y))

    return apply


def _shifting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, count: _junk_where(_unsigned(count) >= 8 * x.itemsize, function(x, count))


def _extremum(function: Callable[..., Any], of_zeros: Callable[..., Any]) -> Callable[..., Any]:
    """-0.0 is less than 0.0."""
    return lambda x, y: np.where(x == y, _on_unsigned(of_zeros)(x, y), function(x, y))


def _approximate_quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In float32, `/` multiplies by a reciprocal."""
    if x.dtype != np.float32:
        return x / y
    fraction, exponent = np.frexp(y)
    return np.ldexp(x.astype(np.float64) * (1 / fraction), -exponent).astype(np.float32)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, x, y: handle(function(x.data, y.data), x.dtype)


@functools.cache
def _fma(is_double: bool) -> Callable[..., Any]:
    function = ctypes.CDLL("libm.so.6")["fma" if is_double else "fmaf"]
    function.restype = ctypes.c_double if is_double else ctypes.c_float
    function.argtypes = [function.restype] * 3
    return np.frompyfunc(function, 3, 1)


_MATH: dict[str, Callable[..., Any]] = {
    "pow": np.float_power,
    "nearbyint": np.rint,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
}
"""The functions of libdevice that NumPy does not have under the same name."""

_ATOMICS: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "FADD": np.add,
    "MAX": np.maximum,
    "UMAX": np.maximum,
    "MIN": np.minimum,
    "UMIN": np.minimum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda old, new: new,
}


class Builder(InterpreterBuilder):
    """For one launch. Each buffer is an address and its bounds; `written` has the positions of those it may change."""

    def __init__(self, buffers: Sequence[tuple[int, int, int]], written: Sequence[int]) -> None:
        self.options = InterpreterOptions(sanitize_overflow=False)
        self.codegen_fns = {"min_dot_size": lambda left, right: (1, 1, 16)}
        self._buffers, self._written = buffers, written
        self._views: dict[tuple[int, np.dtype], np.ndarray] = {}

    def address_of(self, number: int) -> int:
        return (number << _TAG) + self._buffers[number][0]

    def constant(self, value: Any, type: Any) -> Any:
        if type.is_int_unsigned() and not type.is_bool():
            return handle(np.array([value], type.name).view(numpy_dtype(type)), type)
        return handle(np.array([value], numpy_dtype(type)), type)

    get_uint8, get_uint16, get_uint32, get_uint64, get_bf16 = (
        functools.partialmethod(constant, type=type)
        for constant in [constant]
        for type in (tl.uint8, tl.uint16, tl.uint32, tl.uint64, tl.bfloat16)
    )

    def get_null_value(self, type: Any) -> Any:
        return self.constant(0, type.scalar)

    create_add = _binary(lambda x, y: x ^ y if x.dtype.kind == "b" else x + y)
    create_sub = _binary(lambda x, y: x ^ y if x.dtype.kind == "b" else x - y)
    create_fdiv = _binary(_approximate_quotient)
    create_sdiv = _binary(_dividing(lambda x, y: (x - np.fmod(x, y)) // y))
    create_srem = _binary(_dividing(np.fmod))
    create_udiv = _binary(_on_unsigned(_dividing(np.floor_divide)))
    create_urem = _binary(_on_unsigned(_dividing(np.fmod)))
    create_shl = _binary(_shifting(np.left_shift))
    create_ashr = _binary(_shifting(np.right_shift))
    create_lshr = _binary(_shifting(_on_unsigned(np.right_shift)))
    create_minui = _binary(_on_unsigned(np.minimum))
    create_maxui = _binary(_on_unsigned(np.maximum))
    create_icmpULT = _binary(_on_unsigned(np.less))
    create_icmpULE = _binary(_on_unsigned(np.less_equal))
    create_icmpUGT = _binary(_on_unsigned(np.greater))
    create_icmpUGE = _binary(_on_unsigned(np.greater_equal))
    create_minimumf = _binary(_extremum(np.minimum, np.bitwise_or))
    create_maximumf = _binary(_extremum(np.maximum, np.bitwise_and))
    create_minnumf = _binary(_extremum(np.fmin, np.bitwise_or))
    create_maxnumf = _binary(_extremum(np.fmax, np.bitwise_and))

    def binary_op(self, x: Any, y: Any, function: Callable[..., Any]) -> Any:
        return handle(function(x.data, y.data), x.dtype)

    def unary_op(self, x: Any, function: Callable[..., Any]) -> Any:
        return handle(function(x.data), x.dtype)

    def create_fabs(self, x: Any) -> Any:
        return self.unary_op(x, np.abs)

    def create_select(self, condition: Any, x: Any, y: Any) -> Any:
        return handle(np.where(condition.data, x.data, y.data), x.dtype)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        if y.data.size == 1 and y.data.item() == 1:  # The library's sums are written so, and libm is slow to call.
            return self.binary_op(x, z, np.add)
        fma = _fma(is_double=x.data.itemsize != 4)
        return handle(fma(x.data, y.data, z.data).astype(np.float64).astype(x.data.dtype), x.dtype)

    def create_extern_elementwise(self, library: str, path: str, symbol: str, args: Any, type: Any, *_: Any) -> Any:
        """The symbols are AMD's, such as `__ocml_exp_f32`, since Triton has fewer functions for AMD than for NVIDIA."""
        name = symbol.split("_")[3]
        function = _MATH.get(name) or getattr(np, name)
        # Rounded from a wider type, since the last bit of NumPy's own float64 functions depends on the CPU.
        wider = np.longdouble if numpy_dtype(type) == np.float64 else np.float64
        result = function(*(argument.data.astype(wider) for argument in args))
        return handle(result.astype(numpy_dtype(type)), type.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
        left, right = a.data.astype(total.data.dtype), b.data.astype(total.data.dtype)
        if precision.name == "TF32" and a.data.dtype == np.float32:  # Tensor cores ignore the last 13 bits.
            left, right = ((side.view(np.int32) & -(2**13)).view(np.float32) for side in (left, right))
        return handle(left @ right + total.data, total.dtype)

    def _convert(self, data: np.ndarray, type: Any) -> Any:
        return handle(data.astype(numpy_dtype(type)), type.scalar)

    def cast_impl(self, x: Any, type: Any) -> Any:
        return self._convert(x.data, type)

    def create_fp_to_fp(self, x: Any, type: Any, rounding: Any) -> Any:
        return self._convert(x.data.astype(np.float32), type)

    def create_int_cast(self, x: Any, type: Any, is_signed: bool) -> Any:
        return self._convert(x.data if is_signed else _unsigned(x.data), type)

    def create_ui_to_fp(self, x: Any, type: Any) -> Any:
        return self._convert(_unsigned(x.data), type)

    def create_fp_to_si(self, x: Any, type: Any, kind: str = "i") -> Any:
        dtype = np.dtype(f"{kind}{numpy_dtype(type).itemsize}")
        whole, limits = np.trunc(x.data.astype(np.float64)), np.iinfo(dtype)
        fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
        return handle(_junk_where(~fits, whole.astype(dtype).view(numpy_dtype(type))), type.scalar)

    def create_fp_to_ui(self, x: Any, type: Any) -> Any:
        return self.create_fp_to_si(x, type, "u")

    def create_bitcast(self, x: Any, type: Any) -> Any:
        return handle(x.data.view(numpy_dtype(type)), type.scalar)

    def create_splat(self, type: Any, x: Any) -> Any:
        return self.create_broadcast(x, type.shape)

    def create_broadcast(self, x: Any, shape: Any) -> Any:
        data = np.empty([int(size) for size in shape], x.data.dtype)
        data[...] = x.data
        return handle(data, x.dtype)

    def create_expand_dims(self, x: Any, axis: int) -> Any:
        return handle(x.data[(slice(None),) * axis + (None,)], x.dtype)

    def create_addptr(self, pointer: Any, offset: Any) -> Any:
        size = numpy_dtype(pointer.dtype.element_ty).itemsize
        return handle(pointer.data + np.multiply(offset.data, size, dtype=np.int64), pointer.dtype)

    def create_load(self, pointer: Any, *_: Any) -> Any:
        memory, indices = self._reach(pointer, pointer.data, "load")
        return handle(memory[indices], pointer.dtype.element_ty)

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *_: Any) -> Any:
        if mask.data.all():
            return self.create_load(pointer)
        type = pointer.dtype.element_ty
        data = junk(mask.data.shape, numpy_dtype(type)) if other is None else other.data.copy()
        if (addresses := pointer.data[mask.data]).size:
            memory, indices = self._reach(pointer, addresses, "load")
            data[mask.data] = memory[indices]
        return handle(data, type)

    def create_store(self, pointer: Any, value: Any, *_: Any) -> None:
        self._store(pointer, pointer.data.ravel(), value.data.ravel())

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *_: Any) -> None:
        self._store(pointer, pointer.data[mask.data], value.data[mask.data])

    def _store(self, pointer: Any, addresses: np.ndarray, values: np.ndarray) -> None:
        """Of lanes with one address, any may win on a device. Here the first does, where NumPy has the last."""
        if addresses.size:
            memory, indices = self._reach(pointer, addresses, "store")
            memory[indices[::-1].copy()] = values[::-1].copy()

    def create_atomic_rmw(self, op: Any, pointer: Any, value: Any, mask: Any, *_: Any) -> Any:
        olds = junk(value.data.shape, value.data.dtype)
        if (addresses := pointer.data[mask.data]).size:
            memory, indices = self._reach(pointer, addresses, "atomic")
            values, combine = value.data[mask.data], _ATOMICS[op.name]
            if op.name in ("UMAX", "UMIN"):
                memory, values = _unsigned(memory), _unsigned(values)
            for lane, index in reversed(list(enumerate(indices.tolist()))):
                memory[index], values[lane] = combine(memory[index], values[lane]), memory[index]
            olds[mask.data] = values.view(olds.dtype)
        return handle(olds, value.dtype)

    def _reach(self, pointer: Any, addresses: np.ndarray, access: str) -> tuple[np.ndarray, np.ndarray]:
        """The buffer that `addresses` came from, and their indices in it, if the access is allowed."""
        dtype, least, most = numpy_dtype(pointer.dtype.element_ty), int(addresses.min()), int(addresses.max())
        number, size = (least + (1 << _TAG - 1)) >> _TAG, dtype.itemsize
        if not 0 <= number < len(self._buffers):
            raise IndexError(f"a {access} is far outside every buffer")
        address, low, high = (bound + (number << _TAG) for bound in self._buffers[number])
        if least < low or most + size > high:
            touched, held = f"{least - address} to {most + size - address}", f"{low - address} to {high - address}"
            raise IndexError(f"a {access} touches bytes {touched} of buffer {number}, which has {held}")
        if least % size:  # Offsets are in elements, so every lane is as aligned as any.
            raise ValueError(f"a {access} in buffer {number} is not aligned to {size} bytes")
        if access != "load" and number not in self._written:
            raise ValueError(f"a {access} changes buffer {number}, which the kernel may only read")
        first = low + -low % size
        if (number, dtype) not in self._views:
            layout = {"data": (first - (number << _TAG), False), "shape": ((high - first) // size,), "version": 3}
            bits = np.asarray(SimpleNamespace(__array_interface__={**layout, "typestr": f"<i{size}"}))
            self._views[number, dtype] = bits.view(dtype)
        return self._views[number, dtype], (addresses - first) >> size.bit_length() - 1
