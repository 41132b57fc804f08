"""Keras's affine layer, which a graph sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusile.nn import activations, init
from fusile.nn.calling import call
from fusile.nn.checks import layer_error, require_axis, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, float_dtype, product
from fusile.nn.module import Array, Module
from fusile.nn.paths import replace

_NAMES = "elu", "gelu", "leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "softplus", "tanh"
_ACTIVATIONS = {"linear": None, "swish": activations.silu} | {name: getattr(activations, name) for name in _NAMES}


class Dense(Module):
    """y = activation(x @ kernel + bias), for x of shape (..., in_features) and kernel of shape (in_features, units).

    The kernel starts Glorot-uniform, and the bias at zero. With no `in_features` and `key` it has no arrays until a
    graph is built with it.
    """

    kernel: Array | None
    bias: Array | None
    units: int
    activation: Callable[[Array], Array] | None

    def __init__(
        self,
        units: int,
        activation: Callable[[Array], Array] | str | None = None,
        *,
        use_bias: bool = True,
        in_features: int | None = None,
        dtype: Any = np.float32,
        key: Array | None = None,
    ) -> None:
        self.kernel = self.bias = None
        self.units, self.activation = whole("units", units), _activation(activation)
        self._use_bias, self._dtype = bool(use_bias), float_dtype(dtype)
        if (in_features is None) != (key is None):
            raise bad_value("Dense takes `in_features` and `key` together.", "pass both, or neither for a graph.")
        if in_features is not None:
            self.kernel, self.bias = self._drawn(whole("in_features", in_features), key)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        if self.kernel is None:
            fix = "make it a layer of its own in a GraphBuilder, or pass `in_features` and `key`."
            raise layer_error(self, "has no size yet.", fix)
        require_axis(self, x, -1, self.kernel.shape[0], "features")
        y = product(as_array("x", x), self.kernel)
        y = y if self.bias is None else y + self.bias
        return y if self.activation is None else call(self.activation, y, key=key)

    def _sized(self, shape: tuple[int | None, ...], key: Array) -> Dense:
        if not shape or not shape[-1]:
            raise layer_error(self, f"takes its size from the last axis, which must be fixed and not 0 in {shape}.")
        kernel, bias = self._drawn(shape[-1], key)
        return replace(self, kernel=kernel, bias=bias)

    def _drawn(self, in_features: int, key: Array) -> tuple[Array, Array | None]:
        kernel = init.xavier_uniform(key, (in_features, self.units), dtype=self._dtype)
        return kernel, np.zeros(self.units, self._dtype) if self._use_bias else None


def weight_name(layer: Any) -> str:
    """Of the array that any affine layer multiplies by."""
    return "kernel" if isinstance(layer, Dense) else "weight"


def _activation(given: Any) -> Any:
    if isinstance(given, str):
        if given not in _ACTIVATIONS:
            fix = f"pass a function, or one of {', '.join(sorted(_ACTIVATIONS))}."
            raise bad_value(f"There is no `activation` named {given!r}.", fix)
        return _ACTIVATIONS[given]
    if given is not None and (not callable(given) or isinstance(given, type)):
        raise bad_type(f"`activation` must be a function, a name or None, but is {given!r}.")
    return given
