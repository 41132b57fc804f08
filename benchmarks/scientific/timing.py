"""A scientific program's times, in a contender's process."""

from __future__ import annotations

import statistics
import time

from benchmarks import worker
from benchmarks.contenders import Function
from benchmarks.scientific.cases import CASES

CONTENDERS = ("numpy", "fusile")
"""The others cannot run the programs as they are."""
_SECONDS, _SAMPLES = 0.15, 2

_loaded: dict[str, Function] = {}


def load(name: str) -> float:
    """Compile a program and check its results. Returns the seconds of its first call."""
    case = CASES[name]
    _loaded.clear()
    _loaded[name] = worker.contender.wrap(case.function)
    seconds = _seconds(name)
    if _loaded[name] is not case.function:
        case.verify(_loaded[name], case.sizes)
    return seconds


def time_round(name: str) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _SAMPLES or time.perf_counter() < deadline:
        samples.append(_seconds(name))
    return statistics.median(samples)


def _seconds(name: str) -> float:
    """Most programs write to their arguments, so each call gets new ones."""
    arguments = CASES[name].arguments(CASES[name].sizes)
    before = time.perf_counter()
    _loaded[name](*arguments)
    return time.perf_counter() - before
