"""A process of its own for each contender, which is stopped whenever it is not its turn."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any


class Process:
    """Idle thread pools spin, and would take cores from the contender that is being timed. Stopped ones cannot."""

    def __init__(self) -> None:
        # A process group of its own takes in the helpers that it starts, and is hung up if this process is killed.
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.setpgrp)
        self._group = self._executor.submit(os.getpid).result()
        self._alive = True

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            return self._executor.submit(function, *arguments).result()
        except BrokenExecutor:
            self._alive = False
            raise
        finally:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._executor.shutdown()

    def _signal(self, number: int) -> None:
        if self._alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._group, number)
