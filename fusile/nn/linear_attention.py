"""Attention whose time and memory grow linearly with length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.nn.attention import require_operands
from fusile.nn.checks import broadcasts_to, whole
from fusile.nn.floats import widened
from fusile.nn.heads import (
    context_for,
    merge_heads,
    projections,
    require_causal,
    split_heads,
    width_of_heads,
)
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import sizes_of
from fusile.nn.sequences import from_chunks, in_chunks, require_state
from fusile.nn.windows import refusal, require_array

_CHUNK = 64
"""Positions that are scored against one another. It balances their products with those that use the sums."""


class LinearAttentionState(NamedTuple):
    """All that linear attention needs of the positions so far."""

    values: Array
    """The sum of outer(φ(k), v), of shape (..., heads, D, E)."""
    keys: Array
    """The sum of φ(k), of shape (..., heads, D)."""


def linear_attention(q: Array, k: Array, v: Array, *, mask: Array | None = None, causal: bool = False) -> Array:
    """y[t] = sum(φ(q[t]) @ φ(k[s]) * v[s]) / sum(φ(q[t]) @ φ(k[s])), where φ = elu + 1.

    The sums run over all s, or over s <= t if `causal`. The shapes are those of `attention`, and `mask`, which
    broadcasts to (..., kv_heads, S), is True for the keys that count. A query that sees no key gives zeros. From
    "Transformers are RNNs".
    """
    return _attend("linear_attention", q, k, v, mask, causal)[0]


def _attend(
    caller: Any,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: bool,
    start: LinearAttentionState | None = None,
) -> tuple[Array, LinearAttentionState]:
    _require_inputs(caller, q, k, v, mask, causal)
    dtype = np.result_type(q, k, v)
    q, k, v = _features(widened(q)[0]), _features(widened(k)[0]), widened(v)[0]
    if mask is not None:
        k, v = np.where(mask[..., None], k, 0), np.where(mask[..., None], v, 0)
    if k.shape[-3] not in (1, q.shape[-3]):
        k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    y, total, sums = _causal(q, k, v, start) if causal else _whole(q, k, v)
    return (y / np.where(total == 0, 1, total)).astype(dtype, copy=False), sums


def _features(x: Array) -> Array:
    """elu(x) + 1, without the sum that would round a small exp(x) to 0."""
    return np.where(x > 0, x + 1, np.exp(np.minimum(x, 0)))


def _whole(q: Array, k: Array, v: Array) -> tuple[Array, Array, LinearAttentionState]:
    """The numerators, the denominators, and the sums over all the positions."""
    sums = LinearAttentionState(k.mT @ v, k.sum(axis=-2))
    return q @ sums.values, (q * sums.keys[..., None, :]).sum(axis=-1, keepdims=True), sums


def _causal(
    q: Array, k: Array, v: Array, start: LinearAttentionState | None
) -> tuple[Array, Array, LinearAttentionState]:
    """As `_whole`. A query reads its own chunk through scores, and those before it through their sums."""
    length = q.shape[-2]
    # Only decoding compares the length, so that one program serves whole sequences of every length.
    size = length if start is not None and 0 < length < _CHUNK else _CHUNK
    q, k, v = (in_chunks(x, size) for x in (q, k, v))
    values, last_values = _running(k.mT @ v, None if start is None else start.values)
    keys, last_keys = _running(k.sum(axis=-2, keepdims=True), None if start is None else start.keys[..., None, :])
    scores = np.tril(q @ k.mT)
    y = q @ values + scores @ v
    total = (q * keys).sum(axis=-1, keepdims=True) + scores.sum(axis=-1, keepdims=True)
    return from_chunks(y, length), from_chunks(total, length), LinearAttentionState(last_values, last_keys[..., 0, :])


def _running(terms: Array, start: Array | None) -> tuple[Array, Array]:
    """For terms of shape (..., chunks, a, b): the sum of those before each chunk, and that of them all."""
    start = np.zeros((*terms.shape[:-3], *terms.shape[-2:]), terms.dtype) if start is None else start
    sums = np.cumsum(np.concatenate([start[..., None, :, :], terms], axis=-3), axis=-3)
    return sums[..., :-1, :, :], start + terms.sum(axis=-3)


def _require_inputs(caller: Any, q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> None:
    require_operands(caller, q, k, v)
    if causal and q.shape[-2] != k.shape[-2]:
        cause = f"is causal, so it takes as many queries as keys, but there are {q.shape[-2]} and {k.shape[-2]}."
        raise refusal(caller, cause, "to go on with a sequence, use LinearAttention.decode.")
    if mask is None:
        return
    require_array(caller, mask)
    # Broadcasting would take (batch, S) for (heads, S).
    if mask.dtype != bool or mask.ndim not in (1, k.ndim - 1) or not broadcasts_to(mask.shape, k.shape[:-1]):
        cause = f"takes a mask of bools for keys of shape {k.shape[:-1]}, but it is {mask.dtype} of shape {mask.shape}."
        raise refusal(caller, cause, "pass one bool for each key, with all the batch's axes or none.")


class LinearAttention(Module):
    """y = out_proj(linear_attention(q_proj(x), k_proj(context), v_proj(context))), for x of shape (..., T, width).

    The context is x itself unless given. Each head has `head_width` features, which is width / heads unless given.
    From "Transformers are RNNs".
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: Linear
    heads: int
    head_width: int
    causal: bool

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        head_width: int | None = None,
        context_width: int | None = None,
        causal: bool = False,
        bias: bool = True,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        width, heads = whole("width", width), whole("heads", heads)
        size = width_of_heads(width, heads, head_width)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = projections(
            width, context_width, heads * size, heads * size, bias=bias, dtype=dtype, key=key
        )
        self.heads, self.head_width, self.causal = heads, size, bool(causal)

    def __call__(
        self, x: Array, context: Array | None = None, *, mask: Array | None = None, key: Array | None = None
    ) -> Array:
        """`context` has the shape (..., S, context_width). `mask`, of shape (..., S), marks the keys that count."""
        return self._mix(self._project(x, context_for(self, x, context)), mask, None)[0]

    def new_state(self, batch: int | Sequence[int] = ()) -> LinearAttentionState:
        """The state of `decode` before the first position, for inputs of shape (*batch, T, width)."""
        dtype = np.promote_types(self.k_proj.weight.dtype, np.float32)
        return LinearAttentionState(*(np.zeros(shape, dtype) for shape in self._shapes(sizes_of("batch", batch, 0))))

    def decode(
        self, x: Array, state: LinearAttentionState, *, mask: Array | None = None
    ) -> tuple[Array, LinearAttentionState]:
        """The output for the next T positions of a sequence, and the state after them. Its size never changes."""
        require_causal(self)
        operands = self._project(x, x)
        require_state(self, state, LinearAttentionState, *self._shapes(x.shape[:-2]))
        y, sums = self._mix(operands, mask, state)
        return y, LinearAttentionState(*(new.astype(old.dtype, copy=False) for new, old in zip(sums, state)))

    def _shapes(self, batch: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        keys = *batch, self.heads, self.head_width
        return (*keys, self.head_width), keys

    def _project(self, x: Array, context: Array) -> list[Array]:
        return [split_heads(self, y, self.heads) for y in (self.q_proj(x), self.k_proj(context), self.v_proj(context))]

    def _mix(
        self, operands: list[Array], mask: Array | None, start: LinearAttentionState | None
    ) -> tuple[Array, LinearAttentionState]:
        q, k, v = operands
        if mask is not None and getattr(mask, "ndim", 0) > 1:
            mask = mask[..., None, :]
        y, sums = _attend(self, q, k, v, mask, self.causal, start)
        return self.out_proj(merge_heads(y)), sums
