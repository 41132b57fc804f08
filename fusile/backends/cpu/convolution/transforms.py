"""Winograd's transforms along one axis, in which each point is one product. There are five or six.

A convolution is a product of polynomials. These evaluate the factors at the points, and interpolate the product.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusile.backends.cpu.emit import Val

_A, _B = 5 / 8, 3 / 2
"""The points are 0 if there are six, ±A, ±B and infinity. They round less than 1 and 2, and have exact powers."""
_AA, _BB = _A * _A, _B * _B


def of_data(d: Sequence[Val]) -> list[Val]:
    """Each has the coefficients of the polynomial that is zero at the other points."""
    *first, last = (_weighted((1, -_AA - _BB, _AA * _BB), d[start::-2]) for start in range(4, len(d)))
    middle = []
    for point, other in ((_A, _BB), (_B, _AA)):
        high, low = (_weighted((1, -other), d[start::-2]) for start in (-2, -3))
        middle += [_weighted((1, sign * point), (high, low)) for sign in (1, -1)]
    return [*first, *middle, last]


def of_taps(g: Sequence[Val], points: int) -> list[Val]:
    """Their polynomial at each point, over the value there of the polynomial in `of_data`."""
    has_zero = points == 6
    factors = [g[0] * (1 / (_AA * _BB))] if has_zero else []
    for point, other in ((_A, _BB), (_B, _AA)):
        powers = [point**n / (2 * point ** (1 + has_zero) * (point**2 - other)) for n in range(len(g))]
        even = _weighted(powers[::2], g[::2])
        if len(g) == 1:
            factors += [even, even if has_zero else -even]
        else:
            odd = _weighted(powers[1::2], g[1::2])
            factors += [even + odd, even - odd if has_zero else odd - even]
    return [*factors, g[-1]]


def to_results(products: Sequence[Val], count: int) -> list[Val]:
    first, middle, last = products[:-5], products[-5:-1], products[-1:]
    pairs = list(zip(middle[::2], middle[1::2]))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    results = []
    for n in range(count):
        end = first if n == 0 else last if n == count - 1 else []
        results.append(_weighted([*[1] * len(end), _A**n, _B**n], [*end, *parts[n % 2]]))
    return results


def _weighted(weights: Iterable[float], values: Iterable[Val]) -> Val:
    (weight, total), *rest = zip(weights, values)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else value.emit.fma(value, weight, total)
    return total
