"""Rounding vectors to the nearest of a learned few."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn import init
from fusile.nn.checks import layer_error, real, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, float_dtype, narrowed, widened
from fusile.nn.module import Array, Module
from fusile.nn.paths import replace


class VectorQuantizer(Module):
    """(e, codes, loss) for z of shape (batch, embedding_dim, ...), where e = codebook[codes] is nearest to z.

    The gradient of e goes straight through to z. With sg for `stop_gradient`, as in "Neural Discrete Representation
    Learning", loss = mean((sg(z) - e)²) + commitment * mean((z - sg(e))²).

    With `decay` the first term is left out. Each training pass moves a code's vector to the running mean of those
    that chose it, and if it has a key, puts codes that have fallen out of use on random vectors of the batch.
    """

    buffers = ("running_mean", "running_share")
    weight: Array | None
    running_mean: Array | None
    running_share: Array | None
    """How often each code is chosen, where 1 is as often as any other."""
    commitment: float
    decay: float | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        commitment: float = 0.25,
        decay: float | None = None,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        count, size = whole("num_embeddings", num_embeddings), whole("embedding_dim", embedding_dim)
        self.commitment = real("commitment", commitment)
        self.decay = None if decay is None else real("decay", decay, 0, 1)
        if self.decay == 1:
            raise bad_value("`decay` must be below 1, or the codebook would never move.")
        start = init.uniform(key, (count, size), -1 / count, 1 / count, dtype=float_dtype(dtype))
        self.weight = self.running_mean = self.running_share = None
        if decay is None:
            self.weight = start
        else:
            self.running_mean = widened(start)[0]
            self.running_share = np.zeros(count, self.running_mean.dtype)

    @property
    def codebook(self) -> Array:
        """The vectors, of shape (num_embeddings, embedding_dim)."""
        return self.weight if self.decay is None else self.running_mean

    def nearest(self, z: Array) -> Array:
        """The codes, in the shape of `z` without axis 1."""
        require_axis(self, z, 1, self.codebook.shape[1], "channels")
        rows, book = fs.stop_gradient((np.moveaxis(widened(z, "z")[0], 1, -1), widened(self.codebook)[0]))
        # |z - e|² is |e|² - 2 z·e and a constant. Far from the origin those would cancel, so it moves among the codes.
        centre = book.mean(axis=0)
        rows, book = rows - centre, book - centre
        return np.argmin(np.sum(book * book, axis=1) - 2 * (rows @ book.T), axis=-1)

    def lookup(self, codes: Array) -> Array:
        """The vectors, of shape (batch, embedding_dim, ...), for codes of shape (batch, ...)."""
        codes, count = as_array("codes", codes), self.codebook.shape[0]
        if codes.dtype.kind not in "iu" or not codes.ndim:
            raise layer_error(self, f"takes a batch of integer codes, but was given {codes.dtype} of {codes.shape}.")
        fs.require((codes >= 0) & (codes < count), f"`codes` must be from 0 to {count - 1}, but one is {{}}.", codes)
        return self._vectors(codes)

    def __call__(self, x: Array, key: Array | None = None) -> tuple[Array, Array, Array]:
        codes, (z, dtype) = self.nearest(x), widened(x)
        e = self._vectors(codes).astype(z.dtype)
        loss = self.commitment * np.mean((z - fs.stop_gradient(e)) ** 2)
        if self.decay is None:
            loss = loss + np.mean((fs.stop_gradient(z) - e) ** 2)
        return narrowed(fs.stop_gradient(e) + (z - fs.stop_gradient(z)), dtype), codes, loss

    def training_pass(self, x: Array, key: Array | None = None) -> tuple[tuple[Array, Array, Array], VectorQuantizer]:
        output, book, decay = self(x), self.codebook, self.decay
        if decay is None:
            return output, self
        assert self.running_share is not None
        count, size = book.shape
        rows = np.moveaxis(fs.stop_gradient(x), 1, -1).reshape(-1, size).astype(book.dtype)
        chosen = (output[1].reshape(-1, 1) == np.arange(count)).astype(book.dtype)
        votes = chosen.sum(axis=0)
        vote = (1 - decay) * count / votes.sum()
        share = decay * self.running_share + vote * votes
        pull = vote * (chosen.T @ rows - votes[:, None] * book)
        mean = book + pull / np.where(share > 0, share, 1)[:, None]
        if key is not None:
            # A code that moves starts with enough of a share to be tried for a while.
            is_unused, places = share < 0.05, fs.random.randint(key, (count,), 0, rows.shape[0])
            mean, share = np.where(is_unused[:, None], rows[places], mean), np.where(is_unused, 0.1, share)
        return output, replace(self, running_mean=mean, running_share=share)

    def _vectors(self, codes: Array) -> Array:
        return np.moveaxis(np.take(self.codebook, codes, axis=0), -1, 1)
