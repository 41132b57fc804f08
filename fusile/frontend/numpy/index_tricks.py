"""The objects of NumPy that are used by indexing them: `s_`, `r_`, `c_`, `mgrid` and `ogrid`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.numpy.common import converted, np_, operand, promoted, stand_in
from fusile.frontend.numpy.ranges import arange, linspace, meshgrid

implements(type(np.s_).__getitem__)(type(np.s_).__getitem__)


def _range(span: slice) -> Tracer:
    """An imaginary step is a count of points that includes the stop."""
    start = 0 if span.start is None else span.start
    if np.iscomplexobj(stand_in(span.step)):
        count = abs(span.step)
        return linspace(start, span.stop, math.trunc(count) if weak_type(count) else int(count))
    return arange(start, span.stop, span.step)


@implements(type(np.mgrid).__getitem__)
def grid(maker: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _range(key)
    ranges = [_range(span) for span in key]
    dtype = promoted(*ranges)
    grids = meshgrid(*(converted(x, dtype) for x in ranges), sparse=maker.sparse, indexing="ij")
    return grids if maker.sparse else np_.stack(grids)


@implements(type(np.r_).__getitem__)
def joined(maker: Any, key: Any) -> Tracer:
    key = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) for item in key):
        raise unsupported("A string directive to `np.r_` or `np.c_`", "use np.concatenate or np.stack.")
    items = [_range(item) if isinstance(item, slice) else operand(item) for item in key]
    dtype = promoted(*items)
    parts = [converted(as_tracer(item, dtype), dtype) for item in items]
    if maker.ndmin == 1:
        return np_.concatenate([np_.atleast_1d(x) for x in parts])
    return np_.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in parts], -1)
