"""The element that a sort would put at a given rank, found without sorting where that is quicker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fusile.dialects.types import FLOAT64
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.numpy.algorithms import iterate, pick, scan, with_slope
from fusile.frontend.numpy.common import converted, np_, size_scalar, without_derivative, working
from fusile.frontend.trace import current

_LONGEST_NETWORK = 32
_HALVING_PERIOD = 8


def neighbours(rows: Tracer, ranks: Tracer) -> tuple[Tracer, Tracer]:
    """For rows of shape (..., n) and ranks of shape (q, ...), the elements of each rank and of the next.

    Where `ranks` has size 1 it serves every row. A NaN counts as infinity. What follows the last rank is unspecified.
    """
    x = converted(rows, np.dtype(np.uint8) if rows.kind == "b" else working(rows.dtype))
    x = np_.where(x == x, x, np.inf) if x.kind == "f" else x
    length, hint = x.sizes[-1], current().hint
    if x.kind == "c":
        find = _by_sorting
    elif isinstance(length, int) and 0 < length <= _LONGEST_NETWORK:
        find = _by_network
    elif 2 * hint(ranks.sizes[0]) + 3 <= hint(length).bit_length():  # A sort costs more the longer the row.
        find = _by_counting
    else:
        find = _by_sorting
    shape = (ranks.sizes[0], *x.sizes[:-1])
    found = [Tracer.new(values.broadcast(y.load(), shape)) for y in find(without_derivative(x), ranks)]
    lower, upper = with_slope(found, [x, ranks], _slope) if x.kind in "fc" else found
    return converted(lower, rows.dtype), converted(upper, rows.dtype)


def _slope(found: Sequence[Tracer], inputs: Sequence[Tracer], tangents: Sequence[Tracer]) -> list[Tracer]:
    """Among equal elements, a rank belongs to the one that a stable sort puts there."""
    x, ranks = inputs
    slopes = []
    for step, value in enumerate(found):
        ties, before = x == value[..., None], (x < value[..., None]).sum(-1)
        is_chosen = ties & (ties.cumsum(-1) == (ranks + (step + 1) - before)[..., None])
        slopes.append(np_.where(is_chosen, tangents[0], 0).sum(-1))
    return slopes


def _by_sorting(x: Tracer, ranks: Tracer) -> list[Tracer]:
    shape = (ranks.sizes[0], *x.sizes[:-1])
    rows = [values.positions(shape, axis) for axis in range(1, x.ndim)]
    ordered, places = np_.sort(x).load(), (values.broadcast((ranks + step).load(), shape) for step in (0, 1))
    return [Tracer.new(values.op("gather", ordered, *rows, at, axes=tuple(range(x.ndim)))) for at in places]


def _by_network(x: Tracer, ranks: Tracer) -> list[Tracer]:
    """Elementwise, so it fuses and vectorises across rows. Exchanges that no wanted rank needs are dead code."""
    wires = [x[..., k] for k in range(current().specialize(x.sizes[-1]))]
    for i, j in _exchanges(len(wires)):
        a, b = wires[i], wires[j]
        wires[i], wires[j] = np_.where(a < b, a, b), np_.where(a < b, b, a)
    wanted = np.unique(ranks.contents()).tolist() if known.is_fixed(ranks.load()) else range(len(wires))
    found = []
    for choices in (wires, wires[1:] + wires[-1:]):
        result = choices[wanted[0] if wanted else 0]
        for rank in wanted[1:]:
            result = np_.where(ranks == rank, choices[rank], result)
        found.append(result)
    return found


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort. Runs double in length, and each merge compares at halving distances."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> shift for shift in range(level + 1)):
            for i in range(count - distance):
                in_one_merge = i // (2 * run) == (i + distance) // (2 * run)
                if in_one_merge and i // distance % 2 == (distance != run):
                    yield i, i + distance


def _by_counting(x: Tracer, ranks: Tracer) -> list[Tracer]:
    ends = x.min(-1, initial=_limits(x)[1]), x.max(-1, initial=_limits(x)[0])
    return scan(ranks.sizes[0], lambda k: _search(x, pick(ranks, 0, k), *ends))


def _limits(x: Tracer) -> tuple[float, float]:
    return (-np.inf, np.inf) if x.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _search(x: Tracer, rank: Tracer, lowest: Tracer, highest: Tracer) -> list[Tracer]:
    """Narrows two elements that bracket the rank. A pass counts those up to a threshold, and finds its neighbours.

    The threshold is where evenly spread data would put the rank, leaning ever further towards an end that has a streak
    of staying put. That ends most searches in a dozen passes. Now and then it is `halfway`, which bounds them all.
    """
    least, most = _limits(x)

    def split(threshold: Tracer) -> tuple[Tracer, Tracer, Tracer]:
        is_low = x <= threshold[..., None]
        low, high = np_.where(is_low, x, least), np_.where(is_low, most, x)
        return is_low.sum(-1), low.max(-1, initial=least), high.min(-1, initial=most)

    def narrow(
        low: Tracer, high: Tracer, before: Tracer, through: Tracer, streak: Tracer, turn: Tracer
    ) -> list[Tracer]:
        ahead, behind = (rank - before + 0.5) * np_.exp2(streak - np_.sign(streak)), through - rank - 0.5
        share = ahead / (ahead + behind)
        guess = (low.astype(FLOAT64) * (1 - share) + high.astype(FLOAT64) * share).astype(x.dtype)
        threshold = low
        for candidate, may_use in ((halfway(low, high), True), (guess, turn % _HALVING_PERIOD != 0)):
            threshold = np_.where((low <= candidate) & (candidate < high) & may_use, candidate, threshold)
        count, under, over = split(threshold)
        # The search is over once the threshold falls just before or just after the rank.
        if_under = np_.where(count == rank + 1, under, low), under, before, count, np_.minimum(streak, 0) - 1
        if_over = over, np_.where(count == rank, over, high), count, through, np_.maximum(streak, 0) + 1
        return [*(np_.where(rank < count, *pair) for pair in zip(if_under, if_over)), turn + 1]

    start = lowest, highest, size_scalar(0), size_scalar(x.sizes[-1]), size_scalar(0)
    carries = [Tracer.new(values.broadcast(item.load(), lowest.sizes)) for item in start]
    value = iterate(lambda low, high, *_: (low < high).any(), narrow, *carries, size_scalar(1))[0]
    count, _, over = split(value)
    return [value, np_.where(count > rank + 1, value, over)]


def halfway(low: Tracer, high: Tracer) -> Tracer:
    """Between two numbers, with as many others on either side."""
    if low.kind != "f":
        return (low & high) + ((low ^ high) >> 1)
    limits = np.iinfo(f"i{low.dtype.itemsize}")

    def flipped(bits: Tracer) -> Tracer:
        return bits ^ ((bits >> (limits.bits - 1)) & limits.max)

    return flipped(halfway(*(flipped(end.view(limits.dtype)) for end in (low, high)))).view(low.dtype)
