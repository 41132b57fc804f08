"""Normalising layers. Statistics are computed in 32 bits or more, and a result is rounded once."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import fusile as fs
from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.operators.pools import p_norm
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array
from fusile.nn.normalization import standardised
from fusile.nn.windows import Window

_EPSILON = float(np.float32(1e-5))
_MOMENTUM = float(np.float32(0.9))


def _by_channel(values: Array, x: Array) -> Array:
    """`values`, whose first axis is the channels, ready to broadcast against x."""
    return values.astype(x.dtype, copy=False).reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))


def _batch_norm(x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    x, dtype = widened(x)
    scale, bias, mean, variance = (_by_channel(values, x) for values in (scale, bias, mean, variance))
    return narrowed((x - mean) * (scale / np.sqrt(variance + epsilon)) + bias, dtype)


def _trained(
    x: Array, scale: Array, bias: Array, running: tuple[Array, Array], epsilon: float, momentum: float
) -> Array:
    """The result, the new running mean and variance, and the batch's own mean and inverse deviation."""
    wide, axes = widened(x)[0], (0, *range(1 + scale.ndim, x.ndim))
    mean, variance = (values.reshape(scale.shape) for values in standardised(wide, axes, epsilon)[1:])
    moved = [momentum * widened(old)[0] + (1 - momentum) * new for old, new in zip(running, (mean, variance))]
    statistics = [narrowed(values, running[0].dtype) for values in (*moved, mean, 1 / np.sqrt(variance + epsilon))]
    return _batch_norm(x, scale, bias, mean, variance, epsilon), *statistics


@operator("BatchNormalization", since=14)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    training_mode: int = 0,
    outputs: int,
) -> Array:
    if training_mode:
        return _trained(x, scale, bias, (mean, variance), epsilon, momentum)[:outputs]
    return _batch_norm(x, scale, bias, mean, variance, epsilon)


@operator("BatchNormalization", since=7)
def batch_norm_by_outputs(
    *inputs: Array, epsilon: float = _EPSILON, momentum: float = _MOMENTUM, spatial: int = 1, outputs: int
) -> Array:
    """The shape of the parameters already says whether they are `spatial`."""
    return batch_norm(*inputs, epsilon=epsilon, momentum=momentum, training_mode=outputs > 1, outputs=outputs)


@operator("BatchNormalization")
def batch_norm_by_flag(
    *inputs: Array,
    epsilon: float = _EPSILON,
    is_test: int = 0,
    consumed_inputs: Any = None,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
    outputs: int,
) -> Array:
    return batch_norm(*inputs, epsilon=epsilon, momentum=momentum, training_mode=not is_test, outputs=outputs)


@operator("InstanceNormalization")
def instance_norm(
    x: Array, scale: Array, bias: Array, *, epsilon: float = _EPSILON, consumed_inputs: Any = None
) -> Array:
    x, dtype = widened(x)
    y = standardised(x, tuple(range(2, x.ndim)), epsilon)[0]
    return narrowed(y * _by_channel(scale, x) + _by_channel(bias, x), dtype)


def _stashed(x: Array, stash_type: int) -> Array:
    """x in the dtype of its statistics, or a wider one."""
    return x.astype(np.promote_types(widened(x)[0].dtype, dtype_of(stash_type)), copy=False)


@operator("GroupNormalization", since=21)
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Array:
    return narrowed(fs.nn.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon), x.dtype)


@operator("GroupNormalization", since=18)
def group_norm_by_group(x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = _EPSILON) -> Array:
    """There is a scale and a bias for each group, and not for each channel."""
    scale, bias = (np.repeat(values, x.shape[1] // num_groups) for values in (scale, bias))
    return group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    outputs: int,
) -> Array:
    y, mean, variance = standardised(_stashed(x, stash_type), _from(axis, x), epsilon)
    y = narrowed(y * scale if bias is None else y * scale + bias, x.dtype)
    if outputs == 1:
        return y
    return (y, *[narrowed(values, dtype_of(stash_type)) for values in (mean, 1 / np.sqrt(variance + epsilon))])[
        :outputs
    ]


@operator("RMSNormalization", since=23)
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1) -> Array:
    wide = _stashed(x, stash_type)
    y = wide * (1 / np.sqrt(np.square(wide).mean(_from(axis, x), keepdims=True) + epsilon))
    return narrowed(y * scale, scale.dtype)


@operator("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise Unsupported(f"the order p={p}")
    x, dtype = widened(x)
    norm = p_norm(x, p, (axis,), keepdims=True)
    return narrowed(x / np.where(norm == 0, 1, norm), dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Array, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    x, dtype = widened(x)
    centred = x - x.mean(axes or None, keepdims=True)
    return narrowed(centred / (np.sqrt(np.square(centred).mean(axes or None, keepdims=True)) + epsilon), dtype)


@operator("LRN")
def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    x, dtype = widened(x)
    window = Window((size,), (1,), (1,), (((size - 1) // 2, size // 2),))
    energy = np.moveaxis(window.over(np.moveaxis(np.square(x), 1, -1)).sum(-1), -1, 1)
    return narrowed(x / (bias + alpha / size * energy) ** beta, dtype)
