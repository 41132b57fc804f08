"""Batching: one function that does for every member of a batch what another does for one, with no loop over them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlir import ir

from fusile.dialects import reading, sizes
from fusile.dialects.builder import new_module
from fusile.dialects.control import Body
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.opdef import Kind, require
from fusile.dialects.sizes import Size
from fusile.dialects.types import TensorType
from fusile.passes.batch.control import Batcher
from fusile.passes.batch.ops import batch_op, move_axis
from fusile.passes.rewrite import main_of
from fusile.passes.target import Target

__all__ = ["batch", "batch_main", "batch_op", "place_batch"]

BATCH_AXIS = "fusile.batch_axis"
"""On an argument of `main`: where `batch_main` adds the batch."""
_TYPICAL_SIZE = 128


def batch(
    b: FlowBuilder, body: Body, arguments: Sequence[ir.Value], axes: Sequence[int | None], size: Size
) -> list[tuple[ir.Value, int | None]]:
    """Write `body` for `size` members, and give each result with the axis of its batch.

    Each argument has the batch at its entry of `axes`. None marks an argument or a result that all members share.
    """
    batcher, location = Batcher(b, size), b.location
    results = batcher.run(body, [batcher.along(*pair) for pair in zip(arguments, axes, strict=True)])
    b.location = location
    return [(value, 0 if varies else None) for value, varies in results]


def place_batch(b: FlowBuilder, value: ir.Value, axis: int | None, destination: int, size: Size) -> ir.Value:
    """A result of `batch`, with its batch at `destination`. One that the members share is repeated."""
    batcher = Batcher(b, size)
    return move_axis(b, batcher.rows(batcher.along(value, axis)), 0, destination)


def batch_main(module: ir.Module, target: Target) -> ir.Module:
    """Add an axis of a new size to each argument that has a `fusile.batch_axis`, or else in front of all of them."""
    source, symbols = main_of(module), reading.symbols(module)
    marks = source.argument_attributes(BATCH_AXIS, Kind.INT) or dict.fromkeys(range(len(source.arguments)), 0)
    name = next(name for count in itertools.count() if (name := f"B{count or ''}") not in symbols)
    b, size = FlowBuilder(new_module(symbols | {name: _TYPICAL_SIZE})), sizes.symbol(name)
    arguments, axes = [], [marks.get(number) for number in range(len(source.arguments))]
    for (shape, dtype), axis in zip(map(reading.type_of, source.arguments), axes):
        require(axis is None or 0 <= axis <= len(shape), f"an array of rank {len(shape)} cannot gain an axis {axis}")
        arguments.append(b.argument(TensorType(shape if axis is None else (*shape[:axis], size, *shape[axis:]), dtype)))
    b.finish([value for value, _ in batch(b, Body(source, []), arguments, axes, size)])
    return b.module
