"""Choosing the next token from its logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array

_FLOAT32 = np.finfo(np.float32)
_INT32 = np.iinfo(np.int32)


class Sampling(NamedTuple):
    """Each setting is an array with no axes, so one program serves all their values."""

    temperature: Array
    top_k: Array
    top_p: Array
    repetition_penalty: Array

    @classmethod
    def of(cls, temperature: Any = 0, top_k: Any = None, top_p: Any = None, repetition_penalty: Any = 1) -> Sampling:
        temperature, penalty = real("temperature", temperature), real("repetition_penalty", repetition_penalty)
        if not penalty:
            raise bad_value("`repetition_penalty` must be above 0.", "pass 1 for no penalty.")
        top_k = 0 if top_k is None else whole("top_k", top_k, 0)
        top_p = 1 if top_p is None else real("top_p", top_p, 0, 1)
        return cls(
            _divisor(temperature) if temperature else np.zeros((), np.float32),
            np.array(min(top_k or _INT32.max, _INT32.max), np.int32),
            np.array(top_p, np.float32),
            _divisor(penalty),
        )


def _divisor(number: float) -> Array:
    return np.array(min(max(number, float(_FLOAT32.tiny)), float(_FLOAT32.max)), np.float32)


def choose(logits: Array, seen: Array, chance: Array, sampling: Sampling) -> Array:
    """A token for each row of `logits`, of shape (batch, vocabulary).

    `seen` marks the tokens that the penalty lowers, and `chance` has a number in [0, 1) for each row.
    """
    penalty = sampling.repetition_penalty
    logits = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
    cause = "The model's logits are not finite.\nFix: check its weights for NaNs and infinities."
    fs.require(np.isfinite(logits.max(axis=-1)), cause)
    return fs.cond(
        sampling.temperature > 0,
        lambda: _draw(weights_of(logits, sampling), chance),
        lambda: np.argmax(logits, axis=-1),
    )


def weights_of(logits: Array, sampling: Sampling) -> Array:
    """Numbers in proportion to each token's probability, after the temperature, then top-k, and then top-p."""
    logits = logits.astype(np.float32)
    weights, ranks = np.exp((logits - logits.max(axis=-1, keepdims=True)) / sampling.temperature), _ordered(logits)

    def top_k(weights: Array) -> Array:
        return np.where(ranks >= _cutoff(ranks, np.float32(1), sampling.top_k.astype(np.float32)), weights, 0)

    def top_p(weights: Array) -> Array:
        needed = np.maximum(sampling.top_p * weights.sum(axis=-1, keepdims=True), _FLOAT32.tiny)
        return np.where(ranks >= _cutoff(ranks, weights, needed), weights, 0)

    weights = fs.cond(sampling.top_k < logits.shape[-1], top_k, lambda weights: weights, weights)
    return fs.cond(sampling.top_p < 1, top_p, lambda weights: weights, weights)


def _ordered(x: Array) -> Array:
    """Integers in the order of these float32s."""
    bits = x.view(np.int32)
    return np.where(bits < 0, -(bits & _INT32.max), bits)


def _cutoff(ranks: Array, worth: Array, needed: Array) -> Array:
    """For each row, the highest rank such that the tokens at or above it are together worth what is `needed`.

    Halving the range of ranks takes 32 quick passes over a row, and a fraction of the time that sorting it would.
    """

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, step = bounds
        reached = np.where(ranks >= (low + step).astype(np.int32), worth, 0).sum(axis=-1, keepdims=True)
        return np.where(reached >= needed, low + step, low), step // 2

    lowest = np.full((len(ranks), 1), _INT32.min, np.int64)
    return fs.fori_loop(0, 32, halve, (lowest, np.int64(2**31)))[0].astype(np.int32)


def _draw(weights: Array, chance: Array) -> Array:
    """The first token whose running sum passes the share `chance` of the whole. One of weight 0 never does."""
    sums = np.cumsum(weights, axis=-1, dtype=np.float64)
    return np.argmax((sums > chance[:, None] * sums[:, -1:]) & (weights > 0), axis=-1)
