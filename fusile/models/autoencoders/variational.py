"""The variational autoencoder."""

from __future__ import annotations

import math

import numpy as np

import fusile as fs
from fusile.models.autoencoders.coder import Coder, Network
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import dtype_of, widened
from fusile.nn.module import Array
from fusile.nn.options import sizes_of
from fusile.nn.sequential import keys_for


class VAE(Coder):
    """loss = Σ error(decoder(z), x) + beta * Σ (μ² + σ² - 1 - log σ²) / 2, for z = μ + σ ε and standard normal ε.

    The sums are over one sample of x, which is (batch, ...), and the loss is their mean. It is the negative bound of
    "Auto-Encoding Variational Bayes", with the weight of "β-VAE".

    `latent` is the shape of one z: a width, or (channels, ...). The encoder gives μ and then log σ², as the two
    halves of axis 1, or as a pair.
    """

    latent: tuple[int, ...]
    beta: float

    def __init__(
        self,
        encoder: Network,
        decoder: Network,
        latent: int | tuple[int, ...],
        *,
        beta: float = 1.0,
        classes: int | None = None,
        likelihood: str = "gaussian",
    ) -> None:
        super().__init__(encoder, decoder, classes, likelihood)
        self.latent, self.beta = sizes_of("latent", latent), real("beta", beta)
        if not self.latent:
            raise bad_value("`latent` has no axes.", "pass the width of the code, or its shape.")
        self._require_widths(f"A `latent` of {latent}", 2 * self.latent[0], self.latent[0])

    def __call__(self, x: Array, labels: Array | None = None, key: Array | None = None) -> Array:
        """The reconstruction: from μ, or with a key from a draw of z."""
        return self._expected(self._passed(x, labels, key)[2])

    def encode(self, x: Array, labels: Array | None = None) -> tuple[Array, Array]:
        """μ and log σ², each of shape (batch, *latent)."""
        return self._posterior(x, labels, None)

    def decode(self, z: Array, labels: Array | None = None) -> Array:
        return self._expected(self._decoded(z, labels, None))

    def sample(self, count: int, labels: Array | None = None, *, key: Array) -> Array:
        """The decoded means of `count` standard normal codes. `labels` has one for each, or is one for all."""
        shape = whole("count", count, 0), *self.latent
        return self.decode(fs.random.normal(key, shape, dtype_of(self.decoder)), labels)

    def terms(self, x: Array, labels: Array | None = None, *, key: Array) -> tuple[Array, Array]:
        """The two sums of the loss, with no `beta`: the error, and the divergence from the prior."""
        mean, log_variance, output = self._passed(x, labels, key)
        mean, log_variance = widened(mean)[0], widened(log_variance)[0]
        divergence = 0.5 * np.mean(mean**2 + np.expm1(log_variance) - log_variance)
        return self._error(output, x) * math.prod(x.shape[1:]), divergence * math.prod(self.latent)

    def loss(self, x: Array, labels: Array | None = None, *, key: Array) -> Array:
        error, divergence = self.terms(x, labels, key=key)
        return error + self.beta * divergence

    def _posterior(self, x: Array, labels: Array | None, key: Array | None) -> tuple[Array, Array]:
        found, (channels, *rest) = self._encoded(x, labels, key), self.latent
        if isinstance(found, tuple | list):
            if [part.shape[1:] for part in found] == [self.latent] * 2:
                return found[0], found[1]
        elif found.shape[1:] == (2 * channels, *rest):
            return found[:, :channels], found[:, channels:]
        shapes = " and ".join(str(part.shape[1:]) for part in fs.tree.leaves(found))
        cause = f"has a `latent` of {self.latent}, but its `encoder` gives {shapes} for each sample."
        raise layer_error(self, cause, f"give the means and then the log-variances, as {(2 * channels, *rest)}.")

    def _passed(self, x: Array, labels: Array | None, key: Array | None) -> tuple[Array, Array, Array]:
        encoding, drawing, decoding = keys_for(key, 3)
        mean, log_variance = self._posterior(x, labels, encoding)
        z = mean if key is None else mean + np.exp(log_variance / 2) * fs.random.normal(drawing, mean.shape, mean.dtype)
        return mean, log_variance, self._decoded(z, labels, decoding)
