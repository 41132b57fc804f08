"""Python loops that are rolled: the answer is NumPy's, and the program has one turn's worth of ops."""

import math
import re

import numpy as np
import pytest

import fusile as fs
from fusile.frontend.rolling import budget, finding
from tests.frontend.calling import programs, refusal
from tests.frontend.rolling import random_loops
from tests.oracle import check, clone, sample


@pytest.fixture(autouse=True)
def short_loops_are_long(monkeypatch):
    monkeypatch.setattr(finding, "LEAST_OPS", 30)


def rolled(function, *arguments, most_ops=100, **options):
    """Compare with NumPy, and return the program."""
    jitted = fs.jit(function, **options)
    check(function, *arguments, jitted=jitted, scale=1.0)
    program = jitted._recent[0]
    assert "scf.for" in program.stages["traced"]
    assert program.stages["traced"].count('"fusile.') <= most_ops
    return program


def loop_lines(program):
    return [re.sub(r" at \S+?:\d+", "", line) for line in program.explain().splitlines() if "rolled the loop" in line]


def copies_in_loops(program):
    return [kernel.inputs for kernel in program.kernels if kernel.ops == ("copy",) and kernel._within]


def heat(u, steps=21):
    for _ in range(steps):
        un = u.copy()
        u[1:-1, 1:-1] = un[1:-1, 1:-1] + 0.1 * (un[2:, 1:-1] + un[:-2, 1:-1] + un[1:-1, 2:] - 3 * un[1:-1, 1:-1])
        u[:, -1] = u[:, -2]


def test_a_stencil_on_an_argument_has_numpys_very_bits_and_copies_only_margins():
    u = sample((64, 66)) / 3
    expected = u.copy()
    program = rolled(lambda u: heat(u, 20), u)
    program(u)
    heat(expected, 20)
    assert u.tobytes() == expected.tobytes()
    assert loop_lines(program) == ["rolled the loop: 20 of 20 turns"]
    assert not copies_in_loops(program)


def test_turns_are_alike_though_each_makes_its_own_messages():
    def counts(x):
        return sum(np.histogram(x / (k + 1), 4, (0, 1))[0] for k in range(9))

    rolled(counts, sample(20), most_ops=200)


def test_the_rows_of_apply_along_axis_are_turns():
    rolled(lambda x: np.apply_along_axis(lambda row: row[::-1] * row.sum(), 1, x), sample((4, 5, 10)))


def test_sizes_may_be_symbolic(target):
    jitted = fs.jit(lambda u: heat(u, 9), dynamic={"u": {0: "N"}})
    for rows in (7, 3, 2):
        check(jitted.__wrapped__, sample((rows, 5)), jitted=jitted, scale=1.0)
    assert "scf.for" in jitted._recent[-1].stages["traced"]


def swapped(u, v):
    for _ in range(24):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u


def leapfrog(u, old):
    for n in range(24):
        new = np.zeros_like(u)
        new[1:-1] = 2 * u[1:-1] - old[1:-1] + 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        new[n + 1] += 1 / (n + 1)
        old, u = u, new
    return u, old


def periodic(u, v):
    for _ in range(24):
        u = 0.5 * (np.roll(u, 1) + np.roll(u, -1)) + v
    return u


@pytest.mark.parametrize("function", [swapped, leapfrog, periodic])
def test_arrays_that_take_turns_are_not_copied(function):
    assert not copies_in_loops(rolled(function, sample(600), sample(600, seed=1)))


def test_turns_that_are_left_over_from_joining_them_still_run(target):
    def filtered(u, rows):
        for n in range(11):
            u = np.roll(u, 1) + rows[n]
            rows[n + 1, n:] = u[n:]
        return u

    rolled(filtered, sample(300), sample((12, 300)))


def test_turns_that_work_element_by_element_are_fused_a_few_at_a_time():
    def iterate(x, c):
        for k in range(47):
            x = x * c + k
        return x

    program = rolled(iterate, sample(10_000), sample(10_000) / 8, most_ops=300)
    assert max(kernel.ops.count("multiply") for kernel in program.kernels if kernel._within) > 4


def test_arithmetic_on_python_numbers_is_one_argument_and_is_replayed(target):
    def forced(y, dt, end):
        t, times = 0.0, []
        while t < end:
            y = y + dt * (np.sin(3 * t) * math.cos(t) - y)
            t += dt
            times.append(t)
        return y, np.array(times)

    jitted = fs.jit(forced)
    for dt, end in [(0.125, 5.0), (0.25, 10.0), (0.125, 4.0)]:
        check(forced, sample(3, np.float32), dt, end, jitted=jitted, scale=1.0)
    assert programs(jitted) == 2
    assert len(jitted._recent[0]._expressions) < 10


