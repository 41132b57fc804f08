"""Puts several turns of a fused loop in one, so that arrays which take turns as its carries need no copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.control import Body, Call, Scan
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size, substitute, symbol
from fusile.dialects.types import TensorType

_Values = dict[ir.Value, ir.Value]
_Sizes = Mapping[str, Size]


class Unrolled:
    """The kernels stay as they are, so the turns do not fuse, and nothing more is compiled."""

    def __init__(self, source: ir.Module, factors: Mapping[str, int]) -> None:
        """`factors` says how many turns to join, by the name of a scan's body."""
        functions, symbols = reading.functions(source), reading.symbols(source)
        for name, factor in factors.items():
            if counter := functions[name].counter:
                symbols[counter] //= factor
        self.module, self._factors = new_module(symbols), factors
        self.names: dict[str, str] = {}
        """For each of those bodies, the name of the one that has its turns now."""
        self._b, self._copied, self._numbers = FlowBuilder(self.module), set[str](), itertools.count()
        main = functions["main"]
        self._b.finish(self._run(main, self._b.arguments_like(main), {}), main.writes())

    def _run(self, function: Function, values: _Values, sizes: _Sizes) -> list[ir.Value]:
        b = self._b
        for step in function.steps:
            b.location = step.location
            if isinstance(step, Op):
                made = [b.op(step.name, *(values[x] for x in step.operands), **step.substituted(sizes))]
            elif isinstance(step, Call):
                name, types = self._kernel(step.body.function, sizes), [_type(x, sizes) for x in step.results]
                made = b.call(name, [values[x] for x in step.operands], types)
            elif isinstance(step, Scan) and step.body.function.name in self._factors:
                made = self._loop(step, values)
            else:
                made = b.control_like(step, values, [self._body(body, values, [sizes]) for body in step.bodies])
            values.update(zip(step.results, made))
        return [values[x] for x in function.results]

    def _loop(self, step: Scan, values: _Values) -> list[ir.Value]:
        name, counter = step.body.function.name, step.body.function.counter
        factor, carries = self._factors[name], [values[x] for x in step.carries]
        assert isinstance(step.length, int)
        whole, rest = divmod(step.length, factor)
        phases = [{counter: factor * symbol(counter) + n} if counter else {} for n in range(factor)]
        body = self._body(step.body, values, phases)
        self.names[name], carries = body.function.name, self._b.scan(whole, carries, [], body)
        if not rest:
            return carries
        last = {counter: symbol(counter) + whole * factor} if counter else {}
        return self._b.scan(rest, carries, [], self._body(step.body, values, [last]))

    def _body(self, body: Body, outer: _Values, phases: list[dict[str, Size]] | list[_Sizes]) -> Body:
        def turn(carries: list[ir.Value], sizes: _Sizes) -> list[ir.Value]:
            return self._run(body.function, body.bind(carries, outer.__getitem__), sizes)

        def fill(*carries: ir.Value) -> list[ir.Value]:
            return functools.reduce(turn, phases, list(carries))

        types = [_type(x, phases[0]) for x in body.parameters]
        return self._b.body(types, fill, body.stem, counter=body.function.counter)

    def _kernel(self, kernel: Function, sizes: _Sizes) -> str:
        types, ops = list(map(type_of, kernel.arguments)), kernel.ops() if sizes else []
        if all(op.symbols.isdisjoint(sizes) for op in ops) and types == [_type(x, sizes) for x in kernel.arguments]:
            if kernel.name not in self._copied:
                self._copied.add(kernel.name)
                kernel.operation.clone(ip=ir.InsertionPoint(self.module.body))
            return kernel.name
        name, stored = f"{kernel.name}_{next(self._numbers)}", kernel.operation.attributes
        copy = Builder(self.module, name)
        values = {x: copy.argument(_type(x, sizes)) for x in kernel.arguments}
        for op in ops:
            copy.location = op.location
            values[op.result] = copy.op(op.name, *(values[x] for x in op.operands), **op.substituted(sizes))
        kept = {key: stored[key] for key in stored if key not in ("sym_name", "function_type")}
        copy.finish([values[x] for x in kernel.results], attributes=kept)
        return name


def _type(value: ir.Value, sizes: _Sizes) -> TensorType:
    shape, dtype = type_of(value)
    return TensorType(tuple(substitute(size, sizes) for size in shape), dtype)
