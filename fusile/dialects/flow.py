"""Building functions that have control flow.

A body is written as a closure is: it may use any value of the functions around it, and the builder makes each such
value an argument.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from fusile.dialects import codec, control
from fusile.dialects.builder import Builder
from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.counters import COUNTER, counters_in
from fusile.dialects.opdef import Kind, Role, require
from fusile.dialects.reading import Function, Op, Step, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, TensorType, Type
from fusile.errors import IRError


class OutOfScope(IRError):
    """A value of a body that has ended was used outside it."""


@dataclass(eq=False)
class Frame:
    """A function that is being written."""

    builder: Builder
    depth: int
    repeats: bool = False
    """Whether it is a loop's."""
    counter: str | None = None
    is_open: bool = True
    captures: list[ir.Value] = field(default_factory=list)
    counterparts: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For each outer value that it has used, the argument or the copy that stands for it."""
    callees: list[str] = field(default_factory=list)


class FlowBuilder(Builder):
    """It writes `main`, and the bodies under it. `producers` shows each op's operands as they were given."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self.module = module
        self.frames = [Frame(self, 0)]
        """Those that are open, from `main` inward."""
        self.rules: list[control.Rule] = []
        """The custom derivatives that calls refer to. They are Python, so they last only as long as the builder."""
        self._homes: dict[ir.Value, Frame] = {}
        self._functions: dict[str, Function] = {}
        self._callees: dict[str, list[str]] = {}
        self._counts: Counter[str] = Counter()

    def home_of(self, value: ir.Value) -> Frame:
        return self._homes.get(value) or self.frames[0]

    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
        if not self._homes and len(self.frames) == 1:
            return super().op(name, *operands, **attributes)
        frame = self.frame_for(name, operands, attributes)
        result = self._op_in(frame, name, [self._local(operand, frame) for operand in operands], attributes)
        if result is not None:
            self.producers[result].operands = list(operands)
        return result

    def frame_for(self, name: str, operands: Sequence[ir.Value], attributes: Mapping[str, Any] = {}) -> Frame:
        """Where an op goes. A constant goes as far out as it can, so that it is good anywhere."""
        return self.frames[-1 if operands or name == "empty" else self.depth_of(attributes)]

    def depth_of(self, attributes: Mapping[str, Any]) -> int:
        """That of the innermost loop whose counter they use."""
        counting = [frame for frame in self.frames if frame.counter]
        used = counters_in(attributes) if counting else ()
        return max((frame.depth for frame in counting if frame.counter in used), default=0)

    def is_made_again(self, op: Op) -> bool:
        """Whether a body that uses an outer op gets a copy of it, which can fuse there, and does not capture it."""
        return op.definition.role in (Role.SOURCE, Role.REINDEX) and op.name != "stored"

    def body(
        self,
        types: Sequence[TensorType],
        fill: Callable[..., Sequence[ir.Value]],
        stem: str = "body",
        repeats: bool = False,
        counter: str | None = None,
    ) -> Body:
        """A new function. `fill` takes its parameters, writes it through this builder, and returns its results.

        It may be used in any number of ops, or inlined, for as long as what it captures is in scope, or not at all.
        """
        name, location = f"{stem}{self._counts[stem]}", self.location
        self._counts[stem] += 1
        inner = Builder(self.module, name)
        inner._types, inner.producers = self._types, self.producers
        frame = Frame(inner, len(self.frames), repeats, counter)
        parameters = [inner.argument(type_) for type_ in types]
        self._homes.update(dict.fromkeys(parameters, frame))
        self.frames.append(frame)
        results: list[ir.Value] = []
        try:
            results = [self._local(result, frame) for result in fill(*parameters)]
        finally:
            self.frames.pop().is_open = False
            marks = {COUNTER: codec.encode(Kind.TEXT, frame.counter)} if frame.counter else None
            inner.finish(results, attributes=marks)
            self._functions[name], self._callees[name] = Function(inner.function, self._functions), frame.callees
            self.location = location
        return Body(self._functions[name], frame.captures)

    def scan(
        self, length: Size, carries: Sequence[ir.Value], rows: Sequence[ir.Value], body: Body, reverse: bool = False
    ) -> list[ir.Value]:
        count, direction = len(carries), int(reverse)
        types, given = list(map(type_of, body.results)), list(map(self.type_of, rows))
        require(all(type_.shape[:1] == (length,) for type_ in given), f"each array that is scanned needs {length} rows")
        self._require_types(body.results[:count], carries, "the next carries")
        inner, (carries, rows, captures) = self._localized(carries, rows, body.captures)
        stacks = [Builder.op(inner, "stack", shape=(length, *shape), dtype=dtype) for shape, dtype in types[count:]]
        start, stop, step = (Builder.op(inner, "count", value=value) for value in (0, length, 1))
        carried = [*carries, *stacks]
        with inner.loop(start, stop, step, carried) as turn:
            taken = [Builder.op(inner, "row", array, turn, reverse=direction) for array in rows]
            made = self._call(inner, body, [*carried[:count], *taken, *captures])
            pairs = zip(carried[count:], made[count:])
            carried[:] = [
                *made[:count],
                *(Builder.op(inner, "with_row", *pair, turn, reverse=direction) for pair in pairs),
            ]
        return self._made_here(carried)

    def while_(self, carries: Sequence[ir.Value], test: Body, body: Body) -> list[ir.Value]:
        self._require_types(body.results, carries, "the next carries")
        require(list(map(type_of, test.results)) == [((), BOOL)], "a loop's test must give one bool[]")
        inner, (carries, tested, used) = self._localized(carries, test.captures, body.captures)

        def holds(*current: ir.Value) -> ir.Value:
            return Builder.op(inner, "truth", *self._call(inner, test, [*current, *tested]))

        return self._made_here(
            inner.repeat(carries, holds, lambda *current: self._call(inner, body, [*current, *used]))
        )

    def if_(self, predicate: ir.Value, then: Body, otherwise: Body) -> list[ir.Value]:
        types = list(map(type_of, then.results))
        require(types == list(map(type_of, otherwise.results)), "both branches must give the same types")
        inner, ((predicate,), first, second) = self._localized([predicate], then.captures, otherwise.captures)
        arms = (lambda: self._call(inner, then, first)), (lambda: self._call(inner, otherwise, second))
        return self._made_here(inner.branch(Builder.op(inner, "truth", predicate), types, *arms))

    def apply(
        self, arguments: Sequence[ir.Value], body: Body, is_checkpoint: bool = False, rule: int | None = None
    ) -> list[ir.Value]:
        marks = {control.CAPTURES: len(body.captures) or None, control.CHECKPOINT: 1 if is_checkpoint else None}
        marks[control.RULE] = rule
        attributes = {name: codec.encode(Kind.INT, value) for name, value in marks.items() if value is not None}
        inner, (operands,) = self._localized([*arguments, *body.captures])
        return self._made_here(self._call(inner, body, operands, attributes))

    def call(
        self,
        function: str,
        operands: Sequence[ir.Value],
        result_types: Sequence[Type] = (),
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> list[ir.Value]:
        """Call a function that another builder has made, such as a kernel."""
        inner, (local,) = self._localized(operands)
        return self._made_here(Builder.call(inner, function, local, result_types, attributes))

    def repeat_step(self, step: Step, values: dict[ir.Value, ir.Value]) -> None:
        """Make a step of one of this builder's bodies again here, and note its results' counterparts in `values`."""
        if isinstance(step, Op):
            values[step.result] = self.copy(step, values)
        else:
            values.update(
                zip(step.results, self.control_like(step, values, [b.moved(values.__getitem__) for b in step.bodies]))
            )

    def control_like(
        self, step: control.Control, values: Mapping[ir.Value, ir.Value], bodies: Sequence[Body]
    ) -> list[ir.Value]:
        """The same op on the counterparts of its operands, with other bodies."""
        self.location = step.location
        match step:
            case Scan():
                carries, rows = ([values[x] for x in group] for group in (step.carries, step.rows))
                return self.scan(step.length, carries, rows, bodies[0], step.reverse)
            case While():
                return self.while_([values[x] for x in step.carries], *bodies)
            case If():
                return self.if_(values[step.predicate], *bodies)
            case Call():
                return self.apply([values[x] for x in step.arguments], bodies[0], step.is_checkpoint, step.rule)

    def inline(self, body: Body, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        values = body.bind(arguments, lambda value: value)
        for step in body.function.steps:
            self.repeat_step(step, values)
        return [values[result] for result in body.results]

    def finish(
        self,
        results: Sequence[ir.Value] = (),
        writes: Mapping[int, int] | None = None,
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> None:
        """It drops the bodies that nothing calls. No value of any body may be touched afterwards."""
        super().finish([self._local(result, self.frames[0]) for result in results], writes, attributes)
        pending, called = list(self.frames[0].callees), set()
        while pending:
            if (name := pending.pop()) not in called:
                called.add(name)
                pending += self._callees[name]
        for name in self._functions.keys() - called:
            self._functions.pop(name).operation.erase()

    def _op_in(self, frame: Frame, name: str, operands: Sequence[ir.Value], attributes: Mapping[str, Any]) -> ir.Value:
        frame.builder.location = self.location
        result = Builder.op(frame.builder, name, *operands, **attributes)
        if frame.depth and result is not None:
            self._homes[result] = frame
        return result

    def _local(self, value: ir.Value, frame: Frame) -> ir.Value:
        """What stands for `value` in a frame."""
        home = self.home_of(value)
        if home is frame:
            return value
        if not home.is_open or home.depth > frame.depth:
            raise OutOfScope("a value is used outside the body that made it")
        # A chain of reindexings may be longer than Python's stack is deep.
        pending, found, location = [value], frame.counterparts, self.location
        while pending:
            op = self.producers.get(outer := pending.pop())
            if outer in found:
                continue
            if op is None or not self.is_made_again(op):
                found[outer] = frame.builder.argument(self._types[outer])
                self._homes[found[outer]] = frame
                frame.captures.append(outer)
            elif missing := [x for x in op.operands if x not in found]:
                pending += [outer, *missing]
            else:
                self.location = op.location
                found[outer] = self._op_in(frame, op.name, [found[x] for x in op.operands], op.attributes)
        self.location = location
        return found[value]

    def _localized(self, *groups: Sequence[ir.Value]) -> tuple[Builder, list[list[ir.Value]]]:
        frame = self.frames[-1]
        local = [[self._local(value, frame) for value in group] for group in groups]
        frame.builder.location = self.location
        return frame.builder, local

    def _call(
        self, inner: Builder, body: Body, operands: list[ir.Value], attributes: Mapping[str, ir.Attribute] | None = None
    ) -> list[ir.Value]:
        self._require_types(body.function.arguments, operands, f"the arguments of {body.function.name}")
        self.frames[-1].callees.append(body.function.name)
        return Builder.call(inner, body.function.name, operands, list(map(type_of, body.results)), attributes)

    def _require_types(self, model: Sequence[ir.Value], given: Sequence[ir.Value], what: str) -> None:
        expected, found = list(map(type_of, model)), list(map(self.type_of, given))
        if expected != found:
            require(False, f"{what} are {', '.join(map(str, expected))}, but it is given {', '.join(map(str, found))}")

    def _made_here(self, results: Sequence[ir.Value]) -> list[ir.Value]:
        if len(self.frames) > 1:
            self._homes.update(dict.fromkeys(results, self.frames[-1]))
        return list(results)
