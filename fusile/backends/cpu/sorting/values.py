"""Sorts a row of numbers with no positions beside them, by merging in vectors. No branch depends on their order."""

from __future__ import annotations

import functools

import numpy as np

from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.indices import smaller
from fusile.backends.cpu.math.floats import at_least, at_most, is_nan, unsigned
from fusile.backends.cpu.sorting.networks import merge_vectors, sort_vectors
from fusile.backends.cpu.sorting.rows import Row
from fusile.dialects.tile import SORT_PADDING
from fusile.dialects.types import BOOL, INT64

_VECTORS = 8
"""In the largest network. With what it needs besides, that fills 16 registers."""


def sort(keys: Row, result: Row, length: Val, run: Val) -> None:
    """Unless `run` is the constant 0, stretches of that length are sorted already."""
    emit, lanes = length.emit, length.emit.target.vector_bytes // keys.dtype.itemsize
    is_short = length.known is not None and length.known <= _VECTORS * lanes
    vectors = max(2, 1 << ((int(length.known) - 1) // lanes).bit_length()) if is_short else _VECTORS
    assert vectors * lanes < SORT_PADDING
    sorter = _Sorter(keys, result, length, vectors, lanes)
    merge = sorter.sort_one_block if is_short else functools.partial(sorter.sort_blocks, run)
    if is_short or run.known != 0 or keys.dtype.kind == "f":
        return merge()
    low, span = sorter.spread()
    is_dense = (span < emit.resize(length, span.dtype)) & (length < 2**31)  # A tally is as wide as a key.
    emit.branch(is_dense, lambda: sorter.count(low, emit.resize(span, INT64) + 1), merge)


class _Sorter:
    def __init__(self, keys: Row, result: Row, length: Val, vectors: int, lanes: int) -> None:
        self._emit, self._keys, self._result, self._length = length.emit, keys, result, length
        self._vectors, self._lanes, self._block = vectors, lanes, vectors * lanes
        self._spare = length + SORT_PADDING
        """Where the second half of the result's memory starts."""
        last = np.inf if keys.dtype.kind == "f" else np.iinfo(keys.dtype).max
        self._last = self._emit.constant(last, keys.dtype, lanes)

    def sort_one_block(self) -> None:
        self._settle(self._begin(self._keys, self._result, self._pad(), is_sorted=False))

    def sort_blocks(self, run: Val) -> None:
        """Two runs merge as soon as both exist, while they are in cache. Each merge crosses to the other half."""
        emit, block = self._emit, self._block
        leaf, one = emit.constant(block) if run.known == 0 else run, emit.constant(1)
        total = (self._length + (block - 1)) & -block
        leaves = (total + leaf - 1) / leaf
        first = emit.repeat([one, one - 1], lambda n, _: n < leaves, lambda n, side: [2 * n, self._spare - side])[1]

        def visit(number: Val, has_ties: Val) -> list[Val]:
            stop = smaller((number + 1) * leaf, total)

            def begin(at: Val, has_ties: Val) -> list[Val]:
                return [self._begin(self._keys.after(at), self._result.after(first + at), has_ties, run.known != 0)]

            def is_due(width: Val, _: Val) -> Val:
                return (width < leaves) & (((number + 1) & (2 * width - 1)).eq(0) | stop.eq(total))

            def merge(width: Val, side: Val) -> list[Val]:
                start, other = (number & (-2 * width)) * leaf, self._spare - side
                source, target = (self._result.after(half + start) for half in (side, other))
                self._merge(source, target, smaller(width * leaf, stop - start), stop - start)
                return [2 * width, other]

            seen = emit.loop(number * leaf, stop, block, [has_ties], begin)
            emit.repeat([one, first], is_due, merge)
            return seen

        self._settle(emit.loop(0, leaves, 1, [self._pad()], visit)[0])

    def _pad(self) -> Val:
        """Fills the last block, and gives the ties that have been seen so far: none."""
        self._keys.after(self._length).write([self._last] * self._vectors)
        return self._emit.constant(False, BOOL, self._lanes)

    def _begin(self, source: Row, target: Row, has_ties: Val, is_sorted: bool) -> Val:
        """Makes a run of one block. NaN sorts as infinity. That and -0.0 are the ties whose order shows."""
        vectors = source.read(self._vectors, self._lanes)
        if source.dtype.kind == "f":
            for x in vectors:
                has_ties = has_ties | is_nan(x) | unsigned(x).eq(1 << (8 * x.dtype.itemsize - 1))
            vectors = [self._emit.select(x < self._last, x, self._last) for x in vectors]
        target.write(vectors if is_sorted else sort_vectors(vectors))
        return has_ties

    def _merge(self, source: Row, target: Row, middle: Val, stop: Val) -> None:
        """Half a block is held back. It meets the next half block of the run with the smaller head."""
        emit, count, step = self._emit, self._vectors // 2, self._block // 2

        def turn(at: Val, left: Val, right: Val, *held: Val) -> list[Val]:
            is_left = (left < middle) & ((right >= stop) | (source[left] <= source[right]))
            taken = emit.resize(is_left, INT64)
            merged = merge_vectors(held, source.after(right + (left - right) * taken).read(count, self._lanes))
            target.after(at).write(merged[:count])
            return [left + step * taken, right + step - step * taken, *merged[count:]]

        start = [emit.constant(step), middle, *source.read(count, self._lanes)]
        target.after(stop - step).write(emit.loop(0, stop - step, step, start, turn)[2:])

    def _settle(self, has_ties: Val) -> None:
        if self._keys.dtype.kind == "f":
            self._emit.branch(self._emit.any(has_ties), self._restore_ties)

    def _restore_ties(self) -> None:
        """Copy the zeros and the NaNs over their places in the order that they came in, which makes the sort stable."""
        emit, keys = self._emit, self._keys

        def tally(i: Val, zeros: Val, nans: Val) -> list[Val]:
            return [zeros + emit.resize(keys[i] < 0, INT64), nans - emit.resize(is_nan(keys[i]), INT64)]

        def place(i: Val, zeros: Val, nans: Val) -> list[Val]:
            key = keys[i]
            is_zero, is_last = key.eq(0), is_nan(key)
            self._result[emit.select(is_zero, zeros, emit.select(is_last, nans, self._length))] = key
            return [zeros + emit.resize(is_zero, INT64), nans + emit.resize(is_last, INT64)]

        emit.loop(0, self._length, 1, emit.loop(0, self._length, 1, [emit.constant(0), self._length], tally), place)

    def spread(self) -> tuple[Val, Val]:
        """The least of the integers, and how far the greatest is above it."""
        emit, keys, lanes = self._emit, self._keys, self._lanes
        ends = [emit.splat(keys[0], lanes)] * 2
        keys[self._length] = ends[0]

        def widen(at: Val, low: Val, high: Val) -> list[Val]:
            (x,) = keys.after(at).read(1, lanes)
            return [at_most(low, x), at_least(high, x)]

        low, high = emit.loop(0, self._length, lanes, ends, widen)
        for shift in range(lanes.bit_length() - 1):
            picks = [lane ^ 1 << shift for lane in range(lanes)]
            low, high = at_most(low, emit.shuffle(low, low, picks)), at_least(high, emit.shuffle(high, high, picks))
        return emit.extract(low, 0), unsigned(emit.extract(high - low, 0))

    def count(self, low: Val, kinds: Val) -> None:
        """Integers from a range no longer than the row are counted, and written out again."""
        emit, lanes, tallies = self._emit, self._lanes, self._result.after(self._spare)

        def clear(at: Val) -> None:
            tallies[at] = emit.constant(0, low.dtype, lanes)

        def tally(i: Val) -> None:
            kind = emit.resize(self._keys[i] - low, INT64)
            tallies[kind] = tallies[kind] + 1

        def spell(kind: Val, start: Val) -> list[Val]:
            stop = start + emit.resize(tallies[kind], INT64)
            value = emit.splat(low + emit.resize(kind, low.dtype), lanes)
            # The first vector is written even if it is not needed, which spares most kinds a branch.
            self._result[start] = value
            emit.loop(start + lanes, stop, lanes, [], lambda at: self._result.after(at).write([value]))
            return [stop]

        emit.loop(0, kinds, lanes, [], clear)
        emit.loop(0, self._length, 1, [], tally)
        emit.loop(0, kinds, 1, [emit.constant(0)], spell)
