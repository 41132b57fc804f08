"""`np.pad`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.sizes import Size, is_nonnegative, maximum, minimum, substitute, symbol
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, as_value, is_sequence, join, to_size, weak_type
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.arrays.lengths import from_spec
from fusile.frontend.numpy.common import axis_index, converted, cut, np_, order_for, positions, resized, size_scalar
from fusile.frontend.numpy.ranges import linspace
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import current

_OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("empty", "edge", "wrap"), {}),
    **dict.fromkeys(("maximum", "minimum", "mean", "median"), {"stat_length": None}),
    **dict.fromkeys(("reflect", "symmetric"), {"reflect_type": "even"}),
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
}
"""Each mode's one keyword, with its default."""


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **keywords: Any) -> Tracer:
    x, holds = as_tracer(array), current().holds
    if callable(mode):
        raise unsupported("`np.pad` with a function as its mode")
    if mode not in _OPTIONS:
        raise ValueError(f"mode '{mode}' is not supported")
    if unknown := keywords.keys() - _OPTIONS[mode].keys():
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {unknown}")
    (option,) = (_OPTIONS[mode] | keywords).values() or [0]
    if isinstance(pad_width, dict):
        given = {axis_index(axis, x.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [(to_size(before), to_size(after)) for before, after in _pairs(pad_width, x.ndim)]
    if not all(holds(width) for pair in widths for width in pair):
        raise ValueError("index can't contain negative values")

    order = order_for("A", x.ndim, [x])
    if mode in ("constant", "empty") and not is_sequence(option):
        return Tracer.new(_over_constant(x, widths, option), order)
    for axis, (pair, options) in enumerate(zip(widths, _pairs(option, x.ndim))):
        if pair == (0, 0):
            continue
        if mode != "constant" and not holds(x.sizes[axis] - 1):
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        # The far side is the near side of the reversed array.
        before = _margin(x, axis, pair[0], mode, options[0]) if pair[0] != 0 else None
        after = np_.flip(_margin(np_.flip(x, axis), axis, pair[1], mode, options[1]), axis) if pair[1] != 0 else None
        x = Tracer.new(join([part.load() for part in (before, x, after) if part is not None], axis))
    return Tracer.new(x.load(), order)


def _pairs(item: Any, rank: int) -> list[tuple[Any, Any]]:
    """Broadcast an argument to a pair for each axis. The entries stay as they are, so traced ones can be among them."""
    rows = list(item) if is_sequence(item) else [item]
    rows = [list(row) for row in rows] if rows and is_sequence(rows[0]) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"an argument of np.pad could not be broadcast to shape ({rank}, 2)")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


def _over_constant(x: Tracer, widths: list[tuple[Size, Size]], fill: Any) -> Any:
    shape = tuple(before + size + after for size, (before, after) in zip(x.sizes, widths))
    base = as_value(_strong(fill), x.dtype, shape)
    if shape == x.sizes or 0 in x.sizes:
        return x.load() if shape == x.sizes else base
    return values.op("update_slice", base, x.load(), starts=tuple(pair[0] for pair in widths), steps=(1,) * x.ndim)


def _strong(fill: Any) -> Any:
    """NumPy makes an array of the constants first, so that an integer wraps and is not refused."""
    return np.asarray(fill)[()] if type(fill) is int and fill else as_tracer(fill) if weak_type(fill) is int else fill


def _margin(x: Tracer, axis: int, width: Size, mode: str, option: Any) -> Tracer:
    """The `width` elements that go before `x`."""
    shape, size = resized(x.sizes, axis, width), x.sizes[axis]
    if mode == "wrap":
        if _is_slice(size - width):
            return cut(x, axis, size - width, width)
        return x.take((positions((width,), 0) - size_scalar(width)) % size_scalar(size), axis)
    if mode in ("reflect", "symmetric"):
        return _mirrored(x, axis, width, int(mode == "reflect"), option == "odd")
    if mode == "constant":
        fill = _strong(option)
    elif mode == "edge":
        fill = cut(x, axis, 0, 1)
    elif mode == "linear_ramp":
        edge = cut(x, axis, 0, 1).squeeze(axis)
        fill = linspace(option, edge, from_size(width), endpoint=False, dtype=x.dtype, axis=axis)
    else:
        fill = _statistic(cut(x, axis, 0, size if option is None else minimum(size, to_size(option))), axis, mode)
    return Tracer.new(as_value(fill, x.dtype, shape))


def _is_slice(spare: Size) -> bool:
    """Whether a margin that leaves `spare` elements of the array can be a slice, which is faster than a gather."""
    names = from_spec(spare)
    when_not_empty = substitute(spare, {name: symbol(name) + 1 for name in names})
    return (not names or is_nonnegative(when_not_empty)) and current().holds(spare)


def _mirrored(x: Tracer, axis: int, width: Size, skipped: int, is_odd: bool) -> Tracer:
    size = x.sizes[axis]
    spare = size - skipped - width
    if current().holds(spare) if is_odd else _is_slice(spare):
        image = cut(x, axis, width - 1 + skipped, width, -1)
        return converted(2 * cut(x, axis, 0, 1) - image, x.dtype) if is_odd else image
    if is_odd:
        raise unsupported("An odd reflection that is wider than the array", "pad in several smaller steps.")
    period = size_scalar(maximum(2 * (size - skipped), 1))
    phase = (positions((width,), 0) - size_scalar(width)) % period
    return x.take(np_.minimum(phase, period - phase - (1 - skipped)), axis)


def _statistic(x: Tracer, axis: int, mode: str) -> Tracer:
    if mode in ("maximum", "minimum"):
        return getattr(np, mode).reduce(x, axis, keepdims=True)
    size = x.sizes[axis]
    if mode == "median":
        ordered = np_.sort(x, axis)
        last = cut(ordered, axis, size - 1, 1)
        x = np_.where(last != last, last, cut(ordered, axis, (size - 1) // 2, 2 - size % 2))
    mean = x.mean(axis, keepdims=True)
    return np_.rint(mean) if x.kind in "iu" else mean
