"""Proving that turns are one loop: each takes its inputs from the same places, and little else outlives them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mlir import ir

from fusile.dialects.types import TensorType
from fusile.frontend.rolling.steps import Compound, Form, Node, Result, Source, Step, Value

LONGEST_DELAY = 8
"""How many turns back a turn may read."""
OWN = -1
"""In place of a slot, for an operand that is a `Source`, of which each turn has its own."""

_OUTSIDE = -1


class Turn:
    """Steps, with what they give numbered in order. These numbers are slots."""

    __slots__ = ("inputs", "kept", "lengths", "outline", "outputs", "reach", "steps", "wires")

    def __init__(self, steps: list[Step], end: int, outlines: dict[Hashable, tuple[int, list[int]]]) -> None:
        """`end` is the position at which the Python loop ends."""
        slots: dict[Value, int] = {}
        names, wires, inputs, outputs, lengths = [], [], [], list[Node](), list[int]()
        for step in steps:
            name, numbers = step.form.parts
            names.append(name)
            lengths += numbers
            for operand in step.operands:
                wires.append(slot := slots.get(operand, _OUTSIDE))
                if slot < 0:
                    inputs.append(operand)
            for result in step.results:
                slots[result] = len(outputs)
                outputs.append(result)
        self.steps, self.inputs, self.outputs, self.lengths = steps, inputs, outputs, tuple(lengths)
        self.outline, self.wires = outlines.setdefault((*names, *wires), (len(outlines), wires))
        self.reach = max([x.last for x in slots], default=-1)
        self.kept = tuple(n for n, x in enumerate(outputs) if x.last >= end) if self.reach >= end else ()
        """The slots that are used after the Python loop."""


class Carry(NamedTuple):
    """What a slot held as many turns ago as there are `firsts`, which stand in for it at the start."""

    slot: int
    firsts: tuple[Value, ...]


class Loop(Compound):
    """Its operands are the first carries, and then what it captures. Its results are the last carries, then stacks.

    In its body, values are numbered likewise: the operands, and then the slots.
    """

    def __init__(self, turns: Sequence[Turn], wiring: Wiring, stacked: Sequence[int], location: ir.Location) -> None:
        first, carries = turns[0], wiring.carries
        self.turns, self.position = [turn.steps for turn in turns], first.steps[0].position
        self.location = location
        self.operands = (*(carry.firsts[0] for carry in carries), *wiring.captures)
        count, places = len(self.operands), iter(wiring.places())
        self.wires = tuple(next(places) if slot == _OUTSIDE else count + slot for slot in first.wires)
        self.following = tuple(
            carries.index(Carry(slot, firsts[1:])) if firsts[1:] else count + slot for slot, firsts in carries
        )
        self.stacked = tuple(count + slot for slot in stacked)
        self.stacks = [_stack_of(first.outputs[slot], len(turns)) for slot in stacked]
        self.results = [*(turns[-len(firsts)].outputs[slot] for slot, firsts in carries), *self.stacks]
        self.resizes: bool = first.lengths != turns[1].lengths or any(
            isinstance(x, Loop) and x.resizes for x in first.steps
        )
        own = tuple(first.inputs[n].form.parts[0] for n in wiring.own)
        outline = first.outline, self.wires, self.following, self.stacked, own
        self.parts = outline, (len(turns), *first.lengths, *turns[1].lengths)


def _stack_of(row: Node, count: int) -> Result:
    shape, dtype = row.form.type
    return Result(Form(None, {}, TensorType((count, *shape), dtype)), (), row.location, row.frame)


class Unlike(Exception):
    """Why some turns are not one loop."""


class Wiring:
    """Where each input of a turn comes from, as the first few turns suggest."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self.own: list[int] = []
        self._fixed: list[tuple[int, Value]] = []
        self._carried: list[tuple[int, Carry]] = []
        self._first = turns[0]
        slots = {x: slot for slot, x in enumerate(turns[0].outputs)}
        made = {x for turn in turns for x in turn.outputs}
        for number, column in enumerate(zip(*(turn.inputs for turn in turns))):
            # A carry's stand-ins must be older than the loop, so the first input that a turn made decides.
            delay = next((n for n, x in enumerate(column) if x in made), 0)
            if column[delay] in slots:
                self._carried.append((number, Carry(slots[column[delay]], column[:delay])))
            elif isinstance(column[0], Source):
                self.own.append(number)
            else:
                self._fixed.append((number, column[0]))
        delayed = (Carry(slot, firsts[n:]) for _, (slot, firsts) in self._carried for n in range(len(firsts)))
        self.carries = list(dict.fromkeys(delayed))
        self.captures = list(dict.fromkeys(x for _, x in self._fixed))

    def places(self) -> list[int]:
        """For each input, which of the loop's operands it is."""
        operands = {x: n for n, x in enumerate([*self.carries, *self.captures])}
        found = dict.fromkeys(self.own, OWN) | {n: operands[x] for n, x in (*self._fixed, *self._carried)}
        return [found[n] for n in range(len(found))]

    def fault(self, turns: Sequence[Turn], type_of: Callable[[Value], TensorType]) -> str | None:
        """Why the last of these turns does not fit, if it does not."""
        first, last = self._first, turns[-1]
        inputs = last.inputs
        for number, (slot, firsts) in self._carried:
            if len(turns) > len(firsts) and inputs[number] is not turns[-1 - len(firsts)].outputs[slot]:
                return "its turns read the results of different earlier turns"
            if type_of(inputs[number]) != first.outputs[slot].form.type or _changes(first, last, slot):
                return "an array that it hands from turn to turn changes its shape"
        for number, value in self._fixed:
            if inputs[number] != value:
                return "its turns read different arrays. To roll it, stack them, and index the stack"
        for number in self.own:
            model, found = first.inputs[number], inputs[number]
            if type(found) is not type(model) or found.form.parts[0] != model.form.parts[0]:
                return "its turns read different arrays. To roll it, stack them, and index the stack"
        return None


