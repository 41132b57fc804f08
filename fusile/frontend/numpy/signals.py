"""`convolve` and `correlate`, as sums over windows."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT32, part_dtype
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer
from fusile.frontend.numpy.common import converted, cut, np_, positions, working
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.trace import current

_LONG_TAPS, _MOST_BANDS = 1024, 3
"""More bands mask fewer products, but each has kernels of its own."""


@implements_or_folds(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Tracer:
    signal, taps, dtype = _operands(np.convolve, a, v)
    if not current().holds(signal.sizes[0] - taps.sizes[0]):
        signal, taps = taps, signal
    return converted(_correlated(signal, taps[::-1], mode), dtype)


@implements_or_folds(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Tracer:
    signal, taps, dtype = _operands(np.correlate, a, v)
    if current().holds(signal.sizes[0] - taps.sizes[0]):
        return converted(_correlated(signal, taps.conj(), mode), dtype)
    return converted(_correlated(taps.conj(), signal, mode)[::-1].copy(), dtype)


def _operands(function: Callable[..., Any], a: Any, v: Any) -> tuple[Tracer, Tracer, np.dtype]:
    """In the dtype of the sums, in which bools are counted; and the dtype of the result."""
    arrays = as_tracer(a), as_tracer(v)
    dtype = as_dtype(function(*(np.ones((1,) * x.ndim, x.dtype) for x in arrays)).dtype)
    first, second = (
        converted(converted(x.ravel(), dtype), FLOAT32 if dtype == BOOL else working(dtype)) for x in arrays
    )
    for name, x in (("a", first), ("v", second)):
        if not current().holds(x.sizes[0] - 1):
            raise ValueError(f"{name} cannot be empty")
    return first, second, dtype


def _correlated(signal: Tracer, taps: Tracer, mode: Any) -> Tracer:
    """The signal is at least as long as the taps."""
    (n,), (m,) = signal.sizes, taps.sizes
    # NumPy reads the mode, and shows which it is by the length of a result.
    overhangs: list[tuple[Size, Size]] = [(0, 0), (m // 2, (m - 1) // 2), (m - 1, m - 1)]
    before, after = overhangs[len(np.correlate(np.ones(2), np.ones(2), mode)) - 1]
    if before == 0:
        return _windows(signal, m) @ taps
    head, tail = _ends(signal, taps)
    result = values.op("empty", shape=(before + n - m + 1 + after,), dtype=signal.dtype)
    start: Size = 0
    for part in (cut(head, 0, m - 1 - before, before), _windows(signal, m) @ taps, cut(tail, 0, 0, after)):
        result = values.op("update_slice", result, part.load(), starts=(start,), steps=(1,))
        start += part.sizes[0]
    return Tracer.new(result)


def _ends(signal: Tracer, taps: Tracer) -> tuple[Tracer, Tracer]:
    """The sums in which the taps overhang the signal's start, and those in which they overhang its end.

    Zeros for what is missing would turn an infinite tap into NaN, and double the work. So the end is joined to the
    start, and each window over the joint gives its first products to one sum and the rest to the other.
    """
    (n,), (m,) = signal.sizes, taps.sizes
    joint = np_.concatenate([cut(signal, 0, n - m + 1, m - 1), cut(signal, 0, 0, m - 1)])
    windows, bands = _windows(joint, m), min(1 + current().hint(m) // _LONG_TAPS, _MOST_BANDS)
    heads, tails = [], []
    for start, stop in itertools.pairwise((m - 1) * band // bands for band in range(bands + 1)):
        # Only a square of a band's products lies across the joint.
        products = cut(windows, 0, start, stop - start) * taps
        head, tail = _triangles(cut(products, 1, m - 1 - stop, stop - start))
        heads.append(head + cut(products, 1, m - 1 - start, start + 1).sum(axis=1, dtype=signal.dtype))
        tails.append(tail + cut(products, 1, 0, m - 1 - stop).sum(axis=1, dtype=signal.dtype))
    return np_.concatenate(heads), np_.concatenate(tails)


def _triangles(square: Tracer) -> Tracer:
    """The sums of the rows after the antidiagonal, and up to it, in one pass."""
    as_wide = np.int64 if part_dtype(square.dtype).itemsize == 8 else np.int32  # So that a mask needs no conversion.
    places = positions(square.sizes[:1], 0).astype(as_wide)
    is_before, is_second = places[:, None] <= places[::-1], positions((2, 1, 1), 0).astype(bool)
    terms = np_.where(is_second, np_.where(is_before, square, 0), np_.where(is_before, 0, square))
    return terms.sum(axis=-1, dtype=square.dtype)


def _windows(x: Tracer, length: Size) -> Tracer:
    return Tracer.new(values.op("window", x.load(), axis=0, length=length))
