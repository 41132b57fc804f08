"""Reading values while a graph is traced."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_LARGEST_FIXED = 1024
"""An array with more elements is data, and a program for each of its values would never be used again."""


def is_known(value: Any) -> bool:
    """Whether an array follows from constants and sizes alone. Of any other, `tolist` gives numbers with a dtype."""
    return not any(hasattr(number, "dtype") for number in value.ravel()[:1].tolist())


def is_small(value: Any) -> bool:
    """Whether a program may be compiled for each of its values."""
    if isinstance(value, list):
        return all(map(is_small, value))
    return value is None or isinstance(value, np.ndarray) and bool(math.prod(value.shape) <= _LARGEST_FIXED)
