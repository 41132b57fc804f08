"""What is measured on a batch: the loss, and metrics."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.nn import losses
from fusile.nn.checks import real
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array

Measure = Callable[[Any, Any], Array]
Losses = Measure | Sequence[Measure]
Metrics = Measure | Sequence[Measure] | Mapping[str, Measure]


def accuracy(prediction: Array, y: Array) -> Array:
    """The share of samples whose class is right, from logits of shape (..., classes).

    `y` is integer labels of shape (...), of which negative ones do not count, or probabilities like `prediction`.
    One logit for each sample, with `y` of the same shape, is binary: it says 1 if it is above 0.
    """
    if not hasattr(prediction, "shape") or not hasattr(y, "shape"):
        cause = f"accuracy takes two arrays, but was given a {type(prediction).__name__} and a {type(y).__name__}."
        raise bad_type(cause, "choose an output, as in lambda prediction, y: accuracy(prediction[0], y[0]).")
    is_binary = prediction.ndim < 2 or prediction.shape[-1] == 1
    if prediction.shape == y.shape and is_binary:
        return np.mean((prediction > 0) == (y > 0.5))
    if prediction.shape == y.shape:
        return np.mean(np.argmax(prediction, axis=-1) == np.argmax(y, axis=-1))
    if prediction.shape[:-1] != y.shape or y.dtype.kind not in "iub":
        cause = f"accuracy cannot compare logits of shape {prediction.shape} with {y.dtype} of shape {y.shape}."
        raise bad_value(cause, "pass one integer label for each row of logits, or probabilities of the same shape.")
    if y.ndim and prediction.shape[-1] == 1:
        return np.mean((prediction[..., 0] > 0) == (y > 0))
    return np.sum(np.argmax(prediction, axis=-1) == y) / np.maximum(np.sum(y >= 0), 1)


@dataclasses.dataclass(frozen=True)
class Objective:
    losses: tuple[Measure, ...]
    weights: tuple[float, ...] | None
    is_shared: bool
    """Whether one loss serves any number of outputs."""
    is_whole: bool
    """Whether that loss takes them all in one call."""
    metrics: tuple[Measure, ...]
    names: tuple[str, ...]
    """Of the loss, and then of each metric."""

    @property
    def is_own(self) -> bool:
        """Whether the loss is the model's own method, whose result then stands for the prediction."""
        return not self.losses

    def loss(self, prediction: Any, y: Any) -> Array:
        if self.is_own:
            return _scalar("The model's `loss`", prediction)
        if self.is_whole:
            return _scalar("The loss", self.losses[0](prediction, y))
        outputs, targets = _each(prediction), _each(y)
        functions = self.losses * len(outputs) if self.is_shared else self.losses
        weights = (1.0,) * len(outputs) if self.weights is None else self.weights
        for what, given in (("`loss`", functions), ("`loss_weights`", weights), ("`y`", targets)):
            if len(given) != len(outputs):
                cause = f"The model has {len(outputs)} output{'s' * (len(outputs) != 1)}, but {what} has {len(given)}."
                raise bad_value(cause, "give one for each output.")
        terms = [
            weight * _scalar("The loss", function(output, target))
            for function, weight, output, target in zip(functions, weights, outputs, targets)
        ]
        return sum(terms[1:], terms[0])

    def measured(self, prediction: Any, y: Any) -> list[Array]:
        return [_scalar(f"`{name}`", metric(prediction, y)) for name, metric in zip(self.names[1:], self.metrics)]


def _each(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)


def _scalar(what: str, value: Any) -> Array:
    shape = getattr(value, "shape", () if isinstance(value, int | float) else None)
    if shape != ():
        found = f"a {type(value).__name__}" if shape is None else f"an array of shape {shape}"
        raise bad_value(f"{what} gave {found}, not a scalar.", "return the mean over the batch.")
    return value


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _require_function(name: str, value: Any) -> None:
    if not callable(value):
        raise bad_type(f"`{name}` holds {value!r}.", "pass a function of (prediction, y), such as fs.nn.mse.")


def _named(metrics: Metrics | None) -> dict[str, Measure]:
    if isinstance(metrics, Mapping):
        items = list(metrics.items())
    else:
        functions = () if metrics is None else _each(metrics)
        items = [(getattr(_unwrapped(each), "__name__", type(each).__name__), each) for each in functions]
    named: dict[str, Measure] = {}
    for name, metric in items:
        _require_function("metrics", metric)
        if not isinstance(name, str) or name in ("loss", "<lambda>", *named) or name.startswith("val_"):
            cause = f"A metric cannot have the name {name!r}."
            raise bad_value(cause, "pass a dict with a name of its own for each, other than 'loss' and 'val_...'.")
        named[name] = metric
    return named


def objective(loss: Losses | None, loss_weights: Sequence[float] | None, metrics: Metrics | None) -> Objective:
    if loss is None:
        if loss_weights is not None:
            raise bad_value("`loss_weights` was given with no `loss`.", "weigh the terms in the model's own `loss`.")
        named = _named(metrics)
        return Objective((), None, True, True, tuple(named.values()), ("loss", *named))
    functions, is_shared = tuple(_each(loss)), not isinstance(loss, tuple | list)
    for function in functions or (loss,):
        _require_function("loss", function)
    weights = None
    if loss_weights is not None:
        if isinstance(loss_weights, Mapping) or np.ndim(loss_weights) != 1:
            raise bad_type(f"`loss_weights` is {loss_weights!r}.", "pass a list with one number for each output.")
        weights = tuple(real("loss_weights", weight, -math.inf) for weight in loss_weights)
        if not is_shared and len(weights) != len(functions):
            cause = f"`loss` has {len(functions)} functions, but `loss_weights` has {len(weights)}."
            raise bad_value(cause, "give one of each for each output.")
    # A user's loss may be written for all outputs at once. Given just one, it would take rows for outputs in silence.
    is_built_in = getattr(_unwrapped(loss), "__module__", None) == losses.__name__
    is_whole, named = is_shared and weights is None and not is_built_in, _named(metrics)
    return Objective(functions, weights, is_shared, is_whole, tuple(named.values()), ("loss", *named))
