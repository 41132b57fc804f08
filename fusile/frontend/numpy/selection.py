"""Choosing element by element."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fusile.dialects.types import BOOL, INT64, DType, Shape
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, as_value, weak_type
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.arrays.weak import weakened
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import (
    NO_VALUE,
    check_cast,
    deliver,
    destination,
    np_,
    operand,
    order_for,
    promoted,
    result_dtype,
    shape_of,
)
from fusile.frontend.numpy.indexing import assignable
from fusile.frontend.numpy.ufuncs import as_mask, call


def _wrapping(item: Any, dtype: DType, shape: Shape) -> Any:
    """Unlike a ufunc, `select` lets a Python int wrap around."""
    if type(item) is int and dtype.kind in "iu":
        return values.constant(np.asarray(item).astype(dtype)[()], dtype, shape)
    return as_value(as_tracer(item) if weak_type(item) is int and dtype.kind in "iu" else item, dtype, shape)


@functools.cache
def _where_wraps() -> bool:
    """Some versions of NumPy let a Python int wrap around, and others raise."""
    try:
        np.where(True, np.uint8(0), -1)
    except OverflowError:
        return False
    return True


@implements(np.where)
def where(condition: Any, x: Any = NO_VALUE, y: Any = NO_VALUE, /) -> Any:
    condition = as_tracer(condition)
    if x is NO_VALUE and y is NO_VALUE:
        return np_.nonzero(condition)
    if x is NO_VALUE or y is NO_VALUE:
        raise ValueError("either both or neither of x and y should be given")
    x, y = operand(x), operand(y)
    dtype, shape = promoted(x, y), values.common_shape(condition.sizes, shape_of(x), shape_of(y))
    convert = _wrapping if _where_wraps() else as_value
    value = values.op("where", as_value(condition, BOOL, shape), convert(x, dtype, shape), convert(y, dtype, shape))
    return Tracer.new(value, order_for("K", len(shape), [condition, x, y]))


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = NO_VALUE,
    a_max: Any = NO_VALUE,
    out: Any = None,
    *,
    min: Any = NO_VALUE,
    max: Any = NO_VALUE,
    **keywords: Any,
) -> Tracer:
    if a_min is NO_VALUE and a_max is NO_VALUE:
        a_min, a_max = (None if limit is NO_VALUE else limit for limit in (min, max))
    elif a_min is NO_VALUE or a_max is NO_VALUE:
        raise TypeError("clip() needs both 'a_min' and 'a_max'; either may be None")
    elif min is not NO_VALUE or max is not NO_VALUE:
        raise ValueError("Passing `min` or `max` keyword argument when `a_min` and `a_max` are provided is forbidden.")
    return _clip(as_tracer(a), a_min, a_max, out, **keywords)


def _limit(bound: Any, inward: np.ufunc, is_beyond: Any, end: int) -> Any:
    """A Python int that lies beyond the `end` of an integer dtype's range clips nothing."""
    if weak_type(bound) is not int:
        return bound
    if isinstance(bound, Tracer):
        return weakened(call(inward, as_tracer(bound), min(end, 2**63 - 1)))
    return None if is_beyond(bound, end) else bound


@implements(method="clip")
def _clip(x: Tracer, min: Any = None, max: Any = None, out: Any = None, **keywords: Any) -> Tracer:
    low: Any = None if min is None else operand(min)
    high: Any = None if max is None else operand(max)
    if x.kind in "iu":
        limits = np.iinfo(x.dtype)
        low = _limit(low, np.maximum, operator.le, limits.min)
        high = _limit(high, np.minimum, operator.ge, limits.max)
    if low is None and high is None:
        return call(np.positive, x, out=out, **keywords)
    if low is None or high is None:
        return call(*((np.minimum, x, high) if low is None else (np.maximum, x, low)), out=out, **keywords)
    dtype = keywords.pop("dtype", None) or result_dtype(np.clip, x, low, high)
    raised = call(np.maximum, x, low, dtype=dtype, casting=keywords.get("casting", "same_kind"))
    return call(np.minimum, raised, high, out=out, dtype=dtype, **keywords)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tracer:
    conditions, choices = [as_tracer(item) for item in condlist], [operand(item) for item in (*choicelist, default)]
    if len(conditions) + 1 != len(choices):
        raise ValueError("list of cases must be same length as list of conditions")
    if not conditions:
        raise ValueError("select with an empty condition list is not possible")
    if any(condition.kind != "b" for condition in conditions):
        raise TypeError("each entry in condlist should be a boolean array")
    dtype, shape = promoted(*choices), values.common_shape(*map(shape_of, conditions + choices))
    value = _wrapping(choices[-1], dtype, shape)
    for condition, choice in reversed(list(zip(conditions, choices))):
        value = values.op("where", as_value(condition, BOOL, shape), _wrapping(choice, dtype, shape), value)
    return Tracer.new(value)


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tracer:
    index, options = as_tracer(a), [operand(choice) for choice in choices]
    check_cast(index.dtype, INT64, "safe")
    if not options:
        raise ValueError("0-length sequence.")
    index = bounds.by_mode(index.astype(INT64), len(options), mode)
    if mode == "raise":
        bounds.require_within(index.load(), 0, len(options) - 1, ValueError, lambda _: "invalid entry in choice array")
    result = select([index == number for number in range(len(options))], options, options[0])
    return deliver(Tracer.new(result.load(), scalar=True), out)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    target, source = destination(dst), operand(src)
    if weak_type(source):
        np.copyto(np.empty(1, target.dtype), source if type(source) is int else weak_type(source)(0), casting)  # type: ignore[arg-type, misc]
    else:
        check_cast(source.dtype, target.dtype, casting)
    value = assignable(source, target.dtype, target.sizes)
    if where is not True:
        value = values.op("where", as_value(as_mask(where), BOOL, target.sizes), value, target.load())
    target.store(value)


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    target, mask = destination(a), as_tracer(mask)
    source = as_tracer(values, target.dtype)
    copyto(target, np_.resize(source, target.shape), "safe", mask.astype(BOOL).reshape(target.shape))
