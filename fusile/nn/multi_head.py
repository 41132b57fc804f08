"""The attention layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.nn.attention import attention
from fusile.nn.caches import KVCache
from fusile.nn.checks import broadcast_together, layer_error, real, whole
from fusile.nn.errors import bad_value
from fusile.nn.heads import (
    context_for,
    groups_of,
    merge_heads,
    positions_of,
    projections,
    require_causal,
    require_clear_mask,
    split_heads,
    width_of_heads,
)
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import sizes_of
from fusile.nn.rotary import rotary


class MultiHeadAttention(Module):
    """y = out_proj(attention(q_proj(x), k_proj(context), v_proj(context))), for x of shape (..., T, width).

    The context is x itself unless given. Each projection is a `Linear`, whose features are split into heads of
    `head_width`, which is width / heads unless given. If `rotary`, queries and keys are turned by their positions.
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: Linear
    heads: int
    kv_heads: int
    head_width: int
    causal: bool
    window: int | None
    rotary: bool
    rotary_base: float
    dropout: float

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_width: int | None = None,
        context_width: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rotary: bool = False,
        rotary_base: float = 10000,
        bias: bool = True,
        dropout: float = 0.0,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        width, heads = whole("width", width), whole("heads", heads)
        kv_heads, size = groups_of(heads, "kv_heads", kv_heads), width_of_heads(width, heads, head_width)
        if rotary not in (False, True):
            raise bad_value(f"`rotary` must be True or False, but is {rotary!r}.", "pass a base as `rotary_base`.")
        if rotary and size % 2:
            raise bad_value(f"`rotary` needs heads of an even width, but theirs is {size}.")
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = projections(
            width, context_width, heads * size, kv_heads * size, bias=bias, dtype=dtype, key=key
        )
        self.heads, self.kv_heads, self.head_width = heads, kv_heads, size
        self.causal, self.window = bool(causal), None if window is None else whole("window", window)
        self.rotary, self.rotary_base = bool(rotary), real("rotary_base", rotary_base, 1)
        self.dropout = real("dropout", dropout, 0, 1)

    def __call__(
        self,
        x: Array,
        context: Array | None = None,
        *,
        mask: Array | None = None,
        positions: Array | None = None,
        key: Array | None = None,
    ) -> Array:
        """`context` has the shape (..., S, context_width), and `positions`, for `rotary`, the shape (..., T)."""
        source = context_for(self, x, context)
        if context is not None and self.rotary:
            raise layer_error(self, "has rotary positions, so it takes no context.", "build it with rotary=False.")
        q, k, v = self._project(x, source, positions, 0)
        return self._attend(x, q, k, v, mask, dropout=self.dropout, key=key)

    def new_cache(self, capacity: int, batch: int | Sequence[int] = (), dtype: Any = None) -> KVCache:
        """An empty cache for `decode`, for inputs of shape (*batch, T, width). Its dtype is that of the weights."""
        shape = *sizes_of("batch", batch, 0), self.kv_heads, whole("capacity", capacity), self.head_width
        return KVCache(shape, self.k_proj.weight.dtype if dtype is None else dtype)

    def decode(
        self, x: Array, cache: KVCache, *, mask: Array | None = None, positions: Array | None = None
    ) -> tuple[Array, KVCache]:
        """The output for the next T positions of a sequence whose start is in `cache`, and the cache with them added.

        The last axis of `mask` runs over the cache's whole capacity.
        """
        require_causal(self)
        if not isinstance(cache, KVCache):
            cause = f"decodes with a KVCache, but was given a {type(cache).__name__}."
            raise layer_error(self, cause, "make one with layer.new_cache(capacity, batch).")
        q, k, v = self._project(x, x, positions, cache.length)
        cache = cache.append(k, v)
        keys, values = (held.astype(q.dtype, copy=False) for held in (cache.keys, cache.values))
        return self._attend(x, q, keys, values, mask, length=cache.length), cache

    def _project(self, x: Array, context: Array, positions: Any, start: Any) -> tuple[Array, Array, Array]:
        q = split_heads(self, self.q_proj(x), self.heads)
        k, v = (split_heads(self, project(context), self.kv_heads) for project in (self.k_proj, self.v_proj))
        if not broadcast_together(x.shape[:-2], context.shape[:-2]):
            raise layer_error(self, f"cannot match the batch of its input {x.shape} with the context {context.shape}.")
        if not self.rotary:
            if positions is not None:
                raise layer_error(self, "has no use for `positions`.", "build it with rotary=True.")
            return q, k, v
        positions = positions_of(self, x, positions, start)
        return rotary(q, positions, self.rotary_base), rotary(k, positions, self.rotary_base), v

    def _attend(self, x: Array, q: Array, k: Array, v: Array, mask: Array | None, **options: Any) -> Array:
        require_clear_mask(self, mask, q, k)
        return self._output(x, attention(q, k, v, mask=mask, causal=self.causal, window=self.window, **options))

    def _output(self, x: Array, y: Array) -> Array:
        """The layer's result for the input x, from that of its heads."""
        return self.out_proj(merge_heads(y))
