import dataclasses
import functools
import operator
import pickle
import re

import numpy as np
import pytest

import fusile as fs
from fusile import nn

KEY = fs.random.key(0)


def draw(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def single(layer, *shapes, **options):
    builder = nn.GraphBuilder()
    return builder.build(builder.add(layer, [builder.input(shape, **options) for shape in shapes]))


def refused(builder, outputs, message):
    with pytest.raises(fs.Error, match=message):
        builder.build(outputs)


def test_faults_are_refused_in_order():
    """Each builder has all the faults that come later too."""
    builder = nn.GraphBuilder()
    builder.layer(nn.Add())
    refused(builder, [], "The builder is empty")
    builder.add(nn.Add(), [])
    builder.add(nn.Add(), [7])
    refused(builder, [], "no outputs")
    refused(builder, [0, 2], "output 2 is an unknown node")
    refused(builder, 0, "Node 1 reads 7, an unknown node")

    builder = nn.GraphBuilder()
    builder.add(nn.Add(), 1)
    builder.add(nn.Add(), [])
    refused(builder, 1, "Node 0 reads the later node 1")

    builder = nn.GraphBuilder()
    first = builder.add(nn.Add(), [])
    builder.add(nn.Add(), [])
    refused(builder, first, "no input")
    builder.input((None, 2))
    refused(builder, first, r"Node 1 \(Add\) reaches no output")
    refused(builder, [0, 1], r"Node 2 \(Input\) reaches no output")
    refused(builder, [0, 1, 2], r"Node 0 cannot call layer 0 \(Add\) on nothing.\n.*one or more inputs")


def test_only_its_own_nodes_and_ids_are_known():
    other = nn.GraphBuilder()
    foreign_node, foreign_id = other.input((None, 2)), other.layer(np.tanh)
    for pick, message in [
        (lambda id, x: (id, foreign_node), "reads 0, an unknown node"),
        (lambda id, x: (id, id), "unknown node"),
        (lambda id, x: (id, [x, None]), "reads None, an unknown node"),
        (lambda id, x: (id, -1), "unknown node"),
        (lambda id, x: (id, 1), "reads itself"),
        (lambda id, x: (foreign_id, x), "unknown layer"),
        (lambda id, x: (np.tanh, x), "unknown layer"),
    ]:
        builder = nn.GraphBuilder()
        output = builder.apply(*pick(builder.layer(np.tanh), builder.input((None, 2))))
        refused(builder, output, message)
    refused(builder, foreign_node, "output 0 is an unknown node")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 4}, "has the shape 4"),
        ({"shape": (None, -1)}, r"has the shape \(None, -1\)"),
        ({"shape": (None, 2.0)}, "has the shape"),
        ({"dtype": "text"}, "not a dtype"),
        ({"seed": "one"}, "seed"),
        ({"layer": nn.Add}, "Layer 0 is <class"),
        ({"layer": lambda x: None}, "must return an array"),
        ({"layer": lambda x: (x, x)}, "is a tuple of 2 arrays"),
        ({"layer": nn.Dense(2), "shape": (None, None)}, "last axis, which must be fixed"),
        ({"layer": nn.Sequential(nn.Dense(2))}, "Dense at `0` has no size"),
    ],
)
def test_only_build_fails(options, message):
    given = {"seed": 0, "shape": (None, 2), "dtype": "float32", "layer": np.tanh} | options
    builder = nn.GraphBuilder(seed=given["seed"])
    refused(builder, builder.add(given["layer"], builder.input(given["shape"], given["dtype"])), message)


def test_a_refusal_names_the_node_the_layer_the_shapes_and_the_axis():
    builder = nn.GraphBuilder()
    x = builder.input((None, 3))
    merged = builder.add(nn.Add(), [x, builder.add(nn.Dense(4), x)])
    refused(builder, merged, r"Node 2 cannot call layer 1 \(Add\) on \(None, 3\) and \(None, 4\).\n.*axis 1 is 3 and 4")
    refused(builder, [merged, builder.apply(0, 1)], "Node 2")

    builder = nn.GraphBuilder()
    dense = builder.layer(nn.Dense(4))
    twice = builder.apply(dense, builder.apply(dense, builder.input((None, 3))))
    expected = r"Node 2 cannot call layer 0 \(Dense\) on \(None, 4\). Node 1 first called it on \(None, 3\).\n"
    refused(builder, twice, expected + r"Dense takes 3 features on the last axis, .* \(None, 4\)")


@pytest.mark.parametrize(
    ("layer", "count", "message"),
    [
        (nn.Dense(2), 2, "takes 1 input, but has 2"),
        (nn.Linear(2, 2, key=KEY), 0, "takes 1 input, but has 0"),
        (np.tanh, 2, "takes 1 input, but has 2"),
        (lambda a, b, c=1: a, 1, "takes at least 2 inputs, but has 1"),
        (nn.Subtract(), 3, "exactly 2 inputs"),
    ],
)
def test_the_number_of_inputs_is_checked(layer, count, message):
    builder = nn.GraphBuilder()
    x = builder.input((None, 2))
    refused(builder, [x, builder.add(layer, [x] * count)], message)


