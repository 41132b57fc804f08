"""Activations, and softmax with its kin."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusile import nn
from fusile.importers.onnx.operators.reductions import log_normaliser
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.softmax import softmax
from fusile.nn.activations import peak_of
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.options import axis_of


def activation(name: str, since: int = 1) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Registers a formula that is given floats of 32 bits or more. Its result is rounded once, to the input's dtype."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(formula)
        def apply(*inputs: Array, **attributes: Any) -> Array:
            return narrowed(formula(*[widened(x)[0] for x in inputs], **attributes), inputs[0].dtype)

        operator(name, since=since)(apply)
        return formula

    return register


@operator("Relu")
def relu(x: Array) -> Array:
    return narrowed(nn.relu(x), x.dtype)


@operator("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


@operator("PRelu")
def prelu_by_channel(x: Array, slope: Array) -> Array:
    return prelu(x, slope[(..., *[None] * (x.ndim - 2))] if slope.ndim == 1 else slope)


@activation("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return nn.leaky_relu(x, alpha)


@activation("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@activation("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return nn.elu(x, alpha)


@activation("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / alpha))


@activation("Selu", since=6)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * nn.elu(x, alpha)


@activation("Selu")
def selu_with_short_constants(x: Array, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Array:
    return selu(x, alpha=alpha, gamma=gamma)


@activation("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return nn.gelu(x, approximate)


@activation("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    return nn.gelu(gate, approximate) * value


@activation("Sigmoid")
def sigmoid(x: Array) -> Array:
    return nn.sigmoid(x)


@activation("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@activation("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * nn.sigmoid(alpha * x)


@activation("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return swish(gate, alpha=alpha) * value


@activation("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@activation("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@activation("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@activation("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def log_softmax(x: Array, axis: int) -> Array:
    wide = widened(x)[0]
    shifted = wide - peak_of(wide, axis)
    return narrowed(shifted - log_normaliser(shifted, (axis,)), x.dtype)


def hardmax(x: Array, axis: int) -> Array:
    """1 at the first of the greatest elements, and 0 elsewhere."""
    rows = np.moveaxis(x, axis, -1)
    if rows.shape[-1] == 0:
        return x
    return np.moveaxis(np.arange(rows.shape[-1]) == rows.argmax(-1, keepdims=True), -1, axis).astype(x.dtype)


def _register_over_rows(name: str, function: Callable[[Array, int], Array]) -> None:
    @operator(name, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        return function(x, axis_of(x.shape, axis))

    @operator(name)
    def from_axis_on(x: Array, *, axis: int = 1) -> Array:
        """Before opset 13, a row is all the axes from `axis` on."""
        axis = x.ndim if axis == x.ndim else axis_of(x.shape, axis)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)


_register_over_rows("Softmax", softmax)
_register_over_rows("LogSoftmax", log_softmax)
_register_over_rows("Hardmax", hardmax)
