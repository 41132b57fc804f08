"""What the tests of layers and losses share: PyTorch as the reference, and every way of running a formula."""

import warnings

import numpy as np

import fusile as fs
from tests.nn.pytorch import load_torch
from tests.oracle import TOLERANCES

KEY = fs.random.key(0)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def close(actual, expected, scale=1.0):
    """Within the tolerance of `actual`'s dtype, of the value or of `scale`: that of the terms that were summed."""
    tolerance = TOLERANCES[actual.dtype]
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(float), np.asarray(expected, float), tolerance, tolerance * scale)


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return function(*args, **options)


def pulled(function, cotangent, *args):
    y, pullback = fs.vjp(function, *args)
    return y, pullback(cotangent)


def from_torch(function, cotangent, *args):
    torch = load_torch()
    tensors = [torch.tensor(np.asarray(x, float), requires_grad=True) for x in args]
    y = function(*tensors)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(np.asarray(cotangent, float)))
    return y.detach().numpy(), [gradient.numpy() for gradient in gradients]


def matches_torch(ours, theirs, *args, scale=1.0):
    """The plain and the compiled value, and the gradient for each argument, against PyTorch's in float64."""
    plain = quietly(ours, *args)
    cotangent = np.random.default_rng(1).uniform(0.5, 1, plain.shape).astype(plain.dtype)
    y, gradients = fs.jit(pulled)(ours, cotangent, *args)
    expected, expected_gradients = from_torch(theirs, cotangent, *args)
    assert plain.dtype == y.dtype == args[0].dtype
    for actual, wanted in zip([plain, y, *gradients], [expected, expected, *expected_gradients], strict=True):
        close(actual, wanted, scale)
