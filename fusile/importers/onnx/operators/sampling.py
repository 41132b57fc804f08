"""Reading images at places that another input gives: grids, and regions of interest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.registry import operator
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array

_FAR = 2.0**30
"""Places are clipped to this before they become integers."""


def cubic_kernel(distance: Array, a: float = -0.75) -> Array:
    """Keys's weight for a pixel at this distance."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


class _Tap(NamedTuple):
    """A pixel that is read along one axis."""

    pixel: Array
    weight: Array
    is_inside: Array


def _taps(place: Array, length: int, mode: str, padding: str, align_corners: int) -> list[_Tap]:
    place = np.clip(place, -_FAR, _FAR)
    left = np.rint(place) if mode == "nearest" else np.floor(place)
    past = place - left
    if mode == "nearest":
        weights = {0: 1}
    elif mode == "linear":
        weights = {0: 1 - past, 1: past}
    else:
        weights = {step: cubic_kernel(np.abs(past - step)) for step in (-1, 0, 1, 2)}
    taps = []
    for step, weight in weights.items():
        pixel = left.astype(np.int64) + step
        if padding == "reflection":
            # The mirror is at the middle of the outermost pixel, or else at its edge.
            period = max(2 * length - 2, 1) if align_corners else 2 * length
            pixel = np.minimum(pixel % period, period - pixel % period - (0 if align_corners else 1))
        is_inside = (pixel >= 0) & (pixel < length) if padding == "zeros" else True
        taps.append(_Tap(np.clip(pixel, 0, length - 1), weight, is_inside))
    return taps


def _terms(
    x: Array, images: Array, places: Sequence[Array], mode: str, padding: str, align_corners: int
) -> Iterator[Array]:
    """The weighted pixels around each place, of shape (len(images), channels, ...)."""
    axes = [
        _taps(place[:, None], n, mode, padding, align_corners) for place, n in zip(places, x.shape[2:], strict=True)
    ]
    ones = [1] * (places[0].ndim - 1)
    planes = images.reshape(-1, 1, *ones), np.arange(x.shape[1]).reshape(-1, *ones)
    for taps in itertools.product(*axes):
        pixels, weights, insides = zip(*taps)
        yield np.where(functools.reduce(np.logical_and, insides), x[(*planes, *pixels)], 0) * math.prod(weights)


def sampled(
    x: Array, places: Sequence[Array], mode: str = "linear", padding: str = "zeros", align_corners: int = 0
) -> Array:
    """x, of shape (batch, channels, *spatial), read at `places`: pixels of shape (batch, ...) for each spatial axis."""
    return functools.reduce(np.add, _terms(x, np.arange(x.shape[0]), places, mode, padding, align_corners))


