"""Functions that depend on which elements are neighbours, or on their order. Most pack them at the front first."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import pick
from fusile.frontend.numpy.common import NO_VALUE, along, axis_index, np_, size_scalar
from fusile.frontend.numpy.masks.alignment import assign
from fusile.frontend.numpy.masks.elementwise import looking_up
from fusile.frontend.numpy.masks.mask import Mask, count_of
from fusile.frontend.numpy.masks.reductions import reduced
from fusile.frontend.numpy.masks.selection import (
    Selection,
    filled,
    keyword_rule,
    packed,
    parts,
    replaced,
    rule,
    selected,
    ufunc_rule,
)


@keyword_rule("cumsum nancumsum")
def _running_sum(plain: Implementation, a: Any, axis: Any = None, out: Any = None, **rest: Any) -> Tracer:
    """Adding -0.0 changes nothing, not even the sign of a zero."""
    x, axis = along(a, axis)
    zero = x.dtype.type(complex(-0.0, -0.0) if x.kind == "c" else -0.0)
    return reduced(plain(filled(x, zero), axis=axis, **rest), parts(x)[1], (), out)


@keyword_rule("cumprod nancumprod")
def _running(plain: Implementation, a: Any, axis: Any = None, out: Any = None, **rest: Any) -> Tracer:
    x, axis = along(a, axis)
    full, extents = parts(packed(x, axis))
    return reduced(plain(full, axis=axis, **rest), extents, (), out)


@ufunc_rule("accumulate")
def _accumulate(
    plain: Implementation, ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    return _running(lambda x, axis: plain(ufunc, x, axis, dtype), array, axis, out)


@keyword_rule("cumulative_sum", "cumsum", 0)
@keyword_rule("cumulative_prod", "cumprod", 1)
def _cumulative(
    method: str, start: int, plain: Implementation, x: Any, axis: Any = None, dtype: Any = None, **rest: Any
) -> Tracer:
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    result = getattr(x, method)(axis, dtype)
    if rest.get("include_initial"):
        result = np_.concatenate([_edge(result.dtype.type(start), result, axis or 0), result], axis or 0)
    full, extents = parts(result)
    return reduced(full, extents, (), rest.get("out"))


def _edge(number: Any, x: Tracer, axis: int) -> Tracer:
    """A number, as a slab of thickness 1 that can be joined to `x`."""
    full, extents = parts(x)
    axis = axis_index(axis, x.ndim)
    shape = (*full.shape[:axis], 1, *full.shape[axis + 1 :])
    return selected(np_.broadcast_to(as_tracer(number), shape), replaced(extents, axis, 1))


@keyword_rule("diff")
def _diff(
    plain: Implementation, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = NO_VALUE, append: Any = NO_VALUE
) -> Tracer:
    x, n = as_tracer(a), operator.index(n)
    if n == 0:
        return x
    axis = axis_index(axis, x.ndim)
    pieces = [as_tracer(piece) for piece in (prepend, x, append) if piece is not NO_VALUE]
    if len(pieces) > 1:
        x = np_.concatenate([piece if piece.ndim else _edge(piece, x, axis) for piece in pieces], axis)
    full, extents = parts(packed(x, axis))
    result, mask = plain(full, n, axis), extents[axis]
    if isinstance(mask, Mask):
        shorter = Mask.consecutive(result.sizes[axis], np_.maximum(mask.count() - n, 0), mask.error)
        extents = replaced(extents, axis, shorter)
    return selected(result, extents)


@keyword_rule("trapezoid")
def _trapezoid(plain: Implementation, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Tracer:
    y = as_tracer(y)
    axis = axis_index(axis, y.ndim)
    y, leading = packed(y, axis), (slice(None),) * axis
    if x is not None:
        x = as_tracer(x)
        dx = np_.diff(x)[(..., *[None] * (y.ndim - 1 - axis))] if x.ndim == 1 else np_.diff(x, axis=axis)
    return ((y[(*leading, slice(1, None))] + y[(*leading, slice(-1))]) * dx / 2.0).sum(axis)


def _greatest(x: Tracer) -> Any:
    """A number that sorts after all others."""
    if x.kind in "fc":
        return x.dtype.type(complex(math.nan, math.nan) if x.kind == "c" else math.nan)
    return True if x.kind == "b" else np.iinfo(x.dtype).max


@keyword_rule("argsort")
def _argsort(plain: Implementation, a: Any, axis: Any = -1, **rest: Any) -> Tracer:
    """The sort is stable, so the empty places stay last among their equals."""
    x, axis = along(a, axis)
    x = packed(x, axis)
    return selected(plain(filled(x, _greatest(x), [axis]), axis, **rest), parts(x)[1])


@rule("sort")
def _sort(plain: Implementation, a: Any, axis: Any = -1, *rest: Any, **named: Any) -> Tracer | None:
    x, axis = along(a, axis)
    full, extents = filled(x, _greatest(x), [axis]).copy(), parts(x)[1]
    mask, result = extents[axis], plain(full, axis, *rest, **named)
    extents = replaced(extents, axis, mask.packed()) if isinstance(mask, Mask) else extents
    if result is None:  # The method sorts in place.
        assign(a, selected(full, extents))
        return None
    return selected(result, extents)


def _partition(sort: Any, plain: Implementation, a: Any, kth: Any, axis: Any = -1, **rest: Any) -> Tracer | None:
    """The plain functions sort fully."""
    x, along_axis = along(a, axis)
    count, wanted = count_of(parts(x)[1][along_axis]), as_tracer(kth)
    failed = ((wanted < -count) | (wanted >= count)).any() & (count > 0)
    bounds.require(failed, ValueError, "kth is out of bounds ({})".format, count)
    return sort(lambda full, axis: plain(full, 0, axis, **rest), a, axis)


keyword_rule("partition", _sort)(_partition)
keyword_rule("argpartition", _argsort)(_partition)


@keyword_rule("searchsorted")
def _searchsorted(plain: Implementation, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tracer:
    table = as_tracer(a) if sorter is None else as_tracer(a)[sorter]
    if type(table) is not Selection or table.ndim != 1:
        return looking_up("v", lambda v: plain(table, v, side), v=v)
    padded = filled(packed(table, 0), _greatest(table))
    return np_.minimum(looking_up("v", lambda v: plain(padded, v, side), v=v), table.shape[0])


@keyword_rule("isin")
def _isin(plain: Implementation, element: Any, test_elements: Any, **rest: Any) -> Tracer:
    """The empty places among the tests repeat the first test."""
    tests = as_tracer(test_elements).ravel()
    if type(tests) is not Selection:
        return looking_up("element", lambda element: plain(element, tests, **rest), element=element)
    repeated = filled(tests, pick(parts(packed(tests, 0))[0], 0, size_scalar(0)))
    return np_.where(tests.size > 0, _isin(plain, element, repeated, **rest), rest.get("invert", False))
