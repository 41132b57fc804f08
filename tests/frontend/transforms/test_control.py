"""Loops and branches give what the obvious Python gives on NumPy, compiled and in eager mode."""

import contextlib
import math
from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import programs, refusal
from tests.oracle import assert_same, sample

X, M = sample(6, np.float32, 1), sample((6, 4), np.float32, 2)
Pair = namedtuple("Pair", "a b")


@dataclass
class State:
    x: np.ndarray
    rate: float = 0.5


def _fori_loop(lower, upper, body, val):
    for i in range(lower, upper):
        val = body(i, val)
    return val


def _while_loop(holds, body, val):
    while holds(val):
        val = body(val)
    return val


def _scan(f, carry, xs=None, length=None, reverse=False):
    ys = {}
    for n in range(length or len(fs.tree.leaves(xs)[0]))[:: -1 if reverse else 1]:
        carry, ys[n] = f(carry, fs.tree.map(lambda x, n=n: x[n], xs))
    stack = lambda *rows: np.array(rows, np.result_type(*rows))  # noqa: E731
    return carry, fs.tree.map(stack, *(ys[n] for n in sorted(ys)))


PYTHON = SimpleNamespace(
    fori_loop=_fori_loop,
    while_loop=_while_loop,
    scan=_scan,
    cond=lambda pred, yes, no, *operands: (yes if pred else no)(*operands),
)


def scans(lax, x, m):
    def cell(state, row):
        new = State(np.tanh(state.x * state.rate + row["m"]) * row["x"], state.rate)
        return new, Pair(new.x.sum(), None)

    last, sums = lax.scan(cell, State(m[0]), {"x": x, "m": m}, reverse=True)
    return [
        lax.scan(lambda c, v: (c + v, c), 0.0, x),
        lax.scan(lambda c, v: ((c[0] + v, c[0]), c[1]), (0, 0), x),
        lax.scan(lambda c, _: (c * 2, (c, x)), x, length=3),
        lax.scan(lambda c, row: (lax.scan(lambda d, v: (d * 0.5 + v, None), c, row)[0], row[::-1]), x[0], m),
        (last.x, tuple(sums)),
    ]


def counted(lax, x, m):
    def smooth(i, u):
        u[i] = u[i - 1] * 0.5 + i * 0.1
        return u

    def blocks(i, u):
        u[2 * i : 2 * (i + 1), 1:3] += m[i : i + 4 : 2, i : i + 2]
        return u

    return [
        lax.fori_loop(1, len(x), smooth, x.copy()),
        lax.fori_loop(0, 3, blocks, m.copy()),
        lax.fori_loop(4, 2, smooth, x.copy()),
        lax.fori_loop(-2, 3, lambda i, c: c + x[i], 0),
        lax.fori_loop(np.argmin(x) % 2, np.argmax(x) + 2, lambda i, c: c + i * x, x),
        lax.fori_loop(0, 4, lambda i, c: lax.fori_loop(0, i, lambda j, d: d + m[i, j], c), 0.0),
        lax.fori_loop(0, 4, lambda i, c: c + i / 2, 0) * x,
        lax.fori_loop(0, 4, lambda i, c: 1.5, x[0]) * x,
    ]


