"""Losses, and the optimizers of the training domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

import fusile as fs
from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.operators.activations import log_softmax
from fusile.importers.onnx.registry import operator
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array

_TRAINING = "ai.onnx.preview.training"


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    x: Array, labels: Array, weight: Array | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Array:
    if reduction not in ("none", "sum", "mean"):
        raise Unsupported(f"the reduction {reduction!r}")
    if labels.shape != x.shape[:1] + x.shape[2:]:
        raise bad_value(f"Labels of shape {labels.shape} do not suit an input of shape {x.shape}.")
    x, dtype = widened(x)
    counts = np.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = np.where(counts, labels, 0)
    fs.require((labels >= 0) & (labels < x.shape[1]), "The label {} is not that of a class.", labels)
    weights = counts.astype(x.dtype) if weight is None else np.where(counts, widened(weight)[0][labels], 0)
    losses = np.where(counts, -np.take_along_axis(x, labels[:, None], 1)[:, 0], 0) * weights
    if reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return narrowed(losses, dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    x: Array, labels: Array, weight: Array | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Array, Array]:
    logs = log_softmax(widened(x)[0], 1)
    loss = negative_log_likelihood(logs, labels, weight, ignore_index=ignore_index, reduction=reduction)
    return narrowed(loss, x.dtype), narrowed(logs, x.dtype)


def _updated(rule: Callable[..., tuple[Array, ...]], inputs: Sequence[Array], kinds: int) -> tuple[Array, ...]:
    """Inputs and results both come by kind: all the parameters, then all the gradients, then all of each state."""
    count, spare = divmod(len(inputs), kinds)
    if spare or not count:
        raise bad_value(f"There must be {kinds} tensors for each parameter, but there are {len(inputs)} in all.")
    results = [rule(*inputs[index::count]) for index in range(count)]
    return tuple(narrowed(value, x.dtype) for kind in zip(*results) for value, x in zip(kind, inputs))


@operator("Momentum", domain=_TRAINING)
def momentum(
    rate: Array, step: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    if mode not in ("standard", "nesterov"):
        raise Unsupported(f"the mode {mode!r}")

    def rule(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + np.where(step > 0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _updated(rule, inputs, 3)


@operator("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Array,
    step: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed = narrowed(rate / (1 + step * decay_factor), rate.dtype)

    def rule(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _updated(rule, inputs, 3)


@operator("Adam", domain=_TRAINING)
def adam(
    rate: Array,
    step: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    taken = np.maximum(step, 1)
    corrected = narrowed(np.where(step > 0, rate * np.sqrt(1 - beta**taken) / (1 - alpha**taken), rate), rate.dtype)

    def rule(x: Array, gradient: Array, mean: Array, square: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        mean, square = alpha * mean + (1 - alpha) * gradient, beta * square + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - corrected * mean / (np.sqrt(square) + epsilon)), mean, square

    return _updated(rule, inputs, 4)
