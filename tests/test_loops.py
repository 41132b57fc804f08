"""What loops compile to."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, sample


def in_loop(program):
    return [kernel for kernel in program.kernels if kernel._within]


def recurrent(h, xs, w, u):
    def step(h, x):
        h = np.clip(-x @ u + h @ w.T, -2, 2).round()
        return h, h

    return fs.scan(step, h, xs)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 100), (2, 96), (13, 101), (32, 128), (300, 100)])
def test_a_recurrent_layer_has_one_product_in_its_loop(batch, hidden, is_symbolic, target):
    shapes = (batch, hidden), (3, batch, 20), (hidden, hidden), (20, hidden)
    arguments = [sample(shape, "f4", seed) for seed, shape in enumerate(shapes)]
    dynamic = {"h": {0: "B"}, "xs": {0: "T", 1: "B"}} if is_symbolic else None
    program = fs.jit(recurrent, dynamic=dynamic).compile(*arguments)
    with fs.eager():
        expected = recurrent(*arguments)
    assert_same(program(*arguments), expected)
    assert sum("contract" in kernel.ops or "reduce(add)" in kernel.ops for kernel in in_loop(program)) == 1
    if target == "cpu" and not is_symbolic:
        assert ("fusile.stored" in program.stages["fused"]) == (1 < batch < 300)


def test_carries_are_updated_in_place():
    def springs(x, v):
        def step(state, _):
            x, v = state
            v = v - 0.01 * np.sin(x)
            return (x + 0.01 * v, v), x

        return fs.scan(step, (x, v), length=50)

    program = fs.jit(springs).compile(np.ones(1000), np.ones(1000))
    assert [kernel.kind for kernel in in_loop(program)] == ["scatter", "map", "map"]
    assert "a loop of 50 turns" in program.explain()


def test_a_turn_that_writes_one_element_touches_no_others():
    def recurrence(x):
        def step(i, x):
            x[i] += x[i - 1]
            return x

        return fs.fori_loop(1, len(x), step, x)

    x = np.arange(200_000)
    program = fs.jit(recurrence).compile(x)
    assert not any(kernel.kind == "map" and "200000" in "".join(kernel.outputs) for kernel in in_loop(program))
    assert_same(program(x), x.cumsum())


def test_what_does_not_change_is_computed_before_the_loop():
    program = fs.jit(lambda x, w: fs.fori_loop(0, 9, lambda i, x: x * np.exp(w), x)).compile(np.ones(9), np.ones(9))
    assert [kernel.ops for kernel in in_loop(program)] == [("multiply",)]


def test_the_code_does_not_grow_with_the_number_of_turns():
    def lines(length):
        program = fs.jit(lambda x: fs.scan(lambda x, _: (np.sin(x), x), x, length=length)).compile(np.ones(8))
        return program.stages["llvm-ir"].count("\n")

    assert abs(lines(100_000) - lines(10)) < 10
