"""Checking and converting what the samplers are given."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.frontend.trace import fail


def as_array(value: Any, name: str, kinds: str = "fiub") -> Any:
    is_numeric = isinstance(value, int | float | list | tuple) or hasattr(value, "dtype")
    array = np.asarray(value) if is_numeric else None
    if array is None or _kind_of(array.dtype) not in kinds:
        found = f"a {type(value).__name__}" if array is None else f"of dtype {array.dtype}"
        raise fail(f"`{name}` is {found}.", f"pass {'integers' if kinds == 'iu' else 'real numbers'}.", TypeError)
    return array


def _kind_of(dtype: np.dtype) -> str:
    return "f" if dtype.name == "bfloat16" else dtype.kind if dtype.itemsize <= 8 else "V"


def as_key(key: Any) -> Any:
    if not hasattr(key, "dtype") or key.dtype.name != "uint32" or key.shape != (2,):
        found = f"{key.dtype.name} of shape {key.shape}" if hasattr(key, "dtype") else f"a {type(key).__name__}"
        raise fail(
            f"A key is a uint32 array of shape (2,), but this is {found}.",
            "make one with fs.random.key(seed). To use several, index them or map over them with fs.vmap.",
            TypeError,
        )
    return np.asarray(key)


def as_dtype(dtype: Any, kinds: str) -> np.dtype:
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if _kind_of(found) not in kinds or not found.isnative:
        wanted = "a floating-point" if kinds == "f" else "an integer" if kinds == "iu" else "an unsigned integer"
        raise fail(f"dtype={dtype!r} does not suit this distribution.", f"pass {wanted} dtype.", TypeError)
    return found


def as_shape(shape: Any, **parameters: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, to which the shapes of the `parameters` must broadcast. None stands for the least such."""
    if shape is None:
        shape = ()
        for other in parameters.values():
            shape = _widened(shape, other)
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if any(isinstance(size, bool) or not isinstance(size, int | np.integer) for size in sizes):
        raise fail(f"{shape!r} is not a shape.", "pass an integer, or a tuple of them.", TypeError)
    sizes = tuple(size if isinstance(size, int) else int(size) for size in sizes)
    if any(size < 0 for size in sizes):
        raise fail(f"The shape {sizes} has a negative size.", "pass sizes of 0 or more.", ValueError)
    if math.prod(sizes) >= 2**60:
        raise fail(f"The shape {sizes} has too many elements.", "draw less at a time.", ValueError)
    for name, other in parameters.items():
        if len(other) > len(sizes) or any(a != b and a != 1 for a, b in zip(other[::-1], sizes[::-1])):
            cause = f"`{name}` has the shape {other}, which does not broadcast to {sizes}."
            raise fail(cause, "pass a `shape` that every parameter broadcasts to.", ValueError)
    return sizes


def _widened(shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    shorter, longer = sorted((shape, other), key=len)
    count = len(longer) - len(shorter)
    return (*longer[:count], *(b if a != b and a == 1 else a for a, b in zip(longer[count:], shorter)))


def as_axis(axis: Any, array: Any, name: str) -> int:
    if not isinstance(axis, int | np.integer):
        raise fail(f"axis={axis!r} is not an integer.", "pass one axis.", TypeError)
    if not -array.ndim <= axis < array.ndim:
        raise fail(f"`{name}` has {array.ndim} axes, so has no axis {axis}.", "pass one that it has.", ValueError)
    return int(axis) % array.ndim


def is_plain_int(value: Any) -> bool:
    """A loop's index is a Python int too, but one that only the running program knows."""
    return isinstance(value, int) and not hasattr(value, "dtype")


def as_integers(value: Any, name: str) -> Any:
    """A Python int stays one, since it may fit no dtype."""
    return value if is_plain_int(value) else as_array(value, name, "iu")


def shape_of(integers: Any) -> tuple[int, ...]:
    return () if is_plain_int(integers) else integers.shape


def wrapped(integers: Any) -> Any:
    """As uint64, modulo 2**64."""
    if not is_plain_int(integers):
        return integers.astype(np.uint64)
    # In halves, since an exported function has only signed integers of 64 bits.
    return np.uint64(integers >> 32 & 0xFFFFFFFF) << np.uint64(32) | np.uint64(integers & 0xFFFFFFFF)


def as_word(value: Any, name: str) -> Any:
    """One integer of 64 bits, signed or not, as a uint64."""
    value = as_integers(value, name)
    if shape_of(value):
        raise fail(f"`{name}` has the shape {value.shape}.", "pass one integer, or map with fs.vmap.", TypeError)
    if is_plain_int(value) and not -(2**63) <= value < 2**64:
        raise fail(f"`{name}` does not fit in 64 bits.", "reduce it with `% 2**64`.", OverflowError)
    return wrapped(value)
