"""A ufunc's `reduce`, `accumulate`, `outer` and `at`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import REDUCIBLE, identity
from fusile.dialects.sizes import Size, product
from fusile.dialects.types import BOOL, INT64, DType
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value, is_sequence, join
from fusile.frontend.arrays.dispatch import unsupported
from fusile.frontend.arrays.values import op
from fusile.frontend.numpy import bounds, indexing, powers, ufuncs
from fusile.frontend.numpy.common import (
    NO_VALUE,
    axis_index,
    axis_tuple,
    converted,
    cut,
    deliver,
    destination,
    np_,
    order_for,
    resized,
    working,
)
from fusile.frontend.numpy.formulas import primitive
from fusile.frontend.trace import current


@functools.lru_cache(maxsize=1024)
def _fold_dtype(ufunc: Any, source: DType, dtype: DType | None, out: DType | None) -> DType:
    if ufunc.nin != 2 or ufunc.nout != 1:
        raise ValueError("only a ufunc with two inputs and one output can reduce or accumulate")
    loop = ufunc.resolve_dtypes((out, source, None), signature=(dtype, None, None), casting="unsafe", reduction=True)
    return as_dtype(loop[0])


def prepare_fold(ufunc: np.ufunc, x: Tracer, dtype: Any, out: Any) -> tuple[ir.Value, str, DType]:
    """The value to fold, the op that folds it, and the result's dtype."""
    given = None if dtype is None else as_dtype(dtype)
    result = _fold_dtype(ufunc, x.dtype, given, None if out is None else destination(out).dtype)
    combine = primitive(ufunc.__name__, result)
    if combine is None or (combine == "power" and result.kind == "i"):
        raise unsupported(f"Folding {result} with `{ufunc.__name__}`")
    return values.cast(values.cast(x.load(), result), working(result)), combine, result


def reduced_axes(x: Tracer, axis: Any) -> tuple[int, ...]:
    """NumPy lets an array of rank 0 be reduced along axis 0 or -1."""
    if not x.ndim and type(axis) is int and axis in (0, -1):
        return ()
    if isinstance(axis, list):
        raise TypeError("'list' object cannot be interpreted as an integer")
    return tuple(sorted(axis_tuple(axis, x.ndim)))


def finish_reduction(value: ir.Value, x: Tracer, axes: tuple[int, ...], keepdims: Any) -> Tracer:
    """The array for `value`, which is `x` without `axes`."""
    order = order_for("K", x.ndim, [x])
    if keepdims is not NO_VALUE and keepdims:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.sizes))
        return Tracer.new(values.reshape(value, shape), order, scalar=True)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return Tracer.new(value, [kept.index(axis) for axis in order if axis in kept], scalar=True)


