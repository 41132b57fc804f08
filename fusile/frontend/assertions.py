"""Errors that depend on values, for the parts of fusile that are written over NumPy and run with or without a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import INT64
from fusile.errors import make_error
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.trace import current, fail


def require(holds: Any, cause: str, fix: str) -> None:
    """Raise a ValueError unless all of `holds` is true: now if that is known, and otherwise when the program runs."""
    if type(holds) is Tracer and not known.is_fixed(holds.load()):
        failed = ~holds.all()
        current().check(failed.load(), values.constant(0, INT64), lambda _: make_error(cause, fix, ValueError))
    elif not (holds.all() if isinstance(holds, np.ndarray) else holds):
        raise fail(cause, fix, ValueError)
