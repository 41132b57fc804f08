"""`benchmark`: a function's time beside NumPy's, and where that time goes."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fusile.backends.compile import INTERPRETER
from fusile.backends.triton.runtime.device import Device
from fusile.errors import make_error
from fusile.frontend import devices
from fusile.frontend.jit import jit
from fusile.frontend.program import Program
from fusile.frontend.trace import thread_state
from fusile.passes.report import Kernel, traffic
from fusile.tools.call import Call, on_numpy
from fusile.tools.state import Saved, State
from fusile.tools.tables import duration, figure, table

_WARM_UP_SECONDS, _SECONDS, _LEAST_SAMPLES, _MOST_SAMPLES = 0.05, 0.25, 3, 1000
_SAMPLE_SECONDS = 2e-4
"""Shorter calls are timed in batches, which hides the cost of reading the clock."""

_Sample = TypeVar("_Sample")


@dataclass(frozen=True)
class KernelTime:
    """One launch of a kernel, over all the turns of its loops.

    The rates count the least bytes that it must move, and a math function as one op. They are NaN in a while loop or a
    branch, where only the data says how often it runs.
    """

    kernel: Kernel
    seconds: float
    gb_per_second: float
    gflop_per_second: float


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The median times of a call. Print it for a table."""

    name: str
    seconds: float
    numpy_seconds: float
    compile_seconds: float
    """Tracing and compiling, and on a GPU the first call, which tunes. It is shorter if the disk cache has the code."""
    kernels: tuple[KernelTime, ...]
    """In the order of their launches."""
    gpu: str | None = None
    """The name of the GPU that ran it, if one did. No copy to it or from it is timed."""
    _is_eager: bool = False
    """Whether the run on NumPy is known to go through fusile's transforms."""

    @property
    def speedup(self) -> float:
        return self.numpy_seconds / self.seconds

    def __repr__(self) -> str:
        summary = (
            f"{self.name}: {duration(self.seconds)}, NumPy {duration(self.numpy_seconds)}, "
            f"speed-up {figure(self.speedup)}x, compiled or loaded in {duration(self.compile_seconds)}"
        )
        if self.gpu:
            summary += f"\nOn {self.gpu}, with inputs and results in its memory. NumPy's are in the host's."
        if self._is_eager:
            summary += "\nNumPy's time includes fusile's eager transforms, so it is longer than hand-written code's."
        columns = ["kernel", "kind", "source", "time", "GB/s", "GFLOP/s"]
        return f"{summary}\n\n{table(columns, map(_cells, self.kernels), words=3)}" if self.kernels else summary


def benchmark(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time `fn(*args, **kwargs)` compiled and on NumPy, and each of its kernels. `fn` may be jitted or plain.

    Whatever `fn` writes to is put back after each call. For a GPU, every array is moved there before the timing.
    """
    call = Call(fn, args, kwargs)
    if call.jitted._target_name == INTERPRETER:
        cause = "The interpreter runs kernels in Python, so its times would say nothing of a GPU's."
        raise make_error(cause, 'time the target "cuda" or "rocm" on a machine that has one.', ValueError)
    device = call.device()
    eager_before = thread_state.eager_transforms
    with call.state():
        with call.within(
            lambda roots: devices.on_device(roots, device) if device else contextlib.nullcontext()
        ) as ours:
            program, compile_seconds = _compile(ours, device)
            args, kwargs, state = ours.args, ours.kwargs, ours.state()
            seconds = _time(lambda: program(*args, **kwargs), state, device.synchronize if device else lambda: None)
            kernels = time_kernels(program, lambda: program._operands(args, kwargs) or (), state)
        # BLAS threads spin for a while after NumPy has used them, so NumPy comes last.
        with call.within(devices.on_host) as theirs, on_numpy():
            plain, args, kwargs = theirs.plain, theirs.args, theirs.kwargs
            numpy_seconds = _time(lambda: plain(*args, **kwargs), theirs.state(), lambda: None)
    is_eager = thread_state.eager_transforms > eager_before
    gpu = device.name if device else None
    return Benchmark(call.name, seconds, numpy_seconds, compile_seconds, kernels, gpu, is_eager)


def _compile(call: Call, device: Device | None) -> tuple[Program, float]:
    """The program, and the seconds that it took."""
    # A new jitted function has to compile, whatever the caller's has seen.
    fresh = jit(call.plain, *call.jitted._options, tf32=call.jitted._tf32, autotune=call.jitted._autotune)
    with call.state():
        before = time.perf_counter()
        program = fresh.compile(*call.args, **call.kwargs)
        if device:
            program(*call.args, **call.kwargs)
            device.synchronize()
        return program, time.perf_counter() - before


def _time(run: Callable[[], object], state: State, wait: Callable[[], None]) -> float:
    """`wait` returns once all the work that has been queued is done."""

    def sample(calls: int = 1) -> float:
        wait()
        before = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - before) / calls

    with state:
        run()
        written = state.changed()
        quickest = min(_repeat(sample, written, _WARM_UP_SECONDS, 1))
        calls = 1 if written else max(1, int(_SAMPLE_SECONDS / max(quickest, 1e-7)))
        return statistics.median(_repeat(lambda: sample(calls), written, _SECONDS, _LEAST_SAMPLES))


def time_kernels(program: Program, operands: Callable[[], tuple[Any, ...]], state: State) -> tuple[KernelTime, ...]:
    """`state` has what the kernels write, which is put back before each run."""

    def sample() -> list[float]:
        seconds = program._compiled.profile(*operands())
        return seconds + [0.0] * (count - len(seconds))  # It may stop at the last launch that ran.

    count = len(program.kernels)
    symbols = program._sizes(operands())
    with state:
        sample()
        samples = _repeat(sample, state.changed(), _SECONDS, _LEAST_SAMPLES)
    times = []
    for kernel, seconds in zip(program.kernels, map(statistics.median, zip(*samples))):
        moved, operations = traffic(kernel, symbols)
        nanoseconds = max(seconds * 1e9, 1) if moved or not kernel._within else math.nan
        times.append(KernelTime(kernel, seconds, moved / nanoseconds, operations / nanoseconds))
    return tuple(times)


def _repeat(sample: Callable[[], _Sample], written: Sequence[Saved], seconds: float, least: int) -> list[_Sample]:
    """Each sample starts from the same values, since repeated updates can drift into slow subnormals."""
    samples: list[_Sample] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < least or len(samples) < _MOST_SAMPLES and time.perf_counter() < deadline:
        for saved in written:
            saved.restore()
        samples.append(sample())
    return samples


def _cells(timed: KernelTime) -> list[str]:
    kernel = timed.kernel
    source = (
        os.path.basename(kernel.lines[0]) + f" (+{len(kernel.lines) - 1})" * (len(kernel.lines) > 1)
        if kernel.lines
        else ""
    )
    rates = ["-" if math.isnan(rate) else figure(rate) for rate in (timed.gb_per_second, timed.gflop_per_second)]
    return [kernel.name, kernel.kind, source, duration(timed.seconds), *rates]