def branches(lax, x, m):
    def collatz(c):
        return lax.cond(c[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, c[0]), c[1] + 1

    def cleared(v):
        v[:2] = 0
        return {"a": v, "b": 1}

    return [
        np.array(lax.while_loop(lambda c: c[0] != 1, collatz, (np.argmax(x) + 7, 0))),
        lax.while_loop(lambda v: abs(v).max() > 0.1, lambda v: v / 2, m),
        lax.while_loop(lambda v: False, lambda v: v / 2, m),
        lax.cond(x[0] < 99, cleared, lambda v: {"b": 2, "a": -v}, x.copy())["a"],
        lax.cond(x[0] > 99, lambda: x[1], lambda: 0.5) * x,
        lax.cond(x[0] > 99, lambda: x[np.argmax(x) + 99], lambda: x[0]),
    ]


@pytest.mark.parametrize("function", [scans, counted, branches])
def test_compiled_as_in_python(function, target):
    x, m = X.copy(), M.copy()
    assert_same(fs.jit(lambda x, m: function(fs, x, m))(x, m), function(PYTHON, X, M), scale=4)
    assert_same((x, m), (X, M))


@pytest.mark.parametrize("function", [scans, counted, branches])
def test_eager_as_in_python(function):
    with fs.eager():
        assert_same(function(fs, X, M), function(PYTHON, X, M), scale=4)


@pytest.fixture(params=[contextlib.nullcontext, fs.eager], ids=["compiled", "eager"])
def either_mode(request):
    with request.param():
        yield


def test_the_index_promotes_as_an_int_does():
    small = np.arange(6, dtype=np.int8)

    def mixed(i, x, k):
        return [
            *(x + i * 0.1, x * 0.9**i, x**i, x / (i + 1) ** -1, x + np.sin(i), x + math.sqrt(i), x * float(i)),
            *(k + i, k + (i > 1) + (i > 2), k * -(i > 0), k < i * 100, k + min(i, 2), k + int(i / 2), k + abs(-i)),
            *(np.where(x > 0, x, i), np.clip(k, 1 - i * 100, i * 100), np.maximum(x, i), np.full(2, i, np.uint8)),
            *(x + np.float64(i), x + np.asarray(i), np.float32(2) * i, k + divmod(i, 2)[1], np.array([i, 0.5])),
        ]

    def loop(lax, x, k):
        return lax.fori_loop(0, 4, lambda i, _: mixed(i, x, k), [np.zeros_like(v)[()] for v in mixed(1, x, k)])

    assert_same(fs.jit(lambda x, k: loop(fs, x, k))(X, small), loop(PYTHON, X, small), scale=1)


def test_an_index_that_does_not_fit_is_an_error():
    add = fs.jit(lambda n, k: fs.fori_loop(0, n, lambda i, c: c + i, k))
    assert add(128, np.int8(0)).dtype == np.int8
    assert "128 out of bounds for int8" in refusal(add, 129, np.int8(0), kind=OverflowError, line="c + i")
    total = fs.jit(lambda n, x: fs.fori_loop(0, n, lambda i, c: c + x[i] + x[i : i + 2].sum(), 0.0))
    assert total(5, X) == X[:5].sum() * 2 + X[1:].sum()
    assert "starts at 5" in refusal(total, 6, X, kind=IndexError, line="x[i : i + 2]")
    assert "np.where" in refusal(fs.fori_loop, 0, 3, lambda i, c: X[:i], X, line="X[:i]")


def test_a_new_count_or_size_compiles_nothing():
    repeat = fs.jit(lambda n, x: fs.fori_loop(0, n, lambda i, c: c + x * i, x))
    for n in (3, 0, 1, 1000):
        assert_same(repeat(n, X), X + X * (n * (n - 1) // 2))
    assert programs(repeat) == 1
    program = fs.jit(lambda m: fs.scan(lambda c, row: (c + row, c), np.zeros_like(m.sum(0)), m)).compile(
        fs.Spec(("T", "D"), "float32")
    )
    for m in (M, M[:1], M[:0], M[:, :0]):
        assert_same(program(m.copy()), (m.sum(0), m.cumsum(0) - m))


def test_inputs_are_never_written(either_mode):
    def step(carry, row):
        carry += row
        row[:] = 1
        return carry, carry

    def clear(v):
        v[:] = 0
        return v

    first, m = M[0].copy(), M.copy()
    assert_same(fs.scan(step, first, m)[1], M[0] + M.cumsum(0))
    assert not fs.cond(True, clear, clear, m).any()
    assert not np.shares_memory(fs.fori_loop(0, 0, lambda i, v: v, m), m)
    assert_same((first, m), (M[0], M))
    assert_same(fs.scan(step, first, m[:0]), (first, m[:0]))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: fs.cond(X > 0, np.sin, np.cos, X), TypeError, "`pred` must be a scalar, not bool[6]"),
        (lambda: fs.cond(True, lambda: {"a": X}, lambda: {"a": M}), TypeError, "`false_fun()['a']` is float32[6,4]"),
        (lambda: fs.cond(False, lambda: (X, X), lambda: [X, X]), TypeError, "`true_fun()` is a tuple of 2"),
        (lambda: fs.cond(True, X, X), TypeError, "`true_fun` is a ndarray, not a function"),
        (lambda: fs.while_loop(lambda v: v > 0, np.sin, X), TypeError, "`cond_fun()` must be a scalar"),
        (lambda: fs.while_loop(lambda v: None, np.sin, X), TypeError, "`cond_fun()` must be a scalar"),
        (lambda: fs.while_loop(lambda v: True, lambda v: [v[0][1:]], [X]), TypeError, "`init_val[0]` is float32[6]"),
        (lambda: fs.fori_loop(0, 2, lambda i, v: None, X), TypeError, "`body_fun()` is the constant None"),
        (lambda: fs.fori_loop(0, 2.0, lambda i, v: v, X), TypeError, "`upper` must be an integer"),
        (lambda: fs.fori_loop(0, 2, lambda i, v: v.astype(float), X), TypeError, "`body_fun()` is float64[6]"),
        (lambda: fs.fori_loop(0, 2, lambda i, v: np.int8(1), 0.5), TypeError, "`init_val` is a Python float"),
        (lambda: fs.fori_loop(0, 2, lambda i, s: State(s.x, 1.0), State(X)), TypeError, "`init_val.rate`"),
        (lambda: fs.scan(lambda c, v: (c, v), 0, (X, M.T)), ValueError, "`xs[1]` has the shape (4,6)"),
        (lambda: fs.scan(lambda c, v: (c, v), 0, X, 5), ValueError, "length=5"),
        (lambda: fs.scan(lambda c, v: (c, v), 0, [X, 1.0]), ValueError, "`xs[1]` has no axis"),
        (lambda: fs.scan(lambda c: (c, c), 0, X), TypeError, "fs.scan calls its function with 2 arguments"),
        (lambda: fs.fori_loop(0, 2, lambda v: v, X), TypeError, "fs.fori_loop calls its function with 2 arguments"),
        (lambda: fs.while_loop(lambda a, b: a, lambda v: v, X), TypeError, "with 1 argument, but that takes (a, b)"),
        (lambda: fs.cond(True, lambda: X, lambda: X, X), TypeError, "fs.cond calls its function with 1 argument"),
        (lambda: fs.grad(lambda a, b: a)(1.0), TypeError, "fs.grad calls its function with 1 argument"),
        (lambda: fs.vmap(lambda a, b: a)(X), TypeError, "fs.vmap calls its function with 1 argument"),
        (lambda: fs.scan(lambda c, v: (c, v), 0), ValueError, "no length"),
        (lambda: fs.scan(lambda c, v: (c, v), 0, length=-1), ValueError, "negative"),
        (lambda: fs.scan(lambda c, v: c + v, 0, X), TypeError, "must return a pair"),
        (lambda: fs.scan(lambda c, v: (c, v), {"s": {1}}, X), TypeError, "`init['s']` is a set"),
    ],
)
def test_bad_input(call, kind, words, either_mode):
    assert words in refusal(call, kind=kind, line="lambda: fs.")


