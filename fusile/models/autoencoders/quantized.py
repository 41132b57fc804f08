"""The autoencoder whose code is integers."""

from __future__ import annotations

from fusile.models.autoencoders.coder import Coder, Network
from fusile.nn.calling import call
from fusile.nn.codebook import VectorQuantizer
from fusile.nn.errors import bad_type
from fusile.nn.module import Array
from fusile.nn.sequential import keys_for


class VQVAE(Coder):
    """loss = error(decoder(e), x) + the quantizer's loss, where e is the codebook's nearest vector to encoder(x).

    The encoder gives (batch, embedding_dim, ...), so there is a code for each sample, or for each place in it. The
    paper is "Neural Discrete Representation Learning".
    """

    quantizer: VectorQuantizer

    def __init__(
        self,
        encoder: Network,
        decoder: Network,
        quantizer: VectorQuantizer,
        *,
        classes: int | None = None,
        likelihood: str = "gaussian",
    ) -> None:
        super().__init__(encoder, decoder, classes, likelihood)
        if not isinstance(quantizer, VectorQuantizer):
            raise bad_type(f"`quantizer` is {quantizer!r}.", "pass an fs.nn.VectorQuantizer.")
        self.quantizer, size = quantizer, quantizer.codebook.shape[1]
        self._require_widths(f"An `embedding_dim` of {size}", size, size)

    def __call__(self, x: Array, labels: Array | None = None, key: Array | None = None) -> Array:
        """The reconstruction."""
        return self._expected(self._passed(x, labels, key)[0])

    def encode(self, x: Array, labels: Array | None = None) -> Array:
        """Integer codes, in the shape of the encoder's output without axis 1."""
        return self.quantizer.nearest(self._encoded(x, labels, None))

    def decode(self, codes: Array, labels: Array | None = None) -> Array:
        return self._expected(self._decoded(self.quantizer.lookup(codes), labels, None))

    def loss(self, x: Array, labels: Array | None = None, *, key: Array) -> Array:
        output, distance = self._passed(x, labels, key)
        return self._error(output, x) + distance

    def _passed(self, x: Array, labels: Array | None, key: Array | None) -> tuple[Array, Array]:
        encoding, quantizing, decoding = keys_for(key, 3)
        vectors, _, distance = call(self.quantizer, self._encoded(x, labels, encoding), key=quantizing)
        return self._decoded(vectors, labels, decoding), distance
