"""Writing a rolled tape as IR. A step in a loop is written once, from all the instances that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusile.dialects import sizes
from fusile.dialects.counters import PREFIX
from fusile.dialects.opdef import Kind
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, Shape, TensorType
from fusile.frontend.rolling.loops import OWN, Loop
from fusile.frontend.rolling.moving import MovingSlice
from fusile.frontend.rolling.steps import (
    POSITIONS,
    Flow,
    Node,
    Operand,
    Step,
    Value,
    numbers_in,
    with_numbers,
)

if TYPE_CHECKING:
    from fusile.frontend.rolling.tape import TapeBuilder

_COUNTER = TensorType((), INT64)


class _Level:
    """An open loop. Its points are its turns in all of its runs, numbered in order."""

    def __init__(self, counts: Sequence[int], name: str) -> None:
        self.name, self.counts = name, np.array(counts)
        self.firsts = np.cumsum(self.counts) - self.counts
        """For each point of the loop around it, its own first."""
        self.point: Value = None
        self.is_counted = False
        """Whether a size has changed with its counter."""


class Writer:
    def __init__(self, builder: TapeBuilder, may_count: bool, prefers_gathers: bool) -> None:
        self._b, self._may_count, self._prefers_gathers = builder, may_count, prefers_gathers
        self._has_counters = False
        """Whether sizes may use the counters of the open loops. If not, a slice that moves is a gather."""
        self._levels: list[_Level] = []

    def write(self, steps: Sequence[Step], results: Sequence[Value]) -> list[Value]:
        values: dict[Value, Value] = {}
        for step in steps:
            values.update(zip(step.results, self._step([step], [values.get(x, x) for x in step.operands])))
        return [values.get(x, x) for x in results]

    def _step(self, instances: Sequence[Any], operands: list[Value]) -> list[Value]:
        first, b = instances[0], self._b
        if isinstance(first, Loop):
            return self._loop(instances, operands)
        if isinstance(first, Flow):
            control = first.on(operands)
            return b.control_like(control, {x: x for x in operands}, control.bodies)
        b.location = first.location
        if len(instances) == 1 or all(node.form is first.form for node in instances):
            return [b.op(first.form.name, *operands, **first.form.attributes)]
        return [self._varying(instances, operands)]

    def _loop(self, instances: Sequence[Loop], operands: list[Value]) -> list[Value]:
        first, b, count = instances[0], self._b, len(instances[0].following)
        if not self._levels:
            self._has_counters = self._may_count and (first.resizes or not self._prefers_gathers)
        level = _Level([len(loop.turns) for loop in instances], f"{PREFIX}{next(b.loop_numbers)}")
        length, offset = self._fitted(level.counts.tolist()), self._looked_up(level.firsts)
        columns = zip(*itertools.chain.from_iterable(loop.turns for loop in instances))

        def turn(*parameters: Value) -> list[Value]:
            level.point = b.op("add", offset, parameters[count])
            values, wires = [*parameters[:count], *operands[count:]], iter(first.wires)
            for column in columns:
                taken = [
                    self._source([step.operands[n] for step in column]) if wire == OWN else values[wire]
                    for n, wire in zip(range(len(column[0].operands)), wires)
                ]
                values += self._step(column, taken)
            if self._has_counters and level.is_counted:
                b.frames[-1].counter, b.counters[level.name] = level.name, int(level.counts.mean()) // 2
            return [values[n] for n in (*first.following, *first.stacked)]

        b.location = first.location
        self._levels.append(level)
        body = b.body([*map(b.type_of, operands[:count]), _COUNTER], turn, "loop", repeats=True)
        self._levels.pop()
        return b.scan(length, operands[:count], [b.op("iota", shape=(length,))], body)

    def _varying(self, instances: Sequence[Node], operands: list[Value]) -> Value:
        """An op whose sizes differ from turn to turn."""
        b, form = self._b, instances[0].form
        attributes, moving = dict(form.attributes), dict[int, Value]()
        assert form.definition
        for key, kind in form.definition.attributes.items():
            if kind in (Kind.SIZE, Kind.SIZES, Kind.SHAPE):
                given = [node.form.attributes[key] for node in instances]
                columns = [given] if kind is Kind.SIZE else list(zip(*given))
                if (form.name, key) in POSITIONS:
                    fitted = [self._position(column, axis, moving) for axis, column in enumerate(columns)]
                else:
                    fitted = list(map(self._size, columns))
                attributes[key] = fitted[0] if kind is Kind.SIZE else tuple(fitted)
        b.location = instances[0].location
        if not moving:
            made = b.op(form.name, *operands, **attributes)
        elif form.name == "size":
            made = b.op("add", b.op("size", **attributes), moving[0])
        elif form.name == "slice":
            made = MovingSlice(b, moving, **attributes).read(*operands)
        else:
            made = MovingSlice(b, moving, **attributes, shape=b.type_of(operands[1]).shape).write(*operands)
        if made is None or (shape := self._shape(instances)) == b.type_of(made).shape:
            return made
        return b.op("slice", made, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)

    def _source(self, instances: Sequence[Any]) -> Value:
        first, b = instances[0], self._b
        if type(first) is Operand:
            numbers: dict[Value, int] = {}
            depth, points = self._outermost(np.array([numbers.setdefault(x, len(numbers)) for x in instances]))
            if not depth:
                return first
            return self._row(b.packed([instances[n] for n in points]), depth)
        if first.form.name != "constant":
            return self._varying(instances, [])
        column = np.array([x.form.attributes["value"] for x in instances], first.form.type.dtype)
        return b.op("broadcast", self._looked_up(column), shape=self._shape(instances), axes=())

    def _shape(self, instances: Sequence[Node]) -> Shape:
        return tuple(map(self._size, zip(*(node.form.type.shape for node in instances))))

    def _size(self, column: Sequence[Size]) -> Size:
        """A length, which is known to change steadily."""
        return with_numbers(column[0], self._numbers(column))

    def _numbers(self, column: Sequence[Size]) -> Iterator[Size]:
        if isinstance(column[0], int):
            return iter([self._fitted(column)])
        return map(self._fitted, zip(*map(numbers_in, column)))

    def _position(self, column: Sequence[Size], axis: int, moving: dict[int, Value]) -> Size:
        """Its constant term goes in `moving`, if no size can say how that changes."""
        constant, *others = self._numbers(column)
        terms = np.array([size if isinstance(size, int) else sizes.constant_term(size) for size in column])
        counters: Any = {level.name: self._spread(self._turns(n), n) for n, level in enumerate(self._levels, 1)}
        is_allowed = self._has_counters or isinstance(constant, int)
        if not is_allowed or np.any(sizes.evaluate(constant, counters) != terms):
            constant, moving[axis] = 0, self._looked_up(terms)
        return with_numbers(column[0], iter([constant, *others]))

    def _fitted(self, column: Sequence[Any], depth: int = 0, point: int = 0) -> Size:
        """The size that is linear in each loop's counter, and is right on the first two turns of each."""
        if depth == len(self._levels):
            return column[point]
        level = self._levels[depth]
        first, second = (self._fitted(column, depth + 1, int(level.firsts[point]) + n) for n in (0, 1))
        level.is_counted |= first != second
        return first + (second - first) * sizes.symbol(level.name)

    def _looked_up(self, column: np.ndarray) -> Value:
        """A scalar that has these values at the points of the innermost loop."""
        op = self._b.op
        depth, points = self._outermost(column.view(np.uint8).reshape(len(column), -1))
        column = column[points]
        if not depth:
            return op("constant", value=column[0], shape=())
        if column.dtype == INT64 and np.all((steps := np.diff(column)) == steps[0]):
            scaled = op("multiply", self._levels[depth - 1].point, op("constant", value=steps[0], shape=()))
            return op("add", scaled, op("constant", value=column[0], shape=()))
        return self._row(self._b.table(column), depth)

    def _row(self, table: Value, depth: int) -> Value:
        return self._b.op("gather", table, self._levels[depth - 1].point, axes=(0,))

    def _outermost(self, column: np.ndarray) -> tuple[int, np.ndarray]:
        """The depth of the innermost loop that changes it, and for each point there the first at the full depth."""
        depth, points = len(self._levels), np.arange(len(column))
        while depth:
            level = self._levels[depth - 1]
            if not np.array_equal(column[np.repeat(points[level.firsts], level.counts)], column[points]):
                break
            depth, points = depth - 1, points[level.firsts]
        return depth, points

    def _turns(self, depth: int) -> np.ndarray:
        level = self._levels[depth - 1]
        return np.arange(level.counts.sum()) - np.repeat(level.firsts, level.counts)

    def _spread(self, column: np.ndarray, depth: int) -> np.ndarray:
        """From the points at `depth` to those of the innermost loop."""
        for level in self._levels[depth:]:
            column = np.repeat(column, level.counts)
        return column
