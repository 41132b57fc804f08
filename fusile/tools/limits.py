"""The machine's limits, measured by bare loops of LLVM IR that run on every core at once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fusile.backends.cpu import host, llvm

_SECONDS, _TRIES = 0.005, 3
_STREAMS = [(4, 0), (1, 1), (3, 1)]
"""The mixes of arrays read and arrays written that are tried."""

_Loop = Callable[[int, int, int], None]


def fma_peak() -> float:
    """float32 FLOP/s of independent multiply-adds in registers. float64 has half as many."""
    target = host.host_target()
    count, lanes, trips = target.registers - 4, target.vector_bytes // 4, 4096
    loop = _loop(count, lambda n: [f"%next{n} = call VECTOR @llvm.fmuladd(VECTOR %x, VECTOR %x, VECTOR %sum{n})"])
    memory = [np.zeros(2 * target.vector_bytes, np.uint8) for _ in range(host.usable_cpus())]
    return max(_rate(loop, memory, trips) for _ in range(2)) * trips * count * lanes * 2


def bandwidth(footprint: int) -> float:
    """Bytes a second of the best streaming loop over `footprint` bytes, which decides the cache that they fit."""
    cores, width = host.usable_cpus(), host.host_target().vector_bytes
    # The extra vectors keep streams from lying a power of two apart, where they would share cache sets.
    memory = [np.ones(footprint // cores + 161 * width, np.uint8) for _ in range(cores)]
    rates = []
    for reads, writes in _STREAMS:
        trips = (len(memory[0]) // width - 1) // (reads + writes)  # One vector is lost to alignment.
        rates.append(_rate(_streams(reads, writes), memory, trips) * trips * width * (reads + writes))
    return max(rates)


def other_work() -> float:
    """The share of the CPUs' time that is in use while this process sleeps, or 0 if the system does not say."""

    def ticks() -> np.ndarray:
        return np.array(Path("/proc/stat").read_text().split()[1:9], np.int64)

    with contextlib.suppress(OSError):
        before = ticks()
        time.sleep(0.1)
        spent = ticks() - before
        return 1 - spent[3:5].sum() / spent.sum() if spent.any() else 0  # Those two are idle and iowait.
    return 0


@functools.cache
def _streams(reads: int, writes: int) -> _Loop:
    def step(n: int) -> list[str]:
        lines = [
            f"%start{n} = mul i64 %trips, {n}",
            f"%index{n} = add i64 %start{n}, %trip",
            f"%at{n} = getelementptr VECTOR, ptr %memory, i64 %index{n}",
        ]
        if n < reads:
            return [*lines, f"%next{n} = load volatile VECTOR, ptr %at{n}"]
        return [*lines, f"store volatile VECTOR %next0, ptr %at{n}", f"%next{n} = bitcast VECTOR %next0 to VECTOR"]

    return _loop(reads + writes, step)


def _loop(count: int, step: Callable[[int], list[str]]) -> _Loop:
    """`loop(memory, trips, repeats)`. On each trip, `step(n)` makes `%next{n}`, which the next sees as `%sum{n}`."""
    numbers, target = range(count), host.host_target()
    lines = [
        "declare VECTOR @llvm.fmuladd(VECTOR, VECTOR, VECTOR)",
        "define void @loop(ptr %memory, i64 %trips, i64 %repeats) {",
        "entry:",
        "%x = load volatile VECTOR, ptr %memory",
        *(f"%first{n} = load volatile VECTOR, ptr %memory" for n in numbers),
        "br label %outer",
        "outer:",
        "%left = phi i64 [%repeats, %entry], [%fewer, %again]",
        "br label %inner",
        "inner:",
        "%trip = phi i64 [0, %outer], [%following, %inner]",
        *(f"%sum{n} = phi VECTOR [%first{n}, %outer], [%next{n}, %inner]" for n in numbers),
        *(line for n in numbers for line in step(n)),
        "%following = add i64 %trip, 1",
        "%more = icmp ult i64 %following, %trips",
        "br i1 %more, label %inner, label %again",
        "again:",
        *(f"store volatile VECTOR %next{n}, ptr %memory" for n in numbers),
        "%fewer = sub i64 %left, 1",
        "%done = icmp eq i64 %fewer, 0",
        "br i1 %done, label %exit, label %outer",
        "exit:",
        "ret void }",
    ]
    source = "\n".join(lines).replace("VECTOR", f"<{target.vector_bytes // 4} x float>")
    library = llvm.Library(llvm.to_object(source, target), ["loop"])
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(library["loop"])
    vars(loop)["library"] = library  # The code lives only as long as its library.
    return loop


def _rate(loop: _Loop, memory: Sequence[np.ndarray], trips: int) -> float:
    """Repeats a second, summed over one thread for each piece of memory: the best of a few tries."""
    barrier, width = threading.Barrier(len(memory)), host.host_target().vector_bytes

    def work(number: int, repeats: int) -> tuple[float, float]:
        if hasattr(os, "sched_setaffinity"):  # New threads often start on one core.
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(os.getpid()))[number]])
        address = memory[number].ctypes.data
        barrier.wait()
        start = time.perf_counter()
        loop(address + -address % width, trips, repeats)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(memory)) as threads:

        def seconds(repeats: int) -> float:
            starts, ends = zip(*threads.map(work, range(len(memory)), [repeats] * len(memory)))
            return max(ends) - min(starts)

        repeats = 1
        while seconds(repeats) < _SECONDS:
            repeats *= 2
        return len(memory) * repeats / min(seconds(repeats) for _ in range(_TRIES))
