"""Rearranging and joining selections, and making arrays as long as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import exact_quotient, product
from fusile.dialects.types import BOOL, Shape
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, to_size
from fusile.frontend.arrays.dispatch import Implementation, value_dependent
from fusile.frontend.numpy.common import axis_index, axis_tuple, np_, order_letter
from fusile.frontend.numpy.masks.alignment import common_extent, fitted
from fusile.frontend.numpy.masks.mask import Extent, Mask, counted_by, flags_of, same_value, size_of
from fusile.frontend.numpy.masks.reductions import reduced, require_elements
from fusile.frontend.numpy.masks.selection import (
    Selection,
    inside,
    masked_axes,
    parts,
    replaced,
    rule,
    selected,
)
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current


@rule("transpose T mT matrix_transpose linalg.matrix_transpose swapaxes moveaxis rollaxis expand_dims")
def _moving_axes(plain: Implementation, x: Selection, /, *arguments: Any, **keywords: Any) -> Tracer:
    """Where each axis goes shows in the shape of a model, whose axis k has the size k + 2."""
    model = plain(Tracer.new(values.constant(0, BOOL, (*range(2, x.ndim + 2),))), *arguments, **keywords)
    extents = [1 if size == 1 else x.extents[size - 2] for size in model.shape]
    return selected(plain(x.full, *arguments, **keywords), extents)


@rule("atleast_1d")
def _at_least_one(plain: Implementation, *arrays: Any) -> Any:
    return _each(lambda x: x if type(x) is Selection else plain(x), arrays)


@rule("atleast_2d")
def _at_least_two(plain: Implementation, *arrays: Any) -> Any:
    return _each(lambda x: _moving_axes(plain, x) if type(x) is Selection else plain(x), arrays)


def _each(function: Implementation, arrays: Sequence[Any]) -> Any:
    return function(arrays[0]) if len(arrays) == 1 else tuple(map(function, arrays))


@rule("squeeze")
def _squeeze(plain: Implementation, a: Selection, axis: Any = None) -> Tracer:
    axes = axis_tuple(axis, a.ndim)
    if not set(axes).isdisjoint(masked_axes(a.extents)):
        raise a.error
    return selected(plain(a.full, axes), [extent for k, extent in enumerate(a.extents) if k not in axes])


@rule("flip")
def _flip(plain: Implementation, m: Selection, axis: Any = None) -> Tracer:
    axes = axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


@rule("size")
def _size(plain: Implementation, a: Selection, axis: Any = None) -> Any:
    return a.size if axis is None else a.shape[axis_index(axis, a.ndim)]


def _joint_mask(full: Tracer, extents: Sequence[Extent]) -> Mask:
    """One mask for all the axes of a full form, in C order."""
    error = next(extent.error for extent in extents if isinstance(extent, Mask))
    return Mask.of(Tracer.new(as_value(inside(extents), BOOL, full.sizes)), error)


@rule("ravel flatten")
def _flattened(plain: Implementation, a: Selection, order: str = "C") -> Tracer:
    letter = order_letter(order, "C")
    if letter != "C" and a.ndim > 1:
        if order not in ("F", "f"):
            raise a.error
        return _flattened(plain, a.T)
    return Selection(plain(a.full), [a.extents[0] if a.ndim == 1 else _joint_mask(a.full, a.extents)])


@rule("reshape")
def _reshape(plain: Implementation, a: Any, /, *sizes: Any, shape: Any = None, order: str = "C", **rest: Any) -> Any:
    """It can flatten, or rearrange the axes on each side of one that is masked."""
    if sizes and isinstance(sizes[-1], str):
        sizes, order = sizes[:-1], sizes[-1]
    if sizes:
        shape = sizes if sizes[1:] else sizes[0]
    shape = list(shape) if is_sequence(shape) else [shape]
    if len(shape) == 1 and type(shape[0]) is int and shape[0] == -1:
        return a.ravel(order)
    axes = masked_axes(a.extents)
    if len(axes) != 1 or order != "C":
        raise a.error
    mask, before, after = a.extents[axes[0]], a.full.sizes[: axes[0]], a.full.sizes[axes[0] + 1 :]
    counts = [k for k, size in enumerate(shape) if _is_traced(size) and same_value(size.load(), mask.count().load())]
    free = counts or [k for k, size in enumerate(shape) if type(size) is int and size == -1]
    if len(free) != 1 or any(_is_traced(size) for k, size in enumerate(shape) if k != free[0]):
        raise a.error
    leading = _regrouped(before, shape[: free[0]])
    trailing = _regrouped(after, shape[free[0] + 1 :])
    if leading is None or trailing is None:
        raise a.error
    if counts and any(type(size) is int and size == -1 for size in shape):
        require_elements(a.extents, axes, ValueError, "cannot reshape array of size 0 into a shape with 0 and -1")
    full = plain(a.full, tuple(map(from_size, (*leading, mask.size, *trailing))), **rest)
    return Selection(full, [*leading, mask, *trailing])


def _regrouped(sizes: Shape, wanted: Sequence[Any]) -> Shape | None:
    """`wanted`, with any -1 worked out, if it has as many elements as `sizes`."""
    shape = tuple(map(to_size, wanted))
    others = product(size for size in shape if size != -1)
    rest = exact_quotient(product(sizes), others) if others != 0 else None
    shape = tuple(rest or 0 if size == -1 else size for size in shape)
    return shape if current().equal(product(shape), product(sizes)) else None


def _is_traced(size: Any) -> bool:
    return type(size) is Tracer and not known.is_known(size.load())


@rule("concatenate")
def _concatenate(plain: Implementation, arrays: Any, /, axis: Any = 0, out: Any = None, **keywords: Any) -> Tracer:
    if axis is None:
        arrays, axis = [as_tracer(item).ravel() for item in arrays], 0
    shapes = [parts(item)[1] for item in arrays]
    if len(set(map(len, shapes))) > 1:
        raise ValueError("all the input arrays must have same number of dimensions")
    axis = axis_index(axis, len(shapes[0]))
    extents = [common_extent(met, stretches=False) for met in zip(*shapes)]
    fulls = [fitted(x, replaced(extents, axis, own[axis]), stretches=False) for x, own in zip(arrays, shapes)]
    joined = [shape[axis] for shape in shapes]
    if masks := [extent for extent in joined if isinstance(extent, Mask)]:
        extents[axis] = Mask(np_.concatenate([flags_of(extent) for extent in joined]), masks[0].error)
    return reduced(plain(fulls, axis, **keywords), extents, (), out)


@rule("stack")
def _stack(plain: Implementation, arrays: Any, axis: Any = 0, out: Any = None, **keywords: Any) -> Tracer:
    return np_.concatenate([np_.expand_dims(as_tracer(item), axis) for item in arrays], axis, out, **keywords)


@rule("vstack")
def _vstack(plain: Implementation, tup: Any, **keywords: Any) -> Tracer:
    return np_.concatenate([np_.atleast_2d(as_tracer(item)) for item in tup], **keywords)


@rule("hstack")
def _hstack(plain: Implementation, tup: Any, **keywords: Any) -> Tracer:
    arrays = [np_.atleast_1d(as_tracer(item)) for item in tup]
    return np_.concatenate(arrays, min(arrays[0].ndim - 1, 1), **keywords)


@rule("column_stack")
def _column_stack(plain: Implementation, tup: Any) -> Tracer:
    return np_.concatenate([x if x.ndim > 1 else np_.atleast_1d(x)[:, None] for x in map(as_tracer, tup)], 1)


@rule("append")
def _append(plain: Implementation, arr: Any, values: Any, axis: Any = None) -> Tracer:
    return np_.concatenate([as_tracer(arr), as_tracer(values)], axis)


def _extent_for(size: Any) -> Mask | None:
    condition = counted_by(size) if _is_traced(size) else None
    return None if condition is None else Mask.of(condition, value_dependent("an array with a counted length"))


def _has_count(arguments: Sequence[Any]) -> bool:
    shape = arguments[0] if arguments else ()
    return any(map(_extent_for, shape if type(shape) in (list, tuple) else [shape]))


@rule("zeros ones empty full", _has_count)
def _filled_array(plain: Implementation, shape: Any, *arguments: Any, **keywords: Any) -> Tracer:
    """As in `np.ones(mask.sum())` and `np.zeros(x[mask].shape)`."""
    extents = [_extent_for(size) or to_size(size) for size in (shape if is_sequence(shape) else [shape])]
    sizes = [from_size(size_of(extent)) for extent in extents]
    if any(isinstance(item, np.ndarray | list) and np_.ndim(item) for item in (*arguments, *keywords.values())):
        raise value_dependent("an array with a counted length")
    return selected(plain(sizes, *arguments, **keywords), extents)


@rule("arange", lambda arguments: len(arguments) == 1 and _has_count(arguments))
def _arange(plain: Implementation, stop: Tracer) -> Tracer:
    mask = _extent_for(stop)
    assert mask is not None
    return Selection(mask.ranks(), [mask])
