"""What the causal language models share: their calls, their cache, and attention over it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.architecture import Architecture
from fusile.models.inputs import flags, integers, require_room, unpacked
from fusile.models.weights import Weights, tied_head
from fusile.nn.checks import broadcasts_to, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array, assembled
from fusile.nn.sequential import keys_for


class Cache(nn.Module):
    """Each layer's keys and values, of shape (batch, kv_heads, capacity, features). `length` positions are filled."""

    buffers = ("keys", "values", "length")
    keys: tuple[Array, ...]
    values: tuple[Array, ...]
    length: Array

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[-2]


class Past(NamedTuple):
    """What one layer's queries may look at besides the new positions, and which keys are padding."""

    cache: nn.KVCache | None
    mask: Array | None

    def attend(self, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, nn.KVCache | None]:
        """Causal attention of shape (batch, T, heads * features), and the cache with k and v added.

        q, k and v have the shape (batch, T, heads, features).
        """
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        cache, length = self.cache, None
        if cache is not None:
            cache = cache.append(k, v)
            k, v, length = (
                cache.keys.astype(q.dtype, copy=False),
                cache.values.astype(q.dtype, copy=False),
                cache.length,
            )
        y = nn.attention(q, k, v, mask=self.mask, causal=True, length=length, **options).swapaxes(1, 2)
        return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]), cache


class Layout(NamedTuple):
    """An architecture's name for the attribute that holds all but its head, and the names of that one's parts."""

    trunk: str
    embedding: str
    blocks: str
    norm: str