def test_an_eager_branch_shows_values_and_the_other_is_silent(capsys):
    with fs.eager():
        fs.cond(X[0] < 99, lambda v: print("yes", v[0]), lambda v: print("no"), X)
    assert capsys.readouterr().out == f"yes {X[0]}\n"


def test_a_bool_in_the_carry_can_be_inverted(either_mode):
    assert fs.while_loop(lambda c: ~c[1], lambda c: (c[0] + 1, c[0] > 1), (0, False)) == (3, True)


def test_a_python_bool_is_not_inverted():
    assert "np.logical_not" in refusal(fs.fori_loop, 0, 2, lambda i, c: c & ~(i > 0), True, line="~(i > 0)")


def test_python_control_flow_points_here():
    assert "fs.cond" in refusal(fs.jit(lambda x: x if x[0] else -x), X)


def test_stop_gradient_changes_no_value():
    tree = {"x": X, "n": 2}
    assert_same(fs.stop_gradient(tree), tree)
    assert not np.shares_memory(fs.stop_gradient(tree)["x"], X)
    assert_same(fs.jit(fs.stop_gradient)(tree), tree)


def test_an_int_that_outgrows_64_bits_in_eager_mode_is_refused():
    with fs.eager(), pytest.raises(OverflowError, match="has 64 bits") as caught:
        fs.fori_loop(1, 25, lambda i, product: product * i, 1)
    assert isinstance(caught.value, fs.Error)


def test_branches_that_nest_too_deeply_are_refused():
    def chain(x, n=0):
        return x if n == 500 else fs.cond(x < n, lambda: x, lambda: chain(x, n + 1))

    assert "balanced tree" in refusal(fs.jit(chain), X[0], kind=RecursionError, line="fs.cond(x < n")


def test_a_python_predicate_guards_its_branch(either_mode):
    pick = fs.jit(lambda x, k: fs.cond(k < 6, lambda: x[k], lambda: -x[0]))
    divide = fs.jit(lambda x, k: fs.cond(k == 0, lambda: x, lambda: x * (1 / k)))
    for k in (9, 2, 0, 6, 4):
        assert_same((pick(X, k), divide(X, k)), (X[k] if k < 6 else -X[0], X * (1 / k) if k else X))
    with pytest.raises(IndexError):
        pick(X, -7)


def test_a_message_shows_the_values_of_the_call():
    pick = fs.jit(lambda x, k: fs.cond(x[0] > 99, lambda: x[k], lambda: x[0]))
    for k in (9, -9):
        assert f"index {k} is out of bounds for axis 0 with size 6" in refusal(pick, X, k, kind=IndexError)
    take = fs.jit(lambda x, i: x[i])
    for n in (2, 3, 4, 5):
        assert f"index 7 is out of bounds for axis 0 with size {n}" in refusal(take, X[:n], np.array([7]))


def test_a_loop_of_no_turns_has_the_types_of_its_body(either_mode):
    assert fs.fori_loop(0, 0, lambda i, c: c + X[i], 0.0).dtype == np.float32
    assert "types differ" in refusal(fs.fori_loop, 0, 0, lambda i, v: v[1:], X, kind=TypeError)
    assert "types differ" in refusal(fs.while_loop, lambda v: False, lambda v: v[1:], X, kind=TypeError)


def test_a_class_from_make_dataclass_is_like_any_other():
    Point = make_dataclass("Point", ["x"])
    twice = fs.jit(lambda p: fs.fori_loop(0, 2, lambda i, q: Point(q.x * 2), p))
    for x in (X, X + 1):
        assert type(found := twice(Point(x))) is Point
        assert_same(found.x, 4 * x)
    assert programs(twice) == 1
