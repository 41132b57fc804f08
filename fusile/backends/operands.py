"""What every back end's launch accepts: an array or a scalar for each argument of `main`, then each symbol's value."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.backends import strided
from fusile.dialects import sizes
from fusile.dialects.types import BOOL, DType, Shape, TensorType, kind_of
from fusile.errors import Error, make_error

Launch = Callable[..., tuple[Any, ...] | None]

PLAIN_ARRAYS = (np.ndarray, np.memmap)
INT64_MAX = 2**63 - 1


class Constant(bytes):
    """The memory of an array that is part of a program. Nothing can write it, so a copy of it never goes stale."""


class Layout(NamedTuple):
    """What an argument must be, once the symbols have values."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    """In bytes."""
    is_written: bool

    @classmethod
    def of(cls, type_: TensorType, strides: Shape, is_written: bool, symbols: Mapping[str, int]) -> Layout:
        shape = tuple(sizes.evaluate(size, symbols) for size in type_.shape)
        steps = tuple(sizes.evaluate(stride, symbols) * type_.dtype.itemsize for stride in strides)
        return cls(shape, type_.dtype, steps, is_written)

    def fault(self, array: Any) -> str | None:
        """The first of `dtype`, `shape`, `strides` and `writeable` in which an array does not fit."""
        if array.dtype != self.dtype:
            return "dtype"
        if array.shape != self.shape:
            return "shape"
        if not strided.has_strides(array, self.strides):
            return "strides"
        return "writeable" if self.is_written and not array.flags.writeable else None


def symbol_values(names: Sequence[str], given: Sequence[Any]) -> dict[str, int] | None:
    """None if those given are not sizes."""
    try:
        values = dict(zip(names, map(operator.index, given)))
    except TypeError:
        return None
    return values if all(0 <= value <= INT64_MAX for value in values.values()) else None


def convert(number: object, dtype: DType) -> np.generic | None:
    """A Python number as `dtype`, or a NumPy scalar that has it. None for any other, or one that would overflow."""
    if isinstance(number, np.generic):
        return number if number.dtype == dtype else None
    if kind_of(dtype) == "f" and type(number) in (bool, int, float):
        with contextlib.suppress(OverflowError), np.errstate(all="ignore"):
            real = float(number)  # type: ignore[arg-type]
            rounded = dtype.type(real)
            return rounded if math.isfinite(rounded) == math.isfinite(real) else None
    elif dtype.kind != "c" and (type(number) is int or type(number) is bool):
        least, greatest = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dtype.type(number) if least <= number <= greatest else None
    return None


def wrong_operands(arguments: Iterable[TensorType], symbols: Iterable[str]) -> Error:
    expected = ", ".join([*map(str, arguments), *symbols])
    return make_error(f"These are not the operands that the program was compiled for: {expected}.", kind=TypeError)


def out_of_memory(detail: str = "") -> Error:
    return make_error(
        f"There is not enough memory for this function's results and intermediate arrays. {detail}".rstrip(),
        "call it on smaller arrays, or on one part of them at a time.",
        MemoryError,
    )
