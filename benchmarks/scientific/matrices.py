"""Linear algebra: by hand, with triangular loops, and through `np.linalg`."""

import numpy as np


def gaussian_elimination(a, b):
    """For a matrix whose diagonal dominates."""
    a, x, n = a.copy(), b.copy(), len(b)
    for k in range(n - 1):
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= np.outer(factors, a[k, k:])
        x[k + 1 :] -= factors * x[k]
    for i in reversed(range(n)):
        x[i] = (x[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


def conjugate_gradient(source, steps):
    """Poisson's equation, with no stored matrix."""

    def apply(u):
        result = 4 * u
        result[1:] -= u[:-1]
        result[:-1] -= u[1:]
        result[:, 1:] -= u[:, :-1]
        result[:, :-1] -= u[:, 1:]
        return result

    x, residual, direction = np.zeros_like(source), source.copy(), source.copy()
    error = np.vdot(residual, residual)
    for _ in range(steps):
        pushed = apply(direction)
        step = error / np.vdot(direction, pushed)
        x += step * direction
        residual -= step * pushed
        error, previous = np.vdot(residual, residual), error
        direction = residual + error / previous * direction
    return x, np.sqrt(error)


def _kernel(a, b, length):
    return np.exp(-0.5 * np.sum((a[:, None] - b[None]) ** 2, axis=-1) / length**2)


def gaussian_process(x, y, queries, length, noise):
    lower = np.linalg.cholesky(_kernel(x, x, length) + noise**2 * np.eye(len(x)))
    weights = np.linalg.solve(lower.T, np.linalg.solve(lower, y))
    cross = _kernel(x, queries, length)
    variance = 1 - np.sum(np.linalg.solve(lower, cross) ** 2, axis=0)
    return cross.T @ weights, variance, -0.5 * y @ weights - np.log(np.diag(lower)).sum()


def floyd_warshall(distance):
    for k in range(len(distance)):
        distance[:] = np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]))
    return distance
