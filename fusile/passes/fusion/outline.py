"""Writes the outcome of fusion as IR: a private function for each kernel, which `main` and its bodies call."""

from __future__ import annotations

import functools
import itertools

from mlir import ir

from fusile.dialects import codec, reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.control import Body, Call, Scan
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, Op, type_of
from fusile.passes.fused import CHAIN, OVERWRITABLE, calls_whole, indices_of, is_chain, kernel_attributes
from fusile.passes.fusion.bundling import Bundle, bundle
from fusile.passes.fusion.group import Group
from fusile.passes.fusion.grouping import group_ops, may_overwrite
from fusile.passes.fusion.ordering import depth_first, stack_early
from fusile.passes.fusion.wholes import Wholes
from fusile.passes.indexing import IN_PLACE
from fusile.passes.liveness import Liveness
from fusile.passes.rewrite import main_of
from fusile.passes.target import Target


class Outliner:
    def __init__(self, source: ir.Module, target: Target) -> None:
        main = main_of(source)
        self._symbols, self._target, self._liveness = reading.symbols(source), target, Liveness()
        self.module = new_module(self._symbols)
        self._builder, self._numbers = FlowBuilder(self.module), itertools.count()
        self._wholes = Wholes(self.module, self._numbers, self._symbols, target)
        written = {main.arguments[number] for number in main.writes().values()}
        self._builder.finish(self._outline(main, self._builder.arguments_like(main), written), main.writes())

    def _outline(self, function: Function, values: dict[ir.Value, ir.Value], written: set[ir.Value]) -> list[ir.Value]:
        builder = self._builder
        steps = depth_first(self._liveness.of(function).steps)
        steps = steps if function.name == "main" else stack_early(steps, function)
        groups = group_ops(function, steps, written, self._symbols, self._target)
        replaced = {function.results[result]: function.arguments[to] for result, to in function.writes().items()}
        for step in bundle(groups, replaced) if function.name == "main" else groups:
            if isinstance(step, Op):
                values[step.result] = builder.copy(step, values)
            elif isinstance(step, Group | Bundle):
                parts = step.parts if isinstance(step, Bundle) else [step]
                results = [result for part in parts for result in part.results]
                name = f"kernel{next(self._numbers)}"
                inputs = _write_kernel(Builder(self.module, name), step, parts, results)
                builder.location, types = parts[0].root.location, list(map(type_of, results))
                values.update(zip(results, builder.call(name, [values[value] for value in inputs], types)))
            elif isinstance(step, Call) and calls_whole(step):
                builder.location, operands = step.location, [values[x] for x in step.operands]
                values[step.results[0]] = self._wholes.launch(builder, step.body.function, operands)
            elif isinstance(step, Call) and is_chain(step.body.function):
                name = f"kernel{next(self._numbers)}"
                _write_chain(Builder(self.module, name), step.body.function)
                builder.location, types = step.location, list(map(type_of, step.results))
                values.update(zip(step.results, builder.call(name, [values[x] for x in step.operands], types)))
            else:
                is_early = (
                    isinstance(step, Call)
                    or isinstance(step, Scan)
                    and len(step.body.parameters + step.results) > 2 * len(step.carries)
                )
                require(not is_early, "calls must be inlined, and scans have only carries: run decompose first")
                bodies = [self._body(body, values) for body in step.bodies]
                values.update(zip(step.results, builder.control_like(step, values, bodies)))
        return [values[result] for result in function.results]

    def _body(self, body: Body, outer: dict[ir.Value, ir.Value]) -> Body:
        def fill(*carries: ir.Value) -> list[ir.Value]:
            # A branch has no parameters, and its results may take the places of what it captures.
            written = set(body.parameters or body.function.arguments)
            return self._outline(body.function, body.bind(carries, outer.__getitem__), written)

        return self._builder.body(list(map(type_of, body.parameters)), fill, body.stem, counter=body.function.counter)


def _write_chain(kernel: Builder, chain: Function) -> None:
    values = kernel.arguments_like(chain)
    for op in chain.ops():
        values[op.result] = kernel.copy(op, values)
    attributes = kernel_attributes(CHAIN, indices_of(chain), "it ends a chain of products")
    kernel.finish([values[result] for result in chain.results], attributes=attributes)


def _write_kernel(kernel: Builder, step: Group | Bundle, parts: list[Group], results: list[ir.Value]) -> list[ir.Value]:
    """Returns what `main` must pass. The base of an update in place comes first, and again if it is also read."""
    group = parts[0]
    is_safe = step.may_overwrite if isinstance(step, Bundle) else functools.partial(may_overwrite, group)
    in_place = group.is_special and group.root.name in IN_PLACE
    inputs = group.root.operands[:1] if in_place else []
    base = [kernel.argument(type_of(value)) for value in inputs]
    values: dict[ir.Value, ir.Value] = {}
    for op in dict.fromkeys(op for part in parts for op in reversed(part.members)):
        is_update = in_place and op is group.root
        operands = op.operands[1:] if is_update else op.operands
        for operand in operands:
            if operand not in values:
                flags = {OVERWRITABLE: codec.encode(Kind.INT, 1)} if is_safe(operand) else {}
                values[operand] = kernel.argument(type_of(operand), attributes=flags)
                inputs.append(operand)
        kernel.location = op.location
        arguments = [*(base if is_update else []), *(values[operand] for operand in operands)]
        values[op.result] = kernel.op(op.name, *arguments, **op.attributes)
    indices = step.indices() if isinstance(step, Bundle) else list(group.results.values())
    attributes = kernel_attributes(group.anchor, indices, group.reason)
    kernel.finish([values[result] for result in results], attributes=attributes)
    return inputs