@operator("GridSample", since=16)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    mode = mode.removeprefix("bi")  # As they were named before opset 20.
    if mode not in ("nearest", "linear", "cubic"):
        raise Unsupported(f"the mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"the padding_mode {padding_mode!r}")
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise bad_value(f"A grid of shape {grid.shape} does not suit an input of shape {x.shape}.")
    grid = widened(grid)[0] + 1
    places = [
        grid[..., -1 - axis] / 2 * (length - 1) if align_corners else (grid[..., -1 - axis] * length - 1) / 2
        for axis, length in enumerate(x.shape[2:])
    ]
    y = sampled(x if mode == "nearest" else widened(x)[0], places, mode, padding_mode, align_corners)
    return y.astype(x.dtype, copy=False)


@operator("AffineGrid", since=20, known=("size",))
def affine_grid(theta: Array, size: Sequence[int], *, align_corners: int = 0) -> Array:
    theta, dtype = widened(theta)
    rank = len(size) - 2
    if theta.shape[1:] != (rank, rank + 1):
        raise bad_value(
            f"For the size {size}, theta must have the shape (batch, {rank}, {rank + 1}), not {theta.shape}."
        )
    theta = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = theta[..., rank]
    for column, length in enumerate(size[:1:-1]):
        steps = 2 * np.arange(length, dtype=theta.dtype)
        place = (steps / max(length - 1, 1) if align_corners else (steps + 1) / length) - 1
        grid = grid + theta[..., column] * place.reshape(length, *[1] * (column + 1))
    return narrowed(grid, dtype)


@operator("RoiAlign", since=16)
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    if mode not in ("avg", "max"):
        raise Unsupported(f"the mode {mode!r}")
    if coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise Unsupported(f"the coordinate_transformation_mode {coordinate_transformation_mode!r}")
    fs.require(images >= 0, "RoiAlign was given the negative batch index {}.", images)
    (x, dtype), is_shifted = widened(x), coordinate_transformation_mode == "half_pixel"
    corners = (widened(rois)[0] * spatial_scale - (0.5 if is_shifted else 0)).T[..., None, None]
    starts, bins = (corners[1], corners[0]), (output_height, output_width)
    extents = corners[3] - corners[1], corners[2] - corners[0]
    sizes = [(extent if is_shifted else np.maximum(extent, 1)) / count for extent, count in zip(extents, bins)]
    # Unless the ratio is given, a bin has a sample for each pixel. So the regions decide how long the loop runs.
    counts = [np.full_like(size, sampling_ratio) if sampling_ratio else np.maximum(np.ceil(size), 0) for size in sizes]
    down, across = (sampling_ratio or np.nan_to_num(count).max(initial=0).astype(np.int64) for count in counts)

    def take_in(turn: Any, total: Array) -> Array:
        places, inside, wanted = [], [], []
        for axis, (sample, cells) in enumerate(zip(divmod(turn, across), np.indices(bins, x.dtype, sparse=True))):
            share = (np.asarray(sample).astype(x.dtype) + 0.5) * sizes[axis] / np.maximum(counts[axis], 1)
            places.append(starts[axis] + cells * sizes[axis] + share)
            inside.append((places[axis] >= -1) & (places[axis] <= x.shape[2 + axis]))
            wanted.append(sample < counts[axis])
        places = [np.clip(place, 0, length - 1) for place, length in zip(places, x.shape[2:])]
        # As in ONNX Runtime, the maximum is that of the weighted pixels, and not of their sums.
        combine = np.add if mode == "avg" else np.maximum
        value = functools.reduce(combine, _terms(x, images, places, "linear", "border", 0))
        is_inside, is_wanted = ((rows & columns)[:, None] for rows, columns in (inside, wanted))
        return np.where(is_wanted, combine(total, np.where(is_inside, value, 0)), total)

    start = np.full((rois.shape[0], x.shape[1], *bins), 0 if mode == "avg" else -np.inf, x.dtype)
    total, samples = fs.fori_loop(0, down * across, take_in, start), (counts[0] * counts[1])[:, None]
    return narrowed(total / np.maximum(samples, 1) if mode == "avg" else np.where(samples > 0, total, 0), dtype)


@operator("RoiAlign", since=10)
def roi_align_unshifted(x: Array, rois: Array, images: Array, **options: Any) -> Array:
    return roi_align(x, rois, images, coordinate_transformation_mode="output_half_pixel", **options)


@operator("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    scaled = widened(rois)[0][:, 1:] * spatial_scale
    left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).T[..., None, None]

    def members(first: Array, last: Array, bins: int, length: int) -> Array:
        """Which pixels each bin has, of shape (regions, bins, length)."""
        size, cell = np.maximum(last - first + 1, 1) / bins, np.arange(bins, dtype=scaled.dtype)[:, None]
        pixel = np.arange(length) - first
        return (pixel >= np.floor(cell * size)) & (pixel < np.ceil((cell + 1) * size))

    rows, columns = members(top, bottom, pooled_shape[0], x.shape[2]), members(left, right, pooled_shape[1], x.shape[3])
    y = widened(x)[0][rois[:, 0].astype(np.int64)]
    y = np.where(rows[:, None, :, :, None], y[:, :, None], -np.inf).max(3)
    y = np.where(columns[:, None, None], y[:, :, :, None], -np.inf).max(4)
    return narrowed(np.where(rows.any(2)[:, None, :, None] & columns.any(2)[:, None, None], y, 0), x.dtype)
