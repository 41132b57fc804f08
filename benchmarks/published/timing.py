"""Taking the libraries through one case, each in a new process."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks.process import Process
from benchmarks.published import runners
from benchmarks.published.cases import CASES, SMOL

_SECONDS, _SAMPLES = 0.6, 2
_TOLERANCE = 2e-4
"""Of the largest element."""

_runner: runners.Runner


def measure(name: str, rounds: int) -> dict[str, float]:
    """Each library's seconds for a pass, or for a token."""
    case = CASES[name]
    has_onnx = case.task != "decode" and case.model != SMOL
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusile-bench-")))
        libraries = [library for library in runners.LOADERS if has_onnx or "onnx" not in library]
        processes = {library: stack.enter_context(contextlib.closing(Process())) for library in libraries}
        for process in processes.values():
            process.run(_keep_locks_local)
        if has_onnx:
            processes["torch"].run(runners.export_onnx, case, folder)
        expected, *others = (process.run(_load, library, name, folder) for library, process in processes.items())
        for answer in others if not case.quantization else ():
            bound = 0 if case.task == "decode" else _TOLERANCE * np.abs(expected).max()
            np.testing.assert_allclose(answer, expected, rtol=0, atol=bound)
        times = [[process.run(_time_round) for process in processes.values()] for _ in range(rounds)]
    return dict(zip(libraries, map(min, zip(*times))))


def _keep_locks_local() -> None:
    """A progress bar would make a semaphore, which outlives a process that is killed."""
    tqdm.set_lock(threading.RLock())


def _load(library: str, name: str, folder: Path) -> Any:
    global _runner
    _runner = runners.LOADERS[library](CASES[name], folder)
    return np.asarray(_runner()[0])


def _time_round() -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _SAMPLES or time.perf_counter() < deadline:
        samples.append(_runner()[1])
    return statistics.median(samples)
