"""Measure the worst error of each math function, in ULP, and rewrite its row in docs/math.md. `make ulp` runs this.

The exit status is 1 if a function is over its bound.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.special

import fusile as fs
from fusile.backends.cpu.casts import cast
from fusile.backends.cpu.elementwise import apply
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import absolute, at_least, from_bits, select, to_bits
from fusile.dialects.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from fusile.passes.target import Target
from tests.backends.cpu import accuracy
from tests.backends.cpu.harness import RUNNABLE, Loop

PAGE = Path(__file__).parents[1] / "docs" / "math.md"
BOUNDS = accuracy.BOUNDS | accuracy.FORMULA_BOUNDS
BATCH = 200_000
TARGETS = list({target.has_fma: target for target in RUNNABLE}.values())
"""Targets differ in their results only by whether they have fused multiply-adds."""

Worst = tuple[float, list[float]]
"""An error, and the arguments that gave it."""


def screen(name: str, target: Target) -> np.ndarray:
    """Of each run of float32s between 2**-14 and 2**18, the one whose result is furthest from our float64 result."""

    def error(start: Val) -> list[Val]:
        def step(offset: Val, worst: Val, where: Val) -> list[Val]:
            x = from_bits(start + start.emit.resize(offset, start.dtype))
            exact = apply(name, cast(x, FLOAT64))
            binade = at_least(from_bits(to_bits(exact) & (0x7FF << 52)), 2.0**-126)
            distance = absolute(cast(apply(name, x), FLOAT64) - exact) / binade
            worse = (distance > worst) & (binade < 2.0**128)
            return [select(worse, distance, worst), select(worse, x, where)]

        return start.emit.loop(0, run, 1, [start.emit.constant(0, FLOAT64, start.lanes), from_bits(start)], step)

    run = 2**14
    starts = np.arange((127 - 14) << 23, (127 + 18) << 23, run, dtype=np.uint32)
    return Loop(error, [starts.dtype], target)(np.concatenate([starts, starts | 2**31]))[1]


def batches(name: str, dtype: DType, options: argparse.Namespace) -> Iterator[list[np.ndarray]]:
    slow_reference = dtype == FLOAT64 and name in ("erf", "erfc")
    count, rng = options.count // (25 if slow_reference else 1), np.random.default_rng(0)
    yield accuracy.whole_range(name, dtype, 4 if slow_reference else 64 if accuracy.arity_of(name) == 1 else 12, rng)
    for done in range(0, count if dtype.itemsize > 2 else 0, BATCH):
        yield accuracy.arguments(name, dtype, min(BATCH, count - done), rng)
    if options.screen and dtype == FLOAT32 and name in accuracy.BOUNDS and accuracy.arity_of(name) == 1:
        yield [np.concatenate([screen(name, target) for target in TARGETS])]


def measure(name: str, dtype: DType, options: argparse.Namespace) -> list[Worst]:
    """For each target. SciPy's functions give a half float a wider result, which is rounded back."""
    function = getattr(np, name, None) or getattr(scipy.special, name)
    jitted = [fs.jit(lambda *arrays: function(*arrays).astype(dtype), target.name) for target in TARGETS]
    worst: list[Worst] = [(0.0, [])] * len(jitted)
    for arrays in batches(name, dtype, options):
        exact = accuracy.reference(name, *arrays)
        for position, compiled in enumerate(jitted):
            errors = accuracy.ulp_errors(name, arrays, compiled(*arrays), exact)
            index = errors.argmax()
            worst[position] = max(worst[position], (errors[index], [float(array[index]) for array in arrays]))
    return worst


def measure_complex(name: str, dtype: DType, options: argparse.Namespace) -> Worst:
    """Over both targets."""
    z, function = accuracy.complex_arguments(dtype, options.count // 100, np.random.default_rng(0)), getattr(np, name)
    found = (accuracy.complex_ulp_errors(name, z, fs.jit(function, target.name)(z)) for target in TARGETS)
    errors = np.maximum.reduce(list(found))
    return errors.max(), [z[errors.argmax()].real, z[errors.argmax()].imag]


def publish(heading: str, name: str, row: str) -> None:
    """Put a row in its place in the table whose first line ends with `heading`."""
    page = PAGE.read_text("utf-8")
    start, stop = re.search(rf"{heading} \|\n\| ---.*\n((?:\|.*\n)*)", page).span(1)
    rows = {line.split("`")[1]: line for line in page[start:stop].splitlines()} | {name: row}
    PAGE.write_text(page[:start] + "".join(f"{rows[key]}\n" for key in sorted(rows)) + page[stop:], "utf-8")


def rows(name: str, options: argparse.Namespace) -> Iterator[tuple[str, float, list[Worst]]]:
    """For each table that has the function: its last heading, the bound and the errors."""
    if name in BOUNDS:
        halves = [max(measure(name, dtype, options)) for dtype in (FLOAT16, BFLOAT16)]
        yield "float64", BOUNDS[name], [*halves, *measure(name, FLOAT32, options), *measure(name, FLOAT64, options)]
    if name in accuracy.COMPLEX_FUNCTIONS:
        errors = [measure_complex(name, np.dtype(dtype), options) for dtype in (np.complex64, np.complex128)]
        yield "complex128", accuracy.COMPLEX_BOUND, errors


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=sorted({*BOUNDS, *accuracy.COMPLEX_FUNCTIONS}))
    parser.add_argument("--count", type=int, default=2_000_000, help="random arguments for each function and dtype")
    parser.add_argument("--screen", action="store_true", help="also try every float32 from 2**-14 to 2**18 in size")
    parser.add_argument("--write", action="store_true", help="rewrite the page, if this CPU has FMA")
    options, failed = parser.parse_args(arguments), False
    for name in options.functions:
        for heading, bound, results in rows(name, options):
            row = f"| `{name}` | {bound} | {' | '.join(f'{error:.2f}' for error, _ in results)} |"
            print(row, "worst at", *max(results)[1], flush=True)
            if options.write and len(TARGETS) == 2:
                publish(heading, name, row)
            failed |= max(results)[0] > bound
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
