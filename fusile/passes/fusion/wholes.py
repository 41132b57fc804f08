"""Makes kernels of the functions that are fused as they stand: one for all their stages, or one for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from fusile.dialects.builder import Builder
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import product, typical
from fusile.passes.fused import WHOLE, kernel_attributes
from fusile.passes.indexing import Variables
from fusile.passes.target import CpuTarget, Target

_ROWS_IN_CACHE = 4
"""A row of the operand, of the result, and of two stages between them."""


class _Kernel(NamedTuple):
    name: str
    inputs: list[ir.Value]
    result: ir.Value


class Wholes:
    def __init__(self, module: ir.Module, numbers: Iterator[int], hints: dict[str, int], target: Target) -> None:
        self._module, self._numbers, self._hints, self._target = module, numbers, hints, target
        self._kernels: dict[Function, list[_Kernel]] = {}

    def launch(self, caller: Builder, function: Function, operands: Sequence[ir.Value]) -> ir.Value:
        if function not in self._kernels:
            ops = function.ops()
            ends = [] if self._stays_in_cache(function) else [op for op in ops if op.name == "stored"]
            self._kernels[function] = [self._write(ops, last, ends) for last in (*ends, ops[-1])]
        values = dict(zip(function.arguments, operands))
        for name, inputs, result in self._kernels[function]:
            (values[result],) = caller.call(name, [values[x] for x in inputs], [type_of(result)])
        return values[function.results[0]]

    def _stays_in_cache(self, function: Function) -> bool:
        """Whether each thread can take its own rows through all the stages."""
        (*outer, length), dtype = type_of(function.results[0])
        if not isinstance(self._target, CpuTarget) or not isinstance(length, int):
            return False
        rows = typical(product(outer), self._hints)
        fits = _ROWS_IN_CACHE * length * dtype.itemsize <= self._target.l2_bytes
        return fits and not self._target.starves(rows, rows * length)

    def _write(self, ops: list[Op], last: Op, ends: list[Op]) -> _Kernel:
        """The kernel for what `last` is made of, back to the ends of other kernels."""
        (result,) = last.operands if last in ends else last.results
        needed, members = {result}, list[Op]()
        for op in reversed(ops):
            if op.result in needed and op not in ends:
                needed.update(op.operands)
                members.insert(0, op)
        name = f"kernel{next(self._numbers)}"
        kernel, made = Builder(self._module, name), {op.result for op in members}
        inputs = list(dict.fromkeys(x for op in members for x in op.operands if x not in made))
        values = {x: kernel.argument(type_of(x)) for x in inputs}
        for op in members:
            values[op.result] = kernel.copy(op, values)
        index = Variables(self._hints).domain(type_of(result).shape)
        reason = "the next stage reads all of it" if last in ends else "it ends a Fourier transform"
        kernel.finish([values[result]], attributes=kernel_attributes(WHOLE, [index], reason))
        return _Kernel(name, inputs, last.result)
