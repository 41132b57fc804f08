"""What the implementations share: dtypes asked of NumPy, `out=`, `order=` and axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusile.dialects.sizes import Size
from fusile.dialects.types import FLOAT32, DType, Shape, kind_of
from fusile.frontend.arrays import Tracer, layout, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value, is_sequence, weak_type
from fusile.frontend.arrays.views import Region
from fusile.frontend.trace import fail

NO_VALUE: Any = np._NoValue
"""NumPy's own default for an argument that is not given, which wrappers pass on."""

np_: Any = np
"""NumPy, for calls on traced arrays. They dispatch back to us, which its type stubs cannot know."""


def operand(item: Any) -> Any:
    """A tracer, or a Python number that is still weakly typed."""
    return item if weak_type(item) else as_tracer(item)


def stand_in(item: Any) -> Any:
    """A real operand of one element, which promotes as `item` does."""
    if weak := weak_type(item):
        return weak(1)
    return np.ones((1,) * item.ndim, item.dtype) if isinstance(item, Tracer) else item


def result_dtype(function: Callable[..., Any], *items: Any, **keywords: Any) -> DType:
    """The dtype that NumPy's `function` gives, or its exception."""
    with np.errstate(all="ignore"):
        return as_dtype(function(*map(stand_in, items), **keywords).dtype)


def promoted(*items: Any) -> DType:
    strong = (item.dtype if isinstance(item, Tracer) and not item.is_weak else stand_in(item) for item in items)
    return as_dtype(np.result_type(*strong))


def working(dtype: DType) -> DType:
    """float16 and bfloat16 compute in float32."""
    return FLOAT32 if dtype.itemsize == 2 and kind_of(dtype) == "f" else dtype


def converted(x: Any, dtype: DType) -> Tracer:
    """`x` in `dtype`, to be read and not written: it is `x` itself if that needs no cast."""
    x = as_tracer(x, dtype)
    return x if x.dtype == dtype else x.mapped(lambda value: values.cast(value, dtype))


def from_parts(real: Tracer, imag: Tracer) -> Tracer:
    """The complex array with these parts, which have one shape and are both float32 or both float64."""
    value = values.op("complex", real.load(), values.restate(imag.load(), real.sizes))
    return Tracer.new(value, real.order, scalar=real.is_scalar)


def conjugated(x: Tracer) -> Tracer:
    """To be read and not written: it is `x` itself if that is real."""
    return from_parts(x.real, -x.imag) if x.kind == "c" else x


def squared_size(x: Tracer) -> Tracer:
    """`abs(x) ** 2`."""
    return x.real * x.real + x.imag * x.imag if x.kind == "c" else x * x


def without_derivative(x: Tracer) -> Tracer:
    return x.mapped(lambda value: values.op("stop_gradient", value))


def size_scalar(size: Size) -> Tracer:
    return Tracer.new(values.filled(size), scalar=True)


def positions(shape: Shape, axis: int) -> Tracer:
    """Each element's index along `axis`."""
    return Tracer.new(values.positions(shape, axis))


def shape_of(item: Any) -> Shape:
    return item.sizes if isinstance(item, Tracer) else ()


def order_for(order: str | None, rank: int, operands: Sequence[Any]) -> layout.Order:
    """The memory order that an `order=` keyword asks of a result computed from `operands`."""
    arrays = [x for x in operands if isinstance(x, Tracer)]
    letter = order_letter(order, "K", arrays)
    if letter != "K":
        return tuple(range(rank))[:: 1 if letter == "C" else -1]
    return layout.shared_order(rank, [(x.sizes, x.spacing) for x in arrays])


def order_letter(order: str | None, default: str, arrays: Sequence[Tracer] = ()) -> str:
    """C, F or K."""
    letter = default if order is None else str(order).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "A":
        return "F" if all(is_fortran(x) for x in arrays) and not all(is_c(x) for x in arrays) else "C"
    return letter


def is_c(x: Tracer) -> bool:
    return layout.is_dense(x.sizes, x.spacing, range(x.ndim))


def is_fortran(x: Tracer) -> bool:
    return layout.is_dense(x.sizes, x.spacing, range(x.ndim)[::-1])


def check_cast(source: DType, target: DType, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {target!r} according to the rule {casting!r}")


def destination(out: Any) -> Tracer:
    """`out`, if it is an array that we can write to."""
    if type(out) is tuple and len(out) == 1:
        out = out[0]
    if isinstance(out, Tracer) and not out.is_scalar:
        return out
    if isinstance(out, np.ndarray):
        raise fail(
            "This writes a traced value into an array that the compiled function does not track.",
            "pass that array as an argument, or make it inside the function.",
        )
    raise TypeError(f"the output must be an array, not {out.__class__.__name__}")


def deliver(result: Tracer, out: Any, casting: str = "unsafe") -> Tracer:
    """`result`, or `out` with `result` written to it."""
    if out is None:
        return result
    out = destination(out)
    check_cast(result.dtype, out.dtype, casting)
    if not values.same_shape(out.sizes, result.sizes):
        raise ValueError(f"the output has shape {values.show(out.sizes)}, not {values.show(result.sizes)}")
    out.store(as_value(result, out.dtype, out.sizes))
    return out


def axis_index(axis: Any, rank: int) -> int:
    return normalize_axis_index(operator.index(axis), rank)


def axis_tuple(axis: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or all for None."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis_index(item, rank) for item in (axis if is_sequence(axis) else (axis,)))
    if len(set(axes)) < len(axes):
        raise ValueError("duplicate value in 'axis'")
    return axes


def along(x: Any, axis: Any) -> tuple[Tracer, int]:
    """The array and the axis of a function for which None, or an array of rank 0, means flattened."""
    x = as_tracer(x)
    x = x.ravel() if axis is None or not x.ndim else x
    return x, 0 if axis is None else axis_index(axis, x.ndim)


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def cut(x: Tracer, axis: int, start: Size, length: Size, step: int = 1) -> Tracer:
    """A slice along one axis, which the caller knows to be in range."""
    steps = tuple(step if k == axis else 1 for k in range(x.ndim))
    return x.region(
        Region(resized(x.sizes, axis, length), resized((0,) * x.ndim, axis, start), steps, (*range(x.ndim),))
    )
