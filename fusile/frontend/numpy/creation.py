"""Making arrays: filled with one value, or converted from other things."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusile.dialects.types import part_dtype
from fusile.frontend.arrays import Tracer, layout
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value, to_shape, weak_type
from fusile.frontend.arrays.dispatch import FUNCTIONS, implements, unsupported
from fusile.frontend.numpy.common import (
    check_cast,
    converted,
    from_parts,
    is_c,
    is_fortran,
    np_,
    order_for,
    order_letter,
)
from fusile.frontend.numpy.indexing import assignable


def check_placement(device: Any, like: Any) -> None:
    if device not in (None, "cpu"):
        raise ValueError(f'Device not understood. Only "cpu" is allowed, but received: {device}')
    if like is not None and not isinstance(like, np.ndarray):
        raise unsupported(f"`like=` with a {type(like).__name__}")


def _fill(item: Any, dtype: Any, shape: Any) -> Any:
    """A float is cast to an integer dtype whatever its value, but a Python int must fit."""
    is_cast = weak_type(item) is float and dtype.kind in "iu" or weak_type(item) is complex and dtype.kind != "c"
    return assignable(item if weak_type(item) and not is_cast else as_tracer(item), dtype, shape)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Tracer:
    check_placement(device, like)
    sizes = to_shape(shape)
    if order_letter(order, "C") == "K" or order in ("A", "a"):
        raise ValueError("only 'C' or 'F' order is permitted")
    if dtype is None:
        fill_value = as_tracer(fill_value)
        dtype = fill_value.dtype
    return Tracer.new(_fill(fill_value, as_dtype(dtype), sizes), order_for(order or "C", len(sizes), []))


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    check_placement(device, None)
    x = as_tracer(a)
    sizes = x.sizes if shape is None else to_shape(shape)
    value = _fill(fill_value, x.dtype if dtype is None else as_dtype(dtype), sizes)
    return Tracer.new(value, _kept_order(x, order, len(sizes)))


def _register_filled(number: int, functions: list[Any], like_function: Any) -> None:
    def filled(shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None) -> Tracer:
        return full(shape, number, as_dtype(dtype), order, device=device, like=like)

    def filled_like(a: Any, *arguments: Any, **keywords: Any) -> Tracer:
        return full_like(a, number, *arguments, **keywords)

    implements(*functions)(filled)
    implements(like_function)(filled_like)


_register_filled(0, [np.zeros, np.empty], np.zeros_like)
_register_filled(1, [np.ones], np.ones_like)


@implements(np.empty_like)
def empty_like(prototype: Any, *arguments: Any, **keywords: Any) -> Tracer:
    return full_like(prototype, 0, *arguments, **keywords)


def _kept_order(x: Tracer, order: str | None, rank: int) -> layout.Order:
    letter = order_letter(order, "K", [x])
    return x.order if letter == "K" and rank == x.ndim else order_for(letter, rank, [])


def _has_order(x: Tracer, order: str | None) -> bool:
    return {"C": is_c, "F": is_fortran}.get(str(order).upper(), lambda _: True)(x)


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: Any = 0,
    like: Any = None,
) -> Tracer:
    check_placement(None, like)
    copy = None if copy is np_._CopyMode.IF_NEEDED else copy
    dtype = None if dtype is None else as_dtype(dtype)
    x = as_tracer(object, dtype)
    dtype = x.dtype if dtype is None else dtype
    layout_ = _kept_order(x, order, x.ndim)
    if copy or x is not object or x.is_scalar or x.dtype != dtype or not _has_order(x, order):
        if copy is not None and not copy:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        x = Tracer.new(as_value(x, dtype), layout_)
    missing = operator.index(ndmin) - x.ndim
    return np_.expand_dims(x, tuple(range(missing))) if missing > 0 else x


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Tracer:
    check_placement(device, like)
    return array(a, dtype, copy=copy, order=order)


def _as_contiguous(order: str, /, a: Any, dtype: Any = None, *, like: Any = None) -> Tracer:
    return array(a, dtype, copy=None, order=order, ndmin=1, like=like)


implements(np.ascontiguousarray)(functools.partial(_as_contiguous, "C"))
implements(np.asfortranarray)(functools.partial(_as_contiguous, "F"))


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Tracer:
    return array(a, order=order)


@implements(method="copy")
def _copy_method(x: Tracer, order: str = "C") -> Tracer:
    return x if x.is_scalar else array(x, order=order)


@implements(method="astype")
def astype(
    x: Tracer, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
) -> Tracer:
    dtype = as_dtype(dtype)
    check_cast(x.dtype, dtype, casting)
    return converted(x, dtype) if x.is_scalar else array(x, dtype, copy=copy or None, order=order)


@implements("astype")
def _astype_function(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tracer:
    check_placement(device, None)
    return astype(as_tracer(x), dtype, copy=copy)


def scalar(type_: type, item: Any = 0, /, *imag: Any) -> Any:
    """A call of a scalar type, as in `np.float32(x)`."""
    if imag:
        part = part_dtype(type_(0, *[0] * len(imag)).dtype)
        return from_parts(*(Tracer.new(as_value(x, part), scalar=True) for x in (item, *imag)))
    if type(item) in (bool, int, float, complex, str, bytes) or issubclass(type(item), np.generic):
        with np.errstate(all="ignore"):
            return type_(item)
    x = FUNCTIONS[np.asarray](item, type_)
    return x if x.ndim else Tracer.new(x.load(), scalar=True)
