"""Operators that draw random numbers. The call's key decides them, and takes the place of their `seed`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx.operators.options import only
from fusile.importers.onnx.registry import Key, operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array


def _chosen(dtype: int | None, like: Array) -> np.dtype:
    return like.dtype if dtype is None else dtype_of(dtype)


def _normal(key: Key, shape: Sequence[int], dtype: np.dtype, mean: float, scale: float) -> Array:
    return narrowed(mean + scale * widened(fs.random.normal(key(), shape, dtype))[0], dtype)


@operator("RandomNormal")
def normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0, key: Key
) -> Array:
    return _normal(key, shape, dtype_of(dtype), mean, scale)


@operator("RandomNormalLike")
def normal_like(
    x: Array, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float = 0, key: Key
) -> Array:
    return _normal(key, x.shape, _chosen(dtype, x), mean, scale)


@operator("RandomUniform")
def uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0, key: Key
) -> Array:
    return fs.random.uniform(key(), shape, dtype_of(dtype), low, high)


@operator("RandomUniformLike")
def uniform_like(
    x: Array, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0, key: Key
) -> Array:
    return fs.random.uniform(key(), x.shape, _chosen(dtype, x), low, high)


@operator("Bernoulli", since=15)
def bernoulli(p: Array, *, dtype: int | None = None, seed: float = 0, key: Key) -> Array:
    return fs.random.bernoulli(key(), p).astype(_chosen(dtype, p))


@operator("Multinomial", since=7)
def multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float = 0, key: Key) -> Array:
    if logits.ndim != 2:
        raise bad_value(f"Its input must have the axes (batch, classes), but has the shape {logits.shape}.")
    return fs.random.categorical(key(), logits[:, None], shape=(logits.shape[0], sample_size)).astype(dtype_of(dtype))


@operator("Dropout", since=12, known=("ratio", "training"))
def dropout(x: Array, ratio: Any = None, training: Any = False, *, seed: int = 0, key: Key) -> tuple[Array, Array]:
    if not only("training_mode", training) or (ratio := 0.5 if ratio is None else only("ratio", ratio)) == 0:
        return x, np.ones(x.shape, bool)
    if not 0 <= ratio < 1:
        raise bad_value(f"`ratio` must be at least 0 and less than 1, but is {ratio}.")
    is_kept = fs.random.bernoulli(key(), 1 - ratio, x.shape)
    return narrowed(np.where(is_kept, widened(x)[0] / (1 - ratio), 0), x.dtype), is_kept


@operator("Dropout", since=10)
def dropout_with_fixed_ratio(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, np.ones(x.shape, bool)


@operator("Dropout", since=7)
def dropout_with_float_mask(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return x, np.ones_like(x)


@operator("Dropout")
def dropout_with_test_flag(x: Array, *, is_test: int = 0, ratio: float = 0.5, key: Key) -> tuple[Array, Array]:
    y, is_kept = dropout(x, ratio, not is_test, key=key)
    return y, is_kept.astype(x.dtype)
