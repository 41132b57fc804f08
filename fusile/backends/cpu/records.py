"""Strided accesses to neighbouring elements, such as the two parts of complex numbers, move whole runs of memory.

Each lane has one record, and the records are transposed in registers.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mlir import ir

from fusile.backends.cpu import access
from fusile.backends.cpu.access import Access
from fusile.backends.cpu.blocks import Block, Scope
from fusile.backends.cpu.loops import Loop
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import coefficient_of, constant_term
from fusile.dialects.tile import joint_axes


@dataclass
class Record:
    fields: list[Op]
    """Loads or stores, at consecutive offsets."""
    moment: Op
    """The first load, or the last store."""

    def lower(self, op: Op, scope: Scope) -> None:
        if op is not self.moment:
            return
        scope.emit.location = op.location
        buffer, variables = op.operands[0], _variables(op)
        memory = Access(scope.values[buffer], type_of(buffer).dtype, self.fields[0].attributes["offset"], ())
        at = scope.position(variables, {}, scope.lanes(joint_axes(*map(type_of, variables))))
        if op.name == "store":
            return access.store_transposed(memory, at, [scope.values[x.operands[1]].at({}) for x in self.fields])
        for field, value in zip(self.fields, access.load_transposed(memory, at, len(self.fields))):
            scope.values[field.result] = Block((), {(): value})


def find_records(body: Sequence[Op | Loop], scope: Scope) -> dict[Op | Loop, Record]:
    """Among the accesses that lie directly in `body`, before any loop or range begins.

    Loads move earlier and stores later. That matters only to a buffer that has both here, which is left alone.
    """
    ops = itertools.takewhile(lambda op: isinstance(op, Op) and op.name != "range", body)
    accesses = [op for op in ops if isinstance(op, Op) and op.name in ("load", "store")]
    kinds = {(op.name, op.operands[0]) for op in accesses}
    groups: dict[Hashable, dict[int, Op]] = defaultdict(dict)
    for op in accesses:
        buffer, offset = op.operands[0], op.attributes["offset"]
        if not {("load", buffer), ("store", buffer)} <= kinds and _is_strided(op, scope):
            groups[buffer, offset - constant_term(offset), *_variables(op)][constant_term(offset)] = op
    records: dict[Op | Loop, Record] = {}
    for group in groups.values():
        order = {op: number for number, op in enumerate(group.values())}
        for _, run in itertools.groupby(enumerate(sorted(group)), lambda pair: pair[1] - pair[0]):
            fields = [group[constant] for _, constant in run]
            if len(fields) > 1:
                moment = (min if fields[0].name == "load" else max)(fields, key=order.__getitem__)
                records |= dict.fromkeys(fields, Record(fields, moment))
    return records


def _variables(op: Op) -> list[ir.Value]:
    return op.operands[1 if op.name == "load" else 2 :]


def _is_strided(op: Op, scope: Scope) -> bool:
    """Whether it is one vector, whose lanes lie apart and need no guards."""
    variables = _variables(op)
    if not scope.assumed.issuperset(op.attributes["guards"]):
        return False
    if any(scope.names.get(x) not in scope.spans or x in scope.values for x in variables):
        return False
    axes = joint_axes(*map(type_of, variables))
    lanes = scope.lanes(axes)
    if lanes is None or not isinstance(lanes.live, int) or scope.unrolled(axes):
        return False
    return coefficient_of(op.attributes["offset"], lanes.name) not in (None, 0, 1, -1)
