"""A plan's steps at one set of sizes, in stretches that the host can queue with no look at the device."""

from __future__ import annotations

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
    symbols: Mapping[str, int]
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
    """A launch with an empty grid is left out. A loop with a counter has other tasks on each turn."""
    position = -1

    def split(steps: Sequence[Step], now: Mapping[str, int]) -> Iterator[Part]:
        nonlocal position
        for step in steps:
            if isinstance(step, For) and step.counter:
                first = position
                for turn in range(evaluate(step.turns, now)):
                    position = first
                    yield from split(step.body, {**now, step.counter: turn})
            elif isinstance(step, For):
                yield from _unrolled(evaluate(step.turns, now), _joined(*split(step.body, now)))
            elif isinstance(step, If):
                yield Branch(step.holds, _joined(*split(step.then, now)), _joined(*split(step.otherwise, now)), False)
            elif isinstance(step, While):
                test = list(split(step.test, now))
                yield from test
                yield Branch(step.holds, _joined(*split(step.body, now), *test), [], True)
            elif isinstance(step, Check):
                yield Stretch([Task(step, None, now)])
            else:
                kernel, position = plan.kernels[step.kernel], position + 1
                buffers = tuple(place._replace(offset=evaluate(place.offset, now)) for place in step.buffers)
                if kernel.grid(kernel.configs[0], now):
                    yield Stretch([Task(step._replace(buffers=buffers), position, now)])

    return _joined(*split(plan.steps, symbols))


def leaves_of(parts: Sequence[Part]) -> Iterator[Task | Place]:
    """Each task, and the place of each branch's bool."""
    for part in parts:
        if isinstance(part, Stretch):
            yield from part.tasks
        elif isinstance(part, Repeat):
            yield from leaves_of(part.body)
        else:
            yield from (part.holds, *leaves_of(part.then + part.otherwise))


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
