"""Timing a program's kernels under each variation of their schedules, and choosing the best for each."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fusile.backends import strided

Profile = Callable[..., list[float]]
Choices = tuple[tuple[str, str], ...]
"""Kernels by name, each with the name of its variation."""

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 200, 0.5
_MARGIN = 0.95
"""A variation must take no more than this share of the default's time, so that noise seldom chooses it."""


def choose(
    default: Profile,
    rivals: Mapping[str, Profile],
    launches: Sequence[str],
    operands: Sequence[Any],
    written: Collection[int],
) -> Choices:
    """`launches` names the kernel of each time in a profile. The operands at `written` are left as they are."""
    trial = [strided.empty_like(x) if number in written else x for number, x in enumerate(operands)]
    profiles = {"": default, **rivals}
    best: dict[str, dict[str, float]] = {}
    deadline = time.perf_counter() + _SECONDS
    # In turns, so that a slow spell of the machine falls on all of them.
    for rounds in range(_MOST_ROUNDS):
        if rounds >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for variation, profile in profiles.items():
            for number in written:
                np.copyto(trial[number], operands[number])
            totals: dict[str, float] = defaultdict(float)
            for kernel, seconds in zip(launches, profile(*trial)):
                totals[kernel] += seconds
            for kernel, seconds in totals.items():
                times = best.setdefault(kernel, {})
                times[variation] = min(times.get(variation, seconds), seconds)
    winners = {kernel: min(times, key=times.__getitem__) for kernel, times in best.items()}
    return tuple((k, v) for k, v in winners.items() if best[k][v] < _MARGIN * best[k].get("", 0))
