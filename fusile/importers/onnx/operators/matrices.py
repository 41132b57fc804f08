"""Diagonals, triangles, determinants and Einstein sums."""

from __future__ import annotations

import numpy as np

import fusile as fs
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float


def _diagonals(x: Array) -> Array:
    """How far each element of a matrix lies above the main diagonal."""
    return np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]


@operator("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    fs.require(x.ndim == 2, "The input must be a matrix.")
    return (_diagonals(x) == k).astype(x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu")
def triangle(x: Array, k: Array = None, *, upper: int = 1) -> Array:
    k = 0 if k is None else k.reshape(())
    return np.where(_diagonals(x) >= k if upper else _diagonals(x) <= k, x, np.zeros((), x.dtype))


@operator("Det")
def determinant(x: Array) -> Array:
    return narrowed(np.linalg.det(widened(x)[0]), x.dtype)


@operator("Einsum")
def einsum(*terms: Array, equation: str) -> Array:
    wide = [widened(term)[0] if is_float(term) else term for term in terms]
    return narrowed(np.einsum(equation.replace(" ", ""), *wide), terms[0].dtype)
