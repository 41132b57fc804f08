"""Range checks on integer arrays. A check that the value's origin already proves is left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.opdef import Role
from fusile.dialects.segments import OWNERS
from fusile.dialects.sizes import Size, is_nonnegative
from fusile.dialects.types import BOOL, INT64, Shape
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.arrays.dispatch import misuse
from fusile.frontend.arrays.values import op
from fusile.frontend.numpy.common import np_, size_scalar
from fusile.frontend.trace import current

Interval: TypeAlias = "tuple[Size, Size]"
"""Both ends are included."""

_ANY: Interval = (-(2**63), 2**63 - 1)


def interval(value: ir.Value, depth: int = 8) -> Interval:
    """Limits on the elements of an int64 value."""
    producer = current().producer(value)
    if producer is None or not depth:
        return current().intervals.get(value, _ANY)
    name, operands, attributes = producer.name, producer.operands, producer.attributes
    if name in ("constant", "size"):
        number = attributes["value"] if name == "size" else int(attributes["value"])
        return number, number
    if name == "iota":
        return 0, attributes["shape"][0] - 1
    if name in ("argsort", "argreduce"):
        return 0, values.shape_of(operands[0])[attributes["axis"]] - 1
    if name in ("cast", "bitwise_and") and (greatest := _greatest(value, depth)) is not None:
        return 0, greatest
    if name == OWNERS:
        return 0, values.shape_of(operands[0])[0]
    if producer.definition.role is Role.REINDEX or name == "gather":
        return interval(operands[0], depth - 1)
    if name not in ("add", "subtract", "multiply", "maximum", "minimum", "remainder"):
        return _ANY
    (a, b), (c, d) = (interval(operand, depth - 1) for operand in operands)
    if name in ("maximum", "minimum"):
        pick = getattr(sizes, name)
        return pick(a, c), pick(b, d)
    if name == "remainder":
        return (0, d - 1) if is_nonnegative(c - 1) else _ANY
    if name == "multiply" and not (is_nonnegative(a) and is_nonnegative(c)):
        return _ANY
    ends = {"add": (a + c, b + d), "subtract": (a - d, b - c), "multiply": (a * c, b * d)}[name]
    may_wrap = any(abs(coefficient) > 2**62 for end in ends for _, coefficient in sizes.terms_of(end))
    return _ANY if may_wrap else ends


def _greatest(value: ir.Value, depth: int) -> int | None:
    """A limit on elements of any dtype, if they are integers that cannot be negative, as a field of bits is."""
    dtype, producer = values.dtype_of(value), current().producer(value)
    if dtype.kind not in "iu":
        return 1 if dtype == BOOL else None
    most = int(np.iinfo(dtype).max)
    found: list[int | None] = [most] if dtype.kind == "u" else []
    if producer is None or not depth:
        return most if found else None
    if (name := producer.name) == "constant":
        found.append(int(producer.attributes["value"]))
    elif name in ("cast", "bitwise_and", "broadcast", "reshape", "transpose"):
        found += [_greatest(operand, depth - 1) for operand in producer.operands]
    elif name == "concatenate":
        limits = [_greatest(operand, depth - 1) for operand in producer.operands]
        found.append(None if None in limits else max(limit or 0 for limit in limits))
    elif name == "right_shift":
        limit, count = _greatest(producer.operands[0], depth - 1), _constant(producer.operands[1])
        found.append(limit >> count if limit is not None and count is not None and count >= 0 else None)
    return min((limit for limit in found if limit is not None and 0 <= limit <= most), default=None)


def _constant(value: ir.Value) -> int | None:
    while (producer := current().producer(value)) and producer.name == "broadcast":
        value = producer.operands[0]
    return int(producer.attributes["value"]) if producer and producer.name == "constant" else None


def is_within(ends: Interval, low: Size, high: Size | None) -> bool:
    return is_nonnegative(ends[0] - low) and (high is None or is_nonnegative(high - ends[1]))


def require_within(
    value: ir.Value, low: Size, high: Size | None, kind: type[Exception], message: Callable[[int], str], uses: Size = 1
) -> Interval:
    """Raise `kind` unless each element lies from `low` to `high`: now if they are fixed, or else at run time.

    Nothing is required if the number of `uses` is 0.
    """
    ends, shape = interval(value), values.shape_of(value)
    if 0 in shape or uses == 0 or is_within(ends, low, high):
        return ends
    if known.is_fixed(value):
        contents = known.compute(value)
        ends = int(contents.min()), int(contents.max())
        if is_within(ends, low, high):
            return ends
        if isinstance(low, int) and isinstance(high, int | None) and isinstance(uses, int):
            raise misuse(kind, message(ends[0] if ends[0] < low else ends[1]))

    def extreme(combine: str) -> Tracer:
        return Tracer.new(op("reduce", value, combine=combine, axes=tuple(range(len(shape)))) if shape else value)

    detail = extreme("minimum")
    failed = detail < size_scalar(low)
    if high is not None:
        largest = extreme("maximum")
        failed, detail = failed | (largest > size_scalar(high)), np_.where(failed, detail, largest)
    require(failed if isinstance(uses, int) else failed & (size_scalar(uses) > 0), kind, message, detail)
    return ends


def require(failed: Tracer, kind: type[Exception], message: Callable[[int], str], detail: Tracer | None = None) -> None:
    """Raise `kind` at run time if the scalar `failed` is true."""
    number = values.constant(0, INT64) if detail is None else detail.load()
    current().check(failed.load(), number, lambda found: misuse(kind, message(found)))


def position(index: Tracer, shape: Shape, size: Size, axis: int) -> ir.Value:
    """An integer array as indices from 0 into an axis of `size`, broadcast to `shape`."""
    value = values.cast(index.load(), INT64)
    # NumPy checks no index that is broadcast to an empty shape.
    uses = 1 if index.sizes == shape else sizes.product(shape)
    lowest, _ = require_within(value, -size, size - 1, IndexError, lambda found: out_of_bounds(found, axis, size), uses)
    if not is_nonnegative(lowest):
        signed = Tracer.new(value)
        value = np_.where(signed < 0, signed + size_scalar(size), signed).load()
    return values.broadcast(value, shape)


def out_of_bounds(index: Size, axis: int, size: Size) -> str:
    return f"index {index} is out of bounds for axis {axis} with size {size}"


def by_mode(index: Tracer, size: Size, mode: str) -> Tracer:
    """An int64 `index` wrapped or clipped to `size`, or left to be checked, as a `mode=` keyword asks."""
    if mode == "wrap":
        return index % size_scalar(size)
    if mode == "clip":
        return np_.minimum(np_.maximum(index, 0), size_scalar(size - 1))
    if mode != "raise":
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    return index
