"""Activations. Each keeps its input's float dtype, and computes in 32 bits or more."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, narrowed, widened
from fusile.nn.module import Array
from fusile.nn.options import axis_of, choice, finite, positive

_FAR = 10_000
"""This far from 0, every gate is exactly 0 or 1. Clipping to it keeps an infinity from meeting a zero."""


def relu(x: Array) -> Array:
    """max(0, x), with the slope 0 at 0."""
    # A tie's derivative goes to the first operand.
    return np.maximum(0, as_array("x", x))


def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x if x > 0, else negative_slope * x."""
    x, dtype = widened(x)
    with np.errstate(over="ignore"):
        return narrowed(np.where(x > 0, x, x * finite("negative_slope", negative_slope)), dtype)


def elu(x: Array, alpha: float = 1.0) -> Array:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    x, dtype = widened(x)
    return narrowed(np.where(x > 0, x, finite("alpha", alpha) * np.expm1(np.minimum(x, 0))), dtype)


def gelu(x: Array, approximate: str = "none") -> Array:
    """x * (1 + erf(x / sqrt(2))) / 2.

    With approximate="tanh", tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)) takes the place of erf.
    """
    x, dtype = widened(x)
    if choice("approximate", approximate, "none", "tanh") == "tanh":
        return narrowed(_tanh_gelu(x), dtype)
    x = np.maximum(x, -_FAR)
    return narrowed(0.5 * x * (1 + fs.erf(x * math.sqrt(0.5))), dtype)


def _tanh_gate(x: Array) -> tuple[Array, Array, Array]:
    """x clipped below, x clipped at both ends, and the gate."""
    x = np.maximum(x, -_FAR)
    near = np.minimum(x, _FAR)
    # (1 + tanh(z)) / 2 is sigmoid(2 z), which is cheaper and does not cancel.
    return x, near, _logistic(math.sqrt(8 / math.pi) * near * (1 + 0.044715 * near * near))


@fs.custom_jvp
def _tanh_gelu(x: Array) -> Array:
    x, _, gate = _tanh_gate(x)
    return x * gate


@_tanh_gelu.defjvp
def _tanh_gelu_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """As one factor, the slope is all that a backward pass has to keep."""
    x, near, gate = _tanh_gate(*primals)
    rise = math.sqrt(8 / math.pi) * near * (1 + 3 * 0.044715 * near * near)
    return x * gate, (gate + gate * (1 - gate) * rise) * tangents[0]


@fs.custom_jvp
def _logistic(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


@_logistic.defjvp
def _logistic_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The quotient's own derivative squares the result, which underflows long before the slope does."""
    y = _logistic(*primals)
    return y, y * (1 - y) * tangents[0]


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    x, dtype = widened(x)
    return narrowed(_logistic(x), dtype)


def silu(x: Array) -> Array:
    """x * sigmoid(x)."""
    x, dtype = widened(x)
    x = np.maximum(x, -_FAR)
    return narrowed(x * _logistic(x), dtype)


def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    x, dtype = widened(x)
    return narrowed(np.tanh(x), dtype)


def softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta * x)) / beta, or x itself where beta * x > threshold."""
    x, dtype = widened(x)
    beta = positive("beta", beta)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = beta * x
        return narrowed(np.where(scaled > finite("threshold", threshold), x, np.logaddexp(scaled, 0) / beta), dtype)


def _halves(x: Array, axis: int) -> list[Array]:
    axis = axis_of(x.shape, axis)
    if x.shape[axis] % 2:
        raise bad_value(f"Axis {axis} of the shape {x.shape} cannot be halved.", "give it an even size.")
    return np.split(x, 2, axis)


def glu(x: Array, axis: int = -1) -> Array:
    """a * sigmoid(b), where a and b are the first and second half of x along `axis`."""
    x, dtype = widened(x)
    a, b = _halves(x, axis)
    return narrowed(a * sigmoid(b), dtype)


def swiglu(x: Array, axis: int = -1) -> Array:
    """silu(a) * b, where a and b are the first and second half of x along `axis`."""
    x, dtype = widened(x)
    a, b = _halves(x, axis)
    return narrowed(silu(a) * b, dtype)


def peak_of(x: Array, axis: Any) -> Array:
    """The shift that keeps `exp` from overflowing. It changes no result, and so needs no derivative."""
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    if 0 in [x.shape[axis_of(x.shape, one)] for one in axes]:
        return np.zeros((), x.dtype)
    return fs.stop_gradient(x.max(axis, keepdims=True))


def softmax(x: Array, axis: Any = -1) -> Array:
    """exp(x) / sum(exp(x)) along `axis`."""
    x, dtype = widened(x)
    with np.errstate(over="ignore"):
        e = np.exp(x - peak_of(x, axis))
    return narrowed(e / e.sum(axis, keepdims=True), dtype)


def log_softmax(x: Array, axis: Any = -1) -> Array:
    """x - logsumexp(x) along `axis`."""
    x, dtype = widened(x)
    with np.errstate(over="ignore", divide="ignore"):
        shifted = x - peak_of(x, axis)
        return narrowed(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), dtype)


def logsumexp(x: Array, axis: Any = -1, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) along `axis`."""
    x, dtype = widened(x)
    peak = peak_of(x, axis)
    peak = np.where(np.isfinite(peak), peak, 0)
    with np.errstate(over="ignore", divide="ignore"):
        y = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return narrowed(y if keepdims else y.squeeze(axis), dtype)
