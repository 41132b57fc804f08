"""A scan in reverse mode: a scan that also stacks what is dear to compute, and then one that runs the other way.

Everything that may be needed is stacked. The stacks that turn out not to be are dead code, which later passes drop.
"""

from __future__ import annotations

import string
from collections import Counter
from typing import TYPE_CHECKING

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.control import Call, If, Scan
from fusile.dialects.groups import GROUPED
from fusile.dialects.reading import Op, Step, type_of
from fusile.passes.differentiate.branches import Inside, Key, parts_read, reads_part, repeat_keeping, typical_size
from fusile.passes.differentiate.writer import Derivatives, Sums, Values, chooses

if TYPE_CHECKING:
    from fusile.passes.differentiate.cotangents import Tape

_DEAR = ("contract", "reduce", "argreduce", "cumulate", "argsort", *GROUPED)


class ReversedScan:
    def __init__(self, outer: Tape, step: Scan) -> None:
        """Make the forward scan."""
        self._w, self._step, self._outer_varied = outer.w, step, outer.varied
        w, body, count = outer.w, step.body, len(step.carries)
        _, varied = w.dependence.in_loop(step, outer.varied, [x in outer.varied for x in step.results])
        given = [outer.values[x] for x in step.carries + step.rows]
        self._captured = body.function.arguments[len(given) :]
        hoisted, self._steps = _split(body.function.steps, self._captured, varied)
        captures = dict(zip(self._captured, (outer.values[x] for x in body.captures)))
        self._before = type(outer)(w, body.function, captures, varied)
        self._before.record(hoisted)

        self._unchanged = {x: first for x, y, first in zip(body.parameters[:count], body.results, given) if x == y}
        saved = self._worth_saving()
        extra = [x for x in saved if isinstance(x, Inside) or x not in body.results[count:]]

        def turn(*parameters: ir.Value) -> Values:
            values = self._before.values | dict(zip(body.parameters, parameters))
            repeat_keeping(w, self._steps, values, extra)
            return [values[x] for x in body.results + extra]

        w.b.location = step.location
        made = w.body(given, turn, "loop", len(step.rows))
        results = w.inherit(w.b.scan(step.length, given[:count], given[count:], made, step.reverse), made.results)
        outer.values.update(zip(step.results, results))
        stacks = dict(zip(body.results[count:] + extra, results[count:]))
        self._stacks = dict(zip(body.parameters[count:], given[count:])) | {x: stacks[x] for x in saved}

    def _worth_saving(self) -> list[Key]:
        """The values of a turn that the reversed scan reads. It computes the others from them, and those fuse."""
        body, count = self._step.body, len(self._step.carries)
        saved = dict.fromkeys(x for x in body.parameters[:count] if x not in self._unchanged)
        rows, changing = set(body.parameters[count:]), {*saved, *body.parameters[count:]}
        uses = Counter([*body.results, *(x for step in self._steps for x in step.operands)])
        dear: set[ir.Value] = set()
        for step in self._steps:
            if changing.isdisjoint(step.operands):
                continue
            if isinstance(step, If):
                saved.update(dict.fromkeys(parts_read(step, changing - rows)))
            changing.update(step.results)
            if _is_dear(step):
                dear.update(step.results)
            elif not isinstance(step, Op):
                continue
            elif step.name in ("add", "subtract"):
                # Its slopes need neither operand, so one stack does for both, and a row need not be kept either.
                made = [x for x in step.operands if x in changing and x not in rows]
                if made and all(x in dear and uses[x] == 1 for x in made):
                    dear.add(step.result)
            elif reads_part(step) and (table := step.operands[0]) in changing and table not in rows:
                dear.add(step.result)
            saved.update(dict.fromkeys(x for x in step.results if x in dear))
        return list(saved)

    def pull(self, cotangents: Derivatives, outer_sums: Sums) -> None:
        """The loop carries the cotangents of the carries, and the totals of the values that are made before it."""
        w, step, body, count = self._w.recomputing(), self._step, self._step.body, len(self._step.carries)
        carried, varied = w.dependence.in_loop(step, self._outer_varied, [g is not None for g in cotangents])
        sums = Sums(w, self._before.varied)
        sums.seed(self._captured, outer_sums.take(body.captures))
        used = dict.fromkeys([*(x for inner in self._steps for x in inner.operands), *body.results])
        shared = [x for x in used if x in varied and x in self._before.values]
        seeded = [n for n in range(count, len(cotangents)) if cotangents[n] is not None]
        read = [n for n in range(count, len(body.parameters)) if body.parameters[n] in varied]
        carries = [w.total(cotangents[n], step.carries[n]) for n in carried] + [w.total(sums.get(x), x) for x in shared]
        rows = [*self._stacks.values(), *(cotangents[n] for n in seeded)]
        postponed: list[tuple[ir.Value, ir.Value, ir.Value, str, ir.Location]] = []
        stacked: dict[ir.Value, ir.Value] = {}
        factors: Values = []

        def postpone(x: ir.Value, left: ir.Value, right: ir.Value, subscripts: str) -> bool:
            """A weight's cotangent is one contraction after the loop, if its factors take less room than it does."""
            room = sum(typical_size(w.type_of(factor).size) for factor in (left, right) if factor not in stacked)
            if x not in shared or room >= typical_size(type_of(x).size):
                return False
            postponed.append((x, left, right, subscripts, w.b.location))
            factors.extend(y for y in dict.fromkeys((left, right)) if y not in stacked and y not in factors)
            return True

        def turn(*parameters: ir.Value) -> Values:
            taken = parameters[len(carries) :]
            stacked.update(zip(taken, rows))
            known = dict(zip(self._stacks, taken))
            tape = type(self._before)(w, body.function, self._before.values | self._unchanged | known, varied)
            tape.record(self._steps, known)
            own, w.b.location = Sums(w, varied), step.location
            own.add(shared, parameters[len(carried) :])
            own.add([body.results[n] for n in carried + seeded], parameters[: len(carried)] + taken[len(known) :])
            tape.unwind(own, postpone)
            totals = [w.total(own.get(x), x) for x in [*(body.parameters[n] for n in carried), *shared]]
            return totals + [w.dense(own.get(body.parameters[n]), body.parameters[n]) for n in read] + factors

        back = w.body(carries + rows, turn, "loop", len(rows), chooses(step))
        results = w.inherit(w.b.scan(step.length, carries, rows, back, not step.reverse), back.results)
        for n, x in enumerate(shared, len(carried)):
            if back.results[n] != back.parameters[n]:
                sums[x] = results[n]
        stacked.update(zip(factors, results[len(carries) + len(read) :]))
        for x, left, right, subscripts, w.b.location in postponed:
            sums.add([x], [w.contract(stacked[left], stacked[right], _over_turns(subscripts))])
        self._before.unwind(sums)
        w.b.location = step.location
        outer_sums.add(body.captures, list(map(sums.get, self._captured)))
        outer_sums.add([step.operands[n] for n in carried + read], results[: len(carried)] + results[len(carries) :])


