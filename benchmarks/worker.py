"""What runs in a contender's process. `start` comes first, and `load` picks the workload that the rest are about."""

from __future__ import annotations

import pickle
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import with_numpy
from benchmarks.contenders import CONTENDERS, Function, NumPy
from benchmarks.workloads import WORKLOADS

_WARM_UP_SECONDS, _SECONDS, _SAMPLES = 0.04, 0.12, 3
_SAMPLE_SECONDS = 2e-4
"""Shorter calls are timed in batches, which hides the cost of reading the clock."""
_TOLERANCES = {np.dtype(np.float32): 2e-4, np.dtype(np.float64): 1e-11}
"""Of the largest element, or of 1. NumPy's own float32 sums down long columns are no better."""

contender: NumPy
functions: list[Function] = []
arguments: list[Any] = []


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list | tuple) else [tree]


def write_case(name: str, scale: float, path: Path) -> tuple[int, int]:
    """Save the inputs with NumPy's answer. Returns the bytes that must be read and written, and those of an element."""
    workload = WORKLOADS[name]
    inputs = workload.arguments(scale)
    expected = leaves(getattr(with_numpy, workload.function)(*inputs))
    with path.open("wb") as file:
        pickle.dump((inputs, expected), file, protocol=5)
    read = workload.bytes_read(*inputs) if workload.bytes_read else sum(array.nbytes for array in leaves(inputs))
    return read + sum(array.nbytes for array in expected), leaves(inputs)[0].itemsize


def start(name: str) -> tuple[float, float]:
    """The seconds to import the library, and for its first call of all, which no workload should pay for."""
    global contender
    before = time.perf_counter()
    contender = CONTENDERS[name]()
    imported = time.perf_counter()
    contender.wrap(lambda x: -x)(contender.array(np.ones(3, np.float32)))
    return imported - before, time.perf_counter() - imported


def load(function: str, path: Path) -> float:
    """Compile a workload and check its results. Returns the seconds of its first call."""
    with path.open("rb") as file:
        inputs, expected = pickle.load(file)
    contender.forget()
    arguments[:] = map(_convert, inputs)
    functions[:] = map(contender.wrap, contender.spellings(function))
    seconds = []
    for spelling in functions:
        before = time.perf_counter()
        result = spelling(*arguments)
        seconds.append(time.perf_counter() - before)
        for got, want in zip(leaves(result), expected, strict=True):
            bound = _TOLERANCES.get(want.real.dtype, 0) * max(np.abs(want).max(), 1)
            np.testing.assert_allclose(np.asarray(got), want, rtol=0, atol=bound, strict=True)
    return min(seconds)


def time_round() -> float:
    """The median seconds of a call, after a warm-up."""
    return min(map(median_seconds, functions))


def _convert(argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: _convert(array) for name, array in argument.items()}
    return contender.array(argument.copy())  # Unpickled memory lacks the huge pages that NumPy asks for.


def median_seconds(function: Function) -> float:
    def sample(calls: int) -> float:
        before = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        return (time.perf_counter() - before) / calls

    calls = max(1, int(_SAMPLE_SECONDS / min(_repeat(lambda: sample(1), _WARM_UP_SECONDS, 1))))
    return statistics.median(_repeat(lambda: sample(calls), _SECONDS, _SAMPLES))


def _repeat(sample: Callable[[], float], seconds: float, least: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < least or time.perf_counter() < deadline:
        samples.append(sample())
    return samples
