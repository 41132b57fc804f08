"""Puts the terms of a long formula beside their uses, so that cutting it into kernels stores few of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, Step

_LONG = 128
"""Ops, below which a formula is one kernel in any order."""


def depth_first(steps: Sequence[Step]) -> list[Step]:
    """No op passes one that sums or writes, so what is read before an update still is."""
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
