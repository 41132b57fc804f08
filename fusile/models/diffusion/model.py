"""A network as a diffusion model: its loss, its denoiser and its samples."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.diffusion.inputs import batch_for, for_each, sample_shape
from fusile.models.diffusion.schedules import checked, ddpm_schedule, level_at, time_of
from fusile.models.diffusion.solvers import dpm_solver_pp
from fusile.models.diffusion.transformers import DiT, JiT
from fusile.models.unet import UNet
from fusile.models.widths import is_dense, require_width, width
from fusile.nn.calling import call
from fusile.nn.checks import layer_error, real, whole
from fusile.nn.conditioning import checked_labels
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, dtype_of, float_dtype, narrowed, widened
from fusile.nn.module import Array
from fusile.nn.options import choice, finite, function_for


class Diffusion(nn.Module):
    """Trains `network` to undo noise, on batches of shape (batch, *shape). A `DiT` or a `JiT` knows the shape.

    The network gets a * data + b * noise, for a = 1 / sqrt(1 + sigma**2) and b = sigma * a, and predicts the "noise",
    the "data" or the "velocity" a * noise - b * data. Its time t counts the schedule's levels from the least, and may
    be fractional. It is called as network(x, t) or network(x, t, labels), with t and the labels of shape (batch,).
    With `time_features` it gets only x, to whose axis 1 that many sinusoids of t and the one-hot label are appended.

    Training hides the share `label_dropout` of the labels, which lets `sample` guide. A hidden label reaches the
    network as the number `classes`, or as a one-hot row of zeros. After "Denoising Diffusion Probabilistic Models".
    """

    buffers = ("schedule",)
    network: Callable[..., Array]
    schedule: Array
    shape: tuple[int, ...]
    prediction: str
    time_features: int | None
    classes: int | None
    label_dropout: float

    def __init__(
        self,
        network: Callable[..., Array],
        shape: int | Sequence[int] | None = None,
        *,
        schedule: Any = None,
        prediction: str = "velocity",
        time_features: int | None = None,
        classes: int | None = None,
        label_dropout: float = 0.0,
    ) -> None:
        function_for("network", network)
        if shape is None:
            if not isinstance(network, DiT | JiT):
                raise bad_type(f"A {type(network).__name__} does not tell the `shape` of a sample.", "pass it too.")
            shape = network.shape
        if time_features is None and not _takes_time(network):
            cause = f"`network` is a {type(network).__name__}, which takes no time after x."
            raise bad_type(cause, "pass time_features=16, and give the network that many more features or channels.")
        levels = checked(ddpm_schedule() if schedule is None else schedule)

        self.network, self.shape = network, sample_shape(shape)
        self.schedule = np.append(levels[levels > 0], 0)
        self.prediction = choice("prediction", prediction, "velocity", "noise", "data")
        self.time_features = None if time_features is None else whole("time_features", time_features, 2)
        self.label_dropout = real("label_dropout", label_dropout, 0, 1)
        self.classes = _classes_for(network, classes, bool(label_dropout))
        if len(self.schedule) < 3:
            raise bad_value("`schedule` must have two levels above 0 or more, but has one.")
        if label_dropout and self.classes is None:
            raise bad_value("`label_dropout` was given, but there are no labels to drop.", "pass classes=.")
        self._require_fit()

    def _require_fit(self) -> None:
        network, shape = self.network, self.shape
        if isinstance(network, DiT | JiT) and network.shape != shape:
            raise bad_value(f"`shape` is {shape}, but the network has {network.shape}.")
        if self.time_features is None:
            if isinstance(network, UNet):
                _require_unet(network, shape)
            if self.classes is not None and isinstance(network, DiT | JiT | UNet) and network.classes is None:
                raise bad_value(f"`classes` is {self.classes}, but the network has none.", "build it with classes=.")
            return
        if len(shape) == 1 or not is_dense(network, "inputs"):
            cause = f"A `shape` of {shape} with {self.time_features} `time_features`"
            require_width(cause, "network", network, "inputs", shape[0] + self.time_features, self.classes)
        if len(shape) == 1 or not is_dense(network, "outputs"):
            require_width(f"A `shape` of {shape}", "network", network, "outputs", shape[0])

    def __call__(self, x: Array, sigma: Any, labels: Array | None = None, key: Array | None = None) -> Array:
        """The estimate of the data in x = data + sigma * noise. sigma is a scalar, or has the shape (batch,)."""
        x, dtype = widened(batch_for(self, x))
        sigma = self._for_each("sigma", sigma, x)
        a, b = _shares(sigma, x)
        y = self._predict((a * x).astype(dtype), time_of(self.schedule, sigma), self._labels(labels, x), key)
        if self.prediction == "data":
            return narrowed(y, dtype)
        return narrowed(x - b / a * y if self.prediction == "noise" else a * a * x - b * y, dtype)

    def loss(self, x: Array, labels: Array | None = None, *, key: Array) -> Array:
        """The mean squared error of the prediction, with a uniform time and normal noise for each sample."""
        (x, dtype), (times, draws, hiding, inner) = widened(batch_for(self, x)), fs.random.split(key, 4)
        t = fs.random.uniform(times, x.shape[:1], np.float32, 0, self.schedule.shape[0] - 2)
        (a, b), noise = _shares(level_at(self.schedule, t), x), fs.random.normal(draws, x.shape, x.dtype)
        labels = self._labels(labels, x)
        if self.label_dropout and labels is not None:
            labels = np.where(fs.random.bernoulli(hiding, self.label_dropout, x.shape[:1]), self.classes or 0, labels)
        target = {"noise": noise, "data": x, "velocity": a * noise - b * x}[self.prediction]
        return nn.mse(self._predict((a * x + b * noise).astype(dtype), t, labels, inner).astype(x.dtype), target)

    def sample(
        self,
        count: int,
        labels: Any = None,
        *,
        key: Array,
        steps: int = 50,
        schedule: Any = None,
        solver: Callable[..., Array] = dpm_solver_pp,
        guidance: float = 1.0,
        dtype: Any = None,
        **options: Any,
    ) -> Array:
        """`count` new samples, by `solver(denoiser, noise, schedule, **options)` in one compiled program.

        With no `schedule` it takes `steps` evenly spaced times. The denoiser is
        D(x) + guidance * (D(x, labels) - D(x)), from "Classifier-Free Diffusion Guidance".
        """
        if not callable(solver):
            raise bad_type(f"`solver` is {solver!r}.", "pass a function, such as fusile.models.ddim.")
        if finite("guidance", guidance) != 1 and (labels is None or not self.label_dropout):
            fix = "build the model with label_dropout=0.1, train it so, and pass labels."
            raise bad_value(f"`guidance` is {guidance}, which takes estimates with and without a label.", fix)
        if schedule is None:
            times = np.linspace(self.schedule.shape[0] - 2, 0, whole("steps", steps))
            schedule = np.append(level_at(self.schedule, times), 0)
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 0:
            raise bad_value(f"`count` must be an integer of 0 or more, but is {count!r}.")
        # As the length of an array, the count may stay symbolic.
        rows = np.zeros((count, 0), dtype_of(self.network) if dtype is None else float_dtype(dtype))
        labels = None if labels is None else as_array("labels", labels)
        weight = None if guidance == 1 else float(guidance)
        return _sample(self, rows, labels, weight, solver, checked(schedule), options, key)

    def _for_each(self, name: str, value: Any, x: Array) -> Array:
        return np.broadcast_to(for_each(self, name, value, x), x.shape[:1])

    def _labels(self, labels: Any, x: Array) -> Array | None:
        if self.classes is None:
            if labels is not None:
                raise layer_error(self, "has no use for `labels`.", "build it with classes=, or pass x alone.")
            return None
        if labels is None:
            if not self.label_dropout:
                raise layer_error(self, "needs `labels`.", "pass them, or build it with label_dropout=0.1.")
            return np.full(x.shape[:1], self.classes)
        return checked_labels(self._for_each("labels", labels, x), self.classes).astype(np.int64)

    def _predict(self, x: Array, t: Array, labels: Array | None, key: Array | None) -> Array:
        t = t.astype(np.promote_types(x.dtype, np.float32))
        if self.time_features is None:
            y = call(self.network, x, t, *(() if labels is None else (labels,)), key=key)
        else:
            waves = nn.sinusoidal_embedding(t, self.time_features).astype(x.dtype)[(..., *[None] * (x.ndim - 2))]
            inputs = np.concatenate([x, np.broadcast_to(waves, (*waves.shape[:2], *x.shape[2:]))], axis=1)
            if self.classes is not None:
                inputs = nn.conditioned(inputs, labels, self.classes + 1)[:, :-1]
            y = call(self.network, inputs, key=key)
        if np.shape(y) != x.shape:
            raise layer_error(self, f"needs the shape {x.shape} from its `network`, but got {np.shape(y)}.")
        return y


def _require_unet(network: UNet, shape: tuple[int, ...]) -> None:
    """With no embedding, a batch of times as long as its condition would pass for one."""
    if network.embedding is None:
        fix = "build it with condition_width=64 and embedding=fs.nn.TimeEmbedding(64, key=key)."
        raise bad_value("The UNet that is `network` has no `embedding` for the time.", fix)
    taken, given = network.in_channels, width(network.head, "outputs")
    if len(shape) != 3 or not taken == given == shape[0]:
        raise bad_value(f"`shape` is {shape}, but the network maps images of {taken} channels to {given}.")


def _classes_for(network: Any, classes: int | None, hides: bool) -> int | None:
    """The network may have one class more, for the hidden label. A DiT keeps that one beside its own."""
    own = getattr(network, "classes", None)
    classes = own if classes is None else whole("classes", classes)
    if classes is None:
        return None
    if own not in (None, classes, classes + hides):
        raise bad_value(f"`classes` is {classes}, but the network has {own}.", "leave `classes` out.")
    if hides and own == classes and isinstance(network, UNet):
        fix = f"build the UNet with classes={classes + 1}, and pass classes={classes} here."
        raise bad_value("`label_dropout` needs a class of the UNet for the hidden label.", fix)
    return classes


def _takes_time(network: Callable[..., Array]) -> bool:
    """A layer's second parameter is its key, which would take the time in silence."""
    try:
        signature = inspect.signature(network)
        return "key" not in signature.bind_partial(None, None).arguments
    except ValueError:  # It has no signature to read.
        return True
    except TypeError:
        return False


def _shares(sigma: Array, x: Array) -> tuple[Array, Array]:
    """Of the data and of the noise in a mixture with variance 1, ready to broadcast against x."""
    sigma = sigma[(..., *[None] * (x.ndim - 1))].astype(np.float64)
    a = 1 / np.sqrt(1 + sigma * sigma)
    return a.astype(x.dtype), (sigma * a).astype(x.dtype)


@fs.jit
def _sample(
    model: Diffusion,
    rows: Array,
    labels: Array | None,
    guidance: float | None,
    solver: Callable[..., Array],
    schedule: Array,
    options: dict[str, Any],
    key: Array,
) -> Array:
    def denoiser(x: Array, sigma: Array) -> Array:
        data = model(x, sigma, labels)
        return data if guidance is None else data + (guidance - 1) * (data - model(x, sigma))

    first, rest = fs.random.split(key)
    noise = fs.random.normal(first, (rows.shape[0], *model.shape), np.promote_types(rows.dtype, np.float32))
    start = noise * np.sqrt(1 + np.square(schedule[0])).astype(noise.dtype)
    return call(solver, denoiser, start, schedule, key=rest, **options).astype(rows.dtype)
