"""A view that merges the axes under one mask."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.sizes import product
from fusile.dialects.types import Shape
from fusile.frontend.arrays import Tracer, layout, values
from fusile.frontend.trace import current

_DEEPEST = 64


def merged(x: Tracer, rank: int) -> Tracer:
    """A view with the first `rank` axes as one, whatever their strides."""
    shape = (product(x.sizes[:rank]), *x.sizes[rank:])
    return x.derive(_Merge(x.sizes[:rank], shape), shape, layout.dense_strides(shape), None) if rank > 1 else x


@dataclass(frozen=True)
class _Merge:
    sizes: Shape
    """Of the axes that are merged."""
    shape: Shape

    def read(self, source: ir.Value) -> ir.Value:
        return values.reshape(source, self.shape)

    def write(self, source: ir.Value, update: ir.Value) -> ir.Value:
        return split(update, self.sizes)


def split(merged: ir.Value, sizes: Shape) -> ir.Value:
    """A value with its first axis as `sizes`. Its formula is restated over those axes, where it can be.

    A kernel can then store it in place, and can walk a strided array with no division.
    """

    @functools.cache
    def restate(value: ir.Value, depth: int) -> ir.Value:
        op, shape = current().producer(value), (*sizes, *values.shape_of(value)[1:])
        if op is None or not depth:
            return values.reshape(value, shape)
        if op.name == "constant":
            return values.op("constant", **op.attributes | {"shape": shape})
        if op.name == "reshape":
            return values.reshape(op.operands[0], shape)
        if op.definition.role is Role.MAP:
            return values.op(op.name, *(restate(x, depth - 1) for x in op.operands), **op.attributes)
        if op.name != "broadcast":
            return values.reshape(value, shape)
        (operand,), axes = op.operands, tuple(axis + len(sizes) - 1 for axis in op.attributes["axes"])
        if op.attributes["axes"][:1] == (0,) and values.shape_of(operand)[0] != 1:
            operand, axes = restate(operand, depth - 1), (*range(len(sizes)), *axes[1:])
        return values.spread(operand, shape, axes)

    return restate(merged, _DEEPEST)
