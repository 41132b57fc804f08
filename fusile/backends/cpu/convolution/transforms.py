"""Winograd's transforms along one axis, with six points: `7 - taps` results come from six products.

A convolution is a product of polynomials. These evaluate the factors at the points, and interpolate the product.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusile.backends.cpu.emit import Val

_A, _B = 5 / 8, 3 / 2
"""The points are 0, ±A, ±B and infinity. These round less than the usual 1 and 2, and their powers are exact."""
_AA, _BB = _A * _A, _B * _B


def of_data(d: Sequence[Val]) -> list[Val]:
    """Each has the coefficients of the polynomial that is zero at the other points."""
    ends = [_weighted((1, -_AA - _BB, _AA * _BB), d[start::-2]) for start in (4, 5)]
    middle = []
    for point, other in ((_A, _BB), (_B, _AA)):
        even, odd = (_weighted((1, -other), d[start::-2]) for start in (4, 3))
        middle += [_weighted((1, sign * point), (even, odd)) for sign in (1, -1)]
    return [ends[0], *middle, ends[1]]


def of_taps(g: Sequence[Val]) -> list[Val]:
    """Their polynomial at each point, over the value there of the polynomial in `of_data`."""
    middle = []
    for point, other in ((_A, _BB), (_B, _AA)):
        powers = [point**n / (2 * point**2 * (point**2 - other)) for n in range(len(g))]
        even, odd = (_weighted(powers[start::2], g[start::2]) for start in (0, 1))
        middle += [even + odd, even - odd]
    return [g[0] * (1 / (_AA * _BB)), *middle, g[-1]]


def to_results(products: Sequence[Val], count: int) -> list[Val]:
    first, *middle, last = products
    pairs = list(zip(middle[::2], middle[1::2]))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    results = []
    for n in range(count):
        end = [first] if n == 0 else [last] if n == count - 1 else []
        results.append(_weighted([*[1] * len(end), _A**n, _B**n], [*end, *parts[n % 2]]))
    return results


def _weighted(weights: Iterable[float], values: Iterable[Val]) -> Val:
    (weight, total), *rest = zip(weights, values)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else value.emit.fma(value, weight, total)
    return total
