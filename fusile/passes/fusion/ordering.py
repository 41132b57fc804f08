"""Reorders a function's steps ahead of fusion, which runs kernels in the order that it finds them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, Step

_LONG = 128
"""Ops, below which a formula is one kernel in any order."""


def stack_early(steps: Sequence[Step], function: Function) -> list[Step]:
    """Store a row that is an argument's old value first, so that its new value can then take its place."""
    uses = Counter([*function.results, *(operand for step in steps for operand in step.operands)])
    arguments = set(function.arguments)

    def is_ready(step: Step) -> bool:
        is_scatter = isinstance(step, Op) and step.name == "scatter"
        return is_scatter and arguments.issuperset(step.operands) and uses[step.operands[0]] == 1

    return sorted(steps, key=lambda step: not is_ready(step))


def depth_first(steps: Sequence[Step]) -> list[Step]:
    """Put the terms of a long formula beside their uses, so that cutting it into kernels stores few of them.

    No op passes one that sums or writes, so what is read before an update still is.
    """
    ordered: list[Step] = []
    for is_formula, group in itertools.groupby(
        steps, lambda op: isinstance(op, Op) and op.definition.role is not Role.OTHER
    ):
        run: list[Any] = list(group)
        ordered += _reordered(run) if is_formula and len(run) >= _LONG else run
    return ordered


def _reordered(run: list[Op]) -> Iterator[Op]:
    """Each op comes after its operands, the deepest of which comes first."""
    waiting = {op.result: op for op in run}
    depths: dict[Op, int] = {}
    for op in run:
        depths[op] = 1 + max((depths[waiting[x]] for x in op.operands if x in waiting), default=0)
    used = {operand for op in run for operand in op.operands}
    stack = [op for op in reversed(run) if op.result not in used]
    while stack:
        if missing := [waiting[x] for x in stack[-1].operands if x in waiting]:
            stack.append(max(missing, key=depths.__getitem__))
        else:
            yield waiting.pop(stack.pop().result)
