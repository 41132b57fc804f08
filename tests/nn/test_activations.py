import functools
import math

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import close, matches_torch, normal, pulled, quietly
from tests.nn.pytorch import load_torch, optimized
from tests.oracle import bfloat16

ELEMENTWISE = [
    *[(name, {}) for name in "relu leaky_relu elu gelu silu sigmoid tanh softplus".split()],
    ("leaky_relu", {"negative_slope": 1.5}),
    ("elu", {"alpha": 0.3}),
    ("gelu", {"approximate": "tanh"}),
    ("softplus", {"beta": 3, "threshold": 4}),
]
ALONG_AXIS = ["softmax", "log_softmax", "logsumexp", "glu", "swiglu"]
SIZES = [0, 1e-20, 0.1, 0.7, 1, 2.5, 6, 19, 21, 60, 100, 800, 1e5, 1e20, 2e38]
POINTS = np.array([*SIZES, *np.negative(SIZES)])


def each(x):
    return np.stack([getattr(nn, name)(x, **options) for name, options in ELEMENTWISE])


def reference(name, x, axis):
    torch = load_torch()
    if name == "swiglu":
        return torch.nn.functional.silu(x.chunk(2, axis)[0]) * x.chunk(2, axis)[1]
    return getattr(torch.nn.functional if name == "glu" else torch, name)(x, axis)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_values_and_slopes_are_pytorchs(dtype):
    def ours(rows):
        return np.stack([getattr(nn, name)(x, **options) for x, (name, options) in zip(rows, ELEMENTWISE)])

    def theirs(rows):
        torch = load_torch()
        return torch.stack(
            [getattr(torch.nn.functional, n)(x, **options) for x, (n, options) in zip(rows, ELEMENTWISE)]
        )

    matches_torch(ours, theirs, np.tile(POINTS, (len(ELEMENTWISE), 1)).astype(dtype))


def test_infinities_give_the_limits_and_nan_spreads(target):
    x, inf = np.array([-np.inf, np.inf, np.nan], np.float32), np.inf
    left = [0, -inf, -1, 0, 0, 0, -1, 0, -inf, -0.3, 0, 0]
    right = [inf, inf, inf, inf, inf, 1, 1, inf, inf, inf, inf, inf]
    y, slopes = fs.jit(lambda x: fs.jvp(each, (x,), (np.ones_like(x),)))(x)
    for values in (y, quietly(each, x)):
        close(values, np.transpose([left, right, [np.nan] * 12]), 0)
    expected = [[0, 0.01, 0, 0, 0, 0, 0, 0, 1.5, 0, 0, 0], [1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1]]
    close(slopes[:, :2].T, expected, 0)
    close(fs.jit(pulled)(each, np.full((12, 2), 4, np.float32), x[:2])[1][0], 4 * np.sum(expected, 1), 0)


def test_a_sigmoid_keeps_its_digits_far_to_the_left():
    y, slope = fs.value_and_grad(nn.sigmoid)(np.float32(-80))
    close(np.array([y, slope]), [math.exp(-80)] * 2, 0)
    close(fs.grad(fs.grad(nn.sigmoid))(1.0), -math.tanh(0.5) / (4 * math.cosh(0.5) ** 2))


@pytest.mark.parametrize("name", ALONG_AXIS)
def test_along_an_axis(name):
    x = normal(4, 6, 3) * 3
    matches_torch(functools.partial(getattr(nn, name), axis=1), lambda x: reference(name, x, 1), x, scale=4)
    close(getattr(nn, name)(x[..., 0]), getattr(nn, name)(x, 1)[..., 0])
    for axis, message in [(3, "has no axis 3"), (1.0, "must be an integer")]:
        with pytest.raises(fs.Error, match=message):
            getattr(nn, name)(x, axis)


@pytest.mark.parametrize("name", ALONG_AXIS[:3])
def test_huge_and_masked_logits(name):
    x = np.array([[3e38, 0, 1e38], [-np.inf, 1, 2], [-3e38, -2e38, -np.inf]], np.float32)
    matches_torch(getattr(nn, name), lambda x: reference(name, x, -1), x)


def test_logsumexp_at_the_edges():
    x = np.array([[-np.inf, -np.inf], [np.inf, 1000], [np.nan, 0]])
    for function in (nn.logsumexp, fs.jit(nn.logsumexp)):
        close(quietly(function, x), [-np.inf, np.inf, np.nan])
        close(quietly(function, x[:, :0]), [-np.inf] * 3)
    assert type(nn.logsumexp(np.zeros((2, 3)), None)) is np.float64
    close(nn.logsumexp(np.zeros((2, 3, 4)), (0, 2), keepdims=True), np.full((1, 3, 1), math.log(8)))


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(bfloat16, marks=pytest.mark.slow)])
def test_half_precision_rounds_once(dtype):
    def every(x):
        return [each(x), *(getattr(nn, name)(x) for name in ALONG_AXIS)]

    x = (normal(2, 3000) * 8).astype(dtype)
    for run in (every, fs.jit(every)):
        for actual, expected in zip(quietly(run, x), every(x.astype(float))):
            assert actual.dtype == dtype
            close(actual, expected, 1e-3)


def test_other_inputs():
    close(each([1, -2]), each(np.array([1.0, -2])))
    close(each(0.5), each(np.array([0.5]))[:, 0])
    with pytest.raises(fs.Error, match="`x` is a NoneType"):
        nn.relu(None)
    with pytest.raises(fs.Error, match="`approximate` must be one of 'none', 'tanh'"):
        nn.gelu(1.0, "erf")
    with pytest.raises(fs.Error, match="`beta` must be above 0"):
        nn.softplus(1.0, 0)
    with pytest.raises(fs.Error, match=r"Axis 1 of the shape \(2, 3\) cannot be halved"):
        nn.glu(np.ones((2, 3)))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "ours, by_hand",
    [(nn.softmax, softmax), (nn.relu, lambda x: np.maximum(0, x)), (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
)
def test_the_ir_is_the_formulas(ours, by_hand):
    x = fs.Spec(("B", 7), "float32")
    assert optimized(ours, x) == optimized(by_hand, x)
