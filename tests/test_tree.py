import functools
import operator
import pickle
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import assert_same, programs, refusal

Pair = namedtuple("Pair", "b a")
PLAIN = {"z": [1, (2, None)], "a": Pair(3, 4), "o": OrderedDict(y=5, x=6), "d": defaultdict(list, q=7, p=8)}


@dataclass(frozen=True)
class Layer:
    w: np.ndarray
    stride: tuple = (1, 2)
    activation: object = np.tanh

    def __post_init__(self):
        object.__setattr__(self, "twice", self.w * 2)

    @functools.cached_property
    def total(self):
        return self.w.sum()


def test_leaves_and_paths_come_as_in_jax():
    jax = pytest.importorskip("jax")
    ours, theirs = (
        [("".join(map(str, path)), leaf) for path, leaf in tree.flatten_with_path(PLAIN)[0]]
        for tree in (fs.tree, jax.tree)
    )
    assert ours == theirs


def test_a_round_trip_keeps_types_and_the_order_of_keys():
    leaves, structure = fs.tree.flatten(PLAIN)
    assert repr(fs.tree.unflatten(pickle.loads(pickle.dumps(structure)), leaves)) == repr(PLAIN)
    assert {fs.tree.structure({"a": 1, 2: 2})} == {fs.tree.structure({2: 0, "a": 0})}
    assert fs.tree.structure(OrderedDict(a=1, b=2)) != fs.tree.structure(OrderedDict(b=1, a=2))
    assert_same(fs.tree.map(operator.add, {"b": 1, "a": 2}, {"a": 10, "b": 20}), {"b": 21, "a": 12})


def test_what_is_static():
    assert fs.tree.leaves([None, "text", np.dtype(int), np.float32, np.sin, 1.5]) == [1.5]
    layer = Layer(np.ones(2))
    assert layer.total == 2
    shifted = fs.tree.map(lambda w: w + 1, layer)
    assert (shifted.stride, shifted.twice[0], shifted.total) == ((1, 2), 3, 4)
    assert fs.tree.structure(layer) == fs.tree.structure(shifted) != fs.tree.structure(Layer(layer.w, (1, 2.0)))


def test_is_leaf_subtrees_and_reduce():
    assert fs.tree.leaves([[1], None], is_leaf=lambda x: x is None) == [1, None]
    assert fs.tree.map(lambda n, items: items * n, [2], [[0]]) == [[0, 0]]
    assert fs.tree.map_with_path(lambda path, n: path[0].key * n, {"a": 2}) == {"a": "aa"}
    assert (fs.tree.reduce(operator.sub, [5, (1, 2)]), fs.tree.reduce(operator.sub, [], 3)) == (2, 3)


def test_captured_trees_are_followed_in_a_trace():
    model = {"layers": [Layer(np.ones(2))], "gain": 2.0}

    @fs.jit
    def function(x):
        scaled = fs.tree.map(lambda w: w * x, model)
        return scaled, fs.tree.reduce(lambda total, w: total + w.sum(), scaled, 0.0)

    for value in (1.0, 3.0):
        model["layers"][0], model["gain"] = Layer(np.full(2, value)), value
        assert_same(function(np.arange(2.0)), function.__wrapped__(np.arange(2.0)))
    assert programs(function) == 1
    model["bias"] = 1.0
    assert "bias" in function(np.arange(2.0))[0]


def test_errors_name_the_place():
    message = refusal(fs.tree.map, operator.add, {"a": [1, {"w": 2}]}, {"a": [1, {"b": 2}]}, kind=ValueError)
    assert (
        "`tree['a'][1]` is a dict with the keys ['w'], but `rest[0]['a'][1]` is a dict with the keys ['b']" in message
    )
    assert "`tree.stride[1]` is the constant 2" in refusal(fs.tree.map, max, Layer(np.ones(1)), Layer(1, (1, 3)))
    assert "has 2 leaves" in refusal(fs.tree.unflatten, fs.tree.structure((1, 2)), [1], kind=ValueError)
    assert "initializer" in refusal(fs.tree.reduce, max, [], kind=TypeError)
    cycle = []
    cycle.append(cycle)
    assert "contains itself" in refusal(fs.tree.leaves, cycle)
