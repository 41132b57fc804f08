"""How much may be traced, and what to tell the user about long loops."""

from __future__ import annotations

import itertools
import operator
import os
from collections import Counter, defaultdict
from typing import Any

from fusile.errors import Place, TraceError, make_error
from fusile.frontend.places import user_place
from fusile.frontend.rolling.finding import LEAST_TURNS, Outcome, Site

OP_LIMIT = 50_000
"""In one function, once its loops are rolled."""
TRACE_LIMIT = 3_000_000
"""Before they are."""
ITERATION_LIMIT = 500_000
"""For loops that make few ops or none, such as a `while` that never ends."""
ENDLESS = (50_000, 50_000), (2_000, 500_000)
"""Turns and ops. A `while` loop, or one with a `break`, is taken never to end once it is past both of either pair."""

_FORECAST_TURNS = 64
_RANGE_ITERATOR = type(iter(range(0)))

_FIX = (
    "write the loop with fs.fori_loop, fs.scan or fs.while_loop, which trace its body once, or replace it by "
    "operations on whole arrays."
)


class Budget:
    def __init__(self) -> None:
        self.outcomes: defaultdict[Site, Outcome] = defaultdict(Outcome)
        self._turns: Counter[Site] = Counter()
        self._iterations = self._ops = 0
        self._starts: dict[Site, tuple[int, int, int]] = {}

    def count_op(self) -> None:
        self._ops += 1
        if self._ops > TRACE_LIMIT:
            raise self._too_many_ops("passed")

    def start_loop(self, site: Site) -> None:
        self._starts[site] = self._turns[site], self._iterations, self._ops

    def count_turn(self, site: Site, items: Any) -> None:
        """`items` is the iterator of a loop that has no other way out, or else None."""
        turns = self._turns[site] = self._turns[site] + 1
        self._iterations += 1
        if self._iterations > ITERATION_LIMIT:
            raise self._too_many_turns("passed")
        if turns % _FORECAST_TURNS == 0 and site in self._starts:
            self._forecast(site, items)

    def require_short(self, ops: int) -> None:
        if ops > OP_LIMIT:
            cause = f"This passed the limit of {OP_LIMIT:,} operations, with a Python loop that stays unrolled"
            site = max(self.outcomes, key=lambda site: self.outcomes[site].unrolled_ops, default=None)
            if site is None:
                raise make_error(f"{cause}.", _FIX, place=self._busiest())
            raise make_error(f"{cause}: {self.outcomes[site].obstacle}.", _FIX, place=site.place)

    def describe(self) -> list[str]:
        """A line for each long loop."""
        lines = []
        for (place, number), outcome in self.outcomes.items():
            if number < 0:
                continue
            loop, left = f"the loop at {os.path.basename(place.file)}:{place.line}", outcome.turns - outcome.rolled
            if not outcome.rolled:
                lines.append(f"not rolled {loop}, of {outcome.turns:,} turns: {outcome.obstacle}")
            else:
                why = f"; for the rest, {outcome.obstacle}" if left > max(LEAST_TURNS, outcome.turns // 4) else ""
                lines.append(f"rolled {loop}: {outcome.rolled:,} of {outcome.turns:,} turns{why}")
        return lines

    def _forecast(self, site: Site, items: Any) -> None:
        """Refuse a loop early if it has no end in sight, or if it is sure to be refused later."""
        first_turn, first_iteration, first_op = self._starts[site]
        turns, iterations, ops = (
            self._turns[site] - first_turn,
            self._iterations - first_iteration,
            self._ops - first_op,
        )
        if items is None or isinstance(items, itertools.count | itertools.cycle):
            if any(turns > most_turns and ops > most_ops for most_turns, most_ops in ENDLESS):
                cause = f"Tracing runs Python loops, and this has no end in sight after {turns:,} turns."
                raise make_error(cause, _FIX, place=site.place)
        elif type(items) is _RANGE_ITERATOR and max(ops, 10 * iterations) > OP_LIMIT:
            share = operator.length_hint(items) / turns / 4  # Its later turns may be cheaper.
            if share * ops > TRACE_LIMIT:
                raise self._too_many_ops("would pass", site.place)
            if share * iterations > ITERATION_LIMIT:
                raise self._too_many_turns("would pass", site.place)

    def _too_many_ops(self, verb: str, place: Place | None = None) -> TraceError:
        cause = f"Tracing runs Python loops, and this {verb} the limit of {TRACE_LIMIT:,} operations."
        return make_error(cause, _FIX, place=place or self._busiest())

    def _too_many_turns(self, verb: str, place: Place | None = None) -> TraceError:
        cause = f"Tracing runs Python loops, and this {verb} the limit of {ITERATION_LIMIT:,} turns."
        return make_error(cause, _FIX, place=place or self._busiest())

    def _busiest(self) -> Place | None:
        return self._turns.most_common(1)[0][0].place if self._turns else user_place()
