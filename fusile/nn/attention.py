"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.activations import peak_of
from fusile.nn.checks import broadcast_together, broadcasts_to, real, whole
from fusile.nn.dropouts import dropout as drop
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.paths import is_float
from fusile.nn.windows import refusal, require_array, require_floats


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    window: int | None = None,
    length: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
) -> Array:
    """softmax(scale * q @ k.mT + mask) @ v, where `scale` is 1 / sqrt(D) unless given.

    q has the shape (..., heads, T, D), k (..., kv_heads, S, D) and v (..., kv_heads, S, E). Each key head serves
    heads / kv_heads consecutive query heads. `mask` broadcasts to (..., heads, T, S): True where a query may look, or
    floats to add.

    Only the first `length` keys count, and the queries stand at the last T of those positions. If `causal`, a query
    sees no later key. With a `window`, it sees only keys less than that far away. One that sees no key gives zeros.
    With a `key`, the share `dropout` of the weights is dropped.
    """
    require_operands("attention", q, k, v)
    require_mask("attention", mask, q, k)
    dtype, heads, kv_heads = np.result_type(q, k, v), q.shape[-3], k.shape[-3]
    is_grouped = kv_heads != heads and kv_heads != 1
    q, k, v = (widened(operand)[0] for operand in (q, k, v))
    if is_grouped:
        q, k, v = _grouped(q, kv_heads), k[..., None, :, :], v[..., None, :, :]
        mask = None if mask is None else _grouped(mask, kv_heads)

    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if mask is not None:
        with np.errstate(over="ignore"):  # A mask may hide a key with the least float.
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    if causal or window is not None or length is not None:
        scores = np.where(_visible(q.shape[-2], k.shape[-2], causal, window, length), scores, -np.inf)
    weights = drop(masked_softmax(scores), real("dropout", dropout, 0, 1), key)
    y = (weights @ v).astype(dtype, copy=False)
    return y.reshape(*y.shape[:-4], heads, *y.shape[-2:]) if is_grouped else y


def _grouped(x: Array, groups: int) -> Array:
    """(..., heads, a, b) as (..., groups, heads / groups, a, b). What all heads share stays shared."""
    if x.ndim < 3:
        return x
    split = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
    return x.reshape(*x.shape[:-3], *split, *x.shape[-2:])


def _visible(queries: int, keys: int, causal: bool, window: int | None, length: Any) -> Array:
    end: Any = keys
    if length is not None:
        if np.ndim(length) or np.asarray(length).dtype.kind not in "iu":
            raise refusal("attention", "takes one integer as `length`.", "pass a mask for a length of each sequence.")
        end = np.asarray(length).astype(np.int64)
        fs.require((end >= 0) & (end <= keys), "`length` must be from 0 to the number of keys, but is {}.", end)
    query, key = np.arange(queries)[:, None] + (end - queries), np.arange(keys)
    visible = key <= query if causal else key < end
    if window is not None:
        visible = visible & (key > query - whole("window", window))
        if not causal:
            visible = visible & (key < query + window)
    return visible


def masked_softmax(scores: Array) -> Array:
    """A row that is all -inf gives zeros, and not 0 / 0."""
    top = peak_of(scores, -1)
    e = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = e.sum(axis=-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def require_operands(caller: Any, q: Array, k: Array, v: Array) -> None:
    for operand in (q, k, v):
        require_floats(caller, operand)
    if min(q.ndim, k.ndim, v.ndim) < 3:
        wanted = "arrays of shape (..., heads, positions, features)"
    elif q.shape[-1] != k.shape[-1] or q.shape[-1] == 0:
        wanted = "as many features in q as in k, and at least one"
    elif k.shape[:-1] != v.shape[:-1]:
        wanted = "k and v that differ only in their last axis"
    elif k.shape[-3] == 0 or q.shape[-3] % k.shape[-3]:
        wanted = "a number of heads in q that is a multiple of that in k"
    elif not broadcast_together(q.shape[:-3], k.shape[:-3]):
        wanted = "batch axes that broadcast"
    else:
        return
    raise refusal(caller, f"takes {wanted}, but q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}.")


def require_mask(caller: Any, mask: Array | None, q: Array, k: Array) -> None:
    if mask is None:
        return
    require_array(caller, mask)
    if mask.dtype != bool and not is_float(mask):
        cause = f"takes a mask of bools or floats, but it has the dtype {mask.dtype}."
        raise refusal(caller, cause, "pass mask != 0 to keep the keys that it marks with 1.")
    shape = *np.broadcast_shapes(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], k.shape[-2]
    if not broadcasts_to(mask.shape, shape):
        cause = f"takes a mask that broadcasts to the scores' shape {shape}, but it has the shape {mask.shape}."
        raise refusal(caller, cause, "for a mask of shape (batch, keys), pass mask[:, None, None, :].")
