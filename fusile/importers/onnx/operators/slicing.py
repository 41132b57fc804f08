"""Operators that take parts of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array

_ENDLESS = 2**62
"""Exporters write a bound that is left open as the greatest or least integer, or one near it."""


@operator("Slice", since=10, known=("starts", "ends", "axes", "steps"))
def slice_(
    data: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Array:
    axes = normalize_axis_tuple(tuple(range(len(starts)) if axes is None else axes), data.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("its starts, ends, axes and steps differ in length")
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if step < 0 and start < -data.shape[axis]:
            start = 0  # ONNX clamps it to the first element, where Python takes nothing.
        is_open = end >= _ENDLESS if step > 0 else end <= -_ENDLESS
        index[axis] = slice(start, None if is_open else end, step)
    return data[tuple(index)]


@operator("Slice")
def slice_by_attributes(
    data: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return slice_(data, starts, ends, axes)


def parts_of(data: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if any(size < 0 for size in sizes) or sum(sizes) != data.shape[axis]:
        raise ValueError(f"an axis of {data.shape[axis]} cannot be split into {tuple(sizes)}")
    before = (slice(None),) * normalize_axis_index(axis, data.ndim)
    return [data[(*before, slice(end - size, end))] for size, end in zip(sizes, itertools.accumulate(sizes))]


@operator("Split", since=13, known=("split",))
def split(
    data: Array, split: Sequence[int] | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Array, ...]:
    length = data.shape[normalize_axis_index(axis, data.ndim)]
    if num_outputs is not None:
        if split is not None:
            raise ValueError("it has both `split` and `num_outputs`")
        size = (length + num_outputs - 1) // num_outputs
        split = [*[size] * (num_outputs - 1), length - size * (num_outputs - 1)]
    sizes = split or [length // outputs] * outputs
    if len(sizes) < outputs:
        raise ValueError(f"it has {len(sizes)} parts for {outputs} outputs")
    return tuple(parts_of(data, sizes, axis))


@operator("Split", known=("sizes",))
def split_by_attribute(
    data: Array, sizes: Sequence[float] | None = None, *, axis: int = 0, outputs: int, **attributes: Sequence[int]
) -> tuple[Array, ...]:
    """The first opset may also give the sizes as an input, of the data's own type."""
    return split(data, attributes.get("split") or list(map(int, sizes or ())) or None, axis=axis, outputs=outputs)


@operator("Gather")
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    if indices.dtype.kind != "i":
        raise TypeError(f"its indices are {indices.dtype}, and not integers")
    before = (slice(None),) * normalize_axis_index(axis, data.ndim)
    return data[(*before, indices.item() if indices.ndim == 0 and is_known(indices) else indices)]
