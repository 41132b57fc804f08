"""The builder of a trace. In the user's functions it only notes each op, and writes the IR when they return."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir

from fusile.backends.operands import Constant
from fusile.dialects import codec
from fusile.dialects.control import Body, Call, Control, If, Scan, While
from fusile.dialects.flow import FlowBuilder, Frame, OutOfScope
from fusile.dialects.reading import Function, Op, source_line, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import TensorType
from fusile.errors import IRError, Place, make_error
from fusile.frontend import limits
from fusile.frontend.rolling.budget import Budget
from fusile.frontend.rolling.finding import Roller, Run, Site
from fusile.frontend.rolling.loops import Loop
from fusile.frontend.rolling.rows import Rows
from fusile.frontend.rolling.steps import Flow, Form, Node, Operand, Result, Source, Step, Value
from fusile.frontend.rolling.writer import Writer
from fusile.frontend.script import Script, tuple_expression

_MOST_FORMS = 8192
"""A loop whose slices move has new ones on every turn."""


@dataclass
class _Tape:
    is_transformed: bool = False
    """Whether a transform may be given its function. None takes a loop whose sizes use its counter."""
    steps: list[Step] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    latest: dict[Site, list[int]] = field(default_factory=dict)


class _Types(dict[Any, Any]):
    def __missing__(self, value: Value) -> Any:
        if isinstance(value, Node):
            return value.form.type
        raise KeyError(value)


class _Producers(dict[Any, Op]):
    noted = 0

    def get(self, value: Value, default: Any = None) -> Any:
        if not isinstance(value, Node):
            return super().get(value, default)
        form = value.form
        if form.definition is None:
            return default
        return Op(form.definition, list(value.operands), form.attributes, value, form.type, value.location)

    def __len__(self) -> int:
        return super().__len__() + self.noted


class TapeBuilder(FlowBuilder):
    """A noted value is a `Node`, which stands for an `ir.Value` wherever this builder is concerned."""

    def __init__(self, module: ir.Module, script: Script, budget: Budget) -> None:
        super().__init__(module)
        self.operands: list[str] = []
        """The script's expression for each argument of `main`."""
        self.counters: dict[str, int] = {}
        """The symbols that count a loop's turns, each with a typical value."""
        self.loop_numbers = itertools.count()
        self.replays_turns = False
        """Whether the target runs a loop faster if each turn launches the same kernels on the same memory."""
        self._script, self._budget = script, budget
        self._types, self._producers = _Types(), _Producers()
        self.producers = self._producers
        self._tapes = {self.frames[0]: _Tape()}
        self._noted_forms: dict[Hashable, Form] = {}
        self._given: dict[Hashable, Operand] = {}
        self._written: dict[Source, ir.Value] = {}
        self._outlines: dict[Hashable, int] = {}
        self._outline_function = functools.cache(self._number_outline)

    def home_of(self, value: Value) -> Frame:
        return value.frame if isinstance(value, Node) else self._homes.get(value) or self.frames[0]

    def op(self, name: str, /, *operands: Value, **attributes: Any) -> Value:
        if not operands and name != "empty":
            return Source(self._form(name, (), attributes), (), self.location, self.frames[0])
        if self._functions:
            self._require_in_scope(operands)
        return self.op_of(self._form(name, operands, attributes), operands)

    def op_of(self, form: Form, operands: tuple[Value, ...]) -> Value:
        """An op whose operands are known to be in scope, and to have the form's types."""
        frame = self.frames[-1]
        if (tape := self._tapes.get(frame)) is None:
            made = self._op_in(frame, form.name, [self._local(x, frame) for x in operands], form.attributes)
            if made is not None:
                self.producers[made].operands = list(operands)
            return made
        tape.steps.append(node := Node(form, operands, self.location, frame))
        self._producers.noted += 1
        return None if form.type is None else node

    def type_of(self, value: Value) -> Any:
        return value.form.type if type(value) is Node else self._types[value]

    def operand(self, type_: TensorType, expression: str) -> Value:
        """What the script's `expression` gives on each call."""
        return self._operand((type_, expression), type_, expression)

    def table(self, array: np.ndarray) -> Value:
        """A constant array. It is a hidden argument, because the IR's constants have one value throughout."""
        dtype = array.dtype.newbyteorder("=")
        type_, contents = TensorType(array.shape, dtype), Constant(np.asarray(array, dtype).tobytes())
        return self._operand((type_, contents), type_, np.ndarray(array.shape, dtype, contents))

    def packed(self, rows: Sequence[Any]) -> Value:
        """Several operands of one type, stacked."""
        script, (shape, dtype) = self._script, rows[0].form.type
        if not any(type(row.given) is str for row in rows):
            return self.table(np.stack([row.given for row in rows]))
        items = tuple_expression(map(self._expression, rows))
        packed = script.let(script.call(np.array, items, script.constant(dtype)))
        return self.operand(TensorType((len(rows), *shape), dtype), packed)

    def start_loop(self, site: Site) -> None:
        self._budget.start_loop(site)
        if tape := self._tapes.get(self.frames[-1]):
            if (cuts := tape.latest.get(site)) and cuts[0] == cuts[-1]:
                cuts[:] = [len(tape.steps)]  # The last run made no ops.
            else:
                tape.runs.append(Run(site, [len(tape.steps)]))
                tape.latest[site] = tape.runs[-1].cuts

    def end_turn(self, site: Site, items: Any = None) -> None:
        self._budget.count_turn(site, items)
        if tape := self._tapes.get(self.frames[-1]):
            if site not in tape.latest:
                self.start_loop(site)
            elif (cuts := tape.latest[site])[-1] != len(tape.steps):
                cuts.append(len(tape.steps))

    def taped(self, fill: Callable[..., Sequence[Value]], is_transformed: bool) -> Callable[..., Sequence[Value]]:
        """For a body that runs the user's code. Passes write theirs directly, as they know them by their values."""

        def filled(*parameters: Value) -> Sequence[Value]:
            *_, outer, frame = self.frames
            self._tapes[frame] = _Tape(is_transformed or self._is_transformed(outer))
            try:
                return self._write(fill(*parameters))
            finally:
                self._tapes.pop(frame, None)

        return filled

    def scan(
        self, length: Size, carries: Sequence[Value], rows: Sequence[Value], body: Body, reverse: bool = False
    ) -> list[Value]:
        if self.frames[-1] not in self._tapes:
            return super().scan(length, carries, rows, body, reverse)
        self._require_types(body.results[: len(carries)], carries, "the next carries")
        stacks = [TensorType((length, *shape), dtype) for shape, dtype in map(type_of, body.results[len(carries) :])]
        return self._note(Scan([], self.location, length, list(carries), list(rows), body, reverse), carries, stacks)

    def while_(self, carries: Sequence[Value], test: Body, body: Body) -> list[Value]:
        if self.frames[-1] not in self._tapes:
            return super().while_(carries, test, body)
        return self._note(While([], self.location, list(carries), test, body), carries, [])

    def if_(self, predicate: Value, then: Body, otherwise: Body) -> list[Value]:
        if self.frames[-1] not in self._tapes:
            return super().if_(predicate, then, otherwise)
        return self._note(If([], self.location, predicate, then, otherwise), [], list(map(type_of, then.results)))

    def apply(
        self, arguments: Sequence[Value], body: Body, is_checkpoint: bool = False, rule: int | None = None
    ) -> list[Value]:
        if self.frames[-1] not in self._tapes:
            return super().apply(arguments, body, is_checkpoint, rule)
        call = Call([], self.location, list(arguments), body, is_checkpoint, rule)
        return self._note(call, [], list(map(type_of, body.results)))

    def finish(
        self,
        results: Sequence[Value] = (),
        writes: Mapping[int, int] | None = None,
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> None:
        super().finish(self._write(results), writes, attributes)

    def _is_transformed(self, frame: Frame) -> bool:
        return frame not in self._tapes or self._tapes[frame].is_transformed

    def _form(self, name: str, operands: Sequence[Value], attributes: dict[str, Any]) -> Form:
        types = [x.form.type if type(x) is Node else self._types[x] for x in operands]
        if name == "constant":  # By bytes, since 0.0 == -0.0 and NaN != NaN.
            value = attributes["value"]
            key: Hashable = value.dtype, value.tobytes(), attributes["shape"]
        else:
            key = name, *types, *attributes.items()
        if (form := self._noted_forms.get(key)) is None:
            definition = self.definitions[name]
            try:
                type_ = definition.infer(*types, **attributes)
            except IRError as error:
                raise IRError(f"fusile.{name}: {error}") from None
            if type_ is not None:
                codec.encode_type(type_)  # It refuses an array that is too big.
            if len(self._noted_forms) >= _MOST_FORMS:
                self._noted_forms.clear()
            form = self._noted_forms[key] = Form(definition, attributes, type_, types)
        return form

    def _operand(self, key: Hashable, type_: TensorType, given: str | np.ndarray) -> Operand:
        if key not in self._given:
            self._given[key] = Operand(Form(None, {}, type_), (), self.location, self.frames[0])
            self._given[key].given = given
        return self._given[key]

    def _expression(self, operand: Operand) -> str:
        return operand.given if isinstance(operand.given, str) else self._script.constant(operand.given)

    def _require_in_scope(self, values: Sequence[Value]) -> None:
        for value in values:
            if not self.home_of(value).is_open:
                raise OutOfScope("a value is used outside the body that made it")

    def _note(self, control: Control, carries: Sequence[Value], others: Sequence[TensorType]) -> list[Value]:
        frame = self.frames[-1]
        self._require_in_scope(control.operands)
        origins = [*(((x,), self.type_of(x)) for x in carries), *(((), type_) for type_ in others)]
        control.results = [Result(Form(None, {}, type_), first, self.location, frame) for first, type_ in origins]
        outline = functools.partial(self._outline, has_rules=self._is_transformed(frame))
        self._tapes[frame].steps.append(Flow(control, outline))
        return list(control.results)

    def _outline(self, step: Op | Control, has_rules: bool) -> object:
        """Equal for steps that do the same. A custom derivative counts only where a transform may still ask for it."""
        if isinstance(step, Op):
            return self._form(step.name, step.operands, step.attributes)
        facts = [getattr(step, name, None) for name in ("length", "reverse", "is_checkpoint", *["rule"] * has_rules)]
        counts = [len(getattr(step, name, ())) for name in ("carries", "rows")]
        return type(step), *facts, *counts, *(self._outline_function(body.function, has_rules) for body in step.bodies)

    def _number_outline(self, function: Function, has_rules: bool) -> int:
        values = [*function.arguments, *(x for step in function.steps for x in step.results)]
        number = {value: n for n, value in enumerate(values)}.__getitem__
        steps = [(self._outline(step, has_rules), *map(number, step.operands)) for step in function.steps]
        key = *map(type_of, function.arguments), *steps, *map(number, function.results)
        return self._outlines.setdefault(key, len(self._outlines))

    def _write(self, results: Sequence[Value]) -> list[Value]:
        """Roll and write the innermost frame's tape. Returns what stands for `results`."""
        frame = self.frames[-1]
        tape = self._tapes.pop(frame)
        self._require_in_scope(results)

        def make(name: str, *operands: Value, **attributes: Any) -> Node:
            return Node(self._form(name, operands, attributes), operands, self.location, frame)

        may_count = not tape.is_transformed
        # A body with a counter of its own is like no other, which would keep a loop around it from being rolled.
        writer = Writer(self, may_count, prefers_gathers=self.replays_turns or frame.depth > 0)
        roller = Roller(Rows(make, self.type_of), self.type_of, may_count, self._budget.outcomes)
        steps, results = roller.roll(tape.steps, tape.runs, results)
        self._budget.require_short(_count(steps))
        try:
            return [self._local(x, frame) for x in writer.write(steps, results)]
        except IRError as error:
            place = Place(*line, "") if (line := source_line(self.location)) else None
            raise make_error(str(error), "check the sizes that this line works on.", ValueError, place) from error

    def _local(self, value: Value, frame: Frame) -> ir.Value:
        if frame.depth or not isinstance(value, Source):
            return super()._local(value, frame)
        if value not in self._written:
            if isinstance(value, Operand):
                self.operands.append(self._expression(value))
                limits.require_few_arguments(len(self.operands))
                self._written[value] = self.argument(value.form.type)
            else:
                location, self.location = self.location, value.location
                self._written[value] = self._op_in(frame, value.form.name, (), value.form.attributes)
                self.location = location
        return self._written[value]


def _count(steps: Sequence[Step]) -> int:
    return sum(_count(step.turns[0]) if isinstance(step, Loop) else 1 for step in steps)
