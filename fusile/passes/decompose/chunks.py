"""Cutting one axis of an array into chunks."""

from __future__ import annotations

import string
from typing import Any

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.dialects.types import Shape
from fusile.passes.rewrite import Rewriter


def replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def span(r: Rewriter, x: ir.Value, axis: int, start: Size, length: Size) -> ir.Value:
    shape = r.type_of(x).shape
    starts = replaced((0,) * len(shape), axis, start)
    return r.op("slice", x, starts=starts, steps=(1,) * len(shape), shape=replaced(shape, axis, length))


def even_chunk(length: Size, least: int, step: int = 1) -> int:
    """A size from `least` up to twice that, which leaves no remainder if any does."""
    sizes = range(least, 2 * least, step) if isinstance(length, int) else ()
    return next((size for size in sizes if length % size == 0), least)


def whole_chunks(r: Rewriter, x: ir.Value, axis: int, size: Size) -> ir.Value:
    """`x` without its remainder, and with `axis` as two: which chunk, and where in it."""
    shape = r.type_of(x).shape
    count = shape[axis] // size
    return r.op("reshape", span(r, x, axis, 0, count * size), shape=(*shape[:axis], count, size, *shape[axis + 1 :]))


def remainder(r: Rewriter, x: ir.Value, axis: int, size: Size) -> ir.Value:
    length = r.type_of(x).shape[axis]
    return span(r, x, axis, length // size * size, length % size)


def padded(r: Rewriter, x: ir.Value, axis: int, length: Size, value: Any) -> ir.Value:
    shape = r.type_of(x).shape
    padding = r.op("constant", value=value, shape=replaced(shape, axis, length - shape[axis]))
    return r.op("concatenate", x, padding, axis=axis)


def unused_label(sizes: dict[str, Size]) -> str | None:
    return next((letter for letter in string.ascii_letters if letter not in sizes), None)


def label_sizes(r: Rewriter, op: Op) -> dict[str, Size]:
    parts = split_subscripts(op.attributes["subscripts"])
    return {label: size for x, part in zip(op.operands, parts) for label, size in zip(part, r.type_of(x).shape)}
