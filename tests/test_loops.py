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


def _add_previous(x, i):
    x[i] += x[i - 1]
    return x


def test_a_branch_updates_a_carry_in_place(target):
    def add_to_odd(x):
        def step(i, x):
            return fs.cond(x[i] % 2 == 1, _add_previous, lambda x, i: x, x, i)

        return fs.fori_loop(1, len(x), step, x)

    x = np.arange(101)
    program = fs.jit(add_to_odd).compile(x)
    assert not any(kernel.kind == "map" and "101" in "".join(kernel.outputs) for kernel in in_loop(program))
    assert_same(program(x), np.where(x % 2, 2 * x - 1, x))


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_branch_leaves_alone_what_is_still_needed(is_taken, target):
    def update(x, pred):
        y = np.cumsum(x)

        def step(i, total):
            return total + fs.cond(pred, _add_previous, lambda y, i: y, y, i)

        total = fs.fori_loop(1, 4, step, np.zeros_like(x))
        return total, *fs.cond(pred, lambda: (_add_previous(y.copy(), 2), y), lambda: (y, y))

    arguments = np.arange(1, 9), np.bool_(is_taken)
    with fs.eager():
        expected = update(*arguments)
    assert_same(fs.jit(update)(*arguments), expected)


def test_a_product_far_larger_than_its_row_stays_in_the_loop():
    def driven(times, a, b):
        return fs.scan(lambda state, t: (np.tanh(state + np.sin(t * a) @ b), None), a, times)[0]

    square = fs.Spec((64, 64), "float32")
    program = fs.jit(driven).compile(fs.Spec((100_000,), "float32"), square, square)
    assert not any("100000" in "".join(kernel.outputs) for kernel in program.kernels)


def test_what_does_not_change_is_computed_before_the_loop():
    program = fs.jit(lambda x, w: fs.fori_loop(0, 9, lambda i, x: x * np.exp(w), x)).compile(np.ones(9), np.ones(9))
    assert [kernel.ops for kernel in in_loop(program)] == [("multiply",)]


def test_a_loop_captures_a_long_chain_of_reindexings():
    def shuffled(x):
        for _ in range(600):
            x = x.T.copy().reshape(2, 3)
        return fs.fori_loop(0, 2, lambda i, total: total + x, x)

    x = np.arange(6).reshape(2, 3)
    with fs.eager():
        expected = shuffled(x)
    assert_same(fs.jit(shuffled)(x), expected)


def test_the_code_does_not_grow_with_the_number_of_turns():
    def lines(length):
        program = fs.jit(lambda x: fs.scan(lambda x, _: (np.sin(x), x), x, length=length)).compile(np.ones(8))
        return program.stages["llvm-ir"].count("\n")

    assert abs(lines(100_000) - lines(10)) < 10


def test_a_huge_outer_difference_is_not_stored_for_a_loop():
    def relax(a, x):
        return fs.fori_loop(0, 3, lambda i, x: (np.abs(a[:, None] - a) * x).sum(1), x)

    def largest_output(length):
        program = fs.jit(relax).compile(*[fs.Spec((length,), "float64")] * 2)
        return max(
            (output for kernel in program.kernels for output in kernel.outputs), key=lambda text: text.count(",")
        )

    assert largest_output(300).startswith("float64[300,300]")
    assert "," not in largest_output(30_000)


@pytest.mark.parametrize("columns", [64, 77])
def test_a_turn_transposes_no_fixed_array_and_computes_its_carry_once(columns, target):
    def decaying(h, rates, steps):
        def step(h, dt):
            h = np.exp(dt * rates.T) * h + 1
            return h, h.sum(0)

        return fs.scan(step, h, steps)

    shapes = (19, columns), (columns, 19), (3, columns)
    arguments = [sample(shape, "f4", seed) / 4 for seed, shape in enumerate(shapes)]
    program = fs.jit(decaying).compile(*arguments)
    with fs.eager():
        assert_same(program(*arguments), decaying(*arguments), 10)
    assert not any("transpose" in kernel.ops for kernel in in_loop(program))
    assert target != "cpu" or program.stages["tiled"].count('"tile.exp"') == 1
