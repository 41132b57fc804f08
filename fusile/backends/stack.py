"""Room on Python's stack. Tracing and the passes take several frames for each level of nesting in the user's code."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

DEEP_FRAMES = 4_000
"""They fit in a thread's machine stack of 2 MiB, the least that a system gives by default."""

_lock = threading.Lock()
_usual_limits: list[int] = []
"""An item for each block that is open, in any thread."""


def is_deepened() -> bool:
    return bool(_usual_limits)


@contextlib.contextmanager
def deepened() -> Iterator[None]:
    """Raise the recursion limit in this block. All threads share it, so this is only for work that has run out."""
    with _lock:
        _usual_limits.append(_usual_limits[0] if _usual_limits else sys.getrecursionlimit())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), DEEP_FRAMES))
    try:
        yield
    finally:
        with _lock:
            usual = _usual_limits.pop()
            if not _usual_limits and sys.getrecursionlimit() == DEEP_FRAMES:
                sys.setrecursionlimit(usual)
