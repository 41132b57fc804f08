"""Print the worst error of each math function, in ULP, on every instruction set that this machine runs.

python -m scripts.measure_ulp [--count 4000000] [--verbose] [function ...]
"""

import argparse
import functools

import numpy as np

from fusile.backends.cpu.elementwise import apply
from tests.backends.cpu import accuracy
from tests.backends.cpu.harness import RUNNABLE, Loop

BATCH = 200_000


def measure(name: str, dtype: str, count: int) -> list[tuple[float, list[float]]]:
    """For each target, the largest error and the arguments that gave it."""
    if dtype == "float64" and name in ("erf", "erfc"):
        count //= 25  # Their reference is mpmath, which is slow.
    rng, batch = np.random.default_rng(0), min(count, BATCH)
    loops = [Loop(functools.partial(apply, name), [dtype] * accuracy.ELEMENTWISE[name].arity, t) for t in RUNNABLE]
    worst = [(0.0, [])] * len(loops)
    for _ in range(count // batch):
        arrays = accuracy.arguments(name, dtype, batch, rng)
        exact = accuracy.reference(name, *arrays)
        for position, loop in enumerate(loops):
            errors = accuracy.ulp_errors(name, arrays, loop(*arrays)[0], exact)
            index = errors.argmax()
            worst[position] = max(worst[position], (errors[index], [float(array[index]) for array in arrays]))
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("functions", nargs="*", default=sorted(accuracy.BOUNDS))
    parser.add_argument("--count", type=int, default=4_000_000, help="random arguments for each function and dtype")
    parser.add_argument("--verbose", action="store_true", help="show the worst arguments too")
    options = parser.parse_args()
    dtypes = ["float32", "float64"]
    print("| Function | Bound |", " | ".join(f"{dtype} {target.name}" for dtype in dtypes for target in RUNNABLE), "|")
    for name in options.functions:
        results = [result for dtype in dtypes for result in measure(name, dtype, options.count)]
        cells = [f"{error:.2f} at {where}" if options.verbose else f"{error:.2f}" for error, where in results]
        print(f"| `{name}` | {accuracy.BOUNDS[name]} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
