"""The dtypes that a formula takes, computes in and returns."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_type
from fusile.nn.module import Array
from fusile.nn.paths import is_float


def as_array(name: str, value: Any) -> Array:
    """An array of real numbers."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise bad_type(f"`{name}` is a masked array, whose mask would be lost.", "fill it first, with .filled(value).")
    is_numeric = hasattr(value, "dtype") or isinstance(value, int | float | list | tuple)
    array: Array = np.asarray(value) if is_numeric else None
    if array is None or not (is_float(array) or array.dtype.kind in "biu"):
        found = f"is a {type(value).__name__}" if array is None else f"has the dtype {array.dtype}"
        raise bad_type(f"`{name}` {found}.", "pass an array of real numbers.")
    return array


def widened(x: Any, name: str = "x") -> tuple[Array, Any]:
    """`x` as floats of 32 bits or more, and the dtype of a result: its own, if it holds floats."""
    x = as_array(name, x)
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return wide, x.dtype if is_float(x) else wide.dtype


def narrowed(y: Array, dtype: Any) -> Array:
    return y.astype(dtype, copy=False)[()]


def product(x: Array, matrix: Array) -> Array:
    """x @ matrix in the dtype that they share. NumPy gives a product of bfloat16 in float32."""
    y = x @ matrix
    return y.astype(x.dtype) if x.dtype == matrix.dtype != y.dtype else y


def dtype_of(model: Any) -> np.dtype:
    """That of its first floats: what to draw its inputs in."""
    # A quantised matrix is one leaf here, since its codes have another dtype than it stands for.
    leaves = fs.tree.leaves(model, lambda part: hasattr(part, "dtype"))
    return next((leaf.dtype for leaf in leaves if hasattr(leaf, "dtype") and is_float(leaf)), np.dtype(np.float32))


def float_dtype(dtype: Any) -> np.dtype:
    try:
        found = np.dtype(object if dtype is None else dtype)  # None is float64 to NumPy, and float32 to PyTorch.
    except (TypeError, ValueError):
        found = np.dtype(object)
    if found.name not in ("float16", "bfloat16", "float32", "float64"):
        raise bad_type(f"`dtype` must be float16, bfloat16, float32 or float64, but is {dtype!r}.")
    return found
