"""Resize, and the Upsample that it replaced. Each axis is resized in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.operators.sampling import cubic_kernel
from fusile.importers.onnx.registry import operator
from fusile.nn.errors import bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": lambda place: np.floor(place),
    "ceil": lambda place: np.ceil(place),
}

_REPEATING = {("asymmetric", "floor")} | {
    (transformation, rounding)
    for transformation in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}
"""The ways to find the nearest pixel that, at a whole scale, repeat each one equally often."""


class _Change(NamedTuple):
    """What becomes of one axis. Since lengths are whole, `scale` may differ a little from new / old."""

    axis: int
    old: int
    new: int
    scale: float


def _scaled(length: int, scale: float) -> int:
    """The product is rounded to float32 first, as in ONNX Runtime, so 0.7 of 10 is 7."""
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= 64:
        return length * numerator // denominator  # Other sizes can be proved equal to this one.
    # Veltkamp's split keeps the top 24 bits in Python's own arithmetic, so a symbolic length stays open.
    product = length * scale
    spread = product * (2**29 + 1)
    return math.floor(spread - (spread - product))


def _changes(
    x: Array, axes: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[_Change]:
    if bool(scales) == bool(sizes):
        raise bad_value("Exactly one of `scales` and `sizes` must be given.")
    if len(scales or sizes) != len(axes) or any(scale <= 0 for scale in scales) or any(size < 0 for size in sizes):
        raise bad_value(f"There must be {len(axes)} positive scales or sizes, but they are {list(scales or sizes)}.")
    lengths = [x.shape[axis] for axis in axes]
    if scales:
        sizes = [_scaled(old, scale) for old, scale in zip(lengths, scales)]
    else:
        scales = [max(new, 1) / max(old, 1) for old, new in zip(lengths, sizes)]
        if policy != "stretch":
            choose = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
            scales = [choose(scales)] * len(axes)
            sizes = [math.floor(old * scale + 0.5) for old, scale in zip(lengths, scales)]
    return [_Change(*fields) for fields in zip(axes, lengths, sizes, scales)]


def _places(change: _Change, transformation: str, region: Array, dtype: np.dtype) -> Array:
    """Where along the input each output is read. The rounding of these decides which pixel a boundary gets."""
    _, old, new, scale = change
    output = np.arange(new, dtype=dtype)
    match transformation:
        case "asymmetric":
            return output / scale
        case "tf_half_pixel_for_nn":
            return (output + 0.5) / scale
        case "pytorch_half_pixel":
            return np.where(new > 1, (output + 0.5) / scale - 0.5, 0)
        case "half_pixel":
            return (output + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (old - new / scale) / 2 + (output + 0.5) / scale - 0.5
        case "align_corners":
            return output * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            start, end = region.astype(dtype)
            if new == 1:
                return output + (start + end) / 2 * (old - 1)
            # Rounding must not carry the last output past the region's end, where it might be extrapolated.
            place = start * (old - 1) + output * (end - start) * (old - 1) / (new - 1)
            return np.where(output == new - 1, end * (old - 1), place)
    raise Unsupported(f"the coordinate_transformation_mode {transformation!r}")


def _along(values: Array, axis: int, x: Array) -> Array:
    return values.reshape(*values.shape, *[1] * (x.ndim - 1 - axis))


def _interpolated(
    x: Array, change: _Change, place: Array, cubic: float | None, antialias: int, exclude_outside: int
) -> Array:
    """Linear, or cubic with that coefficient. Antialiasing widens the kernel as much as the axis shrinks."""
    shrink = min(change.scale, 1) if antialias else 1
    reach = math.ceil((1 if cubic is None else 2) / shrink)
    pixels = np.floor(place) + np.arange(1 - reach, reach + 1, dtype=place.dtype)[:, None]
    distance = np.abs(pixels - place) * shrink
    weights = np.maximum(1 - distance, 0) if cubic is None else cubic_kernel(distance, cubic)
    if exclude_outside:
        weights = np.where((pixels >= 0) & (pixels < change.old), weights, 0)
    if antialias or exclude_outside:
        total = weights.sum(0)
        weights = weights / np.where(total == 0, 1, total)
    neighbours = np.take(x, pixels.astype(np.int64), change.axis, mode="clip")
    return (neighbours * _along(weights, change.axis, x)).sum(change.axis)


@operator("Resize", since=11, known=("scales", "sizes"))
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if mode not in ("nearest", "linear", "cubic"):
        raise Unsupported(f"the mode {mode!r}")
    rounded = chosen("nearest_mode", nearest_mode, _ROUNDINGS)
    axes, transformation = normalize_axis_tuple(axes or range(x.ndim), x.ndim), coordinate_transformation_mode
    is_cropped = transformation == "tf_crop_and_resize"
    if is_cropped and (roi is None or roi.shape != (2 * len(axes),)):
        raise bad_value(f"To crop, `roi` must have a start and an end for each of the {len(axes)} axes.")
    regions = roi.reshape(2, -1).T if is_cropped and roi is not None else [None] * len(axes)

    y = x if mode == "nearest" else widened(x)[0]
    for change, region in zip(_changes(x, axes, scales or (), sizes or (), keep_aspect_ratio_policy), regions):
        # To ask whether a spatial size changes would tie a program with symbolic sizes to the answer.
        if not is_cropped and (scales or change.axis < 2) and (change.scale == 1) & (change.new == change.old):
            continue
        place = _places(change, transformation, region, np.dtype(np.float32) if mode == "nearest" else y.dtype)
        if mode != "nearest":
            y = _interpolated(y, change, place, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
        elif scales and change.scale % 1 == 0 and (transformation, nearest_mode) in _REPEATING:
            y = np.repeat(y, int(change.scale), change.axis)
        else:
            y = np.take(y, rounded(place).astype(np.int64), change.axis, mode="clip")
        if is_cropped:
            is_outside = _along((place < 0) | (place > change.old - 1), change.axis, y)
            y = np.where(is_outside, np.asarray(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


@operator("Resize", since=10, known=("scales",))
@operator("Upsample", since=9, known=("scales",))
def upsample(x: Array, scales: Sequence[float], *, mode: str = "nearest") -> Array:
    """These versions leave the rounding open. ONNX Runtime's is up where an axis shrinks, and down where it grows."""
    shrinking, growing = [min(scale, 1) for scale in scales], [max(scale, 1) for scale in scales]
    for part, rounding in (shrinking, "ceil"), (growing, "floor"):
        x = resize(x, None, part, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding)
    return x


@operator("Upsample", since=7)
def upsample_by_attribute(x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    return upsample(x, scales, mode=mode)


@operator("Upsample")
def upsample_image(x: Array, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Array:
    return upsample(x, (1, 1, height_scale, width_scale), mode=mode.removeprefix("bi"))
