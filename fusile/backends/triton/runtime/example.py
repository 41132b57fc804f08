"""A bundle's inputs, NumPy's answers to them, and the comparison with those answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusile.backends.triton.runtime.plan import Array, Place, storage_dtype
from fusile.dialects.sizes import evaluate
from fusile.errors import make_error

DATA = "data.npz"
PERIOD = 16381
"""An input that repeats with this period is stored once. It is a prime, so that no block or row is a whole period."""


@dataclass(frozen=True)
class Answer:
    """What a view of a result, or a written argument, must hold after a run.

    A complex one is given as its parts, along a last axis of 2.
    """

    name: str
    place: Place
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    tolerance: float
    typical: float
    """A float may be off by `tolerance` times the sum of this and its own magnitude."""
    run: int = 1
    """Above 1, what is stored is a weighted sum of each run of this many elements."""


class Buffer(NamedTuple):
    """Bytes, and where in them the element at index 0 is."""

    memory: np.ndarray
    origin: int = 0

    @staticmethod
    def of(array: np.ndarray) -> Buffer:
        return Buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def view(self, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, storage_dtype(dtype))
        return np.ndarray(shape, storage_dtype(dtype), self.memory, self.origin + offset, strides)


class Example:
    """The arrays of `data.npz`: `input0`, `input1` and so on, and `answer0` and so on."""

    def __init__(
        self, folder: Path, arguments: Sequence[Array], answers: Sequence[Answer], symbols: Mapping[str, int]
    ) -> None:
        self._arguments, self._answers, self._symbols = arguments, answers, symbols
        try:
            with open(folder / DATA, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                self._inputs = [self._input(stored[f"input{at}"], array) for at, array in enumerate(arguments)]
                self._expected = [_checked(stored[f"answer{at}"], answer) for at, answer in enumerate(answers)]
        except Exception as error:  # A damaged archive can fail in zipfile, zlib, or any of Python's parsers.
            cause = f"{folder / DATA} is damaged, or is another plan's: {error}."
            raise make_error(cause, "copy or export the bundle again.") from None

    def inputs(self) -> list[tuple[Buffer, np.ndarray]]:
        """A new copy of each input, laid out as the kernels expect, with its memory."""
        copies = []
        for array, values in zip(self._arguments, self._inputs):
            strides = [evaluate(stride, self._symbols) * values.itemsize for stride in array.strides]
            reaches = [stride * (length - 1) for stride, length in zip(strides, values.shape)] if values.size else []
            size = sum(map(abs, reaches)) + values.itemsize
            buffer = Buffer(np.zeros(size, np.uint8), -sum(reach for reach in reaches if reach < 0))
            view = buffer.view(array.dtype, values.shape, strides)
            view[...] = values
            copies.append((buffer, view))
        return copies

    def differences(self, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> list[str]:
        """A line for each answer that the buffers do not hold."""
        views = []
        for answer in self._answers:
            space, number, offset = answer.place
            buffer = (arguments if space == "argument" else results)[number]
            try:
                views.append(buffer.view(answer.dtype, answer.shape, answer.strides, evaluate(offset, self._symbols)))
            except (TypeError, ValueError):
                cause = f"The plan puts the answer {answer.name} outside {space} {number}."
                raise make_error(cause, "undo the edit, or export the bundle again.") from None
        return self.compare(views)

    def compare(self, values: Sequence[np.ndarray], tolerance: float = 0) -> list[str]:
        """The same, given a value for each answer. Floats get at least `tolerance`."""
        lines = map(_difference, self._answers, self._expected, values, [tolerance] * len(values))
        return [line for line in lines if line]

    def _input(self, stored: np.ndarray, array: Array) -> np.ndarray:
        shape = tuple(evaluate(size, self._symbols) for size in array.shape)
        if stored.shape == (PERIOD,) and math.prod(shape) > PERIOD:
            stored = np.resize(stored, shape)
        return _require(stored, storage_dtype(array.dtype), shape)


def write(folder: Path, inputs: Sequence[np.ndarray], answers: Sequence[tuple[Answer, np.ndarray]]) -> None:
    """The arrays have `storage_dtype`s."""
    arrays = {f"input{number}": _one_period(array) for number, array in enumerate(inputs)}
    for number, (answer, values) in enumerate(answers):
        if answer.run > 1:
            values = _weighted(floats(values, answer.dtype), answer.run).sum(axis=1).astype(_sum_dtype(answer))
        arrays[f"answer{number}"] = values
    np.savez_compressed(folder / DATA, **arrays)  # type: ignore[arg-type]


def floats(values: np.ndarray, dtype: str) -> np.ndarray:
    """As float64. A bfloat16 is stored as the upper half of a float32."""
    if dtype == "bfloat16" and values.dtype == np.uint16:
        values = (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.asarray(values, np.float64)


def _one_period(array: np.ndarray) -> np.ndarray:
    if array.size <= PERIOD:
        return array
    bits = array.reshape(-1).view(f"V{array.itemsize}")
    return array.reshape(-1)[:PERIOD] if np.array_equal(bits[PERIOD:], bits[:-PERIOD]) else array


def _weighted(values: np.ndarray, run: int) -> np.ndarray:
    """A row for each run. The weights differ, so that two elements cannot swap unseen."""
    steps = np.arange(run)
    return np.pad(values.reshape(-1), (0, -values.size % run)).reshape(-1, run) * ((-1) ** steps * (1 + steps / run))


def _sum_dtype(answer: Answer) -> np.dtype:
    return np.dtype("float64" if answer.dtype == "float64" else "float32")


def _checked(stored: np.ndarray, answer: Answer) -> np.ndarray:
    if answer.run > 1:
        return _require(stored, _sum_dtype(answer), (-(-math.prod(answer.shape) // answer.run),))
    return _require(stored, storage_dtype(answer.dtype), answer.shape)


def _require(stored: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if (stored.dtype, stored.shape) != (dtype, shape):
        raise ValueError(f"it has a {stored.dtype}{list(stored.shape)} where the plan has a {dtype}{list(shape)}")
    return stored


def _difference(answer: Answer, want: np.ndarray, got: np.ndarray, tolerance: float) -> str | None:
    if got.shape != answer.shape:
        return f"{answer.name} has the shape {got.shape}, not {answer.shape}"
    tolerance = max(tolerance, answer.tolerance)
    with np.errstate(all="ignore"):
        if "float" not in answer.dtype:
            wrong = want != got
        elif answer.run == 1:
            want, got = floats(want, answer.dtype), floats(got, answer.dtype)
            wrong = ~np.isclose(got, want, tolerance, tolerance * answer.typical, equal_nan=True)
        else:
            got = floats(got, answer.dtype)
            # Rounding errors are independent, so they add in quadrature.
            allowed = np.hypot.reduce(_weighted(tolerance * (np.abs(got) + answer.typical), answer.run), axis=1)
            got = _weighted(got, answer.run).sum(axis=1)
            wrong = ~(np.isfinite(got) & (np.abs(got - want) <= allowed))
    if not wrong.any():
        return None
    first, count = int(np.argmax(wrong)), f"{np.count_nonzero(wrong):,} of {wrong.size:,}"
    index = list(map(int, np.unravel_index(first * answer.run, answer.shape)))
    if answer.run > 1:
        return f"{answer.name} differs from NumPy in {count} runs of {answer.run} elements, first in the run at {index}"
    return f"{answer.name} at {index} is {got.flat[first]}, and NumPy has {want.flat[first]} ({count} elements differ)"
