"""Evaluates index expressions for one position of a kernel's loops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fusile.backends.cpu.emit import Emitter, Val
from fusile.dialects.sizes import Call, Size, coefficient_of, constant_term, substitute, symbol, symbols_of, terms_of
from fusile.dialects.types import BOOL, INT32


@dataclass(frozen=True)
class Lanes:
    """The loop that lies across a vector."""

    name: str
    width: int
    live: int | Val
    """How many lanes are on: at least one."""

    @property
    def is_full(self) -> bool:
        return isinstance(self.live, int) and self.live == self.width


@dataclass(frozen=True)
class Position:
    """What each name stands for. That of `lanes` stands for its first lane."""

    emit: Emitter
    values: dict[str, Val]
    shifts: dict[str, Size]
    """What to put in a name's place first, so that all that is constant folds."""
    lanes: Lanes | None = None

    def fold(self, size: Size) -> Size:
        return substitute(size, self.shifts)

    def slope(self, size: Size) -> Size | None:
        """The step from one lane to the next, or None if it is not the same for all."""
        if any(self.values[name].lanes > 1 for name in symbols_of(size) if name in self.values):
            return None
        return coefficient_of(size, self.lanes.name) if self.lanes else 0

    def first(self, size: Size) -> Val:
        """The value in the first lane."""
        return evaluate(self.emit, self.fold(size), self.values)

    def each(self, size: Size) -> Val:
        """The value in every lane, or a scalar if they are equal."""
        if self.lanes is None or self.lanes.name not in symbols_of(size):
            return self.first(size)
        name, width = self.lanes.name, self.lanes.width
        steps = self.emit.constant(np.arange(width), lanes=width)
        if (slope := self.slope(size)) is not None:
            return self.first(size) + (steps if slope == 1 else steps * self.first(slope))
        shifts = {key: value for key, value in self.shifts.items() if key != name}
        return replace(self, values=self.values | {name: self.first(symbol(name)) + steps}, shifts=shifts).first(size)

    def at_lane(self, lane: int | Val) -> Position:
        """The scalar position of one lane."""
        assert self.lanes is not None
        name, values = self.lanes.name, {key: self.emit.extract(value, lane) for key, value in self.values.items()}
        if isinstance(lane, int):
            return Position(self.emit, values, self.shifts | {name: self.fold(symbol(name)) + lane})
        shifts = {key: value for key, value in self.shifts.items() if key != name}
        return Position(self.emit, values | {name: self.first(symbol(name)) + lane}, shifts)

    def holds(self, guards: Iterable[Size]) -> Val:
        """In which lanes no guard is negative."""
        return conjunction(self.emit, (self._holds(guard) for guard in guards))

    def live_mask(self) -> Val:
        if self.lanes is None or self.lanes.is_full:
            return self.emit.constant(True, BOOL)
        width, live = self.lanes.width, self.lanes.live
        if isinstance(live, int):
            return self.emit.constant(np.arange(width) < live, BOOL, width)
        return self.emit.constant(np.arange(width), INT32, width) < self.emit.resize(live, INT32)

    def _holds(self, guard: Size) -> Val:
        emit, slope, first = self.emit, self.slope(guard), self.fold(guard)
        if isinstance(first, int) and isinstance(slope, int):
            width = self.lanes.width if self.lanes else 1
            truth = first + slope * np.arange(width) >= 0
            return (
                emit.constant(truth[0], BOOL) if truth.all() or not truth.any() else emit.constant(truth, BOOL, width)
            )
        if self.lanes is None or slope not in (1, -1):
            return self.each(guard) >= 0
        # Clamped to the vector's width, the comparison fits in 32-bit lanes.
        width = self.lanes.width
        edge = emit.resize(smaller(larger(self.first(guard), -width), width), INT32)
        return emit.constant(np.arange(width) * (-1 if slope == 1 else 1), INT32, width) <= edge


def conjunction(emit: Emitter, masks: Iterable[Val]) -> Val:
    unknown = []
    for mask in masks:
        if mask.known is None:
            unknown.append(mask)
        elif not mask.known:
            return emit.constant(False, BOOL)
    return functools.reduce(operator.and_, unknown) if unknown else emit.constant(True, BOOL)


def smaller(x: Val, y: Val | int) -> Val:
    a, b = x.emit.unify(x, y)
    return x.emit.op("arith.minsi", a.dtype, a.lanes, a, b)


def larger(x: Val, y: Val | int) -> Val:
    a, b = x.emit.unify(x, y)
    return x.emit.op("arith.maxsi", a.dtype, a.lanes, a, b)


def evaluate(emit: Emitter, size: Size, values: dict[str, Val]) -> Val:
    """The constant is added last, so that offsets that differ only in it share the rest."""

    def atom(name: str) -> Val:
        if not isinstance(name, Call):
            return values[name]
        left, right = evaluate(emit, name.left, values), evaluate(emit, name.right, values)
        if name.function != "//":
            return (smaller if name.function == "min" else larger)(left, right)
        if isinstance(name.right, int) and name.right.bit_count() == 1:
            return left >> (name.right.bit_length() - 1)
        # For a positive divisor, floor(a/b) is ~(~a/b) when a is negative.
        sign = left >> 63
        divisor = right if isinstance(name.right, int) else larger(right, 1)
        return ((left ^ sign) / divisor) ^ sign

    def term(atoms: tuple[str, ...], coefficient: int) -> Val:
        value = functools.reduce(operator.mul, map(atom, atoms))
        return value if coefficient == 1 else value * coefficient

    terms = [term(atoms, coefficient) for atoms, coefficient in terms_of(size) if atoms]
    constant = constant_term(size)
    if constant or not terms:
        terms.append(emit.constant(constant))
    return functools.reduce(operator.add, terms)
