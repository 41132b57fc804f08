"""Formulas over labelled axes, in which no reindexing is left, so that all spellings of one formula are one term."""

from __future__ import annotations

import string
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mlir import ir

from fusile.dialects.array import OPS
from fusile.dialects.builder import Builder
from fusile.dialects.interpreter import evaluate
from fusile.dialects.sizes import Size, product
from fusile.dialects.types import BOOL, INT64, DType, TensorType, kind_of


class Label(NamedTuple):
    """An axis whose size is not known to be 1."""

    number: int
    size: Size


Labels: TypeAlias = frozenset[Label]
Axes: TypeAlias = tuple[tuple[Label, ...], ...]
"""For each axis of an array, the labels that it runs over, in C order."""


class Miss(Exception):
    """Why a formula is not matched."""


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    """That of an op, or `load`. What is `stored` is computed before any kernel that uses it."""
    operands: tuple[Term, ...]
    dtype: DType
    labels: Labels
    detail: Any
    """A constant's value, a load's array and axes, an iota's axis, a size, or a reduction's `combine`."""
    is_scored: bool
    """Whether it depends on a contraction."""

    @property
    def value(self) -> Any:
        return self.detail if self.name == "constant" else None

    @property
    def summed(self) -> Labels:
        return labels_of(self.operands) - self.labels


def labels_of(terms: Iterable[Term]) -> Labels:
    return frozenset().union(*(term.labels for term in terms))


def extent(labels: Iterable[Label]) -> Size:
    return product(label.size for label in labels)


def flat(axes: Axes) -> tuple[Label, ...]:
    return tuple(label for axis in axes for label in axis)


def within(terms: Iterable[Term]) -> Iterator[Term]:
    """Each of `terms` and of their parts, once."""
    pending, seen = list(terms), set()
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            pending += term.operands
            yield term


