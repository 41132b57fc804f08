"""Elementwise formulas, written with Python's operators. `f.name(...)` makes any other elementwise op."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from mlir import ir

from fusile.dialects.types import DType, TensorType


class Writes(Protocol):
    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value: ...

    def type_of(self, value: ir.Value) -> TensorType: ...


def _operator(name: str, swaps: bool = False) -> Callable[[Term, Any], Term]:
    return lambda x, y: _apply(name, y, x) if swaps else _apply(name, x, y)


class Term:
    """A value in a formula. A Python number beside it takes its type."""

    def __init__(self, w: Writes, value: ir.Value) -> None:
        self.w, self.value = w, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swaps=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swaps=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swaps=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swaps=True)
    __or__, __and__ = _operator("bitwise_or"), _operator("bitwise_and")

    def __neg__(self) -> Term:
        return _apply("negative", self)

    def __abs__(self) -> Term:
        return _apply("absolute", self)

    def __invert__(self) -> Term:
        return _apply("invert", self)

    @property
    def dtype(self) -> DType:
        return self.w.type_of(self.value).dtype

    def full(self, number: float) -> Term:
        """A constant of its type."""
        shape, dtype = self.w.type_of(self.value)
        return Term(self.w, self.w.op("constant", value=dtype.type(number), shape=shape))


def _apply(name: str, *operands: Term | float) -> Term:
    last = [x for x in operands if isinstance(x, Term)][-1]
    return Term(last.w, last.w.op(name, *((x if isinstance(x, Term) else last.full(x)).value for x in operands)))


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Term]:
        return functools.partial(_apply, name)


f = _Ops()
