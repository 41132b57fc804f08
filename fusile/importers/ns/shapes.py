"""The shape of each operation's result, and the faults that it can have."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from fusile.importers.ns import checked
from fusile.importers.ns.sizes import MAX_RANK, Dynamic, Shape, Size, Sizes, Symbol
from fusile.importers.ns.syntax import Position

Outcome = tuple[Shape, tuple[int | float | str, ...]]
"""The shape of a step and its constants."""


class Misfit(Exception):
    """An operation whose result has no shape to go on with. Without a message, the fault is already reported."""


class Rules:
    """The rules, for an operation at one place. Those of functions bear their names and take their parameters."""

    def __init__(self, sizes: Sizes, at: Position) -> None:
        self.sizes, self.at = sizes, at

    def elementwise(self, op: str, a: Shape, b: Shape) -> Shape:
        shape = self.sizes.unify_shapes(a, b, self.at, op)
        if shape is None:
            raise Misfit
        return shape

    def matmul(self, a: Shape, b: Shape) -> Shape:
        if len(a) != 2 or len(b) != 2:
            raise Misfit(f"'@' multiplies two matrices (rank 2), not {self.sizes.show(a)} and {self.sizes.show(b)}")
        self.sizes.unify(a[1], b[0], self.at)
        return a[0], b[1]

    def layer(self, layer: checked.Layer, x: Shape) -> Shape:
        match layer:
            case checked.Dropout():
                return x
            case checked.Embedding():
                return *x, layer.d_model or Dynamic()
            case checked.Dense():
                return *self._features(layer, x, layer.in_features, rank=1)[:-1], layer.out_features or Dynamic()
            case checked.LayerNorm() | checked.MoE():
                return self._features(layer, x, layer.d_model, rank=1)
            case checked.Attention():
                return self._features(layer, x, layer.d_model, rank=2)
        raise Misfit

    def same(self, x: Shape, *constants: float) -> Outcome:
        return x, constants

    def softmax(self, x: Shape, axis: int) -> Outcome:
        return x, (self._axis(x, axis),)

    def cross_entropy(self, logits: Shape, one_hot: Shape) -> Outcome:
        if self.sizes.unify_shapes(logits, one_hot, self.at, "cross_entropy") is not None and len(logits) != 2:
            message = f"cross_entropy takes two [B, C] matrices (rank 2), not {self.sizes.show(logits)}"
            self.sizes.faults.add(self.at, message)
        return (), ()

    def transpose(self, x: Shape) -> Outcome:
        self._require_rank("transpose", x, 2)
        return (*x[:-2], x[-1], x[-2]), ()

    def concat(self, a: Shape, b: Shape, axis: int) -> Outcome:
        axis = self._axis(a, axis)
        if len(a) != len(b):
            self.elementwise("concat", a, b)
        m, n = self.sizes.resolve(a[axis]), self.sizes.resolve(b[axis])
        length = m + n if isinstance(m, int) and isinstance(n, int) else Dynamic()
        return self.elementwise("concat", _resized(a, axis, length), _resized(b, axis, length)), (axis,)

    def slice(self, x: Shape, axis: int, start: int, stop: int) -> Outcome:
        axis = self._axis(x, axis)
        first, last = (self._position("Slice bound", bound, x, axis, past_end=True) for bound in (start, stop))
        if first >= last:
            raise Misfit(f"The slice from {start} to {stop} is empty: start must come before stop")
        return _resized(x, axis, last - first), (axis, first, last)

    def index(self, x: Shape, axis: int, *indices: int) -> Outcome:
        axis = self._axis(x, axis)
        return _resized(x, axis, len(indices)), (axis, *(self._position("Index", i, x, axis) for i in indices))

    def scatter(self, x: Shape, axis: int, update: Shape, *indices: int) -> Outcome:
        part, constants = self.index(x, axis, *indices)
        self.sizes.unify_shapes(update, part, self.at, "scatter's update")
        return x, constants

    def reshape(self, x: Shape, *target: Size) -> Outcome:
        """One size of `target` may be left to the run: -1, a `Dynamic` or a symbol."""
        if len(target) > MAX_RANK:
            raise Misfit(f"A tensor has at most {MAX_RANK} axes, not {len(target)}")
        wanted = [Dynamic("-1") if size == -1 else self.sizes.resolve(size) for size in target]
        impossible = f"Cannot reshape {self.sizes.show(x)} to {self.sizes.show(tuple(wanted))}"
        (have, unknown), (need, free) = _factors([*map(self.sizes.resolve, x)]), _factors(wanted)
        if len(free) > 1:  # As in reshape(x, Rows, -1), where the name can only mean the size that x has by it.
            left = Counter(size.name for size in free) - Counter(size.name for size in unknown)
            if left != {"-1": 1} or len(free) != 2 or len(unknown) != 1:
                raise Misfit(f"{impossible}: only one size may be left to the run")
            if have % need:
                raise Misfit(f"{impossible}: the numbers of elements differ")
            return self.reshape(x, *(have // need if size == -1 else size for size in target))
        if not unknown:
            fits = have % need == 0 if free else have == need
        else:
            fits = have == need if free == unknown else bool(free) or need % have == 0
        if not fits:
            raise Misfit(f"{impossible}: the numbers of elements differ")
        rest: Size = Dynamic()
        if free and not unknown:
            rest = self.sizes.unify(have // need, free[0], self.at)
        elif len(unknown) == 1 and free and have == need:
            rest = self.sizes.unify(unknown[0], free[0], self.at)
        elif len(unknown) == 1 and not free:
            self.sizes.unify(unknown[0], need // have, self.at)
        shape = tuple(size if isinstance(size, int) else rest for size in wanted)
        return shape, tuple(size if isinstance(size, int) else -1 for size in wanted)

    def _features(self, layer: checked.Layer, x: Shape, width: int | None, rank: int) -> Shape:
        self._require_rank(f"Layer '{layer.name}'", x, rank)
        return *x[:-1], self.sizes.unify(x[-1], width or Dynamic(), self.at)

    def _require_rank(self, what: str, x: Shape, rank: int) -> None:
        if len(x) < rank:
            raise Misfit(f"{what} needs a tensor of rank {rank} or more, not {self.sizes.show(x)}")

    def _axis(self, x: Shape, axis: int) -> int:
        if not -len(x) <= axis < len(x):
            raise Misfit(f"Axis {axis} is out of range for {self.sizes.show(x)}")
        return axis % len(x)

    def _position(self, what: str, index: int, x: Shape, axis: int, past_end: bool = False) -> int:
        size, where = self.sizes.resolve(x[axis]), f"axis {axis} of {self.sizes.show(x)}"
        if not isinstance(size, int):
            if index < 0:
                raise Misfit(f"{what} {index} counts from the end of {where}, whose size is not known")
            return index
        if not -size <= index < size + past_end:
            raise Misfit(f"{what} {index} is out of range for {where}")
        return index + size if index < 0 else index


def _resized(shape: Shape, axis: int, size: Size) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _factors(shape: Sequence[Size]) -> tuple[int, list[Symbol | Dynamic]]:
    """The product of the constant sizes, and the others."""
    constant = math.prod(size for size in shape if isinstance(size, int))
    return constant, [size for size in shape if not isinstance(size, int)]
