"""Each program's arguments: at the benchmark's sizes, and at sizes for a test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.scientific import fields, images, matrices, particles, samples, signals

_Random = np.random.Generator
_TOLERANCE = 1e-8
"""Of an array's largest element, or of 1. All compute in float64, and some take a thousand steps."""


class Case(NamedTuple):
    function: Callable[..., Any]
    sizes: tuple[int, ...]
    small: tuple[int, ...]
    inputs: Callable[..., list[Any]]
    """From a generator and the sizes to the arguments."""

    def arguments(self, sizes: tuple[int, ...]) -> list[Any]:
        return self.inputs(np.random.default_rng(0), *sizes)

    def verify(self, compiled: Callable[..., Any], sizes: tuple[int, ...]) -> None:
        """Raise unless its results, and what it leaves in its arguments, are NumPy's."""
        outcomes = []
        for function in (compiled, self.function):
            result = function(*(arguments := self.arguments(sizes)))
            outcomes.append([*(result if isinstance(result, tuple) else [result]), *arguments])
        for got, want in zip(*outcomes, strict=True):
            assert type(got) is type(want) and np.isfinite(want).all()
            np.testing.assert_allclose(got, want, rtol=0, atol=_TOLERANCE * max(np.abs(want).max(), 1), strict=True)


def _seeded_dish(rng: _Random, n: int, steps: int) -> list[Any]:
    b = 0.25 * (rng.random((n, n)) < 0.1)
    return [1 - 2 * b, b, 0.06, 0.062, steps]


def _channel(rng: _Random, rows: int, columns: int, steps: int) -> list[Any]:
    f = 1 + 0.01 * rng.standard_normal((9, rows, columns))
    f[1] += 1
    y, x = np.indices((rows, columns))
    return [f, np.hypot(x - columns / 4, y - rows / 2) < rows / 6, 0.8, steps]


def _wave_packet(rng: _Random, n: int, steps: int) -> list[Any]:
    x = np.linspace(-8, 8, n, endpoint=False)
    return [np.exp(-((x - 1) ** 2 + x[:, None] ** 2) / 2 + 1j * x), 16.0, 0.005, steps]


def _cluster(rng: _Random, n: int, steps: int) -> list[Any]:
    return [*rng.standard_normal((2, n, 3)), rng.uniform(1, 2, n) / n, 0.01, steps]


def _crystal(rng: _Random, side: int) -> list[Any]:
    sites = 1.1 * np.indices((side,) * 3).reshape(3, -1).T
    return [np.ascontiguousarray(sites + 0.05 * rng.standard_normal(sites.shape)), 1.1 * side, 2.5]


def _two_streams(rng: _Random, n: int, cells: int, steps: int) -> list[Any]:
    return [rng.uniform(0, 2 * np.pi, n), rng.choice([-0.5, 0.5], n) + 0.1 * rng.standard_normal(n), cells, 0.1, steps]


def _terrain(rng: _Random, n: int) -> list[Any]:
    vertices = np.column_stack([*np.indices((n, n)).reshape(2, -1), rng.random(n * n)])
    corners = np.arange(n * n).reshape(n, n)[:-1, :-1].reshape(-1, 1, 1)
    return [np.ascontiguousarray(vertices), (corners + [[0, 1, n], [1, n + 1, n]]).reshape(-1, 3)]


def _blobs(rng: _Random, n: int, width: int, blobs: int, rounds: int) -> list[Any]:
    points = 3 * rng.standard_normal((blobs, width))[np.arange(n) % blobs] + rng.standard_normal((n, width))
    return [points, points[:blobs].copy(), rounds]


def _magnet(rng: _Random, n: int, sweeps: int) -> list[Any]:
    return [rng.choice([-1, 1], (n, n)), rng.random((sweeps, n, n)), 2.3]


def _recording(rng: _Random, n: int) -> list[Any]:
    return [rng.integers(-2048, 2048, n, np.int16), np.array([1e-12, 2e-9, 1e-3, 0.1]), np.hanning(25), 0.1]


