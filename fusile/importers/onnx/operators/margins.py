"""Padding and cropping, and moving blocks of pixels to and from the channels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import fusile as fs
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array
from fusile.nn.options import axis_of


def _cropped(x: Array, widths: list[tuple[int, int]]) -> Array:
    """`x` without the margins whose widths are negative."""
    kept = [slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, widths)]
    return x[tuple(kept)]


@operator("Pad", since=11, known=("pads", "axes"))
def pad(
    x: Array, pads: Sequence[int], fill: Array = None, axes: Sequence[int] | None = None, *, mode: str = "constant"
) -> Array:
    """`pads` has the widths before each of `axes`, and then those after. A negative width crops."""
    axes = range(x.ndim) if axes is None else [axis_of(x.shape, axis) for axis in axes]
    fs.require(len(pads) == 2 * len(axes), f"There must be two pads for each of {len(axes)} axes, not {len(pads)}.")
    given = dict(zip(axes, zip(pads, pads[len(axes) :])))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    for size, (before, after) in zip(x.shape, widths):
        fs.require(before + size + after >= 0, "The pads crop more than an axis holds.")
    margins = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not x.ndim:
        return x
    if mode == "constant":
        fill = np.zeros((), x.dtype) if fill is None or fill.size == 0 else fill.reshape(())
        return _cropped(np.pad(x, margins, constant_values=fill), widths)
    # What is cropped is not there to be repeated.
    return np.pad(_cropped(x, widths), margins, chosen("mode", mode, {way: way for way in ("edge", "reflect", "wrap")}))


@operator("Pad", since=2)
def pad_by_attributes(x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.asarray(value, x.dtype), mode=mode)


@operator("Pad")
def pad_by_paddings(x: Array, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@operator("CenterCropPad", known=("shape",))
def center(x: Array, shape: Sequence[int], *, axes: Sequence[int] | None = None) -> Array:
    """An odd element is added to, or taken from, the far end."""
    axes = range(x.ndim) if axes is None else axes
    changes = [size - x.shape[axis] for axis, size in zip(axes, shape, strict=True)]
    befores = [max(change, 0) // 2 - max(-change, 0) // 2 for change in changes]
    return pad(x, [*befores, *(change - before for change, before in zip(changes, befores))], None, axes)


BLOCK_ORDERS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}
"""From [batch, channel, row, row in block, column, column in block] to the order in which blocks lie in the depth."""


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, rows, columns = x.shape
    rows, columns = rows // blocksize, columns // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    return blocks.transpose(chosen("mode", mode, BLOCK_ORDERS)).reshape(batch, channels * blocksize**2, rows, columns)


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, depth, rows, columns = x.shape
    order = chosen("mode", mode, BLOCK_ORDERS)
    sizes = batch, depth // blocksize**2, rows, blocksize, columns, blocksize
    blocks = x.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in range(6)])
    return blocks.reshape(batch, sizes[1], rows * blocksize, columns * blocksize)
