"""What fusile costs besides run time. These run in its process."""

from __future__ import annotations

import ctypes
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusile as fs
from benchmarks import worker
from fusile.backends.cpu import runtime

_SMALLEST_BLOCK = 1280


def extra_bytes() -> int:
    """The peak bytes that a call of the loaded workload allocates besides its results."""
    peak, results = allocated_bytes(worker.functions[0], worker.arguments)
    return max(0, peak - results)


def allocated_bytes(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[int, int]:
    """The peak bytes that a call allocates, and the bytes of its results.

    Temporaries and scratch space go back to the native pool, so an emptied pool shows them. tracemalloc sees the rest.
    """
    acquire = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(runtime.address("fusile_acquire"))
    release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(runtime.address("fusile_release"))
    limit = ctypes.c_int64.from_address(runtime.address("fusile_retain_limit"))
    retained = ctypes.c_int64.from_address(runtime.address("fusile_retained"))
    usual, limit.value = limit.value, _SMALLEST_BLOCK
    release(acquire(1))  # Making room for this block evicts all others.
    block, limit.value = acquire(1), 1 << 62
    tracemalloc.start()
    result = function(*arguments)
    peak, native = tracemalloc.get_traced_memory()[1], retained.value
    tracemalloc.stop()
    limit.value = usual
    release(block)
    return native + peak, sum(array.nbytes for array in worker.leaves(result))


def elementwise_chain(x, ops):
    for step in range(ops // 4):
        x = np.maximum(x * (1 + 1 / (step + 2)), -x) - 0.5
    return x


def small_layers(x, ops):
    for _ in range(ops // 10):
        h = x @ x.T
        h = h - h.mean(axis=1, keepdims=True)
        x = np.tanh(0.1 * h) + 0.5 * x[::-1]
    return x


PROGRAMS = {"elementwise chain": elementwise_chain, "small layers": small_layers}


def compile_seconds(name: str, ops: int) -> float:
    """Tracing and compiling a program of `ops` NumPy operations."""
    x, before = np.ones((64, 64), np.float32), time.perf_counter()
    fs.jit(PROGRAMS[name], static="ops").compile(x, ops)
    return time.perf_counter() - before