def _is_dear(step: Step) -> bool:
    """An elementwise call, such as an activation with a custom derivative, is as cheap to repeat as its ops are."""
    if isinstance(step, Call):
        return any(_is_dear(x) or isinstance(x, Op) and reads_part(x) for x in step.body.function.steps)
    return not isinstance(step, Op) or step.name in _DEAR


def _split(steps: list[Step], captured: Values, varied: set[ir.Value]) -> tuple[list[Step], list[Step]]:
    """The ops that can be made, and pulled back, once for all turns; and the other steps.

    A varied op that repeats elements stays in the loop, since its total would be an array that was never stored.
    """
    fixed, hoisted, rest = set(captured), list[Step](), list[Step]()
    for step in steps:
        if isinstance(step, Op) and step.result is not None and fixed.issuperset(step.operands):
            repeats = step.name in ("broadcast", "window") and step.type.size != type_of(step.operands[0]).size
            if not (repeats and step.result in varied):
                fixed.add(step.result)
                hoisted.append(step)
                continue
        rest.append(step)
    return hoisted, rest


def _over_turns(subscripts: str) -> str:
    left, right, result = split_subscripts(subscripts)
    turn = next(label for label in string.ascii_letters if label not in subscripts)
    return f"{turn}{left},{turn}{right}->{result}"
