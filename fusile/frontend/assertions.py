"""Errors that depend on values, for code that runs with or without a trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.dialects.types import INT64
from fusile.errors import make_error
from fusile.frontend.arrays import Tracer, known, values
from fusile.frontend.calls import call
from fusile.frontend.scalars import Scalar
from fusile.frontend.trace import current, fail


def require(condition: Any, message: str, value: Any = None) -> None:
    """Raise an `fs.Error` that is a `ValueError` unless all of `condition` is true.

    In a compiled function, a condition that depends on arrays is tested when the program runs. `value` is integers
    in the shape of `condition`: the greatest of them where it is false takes the place of `{}` in the message.
    """
    if not isinstance(message, str):
        raise fail(f"The message is a {type(message).__name__}.", "pass a string after the condition.", TypeError)
    cause, _, fix = message.partition("\nFix: ")

    def error(number: int) -> Any:
        return make_error(cause if value is None else cause.replace("{}", str(number)), fix or None, ValueError)

    if value is None and type(condition) in (bool, Scalar):
        if not condition:
            raise fail(cause, fix or None, ValueError)
        return
    holds = call(np.asarray, condition)
    if holds.dtype != bool:
        raise fail(f"The condition has the dtype {holds.dtype}.", "pass bools, such as a comparison.", TypeError)
    culprit = None if value is None else _culprit(holds, call(np.asarray, value))
    if type(holds) is Tracer and not all(known.is_fixed(part.load()) for part in (holds, culprit) if part is not None):
        detail = values.constant(0, INT64) if culprit is None else culprit.load()
        current().check((~holds.all()).load(), detail, error)
    elif not holds.all():
        found = error(0 if culprit is None else int(culprit))
        raise fail(found.cause, found.fix, ValueError)


def _culprit(holds: Any, value: Any) -> Any:
    if value.dtype.kind not in "iu":
        raise fail(f"The value to report has the dtype {value.dtype}.", "pass integers.", TypeError)
    least = np.iinfo(np.int64).min
    return call(np.where, holds, least, value.astype(np.int64)).max(initial=least)
