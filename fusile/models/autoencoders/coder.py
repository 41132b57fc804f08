"""What all autoencoders share: an encoder, a decoder, labels for both, and the error of a reconstruction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusile import nn
from fusile.models.widths import require_width
from fusile.nn.calling import call
from fusile.nn.checks import layer_error, whole
from fusile.nn.floats import widened
from fusile.nn.module import Array, Module
from fusile.nn.options import choice, function_for

Network = Callable[..., Any]

_ERRORS: dict[str, Network] = {"gaussian": nn.mse, "laplace": nn.mae, "bernoulli": nn.binary_cross_entropy}


class Coder(Module):
    """With `classes`, both networks get the one-hot label appended to their input, on axis 1.

    `likelihood` chooses the error: squared for "gaussian", absolute for "laplace", and for "bernoulli" the
    cross-entropy of data from 0 to 1, whose logits the decoder gives.
    """

    encoder: Network
    decoder: Network
    classes: int | None
    likelihood: str

    def __init__(self, encoder: Network, decoder: Network, classes: int | None, likelihood: str) -> None:
        self.encoder, self.decoder = function_for("encoder", encoder), function_for("decoder", decoder)
        self.classes = None if classes is None else whole("classes", classes)
        self.likelihood = choice("likelihood", likelihood, *_ERRORS)

    def _encoded(self, x: Array, labels: Array | None, key: Array | None) -> Any:
        return call(self.encoder, nn.conditioned(x, labels, self.classes), key=key)

    def _decoded(self, z: Array, labels: Array | None, key: Array | None) -> Array:
        return call(self.decoder, nn.conditioned(z, labels, self.classes), key=key)

    def _expected(self, output: Array) -> Array:
        """The mean of the distribution that the decoder's output stands for."""
        return nn.sigmoid(output) if self.likelihood == "bernoulli" else output

    def _error(self, output: Array, x: Array) -> Array:
        """The mean over all elements, in 32 bits or more, since a VAE multiplies it by their number."""
        if output.shape != x.shape:
            cause = f"was given the shape {x.shape}, but its `decoder` gives the shape {output.shape}."
            raise layer_error(self, cause, "end the decoder with a layer or a reshape that gives the input's shape.")
        return _ERRORS[self.likelihood](widened(output)[0], x)

    def _require_widths(self, name: str, given: int | None, taken: int | None) -> None:
        """The encoder must give `given` channels, and the decoder take `taken` and the labels. `name` set both."""
        require_width(name, "encoder", self.encoder, "outputs", given)
        require_width(name, "decoder", self.decoder, "inputs", taken, self.classes)
