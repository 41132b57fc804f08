"""Going between arrays and Python's iterators. Each element is traced on its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import FUNCTIONS, implements


@implements(np.ndenumerate)
def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Tracer]]:
    x = as_tracer(arr)
    return ((index, x[index]) for index in np.ndindex(*map(int, x.shape)))


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Tracer:
    items, dtype = list(iter if count < 0 else itertools.islice(iter, int(count))), np.dtype(dtype)
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but iterator had only {len(items)} items.")
    result = FUNCTIONS[np.array](items, dtype.base)
    if items and result.sizes[1:] != dtype.shape:
        raise ValueError("setting an array element with a sequence.")
    return result.reshape(len(items), *dtype.shape)
