"""`x[i : i + n]` for a traced `i`: a slice whose start only the program knows, but whose length is a size."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64
from fusile.errors import Error
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.convert import as_value, to_size
from fusile.frontend.arrays.lengths import count_within
from fusile.frontend.arrays.views import Pick
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import np_
from fusile.frontend.trace import current, fail

_Sum = dict[ir.Value | None, Size]
"""A coefficient for each value. The constant term is under None."""

_DEEPEST = 12
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "cast": lambda size: size,
}


def is_moving(item: Any) -> bool:
    return type(item) is slice and any(map(_is_unknown, (item.start, item.stop)))


def _is_unknown(bound: Any) -> bool:
    return isinstance(bound, Tracer) and not known.is_known(bound.load())


def has_unknown_length(item: slice) -> bool:
    """Whether only the program can know it. NumPy integers among the arguments are known in the next trace."""
    moving = [bound.load() for bound in (item.start, item.stop) if _is_unknown(bound)]
    if not moving or all(map(known.awaits_numpy_integers, moving)):
        return False
    return _span(item.start, item.stop) is None or item.step is not None and operator.index(item.step) < 0


def unknown_length() -> Error:
    return fail(
        "A slice's bound depends on array values, so its length is unknown until the compiled function runs.",
        "for a fixed length n, write `x[start : start + n]`, or index with `start + np.arange(n)`. Otherwise reduce "
        "the slice or assign it, or keep the whole axis and mask it with np.where(np.arange(len(x)) < stop, x, 0).",
    )


def window(x: Tracer, axis: int, item: slice, step: int) -> Tracer:
    """The view that `item` gives along `axis`. NumPy would shorten one that does not fit, so that is an error."""
    span = _span(item.start, item.stop) if step > 0 else None
    if span is None or known.awaits_numpy_integers(item.start.load()):
        raise unknown_length()
    length, start = count_within(span, step=step), as_value(item.start, INT64)

    def message(found: int) -> str:
        return f"a slice with a traced start must lie inside axis {axis}, but one starts at {found}"

    bounds.require_within(start, 0, x.sizes[axis] - (length - 1) * step - 1, IndexError, message, length)
    offsets = Tracer.new(values.positions((length,), 0))
    pick = Pick((axis,), (((offsets if step == 1 else offsets * step) + Tracer.new(start)).load(),))
    others = [k for k in range(x.ndim) if k != axis]
    shape, strides = (length, *(x.sizes[k] for k in others)), (x.spacing[axis] * step, *(x.spacing[k] for k in others))
    view = x.derive(pick, shape, strides, None)
    return np_.moveaxis(view, 0, axis) if axis else view


def size_of(bound: Any) -> Size:
    """A bound that is not moving. Like a Python int, a NumPy integer that is made from such ints stays symbolic."""
    is_integer = isinstance(bound, Tracer) and not bound.ndim and bound.kind in "iu"
    size = _exactly(bound.load()) if is_integer else None
    return to_size(bound) if size is None else size


def _exactly(value: ir.Value, depth: int = _DEEPEST) -> Size | None:
    """An integer as a size, guarded so that no step of it wraps around."""
    trace, dtype = current(), values.dtype_of(value)
    if dtype.kind not in "iu" or values.shape_of(value):
        return None
    if known.is_fixed(value):
        return int(known.compute(value))
    if (scalar := known.scalar_of(value)) is not None:
        return to_size(scalar) if scalar.python_type is int else None
    op = trace.producer(value)
    if op is not None and op.name == "size":
        return op.attributes["value"]
    if op is None or not depth or op.name not in _ARITHMETIC:
        return None
    operands = [_exactly(operand, depth - 1) for operand in op.operands]
    if None in operands:
        return None
    size, limits = _ARITHMETIC[op.name](*operands), np.iinfo(dtype)
    return size if trace.holds(size - limits.min) and trace.holds(limits.max - size) else None


def _span(start: Any, stop: Any) -> Size | None:
    """`stop - start`, if the traced parts cancel."""
    if not _is_unknown(start) or not _is_unknown(stop):
        return None
    for bound in (start, stop):
        if bound.ndim or bound.kind not in "iu":
            raise TypeError("slice indices must be integers or None or have an __index__ method")
    difference = _combined(_terms(stop.load()), _terms(start.load()), -1)
    return difference.get(None, 0) if difference.keys() <= {None} else None


def _terms(value: ir.Value, depth: int = _DEEPEST) -> _Sum:
    """An integer as a sum. One that wraps around in a narrow dtype is taken not to."""
    if known.is_fixed(value):
        return {None: to_size(known.compute(value)[()])}
    op = current().producer(value)
    if op is not None and op.name == "size":
        return {None: op.attributes["value"]}
    if (scalar := known.scalar_of(value)) is not None and scalar.python_type is int:
        return {None: to_size(scalar)}
    if op is None or not depth or op.name not in ("add", "subtract", "multiply", "cast"):
        return {value: 1}
    if op.name == "cast":
        source = values.dtype_of(op.operands[0])
        widens = source.kind in "iu" and source.itemsize < op.type.dtype.itemsize
        return _terms(op.operands[0], depth - 1) if widens else {value: 1}
    a, b = (_terms(operand, depth - 1) for operand in op.operands)
    if op.name != "multiply":
        return _combined(a, b, 1 if op.name == "add" else -1)
    factor, other = (a, b) if a.keys() <= {None} else (b, a)
    return _combined({}, other, factor.get(None, 0)) if factor.keys() <= {None} else {value: 1}


def _combined(a: _Sum, b: _Sum, factor: Size) -> _Sum:
    """`a + factor * b`."""
    total = {key: a.get(key, 0) + factor * b.get(key, 0) for key in a | b}
    return {key: coefficient for key, coefficient in total.items() if coefficient != 0}
