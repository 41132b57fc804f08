"""The ops of the array dialect that only rearrange one operand. Each folds into index arithmetic, and never copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusile.dialects.opdef import Kind, OpDef, Role, require
from fusile.dialects.sizes import (
    Extents,
    Size,
    differ,
    exact_quotient,
    floor_divide,
    is_nonnegative,
    product,
    remembered,
    total,
)
from fusile.dialects.types import Shape, TensorType, contiguous_strides

Index = tuple[Size, ...]


def check_axes(axes: tuple[int, ...], rank: int) -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
    require(valid, f"{list(axes)} are not distinct axes of an array of rank {rank}")


def check_region(shape: Shape, starts: Shape, steps: tuple[int, ...], lengths: Shape) -> None:
    require(len(shape) == len(starts) == len(steps) == len(lengths), "it needs a start, step and length for each axis")
    require(all(steps), "a step cannot be 0")
    for axis, (size, start, step, length) in enumerate(zip(shape, starts, steps, lengths)):
        if type(size) is type(start) is type(length) is int and 0 <= start <= start + step * (length - 1) < size:
            continue
        for end in (start, start + step * (length - 1)) if is_nonnegative(length - 1) else ():
            if is_nonnegative(-1 - end) or is_nonnegative(end - size):
                require(False, f"index {end} is outside axis {axis}, of size {size}")


def region(starts: tuple[int, ...], steps: tuple[int, ...], lengths: tuple[int, ...]) -> tuple[Any, ...]:
    """The NumPy index of a slice."""
    spans = [
        (start, start + step * length, step) if length else (0, 0, 1)
        for start, step, length in zip(starts, steps, lengths)
    ]
    return (*(slice(start, stop if stop >= 0 else None, step) for start, stop, step in spans), ...)


def flatten(index: Index, strides: Shape) -> Size:
    return total(position * stride for position, stride in zip(index, strides))


def _broadcast_type(x: TensorType, shape: Shape, axes: tuple[int, ...]) -> TensorType:
    check_axes(axes, len(shape))
    fits = len(axes) == len(x.shape) and all(size in (1, shape[axis]) for size, axis in zip(x.shape, axes))
    require(fits and list(axes) == sorted(axes), f"{x} does not broadcast along axes {list(axes)} of {list(shape)}")
    return TensorType(shape, x.dtype)


def _broadcast(x: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    return np.broadcast_to(np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


def _broadcast_source(index: Index, source: Shape, extents: Extents, shape: Shape, axes: tuple[int, ...]) -> Index:
    return tuple(0 if size == 1 else index[axis] for size, axis in zip(source, axes))


def _transpose_type(x: TensorType, permutation: tuple[int, ...]) -> TensorType:
    require(sorted(permutation) == list(range(len(x.shape))), f"{list(permutation)} does not permute the axes of {x}")
    return TensorType(tuple(x.shape[axis] for axis in permutation), x.dtype)


def _transpose_source(index: Index, source: Shape, extents: Extents, permutation: tuple[int, ...]) -> Index:
    return tuple(index[permutation.index(axis)] for axis in range(len(source)))


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    require(not differ(x.size, product(shape)), f"{x} has {x.size} elements, not {product(shape)}")
    return TensorType(shape, x.dtype)


def _reshape_source(index: Index, source: Shape, extents: Extents, shape: Shape) -> Index:
    """Runs of axes with equal products map to each other, so only an axis that is merged needs a division."""
    return _reshaped(index, source, tuple(extents.items()), shape)


@remembered
def _reshaped(index: Index, source: Shape, ranges: tuple[tuple[str, Size], ...], shape: Shape) -> Index:
    extents = dict(ranges)
    result: list[Size] = []
    old = new = 0
    while old < len(source):
        old_end, new_end = _matching_runs(source[old:], shape[new:])
        lengths, run = source[old : old + old_end], slice(new, new + new_end)
        flat = flatten(index[run], contiguous_strides(shape[run]))
        above: Size = 0
        for length, stride in zip(lengths, contiguous_strides(lengths)):
            here = floor_divide(flat, stride, extents)
            result.append(0 if length == 1 else here - above * length)
            above = above if length == 1 else here
        old, new = old + old_end, new + new_end
    return tuple(result)


@remembered
def _matching_runs(old: Shape, new: Shape) -> tuple[int, int]:
    """The shortest leading runs of two shapes that hold equally many elements."""
    for old_end in range(1, len(old)):
        for new_end in range(len(new) + 1):
            if exact_quotient(product(old[:old_end]), product(new[:new_end])) == 1:
                return old_end, new_end
    return len(old), len(new)


def _slice_type(x: TensorType, starts: Shape, steps: tuple[int, ...], shape: Shape) -> TensorType:
    check_region(x.shape, starts, steps, shape)
    return TensorType(shape, x.dtype)


def slice_source(index: Index, starts: Shape, steps: tuple[int, ...]) -> Index:
    return tuple(start + step * position for position, start, step in zip(index, starts, steps))


def _windows(x: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Unlike NumPy's function, this may give no windows."""
    shape = (*x.shape[:axis], x.shape[axis] - length + 1, *x.shape[axis + 1 :], length)
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides, x.strides[axis]), writeable=False)


