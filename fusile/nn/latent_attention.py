"""Multi-head latent attention, and its grouped forms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.attention import attention
from fusile.nn.caches import LatentCache
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import float_dtype, product
from fusile.nn.heads import (
    groups_of,
    merge_heads,
    positions_of,
    require_causal,
    require_clear_mask,
    split_heads,
    width_of_heads,
)
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.normalization import RMSNorm
from fusile.nn.options import sizes_of
from fusile.nn.rotary import rotary


class MultiHeadLatentAttention(Module):
    """Attention whose keys and values come from a latent of `rank` features, for x of shape (..., T, width).

        c, r = kv_a_proj_with_mqa(x)
        k, v = kv_b_proj(kv_a_layernorm(c))
        q, p = q_proj(x), or with a `q_rank` q_b_proj(q_a_layernorm(q_a_proj(x)))
        y = o_proj(attention([q, rotary(p)], [k, rotary(r)], v))

    From "DeepSeek-V2", with the names of its arrays. r has `rotary_width` features, which all heads share. With fewer
    `kv_heads`, each group of heads has one up-projection of the latent. With several `latents`, each group of those has
    a latent of its own, as in "Hardware-Efficient Attention for Fast Decoding".
    """

    q_proj: Linear | None
    q_a_proj: Linear | None
    q_a_layernorm: RMSNorm | None
    q_b_proj: Linear | None
    kv_a_proj_with_mqa: Linear
    kv_a_layernorm: RMSNorm
    kv_b_proj: Linear
    o_proj: Linear
    heads: int
    kv_heads: int
    latents: int
    rank: int
    head_width: int
    rotary_width: int
    rotary_base: float
    causal: bool
    dropout: float

    def __init__(
        self,
        width: int,
        heads: int,
        rank: int,
        *,
        kv_heads: int | None = None,
        latents: int = 1,
        q_rank: int | None = None,
        head_width: int | None = None,
        value_width: int | None = None,
        rotary_width: int = 0,
        rotary_base: float = 10000,
        causal: bool = False,
        dropout: float = 0.0,
        eps: float = 1e-6,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        width, heads = whole("width", width), whole("heads", heads)
        self.heads, self.kv_heads = heads, groups_of(heads, "kv_heads", kv_heads)
        self.rank, self.latents = _rank("rank", rank, width), whole("latents", latents)
        if self.kv_heads % latents:
            raise bad_value(f"`latents` must divide the {self.kv_heads} heads of the keys, but is {latents}.")
        self.head_width = size = width_of_heads(width, heads, head_width)
        values = size if value_width is None else whole("value_width", value_width)
        self.rotary_width, self.rotary_base = (
            whole("rotary_width", rotary_width, 0),
            real("rotary_base", rotary_base, 1),
        )
        if rotary_width % 2:
            raise bad_value(f"`rotary_width` must be even, but is {rotary_width}.")
        self.causal, self.dropout = bool(causal), real("dropout", dropout, 0, 1)
        keys = iter(fs.random.split(key, 5))

        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, bias=False, dtype=dtype, key=next(keys))

        self.q_proj = self.q_a_proj = self.q_a_layernorm = self.q_b_proj = None
        if q_rank is None:
            self.q_proj = linear(width, heads * (size + rotary_width))
        else:
            self.q_a_proj = linear(width, _rank("q_rank", q_rank, width))
            self.q_a_layernorm = RMSNorm(q_rank, eps, dtype=dtype)
            self.q_b_proj = linear(q_rank, heads * (size + rotary_width))
        self.kv_a_proj_with_mqa = linear(width, latents * rank + rotary_width)
        self.kv_a_layernorm = RMSNorm(rank, eps, dtype=dtype)
        self.kv_b_proj = linear(rank, self.kv_heads * (size + values))
        self.o_proj = linear(heads * values, width)

    def __call__(
        self, x: Array, key: Array | None = None, *, mask: Array | None = None, positions: Array | None = None
    ) -> Array:
        """`mask` and `positions` are as for `MultiHeadAttention`."""
        q, p, c, r = self._project(x, positions, 0)
        up = self._up().reshape(self.latents, self.kv_heads // self.latents, self.rank, -1)
        expanded = product(c[..., None, :, :], up)
        expanded = expanded.reshape(*x.shape[:-2], self.kv_heads, *expanded.shape[-2:])
        k, v = np.split(expanded, [self.head_width], axis=-1)
        y = self._attend(_joined(q, p), _joined(k, r), v, mask, dropout=self.dropout, key=key)
        return self.o_proj(merge_heads(y))

    def new_cache(self, capacity: int, batch: int | Sequence[int] = (), dtype: Any = None) -> LatentCache:
        """An empty cache for `decode`, for inputs of shape (*batch, T, width). Its dtype is that of the weights."""
        shape = *sizes_of("batch", batch, 0), self.latents, whole("capacity", capacity), self.rank + self.rotary_width
        dtype = float_dtype(self.kv_b_proj.weight.dtype if dtype is None else dtype)
        return LatentCache(np.zeros(shape, dtype), np.zeros((), np.int64))

    def decode(
        self, x: Array, cache: LatentCache, *, mask: Array | None = None, positions: Array | None = None
    ) -> tuple[Array, LatentCache]:
        """As `MultiHeadAttention.decode`, but no key or value is ever made.

        q @ (c @ up).T is (q @ up.T) @ c.T, and the values regroup likewise, so the heads attend to the latents.
        """
        require_causal(self)
        if not isinstance(cache, LatentCache):
            cause = f"decodes with a LatentCache, but was given a {type(cache).__name__}."
            raise layer_error(self, cause, "make one with layer.new_cache(capacity, batch).")
        q, p, c, r = self._project(x, positions, cache.length)
        cache = cache.append(_joined(c, r))
        held = cache.latents.astype(q.dtype, copy=False)
        to_keys, to_values = np.split(self._up(), [self.head_width], axis=-1)
        y = self._attend(_joined(_by_group(q, to_keys.mT), p), held, held[..., : self.rank], mask, length=cache.length)
        return self.o_proj(merge_heads(_by_group(y, to_values))), cache

    def _project(self, x: Array, positions: Any, start: Any) -> tuple[Array, Array, Array, Array]:
        """q, p, c and r, each with an axis for its heads."""
        queries = x
        for layer in (self.q_proj, self.q_a_proj, self.q_a_layernorm, self.q_b_proj):
            queries = queries if layer is None else layer(queries)
        q, p = np.split(split_heads(self, queries, self.heads), [self.head_width], axis=-1)
        c, r = np.split(self.kv_a_proj_with_mqa(x), [self.latents * self.rank], axis=-1)
        c, r = self.kv_a_layernorm(split_heads(self, c, self.latents)), r[..., None, :, :]
        if self.rotary_width:
            positions = positions_of(self, x, positions, start)
            p, r = (rotary(part, positions, self.rotary_base, interleaved=True) for part in (p, r))
        elif positions is not None:
            raise layer_error(self, "has no use for `positions`.", "build it with a `rotary_width`.")
        return q, p, c, r

    def _up(self) -> Array:
        """The up-projections, of shape (kv_heads, rank, head_width + value_width)."""
        return split_heads(self, self.kv_b_proj.weight.T, self.kv_heads)

    def _attend(self, q: Array, k: Array, v: Array, mask: Array | None, **options: Any) -> Array:
        require_clear_mask(self, mask, q, k)
        scale = 1 / math.sqrt(self.head_width + self.rotary_width)
        return attention(q, k, v, mask=mask, causal=self.causal, scale=scale, **options)


def _rank(name: str, rank: int, width: int) -> int:
    if whole(name, rank) > width:
        raise bad_value(f"`{name}` must be at most width={width}, but is {rank}.")
    return int(rank)


def _joined(x: Array, turned: Array) -> Array:
    """The features of each head of x, and then the rotary ones."""
    return np.concatenate([x, np.broadcast_to(turned, (*x.shape[:-1], turned.shape[-1]))], axis=-1)


def _by_group(x: Array, matrices: Array) -> Array:
    """Each head of x, of shape (..., heads, T, a), times its group's matrix. Those have the shape (groups, a, b)."""
    *batch, heads, length, _ = x.shape
    groups, inputs, outputs = matrices.shape
    y = product(x.reshape(*batch, groups, heads // groups, length, inputs), matrices[:, None])
    return y.reshape(*batch, heads, length, outputs)
