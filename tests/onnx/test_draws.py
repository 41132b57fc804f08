"""The operators that draw random numbers."""

import pickle

import numpy as np
import pytest

import fusile as fs
from tests.onnx.graphs import assert_equal, floats, loaded

KEY = fs.random.key(0)


@pytest.mark.parametrize(
    "node, dtype, mean, deviation",
    [
        ("RandomNormal<shape = [100, 100], mean = 2.0, scale = 0.5>()", "float", 2, 0.5),
        ("RandomNormalLike<dtype = 10>(x)", "float16", 0, 1),
        ("RandomUniform<shape = [100, 100], low = 1.0, high = 4.0, dtype = 11>()", "double", 2.5, 0.75**0.5),
        ("RandomUniformLike<seed = 3.0>(x)", "float", 0.5, 12**-0.5),
        ("Bernoulli<dtype = 9>(x)", "bool", 0.2, 0.4),
        ("Multinomial<sample_size = 100>(x)", "int32", 49.5, 28.87),
        ("Dropout(x, ratio, training)", "float", 0.2, 0.1),
    ],
)
def test_a_draw_has_its_distribution(node, dtype, mean, deviation):
    text = f"g (float[N, 100] x) => ({dtype}[?, ?] y) {{ y = {node} }}"
    model = loaded(text, ratio=np.array(0.2, np.float32), training=np.array(True))
    (y,) = model(x := np.full((100, 100), 0.2, np.float32), key=KEY)
    assert y.shape == x.shape
    np.testing.assert_allclose([y.mean(dtype=float), y.std(dtype=float)], [mean, deviation], atol=deviation / 25)
    with fs.eager():
        assert_equal(model(x, key=KEY), [y])
    with pytest.raises(fs.Error, match=f"(?s){node[:7]}.* draws random numbers.*key=fs.random.key"):
        model(x)


def test_each_key_node_and_turn_draws_other_numbers(programs):
    text = """g (float[3, 4] x) => (float[3, 4] a, float[3, 4] b, float[3, 4] c, float[3, 4] d) <int64 n = {3}> {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)
        c = Loop(n, "") <body = turn (int64 i, bool go) => (bool on, float[4] r) {
            on = Identity(go)  r = RandomNormal<shape = [4]>() }>
        d = Scan(x) <num_scan_inputs = 1, body = row (float[4] v) => (float[4] r) { r = RandomNormalLike(v) }> }"""
    model, x = pickle.loads(pickle.dumps(loaded(text))), floats(3, 4)
    first, again, other = (model(x, key=fs.random.key(seed)) for seed in (0, 0, 1))
    assert len(programs) == 1 and len(np.unique([first, other])) == 2 * 4 * x.size
    assert_equal(again, first)
    assert_equal(fs.jit(lambda key: model(x, key=key))(KEY), first)


def test_the_key_gives_way_to_an_input_of_its_name():
    model = loaded("g (float[4] key) => (float[4] y) { noise = RandomUniformLike(key)  y = Mul(key, noise) }")
    x = np.ones(4, np.float32)
    assert model.input_names == ["key"]
    assert_equal([fs.grad(lambda x: model(key=x, key_=KEY)[0].sum())(x)], model(x, key_=KEY))
    for seed in (0, 0.5):
        with pytest.raises(fs.Error, match="(?s)'key_' is a uint32.*key_=fs.random.key"):
            model(x, key_=seed)
