"""Normalising activations. Statistics are computed in 32 bits or more, and a result has its input's dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import layer_error, real, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, float_dtype, narrowed, widened
from fusile.nn.module import Array, Module
from fusile.nn.options import sizes_of
from fusile.nn.paths import replace


def standardised(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """(x - mean) / sqrt(variance + eps), the mean and the variance."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = np.square(centred).mean(axes, keepdims=True)
    return centred * (1 / np.sqrt(variance + real("eps", eps))), mean, variance


def _spread(name: str, values: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`values`, which has the sizes of some adjacent `axes` of x, ready to broadcast against it."""
    values, shape = as_array(name, values), tuple(x.shape[axis] for axis in axes)
    if values.shape != shape:
        raise bad_value(f"`{name}` has the shape {values.shape}, but an input of the shape {x.shape} needs {shape}.")
    return values.astype(x.dtype, copy=False).reshape(shape + (1,) * (x.ndim - 1 - axes[-1]))


def _affine(x: Array, axes: tuple[int, ...], weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * _spread("weight", weight, x, axes)
    return x if bias is None else x + _spread("bias", bias, x, axes)


def _shape(normalized_shape: Any) -> tuple[int, ...]:
    if not (shape := sizes_of("normalized_shape", normalized_shape)):
        raise bad_value("`normalized_shape` must have one size or more, but is empty.")
    return shape


def _last_axes(x: Array, shape: tuple[int, ...], layer: Module | None = None) -> tuple[int, ...]:
    if x.shape[-len(shape) :] != shape:
        cause = f"takes an input whose shape ends in {shape}, but was given {x.shape}."
        raise bad_value(f"This normalisation {cause}") if layer is None else layer_error(layer, cause)
    return tuple(range(x.ndim - len(shape), x.ndim))


def _groups(num_groups: int, channels: int) -> int:
    if channels % whole("num_groups", num_groups):
        raise bad_value(f"`num_groups` must divide the {channels} channels, but is {num_groups}.")
    return int(num_groups)


def _filled(value: int, shape: Any, dtype: Any, is_wanted: bool) -> Array | None:
    return np.full(shape, value, float_dtype(dtype)) if is_wanted else None


def layer_norm(
    x: Array, normalized_shape: Any, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes. They have the sizes `normalized_shape`."""
    x, dtype = widened(x)
    axes = _last_axes(x, _shape(normalized_shape))
    return narrowed(_affine(standardised(x, axes, eps)[0], axes, weight, bias), dtype)


def rms_norm(x: Array, normalized_shape: Any, weight: Array | None = None, eps: float | None = None) -> Array:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axes. `eps` defaults to that of the dtype computed in."""
    x, dtype = widened(x)
    axes = _last_axes(x, _shape(normalized_shape))
    eps = float(np.finfo(x.dtype).eps) if eps is None else real("eps", eps)
    y = x * (1 / np.sqrt(np.square(x).mean(axes, keepdims=True) + eps))
    return narrowed(_affine(y, axes, weight, None), dtype)


def group_norm(
    x: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Standardises each example's groups of channels. x is (batch, channels, ...); weight and bias are (channels,)."""
    x, dtype = widened(x)
    if x.ndim < 2:
        raise bad_value(f"group_norm takes (batch, channels, ...), but its input has the shape {x.shape}.")
    batch, channels, *rest = x.shape
    groups = _groups(num_groups, channels)
    grouped = x.reshape(batch, groups, channels // groups, *rest)
    y = standardised(grouped, tuple(range(2, grouped.ndim)), eps)[0].reshape(x.shape)
    return narrowed(_affine(y, (1,), weight, bias), dtype)


class LayerNorm(Module):
    """`layer_norm` as a layer. The weight starts as ones and the bias as zeros."""

    weight: Array | None
    bias: Array | None
    normalized_shape: tuple[int, ...]
    eps: float

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        shape = _shape(normalized_shape)
        self.weight = _filled(1, shape, dtype, elementwise_affine)
        self.bias = _filled(0, shape, dtype, elementwise_affine and bias)
        self.normalized_shape, self.eps = shape, real("eps", eps)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        _last_axes(as_array("x", x), self.normalized_shape, self)
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` as a layer. The weight starts as ones."""

    weight: Array | None
    normalized_shape: tuple[int, ...]
    eps: float | None

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        *,
        elementwise_affine: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        shape = _shape(normalized_shape)
        self.weight = _filled(1, shape, dtype, elementwise_affine)
        self.normalized_shape, self.eps = shape, None if eps is None else real("eps", eps)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        _last_axes(as_array("x", x), self.normalized_shape, self)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`group_norm` as a layer. The weight starts as ones and the bias as zeros."""

    weight: Array | None
    bias: Array | None
    num_groups: int
    num_channels: int
    eps: float

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, *, affine: bool = True, dtype: Any = np.float32
    ) -> None:
        channels = whole("num_channels", num_channels)
        self.weight, self.bias = _filled(1, channels, dtype, affine), _filled(0, channels, dtype, affine)
        self.num_groups, self.num_channels, self.eps = _groups(num_groups, channels), channels, real("eps", eps)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_axis(self, x, 1, self.num_channels, "channels")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    """(x - mean) / sqrt(variance + eps) * weight + bias for each channel, for x of shape (batch, channels, ...).

    A call uses the running statistics. A training pass uses the batch's, and moves the running ones `momentum` of the
    way to its mean and its unbiased variance. They are kept in 32 bits or more.
    """

    buffers = ("running_mean", "running_var")
    # Loading passes over PyTorch's counter. It is not kept, since `fs.grad` refuses a model that holds integers.
    _ignored_names = ("num_batches_tracked",)
    weight: Array | None
    bias: Array | None
    running_mean: Array
    running_var: Array
    eps: float
    momentum: float

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        affine: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        channels, wide = whole("num_features", num_features), np.promote_types(float_dtype(dtype), np.float32)
        self.weight, self.bias = _filled(1, channels, dtype, affine), _filled(0, channels, dtype, affine)
        self.running_mean, self.running_var = np.zeros(channels, wide), np.ones(channels, wide)
        self.eps, self.momentum = real("eps", eps), real("momentum", momentum, 0, 1)

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        require_axis(self, x, 1, len(self.running_mean), "channels")
        x, dtype = widened(x)
        mean, variance = (_spread(name, getattr(self, name), x, (1,)) for name in self.buffers)
        y = (x - mean) * (1 / np.sqrt(variance + self.eps))
        return narrowed(_affine(y, (1,), self.weight, self.bias), dtype)

    def training_pass(self, x: Array, key: Array | None = None) -> tuple[Array, BatchNorm]:
        require_axis(self, x, 1, len(self.running_mean), "channels")
        x, dtype = widened(x)
        axes = (0, *range(2, x.ndim))
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            cause = f"needs two values or more for each channel in training, but its input has the shape {x.shape}."
            raise layer_error(self, cause, "choose a batch size that leaves no batch of one, or use a GroupNorm.")
        y, mean, variance = standardised(x, axes, self.eps)

        def moved(running: Array, seen: Array) -> Array:
            mixed = (1 - self.momentum) * widened(running)[0] + self.momentum * seen.reshape(running.shape)
            return fs.stop_gradient(narrowed(mixed, running.dtype))

        updated = replace(
            self,
            running_mean=moved(self.running_mean, mean),
            running_var=moved(self.running_var, variance * (count / (count - 1))),
        )
        return narrowed(_affine(y, (1,), self.weight, self.bias), dtype), updated
