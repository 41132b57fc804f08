import dataclasses
import pickle

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import assert_same, refusal
from tests.oracle import sample

X, W = sample((4, 3)), sample((3, 5), seed=1)


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    b: np.ndarray
    power: int = 2


def busy(x, w, at):
    y = np.sort(x @ w)
    y[at] += x.max()
    return {"picked": y[at], "rest": (np.cumsum(y), w.sum(), None, 1.5)}


def test_it_agrees_with_a_loop(target):
    at = np.array([0, 4, -1, 2])
    members = [busy(x, W, n) for x, n in zip(X, at)]
    expected = fs.tree.map(lambda *rows: np.stack(rows), *members)
    assert_same(fs.jit(fs.vmap(busy, (0, None, 0)))(X, W, at), expected)
    with fs.eager():
        assert_same(fs.vmap(busy, [-1, None, 0])(X.T, W, at), expected)


def test_prefixes_negative_axes_and_keywords():
    def f(layer, pair, *, scale):
        return {"y": (pair["x"] @ layer.w + layer.b) ** layer.power * scale, "shared": [pair["z"] * 2, layer.w]}

    layer, scale = Layer(W, sample((5, 4))), np.arange(4.0)
    mapped = fs.vmap(f, (Layer(None, -1), {"x": 0, "z": None}), {"y": -1, "shared": [None, 1]})
    expected = {"y": (W.T @ X.T + layer.b) ** 2 * scale, "shared": [X * 2, np.stack([W] * 4, 1)]}
    assert_same(mapped(layer, {"x": X, "z": X}, scale=scale), expected)


def test_what_is_not_mapped_stays_what_it_is():
    def f(x, axis, name, function):
        return function(x, axis=axis) if name == "reduce" else x

    cube = sample((2, 3, 4))
    for axis in (0, 1):
        assert_same(fs.vmap(f, (0, None, None, None))(cube, axis, "reduce", np.sum), cube.sum(axis + 1))
    assert fs.vmap(lambda x, k: x * k, (0, None))(X.astype(np.float32), 0.5).dtype == np.float32


def test_nesting_and_closures():
    distances = fs.vmap(lambda a: fs.vmap(lambda b: np.abs(a - b).sum(), 1)(W))
    assert_same(distances(X), np.abs(X[:, :, None] - W).sum(1))


def test_it_never_writes_to_its_arguments():
    def f(x, shared):
        shared[0] = x[0]
        x += shared
        return x

    x, shared = X.copy(), np.ones(3)
    assert_same(fs.vmap(f, (0, None))(x, shared), X + np.c_[X[:, 0], np.ones((4, 2))])
    assert_same((x, shared), (X, np.ones(3)))


def test_symbolic_sizes():
    def f(x, y):
        return fs.vmap(np.dot)(x, y), fs.vmap(lambda: np.ones(2), axis_size=x.shape[0])()

    program = fs.jit(f).compile(fs.Spec(("B", 3), "float64"), fs.Spec(("B", 3), "float64"))
    for size in (4, 1, 0):
        assert_same(program(X[:size], X[:size] + 1), ((X * (X + 1)).sum(1)[:size], np.ones((size, 2))))


def test_sizes_that_are_equal_only_by_a_guard():
    added = fs.jit(fs.vmap(lambda x, y: x + y), dynamic={"x": {0: "A"}, "y": {0: "B"}})
    assert_same(added(X, X[:, 0]), X + X[:, :1])
    assert "is 2" in refusal(added, X, X[:2, 0], kind=ValueError)


def test_a_batch_of_vector_products_is_one_matrix_product():
    traced = fs.jit(fs.vmap(lambda x: x @ W)).compile(X).stages["optimized"]
    assert traced.count("fusile.contract") == 1 and "scf." not in traced and "broadcast" not in traced


def test_only_a_running_member_raises():
    def pick(at, is_wanted):
        return fs.cond(is_wanted, lambda: W[0][at], lambda: 0.0)

    at = np.array([1, 9, 7])
    assert_same(fs.vmap(pick)(at, at == 1), np.array([W[0, 1], 0, 0]))
    assert "index 7" in refusal(fs.vmap(pick), at, at < 9, kind=IndexError, line="W[0][at]")


def test_it_pickles_and_a_later_edit_of_the_axes_is_not_seen():
    axes = [1]
    mapped = fs.vmap(np.sum, axes)
    axes[0] = 0
    assert_same(pickle.loads(pickle.dumps(mapped))(X), X.sum(0))


def pair(params, x):
    return params["w"] * x, params["w"]


@pytest.mark.parametrize(
    ("options", "x", "kind", "words"),
    [
        ({}, X[:3], ValueError, "axis 0 of `params['w']` is 4, but axis 0 of `x` is 3"),
        ({"axis_size": 5}, X, ValueError, "axis_size is 5, but axis 0 of `params['w']` is 4"),
        ({"in_axes": (0, -3)}, X, ValueError, "`x` over axis -3, which a float64[4,3] does not have"),
        ({}, 2.0, ValueError, "`x` over axis 0, which a float64[] does not have"),
        ({}, {1}, TypeError, "`x` is a set"),
        ({"in_axes": (0,)}, X, ValueError, "in_axes has 1 entries, but the call has 2"),
        ({"in_axes": ({"v": 0}, 0)}, X, ValueError, "`in_axes[0]` is a dict with the keys ['v'], but `params`"),
        ({"in_axes": ({"w": (0, 0)}, 0)}, X, ValueError, "but `params['w']` is a leaf"),
        ({"in_axes": None}, X, ValueError, "maps no array"),
        ({"in_axes": None, "axis_size": -1}, X, ValueError, "axis_size is -1"),
        ({"in_axes": (0, 0.5)}, X, TypeError, "`in_axes[1]` is 0.5"),
        ({"in_axes": {"x": 0}}, X, TypeError, "in_axes must be"),
        ({"axis_size": 2.0}, X, TypeError, "not an integer"),
        ({"in_axes": (None, 0), "out_axes": None}, X, ValueError, "None for `result[0]`"),
        ({"out_axes": (0, 2)}, X, ValueError, "`result[1]` at axis 2"),
        ({"out_axes": (0, 0, 0)}, X, ValueError, "`out_axes` is a tuple of 3, but `result` is a tuple of 2"),
    ],
)
def test_bad_input(options, x, kind, words):
    assert words in refusal(lambda: fs.vmap(pair, **options)({"w": X}, x), kind=kind, line="fs.vmap(pair")
