"""Print the worst error of each math function, in ULP, without and with fused multiply-adds.

    python -m scripts.measure_ulp [--count 4000000] [--screen] [--verbose] [function ...]

The exit status is 1 if a function is over its bound.
"""

import argparse
import functools
import sys
from collections.abc import Iterator

import numpy as np

from fusile.backends.cpu.casts import cast
from fusile.backends.cpu.elementwise import apply
from fusile.backends.cpu.emit import Val
from fusile.backends.cpu.math.floats import absolute, at_least, from_bits, select, to_bits
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import FLOAT32, FLOAT64, DType
from fusile.passes.target import Target
from tests.backends.cpu import accuracy
from tests.backends.cpu.harness import RUNNABLE, Loop

BATCH = 200_000
TARGETS = list({target.has_fma: target for target in RUNNABLE}.values())
"""Targets differ in their results only by whether they have fused multiply-adds."""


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
    for done in range(0, count, BATCH):
        yield accuracy.arguments(name, dtype, min(BATCH, count - done), rng)
    if options.screen and dtype == FLOAT32 and ELEMENTWISE[name].arity == 1:
        yield [np.concatenate([screen(name, target) for target in TARGETS])]


def measure(name: str, dtype: DType, options: argparse.Namespace) -> list[tuple[float, list[float]]]:
    """For each target, the largest error and the arguments that gave it."""
    loops = [Loop(functools.partial(apply, name), [dtype] * ELEMENTWISE[name].arity, target) for target in TARGETS]
    worst: list[tuple[float, list[float]]] = [(0.0, [])] * len(loops)
    for arrays in batches(name, dtype, options):
        exact = accuracy.reference(name, *arrays)
        for position, loop in enumerate(loops):
            errors = accuracy.ulp_errors(name, arrays, loop(*arrays)[0], exact)
            index = errors.argmax()
            worst[position] = max(worst[position], (errors[index], [float(array[index]) for array in arrays]))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("functions", nargs="*", default=sorted(accuracy.BOUNDS))
    parser.add_argument("--count", type=int, default=4_000_000, help="random arguments for each function and dtype")
    parser.add_argument("--screen", action="store_true", help="also try every float32 from 2**-14 to 2**18 in size")
    parser.add_argument("--verbose", action="store_true", help="show the worst arguments too")
    options = parser.parse_args()
    dtypes, failed = [FLOAT32, FLOAT64], False
    columns = [f"{dtype}{'' if target.has_fma else ', no FMA'}" for dtype in dtypes for target in TARGETS]
    print("| Function | Bound |", " | ".join(columns), "|\n|" + " --- |" * (2 + len(columns)))
    for name in options.functions:
        results = [result for dtype in dtypes for result in measure(name, dtype, options)]
        cells = [f"{error:.2f} at {where}" if options.verbose else f"{error:.2f}" for error, where in results]
        print(f"| `{name}` | {accuracy.BOUNDS[name]} |", " | ".join(cells), "|", flush=True)
        failed |= max(results)[0] > accuracy.BOUNDS[name]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
