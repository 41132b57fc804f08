"""Schedules: arrays of noise levels that fall. One of n steps has n levels above 0, and then 0."""

from __future__ import annotations

from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.checks import whole
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.options import positive


def ddpm_schedule(steps: int = 1000, beta_start: float = 1e-4, beta_end: float = 0.02) -> Array:
    """sigma[t] = sqrt(1 / a[t] - 1) for a = cumprod(1 - beta) and evenly spaced betas, from the last t to the first.

    The linear schedule of "Denoising Diffusion Probabilistic Models".
    """
    if positive("beta_end", beta_end) >= 1:
        raise bad_value(f"`beta_end` must be below 1, but is {beta_end}.")
    if positive("beta_start", beta_start) > beta_end:
        raise bad_value(f"`beta_start` must be at most beta_end={beta_end}, but is {beta_start}.")
    log_alphas = np.cumsum(np.log1p(-np.linspace(beta_start, beta_end, whole("steps", steps))))
    if -log_alphas[-1] > np.log(np.finfo(np.float32).max):
        raise bad_value(f"`beta_end` is {beta_end}, so the noise overflows in {steps} steps.", "lower it, or `steps`.")
    return np.append(np.sqrt(np.expm1(-log_alphas))[::-1], 0)


def karras_schedule(steps: int, sigma_min: float = 0.002, sigma_max: float = 80.0, rho: float = 7.0) -> Array:
    """Levels from sigma_max to sigma_min, between which sigma ** (1 / rho) falls evenly.

    From "Elucidating the Design Space of Diffusion-Based Generative Models".
    """
    if positive("sigma_min", sigma_min) >= positive("sigma_max", sigma_max):
        raise bad_value(f"`sigma_min` must be below sigma_max={sigma_max}, but is {sigma_min}.")
    if (least := (sigma_min / sigma_max) ** (1 / positive("rho", rho))) == 0:
        raise bad_value(f"`rho` is too small for this range of levels: {rho}.")
    return np.append(sigma_max * np.linspace(1, least, whole("steps", steps)) ** rho, 0)


def checked(schedule: Any) -> Array:
    """The levels in float64."""
    levels = as_array("schedule", schedule).astype(np.float64)
    if levels.ndim != 1 or levels.shape[0] < 2:
        raise bad_value(f"`schedule` must be a row of two noise levels or more, but has the shape {levels.shape}.")
    fs.require(np.isfinite(levels) & (levels >= 0), "`schedule` must hold finite noise levels of 0 or more.")
    cause = "`schedule` is out of order: its level at index {} is not below the one before."
    fix = "list the noise levels from the greatest to the least, with none twice."
    fs.require(levels[1:] < levels[:-1], f"{cause}\nFix: {fix}", np.arange(1, levels.shape[0]))
    return levels


def level_at(schedule: Array, t: Array) -> Array:
    """For a schedule that ends in 0. Time counts its other levels from the least, and log(sigma) is linear between."""
    return np.exp(np.interp(t, *_table(schedule)))


def time_of(schedule: Array, sigma: Array) -> Array:
    """The inverse of `level_at`. A level beyond the schedule has the time of its nearer end."""
    return np.interp(np.log(np.maximum(sigma, schedule[-2])), *_table(schedule)[::-1])


def _table(schedule: Array) -> tuple[Array, Array]:
    return np.arange(schedule.shape[0] - 1), np.log(schedule[-2::-1])