def _changes(first: Turn, other: Turn, slot: int) -> bool:
    return first.outputs[slot].form.type != other.outputs[slot].form.type


def longest_loop(
    turn: Callable[[int], Turn | None],
    end_of: Callable[[int], int],
    type_of: Callable[[Value], TensorType],
    may_resize: bool,
) -> tuple[list[Turn], Wiring, tuple[int, ...]]:
    """As many turns from `turn(0)` on as make one loop, its wiring, and the slots that it stacks.

    `end_of(n)` is the position at which the first `n` turns end.
    """
    first, second = turn(0), turn(1)
    if first is None or second is None or first.outline != second.outline or not first.outputs:
        raise Unlike("its turns do different things")
    ahead = [first, second]
    while len(ahead) <= LONGEST_DELAY and (found := turn(len(ahead))) and found.outline == first.outline:
        ahead.append(found)
    wiring, growth = Wiring(ahead), tuple(map(operator.sub, second.lengths, first.lengths))
    resizes, stacked = any(growth), tuple(slot for slot in first.kept if slot in second.kept)
    if resizes and not may_resize:
        raise Unlike("its slices change length, and it is inside a transform")

    turns, plain, fault = [first], 0, None
    while (found := turn(len(turns))) and found.outline == first.outline:
        # What the last few turns give is handed on by the carries, so they may keep more than the others.
        plain = plain or (len(turns) if found.kept != stacked else 0)
        if plain and len(turns) >= plain + LONGEST_DELAY:
            break
        if found.lengths != (tuple(map(operator.add, turns[-1].lengths, growth)) if resizes else first.lengths):
            fault = "the lengths of its arrays do not change by the same amount on each turn"
        elif resizes and any(_changes(first, found, slot) for slot in stacked):
            fault = "it keeps arrays of different lengths"
        turns.append(found)
        if fault := fault or wiring.fault(turns, type_of):
            turns.pop()
            break

    delays = {(carry.slot, len(carry.firsts)) for carry in wiring.carries}
    least = max([2, len(turns) - 2 * LONGEST_DELAY, *(delay for _, delay in delays)])
    for count in range(len(turns), least - 1, -1):
        end = end_of(count)
        if all(
            x.last < end or slot in stacked or (slot, count - n) in delays
            for n in reversed(range(count))
            if turns[n].reach >= end
            for slot, x in enumerate(turns[n].outputs)
        ):
            return turns[:count], wiring, stacked
    raise Unlike(fault or "later code reads the results of some of its turns, in no regular way")
