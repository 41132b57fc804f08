"""Fit the polynomials of fs.random, and write fusile/random/coefficients.py.

    python scripts/fit_random.py

Released streams depend on every bit of these, so a new fit must leave the golden values in the tests as they are.
"""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from fit_polynomials import Fit, log_ratio, odd, solve
from mpmath import mp

OUTPUT = Path(__file__).parent.parent / "fusile/random/coefficients.py"

mp.prec = 160


def scaled_tail(z: Any) -> Any:
    return mp.erfc(z / mp.sqrt(2)) * mp.exp(z * z / 2)


def quantile(w: Any) -> Any:
    """The x > 0 for which y = erf(x / sqrt(2)) has -log(1 - y**2) = w."""
    y = mp.sqrt(-mp.expm1(-w))
    x, goal = mp.sqrt(2 * w), w + mp.log1p(y)
    for _ in range(12):
        tail = scaled_tail(x)
        x -= (x * x / 2 - mp.log(tail) - goal) * tail / mp.sqrt(2 / mp.pi)
    return x


def relative(value: Any) -> tuple[Any, Any]:
    return value, 1 / value


def ratio(w: Any) -> tuple[Any, Any]:
    return relative(quantile(w) / mp.sqrt(-mp.expm1(-w)))


def far(centred: Any) -> tuple[Any, Any]:
    w = (centred + mp.mpf(1) / 4) ** -4
    with mp.workprec(400):
        square = quantile(w) ** 2
        return square - 2 * w + mp.log(w), 1 / (2 * square)


def tail_factor(centred: Any) -> tuple[Any, Any]:
    z = 5 * (centred + 0.5) / (0.5 - centred)
    return relative(scaled_tail(z) * (1 + z))


FITS = [
    Fit("log_ratio", "log((1 + s) / (1 - s)) = 2 s + s**3 P(s**2)", (0, 0.02944), {32: 3, 64: 7}, odd(log_ratio, (2,))),
    Fit("exp", "exp(r) = 1 + r P(r)", (-0.3468, 0.3468), {64: 11}, lambda r: (mp.expm1(r) / r, r / mp.exp(r))),
    Fit("central_mass", "erf(z / sqrt(2)) = z P(z**2), up to z = 1", (0, 1), {64: 10},
        lambda s: relative(mp.erf(mp.sqrt(s / 2)) / mp.sqrt(s))),
    Fit("tail_mass", "erfc(z / sqrt(2)) = exp(-z**2 / 2) P(z / (z + 5) - 1/2) / (1 + z)", (-0.5, 0.5), {64: 24},
        tail_factor),
    Fit("near_quantile", "x = y P(w - 2.5) up to w = 5, where y = erf(x / sqrt(2)) and w = -log(1 - y**2)", (-2.5, 2.5),
        {32: 10, 64: 22}, lambda t: ratio(t + 2.5)),
    Fit("outer_quantile", "x = y P(1 / sqrt(w) - 5/16) / sqrt(1 / w), from w = 5 to 44, or to 21 in float32",
        (-0.162, 0.135), {32: 10, 64: 31},
        lambda t: relative(ratio((t + 0.3125) ** -2)[0] * (t + 0.3125)), (-0.095, 0.135)),
    Fit("far_quantile", "x**2 = 2 w - log(w) + P(w**(-1/4) - 1/4), from w = 44", (-0.2499, 0.1384), {64: 17}, far),
]  # fmt: skip

HEADER = '''"""Polynomials from the lowest power up. scripts/fit_random.py writes this file.

They are literals in functions, because a trace would take a global's floats to be run-time values.
"""

# fmt: off'''


def main() -> None:
    lines = [HEADER]
    for fit in FITS:
        lines += ["", "", f"def {fit.name}({'bits: int' * (len(fit.terms) > 1)}) -> tuple[float, ...]:"]
        lines.append(f'    """{fit.formula}"""')
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            print(f"{fit.name:16} float{bits}  2**{np.log2(error):.1f}")
            rows = [", ".join(map(repr, coefficients[i : i + 4])) for i in range(0, len(coefficients), 4)]
            body = "".join(f"    {row},\n" for row in rows)
            text = f"return (  # The relative error is 2**{np.log2(error):.1f}.\n{body})"
            lines.append(
                textwrap.indent(text if bits == 64 else f"if bits == 32:\n{textwrap.indent(text, '    ')}", "    ")
            )
    OUTPUT.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
