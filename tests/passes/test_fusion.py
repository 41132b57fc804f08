"""Which ops share a kernel, where the answer also depends on it."""

import numpy as np
import pytest

import fusile as fs

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(ours, theirs):
    for x, y in zip(fs.tree.leaves(ours), fs.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("donate", [(), ("weights", "speeds")])
def test_small_updates_are_one_launch(target, donate):
    def update(weights, speeds, gradients, rate):
        speeds = [0.9 * v + g for v, g in zip(speeds, gradients)]
        return [w - rate * v for w, v in zip(weights, speeds)], speeds

    arrays = [[normal(*shape) for shape in [(10,), (3, 7), (10,), (1,), (129,), (5, 2, 4)]] for _ in range(3)]
    expected, jitted = update(*arrays, 0.1), fs.jit(update, target=target, donate=donate)
    assert len(jitted.compile(*arrays, 0.1).kernels) == 1
    assert_close(jitted(*arrays, 0.1), expected)


def test_small_updates_in_place_see_each_others_old_values(target):
    def rotate(a, b, c):
        new = b[:3] * 2, c[:5] + a[0], c * b[1]
        a[...], b[...], c[...] = new

    ours = [normal(n) for n in (3, 5, 9)]
    theirs = [x.copy() for x in ours]
    fs.jit(rotate, target=target)(*ours)
    rotate(*theirs)
    assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(3, 11, 40), (33, 5, 8), (3, 11, 5, 8)])
def test_a_reshaped_product_keeps_its_epilogue(target, shape):
    def layer(x, w, residual):
        return np.maximum((x @ w).reshape(residual.shape), 0) + residual

    arrays = normal(33, 20), normal(20, 40), normal(*shape)
    jitted = fs.jit(layer, target=target)
    assert len(jitted.compile(*arrays).kernels) == 1
    assert_close(jitted(*arrays), layer(*arrays))


def test_a_product_is_not_stored_for_the_sum_of_its_epilogue():
    def layer(x, w, v):
        h = np.tanh(x @ w)
        return h.sum(axis=0), h.T @ v

    arrays = normal(33, 20), normal(20, 40), normal(33, 9)
    program = fs.jit(layer).compile(*arrays)
    assert {"contract", "tanh"} <= set(program.kernels[0].ops)
    assert_close(program(*arrays), layer(*arrays))


def test_a_bias_ends_the_guards_of_a_where():
    def loss(w, x, bias):
        return np.sum((np.where(x > 0, x, 0) + bias) @ w)

    program = fs.jit(fs.grad(loss)).compile(normal(20, 9), normal(33, 20), normal(20))
    assert "bitwise_or" not in program.stages["optimized"]


def test_a_row_is_not_summed_again_for_each_element_inside_a_short_sum():
    def mix(x, y):
        return ((x * x.sum(-1, keepdims=True))[..., None] * y[..., None, :]).sum(-3)

    arrays = [normal(3, 4, n).astype(np.float64) for n in (41, 4)]
    program = fs.jit(mix).compile(*arrays)
    assert len(program.kernels) == 2
    assert_close(program(*arrays), mix(*arrays))


def test_a_slope_is_stored_beside_its_activation():
    def network(x, first, second):
        return np.sin(fs.nn.gelu(x @ first, "tanh") @ second).sum()

    args = [np.random.default_rng(0).normal(0, 0.3, shape) for shape in ((64, 32), (32, 96), (96, 32))]
    gradient = fs.grad(network, argnums=(1, 2))
    program = fs.jit(gradient).compile(*args)
    forward, *later = str(program.explain()).split("\n\n")[1:]
    assert forward.count("float64[64,96] in") == 2
    assert any("fuses   contract, scale\n" in kernel for kernel in later)
    with fs.eager():
        expected = gradient(*args)
    for ours, wanted in zip(program(*args), expected):
        np.testing.assert_allclose(ours, wanted, atol=1e-11)


def test_a_relu_keeps_only_its_result():
    def network(x, first, second):
        return np.sin(fs.nn.relu(x @ first + 1) @ second).sum()

    x, first, second = normal(64, 32), normal(32, 96) / 6, normal(96, 32) / 10
    program = fs.jit(fs.grad(network, argnums=1)).compile(x, first, second)
    assert str(program.explain()).split("\n\n")[1].count("float32[64,96] in") == 1
    hidden = np.maximum(0, x @ first + 1)
    assert_close(program(x, first, second), x.T @ (np.cos(hidden @ second) @ second.T * (hidden > 0)))
