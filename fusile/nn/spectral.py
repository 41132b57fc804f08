"""Normalising a layer's weight by its greatest singular value."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.calling import apply, call
from fusile.nn.checks import whole
from fusile.nn.errors import bad_type
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array, Module
from fusile.nn.options import axis_of, positive
from fusile.nn.paths import is_float, is_layer, replace

_FIRST_ITERATIONS = 15


class SpectralNorm(Module):
    """`layer` with weight / (u @ W @ v) for its weight, where W is the weight as a matrix with `axis` for its rows.

    `u` and `v` estimate the first singular vectors of W. A training pass first improves them by power iteration.
    """

    buffers = ("u", "v")
    layer: Any
    u: Array
    v: Array
    n_power_iterations: int
    eps: float
    axis: int

    def __init__(
        self, layer: Any, n_power_iterations: int = 1, eps: float = 1e-12, *, axis: int = 0, key: Array
    ) -> None:
        weight: Array = getattr(layer, "weight", None)
        if not (is_layer(layer) and hasattr(weight, "shape") and is_float(weight)):
            raise bad_type(f"`layer` is a {type(layer).__name__}, which has no `weight` to normalise.")
        if isinstance(held := getattr(type(layer), "weight", None), property) and held.fset is None:
            raise bad_type(f"`layer` is a {type(layer).__name__}, whose `weight` is computed and cannot be replaced.")
        self.layer = layer
        self.n_power_iterations = whole("n_power_iterations", n_power_iterations)
        self.eps, self.axis = positive("eps", eps), axis_of(weight.shape, axis)
        matrix = self._matrix()
        draws = [fs.random.normal(own, size, matrix.dtype) for own, size in zip(fs.random.split(key), matrix.shape)]
        self.u, self.v = (draw / np.linalg.norm(draw) for draw in draws)
        self.u, self.v = self._iterated(_FIRST_ITERATIONS)

    def _matrix(self) -> Array:
        weight = np.moveaxis(widened(self.layer.weight)[0], self.axis, 0)
        return weight.reshape(len(weight), -1)

    def _iterated(self, count: int) -> tuple[Array, Array]:
        def direction(vector: Array, before: Array) -> Array:
            # A vector of zeros would stay so for good, whatever the weight became.
            length = np.linalg.norm(vector)
            return narrowed(np.where(length > self.eps, vector / np.maximum(length, self.eps), before), before.dtype)

        matrix, u, v = self._matrix(), self.u, self.v
        for _ in range(count):
            u = direction(matrix @ v, u)
            v = direction(u @ matrix, v)
        return fs.stop_gradient((u, v))

    def _normalised(self) -> Any:
        weight, dtype = widened(self.layer.weight)
        u, v = fs.stop_gradient((self.u, self.v))
        sigma = u @ (self._matrix() @ v)
        return replace(self.layer, weight=narrowed(weight / np.where(sigma == 0, 1, sigma), dtype))

    def __call__(self, *inputs: Any, key: Array | None = None, **options: Any) -> Any:
        return call(self._normalised(), *inputs, key=key, **options)

    def training_pass(self, *inputs: Any, key: Array | None = None, **options: Any) -> tuple[Any, SpectralNorm]:
        u, v = self._iterated(self.n_power_iterations)
        updated = replace(self, u=u, v=v)
        y, layer = apply(updated._normalised(), *inputs, key=key, **options)
        return y, replace(updated, layer=replace(layer, weight=self.layer.weight))
