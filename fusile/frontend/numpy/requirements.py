"""Asking whether an array meets a requirement, and making one that does."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.numpy import bounds
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.creation import asarray, check_placement


@implements(np.isfortran)
def isfortran(a: Tracer) -> bool:
    return a.flags.f_contiguous and not a.flags.c_contiguous


@implements(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Tracer:
    x = asarray(a, dtype, order)
    bounds.require(~np_.isfinite(x).all(), ValueError, lambda _: "array must not contain infs or NaNs")
    return x


@implements(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Tracer:
    check_placement(None, like)
    np.require(np.empty(0), None, requirements)
    letters = {name[0].upper() for name in requirements or ()}
    x = asarray(a, dtype, next(iter(letters & {"C", "F"}), None))
    if "O" in letters or "A" in letters:
        raise unsupported("Requiring that an array owns its memory or is aligned", "use `x.copy()`.")
    return x.copy("A") if "W" in letters and not x.writeable else x
