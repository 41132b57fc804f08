"""Samplers. Each takes x from the first level of a schedule to the last, in one compiled loop.

`denoiser(x, sigma)` is any function or module that estimates the data in x, at the scalar level sigma. Below, D is that
estimate, e = (x - D) / sigma the noise that it implies, and a step goes from the level sigma to the level s.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.models.diffusion.schedules import checked
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array

Denoiser = Callable[[Array, Array], Array]


def ddpm(denoiser: Denoiser, x: Array, schedule: Any, *, key: Array) -> Array:
    """Ancestral sampling: x = D + r * (x - D) + s * sqrt(1 - r) * z, for r = (s / sigma)**2 and a normal z.

    It draws from the posterior of "Denoising Diffusion Probabilistic Models", and is `ddim` with eta = 1.
    """
    return ddim(denoiser, x, schedule, eta=1, key=key)


def ddim(denoiser: Denoiser, x: Array, schedule: Any, *, eta: float = 0.0, key: Array | None = None) -> Array:
    """x = D + sqrt(s**2 - n**2) * e + n * z, for n = eta * s * sqrt(1 - (s / sigma)**2) and a normal z.

    With eta = 0 it draws nothing, and needs no key. From "Denoising Diffusion Implicit Models".
    """
    if real("eta", eta, 0, 1) and key is None:
        raise bad_value(f"`eta` is {eta}, so each step draws noise, but there is no key.", "pass key=.")
    return _solve(_ddim, denoiser, x, checked(schedule), float(eta), key if eta else None)


def dpm_solver(denoiser: Denoiser, x: Array, schedule: Any, *, order: int = 2) -> Array:
    """x += (s - sigma) * e. Order 2 takes e where a step of order 1 to sqrt(sigma * s) lands, so it calls D twice.

    A step to 0 is of order 1. From "DPM-Solver: A Fast ODE Solver for Diffusion Probabilistic Model Sampling".
    """
    return _solve(_midpoint if _is_second(order) else _single, denoiser, x, checked(schedule), _along_noise)


def dpm_solver_pp(denoiser: Denoiser, x: Array, schedule: Any, *, order: int = 2, multistep: bool = True) -> Array:
    """x = D + s / sigma * (x - D). Order 2 takes D at sqrt(sigma * s).

    With `multistep` (2M) it extrapolates to there from the step before, at no cost. Without (2S) it steps there and
    calls D again. A step to 0 is of order 1. From "DPM-Solver++: Fast Solver for Guided Sampling".
    """
    if _is_second(order) and multistep:
        return _solve(_multistep, denoiser, x, checked(schedule))
    return _solve(_midpoint if order == 2 else _single, denoiser, x, checked(schedule), _towards_data)


def _is_second(order: int) -> bool:
    if whole("order", order) > 2:
        raise bad_value(f"`order` must be 1 or 2, but is {order}.")
    return order == 2


@fs.jit
def _solve(loop: Callable[..., Array], denoiser: Denoiser, x: Array, levels: Array, *options: Any) -> Array:
    if not callable(denoiser):
        raise bad_type(f"`denoiser` is a {type(denoiser).__name__}.", "pass a function of (x, sigma).")
    x, dtype = widened(x)

    def denoise(x: Array, sigma: Array) -> Array:
        data = denoiser(x, sigma)
        if getattr(data, "shape", None) != x.shape:
            found = f"the shape {data.shape}" if hasattr(data, "shape") else f"a {type(data).__name__}"
            raise bad_value(f"`denoiser` must return an array of the shape {x.shape}, but gave {found}.")
        return data.astype(x.dtype)

    return narrowed(loop(denoise, x, levels[:-1], levels[1:], *options), dtype)


def _repeat(step: Callable[..., Any], state: Any, dtype: Any, *columns: Array) -> Any:
    """state = step(state, *row) for each row of the columns, whose coefficients were worked out in float64."""
    rows = [column.astype(dtype) if column.ndim == 1 else column for column in columns]
    return fs.scan(lambda state, row: (step(state, *row), None), state, rows)[0]


def _ddim(denoise: Denoiser, x: Array, sigmas: Array, ends: Array, eta: float, key: Array | None) -> Array:
    def step(x: Array, sigma: Array, kept: Array, fresh: Array, key: Array | None = None) -> Array:
        data = denoise(x, sigma)
        x = data + kept * (x - data)
        return x if key is None else x + fresh * fs.random.normal(key, x.shape, x.dtype)

    share = eta**2 * (1 - np.square(ends / sigmas))
    keys = [] if key is None else [fs.random.split(key, sigmas.shape[0])]
    return _repeat(step, x, x.dtype, sigmas, ends / sigmas * np.sqrt(1 - share), ends * np.sqrt(share), *keys)


def _along_noise(denoise: Denoiser, x: Array, sigma: Array, end: Array, probe: Array, level: Array) -> Array:
    """A step of x, by the estimate for `probe` at `level`."""
    return x + (end - sigma) / level * (probe - denoise(probe, level))


def _towards_data(denoise: Denoiser, x: Array, sigma: Array, end: Array, probe: Array, level: Array) -> Array:
    data = denoise(probe, level)
    return data + end / sigma * (x - data)


def _single(denoise: Denoiser, x: Array, sigmas: Array, ends: Array, move: Callable[..., Array]) -> Array:
    return _repeat(lambda x, sigma, end: move(denoise, x, sigma, end, x, sigma), x, x.dtype, sigmas, ends)


def _midpoint(denoise: Denoiser, x: Array, sigmas: Array, ends: Array, move: Callable[..., Array]) -> Array:
    def step(x: Array, sigma: Array, middle: Array, end: Array) -> Array:
        return move(denoise, x, sigma, end, move(denoise, x, sigma, middle, x, sigma), middle)

    return _repeat(step, x, x.dtype, sigmas, np.where(ends > 0, np.sqrt(sigmas * ends), sigmas), ends)


def _multistep(denoise: Denoiser, x: Array, sigmas: Array, ends: Array) -> Array:
    def step(state: tuple[Array, Array], sigma: Array, kept: Array, reach: Array) -> tuple[Array, Array]:
        x, before = state
        data = denoise(x, sigma)
        middle = data + reach * (data - before)
        return middle + kept * (x - middle), data

    lengths = np.log(sigmas / np.where(ends > 0, ends, sigmas))
    reaches = np.concatenate([np.zeros(1), lengths[1:] / (2 * lengths[:-1])])
    return _repeat(step, (x, np.zeros_like(x)), x.dtype, sigmas, ends / sigmas, reaches)[0]
