"""U-Net: an image is halved level by level and doubled again, and each level on the way up sees its twin."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.widths import require_width
from fusile.nn.calling import call
from fusile.nn.checks import broadcasts_to, layer_error, require_axis, whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.options import function_for, sizes_of
from fusile.nn.residual import normalized_conv, require_images
from fusile.nn.windows import padded


class Level(nn.Module):
    """y = activation(norm2(conv2(activation(norm1(conv1(x)) * (1 + a) + b)))), where a, b = modulation(condition)."""

    normalized_by = {"conv1": "norm1", "conv2": "norm2"}
    conv1: nn.Conv2d
    norm1: Any
    conv2: nn.Conv2d
    norm2: Any
    modulation: nn.Linear | None

    def __init__(
        self, inputs: int, outputs: int, condition_width: int | None, norm: Callable[..., Any], dtype: Any, key: Array
    ) -> None:
        first, second, third = fs.random.split(key, 3)
        self.conv1, self.norm1 = normalized_conv(inputs, outputs, 3, 1, norm, dtype, first)
        self.conv2, self.norm2 = normalized_conv(outputs, outputs, 3, 1, norm, dtype, second)
        self.modulation = nn.Linear(condition_width, 2 * outputs, dtype=dtype, key=third) if condition_width else None

    def __call__(self, x: Array, condition: Array | None, activation: Callable[..., Any]) -> Array:
        x = self.norm1(self.conv1(x))
        if self.modulation is not None:  # After the norm, which would take a shift away again.
            scale, shift = np.split(self.modulation(condition)[..., None, None], 2, axis=-3)
            x = x * (1 + scale) + shift
        return activation(self.norm2(self.conv2(activation(x))))


class UNet(nn.Module):
    """Maps (batch, in_channels, height, width) to (batch, out_channels, height, width), through a level for each width:

        d[0] = down[0](x), and d[i] = down[i](max_pool(d[i - 1]))
        u = d[-1], then u = up(concatenate(d[i], upsample(u))) for each finer level i, and y = head(u)

    From "U-Net: Convolutional Networks for Biomedical Image Segmentation", with padded convolutions and a norm after
    each, which `norm(channels, dtype=dtype)` makes. `widths` has the channels of each level, from the finest.

    With a `condition_width`, each call takes a condition of shape (batch, condition_width), which scales and shifts the
    channels of every level. If there is an `embedding`, such as a `TimeEmbedding`, it makes that from what is passed.
    """

    embedding: Callable[..., Any] | None
    down: tuple[Level, ...]
    upsample: tuple[nn.ConvTranspose2d, ...]
    up: tuple[Level, ...]
    head: nn.Conv2d
    activation: Callable[..., Any]
    in_channels: int
    condition_width: int | None
    classes: int | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 64, 128),
        *,
        condition_width: int | None = None,
        embedding: Callable[..., Any] | None = None,
        classes: int | None = None,
        norm: Callable[..., Any] = nn.BatchNorm,
        activation: Callable[..., Any] = nn.relu,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        if not (widths := sizes_of("widths", widths)):
            raise bad_value("`widths` must have the channels of one level or more, but is empty.")
        if embedding is not None and condition_width is None:
            raise bad_value("An `embedding` needs a `condition_width`.", "give the number of features that it makes.")
        self.in_channels = whole("in_channels", in_channels)
        self.classes = None if classes is None else whole("classes", classes)
        self.condition_width = None if condition_width is None else whole("condition_width", condition_width)
        self.embedding = None if embedding is None else function_for("embedding", embedding)
        require_width(f"A `condition_width` of {condition_width}", "embedding", embedding, "outputs", condition_width)
        self.activation = function_for("activation", activation)
        keys, rising = iter(fs.random.split(key, 3 * len(widths))), list(itertools.pairwise(widths[::-1]))

        def level(inputs: int, outputs: int) -> Level:
            return Level(inputs, outputs, self.condition_width, norm, dtype, next(keys))

        self.down = tuple(level(*pair) for pair in itertools.pairwise((in_channels + (classes or 0), *widths)))
        self.upsample = tuple(nn.ConvTranspose2d(*pair, 2, 2, dtype=dtype, key=next(keys)) for pair in rising)
        self.up = tuple(level(2 * width, width) for _, width in rising)
        self.head = nn.Conv2d(widths[0], out_channels, 1, dtype=dtype, key=next(keys))

    def __call__(self, x: Array, condition: Any = None, labels: Array | None = None, key: Array | None = None) -> Array:
        self._require_input(x)
        condition = self._embedded(condition, x, key)
        x, twins = self.down[0](nn.conditioned(x, labels, self.classes), condition, self.activation), []
        for level in self.down[1:]:
            twins.append(x)
            x = level(nn.max_pool2d(x, 2), condition, self.activation)
        for upsample, level, twin in zip(self.upsample, self.up, reversed(twins)):
            x = upsample(x)
            # Pooling dropped the last row or column of an odd size.
            x = padded(x, [(0, size - own) for size, own in zip(twin.shape[2:], x.shape[2:])])
            x = level(np.concatenate([twin, x], axis=1), condition, self.activation)
        return self.head(x)

    def _require_input(self, x: Array) -> None:
        require_images(self, x)
        require_axis(self, x, 1, self.in_channels, "channels")
        if any(size < (2 ** len(self.up)) for size in x.shape[2:]):
            cause = f"needs a height and width of {2 ** len(self.up)} or more, but its input has the shape {x.shape}."
            raise layer_error(self, cause, "use larger images or fewer `widths`.")

    def _embedded(self, condition: Any, x: Array, key: Array | None) -> Array | None:
        if self.condition_width is None:
            if condition is not None:
                raise layer_error(
                    self, "has no use for a `condition`.", "give it a `condition_width`, or pass labels=."
                )
            return None
        if condition is None:
            raise layer_error(self, "has a `condition_width`, but was given no `condition`.", "pass one after x.")
        condition = as_array(
            "condition", condition if self.embedding is None else call(self.embedding, condition, key=key)
        )
        shape = x.shape[0], self.condition_width
        if condition.shape[-1:] != shape[1:] or not broadcasts_to(condition.shape, shape):
            raise layer_error(self, f"takes a `condition` of shape {shape}, but it has the shape {condition.shape}.")
        return condition
