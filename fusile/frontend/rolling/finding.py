"""Which stretches of a tape to roll. Inner loops go first, and each is then one step of the loop around it."""

from __future__ import annotations

import bisect
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from fusile.dialects.opdef import Role
from fusile.dialects.types import TensorType
from fusile.errors import Place
from fusile.frontend.rolling.loops import LONGEST_DELAY, Loop, Turn, Unlike, Wiring, longest_loop
from fusile.frontend.rolling.rows import Rows
from fusile.frontend.rolling.steps import Compound, Node, Step, Value

LEAST_TURNS, LEAST_OPS = 8, 256
"""A shorter stretch stays unrolled, so that its turns can fuse with each other."""
_FEWEST_TURNS, _MANY_OPS = 3, 4000
"""Unless it is so large that compiling it would take long."""
_PERIODS = range(1, 5), range(5, 257)
_PERIODS_TRIED, _PATIENCE, _FURTHEST = 4, 6, 2048
_LARGE, _JOINED_COST = 1 << 13, 48
"""Elements, from which a pass over an array is worth so many instructions on each."""
_WORTH_FUSING = 1024


class Site(NamedTuple):
    """A loop in the source. `number` tells those on one line apart, and is negative for one inside a call of ours."""

    place: Place
    number: int = 0


class Run(NamedTuple):
    """One run of a Python loop, with the positions on the tape at which its turns start and end."""

    site: Site
    cuts: list[int]


@dataclass
class Outcome:
    """What became of the long runs of one Python loop."""

    turns: int = 0
    rolled: int = 0
    unrolled_ops: int = 0
    obstacle: str = "its turns do different things"


class _Piece(NamedTuple):
    """A turn of the Python loop, or several that are rolled already."""

    steps: list[Step]
    start: int
    end: int
    unrolled: int = 1


class _Row:
    """The pieces of one run."""

    def __init__(self, pieces: list[_Piece], end: int, outlines: dict[Hashable, tuple[int, list[int]]]) -> None:
        self.pieces, self._end, self._known = pieces, end, outlines
        self._turns = {(start, 1): Turn(piece.steps, end, outlines) for start, piece in enumerate(pieces)}
        self.outlines = [turn.outline for turn in self._turns.values()]
        self._kept = [turn.kept for turn in self._turns.values()]

    def turn(self, start: int, count: int) -> Turn | None:
        """So many pieces as one turn, if there are."""
        if (start, count) not in self._turns and start + count <= len(self.pieces):
            steps = [step for piece in self.pieces[start : start + count] for step in piece.steps]
            self._turns[start, count] = Turn(steps, self._end, self._known)
        return self._turns.get((start, count))

    def repeats_until(self, start: int, period: int) -> int:
        """The last few pieces may keep more than the others, since they hold the last carries."""
        outlines, kept, last = self.outlines, self._kept, min(len(self.pieces), start + _FURTHEST)
        for at in range(start + period, last):
            if outlines[at] != outlines[at - period]:
                return at
            if kept[at] != kept[at - period] and at + LONGEST_DELAY < len(kept):
                return at
        return last


class _Return(Compound):
    results = ()


def is_long(turns: int, ops: int) -> bool:
    return turns >= LEAST_TURNS and ops >= LEAST_OPS or turns >= _FEWEST_TURNS and ops >= _MANY_OPS


