"""The driver for rewrite rules. It builds a new function, since the handle of an erased op would dangle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.builder import new_module
from fusile.dialects.context import per_workspace
from fusile.dialects.control import Body, Call, Control, If, While
from fusile.dialects.flow import FlowBuilder, Frame
from fusile.dialects.opdef import Role, require
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size, typical
from fusile.dialects.types import TensorType
from fusile.passes import fused
from fusile.passes.decoding import decoding_of
from fusile.passes.liveness import Liveness

Rule: TypeAlias = "Callable[[Rewriter, Op], ir.Value | None]"
"""Given an op that is about to be made, returns a value to use instead, or None if it does not apply."""
Values: TypeAlias = list[ir.Value]
Turn: TypeAlias = Callable[..., Values]
"""Writes one turn of a loop, from its carries and rows."""
ScanRule: TypeAlias = "Callable[[Rewriter, Size, Values, Values, Sequence[TensorType], Turn, bool, str | None], Values]"
"""Makes a scan, from its length, carries, rows, the types that it stacks, its turn, direction and counter."""

_HUGE = 256 << 20
_DEEPEST = 12
_NOTHING = object()


class Rewriter(FlowBuilder):
    """A builder that offers each op to the rules before making it, the ops that rules make included."""

    def __init__(
        self, source: Function, symbols: dict[str, int], rules: Mapping[str, Sequence[Rule]], merge: bool
    ) -> None:
        super().__init__(new_module(symbols))
        self.values = self.arguments_like(source)
        self.strides = dict(zip(self.values.values(), source.strides()))
        self.symbols, self._rules = symbols, rules
        self.read: set[ir.Value] = set()
        """The values that an op has been made from."""
        self._made: dict[Hashable, ir.Value] | None = {} if merge else None
        self._wholes: dict[Function, tuple[Body, list[int]]] = {}
        self._calls: dict[Hashable, ir.Value] = {}
        self._decoding: set[ir.Value] = set()

    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
        form = self.form(name, operands, attributes)
        if rules := self._rules.get(name):
            proposed = Op(form.definition, list(operands), attributes, None, form.type, self.location)
            for rule in rules:
                if (replacement := rule(self, proposed)) is not None:
                    return replacement
        self.read.update(operands)
        if name == "contract" and len(self.frames) > 1:
            self._decoding.update(*(decoding_of(x, self.producers.get, self.symbols) for x in operands))
        if self._made is None or name == "empty" or name == "check" and len(self.frames) > 1:
            return super().op(name, *operands, **attributes)
        made = self._made.get(key := (form, operands), _NOTHING)  # A check is made, though it has no result.
        if made is _NOTHING or not self.home_of(made).is_open:
            made = self._made[key] = super().op(name, *operands, **attributes)
        return made

    def whole(self, call: Call, counterpart: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """A call of a whole function. No rule applies inside it, one copy serves all calls, and equal calls merge."""
        if (function := call.body.function) not in self._wholes:
            live = Liveness().of(function)
            used = [number for number, x in enumerate(function.arguments) if x in live.values]
            arguments = [function.arguments[number] for number in used]

            def fill(*parameters: ir.Value) -> Values:
                own = dict(zip(arguments, parameters))
                for op in live.steps:
                    assert isinstance(op, Op)
                    self.location = op.location
                    own[op.result] = FlowBuilder.op(self, op.name, *(own[x] for x in op.operands), **op.attributes)
                return [own[x] for x in function.results]

            self._wholes[function] = self.body(list(map(type_of, arguments)), fill, fused.WHOLE), used
        body, used = self._wholes[function]
        operands = [counterpart(call.operands[number]) for number in used]
        self.read.update(operands)
        made = self._calls.get(key := (body, *operands))
        if made is None or self._made is None or not self.home_of(made).is_open:
            (self._calls[key],) = self.apply(operands, body)
        return self._calls[key]

    def frame_for(self, name: str, operands: Sequence[ir.Value], attributes: Mapping[str, Any] = {}) -> Frame:
        """Outside every loop that its operands are made outside of. It stays in a branch, which may never run."""
        frame = super().frame_for(name, operands, attributes)
        if self._made is not None and name != "check" and frame.repeats:
            deepest = max([self.depth_of(attributes), *(self.home_of(operand).depth for operand in operands)])
            while frame.repeats and frame.depth > deepest:
                frame = self.frames[frame.depth - 1]
        return frame

    def is_made_again(self, op: Op) -> bool:
        """So is what fusion would not have stored: a decoded matrix, or a huge array that broadcasting made."""
        is_huge = op.definition.role is Role.MAP and self.typical(op.type.size) * op.type.dtype.itemsize > _HUGE
        return super().is_made_again(op) or op.result in self._decoding or is_huge and self._is_broadcast(op, _DEEPEST)

    def _is_broadcast(self, op: Op | None, depth: int) -> bool:
        if op is None or not depth or op.definition.role is Role.OTHER:
            return False
        if op.name == "broadcast" and self.type_of(op.operands[0]).size != op.type.size:
            return True
        return all(self._is_broadcast(self.producers.get(operand), depth - 1) for operand in set(op.operands))

    def producer(self, value: ir.Value, name: str) -> Op | None:
        op = self.producers.get(value)
        return op if op is not None and op.name == name else None

    def constant_of(self, value: ir.Value) -> Any:
        op = self.producer(value, "constant")
        return None if op is None else op.attributes["value"]

    def splat(self, value: Any, like: TensorType) -> ir.Value:
        return self.op("constant", value=like.dtype.type(value), shape=like.shape)

    def typical(self, size: Size) -> int:
        return typical(size, self.symbols)


@per_workspace
def main_of(module: ir.Module) -> Function:
    """A pass that changes nothing hands on its own input, which is then not decoded again."""
    functions = reading.functions(module)
    is_fused = any(map(fused.is_kernel, functions.values()))
    require("main" in functions and not is_fused, "this pass takes a module that has a main, and is not yet fused")
    return functions["main"]


def rewrite(
    module: ir.Module,
    rules: Mapping[str, Sequence[Rule]],
    merge: bool = False,
    at_roots: Mapping[str, Rule] | None = None,
    scan: ScanRule | None = None,
) -> ir.Module:
    """The live ops of `module` under `rules`, which are keyed by op name. Calls are inlined.

    With `merge`, equal ops are made once, and what does not change in a loop is made before it. A rule in `at_roots`
    is for a tree of like ops, and sees only the op at the top. `scan` makes each scan.
    """
    source = main_of(module)
    rewriter = Rewriter(source, reading.symbols(module), rules, merge)
    results = _Copier(rewriter, at_roots or {}, scan or plain_scan).run(source, rewriter.values)
    rewriter.finish(results, source.writes())
    return rewriter.module


def plain_scan(
    r: Rewriter,
    length: Size,
    carries: Values,
    rows: Values,
    stacked: Sequence[TensorType],
    turn: Turn,
    reverse: bool,
    counter: str | None = None,
) -> Values:
    types = [*map(r.type_of, carries), *(TensorType(shape[1:], dtype) for shape, dtype in map(r.type_of, rows))]
    return r.scan(length, carries, rows, r.body(types, turn, "loop", True, counter), reverse)


class _Copier:
    def __init__(self, rewriter: Rewriter, at_roots: Mapping[str, Rule], scan: ScanRule) -> None:
        self._r, self._at_roots, self._scan, self._liveness = rewriter, at_roots, scan, Liveness()

    def run(self, function: Function, values: dict[ir.Value, ir.Value], wanted: Sequence[int] | None = None) -> Values:
        """`values` has the counterpart of each argument that the `wanted` results need."""
        r, at_roots, live = self._r, self._at_roots, self._liveness.of(function, wanted)
        inner = {x for op in live.steps if isinstance(op, Op) and op.name in at_roots for x in op.operands}
        inner -= set(function.results)
        for step in live.steps:
            if not isinstance(step, Op):
                r.location, kept = step.location, live.kept[step]
                values.update(zip([step.results[n] for n in kept], self._control(step, values, kept), strict=True))
                continue
            value = r.copy(step, values)
            if step.name in at_roots and step.result not in inner and (made := r.producer(value, step.name)):
                value = at_roots[step.name](r, made) or value
            values[step.result] = value
        return [values[function.results[n]] for n in (range(len(function.results)) if wanted is None else wanted)]

    def _chain(self, body: Body, values: dict[ir.Value, ir.Value], kept: list[int]) -> Body:
        """No rule applies inside it, and it shares no op with the function around it."""
        r, own = self._r, body.bind([], values.get)

        def fill() -> Values:
            for x, value in own.items():
                # A scan's row, such as one layer's keys, is read where it lies.
                if (row := r.producer(value, "gather")) and not r.type_of(row.operands[1]).shape:
                    own[x] = FlowBuilder.op(r, "gather", *row.operands, **row.attributes)
            for op in self._liveness.of(body.function, kept).steps:
                assert isinstance(op, Op)
                r.location = op.location
                own[op.result] = FlowBuilder.op(r, op.name, *(own[x] for x in op.operands), **op.attributes)
            return [own[body.results[n]] for n in kept]

        made, indices = r.body([], fill, body.stem), fused.indices_of(body.function)
        fused.mark_chain(made.function, [indices[n] for n in kept])
        return made

    def _control(self, step: Control, values: dict[ir.Value, ir.Value], kept: list[int]) -> Values:
        r = self._r

        def run(body: Body, parameters: Mapping[int, ir.Value | None], wanted: Sequence[int]) -> Values:
            given = body.bind([parameters.get(n) for n in range(len(body.parameters))], values.get)
            return self.run(body.function, {old: new for old, new in given.items() if new is not None}, wanted)

        if isinstance(step, Call) and fused.is_chain(step.body.function):
            return r.apply([], self._chain(step.body, values, kept))
        if isinstance(step, Call) and fused.calls_whole(step):
            return [r.whole(step, values.__getitem__)]
        if isinstance(step, Call):
            return run(step.body, dict(enumerate(map(values.get, step.arguments))), kept)
        if isinstance(step, If):
            if (known := r.constant_of(values[step.predicate])) is not None:
                return run(step.then if known else step.otherwise, {}, kept)
            arms = [r.body([], functools.partial(run, body, {}, kept), "branch") for body in step.bodies]
            return r.if_(values[step.predicate], *arms)

        # A carry that each turn hands on unchanged is only captured.
        count, body = len(step.carries), step.body
        fixed = {n: values[step.carries[n]] for n in kept if n < count and body.results[n] == body.parameters[n]}
        made = [n for n in kept if n not in fixed]
        taken = [n for n in made if n < count]
        carries = [values[step.carries[n]] for n in taken]
        stacked = [type_of(step.results[n]) for n in made if n >= count]

        def turn(body: Body, wanted: Sequence[int], *parameters: ir.Value) -> Values:
            return run(body, fixed | dict(zip(taken, parameters)), wanted)

        if isinstance(step, While):
            types = list(map(r.type_of, carries))
            test = r.body(types, functools.partial(turn, step.test, [0]), "test", repeats=True)
            results = r.while_(carries, test, r.body(types, functools.partial(turn, body, made), "loop", repeats=True))
        elif step.length == 0:
            results = [*carries, *(r.op("empty", shape=shape, dtype=dtype) for shape, dtype in stacked)]
        else:
            needed = self._liveness.of(body.function, kept).values
            read = [n for n in range(count, len(body.parameters)) if body.parameters[n] in needed]
            rows = [values[step.rows[n - count]] for n in read]
            taken += read
            given: Values = []

            def write(*parameters: ir.Value) -> Values:
                given[:] = turn(body, made, *parameters)
                return list(given)

            results = self._scan(r, step.length, carries, rows, stacked, write, step.reverse, body.function.counter)
            # A value that is stacked twice needs only its first stack. The other is left dead.
            first = len(carries)
            results = [*results[:first], *(results[given.index(row, first)] for row in given[first:])]
        found = fixed | dict(zip(made, results))
        return [found[n] for n in kept]
