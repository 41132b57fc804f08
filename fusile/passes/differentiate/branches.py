"""What a loop keeps of a branch inside it.

A branch is computed again in reverse. If it reads a few elements of a carry, keeping those spares keeping the carry.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlir import ir

from fusile.dialects.control import If
from fusile.dialects.reading import Op, Step, type_of
from fusile.dialects.sizes import Size, typical
from fusile.passes.differentiate.transposes import is_small
from fusile.passes.differentiate.writer import Values, Writer


class Inside(NamedTuple):
    """A value of one arm of a branch. It is zeros if the other arm is taken."""

    step: If
    arm: int
    key: Key


Key: TypeAlias = "ir.Value | Inside"


def typical_size(size: Size) -> int:
    return 0 if size == 0 else typical(size, defaultdict(lambda: 64))


def reads_part(op: Op) -> bool:
    if op.name not in ("gather", "slice"):
        return False
    part, whole = op.type.size, type_of(op.operands[0]).size
    return typical_size(part) < typical_size(whole) and (op.name == "gather" or is_small(part, whole))


def parts_read(step: If, changing: Collection[ir.Value]) -> list[Inside]:
    """The small parts that its arms read of the `changing` values, and of what they make from them."""
    found: list[Inside] = []
    for arm, body in enumerate(step.bodies):
        reached = {x for x, outer in zip(body.function.arguments, body.captures) if outer in changing}
        for inner in body.function.steps:
            if isinstance(inner, If):
                found += (Inside(step, arm, key) for key in parts_read(inner, reached))
            if isinstance(inner, Op) and reads_part(inner):
                found += [Inside(step, arm, inner.result)] if inner.operands[0] in reached else []
            elif not reached.isdisjoint(inner.operands):
                reached.update(inner.results)
    return found


def known_in(step: If, arm: int, known: Mapping[Key, ir.Value]) -> dict[Key, ir.Value]:
    return {x.key: value for x, value in known.items() if isinstance(x, Inside) and (x.step, x.arm) == (step, arm)}


def repeat_keeping(w: Writer, steps: Sequence[Step], values: dict[Key, ir.Value], keys: Sequence[Key]) -> None:
    """Make `steps` again, and note in `values` their results and those of `keys` that are inside them."""

    def arm(step: If, number: int, kept: list[Inside]) -> Values:
        body = step.bodies[number]
        own = body.bind([], values.__getitem__)
        repeat_keeping(w, body.function.steps, own, [x.key for x in kept if x.arm == number])
        extra = [own[x.key] if x.arm == number else w.dense(None, _value_of(x)) for x in kept]
        return [own[x] for x in body.results] + extra

    for step in steps:
        if isinstance(step, If) and (kept := [x for x in keys if isinstance(x, Inside) and x.step is step]):
            w.b.location, arms = step.location, (functools.partial(arm, step, number, kept) for number in range(2))
            values.update(zip([*step.results, *kept], w.branch(values[step.predicate], *arms)))
        else:
            w.repeat(step, values)


def _value_of(key: Key) -> ir.Value:
    return _value_of(key.key) if isinstance(key, Inside) else key
