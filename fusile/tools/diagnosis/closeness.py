"""When two arrays count as equal."""

from __future__ import annotations

import numpy as np

from fusile.dialects.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

TOLERANCES = {FLOAT64: 1e-11, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 3e-2}
"""Relative to an element plus a typical element, since a sum that cancels keeps the rounding error of its terms."""
TOLERANCES |= {np.dtype(np.complex128): TOLERANCES[FLOAT64], np.dtype(np.complex64): TOLERANCES[FLOAT32]}


def own_tolerance(dtype: np.dtype) -> float | None:
    """None for a type that is exact."""
    return TOLERANCES.get(dtype if dtype.isnative else dtype.newbyteorder("="))


def wrong_elements(want: np.ndarray, got: np.ndarray, tolerance: float) -> np.ndarray:
    """Where two arrays of one type differ by more than `tolerance`, or than their dtype's own if that is larger."""
    if (own := own_tolerance(want.dtype)) is None:
        return np.asarray((want != got) & ((want == want) | (got == got)))
    tolerance, a, b = max(tolerance, own), _widened(want), _widened(got)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(a[np.isfinite(a) & (a != 0)])
        typical = np.quantile(magnitudes, 0.5, method="lower") if magnitudes.size else 0
        return np.asarray(~np.isclose(b, a, tolerance, tolerance * typical, equal_nan=True))


def nans_in(array: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(array != array)


def largest_in(array: np.ndarray) -> float:
    """The greatest finite magnitude of an array of floats, and 0 for any other."""
    if own_tolerance(array.dtype) is None:
        return 0
    magnitudes = np.abs(_widened(array))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else FLOAT64)
