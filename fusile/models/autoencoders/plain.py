"""The plain autoencoder, and its denoising and sparse forms."""

from __future__ import annotations

import numpy as np

import fusile as fs
from fusile.models.autoencoders.coder import Coder, Network
from fusile.models.widths import width
from fusile.nn.checks import real
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.sequential import keys_for


class Autoencoder(Coder):
    """loss = error(decoder(z), x) + sparsity * penalty(z), for the code z = encoder(corrupt(x)) and x of (batch, ...).

    With `noise` or `masking` it is that of "Extracting and Composing Robust Features with Denoising Autoencoders".
    The penalty is the mean of |z|. With `activity`, it is that of Ng's notes "Sparse autoencoder": the mean over the
    units of KL(activity ‖ the unit's mean over the batch), for codes from 0 to 1.
    """

    noise: float
    masking: float
    sparsity: float
    activity: float | None

    def __init__(
        self,
        encoder: Network,
        decoder: Network,
        *,
        noise: float = 0.0,
        masking: float = 0.0,
        sparsity: float = 0.0,
        activity: float | None = None,
        classes: int | None = None,
        likelihood: str = "gaussian",
    ) -> None:
        super().__init__(encoder, decoder, classes, likelihood)
        self.noise, self.masking = real("noise", noise), real("masking", masking, 0, 1)
        self.sparsity = real("sparsity", sparsity)
        self.activity = None if activity is None else real("activity", activity, 0, 1)
        if self.activity in (0, 1):
            raise bad_value(f"`activity` must be above 0 and below 1, but is {activity}.")
        if self.activity is not None and not self.sparsity:
            raise bad_value("`activity` has no effect while `sparsity` is 0.", "give the penalty a weight: sparsity=1.")
        code = width(encoder, "outputs")
        self._require_widths(f"An `encoder` with {code} outputs", None, code)

    def __call__(self, x: Array, labels: Array | None = None, key: Array | None = None) -> Array:
        """The reconstruction. With a key, as in training, `x` is corrupted first."""
        return self._expected(self._passed(x, labels, key)[1])

    def encode(self, x: Array, labels: Array | None = None) -> Array:
        return self._encoded(x, labels, None)

    def decode(self, z: Array, labels: Array | None = None) -> Array:
        return self._expected(self._decoded(z, labels, None))

    def corrupt(self, x: Array, *, key: Array) -> Array:
        """`x` plus normal noise of deviation `noise`, and then with each element 0 with the probability `masking`."""
        (x, dtype), (first, second) = widened(x), fs.random.split(key)
        if self.noise:
            x = x + self.noise * fs.random.normal(first, x.shape, x.dtype)
        if self.masking:
            x = np.where(fs.random.bernoulli(second, self.masking, x.shape), 0, x)
        return narrowed(x, dtype)

    def loss(self, x: Array, labels: Array | None = None, *, key: Array) -> Array:
        z, output = self._passed(x, labels, key)
        error = self._error(output, x)
        return error + self.sparsity * self._penalty(widened(z)[0]) if self.sparsity else error

    def _passed(self, x: Array, labels: Array | None, key: Array | None) -> tuple[Array, Array]:
        corrupting, encoding, decoding = keys_for(key, 3)
        if key is not None and (self.noise or self.masking):
            x = self.corrupt(x, key=corrupting)
        z = self._encoded(x, labels, encoding)
        return z, self._decoded(z, labels, decoding)

    def _penalty(self, z: Array) -> Array:
        if self.activity is None:
            return np.mean(np.abs(z))
        message = "`activity` needs codes from 0 to 1.\nFix: end the encoder with fs.nn.sigmoid."
        fs.require(~((z < 0) | (z > 1)), message)
        # A sigmoid rounds to exactly 0 or 1, where the divergence is infinite.
        wanted, found = self.activity, np.clip(z.mean(axis=0), 1e-7, 1 - 1e-7)
        return np.mean(wanted * np.log(wanted / found) + (1 - wanted) * np.log((1 - wanted) / (1 - found)))
