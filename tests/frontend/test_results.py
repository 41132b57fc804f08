"""Which side effects are repeated on each call, and which happen only when tracing."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import X, assert_same, programs, refusal

pytestmark = pytest.mark.usefixtures("target")

TRACES = 0


def test_a_captured_counter_that_nothing_uses_counts_traces(monkeypatch):
    monkeypatch.setitem(globals(), "TRACES", 0)
    cell, items, table, record, queue = 0, [0], {"n": 0}, SimpleNamespace(n=0), deque()

    @fs.jit
    def jitted(x):
        global TRACES
        nonlocal cell
        TRACES, cell = TRACES + 1, cell + 1
        items[0] += 1
        table["n"] += 1
        record.n += 1
        queue.append(1)
        return x + 1

    for size in (2, 2, 2, 3, 3, 2, 4, 5, 6):
        assert_same(jitted(np.ones(size)), np.full(size, 2.0))
        assert {TRACES, cell, items[0], table["n"], record.n, len(queue)} == {programs(jitted)}
    assert TRACES == 3


def test_a_counter_that_is_used_counts_calls():
    operand, returned, tested, copied, other = 0, 0, 0, 0, {}

    @fs.jit
    def jitted(x):
        nonlocal operand, returned, tested, copied
        scaled = x * operand
        operand, returned, tested, copied = operand + 1, returned + 1, tested + 1, copied + 1
        other["n"] = copied
        return scaled if tested < 3 else -scaled, returned

    for n in range(1, 6):
        assert_same(jitted(X), (X * (n - 1) * (1 if n < 3 else -1), n))
        assert {operand, returned, tested, copied, other["n"]} == {n}
    assert programs(jitted) == 2


def test_a_counter_of_an_argument_or_of_self_counts_calls():
    class Trainer:
        def __init__(self):
            self.steps, self.seen = 0, {"n": 0}

        def step(self, x, state):
            self.steps += 1
            self.seen["n"] += 1
            state["n"] += 1
            return x + 1

    trainer, state = Trainer(), {"n": 0}
    bound, unbound = fs.jit(trainer.step), fs.jit(Trainer.step)
    for _ in range(3):
        bound(X, state)
        unbound(trainer, X, state)
    assert (trainer.steps, trainer.seen["n"], state["n"], programs(bound)) == (6, 6, 6, 1)


@pytest.mark.parametrize(
    "function",
    [lambda x, _: f"{x.sum():.1f}", lambda x, _: (1, (str(x),)), lambda x, state: state.update(text=f"is {x!r}")],
)
def test_a_string_that_shows_an_array_cannot_leave(function):
    assert "format it outside" in refusal(fs.jit(function), X, {})


def test_a_returned_view_is_as_writeable_as_its_argument():
    jitted = fs.jit(lambda x: x[1:])
    assert [jitted(x).flags.writeable for x in (X, X.copy(), X)] == [False, True, False]
