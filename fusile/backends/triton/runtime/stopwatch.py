"""Timing calls on a GPU's stream, in one way for every library."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

STALL_BYTES = 64 << 20

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _MOST_STALLS = 5, 0.02, 30, 300

Work = Callable[[], object]


class Stopwatch(NamedTuple):
    time: Callable[[Work], float]
    """The stream's seconds, by events, over what the work queues."""
    stall: Work
    """Queues a copy of `STALL_BYTES`, which takes the device longer than the host."""

    def row(self, name: str, call: Work) -> str:
        """The median time of calls made back to back, and of calls that never wait for the host to queue them."""
        for _ in range(3):
            call()
        count = min(_MOST_CALLS, 1 + int(_ROUND_SECONDS / max(self.time(call), 1e-6)))

        def calls() -> None:
            for _ in range(count):
                call()

        def queued() -> float:
            self.get_ahead(call, whole * count)
            return self.time(calls)

        whole = statistics.median(self.time(calls) for _ in range(_ROUNDS)) / count
        return line(name, statistics.median(queued() for _ in range(_ROUNDS)) / count, whole)

    def get_ahead(self, call: Work, seconds: float) -> None:
        """Keep the device busy for more than `seconds`, and then warm its caches with one call."""
        for _ in range(min(_MOST_STALLS, math.ceil(3 * seconds / max(self.time(self.stall), 1e-6)))):
            self.stall()
        call()


def line(name: str, on_device: float, whole: float | None = None) -> str:
    text = f"  {name:<40}{on_device * 1e6:>10.1f} us on the device"
    return text if whole is None else f"{text}{whole * 1e6:>10.1f} us a call"
