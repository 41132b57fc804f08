"""Compare compiled random programs with NumPy, and shrink each that differs to a test.

The exit status is 1 if any did. docs/testing.md has more.
"""

import argparse
import collections
import multiprocessing.connection
import os
import sys
import time

import numpy as np

from fusile.backends import cache
from fusile.backends.compile import INTERPRETER, resolve_target
from fusile.backends.cpu.host import can_run
from tests.backends import random_flow, random_ir
from tests.fuzz.arguments import Array
from tests.fuzz.case import Case
from tests.fuzz.fences import fence_the_pool
from tests.fuzz.shrink import shrink
from tests.fuzz.workers import Worker
from tests.fuzz.writer import random_case

_CPUS = [name for name in ("cpu", "cpu:avx2", "cpu", "cpu:sse4") if can_run(resolve_target(name))]
_OUTCOMES = ("agreed", "refused", "unfit", "failed")


def targets_for(seed, options):
    """Seeds take turns at the vector widths."""
    return options.target or [_CPUS[seed % len(_CPUS)], INTERPRETER]


def check_seed(programs, seed, targets):
    if programs == "numpy":
        return random_case(seed).check(*targets)
    for target in targets:
        {"ir": random_ir, "flow": random_flow}[programs].check_seed(seed, target)


def verdicts(seeds, options):
    """Each seed with its verdict, as they come."""
    idle, busy, seeds = [Worker(options.timeout) for _ in range(options.jobs)], {}, collections.deque(seeds)
    while seeds or busy:
        while seeds and idle:
            worker, seed = idle.pop(), seeds.popleft()
            worker.send(check_seed, options.programs, seed, targets_for(seed, options))
            busy[worker.connection] = worker, seed
        for connection in multiprocessing.connection.wait(busy):
            worker, seed = busy.pop(connection)
            yield seed, worker.receive()
            idle.append(worker)


def report(seed, verdict, options):
    targets = [verdict.target] if verdict.target else targets_for(seed, options)
    script = ""
    if options.programs == "numpy" and options.shrink and verdict.kind != "hang":
        worker, last = Worker(options.timeout), [verdict]

        def fails(case):
            worker.send(Case.check, case, *targets)
            if is_same := (found := worker.receive())[:2] == verdict[:2]:
                last.append(found)
            return is_same

        script, verdict = shrink(random_case(seed), fails).script(*targets), last[-1]
    print(f"\nSeed {seed} on {' or '.join(targets)}: {verdict.detail}\n\n{script}", flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("seeds", nargs="*", default=["0:2000"], help="seeds, or ranges as FIRST:STOP")
    parser.add_argument("--jobs", "-j", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--target", action="append", help="in place of the CPU and the Triton interpreter")
    parser.add_argument("--programs", choices=["numpy", "ir", "flow"], default="numpy", help="the kind of program")
    parser.add_argument("--no-shrink", dest="shrink", action="store_false", help="only name the seeds that fail")
    parser.add_argument("--timeout", type=int, default=120, help="seconds after which a program has hung")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    bounds = [list(map(int, text.split(":"))) for text in options.seeds]
    seeds = [seed for first, *stop in bounds for seed in range(first, *stop or [first + 1])]
    os.environ.setdefault("FUSILE_THREADS", "3")  # Shares of a kernel are uneven, on any machine.
    cache.fetch = lambda key, build, *_, **__: build()  # No program comes twice.
    fence_the_pool()
    # Each worker inherits a loaded runtime and Triton.
    Case("v0 = -a0", ["v0"], [{"a0": Array(np.ones(2))}]).check("cpu", INTERPRETER)

    counts, refusals, failed = collections.Counter(), collections.Counter(), []
    start = shown = time.monotonic()

    def summary():
        parts = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in _OUTCOMES)
        return f"{counts.total():,} of {len(seeds):,} programs in {time.monotonic() - start:.0f} s: {parts}"

    for seed, verdict in verdicts(seeds, options):
        counts[verdict.outcome] += 1
        if verdict.outcome == "refused":
            refusals[verdict.kind] += 1
        elif verdict.outcome == "failed":
            failed.append(seed)
            report(seed, verdict, options)
        if time.monotonic() > shown + 15:
            print(summary(), flush=True)
            shown = time.monotonic()
    print(summary())
    for reason, count in refusals.most_common():
        print(f"  {count / len(seeds):.2%} refused, as documented: {reason}")
    if failed:
        print("Failed:", *sorted(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
