"""PyTorch as the reference for a function of arrays, and the checks that every spatial layer shares."""

import re

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, bfloat16

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "compiled"])


def load_torch():
    import torch

    torch.set_num_threads(1)
    return torch


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def seeds(quick, total):
    """Runs a test for each seed. All but the first few are slow."""
    return pytest.mark.parametrize("seed", [seed if seed < quick else slow(seed) for seed in range(total)])


def assert_close(actual, expected, label=""):
    """Sums are reordered, so an error is measured against the largest value."""
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    assert_same(np.asarray(actual), np.asarray(expected), 4 * scale, label)


def check_against(ours, theirs, arrays, compiled=True, label=""):
    """The same values, plain and compiled, and the same gradients. What PyTorch refuses must be an `fs.Error`."""
    torch = load_torch()
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    try:
        expected = theirs(*tensors)
    except RuntimeError:
        with pytest.raises(fs.Error):
            ours(*arrays)
        return
    assert_close(ours(*arrays), expected.detach().numpy(), label)
    if not compiled:
        return
    cotangent = np.random.default_rng(0).normal(size=expected.shape).astype(arrays[0].dtype)
    wanted = torch.autograd.grad(expected, tensors, torch.tensor(cotangent))

    def both(arrays, cotangent):
        y, pullback = fs.vjp(ours, *arrays)
        return y, *pullback(cotangent)

    for actual, tensor in zip(fs.jit(both)(arrays, cotangent), (expected, *wanted), strict=True):
        assert_close(actual, tensor.detach().numpy(), label)


def check_every_way(layer, x):
    """A layer gives one answer for a batch of 3, however it is run."""
    expected = layer(x)
    assert expected.dtype == x.dtype == np.float32
    program = fs.jit(layer).compile(fs.Spec(("B", *x.shape[1:]), x.dtype))
    for count in (0, 1, 3):
        assert_close(program(x[:count]), expected[:count])
        assert_close(layer(x[:count]), expected[:count])
    assert_close(fs.vmap(layer)(x[:, None])[:, 0], expected)
    with fs.eager():
        assert_close(fs.vjp(layer, x)[0], expected)


def check_halves(layer, x):
    """In float16 and bfloat16, a layer gives the float32 result, rounded once."""
    for dtype in (np.float16, bfloat16):
        narrow = fs.tree.map(lambda array, dtype=dtype: array.astype(dtype), (layer, x))
        wide_layer, wide_x = fs.tree.map(lambda array: array.astype(np.float32), narrow)
        for run in (narrow[0], fs.jit(narrow[0])):
            assert_same(run(narrow[1]), wide_layer(wide_x).astype(dtype), 1e-3)


def check_interpreted(layer, x):
    """Values and gradients from the Triton back end are those from the CPU's."""
    step = fs.value_and_grad(lambda layer, x: np.sin(layer(x)).sum(), (0, 1))
    actual, expected = (fs.jit(step, target=target)(layer, x) for target in ("triton-interpreter", "cpu"))
    for pair in zip(fs.tree.leaves(actual), fs.tree.leaves(expected), strict=True):
        assert_close(*pair)


def optimized(function, *arguments):
    """The IR, without locations and names."""
    text = fs.jit(function).compile(*arguments).stages["optimized"]
    return re.sub(r" ?loc\(.*|#loc.*|@\w+", "", text).strip()
