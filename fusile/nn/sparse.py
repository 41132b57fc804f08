"""Matrices that store only some of their entries, in SciPy's compressed formats."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

import fusile as fs
from fusile.nn.checks import layer_error, require_axis, whole
from fusile.nn.errors import MissingExtra, bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.nn.paths import is_float


class _Compressed(Module):
    """A matrix as lines, which are its rows or its columns. Line i has the entries from indptr[i] to indptr[i + 1]."""

    buffers = ("indices", "indptr")
    _axis: ClassVar[int]
    """The axis that counts the lines."""
    _format: ClassVar[str]
    __array_ufunc__: ClassVar[None] = None  # So an array leaves `x @ matrix` to this class.

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    def __init__(self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise bad_type(f"`shape` must be a pair of sizes, but is {shape!r}.")
        self.shape = whole("shape[0]", shape[0], 0), whole("shape[1]", shape[1], 0)
        data, indices, indptr = _vector("data", data), _integers("indices", indices), _integers("indptr", indptr)
        lines, length = self.shape[self._axis], self.shape[1 - self._axis]
        if indices.shape != data.shape:
            raise bad_value(f"`indices` has {indices.size} elements, but `data` has {data.size}.")
        if indptr.size != lines + 1:
            what = ("rows", "columns")[self._axis]
            raise bad_value(f"`indptr` must have {lines + 1} elements for {lines} {what}, but has {indptr.size}.")
        _require_pattern(indices, indptr, length)
        index = np.int32 if max(*self.shape, data.size) < 2**31 else np.int64
        # Copies, since SciPy reorders a matrix's arrays in place.
        self.data, self.indices, self.indptr = data.copy(), indices.astype(index), indptr.astype(index)

    @classmethod
    def from_dense(cls, array: Array) -> Self:
        """The entries that are not zero. Their number must be known, so call this outside `fs.jit`."""
        array = _numbers("array", array)
        if array.ndim != 2:
            raise bad_value(f"`array` must have two axes, but has the shape {array.shape}.")
        lines = np.moveaxis(array, cls._axis, 0)
        owners, indices = np.nonzero(lines)
        try:
            int(owners.size)
        except fs.Error as error:
            cause = "The number of entries in `array` is unknown while tracing."
            raise bad_value(cause, "call from_dense outside fs.jit, and pass the matrix in.") from error
        return cls(lines[owners, indices], indices, np.searchsorted(owners, np.arange(len(lines) + 1)), array.shape)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From a SciPy sparse matrix or array of any format."""
        if not hasattr(matrix, "asformat"):
            cause = f"`matrix` must be one of SciPy's sparse matrices, but is a {type(matrix).__name__}."
            raise bad_type(cause, f"for an array, use {cls.__name__}.from_dense.")
        if len(matrix.shape) != 2:
            raise bad_value(f"`matrix` must have two axes, but has the shape {matrix.shape}.")
        matrix = matrix.asformat(cls._format)
        return cls(matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz], matrix.indptr, matrix.shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries, zeros and duplicates included."""
        return self.data.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> CSRMatrix | CSCMatrix:
        """The transpose: the same arrays, read in the other format."""
        kind: Any = (CSCMatrix, CSRMatrix)[self._axis]
        other = object.__new__(kind)
        vars(other).update(vars(self), shape=self.shape[::-1])
        return other

    def __matmul__(self, x: Array) -> Array:
        """For x of shape (columns,), (columns, k) or (..., columns, k), as `np.matmul`."""
        x = _numbers("x", x)
        axis = -min(x.ndim, 2) or -1
        require_axis(self, x, axis, self.shape[1], "elements")
        return self._times(x, axis)

    def __rmatmul__(self, x: Array) -> Array:
        """For x of shape (..., rows)."""
        x = _numbers("x", x)
        require_axis(self, x, -1, self.shape[0], "elements")
        return self.T._times(x, -1)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        """y = x @ self.T, for x of shape (..., columns): a `Linear` with this weight, and no bias."""
        x = _numbers("x", x)
        require_axis(self, x, -1, self.shape[1], "features")
        return self._times(x, -1)

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, self.dtype)
        np.add.at(np.moveaxis(dense, self._axis, 0), (_owners(self.indptr, self.nnz), self.indices), self.data)
        return dense

    def to_scipy(self) -> Any:
        """A `csr_array` or a `csc_array`, with arrays of its own."""
        try:
            from scipy import sparse
        except ImportError as error:
            raise MissingExtra(f"`to_scipy` needs SciPy ({error}).\nFix: pip install scipy") from None
        data = np.array(self.data, np.float32 if _is_half(self.data) else None)  # SciPy has no 16-bit floats.
        kind = getattr(sparse, f"{self._format}_array")
        return kind((data, np.array(self.indices), np.array(self.indptr)), shape=self.shape)

    def _times(self, x: Array, axis: int) -> Array:
        if self.data.shape != self.indices.shape:
            raise layer_error(self, f"has {self.indices.size} indices, but its data has the shape {self.data.shape}.")
        # As the size of an empty array, the number of rows is a bound that the compiler can prove indices to be within.
        transposed_rows = np.empty((self.shape[0], 0)) if self._axis else None
        return _product(self.data, self.indices, self.indptr, x, axis, transposed_rows)


class CSRMatrix(_Compressed):
    """Compressed sparse rows: A[i, indices[e]] += data[e], for each e from indptr[i] up to indptr[i + 1].

    So (A @ x)[i] = Σₑ data[e]·x[indices[e]]. A row's indices may repeat, and be in any order. `data` trains, and the
    pattern does not. An entry that is not stored is never multiplied, so a NaN in x reaches only the rows that read it.
    """

    _axis, _format = 0, "csr"


class CSCMatrix(_Compressed):
    """Compressed sparse columns, as `CSRMatrix.T` gives: A[indices[e], j] += data[e], for each e of column j."""

    _axis, _format = 1, "csc"

    def to_csr(self) -> CSRMatrix:
        """The same matrix by rows, whose products threads share best. It costs a sort of the entries."""
        order = np.argsort(self.indices, kind="stable")
        indptr = np.searchsorted(self.indices[order], np.arange(self.shape[0] + 1))
        return CSRMatrix(self.data[order], _owners(self.indptr, self.nnz)[order], indptr, self.shape)


# Compiled even where its caller is not, since plain NumPy would store every term: an array of (entries, k).
@fs.jit(static="axis")
def _product(data: Array, indices: Array, indptr: Array, x: Array, axis: int, transposed_rows: Array | None) -> Array:
    """A matrix times `x` along `axis`. Its lines are its rows, or its columns if `transposed_rows` counts those."""
    x, owners = np.moveaxis(x, axis, 0), _owners(indptr, data.shape[0])
    is_by_rows = transposed_rows is None
    length = (x if transposed_rows is None else transposed_rows).shape[0]
    count = indptr.shape[0] - 1 if is_by_rows else length
    _require_pattern(indices, indptr, length)  # `load` and `replace` can change it. That check spares one for each use.
    indices = np.minimum(np.maximum(indices.astype(np.int64), 0), length - 1)
    rows, columns = (owners, indices) if is_by_rows else (indices, owners)
    dtype = np.multiply(data[:0], x.reshape(-1)[:0]).dtype
    y = np.zeros((count, *x.shape[1:]), np.float32 if _is_half(np.zeros((), dtype)) else dtype)
    weights = np.expand_dims(data, tuple(range(1, x.ndim)))
    np.add.at(y, rows, weights.astype(y.dtype) * x[columns].astype(y.dtype))
    return np.moveaxis(y.astype(dtype, copy=False), 0, axis)


def _owners(indptr: Array, entries: int) -> Array:
    """The line of each entry."""
    return np.searchsorted(indptr[1:-1], np.arange(entries), "right")


def _is_half(array: Array) -> bool:
    return is_float(array) and array.dtype.itemsize == 2


def _require_pattern(indices: Array, indptr: Array, length: int) -> None:
    lowest, highest = indices.min(initial=0), indices.max(initial=0)
    fits = (lowest >= 0) & (highest < length) | (indices.size == 0)
    cause = "`indices` holds {}, which is out of range for the matrix's shape."
    fs.require(fits, cause, np.where(lowest < 0, lowest, highest))
    rises = (indptr[0] == 0) & (indptr[1:] >= indptr[:-1]).all() & (indptr[-1] == indices.size)
    fs.require(rises, "`indptr` must start at 0, never decrease, and end at the number of entries in `data`.")


def _numbers(name: str, value: Any) -> Array:
    if isinstance(value, _Compressed) or hasattr(value, "asformat"):
        raise bad_type(f"`{name}` must be a dense array, but is a {type(value).__name__}.", "make it dense first.")
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise bad_type(f"`{name}` is a masked array, whose mask would be lost.", "fill it first, with .filled(value).")
    array = np.asarray(value)
    if not (is_float(array) or array.dtype.kind in "biuc"):
        raise bad_type(f"`{name}` has the dtype {array.dtype}.", "pass an array of numbers.")
    return array


def _vector(name: str, value: Any) -> Array:
    array = _numbers(name, value)
    if array.ndim != 1:
        raise bad_value(f"`{name}` must have one axis, but has the shape {array.shape}.")
    return array


def _integers(name: str, value: Any) -> Array:
    array = _vector(name, value)
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise bad_type(f"`{name}` must hold integers, but has the dtype {array.dtype}.")
    return array.astype(np.int32)  # NumPy reads an empty list as floats.