class LanguageModel(Architecture, init=False):
    """Maps tokens of shape (batch, T) to the logits of each next token, of shape (batch, T, vocabulary)."""

    _layout: ClassVar[Layout]
    lm_head: nn.Linear | NoHead | None
    """None where the head is tied to the embedding."""

    def __call__(
        self,
        tokens: Array,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        key: Array | None = None,
    ) -> Array:
        """`attention_mask` is 0 at padding, and `position_ids` counts from 0 unless given. A key turns dropout on."""
        return self.head(self.hidden(tokens, attention_mask=attention_mask, position_ids=position_ids, key=key)[0])

    def decode(
        self, tokens: Array, cache: Cache, *, attention_mask: Array | None = None, position_ids: Array | None = None
    ) -> tuple[Array, Cache]:
        """The logits for tokens that follow those in `cache`, and the cache with them added."""
        self._require_cache(cache)
        states, cache = self.hidden(tokens, cache, attention_mask=attention_mask, position_ids=position_ids)
        return self.head(states), cache

    def hidden(
        self,
        tokens: Array,
        cache: Cache | None = None,
        *,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        """The states that `head` takes, of shape (batch, T, width), and the new cache or None.

        With a cache, `attention_mask` covers the cached positions and the new ones, and may go on to its capacity.
        """
        tokens, attention_mask, position_ids = unpacked(
            tokens, attention_mask=attention_mask, position_ids=position_ids
        )
        tokens = integers("tokens", tokens)
        if cache is not None:
            self._require_cache(cache)
        start = 0 if cache is None else cache.length
        end = np.asarray(start + tokens.shape[1])
        require_room(end, self.context_length)
        positions = start + np.arange(tokens.shape[1])[None]
        if position_ids is not None:
            positions = self._positions(position_ids, tokens)
        mask = None if attention_mask is None else _key_mask(attention_mask, tokens, cache, end)

        if cache is None:
            return self._states(tokens, positions, [Past(None, mask)] * self._cache_shape[0], key)[0], None
        # The layers share one length, so that what follows from it is computed once.
        held = [assembled(nn.KVCache, keys=k, values=v, length=start) for k, v in zip(cache.keys, cache.values)]
        states, held = self._states(tokens, positions, [Past(own, mask) for own in held], key)
        return states, Cache(tuple(own.keys for own in held), tuple(own.values for own in held), end)

    def head(self, states: Array) -> Array:
        """Logits of shape (..., vocabulary), for states of shape (..., width)."""
        if self.lm_head is None:
            return tied_head(self._embedding)(states)
        return self.lm_head(states)

    def new_cache(self, capacity: int, batch: int = 1, dtype: Any = None) -> Cache:
        """An empty cache with room for `capacity` tokens of each sequence. Its dtype is that of the states."""
        layers, heads, features = self._cache_shape
        shape = whole("batch", batch, 0), heads, whole("capacity", capacity), features
        dtype = self._dtype if dtype is None else float_dtype(dtype)
        keys, values = (tuple(np.zeros(shape, dtype) for _ in range(layers)) for _ in range(2))
        return Cache(keys, values, np.zeros((), np.int64))

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""
        raise NotImplementedError

    @property
    def _cache_shape(self) -> tuple[int, int, int]:
        """The numbers of layers, of key heads, and of features in a head."""
        raise NotImplementedError

    def _embed(self, tokens: Array, positions: Array, key: Array | None = None) -> tuple[Any, ...]:
        """The first states, and then what every block takes after them. Each array's shape starts with (batch, T)."""
        raise NotImplementedError

    def _take_head(self, weights: Weights, prefix: str, width: int) -> None:
        """A head that the file holds with other values than the embedding's is kept, whatever the config says."""
        embedding = f"{prefix}{self._layout.embedding}.weight"
        is_tied = self.config.tie_word_embeddings and weights.tie(embedding, "lm_head.weight")
        self.lm_head = None if is_tied else weights.linear("lm_head", width, self.config.vocab_size, bias=False)
        self.config = nn.replace(self.config, tie_word_embeddings=is_tied)

    @property
    def _trunk(self) -> Any:
        return getattr(self, self._layout.trunk)

    @property
    def _embedding(self) -> nn.Embedding:
        return getattr(self._trunk, self._layout.embedding)

    @property
    def _blocks(self) -> tuple[Any, ...]:
        return getattr(self._trunk, self._layout.blocks)

    @property
    def _norm(self) -> Any:
        """The layer from the last block's states to those that `head` takes."""
        return getattr(self._trunk, self._layout.norm)

    @property
    def _dtype(self) -> np.dtype:
        """That of the states: the weights' own, but no narrower than float32."""
        return np.promote_types(self._norm.weight.dtype, np.float32)

    def _without_blocks(self) -> LanguageModel:
        """A copy for the programs that run only its two ends, whose calls then have few weights to check."""
        trunk = nn.replace(self._trunk, None, **{self._layout.blocks: ()})
        return nn.replace(self, None, **{self._layout.trunk: trunk})

    def _states(self, tokens: Array, positions: Array, pasts: list[Past], key: Array | None) -> tuple[Array, list[Any]]:
        """The last states, and what `Past.attend` made of each layer's cache."""
        first, *keys = keys_for(key, 1 + len(pasts))
        (x, *shared), caches = self._embed(tokens, positions, first), []
        for block, past, own in zip(self._blocks, pasts, keys):
            x, cache = block(x, *shared, past, own)
            caches.append(cache)
        return self._norm(x), caches

    def _positions(self, position_ids: Array, tokens: Array) -> Array:
        positions, last = integers("position_ids", position_ids), self.context_length - 1
        if positions.shape[1] != tokens.shape[1] or not broadcasts_to(positions.shape, tokens.shape):
            raise bad_value(f"`position_ids` has the shape {positions.shape}, but the tokens have {tokens.shape}.")
        cause = f"`position_ids` must be from 0 to {last}, but one is {{}}."
        fs.require((positions >= 0) & (positions <= last), cause, positions)
        return positions

    def _require_cache(self, cache: Any) -> None:
        fix = "make one with model.new_cache(capacity, batch)."
        if not isinstance(cache, Cache):
            raise bad_type(f"The model decodes with a cache, but was given a {type(cache).__name__}.", fix)
        if len(cache.keys) != self._cache_shape[0]:
            raise bad_value(f"The model has {self._cache_shape[0]} layers, but the cache {len(cache.keys)}.", fix)


class NoHead(nn.Module):
    """Stands where a head of its own would, in a model that was saved without one."""

    def __call__(self, states: Array) -> Array:
        cause = "This model was saved without its head, `lm_head.weight`, so it gives no logits."
        raise bad_value(cause, "take its states from model.hidden(tokens), or load one that was saved with a head.")


def bare(build: Callable[..., LanguageModel]) -> Callable[..., LanguageModel]:
    """`build`, for a file of only the trunk, as a model for embeddings is. A head that is tied still works."""

    def built(config: Any, weights: Weights) -> LanguageModel:
        if config.tie_word_embeddings or "lm_head.weight" in weights:
            return build(config, weights)
        return nn.replace(build(nn.replace(config, tie_word_embeddings=True), weights), config=config, lm_head=NoHead())

    return built


def _key_mask(attention_mask: Array, tokens: Array, cache: Cache | None, end: Array) -> Array:
    """Which keys are real tokens, in the shape (batch, 1, 1, keys)."""
    mask = flags(attention_mask)
    batch, keys = tokens.shape[0], tokens.shape[1] if cache is None else cache.capacity
    if mask.ndim != 2 or mask.shape[0] != batch or (mask.shape[1] != keys if cache is None else mask.shape[1] > keys):
        wanted = f"{tokens.shape}" if cache is None else f"({batch}, positions), with at most {keys} positions"
        raise bad_value(f"`attention_mask` must have the shape {wanted}, but has {mask.shape}.")
    if cache is not None:
        fs.require(end <= mask.shape[1], "`attention_mask` must cover the cached and the new tokens, {} in all.", end)
        mask = np.pad(mask, ((0, 0), (0, keys - mask.shape[1])))
    return mask[:, None, None, :]
