"""Slices whose starts are values of the program, as gathers and scatters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusile.dialects.flow import FlowBuilder
from fusile.dialects.types import INT64, Shape
from fusile.frontend.rolling.steps import Value


class MovingSlice:
    def __init__(
        self, builder: FlowBuilder, moving: Mapping[int, Value], starts: Shape, steps: tuple[int, ...], shape: Shape
    ) -> None:
        """`moving` has an int64[] for some axes, which is added to their `starts`."""
        self._b, self._moving, self._starts, self._steps, self._shape = builder, moving, starts, steps, shape
        self._axes = tuple(axis for axis, length in enumerate(shape) if axis in moving or length == 1)
        self._long = [axis for axis in self._axes if shape[axis] != 1]
        self._rest = [axis for axis in range(len(shape)) if axis not in self._axes]
        self._kept = sorted(self._long + self._rest)
        self._indices = list(map(self._index, self._axes))

    def read(self, source: Value) -> Value:
        op, order = self._b.op, self._long + self._rest
        gathered = op("gather", source, *self._indices, axes=self._axes)
        part = op("slice", gathered, **self._within(), shape=self._lengths(order))
        return op("reshape", op("transpose", part, permutation=tuple(map(order.index, self._kept))), shape=self._shape)

    def write(self, base: Value, update: Value) -> Value:
        op, order = self._b.op, self._long + self._rest
        update = op("reshape", update, shape=self._lengths(self._kept))
        update = op("transpose", update, permutation=tuple(map(self._kept.index, order)))
        whole = self._b.type_of(base).shape
        if any(
            (self._starts[axis], self._steps[axis], self._shape[axis]) != (0, 1, whole[axis]) for axis in self._rest
        ):
            update = op("update_slice", op("gather", base, *self._indices, axes=self._axes), update, **self._within())
        return op("scatter", base, update, *self._indices, axes=self._axes, combine="replace")

    def _lengths(self, axes: list[int]) -> Shape:
        return tuple(self._shape[axis] for axis in axes)

    def _within(self) -> dict[str, Any]:
        """Where the slice lies in what is gathered."""
        count = len(self._long)
        starts, steps = ([row[axis] for axis in self._rest] for row in (self._starts, self._steps))
        return {"starts": (*[0] * count, *starts), "steps": (*[1] * count, *steps)}

    def _index(self, axis: int) -> Value:
        op, shape = self._b.op, self._lengths(self._long)
        start = op("size", value=self._starts[axis])
        start = op("add", start, self._moving[axis]) if axis in self._moving else start
        index = op("broadcast", start, shape=shape, axes=())
        if axis not in self._long:
            return index
        along = op("broadcast", op("iota", shape=(self._shape[axis],)), shape=shape, axes=(self._long.index(axis),))
        return op("add", index, op("multiply", along, op("constant", value=INT64.type(self._steps[axis]), shape=shape)))
