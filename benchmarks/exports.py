"""An exported library's time beside the JIT's, for the same program. It runs in fusile's process."""

from __future__ import annotations

import ctypes
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import worker
from benchmarks.workloads import WORKLOADS

EXPORTED = "gelu", "softmax", "layer_norm", "full_sum", "matmul/square", "causal_attention", "conv_relu/3x3", "lstm"
_ROUNDS = 5


def seconds(name: str, scale: float) -> tuple[float, float]:
    """Of a call of the JIT, and of the C function on buffers that start on a cache line, as the JIT's results do."""
    import fusile as fs

    workload = WORKLOADS[name]
    arguments = workload.arguments(scale)
    program = fs.jit(worker.contender.spellings(workload.function)[0]).compile(*arguments)
    with tempfile.TemporaryDirectory(prefix="fusile-bench-") as folder:
        program.export(folder, name="workload")
        packed = ctypes.CDLL(Path(folder, "libworkload.so")).workload_packed
    expected = fs.tree.leaves(program(*arguments))
    results = list(map(_aligned_like, expected))
    buffers = [*fs.tree.leaves(arguments), *results]
    table = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
    if status := packed(table):
        raise RuntimeError(f"the library returned {status}")
    for pair in zip(results, expected):
        np.testing.assert_array_equal(*pair)
    calls = lambda: program(*arguments), lambda: packed(table)
    worker.arguments.clear()
    jit, exported = map(min, zip(*([worker.median_seconds(call) for call in calls] for _ in range(_ROUNDS))))
    return jit, exported


def _aligned_like(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + 64, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
