"""Attention's memory at growing lengths, and what autotuning gains. These run in fusile's process."""

from __future__ import annotations

import time

import numpy as np

import fusile as fs
from benchmarks import overheads, with_fusile, worker
from benchmarks.workloads import WORKLOADS

LENGTHS = (1_024, 4_096, 16_384)
ATTENTIONS = ("causal_attention", "attention_gradient")
AUTOTUNED = ("softmax", "transpose_add/odd", "matmul/odd", "matmul/skinny", "conv_strided", "mlp_step")


def attention_bytes(name: str, length: int) -> int:
    """What a call on one head of width 64 allocates, its results included."""
    workload = WORKLOADS[name]
    arguments = workload.inputs(np.random.default_rng(0), 1, 1, length, length, 64)
    jitted = fs.jit(getattr(with_fusile, workload.function))
    jitted(*arguments)
    return overheads.allocated_bytes(jitted, arguments)[0]


def autotuned_seconds(name: str, scale: float) -> tuple[float, float, float]:
    """A call by default, a call once it is tuned, and the tuning."""
    function = getattr(with_fusile, WORKLOADS[name].function)
    worker.arguments[:] = WORKLOADS[name].arguments(scale)
    default, tuned = fs.jit(function), fs.jit(function, autotune=True)
    default(*worker.arguments)
    before = time.perf_counter()
    tuned(*worker.arguments)
    tuning = time.perf_counter() - before

    def time_round(jitted: worker.Function) -> float:
        worker.functions[:] = [jitted]
        return worker.time_round()

    rounds = [(time_round(default), time_round(tuned)) for _ in range(3)]
    return *map(min, zip(*rounds)), tuning