@dataclasses.dataclass(frozen=True)
class Positions:
    table: np.ndarray

    def __call__(self, x):
        return x + self.table[: x.shape[1]]


@pytest.mark.parametrize(
    ("layer", "shapes", "expected"),
    [
        (nn.Dense(5), [(None, None, 3)], (None, None, 5)),
        (nn.Dense(6, nn.glu), [(7, 3)], (7, 3)),
        (nn.Linear(3, 2, key=KEY), [(10**12, 3)], (10**12, 2)),
        (lambda x: x.reshape(len(x), -1), [(None, 3, 4)], (None, 12)),
        (lambda x: x[:, ::1000], [(None, None)], (None, None)),
        (functools.partial(np.mean, axis=1), [(None, None, 4)], (None, 4)),
        (lambda x: sum(x[:, t] for t in range(x.shape[1])), [(None, None, 4)], (None, 4)),
        (Positions(np.ones((8, 4))), [(None, None, 4)], (None, None, 4)),
        (np.matmul, [(None, 2, 3), (None, 3, 5)], (None, 2, 5)),
        (nn.Add(), [(None, 3), (5, 1)], (5, 3)),
        (nn.Add(), [(None, 1, None, None), (1, None, 1, 4)], (1, None, None, 4)),
        (fs.jit(nn.Add()), [(None, 3), (None, 1)], (None, 3)),
        (nn.Concatenate(0), [(None, None), (2, 3)], (None, 3)),
        (nn.Concatenate(), [(None, 2), (4, 3)], (4, 5)),
        (nn.Sequential(nn.Concatenate(), np.tanh), [(None, 2), (None, 3)], (None, 5)),
    ],
)
def test_shapes_are_inferred(layer, shapes, expected):
    graph = single(layer, *shapes)
    assert graph.input_shapes == tuple(shapes) and graph.output_shapes == (expected,)


def test_building_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path))
    graph = single(nn.Dense(3, "gelu"), (None, 2))
    assert not list(tmp_path.iterdir())
    fs.jit(graph)(draw(1, 2))
    assert list(tmp_path.iterdir())


def test_build_leaves_the_builder_as_it_was():
    def weights(seed):
        builder, dense = nn.GraphBuilder(seed=seed), nn.Dense(3)
        output = builder.add(dense, builder.add(dense, builder.input((None, 3))))
        first, second = builder.build(output), builder.build([output])
        assert dense.kernel is None and builder.build(builder.add(nn.Dense(1), output)).output_shapes == ((None, 1),)
        np.testing.assert_equal(nn.arrays(first), nn.arrays(second))
        return [first.layers[0].kernel.tobytes(), first.layers[1].kernel.tobytes()]

    assert weights(1) == weights(1) and len({*weights(1), *weights(2)}) == 4


def test_dense():
    dense, x = nn.Dense(30, "relu", in_features=20, key=KEY), draw(2, 5, 20)
    assert dense.kernel.shape == (20, 30) and dense.kernel.dtype == np.float32 and not dense.bias.any()
    assert 0.98 < np.abs(dense.kernel).max() / np.sqrt(6 / 50) <= 1
    dense = nn.replace(dense, bias=draw(30))
    np.testing.assert_array_equal(dense(x), np.maximum(x @ dense.kernel + dense.bias, 0))
    plain = single(nn.Dense(2, "linear", use_bias=False, dtype=np.float64), (None, 20))
    assert {path: w.dtype for path, w in nn.arrays(plain).items()} == {"0.kernel": np.float64}
    for make, message in [
        (lambda: nn.Dense(0), "`units` must be at least 1"),
        (lambda: nn.Dense(2, "rleu"), "no `activation` named 'rleu'"),
        (lambda: nn.Dense(2, 3), "`activation` must be"),
        (lambda: nn.Dense(2, dtype=int), "`dtype` must be float16"),
        (lambda: nn.Dense(2, in_features=3), "together"),
        (lambda: nn.Dense(2)(x), "no size yet"),
    ]:
        with pytest.raises(fs.Error, match=message):
            make()


@pytest.fixture(scope="module")
def towers():
    builder = nn.GraphBuilder(seed=1)
    a, shared = builder.input((None, 4)), builder.layer(nn.Dense(3, "tanh"))
    left = builder.apply(shared, a)
    right = builder.apply(shared, builder.input((None, 2, 4)))
    gap = builder.add(nn.Subtract(), [left, right])
    return builder.build([builder.add(nn.Dense(1), gap), left])


def by_hand(w, a, b):
    left, right = (np.tanh(x @ w["0.kernel"] + w["0.bias"]) for x in (a, b))
    return (left[:, None] - right) @ w["2.kernel"] + w["2.bias"], left


