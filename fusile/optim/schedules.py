"""Schedules: functions from the number of steps taken so far to a float64, such as a learning rate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile.nn.checks import whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array, Module
from fusile.optim.settings import Schedule, rate, rate_at, variable


class _Formula(Module):
    """Unlike a closure it pickles, and its numbers are leaves, so that new ones compile nothing.

    The checkpoint of a run records its name and its public attributes. So those are the name and the parameters of
    the function that makes it, and all else is private.
    """

    _name: str
    _formula: Callable[..., Array]
    _parameters: tuple[str, ...]

    def __init__(self, maker: Callable[..., Schedule], formula: Callable[..., Array], /, **arguments: Any) -> None:
        self._name, self._formula, self._parameters = maker.__name__, formula, tuple(arguments)
        for name, value in arguments.items():
            setattr(self, name, value)

    @property
    def __name__(self) -> str:
        return self._name

    def _arguments(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self._parameters])

    def __call__(self, step: Array) -> Array:
        return self._formula(np.asarray(step, np.float64), *self._arguments())[()]

    def __repr__(self) -> str:
        return self._name + _shown(self._arguments())


def _shown(value: Any) -> str:
    return f"({', '.join(map(_shown, value))})" if isinstance(value, tuple) else str(value)


def _count(name: str, steps: int, least: int = 1) -> Array:
    return np.array(whole(name, steps, least), np.int64)


def constant_schedule(value: float) -> Schedule:
    """`value` at every step."""
    return _Formula(constant_schedule, _constant, value=variable("value", value))


def _constant(step: Array, value: Array) -> Array:
    return np.zeros_like(step) + value


def linear_schedule(start: float, steps: int, *, end: float = 0.0) -> Schedule:
    """A straight line from `start` to `end` in `steps` steps, and `end` from then on."""
    return _Formula(
        linear_schedule, _linear, start=variable("start", start), steps=_count("steps", steps), end=variable("end", end)
    )


def _linear(step: Array, start: Array, steps: Array, end: Array) -> Array:
    done = np.clip(step / steps, 0, 1)
    return start * (1 - done) + end * done


def cosine_schedule(start: float, steps: int, *, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end` in `steps` steps, and `end` from then on."""
    return _Formula(
        cosine_schedule, _cosine, start=variable("start", start), steps=_count("steps", steps), end=variable("end", end)
    )


def _cosine(step: Array, start: Array, steps: Array, end: Array) -> Array:
    left = (1 + np.cos(np.pi * np.clip(step / steps, 0, 1))) / 2
    return start * left + end * (1 - left)


def exponential_schedule(start: float, steps: int, *, factor: float) -> Schedule:
    """start * factor ** (step / steps)."""
    return _Formula(
        exponential_schedule,
        _exponential,
        start=variable("start", start),
        steps=_count("steps", steps),
        factor=variable("factor", factor),
    )


def _exponential(step: Array, start: Array, steps: Array, factor: Array) -> Array:
    return start * factor ** (step / steps)


def step_schedule(start: float, steps: int, *, factor: float) -> Schedule:
    """start * factor ** (step // steps)."""
    return _Formula(
        step_schedule,
        _step,
        start=variable("start", start),
        steps=_count("steps", steps),
        factor=variable("factor", factor),
    )


def _step(step: Array, start: Array, steps: Array, factor: Array) -> Array:
    return start * factor ** (step // steps)


def warmup_schedule(schedule: float | Schedule, steps: int, *, start: float = 0.0) -> Schedule:
    """A straight line from `start` to the first value of `schedule` in `steps` steps, and then `schedule`."""
    return _Formula(
        warmup_schedule,
        _warmup,
        schedule=rate("schedule", schedule),
        steps=_count("steps", steps, 0),
        start=variable("start", start),
    )


def _warmup(step: Array, schedule: Array | Schedule, steps: Array, start: Array) -> Array:
    done = np.where(step < steps, step / np.maximum(steps, 1), 1)
    return start * (1 - done) + _since(schedule, step, steps) * done


def piecewise_schedule(pieces: Sequence[float | Schedule], boundaries: Sequence[int]) -> Schedule:
    """Numbers or schedules in turn. Piece `i + 1` takes over at the step `boundaries[i]`, which is its own step 0."""
    for name, value in {"pieces": pieces, "boundaries": boundaries}.items():
        if not isinstance(value, Sequence | np.ndarray):
            raise bad_type(f"`{name}` must be a list, but is {value!r}.")
    if len(pieces) != len(boundaries) + 1:
        raise bad_value(f"There must be one more piece than boundaries, but are {len(pieces)} and {len(boundaries)}.")
    counts = tuple(_count(f"boundaries[{index}]", value, 0) for index, value in enumerate(boundaries))
    if any(earlier > later for earlier, later in zip(boundaries, boundaries[1:])):
        raise bad_value(f"`boundaries` must be in rising order, but are {list(boundaries)}.")
    rates = tuple(rate(f"pieces[{index}]", piece) for index, piece in enumerate(pieces))
    return _Formula(piecewise_schedule, _piecewise, pieces=rates, boundaries=counts)


def _piecewise(step: Array, pieces: tuple[Any, ...], boundaries: tuple[Array, ...]) -> Array:
    value = _constant(step, _since(pieces[0], step, 0))
    for piece, boundary in zip(pieces[1:], boundaries):
        value = np.where(step < boundary, value, _since(piece, step, boundary))
    return value


def _since(schedule: Array | Schedule, step: Array, first: Array) -> Array:
    """Every piece is computed at every step, so none is shown a step before its first."""
    return rate_at(schedule, np.maximum(step - first, 0).astype(np.int64))