def test_a_branch_on_the_counter_and_snapshots_make_a_loop_in_a_loop():
    def simulate(u):
        frames = [u.copy()]
        for step in range(1, 101):
            u[1:] -= 0.5 * u[:-1]
            if step % 10 == 0:
                frames.append(u.copy())
            if step % 10 == 9:
                u *= 0.25
        return np.array(frames), sum(frames)

    rolled(simulate, sample(6), most_ops=150)


def test_snapshots_take_only_their_own_memory():
    def simulate(u):
        frames = []
        for step in range(100):
            u = np.roll(u, 1) + 1
            frames += [u] * (step % 10 == 9)
        return np.stack(frames, axis=1)

    assert "tensor<100x" not in rolled(simulate, sample(7)).stages["traced"]


@pytest.mark.parametrize("every", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_what_unlike_turns_keep_is_joined_in_order(every):
    def simulate(u):
        states, ends = [], []
        for step in range(10 * every):
            u = u[::-1] - 1 if step % every == 0 else u * 0.5 + step
            states.append(u + 1)
            ends.append((u[0], u[-1]))
        return np.stack(states, axis=1), np.concatenate(states), np.array(ends)

    rolled(simulate, sample(3), most_ops=350)


def test_turns_that_read_earlier_turns_out_of_order():
    def wander(x):
        made = []
        for back in [None, None, 1, 0, *range(1, 40)]:
            made.append(np.sort((x if back is None else made[back]) * 3 + 1) % 17)
        return made[-1], made[-2], made[-3]

    check(wander, np.arange(9))


def test_a_recurrence_and_a_later_loop_over_its_list():
    def solve(a, b, d):
        factors, x = [d[0] / b[0]], np.zeros(len(d))
        for i in range(1, len(d)):
            factors.append((d[i] - a[i] * factors[-1]) / b[i])
        for i in reversed(range(len(d) - 1)):
            x[i] = factors[i] - a[i] * x[i + 1]
        return x

    rolled(solve, sample(30), sample(30, seed=1) + 9, sample(30, seed=2))


def substitute(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def eliminate(a, b):
    n = len(b)
    for k in range(n - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def repel(a, b):
    forces = np.zeros_like(a)
    for i in range(len(b) - 1):
        d = a[i + 1 :] - a[i]
        pull = d / (d * d).sum(axis=1, keepdims=True)
        forces[i] += pull.sum(axis=0)
        forces[i + 1 :] -= pull
    return forces


def factorise(a, b):
    for i in range(len(b)):
        for j in range(i):
            a[i, j] -= np.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]


@pytest.mark.parametrize("function", [substitute, eliminate, repel])
def test_slices_may_change_length(function, target):
    program = rolled(function, sample((12, 12)) + 40 * np.eye(12), sample(12), most_ops=220)
    assert not copies_in_loops(program)


def test_an_inner_loop_may_change_its_count(target):
    assert not copies_in_loops(rolled(factorise, sample((12, 12)) + 40 * np.eye(12), sample(12), most_ops=220))


def test_a_run_time_integer_may_bound_the_slices():
    def shift(x, n):
        for k in range(n - 1):
            x[k + 1 : n] += x[k] / 4

    rolled(shift, sample(20), 16)


def test_complex_arrays_and_tables_made_on_each_turn():
    def rotate(z):
        for k in range(12):
            z[k:] *= np.exp(0.1j * k)
            z[:2] += np.array([k * k, 1j])

    rolled(rotate, sample(16, np.complex128))


def test_an_index_is_checked_on_every_turn(target):
    def walk(x, path):
        total = 0.0
        for i in path:
            total = total * 0.5 + x[i]
        return total

    program = rolled(walk, sample(5), np.arange(12) % 5)
    path = np.arange(12) % 5
    path[9] = 77
    assert "index 77 is out of bounds" in refusal(program, sample(5), path, kind=IndexError, line="x[i]")


def test_compiled_control_flow_and_derivatives_inside_a_loop():
    def descend(w):
        for step in range(12):
            w = w - 0.1 / (1 + step) * fs.grad(lambda w: (np.sin(w) * w).sum())(w)
            w = fs.cond(w.sum() > 0, lambda w: fs.fori_loop(0, 3, lambda i, w: w * 0.5, w), lambda w: w + 1, w)
        return w

    jitted = fs.jit(descend)
    with fs.eager():
        expected = descend(sample(4))
    np.testing.assert_allclose(jitted(sample(4)), expected, rtol=1e-12)
    assert loop_lines(jitted._recent[0]) == ["rolled the loop: 12 of 12 turns"]


def test_bodies_that_differ_are_not_taken_for_one():
    def scale(x):
        for step in range(10):
            x = fs.fori_loop(0, 2, lambda i, x, step=step: x * 0.5 + step, x * 3 - 1)
        return x

    with fs.eager():
        expected = scale(sample(4))
    np.testing.assert_array_equal(fs.jit(scale)(sample(4)), expected)


def test_a_loop_inside_transforms():
    def loss(u):
        u, history = u * 1, []
        for n in range(12):
            u[1:-1] += 0.1 * np.sin(u[2:] - u[:-2])
            u[n % 5] *= 1 + 0.01 * n
            history.append(u[n * n % 6])
        return (u * u).sum() + np.array(history).sum()

    rows = sample((2, 6))
    slopes = [[(loss(u + h) - loss(u - h)) / 2e-6 for h in 1e-6 * np.eye(6)] for u in rows]
    jitted = fs.jit(fs.vmap(fs.grad(loss)))
    np.testing.assert_allclose(jitted(rows), slopes, atol=1e-6)
    assert loop_lines(jitted._recent[0]) == ["rolled the loop: 12 of 12 turns"]
    with fs.eager():
        np.testing.assert_allclose(fs.grad(loss)(rows[0]), slopes[0], atol=1e-6)


def test_slices_may_change_length_inside_a_compiled_loop():
    def smooth(x):
        for k in range(10):
            x[k + 1 :] += x[k] / 4
        return x

    jitted = fs.jit(lambda x: fs.fori_loop(0, 2, lambda _, x: smooth(x), x))
    np.testing.assert_array_equal(jitted(sample(12)), smooth(smooth(sample(12))))
    assert loop_lines(jitted._recent[0]) == ["rolled the loop: 10 of 10 turns"]


def test_a_function_with_a_derivative_of_its_own_inside_a_differentiated_loop():
    def loss(u):
        for _ in range(8):
            u = np.linalg.solve(np.array([[2.0, 1.0], [0.0, 1.0]]), u)
        return u.sum()

    program = fs.jit(fs.grad(loss)).compile(sample(2))
    np.testing.assert_allclose(program(sample(2)), [loss(unit) for unit in np.eye(2)], atol=1e-12)
    assert loop_lines(program) == ["rolled the loop: 8 of 8 turns"]


def test_a_counter_survives_as_text_through_the_stages():
    arguments = sample((12, 12)) + 40 * np.eye(12), sample(12)
    program = fs.jit(substitute).compile(*arguments)
    for stage in ("traced", "optimized", "fused"):
        assert 'fusile.counter = "_turn0"' in program.stages[stage]
        np.testing.assert_allclose(program._interpret(arguments, {}, stage=stage), substitute(*arguments), atol=1e-14)


def test_short_loops_and_layers_stay_unrolled_and_explain_says_why():
    def network(x, weights):
        for _ in range(finding.LEAST_TURNS - 1):
            x = np.tanh(x * 2 + 1) - x
        for w in weights:
            x = np.tanh(x * w + 1)
        return x

    program = fs.jit(network).compile(sample(4), [sample(4, seed=seed) for seed in range(12)])
    assert len(program.kernels) == 1
    (line,) = loop_lines(program)
    assert line.startswith("not rolled the loop, of 12 turns: its turns read different arrays")


def test_the_limit_counts_what_is_left_after_rolling(monkeypatch):
    monkeypatch.setattr(budget, "OP_LIMIT", 100)

    def grow(x):
        for _ in range(200):
            x = np.concatenate([x, x[-1:] * 2])
        return x

    rolled(lambda u: heat(u, 50), sample((4, 4)))
    assert "changes its shape" in refusal(fs.jit(grow), sample(2), line="range(200)")


def test_a_loop_that_would_never_end_is_refused(monkeypatch):
    monkeypatch.setattr(budget, "OP_LIMIT", 500)

    def far_too_long(x):
        for _ in range(10**9):
            x = np.sin(x)

    def stops_early(x):
        for step in range(10**9):
            if step == 700:
                break
            x = x + 1
        return x

    def runaway(x):
        while x.ndim:
            pass

    assert "would pass the limit" in refusal(fs.jit(far_too_long), sample(2), line="range(10**9)")
    rolled(stops_early, sample(2))
    monkeypatch.setattr(budget, "ENDLESS", [(100, 100)])
    assert "no end in sight" in refusal(fs.jit(stops_early), sample(2), line="range(10**9)")
    monkeypatch.setattr(budget, "ITERATION_LIMIT", 5000)
    assert "5,000 turns" in refusal(fs.jit(runaway), sample(2), line="while x.ndim")


def check_random_program(seed, compiles):
    source, function, arguments = random_loops.program(seed)
    jitted = fs.jit(function)
    run = jitted if compiles else lambda *given: jitted._interpret(given, {})
    with np.errstate(over="ignore"):
        check(function, *clone(arguments), jitted=run, layout=False, label=source)


@pytest.mark.parametrize("seed", range(3))
def test_random_loops(seed):
    check_random_program(seed, compiles=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_random_loops_compiled(seed):
    check_random_program(seed, compiles=True)
