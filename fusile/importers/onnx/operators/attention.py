"""Attention, as a formula that the compiler makes one kernel of, and rotary embeddings."""

from __future__ import annotations

import functools
import math

import numpy as np

from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.attention import masked_softmax
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.windows import padded


def _split_heads(x: Array, heads: int | None) -> Array:
    """x as (batch, heads, positions, features)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise bad_value(f"An input of shape {x.shape} cannot be split into {heads} heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _merge_heads(x: Array) -> Array:
    batch, heads, positions, features = x.shape
    return x.swapaxes(1, 2).reshape(batch, positions, heads * features)


def _masked(scores: Array, mask: Array | None, past: int, lengths: Array | None, left: int, right: int) -> Array:
    """A query sees `left` keys before its own position and `right` after it, or all of them where that is negative."""
    queries, keys = scores.shape[-2:]
    query, key, conditions = np.arange(queries)[:, None], np.arange(keys), []
    if mask is not None:
        is_bool = mask.dtype == bool
        mask = padded(
            mask if is_bool else widened(mask)[0], [(0, keys - mask.shape[-1])], False if is_bool else -np.inf
        )
        if is_bool:
            conditions.append(mask)
        else:
            scores = scores + mask.astype(scores.dtype, copy=False)
    if lengths is None:
        query = query + past
    else:
        lengths = lengths.reshape(-1, 1, 1, 1)
        query = query + (lengths - queries)
        conditions.append(key < lengths)
    if left >= 0:
        conditions.append(key >= query - left)
    if right >= 0:
        conditions.append(key <= query + right)
    return np.where(functools.reduce(np.logical_and, conditions), scores, -np.inf) if conditions else scores


@operator("Attention", since=23)
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> tuple[Array, ...]:
    if qk_matmul_output_mode not in range(4):
        raise Unsupported(f"the qk_matmul_output_mode {qk_matmul_output_mode}")
    if (past_key is None) != (past_value is None) or (past_key is not None and nonpad_kv_seqlen is not None):
        raise bad_value("`past_key` and `past_value` must be given together, and not with `nonpad_kv_seqlen`.")
    dtype, is_merged, past = q.dtype, q.ndim == 3, 0
    q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if past_key is not None:
        past, k, v = past_key.shape[2], np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    if q.shape[1] % k.shape[1]:
        raise bad_value(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} heads of keys.")

    def shared(x: Array) -> Array:
        return widened(x if x.shape[1] == q.shape[1] else np.repeat(x, q.shape[1] // x.shape[1], 1))[0]

    products = widened(q)[0] @ shared(k).mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    capped = softcap * np.tanh(products / softcap) if softcap > 0 else products
    scores = _masked(capped, attn_mask, past, nonpad_kv_seqlen, left_window_size, 0 if is_causal else right_window_size)
    precision = np.promote_types(scores.dtype, dtype_of(softmax_precision or 1))
    weights = masked_softmax(scores.astype(precision, copy=False))
    y = narrowed(weights @ shared(v), dtype)
    shown = (products, capped, scores, weights)[qk_matmul_output_mode]
    return (_merge_heads(y) if is_merged else y, k, v, narrowed(shown, dtype))[:outputs]


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads, dtype = widened(_split_heads(x, num_heads))
    width = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[-1] != width:
        raise bad_value(f"To turn {width} features takes half as many cosines, but they have the shape {cos.shape}.")
    cos, sin = (widened(table if position_ids is None else table[position_ids])[0][:, None] for table in (cos, sin))
    a, b = (heads[..., 0:width:2], heads[..., 1:width:2]) if interleaved else np.split(heads[..., :width], 2, axis=3)
    y = np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2).reshape(
        *heads.shape[:3], width
    )
    if width != heads.shape[3]:
        y = np.concatenate([y, heads[..., width:]], axis=3)
    return narrowed(_merge_heads(y) if x.ndim == 3 else y, dtype)
