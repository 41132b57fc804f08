"""What a custom rule closes over.

A rule is traced only when a derivative needs it. By then the body that called the function has ended, and its arrays
and variables have moved on. So the call takes those arrays as further arguments, and they are put back for the rule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

from mlir import ir

from fusile.frontend import reach
from fusile.frontend.arrays.tracer import Buffer, Tracer
from fusile.frontend.private import Namespace
from fusile.frontend.trace import current


class Closure:
    """All that `roots` reach, as it is now."""

    def __init__(self, roots: Sequence[Any]) -> None:
        trace = current()
        self._contents: dict[Buffer, ir.Value] = {}
        self._cells: list[tuple[CellType, Any]] = []
        for _, found in reach.walk({"": roots}, through_code=True):
            if type(found) is Tracer and found.buffer.trace is trace and trace.is_live(found.buffer.value):
                self._contents[found.buffer] = found.buffer.value
            elif type(found) is FunctionType and type(found.__globals__) is Namespace:
                for cell in found.__closure__ or ():
                    with contextlib.suppress(ValueError):  # The variable is not bound yet.
                        self._cells.append((cell, cell.cell_contents))
        self._passed = [buffer for buffer, value in self._contents.items() if trace.builder.home_of(value).depth]
        self.values = [self._contents[buffer] for buffer in self._passed]
        """Those that a body has made. Any other is good everywhere."""

    @contextlib.contextmanager
    def restored(self, values: Sequence[ir.Value]) -> Iterator[None]:
        """In this block it is as it was, with these for its `values`."""
        contents = self._contents | dict(zip(self._passed, values, strict=True))
        with contextlib.ExitStack() as undo:
            for buffer, value in contents.items():
                undo.callback(setattr, buffer, "value", buffer.value)
                buffer.value = value
            for cell, held in self._cells:
                try:
                    undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                except ValueError:
                    undo.callback(delattr, cell, "cell_contents")
                cell.cell_contents = held
            yield
