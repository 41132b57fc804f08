"""Losses: `loss(prediction, y)` is the mean of the terms, as a scalar of the prediction's dtype.

The difference of two finite logits may overflow, and so may the sum behind a mean that does not. So terms are formed
and summed in float64, in a unit so large that neither can, and only the result is brought back.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

import fusile as fs
from fusile.nn.activations import peak_of, sigmoid
from fusile.nn.checks import broadcasts_to, real
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, narrowed, widened
from fusile.nn.module import Array
from fusile.nn.options import axis_of, choice, integer, positive
from fusile.nn.paths import is_float

_UNIT = 2**64
"""A power of two, so that dividing by it rounds nothing. An int, since a global float is not compiled in."""


def _in_units(x: Array) -> Array:
    return x.astype(np.float64) * (1 / _UNIT)


@fs.custom_jvp(nondiff_argnums=(1,))
def _saturated(x: Array, dtype: Any) -> Array:
    limit = float(ml_dtypes.finfo(dtype).max) / _UNIT
    return np.where(np.isinf(x), x, np.clip(x, -limit, limit))


@_saturated.defjvp
def _saturated_slope(dtype: Any, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """A loss that is too great to show still has its gradient."""
    return _saturated(primals[0], dtype), tangents[0]


def _reduced(terms: Array, reduction: str, dtype: Any, count: Array | None = None) -> Array:
    """The result, from terms in units. `count` divides a mean, and a mean of nothing is 0."""
    if choice("reduction", reduction, "mean", "sum", "none") != "none":
        count = np.float64(terms.size) if count is None else count
        terms = terms.sum() / np.where(count == 0, 1, count) if reduction == "mean" else terms.sum()
    return narrowed(_saturated(terms, dtype) * _UNIT, dtype)


def _times(weight: Array, term: Array) -> Array:
    """weight * term, where 0 * inf is 0."""
    return weight * np.where((weight == 0) & np.isinf(term), 0, term)


def _paired(prediction: Array, y: Array, name: str) -> tuple[Array, Array, Any]:
    (prediction, dtype), y = widened(prediction, name), as_array("y", y)
    if prediction.shape != y.shape:
        raise bad_value(
            f"`{name}` has the shape {prediction.shape}, but `y` has the shape {y.shape}.",
            "give both the same shape, as with y[:, None]. A loss does not broadcast them.",
        )
    return prediction, y, dtype


def mse(prediction: Array, y: Array, *, reduction: str = "mean") -> Array:
    """(prediction - y)**2, for two arrays of one shape."""
    prediction, y, dtype = _paired(prediction, y, "prediction")
    error = _in_units(prediction) - _in_units(y)
    with np.errstate(over="ignore"):
        return _reduced(np.square(error * math.sqrt(_UNIT)), reduction, dtype)


def mae(prediction: Array, y: Array, *, reduction: str = "mean") -> Array:
    """|prediction - y|, for two arrays of one shape."""
    prediction, y, dtype = _paired(prediction, y, "prediction")
    return _reduced(np.abs(_in_units(prediction) - _in_units(y)), reduction, dtype)


def huber(prediction: Array, y: Array, *, delta: float = 1.0, reduction: str = "mean") -> Array:
    """e**2 / 2 where e = |prediction - y| is below `delta`, and delta * (e - delta / 2) beyond."""
    prediction, y, dtype = _paired(prediction, y, "prediction")
    error, knee = _in_units(prediction) - _in_units(y), positive("delta", delta) / _UNIT
    slope = np.clip(error, -knee, knee)
    return _reduced(slope * _UNIT * (error - 0.5 * slope), reduction, dtype)


def _probabilities(y: Array, least: Any = np.float64) -> Array:
    """`y` as floats that are no narrower than `least`."""
    if y.dtype.kind in "iu":
        fs.require((y >= 0) & (y <= 1), "The label {} is out of range for 2 classes.\nFix: pass 0 or 1.", y)
    y = y.astype(least) if y.dtype.kind in "biu" else widened(y)[0]
    # Rounding may have taken a probability a little out of range.
    fs.require(~((y < -0.001) | (y > 1.001)), "`y` holds probabilities, but one of them is not from 0 to 1.")
    return y.astype(np.promote_types(y.dtype, least))


def _factors(name: str, factors: Any, shape: tuple[int, ...]) -> Array:
    factors = as_array(name, factors)
    if not broadcasts_to(factors.shape, shape):
        raise bad_value(f"`{name}` has the shape {factors.shape}, which does not broadcast to the logits' {shape}.")
    return factors.astype(np.float64)


def _sides(logits: Array) -> tuple[Array, Array]:
    """Whether each is positive, and its size. One test decides both, so that slopes add up rightly at 0."""
    is_yes = logits > 0
    return is_yes, np.where(is_yes, logits, -logits)


@fs.custom_jvp
def _half_terms(logits: Array, yes: Array) -> Array:
    """Half a term is less than the greatest logit, so it needs no float64, which takes twice as long."""
    is_yes, size = _sides(logits)
    return 0.5 * np.log1p(np.exp(-size)) + _times(0.5 * np.where(is_yes, 1 - yes, yes), size)


@_half_terms.defjvp
def _half_terms_slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """sigmoid(logits) - yes, in a form that does not cancel. A backward pass then keeps only the logits."""
    logits, yes = primals
    is_yes, size = _sides(logits)
    tail = sigmoid(-size)
    # A derivative's own product, in which a tangent of zero wins over an infinite logit.
    _, by_labels = fs.jvp(lambda yes: yes * logits, (yes,), (tangents[1],))
    return _half_terms(*primals), 0.5 * np.where(is_yes, 1 - yes - tail, tail - yes) * tangents[0] - 0.5 * by_labels


def binary_cross_entropy(
    logits: Array, y: Array, *, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> Array:
    """-weight * (pos_weight * y * log(p) + (1 - y) * log(1 - p)), where p = sigmoid(logits).

    `y` has the shape of `logits`, and holds labels or probabilities from 0 to 1. Both weights broadcast to that shape.
    """
    logits, y, dtype = _paired(logits, y, "logits")
    yes = _probabilities(y, logits.dtype if pos_weight is None else np.float64)
    if pos_weight is None:
        terms = 2 * _in_units(_half_terms(logits, yes))
    else:
        (is_yes, size), no = _sides(logits), 1 - yes
        yes = yes * _factors("pos_weight", pos_weight, logits.shape)
        terms = (yes + no) * _in_units(np.log1p(np.exp(-size))) + _times(np.where(is_yes, no, yes), _in_units(size))
    if weight is not None:
        terms = _times(_factors("weight", weight, logits.shape), terms)
    return _reduced(terms, reduction, dtype)


def cross_entropy(
    logits: Array,
    y: Array,
    *,
    axis: int = -1,
    weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """-sum(weight * y * log_softmax(logits)) over the classes, which lie along `axis`.

    `y` is integer labels, in the shape of `logits` without that axis, or probabilities in the shape of `logits`.
    `weight` has one number for each class. With labels, a mean divides by the total weight of those that are not
    `ignore_index`.
    """
    (logits, dtype), y = widened(logits, "logits"), as_array("y", y)
    axis, smoothing = axis_of(logits.shape, axis), real("label_smoothing", label_smoothing, 0, 1)
    _check_targets(logits.shape, y, axis)
    logits, classes = np.moveaxis(logits, axis, -1), logits.shape[axis]
    if weight is not None:
        weight = as_array("weight", weight).astype(np.float64)
        if weight.shape != (classes,):
            raise bad_value(f"`weight` has the shape {weight.shape}, but there are {classes} classes.")

    peak = peak_of(logits, -1)
    # A row that is ignored may hold anything.
    with np.errstate(over="ignore", invalid="ignore"):
        log_total = _in_units(np.log(np.exp(logits - peak).sum(-1, keepdims=True)))

        def surprise(logit: Array) -> Array:
            return _in_units(peak) - _in_units(logit) + log_total

        def expected(shares: Array) -> Array:
            return _times(shares if weight is None else shares * weight, surprise(logits)).sum(-1)

        if is_float(y):
            shares = _probabilities(np.moveaxis(y, axis, -1))
            shares = shares * (1 - smoothing) + smoothing / classes if smoothing else shares
            return _reduced(expected(shares), reduction, dtype)

        counts = _counted(y, classes, ignore_index)
        # A comparison, since the derivative of an index is a scatter, which does not fuse.
        is_label = y[..., None].astype(np.int32) == np.arange(classes, dtype=np.int32)
        terms = surprise(np.where(is_label, logits, 0).sum(-1, keepdims=True))[..., 0]
        own = np.float64(1) if weight is None else np.where(is_label, weight, 0).sum(-1)
        if weight is not None or smoothing:
            terms = _times(own * (1 - smoothing), terms)
        if smoothing:
            terms = terms + expected(np.float64(smoothing / classes))
        return _reduced(np.where(counts, terms, 0), reduction, dtype, np.where(counts, own, 0).sum())


def _check_targets(shape: tuple[int, ...], y: Array, axis: int) -> None:
    rows = shape[:axis] + shape[axis + 1 :]
    if shape[axis] == 0:
        raise bad_value(f"Logits of the shape {shape} have no class on axis {axis}.")
    if is_float(y) and y.shape == rows:
        raise bad_type(f"Labels are integers, but `y` has the dtype {y.dtype}.", "convert it with y.astype(int).")
    if y.shape != (shape if is_float(y) else rows):
        raise bad_value(
            f"The logits have the shape {shape}, with classes on axis {axis}, "
            f"but `y` is {y.dtype} of the shape {y.shape}.",
            f"pass integer labels of the shape {rows} or float probabilities of the shape {shape}, or give `axis`.",
        )


def _counted(labels: Array, classes: int, ignore_index: int | None) -> Array:
    """Which labels are not ignored. Those must be in range."""
    labels = labels.astype(np.int8) if labels.dtype == bool else labels
    counts = np.ones(labels.shape, bool) if ignore_index is None else labels != integer("ignore_index", ignore_index)
    message = (
        f"The label {{}} is out of range for {classes} classes.\n"
        f"Fix: number the classes from 0 to {classes - 1}, or give the model one output for each."
    )
    fs.require((labels >= 0) & (labels < classes) | ~counts, message, labels)
    return counts
