"""Writes the outcome of fusion as IR: a private function for each kernel, and a `main` that calls them."""

from __future__ import annotations

from mlir import ir

from fusile.dialects import codec
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.opdef import Kind
from fusile.dialects.reading import Function, Op, type_of
from fusile.passes.fused import OVERWRITABLE, kernel_attributes
from fusile.passes.fusion.group import Group
from fusile.passes.fusion.grouping import may_overwrite
from fusile.passes.indexing import IN_PLACE


def outline(source: Function, symbols: dict[str, int], steps: list[Group | Op]) -> ir.Module:
    module = new_module(symbols)
    main = Builder(module)
    values = main.arguments_like(source)
    count = 0
    for step in steps:
        if isinstance(step, Op):
            values[step.result] = main.copy(step, values)
            continue
        name, count = f"kernel{count}", count + 1
        inputs = _write_kernel(Builder(module, name), step)
        main.location = step.root.location
        types = [type_of(result) for result in step.results]
        values.update(zip(step.results, main.call(name, [values[value] for value in inputs], types)))
    main.finish([values[result] for result in source.results], source.writes())
    return module


def _write_kernel(kernel: Builder, group: Group) -> list[ir.Value]:
    """Returns what `main` must pass. The base of an update in place comes first, and again if it is also read."""
    in_place = group.is_special and group.root.name in IN_PLACE
    inputs = group.root.operands[:1] if in_place else []
    base = [kernel.argument(type_of(value)) for value in inputs]
    values: dict[ir.Value, ir.Value] = {}
    for op in reversed(group.members):
        is_update = in_place and op is group.root
        operands = op.operands[1:] if is_update else op.operands
        for operand in operands:
            if operand not in values:
                flags = {OVERWRITABLE: codec.encode(Kind.INT, 1)} if may_overwrite(group, operand) else {}
                values[operand] = kernel.argument(type_of(operand), attributes=flags)
                inputs.append(operand)
        kernel.location = op.location
        arguments = [*(base if is_update else []), *(values[operand] for operand in operands)]
        values[op.result] = kernel.op(op.name, *arguments, **op.attributes)
    attributes = kernel_attributes(group.anchor, list(group.results.values()), group.reason)
    kernel.finish([values[result] for result in group.results], attributes=attributes)
    return inputs