def _observations(rng: _Random, n: int, queries: int) -> list[Any]:
    x = rng.uniform(-3, 3, (n, 3))
    return [x, np.sin(x).sum(axis=1), rng.uniform(-3, 3, (queries, 3)), 1.0, 0.1]


CASES = {
    case.function.__name__: case
    for case in [
        Case(fields.heat, (256, 1000), (13, 40), lambda r, n, steps: [r.random((n, n)), 0.5, 0.01, steps]),
        Case(fields.driven_string, (4000, 1000), (61, 40), lambda r, n, k: [r.uniform(1, 2, n), 1 / n, 0.4 / n, k]),
        Case(fields.lid_cavity, (96, 100), (11, 12), lambda r, n, k: [*map(np.zeros, [(n, n)] * 3), 0.1, 1e-4, k]),
        Case(fields.gray_scott, (200, 500), (14, 30), _seeded_dish),
        Case(fields.lattice_boltzmann, (100, 300, 50), (9, 14, 12), _channel),
        Case(fields.split_step, (128, 100), (12, 20), _wave_packet),
        Case(particles.n_body, (400, 30), (19, 20), _cluster),
        Case(particles.lennard_jones, (10,), (3,), _crystal),
        Case(particles.runge_kutta, (1000,), (30,), lambda r, steps: [r.random(3), 0.01, steps]),
        Case(particles.particle_in_cell, (100_000, 128, 50), (300, 16, 12), _two_streams),
        Case(particles.vertex_normals, (400,), (7,), _terrain),
        Case(samples.k_means, (50_000, 8, 10, 20), (150, 3, 4, 3), _blobs),
        Case(samples.gaussian_mixture, (20_000, 3, 5, 20), (150, 3, 2, 3), _blobs),
        Case(
            samples.barrier_option,
            (20_000, 250),
            (90, 21),
            lambda r, *shape: [r.standard_normal(shape), 100.0, 95.0, 140.0, 0.03, 0.2],
        ),
        Case(samples.ising, (200, 100), (10, 20), _magnet),
        Case(
            samples.bootstrap, (4000, 1000), (50, 41), lambda r, k, n: [r.laplace(size=n), r.integers(n, size=(k, n))]
        ),
        Case(
            images.mandelbrot,
            (600, 400, 60),
            (19, 12, 25),
            lambda r, w, h, turns: [np.linspace(-2.1, 0.7, w), np.linspace(-1.2, 1.2, h), turns],
        ),
        Case(
            images.game_of_life, (512, 200), (15, 20), lambda r, n, k: [r.integers(2, size=(n, n), dtype=np.uint8), k]
        ),
        Case(images.harris_corners, (720, 1280), (17, 23), lambda r, *s: [r.integers(0, 256, (*s, 3), np.uint8)]),
        Case(images.denoise_and_equalise, (720, 1280), (17, 23), lambda r, *s: [r.integers(50, 180, s, np.uint8)]),
        Case(signals.welch, (1 << 20,), (1600,), lambda r, n: [np.sin(0.3 * np.arange(n)) + r.standard_normal(n), 8e3]),
        Case(signals.matched_filter, (1_000_000,), (900,), _recording),
        Case(signals.kalman, (1000,), (30,), lambda r, n: [r.standard_normal((n, 2)).cumsum(axis=0), 0.1]),
        Case(
            matrices.gaussian_elimination, (300,), (25,), lambda r, n: [r.random((n, n)) + n * np.eye(n), r.random(n)]
        ),
        Case(matrices.conjugate_gradient, (256, 200), (16, 20), lambda r, n, steps: [r.random((n, n)), steps]),
        Case(matrices.gaussian_process, (500, 1000), (37, 11), _observations),
        Case(matrices.floyd_warshall, (400,), (27,), lambda r, n: [r.integers(1, 1000, (n, n), np.int32)]),
    ]
}