def test_order_and_paths(towers, target):
    assert towers.input_shapes == ((None, 4), (None, 2, 4)) and towers.output_shapes == ((None, 2, 1), (None, 3))
    assert list(nn.parameters(towers)) == ["0.kernel", "0.bias", "2.kernel", "2.bias"]
    a, b = draw(5, 4), draw(5, 2, 4)
    with fs.eager():
        eagerly = fs.jit(towers)((a, b))
    mapped = fs.vmap(fs.jit(towers))((a[None], b[None]))
    for results in (towers([a, b]), fs.jit(pickle.loads(pickle.dumps(towers)))((a, b)), eagerly, mapped):
        assert type(results) is tuple
        for got, want in zip(results, by_hand(nn.arrays(towers), a, b), strict=True):
            np.testing.assert_allclose(got.reshape(want.shape), want, atol=1e-6)


def test_a_graph_is_its_formula(towers):
    def text(function):
        specs = towers, fs.Spec(("B", 4), "float32"), fs.Spec(("B", 2, 4), "float32")
        return re.sub(r" loc\(.*|#loc.*", "", fs.jit(function).compile(*specs).stages["optimized"]).strip()

    assert text(lambda graph, a, b: graph((a, b))) == text(lambda graph, a, b: by_hand(nn.arrays(graph), a, b))


def test_a_shared_layer_sums_its_gradients(towers):
    a, b = draw(5, 4), draw(5, 2, 4)
    got = nn.arrays(fs.grad(lambda graph: graph((a, b))[0].sum())(towers))
    for path, want in fs.grad(lambda w: by_hand(w, a, b)[0].sum())(nn.arrays(towers)).items():
        np.testing.assert_allclose(got[path], want, atol=1e-6)


def test_one_compiled_function_tells_wirings_apart():
    run, x = fs.jit(lambda graph, x: graph(x)), draw(2, 2)
    for reads, sign in [((0, 1), 1), ((1, 0), -1), ((1, 1), 0), ((0, 1), 1)]:
        builder = nn.GraphBuilder()
        negated = builder.add(np.negative, builder.input((None, 2)))
        graph = builder.build([builder.add(nn.Subtract(), reads), negated])
        np.testing.assert_array_equal(run(graph, x)[0], 2 * sign * x)


def test_a_graph_is_a_layer(towers):
    builder = nn.GraphBuilder()
    both = builder.add(towers, [builder.input((None, 4)), builder.input((None, 2, 4))])
    outer = builder.build([builder.add(operator.itemgetter(1), both), builder.add(nn.Add(), both)])
    a, b = draw(5, 4), draw(5, 2, 4)
    first, second = towers((a, b))
    assert outer.output_shapes == ((None, 3), (None, 2, 3)) and "0.2.kernel" in nn.arrays(outer)
    for got, want in zip(fs.jit(outer)((a, b)), (second, first + second[:, None])):
        np.testing.assert_allclose(got, want, atol=1e-6)
    with pytest.raises(fs.Error, match=r"layer 0 \(Graph\).*\n.*takes 2 inputs, but was given 1"):
        single(towers, (None, 4))


@pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "compiled"])
def test_wrong_inputs(towers, wrap):
    a, b = draw(5, 4), draw(5, 2, 4)
    for inputs, message in [
        ((a, b), "takes 2 inputs, but was given 1.\nFix: pass them as one tuple"),
        ([(a, b, b)], "takes 2 inputs, but was given 3"),
        ([{"a": a}], "input 0 is a dict"),
        ([(b, a)], r"\(None, 4\) as input 0, but was given \(5, 2, 4\): the numbers of axes"),
        ([(a, b[:, :1])], r"\(None, 2, 4\) as input 1, but was given \(5, 1, 4\): axis 1"),
        ([(a, b[:1])], "Subtract at `1` cannot merge .* axis 0 is 5 and 1"),
    ]:
        with pytest.raises(fs.Error, match=message):
            wrap(towers)(*inputs)


def test_summary(towers):
    lines = nn.freeze(towers, "2").summary().splitlines()
    assert [re.split(" {2,}", line) for line in lines[:1] + lines[2:]] == [
        ["Node", "Type", "Layer", "Output shape", "Parameters", "Reads"],
        ["input_0", "Input", "(None, 4)", "0"],
        ["dense_1", "Dense", "0", "(None, 3)", "15", "input_0"],
        ["input_2", "Input", "(None, 2, 4)", "0"],
        ["dense_3", "Dense", "0", "(None, 2, 3)", "shared", "input_2"],
        ["subtract_4", "Subtract", "1", "(None, 2, 3)", "0", "dense_1, dense_3"],
        ["dense_5", "Dense", "2", "(None, 2, 1)", "4", "subtract_4"],
        [""],
        ["Total parameters: 19"],
        ["Trainable: 15"],
        ["Not trainable: 4"],
    ]
