"""From whatever NumPy accepts as an array to a traced one. Python's numbers stay weak until a dtype is chosen."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.backends.operands import PLAIN_ARRAYS
from fusile.dialects.sizes import Size
from fusile.dialects.types import DTYPES, INT64, DType, Shape
from fusile.errors import Error
from fusile.frontend.arrays import known, layout, values
from fusile.frontend.arrays.tracer import Tracer
from fusile.frontend.scalars import NUMBERS, Scalar, as_size
from fusile.frontend.trace import current, fail, turns

_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(specification: Any) -> DType:
    if isinstance(specification, np.ndarray):
        raise TypeError("Cannot construct a dtype from an array")
    dtype = np.dtype(specification)
    supported = _CANONICAL.get(dtype)
    if supported is None:
        names = ", ".join(dtype.name for dtype in DTYPES)
        raise fail(f"The dtype {dtype} is not supported in a compiled function.", f"use one of {names}.", TypeError)
    return supported


def weak_type(item: Any) -> type | None:
    """The type of one of Python's own numbers, whether constant or known at run time."""
    if type(item) in NUMBERS:
        return type(item)
    if type(item) is Tracer:
        return _PYTHON_TYPES[item.dtype.kind] if item.is_weak else None
    return item.python_type if type(item) is Scalar else None


def _foreign(item: object) -> Error:
    cause = f"A {type(item).__name__} is not supported in a compiled function, as its operations are not an array's."
    return fail(cause, "convert it with np.asarray before the call.", TypeError)


def wrap_known(array: np.ndarray | np.generic) -> Tracer:
    """A tracer with the present contents and the memory order of an array or scalar that NumPy made."""
    if isinstance(array, np.ndarray) and type(array) not in PLAIN_ARRAYS:
        raise _foreign(array)
    dtype = as_dtype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
    contents = np.asarray(array, dtype)
    if contents.size <= 1:
        value = values.constant(contents.flat[0] if contents.size else 0, dtype, contents.shape)
    else:
        value = known.table(contents)
    order = layout.memory_order(contents.shape, tuple(stride // dtype.itemsize for stride in contents.strides))
    return Tracer.new(value, order, scalar=isinstance(array, np.generic))


def as_tracer(item: Any, dtype: DType | None = None) -> Tracer:
    """`np.asanyarray`, except that a scalar stays one. A tracer keeps its dtype; anything else is made in `dtype`."""
    if isinstance(item, Tracer):
        return _settled(item, dtype or item.dtype) if item.is_weak else item
    if type(item) is Scalar:
        return Tracer.new(known.operand(item, dtype or np.dtype(item.python_type)), scalar=True)
    if isinstance(item, np.ndarray | np.generic):
        return wrap_known(item)
    if hasattr(item, "__array_ufunc__"):
        raise _foreign(item)
    if _holds_traced(item):
        return _from_nested(item, dtype)
    with np.errstate(all="ignore"):
        array = np.asarray(item, dtype)
    return wrap_known(array[()] if weak_type(item) else array)


def _settled(number: Tracer, dtype: DType) -> Tracer:
    """A weak tracer as a NumPy scalar. An int that does not fit is an OverflowError, when the program runs."""
    value = number.load()
    if number.dtype == INT64 != dtype and dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), Tracer.new(value)
        failed = ((wide < limits.min) | (wide > min(limits.max, 2**63 - 1))).load()
        fix = "convert the array to a wider dtype first, with astype."
        current().check(
            failed, value, lambda n: fail(f"Python integer {n} out of bounds for {dtype}", fix, OverflowError)
        )
    return Tracer.new(values.cast(value, dtype), scalar=True)


def as_value(item: Any, dtype: DType, shape: Shape | None = None) -> ir.Value:
    """`item` cast to `dtype` and broadcast to `shape`. A Python int that does not fit is an OverflowError."""
    if weak_type(item) is complex and dtype.kind not in "bc":
        raise TypeError(f"a Python complex number cannot be converted to {dtype}")
    if type(item) in NUMBERS:
        return values.constant(np.asarray(item, dtype)[()] if dtype.kind in "iu" else item, dtype, shape or ())
    value = values.cast(as_tracer(item, dtype).load(), dtype)
    return value if shape is None else values.broadcast(value, shape)


def _holds_traced(item: Any) -> bool:
    if isinstance(item, Tracer) or type(item) is Scalar:
        return True
    return isinstance(item, list | tuple) and any(map(_holds_traced, item))


def _from_nested(items: Sequence[Any], dtype: DType | None) -> Tracer:
    parts = [as_tracer(item, dtype) for item in turns(items)]
    if not all(values.same_shape(part.sizes, parts[0].sizes) for part in parts):
        raise ValueError("setting an array element with a sequence. The requested array has an inhomogeneous shape")
    dtype = dtype or as_dtype(np.result_type(*{part.dtype for part in parts}))
    shape = (1, *parts[0].sizes)
    return Tracer.new(join([as_value(part, dtype, shape) for part in turns(parts)], 0))


def join(parts: Sequence[ir.Value], axis: int) -> ir.Value:
    """Concatenate as a balanced tree, so that an element is found in few steps."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return values.op("concatenate", join(parts[:half], axis), join(parts[half:], axis), axis=axis)


def to_size(item: Any) -> Size:
    """An integer argument as a size, which stays symbolic if the argument is known only at run time."""
    return as_size(item) if type(item) is Scalar else operator.index(item)


def to_sizes(item: Any) -> Shape:
    """One integer, or a sequence of them."""
    return tuple(map(to_size, item)) if is_sequence(item) else (to_size(item),)


def is_sequence(item: Any) -> bool:
    """Whether an argument is several numbers, and not one."""
    return isinstance(item, list | tuple | range) or (isinstance(item, np.ndarray) and item.ndim > 0)


def to_shape(item: Any) -> Shape:
    shape = to_sizes(item)
    if not all(map(current().holds, shape)):
        raise ValueError("negative dimensions are not allowed")
    return shape
