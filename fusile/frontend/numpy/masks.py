"""`x[mask]` for a mask that is unknown until run time.

The selection's length cannot be expressed, so it is kept at full size beside its mask. That is enough to do elementwise
arithmetic on it and to assign it back through the same mask. Any other use is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.types import BOOL
from fusile.errors import Error
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_value, weak_type
from fusile.frontend.arrays.dispatch import METHODS, value_dependent
from fusile.frontend.numpy.common import np_, operand
from fusile.frontend.trace import current


class Selection(Tracer):
    """The elements of `full` where `mask`, which covers the axes from `first` on, is true."""

    __slots__ = ("error", "first", "full", "mask")

    def __init__(self, full: Tracer, mask: Tracer, first: int, error: Error | None = None) -> None:
        self.full, self.mask, self.first = full, mask, first
        self.dtype, self.is_scalar, self.is_weak = full.dtype, False, False
        # Made now, so that it names the line that has the indexing.
        self.error = error or value_dependent("an array indexed by a boolean mask")

    def __getattr__(self, name: str) -> Any:
        """The attributes of a tracer that has a shape are never set, so each use of one ends here."""
        raise AttributeError(name) if name.startswith("__") else self.error

    def __repr__(self) -> str:
        return f"selection from a {self.full!r}"

    def astype(self, dtype: Any, *arguments: Any, **keywords: Any) -> Selection:
        return self.with_values(self.full.astype(dtype, *arguments, **keywords))

    def clip(self, *arguments: Any, **keywords: Any) -> Selection:
        return METHODS["clip"](self, *arguments, **keywords)

    def copy(self, order: str = "C") -> Selection:
        return self.with_values(self.full.copy(order))

    def with_values(self, full: Tracer) -> Selection:
        return Selection(full, self.mask, self.first, self.error)

    def spread_mask(self) -> Tracer:
        return np_.expand_dims(self.mask, tuple(range(self.mask.ndim, self.full.ndim - self.first)))

    def align(self, item: Any) -> Any:
        """An operand that goes with the selection, as one that goes with `full`."""
        if type(item) is Selection:
            placed = (item.first, item.full.ndim) == (self.first, self.full.ndim)
            if not (placed and _same_value(item.mask.load(), self.mask.load())):
                raise item.error
            return item.full
        item = operand(item)
        after = self.full.ndim - self.first - self.mask.ndim
        if weak_type(item) or item.ndim <= after:
            return item
        if item.sizes[-after - 1] != 1 or item.ndim > self.first + 1 + after:
            raise self.error
        return np_.expand_dims(item, tuple(range(-after - self.mask.ndim + 1, -after)))

    def assign(self, item: Any) -> None:
        """Write to the selected elements of `full`."""
        target = self.full
        update = as_value(self.align(item), target.dtype, target.sizes)
        target.store(values.op("where", as_value(self.spread_mask(), BOOL, target.sizes), update, target.load()))


def apply_to_selections(
    ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], where: Any, **keywords: Any
) -> Selection:
    model = next(item for item in (*inputs, *outs) if type(item) is Selection)
    out = outs[0]
    if where is not True or ufunc.nout > 1 or not (out is None or type(out) is Selection):
        raise model.error
    if ufunc is np.power:
        keywords["where"] = model.spread_mask()
    target = None if out is None else model.align(out)
    full = model.full.__array_ufunc__(ufunc, "__call__", *map(model.align, inputs), out=target, **keywords)
    return model.with_values(full) if out is None else out


def unselected(item: Any) -> Any:
    """What a selection was made from, which has its dtype. Anything else passes through."""
    return item.full if type(item) is Selection else item


def over_selections(function: Callable[..., Tracer], *operands: Any) -> Tracer:
    """Call an elementwise `function` on `operands`, of which some may be selections."""
    model = next((item for item in operands if type(item) is Selection), None)
    return function(*operands) if model is None else model.with_values(function(*map(model.align, operands)))


def _same_value(a: ir.Value, b: ir.Value, depth: int = 8) -> bool:
    """Whether two values are one expression, as the masks are in `x[x < 0] = -x[x < 0]`."""
    if a == b:
        return True
    first, second = current().producer(a), current().producer(b)
    if not (first and second and depth) or (first.name, repr(first.attributes)) != (
        second.name,
        repr(second.attributes),
    ):
        return False
    return all(_same_value(x, y, depth - 1) for x, y in zip(first.operands, second.operands))