class Roller:
    def __init__(
        self,
        rows: Rows,
        type_of: Callable[[Value], TensorType],
        may_resize: bool,
        outcomes: defaultdict[Site, Outcome],
    ) -> None:
        self._rows, self._type_of, self._may_resize, self._outcomes = rows, type_of, may_resize, outcomes
        self._outlines: dict[Hashable, tuple[int, list[int]]] = {}

    def roll(
        self, steps: list[Step], runs: Sequence[Run], results: Sequence[Value]
    ) -> tuple[list[Step], Sequence[Value]]:
        ragged = _ragged(runs)
        runs = [run for run in runs if run.site in ragged or is_long(len(run.cuts) - 1, run.cuts[-1] - run.cuts[0])]
        if not runs:
            return steps, results
        ending = _Return()
        ending.operands = tuple(results)
        steps.append(ending)
        for position, step in enumerate(steps):
            step.position = position
            for operand in step.operands:
                if isinstance(operand, Node):
                    operand.last = position

        done: list[Step] = []
        reached = 0
        for site, cuts in sorted(runs, key=lambda run: (run.cuts[-1], -run.cuts[0])):
            done += self._rows.resolved(steps[reached : cuts[-1]])
            reached = cuts[-1]
            first = bisect.bisect_left(done, cuts[0], key=_position)
            positions = list(map(_position, done[first:]))
            at = [first + bisect.bisect_left(positions, cut) for cut in cuts]
            pieces = [_Piece(done[a:b], *span) for a, b, *span in zip(at, at[1:], cuts, cuts[1:]) if b > a]
            if len(pieces) > 1:
                self._outcome, self._is_ragged = self._outcomes[site], site in ragged
                self._is_huge = cuts[-1] - cuts[0] >= _MANY_OPS
                self._location = ir.Location.file(site.place.file, site.place.line, 0)
                done[first:] = self._rolled(pieces, cuts[-1])
        done += self._rows.resolved(steps[reached:])
        return done[:-1], ending.operands

    def _rolled(self, pieces: list[_Piece], end: int) -> list[Step]:
        """Short periods go first. So `if step % 100 == 0` gives a loop of 99 turns, in a loop that has the other."""
        count = len(pieces)
        row = _Row(pieces, end, self._outlines)
        for periods in _PERIODS:
            while len(fewer := list(self._sweep(row, periods))) < len(pieces):
                pieces = [piece._replace(steps=self._rows.resolved(piece.steps)) for piece in fewer]
                row = _Row(pieces, end, self._outlines)
        self._outcome.turns += count
        self._outcome.rolled += count - sum(piece.unrolled for piece in pieces)
        self._outcome.unrolled_ops += sum(len(piece.steps) for piece in pieces)
        return [step for piece in pieces for step in piece.steps]

    def _sweep(self, row: _Row, periods: range) -> Iterator[_Piece]:
        pieces, at, failures, blanks = row.pieces, 0, 0, 0
        while at < len(pieces):
            likely = self._likely(row, at, periods)
            if found := next(filter(None, (self._loop(row, at, period) for period in likely)), None):
                loop, count = found
                yield _Piece([loop], pieces[at].start, pieces[at + count - 1].end, 0)
                failures = blanks = 0
            else:
                # Trying every start of a loop that cannot be rolled would take quadratic time.
                failures += bool(likely)
                # Nor is every long period worth trying at every start, where none has been seen for a while.
                blanks += not likely and periods.start > 1
                count = 1 << max(0, failures - _PATIENCE) if likely else min(1 + blanks // 64, 64)
                yield from pieces[at : at + count]
            at += count

    def _likely(self, row: _Row, at: int, periods: range) -> list[int]:
        """Those with which the pieces from `at` on look alike for long enough, those that reach furthest first."""
        stops: dict[int, int] = {}
        for period in periods:
            if at + 2 * period > len(row.pieces) or len(stops) == _PERIODS_TRIED:
                break
            if row.outlines[at] == row.outlines[at + period]:
                stop = row.repeats_until(at, period)
                if self._is_worth((stop - at) // period, row.pieces[stop - 1].end - row.pieces[at].start):
                    stops[period] = stop
        return sorted(stops, key=lambda period: -stops[period])

    def _loop(self, row: _Row, at: int, period: int, may_join: bool = True) -> tuple[Loop, int] | None:
        """A loop that starts at this piece, and how many pieces it replaces."""

        def end_of(count: int) -> int:
            return row.pieces[at + count * period - 1].end

        try:
            turns, wiring, stacked = longest_loop(
                lambda n: row.turn(at + n * period, period), end_of, self._type_of, self._may_resize
            )
        except Unlike as obstacle:
            self._outcome.obstacle = str(obstacle) if period == 1 else self._outcome.obstacle
            return None
        if may_join and not self._is_worth(len(turns), end_of(len(turns)) - row.pieces[at].start):
            return None
        if stacked and not wiring.carries and not self._is_huge and not self._is_ragged and _is_formula(turns[0]):
            self._outcome.obstacle = "its turns are terms that fuse into what reads them"
            return None
        factor = _worth_joining(turns, wiring) if may_join and not stacked and not self._is_ragged else 1
        if factor > 1 and (joined := self._loop(row, at, period * factor, may_join=False)):
            return joined
        loop = Loop(turns, wiring, stacked, self._location)
        for slot, stack in zip(stacked, loop.stacks):
            self._rows.add(stack, [turn.outputs[slot] for turn in turns], loop.results)
        return loop, len(turns) * period

    def _is_worth(self, turns: int, ops: int) -> bool:
        return is_long(turns, ops) or turns >= (2 if self._is_ragged else LEAST_TURNS if self._is_huge else math.inf)


_position = operator.attrgetter("position")


def _is_formula(turn: Turn) -> bool:
    """Whether it only works element by element, on arrays that would be worth not storing."""
    roles = (step.form.definition and step.form.definition.role for step in turn.steps if isinstance(step, Node))
    sizes = [output.form.type.size for output in turn.outputs if isinstance(output, Node)]
    is_plain = all(isinstance(step, Node) for step in turn.steps) and {None, Role.OTHER}.isdisjoint(roles)
    return is_plain and any(not isinstance(size, int) or size >= _WORTH_FUSING for size in sizes)


def _worth_joining(turns: Sequence[Turn], wiring: Wiring) -> int:
    """How many turns to put in one. Those that work element by element fuse, and so go through memory once."""
    first, cost = turns[0], 1
    carried = {carry.firsts[0] for carry in wiring.carries}
    for step in first.steps:
        if not isinstance(step, Node) or not (definition := step.form.definition) or definition.role is Role.OTHER:
            return 1
        if not carried.isdisjoint(step.operands):
            if definition.role is not Role.MAP:
                return 1
            carried.add(step)
            cost += definition.cost
    sizes = [first.outputs[carry.slot].form.type.size for carry in wiring.carries]
    if all(isinstance(size, int) and size < _LARGE for size in sizes):
        return 1
    most = min(_JOINED_COST // cost, len(turns) // 2)
    return next((factor for factor in range(most, most // 2, -1) if len(turns) % factor == 0), most)


def _ragged(runs: Sequence[Run]) -> set[Site]:
    """Loops such as `for j in range(i)`. Even their short runs are rolled, so that the turns around them are alike."""
    lengths: dict[Site, dict[int, int]] = defaultdict(dict)
    for site, cuts in runs:
        lengths[site][len(cuts)] = cuts[-1] - cuts[0]
    return {site for site, ops in lengths.items() if len(ops) >= LEAST_TURNS and sum(ops.values()) >= LEAST_OPS}
