"""Short transforms as straight-line formulas, in which every op has the same shape."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlir import ir

from fusile.frontend.arrays import values
from fusile.frontend.numpy.fft.roots import roots


@dataclass(frozen=True)
class Pair:
    """Complex numbers, as two real values."""

    real: ir.Value
    imag: ir.Value

    def __add__(self, other: Pair) -> Pair:
        return Pair(values.op("add", self.real, other.real), values.op("add", self.imag, other.imag))

    def __sub__(self, other: Pair) -> Pair:
        return Pair(values.op("subtract", self.real, other.real), values.op("subtract", self.imag, other.imag))

    def times(self, other: Pair, sign: int) -> Pair:
        """With a negative sign, times the conjugate of `other`."""
        return self._by(other.real).plus_turned(self._by(other.imag), sign)

    def scaled(self, factor: float) -> Pair:
        if factor == 1:
            return self
        return self._by(values.constant(factor, values.dtype_of(self.real), values.shape_of(self.real)))

    def plus_turned(self, other: Pair, sign: int) -> Pair:
        """`self + sign * i * other`."""
        first, second = ("subtract", "add")[::sign]
        return Pair(values.op(first, self.real, other.imag), values.op(second, self.imag, other.real))

    def rotated(self, power: int, n: int) -> Pair:
        """Times exp(2πi power / n). Multiples of an eighth of a turn take fewer products."""
        root = complex(roots(power, n))
        if root.imag == 0:
            return self.scaled(root.real)
        if root.real == 0:
            return Pair(values.op("negative", self.imag), self.real).scaled(root.imag)
        if 8 * power % n == 0:
            return self.plus_turned(self, 1 if root.real * root.imag > 0 else -1).scaled(
                math.copysign(0.5**0.5, root.real)
            )
        return self.scaled(root.real).plus_turned(self.scaled(root.imag), 1)

    def _by(self, factor: ir.Value) -> Pair:
        return Pair(values.op("multiply", self.real, factor), values.op("multiply", self.imag, factor))


def butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """For each k, the sum over j of x[j] exp(2πi sign j k / n)."""
    n = len(x)
    if n <= 2:
        return [x[0] + x[1], x[0] - x[1]] if n == 2 else list(x)
    if n == 4:
        (a, b), (c, d) = butterfly(x[::2], sign), butterfly(x[1::2], sign)
        return [a + c, b.plus_turned(d, sign), a - c, b.plus_turned(d, -sign)]
    rows = next(factor for factor in (4, *range(2, n + 1)) if n % factor == 0)
    if rows == n:
        return _odd_butterfly(x, sign)
    rows = rows if sign < 0 else n // rows  # The inverse undoes the two steps in the opposite order.
    inner = [butterfly(x[j::rows], sign) for j in range(rows)]
    outer = [
        butterfly([row[k].rotated(sign * j * k, n) for j, row in enumerate(inner)], sign) for k in range(n // rows)
    ]
    return [column[k] for k in range(rows) for column in outer]


def _odd_butterfly(x: Sequence[Pair], sign: int) -> list[Pair]:
    """Terms j and n - j share a cosine and a sine, and so do results k and n - k."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
    results = [_total([x[0], *sums])] * n
    for k in half:
        weights = roots([j * k for j in half], n)
        even = _total([x[0], *map(Pair.scaled, sums, weights.real)])
        odd = _total(map(Pair.scaled, differences, weights.imag))
        results[k], results[-k] = even.plus_turned(odd, sign), even.plus_turned(odd, -sign)
    return results


def _total(terms: Iterable[Pair]) -> Pair:
    return functools.reduce(operator.add, terms)
