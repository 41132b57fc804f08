"""The steps that lead from a buffer to a view. Each reads its source, and writes an update back into it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, DType, Shape
from fusile.frontend.arrays import values
from fusile.frontend.arrays.values import op, shape_of


class Step(Protocol):
    def read(self, source: ir.Value) -> ir.Value: ...

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        """`source`, with what `read` gives replaced by `update`."""


@dataclass(frozen=True)
class Region:
    """Any mix of slicing, integer indexing, transposing, new axes and broadcasting.

    Axis k of the source is read at `starts[k] + steps[k] * i`, where i runs along the view's axis `axes[k]`. If that is
    None, the source's axis is fixed at its start. The view repeats along the axes that no source axis follows.
    """

    shape: Shape
    starts: Shape
    steps: tuple[int, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def rearranging(shape: Shape, axes: tuple[int | None, ...]) -> Region:
        return Region(shape, (0,) * len(axes), (1,) * len(axes), axes)

    def then(self, after: Region) -> Region:
        moves = [(0, 1, None) if k is None else (after.starts[k], after.steps[k], after.axes[k]) for k in self.axes]
        return Region(
            after.shape,
            tuple(start + step * move[0] for start, step, move in zip(self.starts, self.steps, moves)),
            tuple(step * move[1] for step, move in zip(self.steps, moves)),
            tuple(move[2] for move in moves),
        )

    def strides(self, source: Shape) -> Shape:
        moved = {axis: step * stride for axis, step, stride in zip(self.axes, self.steps, source)}
        return tuple(moved.get(axis, 0) for axis in range(len(self.shape)))

    def offset(self, strides: Shape) -> Size:
        return sum(map(operator.mul, self.starts, strides))

    @property
    def lengths(self) -> Shape:
        return tuple([1 if axis is None else self.shape[axis] for axis in self.axes])

    @property
    def followed(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def _within(self, source: ir.Value, lengths: Shape) -> dict[str, Any] | None:
        """Its starts and steps, or None if it covers all of `source`."""
        steps = tuple([1 if length == 1 else step for length, step in zip(lengths, self.steps)])
        covers = lengths == shape_of(source) and set(self.starts) <= {0} and set(steps) <= {1}
        return None if covers else {"starts": self.starts, "steps": steps}

    def read(self, source: ir.Value) -> ir.Value:
        if 0 in self.shape:
            return values.constant(0, values.dtype_of(source), self.shape)
        lengths, followed = self.lengths, self.followed
        if place := self._within(source, lengths):
            source = op("slice", source, **place, shape=lengths)
        if self._is_in_order(followed):
            return values.reshape(source, self.shape)
        source = values.reshape(source, tuple(self.shape[axis] for axis in followed))
        source = values.transpose(source, values.inverse(followed))
        return values.spread(source, self.shape, tuple(sorted(followed)))

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        lengths, followed = self.lengths, self.followed
        if not self._is_in_order(followed):
            kept = sorted(followed)
            update = values.reshape(update, tuple(self.shape[axis] for axis in kept))
            update = values.transpose(update, map(kept.index, followed))
        update, place = values.reshape(update, lengths), self._within(source, lengths)
        return op("update_slice", source, update, **place) if place else update

    def _is_in_order(self, followed: list[int]) -> bool:
        return followed == list(range(len(self.shape)))


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def read(self, source: ir.Value) -> ir.Value:
        return values.reshape(source, self.shape)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return values.reshape(update, shape_of(source))


@dataclass(frozen=True)
class Bitcast:
    dtype: DType

    def read(self, source: ir.Value) -> ir.Value:
        return _reinterpret(source, self.dtype)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return _reinterpret(update, values.dtype_of(source))


def _reinterpret(value: ir.Value, dtype: DType) -> ir.Value:
    # The IR's bool has no bits to show, and is a byte that is 0 or 1 in NumPy.
    has_bool = "b" in (dtype.kind, values.dtype_of(value).kind)
    return values.cast(value, dtype) if has_bool else op("bitcast", value, dtype=dtype)


@dataclass(frozen=True)
class Regrouping:
    """The bytes along the last axis as numbers of another size, with the least significant first."""

    dtype: DType

    def read(self, source: ir.Value) -> ir.Value:
        return _regroup(source, self.dtype)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return _regroup(update, values.dtype_of(source))


def _regroup(value: ir.Value, dtype: DType) -> ir.Value:
    old, new = (np.dtype(f"u{each.itemsize}") for each in (values.dtype_of(value), dtype))
    bits, (*outer, length) = _reinterpret(value, old), shape_of(value)
    if new.itemsize < old.itemsize:
        parts = (*outer, length, old.itemsize // new.itemsize)
        places = op("multiply", values.positions(parts, len(parts) - 1), values.filled(8 * new.itemsize, parts))
        bits = op("right_shift", values.spread(bits, parts, tuple(range(len(parts) - 1))), values.cast(places, old))
        return _reinterpret(values.reshape(values.cast(bits, new), (*outer, length * parts[-1])), dtype)
    count = new.itemsize // old.itemsize
    shape, zeros, ones = (*outer, length // count), (0,) * len(outer), (1,) * len(outer)

    def part(number: int) -> ir.Value:
        own = values.cast(op("slice", bits, starts=(*zeros, number), steps=(*ones, count), shape=shape), new)
        return op("left_shift", own, values.constant(8 * old.itemsize * number, new, shape)) if number else own

    return _reinterpret(functools.reduce(functools.partial(op, "bitwise_or"), map(part, range(count))), dtype)


@dataclass(frozen=True)
class Part:
    """The `real` or the `imag` parts of complex numbers."""

    name: str

    def read(self, source: ir.Value) -> ir.Value:
        return op(self.name, source)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return op("complex", *(update if name == self.name else op(name, source) for name in ("real", "imag")))


@dataclass(frozen=True)
class Interleaving:
    """Complex numbers as real ones, twice as many along the last axis; or the reverse."""

    def read(self, source: ir.Value) -> ir.Value:
        *outer, length = shape_of(source)
        if values.dtype_of(source).kind == "c":
            return self._apart(source, (*outer, 2 * length))
        return self._together(source, (*outer, length // 2))

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return (self._together if values.dtype_of(source).kind == "c" else self._apart)(update, shape_of(source))

    @staticmethod
    def _apart(z: ir.Value, shape: Shape) -> ir.Value:
        paired, axes = (*shape_of(z), 2), tuple(range(len(shape)))
        is_imag = values.cast(values.positions(paired, len(shape)), BOOL)
        parts = (values.spread(op(name, z), paired, axes) for name in ("imag", "real"))
        return values.reshape(op("where", is_imag, *parts), shape)

    @staticmethod
    def _together(x: ir.Value, shape: Shape) -> ir.Value:
        zeros, ones = (0,) * (len(shape) - 1), (1,) * (len(shape) - 1)
        return op("complex", *(op("slice", x, starts=(*zeros, n), steps=(*ones, 2), shape=shape) for n in range(2)))


@dataclass(frozen=True)
class Window:
    axis: int
    length: Size

    def read(self, source: ir.Value) -> ir.Value:
        return op("window", source, axis=self.axis, length=self.length)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        raise AssertionError("a view of windows is read-only")


@dataclass(frozen=True, eq=False)
class Pick:
    """The elements at `indices` along `axes`, laid out as by `gather`. The indices have one shape, and are in range."""

    axes: tuple[int, ...]
    indices: tuple[ir.Value, ...]
    combine: str = "replace"

    def read(self, source: ir.Value) -> ir.Value:
        return op("gather", source, *self.indices, axes=self.axes)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return op("scatter", source, update, *self.indices, axes=self.axes, combine=self.combine)

    def write_within(self, region: Region, source: ir.Value, update: ir.Value) -> ir.Value:
        """Write into `region` of `source` with one scatter, so that the rest of the region is never copied."""
        rank = len(shape_of(self.indices[0]))
        free = [axis for axis in range(len(region.shape)) if axis not in self.axes]
        placed = dict(zip(region.axes, zip(region.starts, region.steps, shape_of(source))))
        whole = [axis for axis in region.followed if axis in free and placed[axis] == (0, 1, region.shape[axis])]
        # A free axis that is not a whole axis of the source becomes one more axis of the indices.
        partial = [axis for axis in free if axis not in whole]
        shape = shape_of(self.indices[0]) + tuple(region.shape[axis] for axis in partial)
        update = values.transpose(update, [*range(rank), *(rank + free.index(axis) for axis in partial + whole)])

        def index(axis: int | None, start: Size, step: int) -> ir.Value:
            if axis is None:
                return values.filled(start, shape)
            if axis in partial:
                along = values.positions(shape, rank + partial.index(axis))
            else:
                along = values.spread(self.indices[self.axes.index(axis)], shape, tuple(range(rank)))
            along = along if step == 1 else op("multiply", along, values.filled(step, shape))
            return along if start == 0 else op("add", along, values.filled(start, shape))

        axes = tuple(k for k, axis in enumerate(region.axes) if axis not in whole)
        indices = tuple(index(region.axes[k], region.starts[k], region.steps[k]) for k in axes)
        return Pick(axes, indices, self.combine).write(source, update)


def extend(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """`steps` and then `step`, as one step where two can be."""
    last = steps[-1] if steps else None
    if isinstance(last, Region) and isinstance(step, Region):
        return (*steps[:-1], last.then(step))
    if isinstance(last, Reshape) and isinstance(step, Reshape):
        return (*steps[:-1], step)
    if isinstance(last, Part) and isinstance(step, Region | Reshape):
        # A write then touches only the numbers in the region, and not the parts of all.
        return (*extend(steps[:-1], step), last)
    return (*steps, step)


def read(source: ir.Value, steps: tuple[Step, ...]) -> ir.Value:
    for step in steps:
        source = step.read(source)
    return source


def write(source: ir.Value, steps: tuple[Step, ...], update: ir.Value) -> ir.Value:
    match steps:
        case ():
            return update
        case (Region() as region, Pick() as pick) if not set(pick.axes).isdisjoint(region.axes):
            return pick.write_within(region, source, update)
        case (step,):
            return step.write(source, update)
    return steps[0].write(source, write(steps[0].read(source), steps[1:], update))
