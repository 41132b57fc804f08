"""The type of an argument, for compiling with no array at hand."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.dialects.counters import is_counter
from fusile.dialects.types import DTYPES, DType
from fusile.frontend.limits import require_rank
from fusile.frontend.trace import fail

SUPPORTED_DTYPES = ", ".join(dtype.name for dtype in DTYPES)


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """An array in C order, as in `Spec(("B", 19), "float32")`. A string is a symbolic size."""

    shape: tuple[int | str, ...]
    dtype: DType

    def __init__(self, shape: Iterable[int | str] | int | str, dtype: Any) -> None:
        entries = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
        object.__setattr__(self, "shape", tuple(map(_size, entries)))
        require_rank(len(self.shape))
        try:
            parsed = np.dtype(dtype)
        except TypeError:
            raise fail(f"{dtype!r} is not a dtype.", f"use one of {SUPPORTED_DTYPES}.", TypeError) from None
        if parsed not in DTYPES:
            raise fail(f"The dtype {parsed} is not supported.", f"use one of {SUPPORTED_DTYPES}.", TypeError)
        object.__setattr__(self, "dtype", parsed)

    def __repr__(self) -> str:
        return f"Spec({self.shape!r}, {self.dtype.name!r})"


def _size(entry: Any) -> int | str:
    if isinstance(entry, str):
        return symbol_name(entry)
    fix = 'give each axis a size of 0 or more, or a name such as "B".'
    if not hasattr(entry, "__index__"):
        raise fail(f"{entry!r} is not a size.", fix, TypeError)
    if not 0 <= operator.index(entry) < 2**63:
        raise fail(f"{entry} is not a size.", fix, ValueError)
    return operator.index(entry)


def symbol_name(name: object) -> str:
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    if not is_word or name in ("min", "max") or is_counter(str(name)):
        raise fail(
            f"{name!r} cannot name a size.", 'use one word of ASCII letters and digits, such as "B".', ValueError
        )
    return str(name)
