"""Reading values while a graph is traced."""

from __future__ import annotations

from typing import Any


def is_known(value: Any) -> bool:
    """Whether an array follows from constants and sizes alone. Of any other, `tolist` gives numbers with a dtype."""
    return not any(hasattr(number, "dtype") for number in value.ravel()[:1].tolist())
