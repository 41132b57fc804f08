"""Fit the polynomials of the CPU math library, and write fusile/backends/cpu/math/coefficients.py.

    python scripts/fit_polynomials.py

Each fit minimises the largest relative error of the function that the polynomial is part of. Coefficients are rounded
one at a time from the lowest power up, and the rest are fitted again, so that they make up for the rounding.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpmath import mp

OUTPUT = Path(__file__).parent.parent / "fusile/backends/cpu/math/coefficients.py"
POINTS = 300

mp.prec = 240


class Fit(NamedTuple):
    name: str
    formula: str
    interval: tuple[float, float]
    terms: dict[int, int]
    """How many coefficients, for each width of float."""
    problem: Callable[[Any], tuple[Any, Any]]
    """At a point: what the polynomial should be, and the relative error that a unit of its own error causes."""
    interval_32: tuple[float, float] | None = None


def odd(function: Callable[[Any], Any], leading: tuple[Any, ...] = (1,)) -> Callable[[Any], tuple[Any, Any]]:
    """`function(x)` as the `leading` terms in x, x**3, ..., plus the next odd power times P(x**2)."""

    def problem(z: Any) -> tuple[Any, Any]:
        x = mp.sqrt(z)
        factor = x * z ** len(leading)
        return (function(x) - x * mp.polyval(leading[::-1], z)) / factor, factor / function(x)

    return problem


def erf_exponent(x: Any) -> tuple[Any, Any]:
    # The floor on the weight keeps the fit close where erf is 1 to the last bit, so that it does round to 1.
    return -mp.log(mp.erfc(x)) / x - 1, x * max(mp.erfc(x), mp.exp(-4 * x) * mp.erfc(x) ** 0.5) / mp.erf(x)


def erfc_factor(centred: Any) -> tuple[Any, Any]:
    t = centred + 0.5
    x = 3 * t / (1 - t)
    scaled = (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)
    return (scaled - 1) / t, t / scaled


def log_ratio(s: Any) -> Any:
    return 2 * mp.atanh(s)


FITS = [
    Fit("EXP", "exp(r) = 1 + r + r**2 P(r)", (-0.6935, 0.6935), {32: 6, 64: 12},
        lambda r: ((mp.expm1(r) - r) / r**2, r**2 / mp.exp(r))),
    Fit("EXPM1", "expm1(r) = r + r**2 P(r)", (-0.3468, 0.3468), {32: 5, 64: 10},
        lambda r: ((mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r))),
    Fit("EXP2", "2**r = 1 + r P(r)", (-0.5, 0.5), {32: 6, 64: 11}, lambda r: ((2**r - 1) / r, r / 2**r)),
    Fit("LOG1P", "log1p(f) = f + f**2 P(f)", (-0.293, 0.4143), {32: 8},
        lambda f: ((mp.log1p(f) - f) / f**2, f**2 / mp.log1p(f))),
    Fit("LOG_RATIO", "log((1 + s) / (1 - s)) = 2 s + s**3 P(s**2)", (0, 0.02944), {32: 4, 64: 7}, odd(log_ratio, (2,))),
    Fit("LOG_RATIO_TAIL", "log((1 + s) / (1 - s)) = 2 s + 2/3 s**3 + s**5 P(s**2)", (0, 0.02944), {64: 7},
        odd(log_ratio, (2, mp.mpf(2) / 3))),
    Fit("CBRT", "cbrt(w) = P(w), as a first guess", (0.353, 2.829), {32: 6, 64: 6},
        lambda w: (mp.cbrt(w), 1 / mp.cbrt(w))),
    Fit("SIN", "sin(r) = r + r**3 P(r**2)", (0, 0.6172), {32: 3, 64: 6}, odd(mp.sin), (0, 0.635)),
    Fit("COS", "cos(r) = 1 + r**2 P(r**2)", (0, 0.6172), {32: 4, 64: 7},
        lambda z: ((mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))), (0, 0.635)),
    Fit("TAN", "tan(r) = r + r**3 P(r**2)", (0, 0.6172), {32: 7, 64: 14}, odd(mp.tan), (0, 0.635)),
    Fit("ARCSIN", "arcsin(s) = s + s**3 P(s**2)", (0, 0.25), {32: 5, 64: 12}, odd(mp.asin)),
    Fit("ARCTAN", "arctan(t) = t + t**3 P(t**2)", (0, 1), {32: 8, 64: 20}, odd(mp.atan)),
    Fit("ERF", "erf(x) = 1 - exp(-x - x P(x))", (0, 6), {32: 8, 64: 23}, erf_exponent, (0, 4)),
    Fit("ERFC", "erfc(x) = exp(-x**2) (1 + t P(t - 1/2)) / (1 + 2 x), where t = x / (x + 3)", (-0.5, 0.4015),
        {32: 9, 64: 22}, erfc_factor, (-0.5, 0.275)),
]  # fmt: skip


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, with ever more weight on the points that have the largest errors."""
    weights = np.ones(len(values))
    for _ in range(150):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], values * root)[0]
        weights *= np.abs(basis @ solution - values)
        weights = weights / weights.sum() + 1e-12
    return solution


def solve(fit: Fit, bits: int) -> tuple[list[float], float]:
    """The coefficients from the lowest power up, and the largest relative error at the sample points."""
    low, high = fit.interval_32 if bits == 32 and fit.interval_32 else fit.interval
    points = np.array([low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * POINTS)) ** 2 for i in range(POINTS)])
    values, weights = np.array([fit.problem(point) for point in points]).T
    columns = [weights * points**power for power in reversed(range(fit.terms[bits]))]

    # Powers are too nearly parallel for float64. With the highest made orthonormal first, the last vector alone
    # carries the lowest power, which can then be read off, rounded and dropped.
    basis: list[np.ndarray] = []
    for column in columns:
        for unit in basis:
            column = column - unit * (unit @ column)
        basis.append(column / mp.sqrt(column @ column))

    remaining, coefficients = weights * values, []
    while basis:
        units = np.array(basis).T
        projection = remaining @ units
        correction = minimax(units.astype(float), (remaining - units @ projection).astype(float))
        unit, column = basis.pop(), columns.pop()
        exact = (projection[-1] + correction[-1]) / (unit @ column)
        coefficients.append(float(np.dtype(f"float{bits}").type(float(exact))))
        remaining = remaining - column * coefficients[-1]
    return coefficients, float(max(abs(remaining)))


def main() -> None:
    lines = [
        '"""Polynomials from the lowest power up, by width of float. scripts/fit_polynomials.py writes this file."""',
        "",
        "# fmt: off",
    ]
    for fit in FITS:
        lines += [f"# {fit.formula}", f"{fit.name} = {{"]
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            print(f"{fit.name:16} float{bits}  2**{np.log2(error):.1f}")
            lines.append(f"    {bits}: [  # The relative error is 2**{np.log2(error):.1f}.")
            lines += [
                f"        {', '.join(map(repr, coefficients[i : i + 4]))}," for i in range(0, len(coefficients), 4)
            ]
            lines.append("    ],")
        lines += ["}", ""]
    with mp.workprec(1400):
        words = [f"0x{int(2 / mp.pi * 2 ** (64 * i)) % 2**64:016X}" for i in range(20)]
    lines += ["# 2/pi in base 2**64, from the integer part down.", "TWO_OVER_PI = ["]
    lines += [f"    {', '.join(words[i : i + 5])}," for i in range(0, len(words), 5)]
    OUTPUT.write_text("\n".join([*lines, "]", ""]))


if __name__ == "__main__":
    main()