def reduce(
    ufunc: np.ufunc,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Tracer:
    x, name = as_tracer(array), ufunc.__name__
    axes = reduced_axes(x, axis)
    value, combine, result = prepare_fold(ufunc, x, dtype, out)
    wide = working(result)
    has_start = ufunc.identity is not None if initial is NO_VALUE else initial is not None
    if not has_start and not all(current().holds(x.sizes[axis] - 1) for axis in axes):
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    if combine not in REDUCIBLE and ufunc.identity is None and len(axes) > 1:
        raise ValueError(f"reduction operation '{name}' is not reorderable, so at most one axis may be specified")
    if where is not True and where is not NO_VALUE:
        if not has_start:
            raise ValueError(f"reduction operation '{name}' has no identity, so a where mask needs 'initial'")
        if combine not in REDUCIBLE and ufunc.identity is None:
            raise unsupported(f"`where` in `{name}.reduce`")
        neutral = values.constant(identity(combine, wide) if combine in REDUCIBLE else ufunc.identity, wide, x.sizes)
        value = op("where", as_value(ufuncs.as_mask(where), BOOL, x.sizes), value, neutral)

    if initial is NO_VALUE:
        initial = None if combine in REDUCIBLE else ufunc.identity
    if is_sequence(initial):
        raise ValueError("initial must be a scalar")
    start = None if initial is None else values.cast(as_value(initial, result), wide)
    if not axes and start is None and combine == "add":
        # The sum of -0.0 alone is 0.0.
        start = values.constant(0, wide)
    if axes and combine in REDUCIBLE:
        value = op("reduce", value, combine=combine, axes=axes)
    else:
        for axis in reversed(axes):
            first = start if axis == axes[0] else values.constant(ufunc.identity, wide)
            value = _fold_left(value, combine, axis, first)
    if start is not None and (combine in REDUCIBLE or not axes):
        value = op(combine, values.broadcast(start, values.shape_of(value)), value)
    return deliver(finish_reduction(values.cast(value, result), x, axes, keepdims), out)


def _fold_left(value: ir.Value, combine: str, axis: int, start: ir.Value | None) -> ir.Value:
    if start is not None:
        value = join([values.broadcast(start, resized(values.shape_of(value), axis, 1)), value], axis)
    partial = Tracer.new(op("cumulate", value, combine=combine, axis=axis))
    return cut(partial, axis, partial.sizes[axis] - 1, 1).squeeze(axis).load()


def accumulate(ufunc: np.ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Tracer:
    x = as_tracer(array)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    if axis is None and x.ndim > 1:
        raise ValueError("accumulate does not allow multiple axes")
    axis = axis_index(0 if axis is None else axis, x.ndim)
    value, combine, result = prepare_fold(ufunc, x, dtype, out)
    value = values.cast(op("cumulate", value, combine=combine, axis=axis), result)
    return deliver(Tracer.new(value, order_for("K", x.ndim, [x])), out)


def outer(ufunc: np.ufunc, a: Any, b: Any, /, **keywords: Any) -> Any:
    if ufunc.nin != 2:
        raise ValueError("outer product only supported for binary functions")
    a, b = as_tracer(a), as_tracer(b)
    return ufuncs.call(ufunc, np_.expand_dims(a, tuple(range(a.ndim, a.ndim + b.ndim))), b, **keywords)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    """Unlike `a[indices] += b`, this applies the ufunc once for each time that an index appears."""
    a, name = destination(a), ufunc.__name__
    if ufunc.nout != 1 or (b is None) != (ufunc.nin == 1):
        raise ValueError(f"`{name}.at` needs a ufunc with one output, and a second operand exactly if it is binary")
    others = [] if b is None else [as_tracer(b)]
    place = indexing.locate(a, indices)
    if not (isinstance(place, indexing.Gathered) and place.may_repeat()):
        place.write(ufuncs.call(ufunc, place.read(), *others))
        return
    if b is None:
        _apply_repeatedly(ufunc, place)
        return
    (b,) = others
    combine = primitive(name, a.dtype)
    if combine is None or not _may_cast_first(ufunc, a, b):
        raise unsupported(f"`{name}.at` on {a.dtype} with {b.dtype}", f"cast the second operand to {a.dtype}.")
    if a.kind in "iu" and name not in _MODULAR and not np.can_cast(b.dtype, a.dtype):
        limits, message = np.iinfo(a.dtype), f"the operand {{}} of `{name}.at` is out of bounds for {a.dtype}"
        high = min(limits.max, np.iinfo(INT64).max)
        bounds.require_within(as_value(b, INT64), limits.min, high, OverflowError, message.format)
    if combine == "power" and a.kind == "i":
        powers.require_natural(as_value(b, INT64))
    place.write(b, combine)


_MOST_ROUNDS = 256
_SETTLING = "negative positive invert logical_not absolute fabs sign floor ceil trunc rint conjugate".split()
"""The unary ufuncs for which three applications do what one does."""


def _apply_repeatedly(ufunc: np.ufunc, place: indexing.Gathered) -> None:
    """Apply a unary ufunc to each selected element as many times as its index appears."""
    counts = dataclasses.replace(place, view=Tracer.new(values.constant(0, INT64, place.view.sizes)))
    counts.write(1, "add")
    times, result = counts.read(), place.read()
    rounds: Size
    if ufunc.__name__ in _SETTLING:
        times, rounds = 2 - times % 2, 2
    elif known.is_fixed(times.load()):
        rounds = int(times.contents().max(initial=0))
    else:
        rounds = product(values.shape_of(place.pick.indices[0]))
    if not isinstance(rounds, int) or rounds > _MOST_ROUNDS:
        what = f"`{ufunc.__name__}.at` with an index that may repeat more than {_MOST_ROUNDS} times"
        raise unsupported(what, f"if no index repeats, write `a[i] = np.{ufunc.__name__}(a[i])`.")
    for number in range(rounds):
        result = np_.where(times > number, converted(ufuncs.call(ufunc, result), result.dtype), result)
    place.write(result)


_MODULAR = ("add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")
_CONTINUOUS = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "fmin")


def _may_cast_first(ufunc: np.ufunc, a: Tracer, b: Tracer) -> bool:
    """Whether casting `b` to the dtype of `a` gives what NumPy gets by casting each result, but for rounding."""
    if set(ufuncs.loop_dtypes(ufunc, [a, b], [None], "unsafe")) == {a.dtype}:
        return True
    if a.kind == "c" or b.kind == "c":
        return a.kind == "c" and ufunc.__name__ in _CONTINUOUS
    if a.kind == "f":
        return b.kind != "f" or ufunc.__name__ in _CONTINUOUS
    return a.kind in "iu" and b.kind != "f"
