"""A GAN for square images."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.gans.model import GAN
from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.module import Array

_leaky = functools.partial(nn.leaky_relu, negative_slope=0.2)


class DCGAN(GAN):
    """x = tanh(generator(z)): a `GAN` for images of shape (batch, channels, size, size), which takes its options too.

    The generator doubles a map of 4 to 7 pixels a side with transposed convolutions, and the critic halves the image
    with strided ones. Each has `width` channels next to the image, and twice as many at each smaller map.
    From "Unsupervised Representation Learning with Deep Convolutional Generative Adversarial Networks".
    """

    def __init__(
        self,
        channels: int,
        size: int,
        latent: int = 64,
        *,
        width: int = 32,
        classes: int | None = None,
        dtype: Any = np.float32,
        key: Array,
        **options: Any,
    ) -> None:
        channels, width, latent = whole("channels", channels), whole("width", width), whole("latent", latent)
        halvings = whole("size", size, 8).bit_length() - 3
        side, widths = size >> halvings, [width << level for level in range(halvings)]
        if side << halvings != size:
            raise bad_value(f"`size` must be 4, 5, 6 or 7 times a power of two, but is {size}.")
        extra, keys = 0 if classes is None else whole("classes", classes), iter(fs.random.split(key, 2 * halvings + 2))

        def made(kind: Any, *sizes: int, bias: bool = False) -> Any:
            first, second = fs.random.split(next(keys))
            layer = kind(*sizes, bias=bias, dtype=dtype, key=first)
            return nn.replace(layer, weight=nn.init.normal(second, layer.weight.shape, std=0.02, dtype=dtype))

        up = [made(nn.Linear, latent + extra, widths[-1] * side**2), nn.Unflatten(1, (widths[-1], side, side))]
        for wide, narrow in itertools.pairwise([*widths[::-1], channels]):
            up += [nn.BatchNorm(wide, dtype=dtype), nn.relu, made(nn.ConvTranspose2d, wide, narrow, 4, 2, 1)]
        down = [made(nn.Conv2d, channels + extra, width, 4, 2, 1, bias=True), _leaky]
        # A gradient penalty is on each sample's own slope, which statistics of the batch would mix with the others'.
        is_alone = options.get("objective") == "wgan_gp"
        for narrow, wide in itertools.pairwise(widths):
            norm = nn.GroupNorm(1, wide, dtype=dtype) if is_alone else nn.BatchNorm(wide, dtype=dtype)
            down += [made(nn.Conv2d, narrow, wide, 4, 2, 1), norm, _leaky]
        down += [nn.Flatten(), made(nn.Linear, widths[-1] * side**2, 1, bias=True)]
        super().__init__(nn.Sequential(*up, nn.tanh), nn.Sequential(down), latent, classes=classes, **options)
