"""Lowers the ops that sort one row in scratch memory. The stable order itself is the runtime's, in `sort.ll`."""

from __future__ import annotations

from fusile.backends.cpu.blocks import Scope
from fusile.backends.cpu.indices import evaluate
from fusile.backends.cpu.sorting.ranks import argselect, argsort
from fusile.backends.cpu.sorting.rows import Row
from fusile.backends.cpu.sorting.values import sort
from fusile.dialects.reading import Op, type_of


def lower_sort(op: Op, scope: Scope) -> None:
    keys, result = (Row(scope.values[buffer], type_of(buffer).dtype) for buffer in op.operands)
    sizes = {name: evaluate(scope.emit, size, scope.symbols) for name, size in op.attributes.items()}
    if op.name == "sort":
        sort(keys, result, **sizes)
    elif op.name == "argselect":
        argselect(keys, result, **sizes)
    else:
        argsort(keys, result, **sizes)
