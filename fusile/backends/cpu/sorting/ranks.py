"""The stable order of a row of unsigned keys, or one stretch of it."""

from __future__ import annotations

import numpy as np

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import larger
from fusile.backends.cpu.math.floats import sqrt
from fusile.backends.cpu.sorting.rows import Row
from fusile.dialects.types import FLOAT64, INT64

_DEVIATIONS = 3


def argsort(keys: Row, order: Row, length: Val) -> None:
    length.emit.call(f"fusile_argsort{8 * keys.dtype.itemsize}", [keys.start, order.start, length])


def argselect(keys: Row, order: Row, length: Val, start: Val, count: Val) -> None:
    """Sorts only the keys between two bounds that a sample suggests, or all of them if those miss a wanted rank."""
    emit, places = length.emit, order.after(2 * length)
    zero = emit.constant(0)

    def between(low: Val, high: Val) -> list[Val]:
        def visit(i: Val, below: Val, kept: Val) -> list[Val]:
            key, places[kept] = keys[i], i
            return [below + emit.resize(key < low, INT64), kept + emit.resize(key - low <= high - low, INT64)]

        return emit.loop(0, length, 1, [zero, zero], visit)

    found = between(*_bounds(keys, order, length, start, start + count))
    missed = (found[0] > start) | (found[0] + found[1] < start + count)
    below, kept = emit.branch(missed, lambda: between(*_limits(keys)), lambda: found, found)

    def pack(i: Val) -> None:
        keys[i] = keys[places[i]]

    def unpack(i: Val) -> None:
        order[i] = places[order[start - below + i]]

    emit.loop(0, kept, 1, [], pack)
    argsort(keys, order, kept)
    emit.loop(0, count, 1, [], unpack)


def _bounds(keys: Row, order: Row, length: Val, start: Val, stop: Val) -> list[Val]:
    """Two keys that very likely have the ranks from `start` to `stop` between them."""
    emit, sample = length.emit, keys.after(length)
    # This balances sorting the sample against sorting what it lets through. Few periods share a factor with it.
    step = (_root(_root(length)) / 2) * 6 + 13
    size = length / step

    def draw(i: Val) -> None:
        sample[i] = keys[i * step]

    emit.loop(0, size, 1, [], draw)
    argsort(sample, order, size)

    def bound(rank: Val, sign: int, limit: Val) -> Val:
        rank = rank / step
        variance = larger(rank * (size - rank), 0) / larger(size, 1)
        at = rank + sign * (_root(_DEVIATIONS**2 * variance) + 2)
        return emit.branch((at >= 0) & (at < size), lambda: [keys[order[at] * step]], lambda: [limit], [limit])[0]

    least, most = _limits(keys)
    return [bound(start, -1, least), bound(stop, 1, most)]


def _limits(keys: Row) -> list[Val]:
    return [keys.start.emit.constant(limit, keys.dtype) for limit in (0, np.iinfo(keys.dtype).max)]


def _root(x: Val) -> Val:
    return x.emit.op("arith.fptosi", INT64, 1, sqrt(x.emit.op("arith.sitofp", FLOAT64, 1, x)))
