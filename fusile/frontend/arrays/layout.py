"""Strides as NumPy would have them. They never address memory: they decide view or copy, and a result's order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

from fusile.dialects import sizes
from fusile.dialects.sizes import Size
from fusile.dialects.types import Shape
from fusile.frontend.trace import current

Order = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""
Equal = Callable[[Size, Size], bool]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides: list[Size] = [1] * len(shape)
    stride: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride = stride * shape[axis]
    return tuple(strides)


class Coincidences:
    """Compares sizes that may be equal for some values of their symbols, such as a batch of 1.

    What does not hold for all is only noted in `denied`, as a guard on it is needless unless the answer comes to
    matter. If it is known to, `follows_example` guards what holds in the example instead.
    """

    def __init__(self, follows_example: bool) -> None:
        self.denied: list[tuple[Size, Size]] = []
        self._follows_example = follows_example

    def __call__(self, a: Size, b: Size) -> bool:
        if a == b or self._follows_example and current().hint(a) == current().hint(b):
            return current().equal(a, b)
        if not sizes.differ(a, b):
            self.denied.append((a, b))
        return False


def is_dense(shape: Shape, strides: Shape, order: Sequence[int], equal: Equal = operator.eq) -> bool:
    """Whether the elements lie with no gaps in `order`."""
    expected = dense_strides(shape, order)
    return 0 in shape or all(a == b or equal(size, 1) or equal(a, b) for size, a, b in zip(shape, strides, expected))


def _magnitude(stride: Size) -> int:
    """A stride's size for ranking axes. A symbol counts as at least 2, so that the order holds for larger values."""
    if isinstance(stride, int):
        return abs(stride)
    hints = {name: max(2, current().hint(sizes.symbol(name))) for name in stride.symbols}
    return abs(sizes.evaluate(stride, hints))


def memory_order(shape: Shape, strides: Shape) -> Order:
    """The order that `copy(order="K")` keeps."""
    axes = tuple(range(len(shape)))
    for order in (axes, axes[::-1]):
        if is_dense(shape, strides, order):
            return order
    return tuple(sorted(axes, key=lambda axis: -_magnitude(strides[axis])))


def shared_order(rank: int, operands: Iterable[tuple[Shape, Shape]]) -> Order:
    """The order of a ufunc's result, from each operand's shape and strides. Where they disagree, C order wins."""
    if rank < 2:
        return tuple(range(rank))
    rows = [
        [0] * (rank - len(shape)) + [0 if size == 1 else _magnitude(stride) for size, stride in zip(shape, strides)]
        for shape, strides in operands
    ]
    return _sorted_by_vote(range(rank)[::-1], rows, operator.lt)[::-1]


def joined_order(rank: int, operands: Iterable[tuple[Shape, Shape]]) -> Order:
    """The order of a concatenation. Here a stride of 0 has a say, as the smallest."""
    rows = [[0 if size == 1 else _magnitude(stride) + 1 for size, stride in zip(*operand)] for operand in operands]
    return _sorted_by_vote(range(rank), rows, operator.gt)


def _sorted_by_vote(axes: Iterable[int], rows: list[list[int]], precedes: Callable[[int, int], bool]) -> Order:
    """An insertion sort in which an axis passes another only if every row agrees. An entry of 0 abstains."""
    result: list[int] = []
    for axis in axes:
        place = len(result)
        for position, other in reversed(list(enumerate(result))):
            votes = [precedes(row[axis], row[other]) for row in rows if row[axis] and row[other]]
            if not all(votes):
                break
            if votes:
                place = position
        result.insert(place, axis)
    return tuple(result)


def reshaped_strides(shape: Shape, strides: Shape, target: Shape, equal: Equal = operator.eq) -> Shape | None:
    """The strides of a reshape in C order, or None if NumPy has to copy."""
    if 0 in shape:
        return dense_strides(target)
    # Axes that are dense among themselves act as one run, which may be cut anywhere.
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(reversed(shape), reversed(strides)):
        if equal(size, 1):
            continue
        if runs and equal(stride, runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, stride))
    result: list[Size] = []
    taken: Size = 1
    for size in reversed(target):
        if len(runs) > 1 and equal(taken, runs[0][0]):
            runs, taken = runs[1:], 1
        result.append(taken * (runs[0][1] if runs else 1))
        taken = taken * size
    return tuple(reversed(result)) if len(runs) <= 1 else None
