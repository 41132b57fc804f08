"""Small data sets, made from a seed.

A seed chooses the samples and never the distribution, so two seeds give a training set and a test set. The numbers are
part of the interface: a change to a formula, or to the order of its draws, changes released data.
"""

from __future__ import annotations

import numbers
import zlib
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_value

Pair = tuple[np.ndarray, np.ndarray]


class _Draws:
    """The random numbers of one data set, in float64. They are unrelated to those of a model with the same seed."""

    def __init__(self, name: str, n: int, noise: float, seed: int) -> None:
        self.n, self.noise = whole("n", n), real("noise", noise)
        key = fs.random.fold_in(fs.random.key(seed), zlib.crc32(name.encode()))
        self.label_key, self.place_key, self.noise_key = fs.random.split(key, 3)

    def labels(self, classes: int) -> np.ndarray:
        """Equally many of each class, to within one, in a random order."""
        return fs.random.permutation(self.label_key, self.n).astype(np.int64) % classes

    def uniform(self, count: int) -> np.ndarray:
        """`count` numbers from 0 to 1 for each sample, in the shape (count, n)."""
        return fs.random.uniform(self.place_key, (self.n, count)).T

    def noisy(self, x: np.ndarray) -> np.ndarray:
        return (x + self.noise * fs.random.normal(self.noise_key, x.shape)).astype(np.float32)


def _polar(radius: Any, turns: np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(2 * np.pi * turns), radius * np.sin(2 * np.pi * turns)], axis=-1)


def moons(n: int = 1000, *, noise: float = 0.1, seed: int = 0) -> Pair:
    """Two interleaved half circles of radius 1: points (n, 2), and labels (n,)."""
    draws = _Draws("moons", n, noise, seed)
    y, arc = draws.labels(2), _polar(1, draws.uniform(1)[0] / 2)
    return draws.noisy(np.where(y[:, None] == 0, arc, np.array([1, 0.5]) - arc)), y


def circles(n: int = 1000, *, noise: float = 0.05, seed: int = 0) -> Pair:
    """A circle of radius 1 (class 0) around one of radius 0.5 (class 1): points (n, 2), and labels (n,)."""
    draws = _Draws("circles", n, noise, seed)
    y = draws.labels(2)
    return draws.noisy(_polar(1 - y / 2, draws.uniform(1)[0])), y


def spirals(n: int = 1000, *, classes: int = 2, turns: float = 1.0, noise: float = 0.02, seed: int = 0) -> Pair:
    """An arm for each class, which winds from radius 0.1 out to 1: points (n, 2), and labels (n,)."""
    draws = _Draws("spirals", n, noise, seed)
    y, (along,) = draws.labels(whole("classes", classes)), draws.uniform(1)
    return draws.noisy(_polar(0.1 + 0.9 * along, real("turns", turns) * along + y / classes)), y


def blobs(n: int = 1000, *, centers: Any = 3, features: int | None = None, noise: float = 0.5, seed: int = 0) -> Pair:
    """A Gaussian around each centre: points (n, features), and labels (n,).

    `centers` is an array (classes, features), or a count. Those lie far apart within ±5, on 2 axes by default.
    """
    draws = _Draws("blobs", n, noise, seed)
    if isinstance(centers, numbers.Number):
        places = _far_apart(whole("centers", centers), whole("features", 2 if features is None else features))
    else:
        places = np.asarray(centers)
        if places.ndim != 2 or not places.size or places.dtype.kind not in "iuf" or not np.isfinite(places).all():
            raise bad_value("`centers` must be a count, or finite numbers in the shape (classes, features).")
        if features not in (None, places.shape[1]):
            raise bad_value(f"`features` is {features}, but `centers` has {places.shape[1]}.", "leave `features` out.")
    y = draws.labels(len(places))
    return draws.noisy(places[y]), y


def _far_apart(count: int, features: int) -> np.ndarray:
    """Of fixed random points, each next one is the farthest from those before it."""
    points = fs.random.uniform(fs.random.key(0), (max(64, 4 * count), features), float, -5, 5)
    chosen, distances = [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        distances = np.minimum(distances, np.square(points - points[chosen[-1]]).sum(axis=1))
        chosen.append(int(distances.argmax()))
    return points[chosen]


def xor(n: int = 1000, *, noise: float = 0.0, seed: int = 0) -> Pair:
    """Points (n, 2) within ±1, and labels (n,), which are 1 where the two signs differ before the noise is added."""
    draws = _Draws("xor", n, noise, seed)
    y, (first, second) = draws.labels(2), draws.uniform(2)
    first = 2 * first - 1
    return draws.noisy(np.stack([first, np.copysign(second, first) * (1 - 2 * y)], axis=-1)), y


def sine(n: int = 1000, *, noise: float = 0.1, seed: int = 0) -> Pair:
    """For regression: x (n, 1) within ±π, and y = sin(x) + noise, also (n, 1)."""
    draws = _Draws("sine", n, noise, seed)
    x = np.pi * (2 * draws.uniform(1).T - 1)
    return x.astype(np.float32), draws.noisy(np.sin(x))


def ring(n: int = 1000, *, modes: int = 8, radius: float = 2.0, noise: float = 0.05, seed: int = 0) -> Pair:
    """Gaussians on a circle, with mode k at the angle 2πk / modes: points (n, 2), and their modes (n,)."""
    draws = _Draws("ring", n, noise, seed)
    y = draws.labels(whole("modes", modes))
    return draws.noisy(_polar(real("radius", radius), y / modes)), y


def shapes(n: int = 1000, *, size: int = 16, noise: float = 0.05, seed: int = 0) -> Pair:
    """Images (n, 1, size, size) from 0 to 1, and labels (n,): a disc, a square, a triangle or a cross.

    Each is white on black, of a random size, at a random place wholly inside the image.
    """
    draws, size = _Draws("shapes", n, noise, seed), whole("size", size, 8)
    y, (extent, *center) = draws.labels(4), draws.uniform(3)[..., None, None]
    half, pixels = size * (0.25 + 0.15 * extent), np.arange(size) + 0.5
    down, right = (
        pixels[:, None] - (half + (size - 2 * half) * center[0]),
        pixels - (half + (size - 2 * half) * center[1]),
    )
    far, near = np.maximum(abs(down), abs(right)), np.minimum(abs(down), abs(right))
    outside = [  # The distance from the outline in pixels, which is negative within it.
        np.sqrt(down * down + right * right) - half,
        far - half,
        np.maximum(down - half, (2 * abs(right) - down - half) / np.sqrt(5)),
        np.maximum(far - half, near - half / 4),
    ]
    images = np.clip(0.5 - np.choose(y[:, None, None], outside), 0, 1)
    return np.clip(draws.noisy(images[:, None]), 0, 1), y
