"""What fusile's transforms cost. These run in its process."""

from __future__ import annotations

import time

import numpy as np

import fusile as fs
from benchmarks import overheads, with_fusile, worker
from benchmarks.workloads import WORKLOADS

DIFFERENTIATED = (
    *("gelu", "swiglu", "black_scholes", "haversine", "softmax", "layer_norm", "rms_norm_residual", "column_stats"),
    *("stencil", "matmul/square", "dense_gelu", "mlp_step", "lstm", "oscillator"),
)
STEP_COUNTS = (10, 100_000)


def oscillator(state, stiffness, steps=10_000, dt=1e-3):
    """A few damped springs, a small step at a time."""

    def step(state, _):
        x, v = state
        v = v - dt * (stiffness * np.sin(x) + 0.1 * v)
        return (x + dt * v, v), x

    return fs.scan(step, state, length=steps)[1]


def _springs():
    return [(np.linspace(0.1, 1, 8), np.zeros(8)), np.linspace(1, 2, 8)]


def gradient_seconds(name: str, scale: float) -> tuple[float, float]:
    """For a loss, and for its gradient in every array of floats. The loss is a sum of squares, or the MLP's own."""
    if name == "oscillator":
        function, arguments = oscillator, _springs()
    else:
        function, arguments = getattr(with_fusile, WORKLOADS[name].function), WORKLOADS[name].arguments(scale)

    def loss(*arguments):
        return sum(np.sum(result * result) for result in fs.tree.leaves(function(*arguments)))

    loss, argnums = (with_fusile.mlp_loss, 0) if name == "mlp_step" else (loss, tuple(range(len(arguments))))
    worker.arguments[:] = arguments
    seconds = []
    for jitted in (fs.jit(loss), fs.jit(fs.grad(loss, argnums))):
        jitted(*arguments)
        worker.functions[:] = [jitted]
        seconds.append(min(worker.time_round() for _ in range(3)))
    return seconds[0], seconds[1]


def scan_compile_seconds(steps: int) -> float:
    """The best of three, each with a step size that no cache has seen."""
    seconds = []
    for attempt in range(3):
        before = time.perf_counter()
        fs.jit(oscillator, static=("steps", "dt")).compile(*_springs(), steps, 1e-3 / (1 + attempt))
        seconds.append(time.perf_counter() - before)
    return min(seconds)


def donated_update_bytes(scale: float) -> tuple[int, int]:
    """What an Adam update allocates, without and with its state donated."""
    allocated = []
    for donate in ((), ("p", "m", "v")):
        update, arguments = fs.jit(with_fusile.adam, donate=donate), WORKLOADS["adam"].arguments(scale)
        update(*arguments)
        allocated.append(overheads.allocated_bytes(update, arguments)[0])
    return allocated[0], allocated[1]
