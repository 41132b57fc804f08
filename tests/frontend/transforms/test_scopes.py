"""What a body may do to the things around it, and how a transform is called."""

import functools
import io
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs
from fusile.frontend.transforms import transformed
from tests.backends.triton.simulated import VENDORS, simulated
from tests.frontend.calling import programs, refusal
from tests.oracle import assert_same

X = np.arange(1.0, 5.0)
LAST = None


def loop(action):
    return fs.fori_loop(0, 3, lambda i, c: (action(c), c)[1], X)


def test_a_value_that_escapes_names_its_transform():
    def leaky(x):
        seen = []
        fs.grad(lambda v: (seen.append(v * 2), v.sum())[1])(x)
        return seen[0] + 1

    message = refusal(fs.jit(leaky), X, line="seen[0] + 1")
    assert f"escaped from the function given to fs.grad at {__file__}:{leaky.__code__.co_firstlineno + 2}" in message

    def keeps(v):
        global LAST
        LAST = v
        return v.sum()

    assert "escaped" in refusal(fs.grad(keeps), X)
    assert LAST is None


def test_what_a_body_reads_first_is_good_afterwards():
    table, polynomial = X * 2, np.polynomial.Polynomial([1.0, 2, 3, 4])

    def function(x, rate):
        view = x[::-1]

        def term():
            return view * table * rate * len(x) + polynomial.coef

        return fs.fori_loop(0, 2, lambda i, c: c + term(), x) + term()

    expected = X + 3 * (X[::-1] * table * 0.5 * 4 + polynomial.coef)
    assert_same(fs.jit(function, dynamic={"x": {0: "N"}})(X, 0.5), expected)


def test_known_values_stay_known():
    def function(x):
        counts = np.arange(4)

        def body(i, c):
            inverse = np.linalg.inv(np.diag(counts + 1.0))
            inverse[0, 0] = i
            return c + inverse.sum() + x[: counts[2] + 1].sum()

        return fs.fori_loop(0, 2, body, x)

    assert_same(fs.jit(function)(X), X + 1 + 2 * (1 / 2 + 1 / 3 + 1 / 4 + 6))


def test_a_write_to_an_outer_array_is_refused():
    def local(x):
        out = np.zeros(4)
        return loop(lambda c: np.add(c, x, out=out[:]))

    captured = np.zeros(4)
    assert "fs.fori_loop at" in refusal(fs.jit(local), X, line="out=out")
    assert "writes to an array from outside" in refusal(loop, lambda c: captured.fill(1), line="fill")
    assert not captured.any()


def _nonlocal_count():
    count = 0

    def add(_):
        nonlocal count
        count += 1

    loop(add)
    return count


def _with(make, action):
    def function():
        state = make()
        return loop(lambda c: action(state, c))

    return function


@pytest.mark.parametrize(
    "function",
    [
        _nonlocal_count,
        _with(list, lambda items, c: items.append(c)),
        _with(lambda: {"a": [0]}, lambda items, c: items["a"].pop()),
        _with(set, lambda items, c: items.add(1)),
        _with(SimpleNamespace, lambda box, c: setattr(box, "n", 1)),
        _with(itertools.count, lambda numbers, c: next(numbers)),
    ],
)
def test_a_loop_cannot_change_local_state(function):
    assert "traced once" in refusal(fs.jit(function), line="fs.fori_loop")


def test_a_loop_or_branch_cannot_change_captured_state():
    box, items, table = SimpleNamespace(n=0, flag=False), [1, 2], {}

    def used(_):
        box.n += 1
        return X * box.n

    assert "`box.n`" in refusal(fs.cond, False, used, lambda _: X, 0)
    assert "`box.flag`" in refusal(loop, lambda c: setattr(box, "flag", True))
    assert "`items`" in refusal(loop, lambda c: items.pop())
    assert "`items`" in refusal(loop, lambda c: items.append(len(items)))
    assert "escaped" in refusal(loop, lambda c: items.append(c))
    assert "`table" in refusal(loop, lambda c: table.update(a=1))
    assert (vars(box), items, table) == ({"n": 0, "flag": False}, [1, 2], {})


def test_stores_around_a_loop_are_replayed():
    box, items = SimpleNamespace(), [1.0]

    @fs.jit
    def function(x):
        items.append(2.0)
        box.before = x + 1
        box.after = fs.fori_loop(0, 2, lambda i, c: c + box.before * sum(items), x)

    function(X)
    assert_same((box.after, items), (X + 6 * (X + 1), [1.0, 2.0]))


