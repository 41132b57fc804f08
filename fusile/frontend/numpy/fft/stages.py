"""Stockham's FFT, as a function that the compiler fuses as it stands.

A stage takes sequences of length `radix * rest` that are interleaved `run` at a time. It puts each `radix` elements
that lie `rest` apart through a butterfly, and leaves `radix` times as many sequences, of length `rest`. So the last
stage leaves the result in order, and vectors lie along the runs, or in the first stage along the sequence.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mlir import ir

from fusile.dialects.control import Body
from fusile.dialects.sizes import Size
from fusile.dialects.types import DType, TensorType
from fusile.frontend.arrays import values
from fusile.frontend.arrays.convert import join
from fusile.frontend.numpy.fft.butterflies import Pair, butterfly
from fusile.frontend.numpy.fft.roots import roots
from fusile.frontend.trace import current
from fusile.passes.fused import WHOLE
from fusile.passes.target import CACHE_LINE

_TILE = 16
"""The twiddles of this many butterflies lie together, so that the table is read as one stream."""
_LONGEST_ALONE = 16
"""A sequence up to this long is one butterfly, and vectors lie across the rows."""
_RADICES = (8, 4, 2, 10, 6, 9, 5, 3, 7, 11, 13)
"""Longer butterflies overflow the registers. Those that leave runs of whole vectors come first."""


class Stage(NamedTuple):
    radix: int
    rest: int
    run: Size

    @property
    def tile(self) -> int:
        """Unless there are runs, each lane of a vector has its own twiddles."""
        return 1 if self.run != 1 else _TILE if self.rest % _TILE == 0 else self.rest


def twiddles(radix: int, rest: int, tile: int, dtype: DType) -> np.ndarray:
    """With the axes (tiles, parts of each factor, butterflies of a tile)."""
    factors = roots(np.arange(1, radix)[:, None] * np.arange(rest).reshape(-1, 1, tile), radix * rest)
    return np.stack([factors.real, factors.imag], 2, dtype=dtype).reshape(len(factors), -1, tile)


def stages_of(n: int, run: Size) -> list[Stage]:
    """They take out all the small prime factors of `n`."""
    smooth = n // rough_part(n)
    radices = (n,) if n <= _LONGEST_ALONE else sorted(_radices(smooth), key=_RADICES.index)
    done = list(itertools.accumulate(radices, operator.mul, initial=1))
    return [Stage(radix, n // (before * radix), run * before) for radix, before in zip(radices, done)]


def rough_part(n: int) -> int:
    """The product of the prime factors that have no butterfly."""
    for radix in _RADICES:
        while n % radix == 0:
            n //= radix
    return n


@functools.lru_cache(1024)
def _radices(n: int) -> tuple[int, ...]:
    """As few as possible, and as nearly equal."""
    options = ((radix, *_radices(n // radix)) for radix in _RADICES if n % radix == 0)
    return min(options, key=lambda radices: (len(radices), sum(radices)), default=())


def write(stages: Sequence[Stage], sign: int, scale: float, types: Sequence[TensorType]) -> Body:
    """Its parameters are rows of interleaved complex numbers, and the twiddles of each stage that has some."""
    blocks = [1, *[_block(stages[0], types[0].dtype)] * (len(stages) - 1), 1]

    def fill(x: ir.Value, *tables: ir.Value) -> list[ir.Value]:
        for number, (stage, table) in enumerate(itertools.zip_longest(stages, tables)):
            is_last = number == len(stages) - 1
            x = _stage(x, stage, table, sign, scale if is_last else 1, *blocks[number : number + 2])
            x = x if is_last else values.op("stored", x)
        return [x]

    return current().builder.body(types, fill, WHOLE)


def _block(first: Stage, dtype: DType) -> int | None:
    """Between stages, this many real parts alternate with as many imaginary ones. With None, all of them do.

    A butterfly then uses the whole of each cache line at once. Lines that are a power of two apart evict each other
    before the next butterfly could use the other half.
    """
    block = CACHE_LINE // (2 * dtype.itemsize)
    if not isinstance(first.run, int):
        return None
    return block if first.run % block == 0 or block % first.run == 0 == first.run * first.radix % block else None


def _stage(
    x: ir.Value, stage: Stage, table: ir.Value | None, sign: int, scale: float, before: int | None, after: int | None
) -> ir.Value:
    """`before` and `after` are the blocks of `x` and of the result."""
    (rows, length), (radix, rest, run) = values.shape_of(x), stage
    # A block of the result is `inner` elements of a run, from each of `together` results of a butterfly. The axes are
    # rows (b), the rest (m), the butterfly (k, and t within a block), the run (s, and i within a block) and parts (p).
    inner = math.gcd(run, after) if after and after > 1 and isinstance(run, int) else 1
    together = (after or 1) // inner
    sizes: dict[str, Size] = dict(b=rows, m=rest, k=radix, s=run // inner, i=inner, p=2, t=1)
    order = "bmkspti" if after else "bpmksti"

    def arranged(value: ir.Value, axes: str) -> ir.Value:
        value = values.reshape(value, tuple(sizes[axis] for axis in axes))
        present = sorted(axes, key=order.index)
        value = values.transpose(value, map(axes.index, present))
        return values.spread(value, tuple(sizes[axis] for axis in order), tuple(map(order.index, present)))

    def pairs(value: ir.Value, count: int) -> list[Pair]:
        shape, steps = tuple(1 if axis in "kp" else sizes[axis] for axis in order), (1,) * len(order)
        places = ({"k": k, "p": part} for k in range(count) for part in range(2))
        starts = (tuple(place.get(axis, 0) for axis in order) for place in places)
        parts = [values.op("slice", value, starts=start, steps=steps, shape=shape) for start in starts]
        return list(map(Pair, parts[::2], parts[1::2]))

    numbers = radix * rest * run
    blocked = values.reshape(x, (rows, numbers // before, 2, before) if before else (rows, 1, 2, numbers))
    results = butterfly(pairs(arranged(values.transpose(blocked, (0, 1, 3, 2)), "bkmsip"), radix), sign)
    if table is not None:
        sizes["k"] = radix - 1
        twiddles = pairs(arranged(values.transpose(table, (0, 2, 1)), "mkp"), radix - 1)
        results[1:] = [z.times(twiddle, sign) for z, twiddle in zip(results[1:], twiddles)]
    results = [result.scaled(scale) for result in results]
    groups = [results[k : k + together] for k in range(0, radix, together)]
    k, p, t = map(order.index, "kpt")
    stack = join([join([join([z.real for z in group], t), join([z.imag for z in group], t)], p) for group in groups], k)
    return values.op("reshape", stack, shape=(rows, length))
