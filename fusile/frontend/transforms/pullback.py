"""The pullback that `vjp` gives outside `jit`. It runs the function again, which must then read what it first did."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusile.backends.triton.arrays import DeviceArray
from fusile.frontend import calls
from fusile.frontend.program import Program
from fusile.frontend.trace import active, current, fail

_MOST_COMPARED = 2**14
"""Elements of one array. A function may read a few rows of a huge one, and must not pay for them all."""


class Pullback(calls.Inlined):
    def __init__(self, pull: Callable[..., Any], programs: Iterable[Program], args: tuple[Any, ...]) -> None:
        """The guards and operands of whichever of `programs` fits `args` say what the function reads."""
        self._function, self._args = pull, args
        self._program: Program | None = None
        for program in programs:
            if (operands := program._gather(args, {})) is not None:
                self._program, self._samples = program, list(map(_sample, operands))
                break

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active():
            return self._inline(args, kwargs)
        self._require_unchanged()
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pullback, (self._function, (), ())

    def __repr__(self) -> str:
        return "<pullback of fs.vjp>"

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._require_unchanged()
        script = current().script
        script.require(f"{script.call(self._change)} is None", "a pullback's function reads the same values")
        return calls.call(calls.outside().root(self._function, "pullback"), *args, **kwargs)

    def _require_unchanged(self) -> None:
        if change := self._change():
            cause = f"Outside jit a pullback runs its function again, but since fs.vjp was called, {change}."
            fix = "pass what changes to fs.vjp as a primal, or call the pullback first, or jit both calls together."
            raise fail(cause, fix)

    def _change(self) -> str | None:
        if self._program is None:
            return None
        operands = self._program._gather(self._args, {})
        if operands is None:
            miss = self._program._run(self._args, {}, lambda *operands: None)
            return f"it has stopped being true that {miss.assumption}"
        names = {position: f"`{path}`" for position, path, _, _ in self._program._expected}
        for position, (operand, sample) in enumerate(zip(operands, self._samples)):
            if _sample(operand) != sample:
                return f"{names.get(position, 'a number that it reads')} has changed"
        return None


def _sample(operand: Any) -> object:
    if isinstance(operand, DeviceArray):
        return id(operand)
    array = np.asarray(operand)
    return array.shape, array.dtype, array.flat[:: array.size // _MOST_COMPARED | 1].tobytes()
