"""Ops on IR values, each left out when it would change nothing."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size, calls_in, is_nonnegative
from fusile.dialects.types import BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT64, DType, Shape, part_dtype
from fusile.frontend.places import user_place
from fusile.frontend.trace import current, fail


def op(name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
    return current().op(name, *operands, **attributes)


def shape_of(value: ir.Value) -> Shape:
    return current().type_of(value).shape


def dtype_of(value: ir.Value) -> DType:
    return current().type_of(value).dtype


def constant(number: Any, dtype: DType, shape: Shape = ()) -> ir.Value:
    with np.errstate(all="ignore"):
        return op("constant", value=dtype.type(number), shape=shape)


def filled(size: Size, shape: Shape = ()) -> ir.Value:
    """An int64 array whose every element is `size`."""
    return constant(size, INT64, shape) if isinstance(size, int) else spread(op("size", value=size), shape, ())


def splat_of(value: ir.Value) -> Any:
    """The one number that fills `value`, or None."""
    producer = current().producer(value)
    return producer.attributes["value"] if producer and producer.name == "constant" else None


def cast(value: ir.Value, dtype: DType) -> ir.Value:
    source = dtype_of(value)
    if source == dtype:
        return value
    if source.kind == "c" and dtype == BOOL:
        return op("not_equal", value, constant(0, source, shape_of(value)))
    if source.kind == "c" != dtype.kind:
        _warn_of_lost_parts()
        return cast(op("real", value), dtype)
    # A constant stays one, so that an exponent is recognised whatever its type.
    if dtype in (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128) and (number := splat_of(value)) is not None:
        return constant(number, dtype, shape_of(value))
    if dtype.kind == "c" != source.kind:
        return op("complex", cast(value, part_dtype(dtype)), constant(0, part_dtype(dtype), shape_of(value)))
    return op("cast", value, dtype=dtype)


def _warn_of_lost_parts() -> None:
    place = user_place()
    message = "Casting complex values to real discards the imaginary part"
    warnings.warn_explicit(message, np.exceptions.ComplexWarning, *(place[:2] if place else ("<unknown>", 0)))


def transpose(value: ir.Value, permutation: Iterable[int]) -> ir.Value:
    permutation = tuple(permutation)
    return value if list(permutation) == sorted(permutation) else op("transpose", value, permutation=permutation)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def reshape(value: ir.Value, shape: Shape) -> ir.Value:
    return value if shape_of(value) == shape else op("reshape", value, shape=shape)


def restate(value: ir.Value, shape: Shape) -> ir.Value:
    """`value`, with its sizes spelled as in `shape`. A guard must have found them equal."""
    if shape_of(value) == shape:
        return value
    return op("slice", value, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)


def positions(shape: Shape, axis: int) -> ir.Value:
    """Each element's index along `axis`."""
    return spread(op("iota", shape=(shape[axis],)), shape, (axis,))


def spread(value: ir.Value, shape: Shape, axes: tuple[int, ...]) -> ir.Value:
    """Make the axes of `value` the given `axes` of `shape`, and repeat it along the others."""
    return value if shape_of(value) == shape else op("broadcast", value, shape=shape, axes=axes)


def broadcast(value: ir.Value, shape: Shape) -> ir.Value:
    """Stretch `value` to `shape` by NumPy's rule."""
    source = shape_of(value)
    if source == shape:
        return value
    first = len(shape) - len(source)
    fitted = [_fit(size, target) for size, target in zip(source, shape[first:])]
    sizes = tuple(size for size in fitted if size is not None)
    if first < 0 or len(sizes) < len(source):
        raise fail(
            f"could not broadcast an array of shape {show(source)} into shape {show(shape)}",
            "make the sizes equal, or add axes of size 1 with `None`.",
            ValueError,
        )
    if (number := splat_of(value)) is not None:
        return op("constant", value=number, shape=shape)
    if any(size == 1 != own and is_nonnegative(1 - own) for size, own in zip(sizes, source)):
        # An axis that `_is_unit` accepted may be empty, so its one element is read through a mask.
        value = restate(value, tuple(own if size == 1 else size for size, own in zip(sizes, source)))
        origin, steps = (0,) * len(sizes), (1,) * len(sizes)
        value = op("update_slice", constant(0, dtype_of(value), sizes), value, starts=origin, steps=steps)
    return spread(restate(value, sizes), shape, tuple(range(first, len(shape))))


def _fit(size: Size, target: Size) -> Size | None:
    if size == 1 or size == target:
        return size
    if _is_unit(size, target):
        return 1
    return target if current().equal(size, target) else None


def _is_unit(size: Size, target: Size) -> bool:
    """Whether an axis of `size` can be stretched to `target` as if it were 1. Only a yes is guarded.

    The axis of `x[:1]` can for any length of `x`, because it is 0 only when the target is too.
    """
    trace = current()
    own, whole = trace.hint(size), trace.hint(target)
    if not isinstance(size, int) and is_nonnegative(1 - size) and own in (1, whole):
        return trace.equal((size - 1) * (size - target), 0)
    return own == 1 != whole and trace.equal(size, 1)


def spans(size: Size, whole: Size) -> bool:
    """Whether an axis that broadcasts to `whole` runs along it. If not, its size is guarded to be 1."""
    trace = current()
    if size != whole and trace.hint(size) == 1:
        return not trace.equal(size, 1)
    return trace.equal(size, whole)


def common_shape(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    if len(set(shapes)) == 1:
        return shapes[0]
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            other = result[axis]
            if size == 1 or size == other:
                continue
            if other == 1 or _is_unit(other, size):
                result[axis] = size
            elif (fitted := _fit(size, other)) is None:
                raise fail(
                    f"operands could not be broadcast together with shapes {' '.join(map(show, shapes))}",
                    "counting from the last axis, sizes must be equal or 1. Add axes of size 1 with `None`.",
                    ValueError,
                )
            elif fitted != 1 and _complexity(size) < _complexity(other):
                result[axis] = size
    return tuple(result)


def _complexity(size: Size) -> int:
    return -1 if isinstance(size, int) else len(list(calls_in(size)))


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(current().equal, a, b)))


def show(shape: Shape) -> str:
    return f"({','.join(map(str, shape))}{',' if len(shape) == 1 else ''})"
