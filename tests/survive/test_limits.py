"""What docs/limits.md promises works, and what is past it is refused."""

import functools
import operator
import random
import string
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile.frontend import limits
from fusile.frontend.rolling import budget
from fusile.passes.tiling import limit
from tests.frontend.calling import agrees, refusal
from tests.survive.processes import in_child

X = np.arange(4.0)


def nested(depth, inner, wrap=lambda inner: [inner]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def of_rank(rank):
    return np.arange(48.0).reshape(2, *[1] * (rank - 4), 6, 2, 2)


def test_the_page_gives_the_limits_that_hold():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8")
    held = limits.MOST_AXES, limits.MOST_ARGUMENTS, limits.MOST_SIZE_STEPS, limit.MOST_KERNELS
    assert all(
        f"| {number:,} " in page for number in (*held, budget.OP_LIMIT, budget.TRACE_LIMIT, budget.ITERATION_LIMIT)
    )


@pytest.mark.parametrize("rank", [pytest.param(32, marks=pytest.mark.slow), 64])
def test_the_highest_rank(target, rank):
    def work(x):
        return x.T * 2, x.sum(-3), x.argmax(0), x[::-1].cumsum(-1), x @ x, np.tensordot(x, x[(0,) * (rank - 2)], 1)

    agrees(fs.jit(work), of_rank(rank))


@pytest.mark.slow
def test_more_functions_at_the_highest_rank():
    def work(x, at):
        x[at] += 1
        joined = np.concatenate([x, x], -1), np.repeat(x, 2, 0), np.roll(x, 1, -3), np.diff(x), np.tril(x)
        return *joined, x.var(-1), np.where(x > 9, x, 0), np.take(x, at, -1), np.pad(x[..., :1], 0), np.vecdot(x, x)

    agrees(fs.jit(work), of_rank(64), np.array([1, 0]))
    x = of_rank(64)
    assert np.array_equal(fs.grad(lambda x: (x @ x).sum())(x), np.ones((2, 2)) @ x.mT + x.mT @ np.ones((2, 2)))
    assert np.array_equal(nested(49, lambda x: x @ x, fs.vmap)(of_rank(51)), of_rank(51) @ of_rank(51))
    with pytest.raises(fs.Error, match="at most 52 axes"):
        nested(50, lambda x: x @ x, fs.vmap)(of_rank(52))


def test_one_axis_too_many():
    x = of_rank(64)
    assert "65 axes" in refusal(fs.jit(lambda x: x[None].sum()), x, kind=IndexError, line="x[None]")
    assert "65 axes" in refusal(fs.jit(lambda x: x.reshape(1, *x.shape)), x, kind=ValueError)
    assert "65 axes" in refusal(fs.vmap(lambda x: x[None]), x, kind=ValueError)
    assert "65 axes" in refusal(fs.Spec, [1] * 65, "float32", kind=ValueError)


def test_every_label_of_einsum():
    subscripts = f"{string.ascii_letters[:30]},{string.ascii_letters[22:]}->aZ"
    a, b = X.reshape(2, *[1] * 28, 2), X.reshape(*[1] * 7, 2, *[1] * 21, 2)
    agrees(fs.jit(lambda a, b: np.einsum(subscripts, a, b)), a, b)
    empty = np.ones((0,) * 27)
    assert "53 axes" in refusal(fs.jit(lambda x: np.tensordot(x, x, 1)), empty, line="tensordot")


@pytest.mark.parametrize("count", [300, pytest.param(40_000, marks=pytest.mark.slow)])
def test_a_long_chain_of_operations(count):
    steps = random.Random(0).choices([np.add, np.subtract, np.bitwise_xor], k=count)

    def chain(a, b):
        for step in steps:
            a, b = step(a, b), a
        return a

    agrees(fs.jit(chain), np.arange(4), np.arange(4) + 7)


@pytest.mark.parametrize("count", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_many_arguments_and_results(count):
    def work(*arrays):
        for x in arrays[::2]:
            x += 1
        return functools.reduce(operator.add, arrays), [x * 2 for x in arrays]

    agrees(fs.jit(work), *(X + n for n in range(count)))


def test_too_many_arguments(monkeypatch):
    monkeypatch.setattr(limits, "MOST_ARGUMENTS", 3)
    assert fs.jit(sum)([X] * 3).tolist() == (3 * X).tolist()
    assert "stack those" in refusal(fs.jit(sum), [X + n for n in range(4)])


def test_too_many_different_kernels(monkeypatch):
    def growing(x):
        return [x[:n].cumsum() for n in range(2, 12)]

    monkeypatch.setattr(limit, "MOST_KERNELS", 8)
    assert "10 different kernels" in refusal(fs.jit(growing), np.arange(12.0), line="cumsum")
    agrees(fs.jit(lambda x: [x[n : n + 3].cumsum() for n in range(10)]), np.arange(12.0))


def test_a_size_that_doubles_in_length():
    def thinned(x):
        return nested(40, x, lambda x: np.concatenate([x[::2], x[1::3]]))

    assert "fixed size" in refusal(fs.jit(thinned).compile, fs.Spec("N", "float32"), line="x[1::3]")


def recurse(x, depth):
    return x if depth == 0 else recurse(x, depth - 1)


def scanned(body):
    return lambda x: fs.scan(lambda carry, _: (body(carry), None), x, None, length=1)[0]


CONTROL = {
    "scan": scanned,
    "fori_loop": lambda body: lambda x: fs.fori_loop(0, (x[0] >= 0).astype(int), lambda _, x: body(x), x),
    "while_loop": lambda body: lambda x: fs.while_loop(lambda x: x[0] < 1, body, x),
    "cond": lambda body: lambda x: fs.cond(x[0] >= 0, body, lambda x: x, x),
}


@pytest.mark.parametrize(
    "name, depth", [("scan", 50), *(pytest.param(name, 100, marks=pytest.mark.slow) for name in CONTROL)]
)
def test_deep_control_flow(target, name, depth):
    usual = sys.getrecursionlimit()
    program = fs.jit(nested(depth, lambda x: x + 1, CONTROL[name])).compile(X)
    assert program(X).tolist() == [1, 2, 3, 4] and sys.getrecursionlimit() == usual
    assert depth == 50 or program.kernels


def test_deep_calls_and_containers():
    assert fs.jit(lambda x: recurse(x, 1000) + 1)(X).tolist() == [1, 2, 3, 4]
    deep = fs.jit(lambda tree: fs.tree.map(lambda x: x + 1, tree))(nested(200, X))
    assert nested(200, deep, lambda outer: outer[0]).tolist() == [1, 2, 3, 4]
    assert len(fs.tree.leaves(deep)) == 1


def refuses_what_is_too_deep():
    assert "too deeply" in refusal(fs.jit(recurse, static=1), X, -1, kind=RecursionError, line="recurse(x, depth - 1)")
    return True


def test_calls_and_containers_that_are_too_deep():
    assert refuses_what_is_too_deep()
    assert "too deeply" in refusal(fs.jit(lambda x: nested(5000, x)), X, kind=RecursionError)
    assert "too deeply" in refusal(fs.jit(lambda tree: tree), nested(5000, X), kind=RecursionError)
    assert "nest" in refusal(fs.tree.leaves, nested(5000, X), kind=RecursionError)


def test_endless_recursion_does_not_run_off_the_machine_stack():
    def scenario():
        threading.stack_size(2 << 20)
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(refuses_what_is_too_deep).result()
        sys.setrecursionlimit(10**6)
        assert refuses_what_is_too_deep()

    in_child(scenario)
