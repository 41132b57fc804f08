"""A plan's steps at one set of sizes, in stretches that the host can queue with no look at the device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusile.backends.triton.runtime.plan import Check, For, If, Launch, Place, Plan, Step, While
from fusile.dialects.sizes import evaluate

UNROLLED = 64
"""Turns of a loop are joined into one stretch, and so one graph, up to this many tasks."""

Command: TypeAlias = Callable[[int], object]
"""Queues some work on the stream that it is given. It is called inside `Device.exclusively`."""


@dataclass(eq=False)
class Task:
    step: Launch | Check
    position: int | None
    """Among the plan's launches."""
    command: Command | None = None
    """It is made when the plan first gets here."""


@dataclass(eq=False)
class Stretch:
    tasks: list[Task]
    commands: list[Command] | None = None
    """Set once all of them have run."""


class Repeat(NamedTuple):
    turns: int
    body: list[Part]


class Branch(NamedTuple):
    """If it `repeats`, it takes `then` for as long as the bool at `holds` is set."""

    holds: Place
    then: list[Part]
    otherwise: list[Part]
    repeats: bool


Part: TypeAlias = Stretch | Repeat | Branch


def parts_of(plan: Plan, symbols: Mapping[str, int]) -> list[Part]:
    """A launch with an empty grid is left out."""
    positions = itertools.count()

    def split(steps: Sequence[Step]) -> Iterator[Part]:
        for step in steps:
            if isinstance(step, For):
                yield from _unrolled(evaluate(step.turns, symbols), _joined(*split(step.body)))
            elif isinstance(step, If):
                yield Branch(step.holds, _joined(*split(step.then)), _joined(*split(step.otherwise)), False)
            elif isinstance(step, While):
                test = list(split(step.test))
                yield from test
                yield Branch(step.holds, _joined(*split(step.body), *test), [], True)
            elif isinstance(step, Check):
                yield Stretch([Task(step, None)])
            else:
                kernel, task = plan.kernels[step.kernel], Task(step, next(positions))
                if kernel.grid(kernel.configs[0], symbols):
                    yield Stretch([task])

    return _joined(*split(plan.steps))


def _joined(*parts: Part) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if not isinstance(part, Stretch):
            joined.append(part)
        elif joined and isinstance(joined[-1], Stretch):
            joined[-1].tasks += part.tasks
        else:
            joined.append(Stretch(list(part.tasks)))
    return joined


def _unrolled(turns: int, body: list[Part]) -> list[Part]:
    if turns < 1 or not body:
        return []
    if len(body) > 1 or not isinstance(body[0], Stretch):
        return [Repeat(turns, body)]
    tasks = body[0].tasks
    together = max(1, UNROLLED // len(tasks))
    if turns <= together:
        return [Stretch(tasks * turns)]
    rest: list[Part] = [Stretch(tasks * (turns % together))] if turns % together else []
    return [Repeat(turns // together, [Stretch(tasks * together)]), *rest]
