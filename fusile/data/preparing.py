"""Splitting data, and standardising it."""

from __future__ import annotations

import zlib
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import fusile as fs
from fusile.nn.checks import layer_error, real
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import arrays, is_float

Data = TypeVar("Data")


def split(data: Data, test_fraction: float = 0.2, *, stratify: Any = None, seed: int = 0) -> tuple[Data, Data]:
    """`(train, test)`: the rows of a pytree of arrays, such as `(x, y)`, shuffled alike and dealt into two such trees.

    `stratify` is a label for each row. Each class then has its share of the test rows, to within one.
    """
    count = _rows_in(data)
    held_out = round(count * real("test_fraction", test_fraction, 0, 1))
    if not 0 < held_out < count:
        cause = f"test_fraction={test_fraction} of {count} rows leaves no {'training' if held_out else 'test'} rows."
        raise bad_value(cause, "choose a fraction that leaves some rows on each side.")
    order = fs.random.permutation(fs.random.fold_in(fs.random.key(seed), zlib.crc32(b"split")), count)
    if stratify is None:
        is_test = np.arange(count) < held_out
    else:
        is_test = _shares(_labels(stratify, count)[order], held_out)
    train, test = order[~is_test], order[is_test]
    return fs.tree.map(lambda x: x[train], data), fs.tree.map(lambda x: x[test], data)


def _rows_in(data: Any) -> int:
    counts = {}
    for path, x in arrays({"data": data}).items():
        if not isinstance(x, np.ndarray) or not x.ndim:
            cause = f"split takes arrays with an axis of rows, but `{path}` is of type {type(x).__name__}."
            raise bad_type(cause, "convert lists and data frames with np.asarray.")
        counts[path] = len(x)
    if len(set(counts.values())) != 1:
        found = ", ".join(f"`{path}` has {count}" for path, count in counts.items()) or "it was given none"
        raise bad_value(f"split takes arrays with equally many rows, but {found}.")
    return max(counts.values())


def _labels(stratify: Any, count: int) -> np.ndarray:
    labels = np.asarray(stratify)
    if labels.shape not in ((count,), (count, 1)):
        cause = f"`stratify` must be a label for each of the {count} rows, but has the shape {labels.shape}."
        raise bad_value(cause, "pass the labels themselves, as in stratify=y.")
    if is_float(labels) and (labels != np.round(labels)).any():
        raise bad_value("`stratify` holds fractions, which are not classes.", "bin them first, with np.digitize.")
    return labels.reshape(count)


def _shares(labels: np.ndarray, total: int) -> np.ndarray:
    """A mask of `total` rows, the first of each class. Rows left by rounding down go to the largest remainders."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    shares, remainders = np.divmod(sizes * total, len(labels))
    shares[np.argsort(-remainders, kind="stable")[: total - shares.sum()]] += 1
    ranks = np.empty(len(labels), np.int64)
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks < shares[classes]


class Standardizer(Module):
    """y = (x - mean) / std, with the statistics of the training data that it is built from.

    They are taken over `axis`: 0 for each column of a table, (0, 2, 3) for each channel of images. Where the data is
    constant, `std` is 1. As a model's first layer, it is saved with the model and never trained.
    """

    buffers = ("mean", "std")
    mean: Array
    std: Array

    def __init__(self, x: Array, *, axis: int | tuple[int, ...] = 0, dtype: Any = np.float32) -> None:
        if isinstance(x, tuple) or not (is_float(x := np.asarray(x)) or x.dtype.kind in "biu"):
            raise bad_type("A Standardizer is built from one array of real numbers.", "pass the training features.")
        if not is_float(np.empty(0, dtype)):
            raise bad_type(f"`dtype` must be a float type, but is {np.dtype(dtype)}.")
        try:
            axes = normalize_axis_tuple(axis, x.ndim)
        except (TypeError, ValueError):
            axes = ()
        if 0 not in axes:
            raise bad_value(f"`axis` must be axes of the shape {x.shape}, with 0 among them, but is {axis!r}.")
        if not x.size:
            raise bad_value(f"An array of shape {x.shape} has no statistics.")
        x = x.astype(np.float64, copy=False)
        if not np.isfinite(x).all():
            where = np.argwhere(~np.isfinite(x))[0].tolist()
            raise bad_value(f"x{where} is {x[tuple(where)]}, so it has no mean.", "fill in or drop such values first.")
        # The mean of equal numbers may round, which would leave a tiny deviation to divide by.
        least = x.min(axes, keepdims=True)
        shifted = x - least
        with np.errstate(over="ignore"):
            mean, std = least + shifted.mean(axes, keepdims=True), shifted.std(axes, keepdims=True)
            mean, std = np.asarray(mean[0], dtype), np.asarray(std[0], dtype)
        if not (np.isfinite(mean).all() and np.isfinite(std).all()):
            raise bad_value(f"The statistics are too large for {mean.dtype}.", "pass a wider dtype, or scale the data.")
        self.mean, self.std = mean, np.where(std > 0, std, np.ones_like(std))
        self._sizes = tuple(None if n in axes else x.shape[n] for n in range(1, x.ndim))

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        wide, dtype = self._widened(x)
        return ((wide - self.mean) / self.std).astype(dtype)

    def inverse(self, y: Array) -> Array:
        """x = y * std + mean, which takes a prediction of standardised targets back to their units."""
        wide, dtype = self._widened(y)
        return (wide * self.std + self.mean).astype(dtype)

    def _widened(self, x: Array) -> tuple[Array, Any]:
        """`x` in at least float32, and the dtype of the result."""
        if not hasattr(x, "shape"):
            raise layer_error(self, f"takes an array, but was given a {type(x).__name__}.", "use np.asarray.")
        last = x.shape[x.ndim - len(self._sizes) :]
        if x.ndim < len(self._sizes) or any(size is not None and size != n for size, n in zip(self._sizes, last)):
            wanted = ", ".join("any" if size is None else str(size) for size in self._sizes)
            raise layer_error(self, f"takes the shape (..., {wanted}), but its input has the shape {x.shape}.")
        dtype = x.dtype if is_float(x) else self.mean.dtype
        return x.astype(np.float64 if dtype == np.float64 else np.float32), dtype
