"""The two real forms of a complex array, and the builder that converts between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlir import ir

from fusile.dialects.reading import Function, type_of
from fusile.dialects.types import BOOL, Shape, TensorType, interleaved_type
from fusile.passes import simplify
from fusile.passes.complex.arithmetic import Pair
from fusile.passes.layout import memory_order
from fusile.passes.rewrite import Rewriter
from fusile.passes.terms import Term


class Interleaved(NamedTuple):
    """One real array with a last axis of 2, which lies in memory as the complex one does."""

    value: ir.Value


Split: TypeAlias = Pair | Interleaved | Term
"""What stands for a value. A real one is a `Term`."""
Form: TypeAlias = type[Pair] | type[Interleaved] | type[Term]


class Splitter(Rewriter):
    """It simplifies as it goes, so a part that is a constant is seen to be one."""

    def __init__(self, source: Function, symbols: dict[str, int]) -> None:
        super().__init__(source, symbols, simplify.RULES, merge=True)

    def arguments_like(self, function: Function) -> dict[ir.Value, ir.Value]:
        made = {}
        for old, strides in zip(function.arguments, function.strides()):
            type_ = type_of(old)
            if type_.dtype.kind == "c":
                type_, strides = interleaved_type(type_), (*(2 * stride for stride in strides), 1)
            made[old] = self.argument(type_, strides)
        return made

    def term(self, name: str, /, *operands: Term, **attributes: Any) -> Term:
        return Term(self, self.op(name, *(x.value for x in operands), **attributes))

    def shape_of(self, x: Term) -> Shape:
        return self.type_of(x.value).shape

    def positions(self, shape: Shape, axis: int) -> Term:
        return self.term("broadcast", self.term("iota", shape=(shape[axis],)), shape=shape, axes=(axis,))

    def spread(self, x: Term, shape: Shape, added: Sequence[int]) -> Term:
        """Repeat `x` along the `added` axes of `shape`."""
        return self.term("broadcast", x, shape=shape, axes=tuple(k for k in range(len(shape)) if k not in added))

    def fastest_axis(self, z: Interleaved) -> int:
        """Of the complex array, which must have one."""
        shape = self.type_of(z.value).shape[:-1]
        order = [axis for axis in memory_order(self, z.value) if axis < len(shape)]
        return next((axis for axis in reversed(order) if shape[axis] != 1), order[-1])

    def pair(self, z: Split) -> Pair:
        if isinstance(z, Pair):
            return z
        shape = self.type_of(z.value).shape[:-1]
        region = {"steps": (1,) * (len(shape) + 1), "shape": (*shape, 1)}
        parts = (self.op("slice", z.value, starts=(0,) * len(shape) + (part,), **region) for part in range(2))
        return Pair(*(Term(self, self.op("reshape", part, shape=shape)) for part in parts))

    def interleaved(self, z: Split) -> ir.Value:
        """Unlike a concatenation this needs no guards, so a kernel makes both parts and stores them as one block."""
        if not isinstance(z, Pair):
            return z.value
        rank, shape = len(self.shape_of(z.real)), (*self.shape_of(z.real), 2)
        is_imag = self.term("cast", self.positions(shape, rank), dtype=BOOL)
        return self.term("where", is_imag, *(self.spread(part, shape, [rank]) for part in z[::-1])).value

    def whole_of(self, z: Pair) -> Interleaved | None:
        """The interleaved array that `pair` would take these parts from, if there is one."""
        reshaped = self.producer(z.real.value, "reshape")
        sliced = reshaped and self.producer(reshaped.operands[0], "slice")
        if not sliced or self.type_of(sliced.operands[0]).shape != (*self.shape_of(z.real), 2):
            return None
        whole = Interleaved(sliced.operands[0])
        return whole if [part.value for part in self.pair(whole)] == [part.value for part in z] else None

    def without_round_trip(self, x: Term) -> Term:
        """An array that was only taken apart and interleaved again is read where it lies."""
        chosen = self.producer(x.value, "where")
        spread = [self.producer(part, "broadcast") for part in chosen.operands[:0:-1]] if chosen else []
        parts = [Term(self, op.operands[0]) for op in spread if op]
        whole = self.whole_of(Pair(*parts)) if len(parts) == 2 else None
        return Term(self, whole.value) if whole and self.interleaved(Pair(*parts)) == x.value else x

    def flatten(self, splits: Iterable[Split], forms: Iterable[Form]) -> list[ir.Value]:
        """The values of each, in the form that is asked of it."""
        values: list[ir.Value] = []
        for z, form in zip(splits, forms, strict=True):
            values += [part.value for part in self.pair(z)] if form is Pair else [self.interleaved(z)]
        return values

    def unflatten(self, values: Iterable[ir.Value], forms: Iterable[Form]) -> list[Split]:
        remaining: Iterator[Term] = (Term(self, value) for value in values)

        def take(form: Form) -> Split:
            first = next(remaining)
            return Pair(first, next(remaining)) if form is Pair else first if form is Term else Interleaved(first.value)

        return list(map(take, forms))

    def row_types(self, rows: Iterable[ir.Value]) -> list[TensorType]:
        return [TensorType(shape[1:], dtype) for shape, dtype in map(self.type_of, rows)]
