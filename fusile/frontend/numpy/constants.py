"""Functions that NumPy itself runs, while tracing, on operands that are the same in every call.

Python can then read the result, as in `int(np.linalg.det(np.eye(3)))`, which it could not if a compiled loop made it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fusile.frontend.arrays import Tracer, known
from fusile.frontend.arrays.dispatch import F, implements
from fusile.frontend.numpy.protocols import on_known_values
from fusile.frontend.scalars import Scalar


def implements_or_folds(function: Any) -> Callable[[F], F]:
    """`implements`, for a function that writes to no operand unless `out` or `overwrite_input` says so."""

    def register(implementation: F) -> F:
        @functools.wraps(implementation)
        def choose(*arguments: Any, **keywords: Any) -> Any:
            if _is_fixed([*arguments, *keywords.values()]):
                positional = list(inspect.signature(implementation).parameters)[: len(arguments)]
                if {"out", "overwrite_input"}.isdisjoint([*positional, *keywords]):
                    return folded(function, *arguments, **keywords)
            return implementation(*arguments, **keywords)

        implements(function)(choose)
        return implementation

    return register


def folded(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """NumPy's own result for known operands. The sizes and Python numbers that they depend on are specialised."""
    return on_known_values(f"`{function.__name__}`", function, arguments, keywords)


def _is_fixed(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_fixed, item))
    return known.is_fixed(item.load()) if type(item) is Tracer else not isinstance(item, Tracer | Scalar | tuple)
