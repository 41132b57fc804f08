"""The transposes of the linear ops.

Each takes the result's cotangent `g`, and gives that of the operand at `position`, added to the `total` so far. One
that touches a few elements adds them in place, so that it costs no more than the op did.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mlir import ir

from fusile.dialects.array import OVERWRITING
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size, is_nonnegative
from fusile.dialects.types import INT64, Shape, TensorType
from fusile.passes.differentiate.writer import Values, Writer, replaced
from fusile.passes.indexing import ALWAYS_UNROLLED

_SHORT_WINDOW = 8
_SMALL_PART = 8
"""A slice is small if its array holds more than this many like it."""


class Use(NamedTuple):
    """One operand of an op."""

    op: Op
    operands: Values
    position: int
    type: TensorType


def is_linear(op: Op) -> bool:
    """Whether it is linear in all of its `sources` together."""
    combines = ("add", "subtract", *OVERWRITING) if op.name == "scatter" else ("add",)
    return op.name in TRANSPOSES and op.attributes.get("combine", "add") in combines


def is_small(part: Size, whole: Size) -> bool:
    """It goes by how they grow, so `x[1:]` is large whatever the length of `x`."""
    excess = _SMALL_PART * part - whole
    return excess < 0 if isinstance(excess, int) else not is_nonnegative(excess.terms[0][1])


def is_short_window(op: Op) -> bool:
    return isinstance(length := op.attributes["length"], int) and 0 < length <= _SHORT_WINDOW


def _added(rule: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    return lambda w, use, g, total: w.add(total, rule(w, use, g, **use.op.attributes))


def _where(w: Writer, use: Use, g: ir.Value) -> ir.Value:
    branches = (g, w.zeros(use.type.shape, g))
    taken = w.op("where", use.operands[0], *(branches if use.position == 1 else branches[::-1]))
    w.masked.add(taken)
    w.coverage.part(taken, g, use.operands[0], use.position == 1)
    return taken


def _broadcast(w: Writer, use: Use, g: ir.Value, shape: Shape, axes: tuple[int, ...]) -> ir.Value:
    kept = [axis for axis, size in zip(axes, use.type.shape) if size == shape[axis]]
    summed = tuple(axis for axis in range(len(shape)) if axis not in kept and shape[axis] != 1)
    return w.reshape(w.op("reduce", g, combine="add", axes=summed) if summed else g, use.type.shape)


def _reduce(w: Writer, use: Use, g: ir.Value, combine: str, axes: tuple[int, ...]) -> ir.Value:
    return w.spread(g, use.type.shape, (axis for axis in range(len(use.type.shape)) if axis not in axes))


def _cumulate(w: Writer, use: Use, g: ir.Value, combine: str, axis: int) -> ir.Value:
    return w.flip(w.op("cumulate", w.flip(g, axis), combine=combine, axis=axis), axis)


def _concatenate(w: Writer, use: Use, g: ir.Value, axis: int) -> ir.Value:
    start = w.type_of(use.operands[0]).shape[axis] if use.position else 0
    return w.along(g, axis, start, use.type.shape[axis])


def _update_slice(w: Writer, use: Use, g: ir.Value, **region: Any) -> ir.Value:
    if use.position == 1:
        return w.op("slice", g, shape=use.type.shape, **region)
    return w.op("update_slice", g, w.zeros(w.type_of(use.operands[1]).shape, g), **region)


def _slice(w: Writer, use: Use, g: ir.Value, total: ir.Value | None) -> ir.Value:
    return _add_to_region(w, use.type, g, total, use.op.attributes["starts"], use.op.attributes["steps"])


def _add_to_region(
    w: Writer, whole: TensorType, g: ir.Value, total: ir.Value | None, starts: Shape, steps: tuple[int, ...]
) -> ir.Value:
    part, region = w.type_of(g), {"starts": starts, "steps": steps}
    if part == whole and all(abs(step) == 1 for step in steps):
        return w.add(total, w.op("slice", g, shape=part.shape, **region))
    if (stuffed := _stuffed(w, g, whole.shape, starts, steps)) is not None:
        return w.add(total, stuffed)
    if total is None or not is_small(part.size, whole.size):
        return w.add(total, w.op("update_slice", w.zeros(whole.shape, g), g, **region))
    total, g = w.alike(total, g)
    return w.op("update_slice", total, w.add(w.op("slice", total, shape=part.shape, **region), g), **region)


def _stuffed(w: Writer, g: ir.Value, whole: Shape, starts: Shape, steps: tuple[int, ...]) -> ir.Value | None:
    """For a slice that takes one of every few elements, as `x[1::2]` does: `g` with zeros between its own.

    A choice along new axes fuses with what is added to it, whereas a strided write is a kernel of its own.
    """
    part = w.type_of(g).shape
    if not all(0 < step <= ALWAYS_UNROLLED and size * step == full for size, step, full in zip(part, steps, whole)):
        return None
    if math.prod(steps) > _SMALL_PART:
        return None
    shape = tuple(itertools.chain(*zip(part, steps)))
    g = w.spread(g, shape, range(0, len(shape), 2))
    for axis, (start, step) in enumerate(zip(starts, steps)):
        if step > 1:
            phase = w.spread(w.op("size", value=start), shape, ())
            g = w.scaled(g, w.op("equal", w.positions(shape, 2 * axis + 1), phase))
    return w.reshape(g, whole)


def _window(w: Writer, use: Use, g: ir.Value, total: ir.Value | None) -> ir.Value:
    axis, length = use.op.attributes["axis"], use.op.attributes["length"]
    shape, rank = use.op.type.shape[:-1], len(use.type.shape)
    if is_short_window(use.op):
        for shift in range(length):
            part = w.reshape(w.along(g, rank, shift, 1), shape)
            total = _add_to_region(w, use.type, part, total, replaced((0,) * rank, axis, shift), (1,) * rank)
        return total
    index = w.op("add", *(w.positions((shape[axis], length), n) for n in range(2)))
    updates = w.transpose(g, (axis, rank, *(other for other in range(rank) if other != axis)))
    return _add_at(w, use, total, updates, [index], (axis,))


def _gather(w: Writer, use: Use, g: ir.Value, total: ir.Value | None) -> ir.Value:
    return _add_at(w, use, total, g, use.operands[1:], use.op.attributes["axes"])


def _add_at(
    w: Writer, use: Use, total: ir.Value | None, g: ir.Value, indices: Values, axes: tuple[int, ...]
) -> ir.Value:
    base = w.total(total, use.operands[0])
    return w.op("scatter", base, w.widened(g), *indices, axes=axes, combine="add")


def _scatter(w: Writer, use: Use, g: ir.Value, axes: tuple[int, ...], combine: str) -> ir.Value:
    _, updates, *indices = use.operands
    if use.position == 0:
        if combine not in OVERWRITING:
            return g
        return w.op("scatter", g, w.zeros(w.type_of(updates).shape, g), *indices, axes=axes, combine="any")
    read, index = w.op("gather", g, *indices, axes=axes), w.type_of(indices[0])
    if combine not in OVERWRITING or index.size == 1:
        return w.op("negative", read) if combine == "subtract" else read
    # Of the writes to one place only the last counts, so write each one's number and see which are left.
    numbers, every = w.reshape(w.op("iota", shape=(index.size,)), index.shape), tuple(range(len(axes)))
    table = w.op("empty", shape=tuple(use.op.type.shape[axis] for axis in axes), dtype=INT64)
    table = w.op("scatter", table, numbers, *indices, axes=every, combine="replace")
    is_last = w.op("equal", w.op("gather", table, *indices, axes=every), numbers)
    return w.scaled(read, w.spread(is_last, use.type.shape, range(len(index.shape))))


TRANSPOSES: dict[str, Callable[[Writer, Use, ir.Value, ir.Value | None], ir.Value]] = {
    "again": _added(lambda w, use, g, number: g),
    "stored": _added(lambda w, use, g: g),
    "cast": _added(lambda w, use, g, dtype: w.cast(g, use.type.dtype)),
    "reshape": _added(lambda w, use, g, shape: w.reshape(g, use.type.shape)),
    "transpose": _added(lambda w, use, g, permutation: w.untranspose(g, permutation)),
    # As in JAX, the cotangent of x + iy is dx - i*dy. A holomorphic op then multiplies it by its plain slope.
    "complex": _added(lambda w, use, g: w.op("negative", w.op("imag", g)) if use.position else w.op("real", g)),
    "real": _added(lambda w, use, g: w.op("complex", g, w.zeros(use.type.shape, g))),
    "imag": _added(lambda w, use, g: w.op("complex", w.zeros(use.type.shape, g), w.op("negative", g))),
    "where": _added(_where),
    "broadcast": _added(_broadcast),
    "reduce": _added(_reduce),
    "cumulate": _added(_cumulate),
    "concatenate": _added(_concatenate),
    "update_slice": _added(_update_slice),
    "scatter": _added(_scatter),
    "slice": _slice,
    "window": _window,
    "gather": _gather,
}