class Terms:
    """Makes each distinct term once. However a mask is spelled, it comes out as one `where`."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def constant(self, value: Any, dtype: DType) -> Term:
        return self._make("constant", (), dtype, frozenset(), dtype.type(value))

    def load(self, array: ir.Value, axes: Axes, dtype: DType) -> Term:
        return self._make("load", (), dtype, frozenset(flat(axes)), (array, axes))

    def iota(self, axis: tuple[Label, ...]) -> Term:
        return self._make("iota", (), INT64, frozenset(axis), axis)

    def size(self, value: Size) -> Term:
        return self._make("size", (), INT64, frozenset(), value)

    def stored(self, x: Term) -> Term:
        return self._make("stored", (x,), x.dtype, x.labels)

    def stop_gradient(self, x: Term) -> Term:
        return self._make("stop_gradient", (x,), x.dtype, x.labels)

    def reduce(self, combine: str, x: Term, over: Labels) -> Term:
        if not over <= x.labels:
            raise Miss("a sum runs along an axis that the scores do not vary along")
        return self._make("reduce", (x,), x.dtype, x.labels - over, combine)

    def contract(self, x: Term, y: Term, over: Labels) -> Term:
        if not over <= x.labels & y.labels:
            raise Miss("an operand of a product is the same all along the axis that is summed")
        return self._make("contract", (x, y), x.dtype, (x.labels | y.labels) - over)

    def cast(self, x: Term, dtype: DType) -> Term:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def op(self, name: str, *given: Term | float, dtype: DType | None = None) -> Term:
        """An elementwise op. A Python number takes the dtype of the last term beside it."""
        like = [x for x in given if isinstance(x, Term)][-1].dtype
        operands = tuple(x if isinstance(x, Term) else self.constant(x, like) for x in given)
        attributes = {} if dtype is None else {"dtype": dtype}
        result = OPS[name].infer(*(TensorType((), x.dtype) for x in operands), **attributes).dtype
        if all(x.name == "constant" for x in operands) and not (name == "cast" and kind_of(result) in "iu"):
            return self.constant(evaluate(OPS[name], [np.asarray(x.value) for x in operands], attributes, {}), result)
        simpler = self._where(*operands) if name == "where" else self._of_choice(name, operands, dtype)
        return simpler or self._make(name, operands, result, labels_of(operands))

    def like(self, term: Term, operands: Sequence[Term]) -> Term:
        """The same op on other operands."""
        if tuple(operands) == term.operands:
            return term
        if term.name in ("stop_gradient", "stored"):
            return self._make(term.name, tuple(operands), term.dtype, labels_of(operands))
        if term.name == "reduce":
            return self.reduce(term.detail, operands[0], term.summed)
        if term.name == "contract":
            return self.contract(operands[0], operands[1], term.summed)
        return self.op(term.name, *operands, dtype=term.dtype if "dtype" in OPS[term.name].attributes else None)

    def rewriter(self, rule: Callable[[Term, Callable[[Term], Term]], Term | None]) -> Callable[[Term], Term]:
        """A function that rewrites a term from the top. `rule` is given it too, for the parts that it keeps."""
        done: dict[Term, Term] = {}

        def rewrite(term: Term) -> Term:
            if term not in done:
                done[term] = rule(term, rewrite) or self.like(term, [rewrite(x) for x in term.operands])
            return done[term]

        return rewrite

    def _where(self, condition: Term, x: Term, y: Term) -> Term | None:
        if condition.name == "constant" or x is y:
            return x if condition.value else y
        if condition.name == "invert":
            return self.op("where", condition.operands[0], y, x)
        if x.dtype == BOOL and x.name == y.name == "constant":
            return condition if x.value else self.op("invert", condition)
        return None

    def _of_choice(self, name: str, operands: tuple[Term, ...], dtype: DType | None) -> Term | None:
        """An op on constants and one choice between two constants is such a choice. So is adding 0 or -inf."""
        x, *others = [x for x in operands if x.name != "constant"] or operands
        if name == "invert" and x.name == "invert":
            return x.operands[0]
        if name == "add":
            # What a mask hides need not spread its NaN.
            mask, scores = sorted(operands, key=lambda x: x.is_scored)
            if scores.is_scored and is_choice(mask) and {x.value for x in mask.operands[1:]} == {0, -np.inf}:
                return self.op("where", mask.operands[0], *(x if x.value else scores for x in mask.operands[1:]))
        if others:
            return None
        if x.dtype == BOOL and name != "invert":
            condition, arms = x, [self.constant(truth, BOOL) for truth in (True, False)]
        elif is_choice(x):
            condition, *arms = x.operands
        else:
            return None
        if name == "cast" and dtype is not None and kind_of(dtype) in "iu":
            return None
        chosen = (self.op(name, *(arm if y is x else y for y in operands), dtype=dtype) for arm in arms)
        return self.op("where", condition, *chosen)

    def _make(self, name: str, operands: tuple[Term, ...], dtype: DType, labels: Labels, detail: Any = None) -> Term:
        key = name, operands, dtype, labels, detail.tobytes() if name == "constant" else detail
        if key not in self._made:
            is_scored = name == "contract" or any(x.is_scored for x in operands)
            self._made[key] = Term(name, operands, dtype, labels, detail, is_scored)
        return self._made[key]


def is_choice(term: Term) -> bool:
    """Whether it is one of two constants."""
    return term.name == "where" and all(x.name == "constant" for x in term.operands[1:])


class TermWriter:
    """Writes terms as ops. A term's array has an axis for each of its labels, in the order of their numbers."""

    def __init__(
        self, b: Builder, values: Mapping[ir.Value, ir.Value], known: Mapping[Term, ir.Value] | None = None
    ) -> None:
        """`values` has the counterpart of each array that is loaded."""
        self._b, self._values, self.written = b, values, dict(known or {})

    def write(self, term: Term, order: Sequence[Label] | None = None) -> ir.Value:
        """With `order`, which has at least the term's labels, the array has those axes."""
        if term.name == "constant":
            return self._b.op("constant", value=term.value, shape=_shape(order or ()))
        if term not in self.written:
            self.written[term] = self._write(term, sorted(term.labels))
        own = sorted(term.labels)
        return arranged(self._b, self.written[term], own, own if order is None else order)

    def write_stored(self, terms: Iterable[Term]) -> dict[Term, ir.Value]:
        return {term: self.write(term) for term in within(terms) if term.name == "stored"}

    def _write(self, term: Term, order: list[Label]) -> ir.Value:
        b = self._b
        if term.name == "load":
            array, axes = term.detail
            x, shape = self._values[array], tuple(map(extent, axes))
            if b.type_of(x).shape != shape:
                x = b.op("slice", x, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)
            return arranged(b, reshaped(b, x, _shape(flat(axes))), flat(axes), order)
        if term.name == "iota":
            numbers = b.op("iota", shape=(extent(term.detail),))
            return arranged(b, reshaped(b, numbers, _shape(term.detail)), term.detail, order)
        if term.name == "size":
            return b.op("size", value=term.detail)
        if term.name == "stored":
            return self.write(term.operands[0])
        if term.name == "reduce":
            summed = tuple(n for n, label in enumerate(sorted(term.operands[0].labels)) if label not in term.labels)
            return b.op("reduce", self.write(term.operands[0]), combine=term.detail, axes=summed)
        if term.name == "contract":
            letters = dict(zip(sorted(labels_of(term.operands)), string.ascii_letters))
            parts = ["".join(letters[label] for label in sorted(x.labels)) for x in (*term.operands, term)]
            return b.op("contract", *map(self.write, term.operands), subscripts="{},{}->{}".format(*parts))
        attributes = {"dtype": term.dtype} if "dtype" in OPS[term.name].attributes else {}
        return b.op(term.name, *[self.write(x, order) for x in term.operands], **attributes)


def _shape(labels: Iterable[Label]) -> tuple[Size, ...]:
    return tuple(label.size for label in labels)


def reshaped(b: Builder, x: ir.Value, shape: tuple[Size, ...]) -> ir.Value:
    return x if b.type_of(x).shape == shape else b.op("reshape", x, shape=shape)


def arranged(b: Builder, x: ir.Value, own: Sequence[Label], order: Sequence[Label]) -> ir.Value:
    """`x`, whose axes are `own`, transposed and broadcast to have those of `order`."""
    kept = [label for label in order if label in own]
    if kept != list(own):
        x = b.op("transpose", x, permutation=tuple(map(own.index, kept)))
    if len(kept) == len(order):
        return x
    return b.op("broadcast", x, shape=_shape(order), axes=tuple(map(order.index, kept)))