def test_a_repeated_call_traces_once_and_never_goes_stale():
    traces, count, settings = [], 0, {"gain": np.ones(()), "power": 2}

    def step(c, v):
        nonlocal count
        count += 1
        return c + v ** settings["power"] * settings["gain"], None

    def loss(x):
        traces.append("loss")
        return fs.scan(step, np.float64(0), x)[0]

    for gain in (1.0, 2.0, 3.0):
        settings["gain"] = np.array(gain)
        assert fs.scan(step, np.float64(0), X)[0] == 30 * gain
        assert_same(fs.grad(loss)(X), 2 * X * gain)
        assert_same(fs.jvp(fs.grad(loss), (X,), (X,))[1], 2 * X * gain)
        if gain == 1:
            first = count, len(traces)
    assert (count, len(traces)) == first
    settings["power"] = 3
    assert_same(fs.grad(loss)(X), 9 * X**2)


def test_equal_lists_that_are_bound_to_a_function_stay_apart():
    def noting(notes, x):
        notes.append(len(notes))
        return x.sum()

    first, second = [], []
    for notes in (first, second):
        fs.grad(functools.partial(noting, notes))(X)
        assert notes.pop() == 0


def test_methods_of_many_instances_share_a_program():
    traces = []

    class Adder:
        def __init__(self, amounts):
            self.amounts = amounts

        def step(self, i, total):
            traces.append(1)
            return total + self.amounts[i]

    assert [fs.fori_loop(0, 4, Adder(X * n).step, X[0]) for n in range(3)] == [1, 11, 21]
    assert len(traces) == 1


def test_few_functions_are_kept():
    for _ in range(transformed._MOST_KEPT + 1):
        transformed._kept((object(),), object)
    assert len(transformed._KEPT) == transformed._MOST_KEPT


def cube(x, power=3):
    return (x**power).sum()


def test_a_transform_keeps_parameters_and_pickles():
    jitted = fs.jit(fs.grad(cube), static="power", dynamic={"x": {0: "N"}})
    for x in (X, X[:3]):
        assert_same(jitted(x, 2), 2 * x)
    assert programs(jitted) == 1
    assert_same(pickle.loads(pickle.dumps(fs.grad(cube)))(X), 3 * X**2)


def test_a_transform_takes_the_target_of_what_it_wraps():
    gradient = fs.grad(fs.jit(cube, target="triton-interpreter"))
    assert_same(gradient(X), 3 * X**2)
    assert "triton" in gradient._jitted._programs[0].stages


def test_an_eager_transform_shows_values_and_compiles_nothing(capsys, monkeypatch):
    def function(x, rate):
        total = fs.fori_loop(0, 2, lambda i, c: c * x, x).sum()
        print(x * rate, f"{total:.1f}", repr(x[0]))
        return total * rate if total > 0 else -total

    monkeypatch.setattr(fs.Program, "_compiler", None)
    with fs.eager():
        assert_same(fs.grad(function)(X, 2.0), 6 * X**2)
        assert_same(fs.grad(function)(-X, 2.0), -3 * X**2)
        assert_same(fs.grad(lambda x: x.sum() * float(x[0]))(X), np.array([11.0, 1, 1, 1]))
        assert "fs.cond" in refusal(fs.grad(lambda x: fs.fori_loop(0, 2, lambda i, c: c if c > 0 else -c, x)), 1.0)
    assert capsys.readouterr().out.splitlines() == [
        "[2. 4. 6. 8.] 100.0 traced np.float64(1.0)",
        "[-2. -4. -6. -8.] -100.0 traced np.float64(-1.0)",
    ]


def test_a_breakpoint_in_an_eager_transform_sees_values(capsys, monkeypatch):
    def function(x):
        doubled = x * 2
        breakpoint()
        return doubled.sum()

    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)  # pdb would keep Ctrl-C for itself.
    monkeypatch.setattr("sys.stdin", io.StringIO("p doubled + 1\ncontinue\n"))
    with fs.eager():
        assert_same(fs.grad(function)(X), np.full(4, 2.0))
    assert "traced array([3., 5., 7., 9.])" in capsys.readouterr().out


@pytest.mark.parametrize("eager", ["0", "1"])
def test_device_arrays_choose_the_target(eager, monkeypatch):
    def step(total, v):
        return total + v, total

    pytest.importorskip("triton")
    monkeypatch.setenv("FUSILE_EAGER", eager)
    with simulated(VENDORS[0], compiles=False) as gpu:
        x, gradient = fs.to_device(X, gpu.vendor), fs.grad(lambda x: fs.scan(step, 0.0, x)[1].sum())
        found = gradient(x), fs.scan(step, 0.0, x)[1]
        assert {type(array) for array in found} == {fs.DeviceArray}
        assert_same(list(map(np.asarray, found)), [4 - X, X.cumsum() - X])
        assert_same(gradient(X), 4 - X)
