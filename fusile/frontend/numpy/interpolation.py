"""Linear interpolation in a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import FLOAT64
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.algorithms import pick
from fusile.frontend.numpy.common import check_cast, converted, from_parts, np_, size_scalar
from fusile.frontend.numpy.constants import implements_or_folds
from fusile.frontend.numpy.statistics.binning import bin_of
from fusile.frontend.trace import current


@implements_or_folds(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tracer:
    x, xp, fp = _real(x), _real(xp), as_tracer(fp)
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    if not values.same_shape(xp.sizes, fp.sizes):
        raise ValueError("fp and xp are not of the same length.")
    if current().equal(xp.sizes[0], 0):
        raise ValueError("array of sample points is empty")
    if period is not None:
        period, left, right = abs(_real(period)), None, None
        bounds.require(period == 0, ValueError, lambda _: "period must be a non-zero value")
        x, order = x % period, (xp % period).argsort()
        xp, fp = pick(xp % period, 0, order), pick(fp, 0, order)
        xp, fp = np_.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np_.concatenate([fp[-1:], fp, fp[:1]])
    here, tables = bin_of(x, xp), [end if end is None else as_tracer(end) for end in (fp, left, right)]
    if fp.kind != "c":
        return _between(x, here, xp, *(y if y is None else _real(y) for y in tables))
    parts = ([y if y is None else _real(part(y)) for y in tables] for part in (np_.real, np_.imag))
    return from_parts(*(_between(x, here, xp, *part) for part in parts))


def _real(item: Any) -> Tracer:
    x = as_tracer(item)
    check_cast(x.dtype, FLOAT64, "safe")
    return converted(x, FLOAT64)


def _between(x: Tracer, here: Tracer, xp: Tracer, fp: Any, left: Any, right: Any) -> Tracer:
    first, last = size_scalar(0), size_scalar(xp.sizes[0] - 1)
    x0, x1, y0, y1 = (pick(table, 0, here + step) for table in (xp, fp) for step in (0, 1))
    slope = (y1 - y0) / (x1 - x0)
    # An infinity at one end of a segment makes NaN of the line from that end, so NumPy then tries the other.
    y, from_other_end = slope * (x - x0) + y0, slope * (x - x1) + y1
    y = np_.where(y == y, y, np_.where(x == x0, y0, np_.where(y0 == y1, y0, from_other_end)))
    end, final = pick(xp, 0, last), pick(fp, 0, last)
    y = np_.where((x >= end) | (last == 0), final, np_.where(x == x, y, x))
    y = np_.where(x < pick(xp, 0, first), pick(fp, 0, first) if left is None else left, y)
    return Tracer.new((y if right is None else np_.where(x > end, right, y)).load(), scalar=True)