def _window_type(x: TensorType, axis: int, length: Size) -> TensorType:
    check_axes((axis,), len(x.shape))
    require(not is_nonnegative(length - x.shape[axis] - 1), f"a window of {length} is longer than axis {axis} of {x}")
    return TensorType((*x.shape[:axis], x.shape[axis] - length + 1, *x.shape[axis + 1 :], length), x.dtype)


def _window_source(index: Index, source: Shape, extents: Extents, axis: int, length: Size) -> Index:
    return (*index[:axis], index[axis] + index[-1], *index[axis + 1 : -1])


def _row(
    name: str,
    attributes: Mapping[str, Kind],
    infer: Callable[..., Any],
    evaluate: Callable[..., Any],
    source: Callable[..., Index],
) -> OpDef:
    return OpDef(name, ("x",), infer, attributes, evaluate, source, Role.REINDEX, cost=0)


def _marker(name: str, attributes: Mapping[str, Kind]) -> OpDef:
    return _row(name, attributes, lambda x, **_: x, lambda x, **_: x, lambda index, source, extents, **_: index)


OPS = [
    # Its operand, with no derivative.
    _marker("stop_gradient", {}),
    # Its operand, as a value that equals no other, so that what is computed again from it is not merged with the first.
    _marker("again", {"number": Kind.INT}),
    # Its operand, which is read from a copy in C order.
    _marker("stored", {}),
    # Axis k of the operand becomes axis `axes[k]` of the result. Only a literal size of 1 stretches.
    _row("broadcast", {"shape": Kind.SHAPE, "axes": Kind.INTS}, _broadcast_type, _broadcast, _broadcast_source),
    _row(
        "transpose",
        {"permutation": Kind.INTS},
        _transpose_type,
        lambda x, permutation: x.transpose(permutation),
        _transpose_source,
    ),
    _row("reshape", {"shape": Kind.SHAPE}, _reshape_type, lambda x, shape: x.reshape(shape), _reshape_source),
    # Element i of an axis is element `start + step*i` of the operand's. With starts of 0 and steps of 1, this also
    # restates a size as another expression that a guard has made equal.
    _row(
        "slice",
        {"starts": Kind.SIZES, "steps": Kind.INTS, "shape": Kind.SHAPE},
        _slice_type,
        lambda x, starts, steps, shape: x[region(starts, steps, shape)],
        lambda index, source, extents, starts, steps, shape: slice_source(index, starts, steps),
    ),
    # `sliding_window_view` along one axis: the window is a new last axis.
    _row(
        "window",
        {"axis": Kind.INT, "length": Kind.SIZE},
        _window_type,
        _windows,
        _window_source,
    ),
]
