"""The number of cores shapes the tiles, and must not change a bit of any result."""

import dataclasses

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusile as fs
from fusile.backends.cpu import host


def convolve(x, w):
    return np.einsum("nchwij,ocij->nohw", sliding_window_view(x, w.shape[2:], (2, 3)), w)


def weight_gradient(x, w):
    return fs.grad(lambda w: (convolve(x, w) ** 2).sum())(w)


def depthwise(x, w):
    return np.einsum("nchwij,cij->nchw", sliding_window_view(x, w.shape[1:], (2, 3)), w)


CASES = {
    "inner products": (lambda x, w: x @ w.T, (7, 1203), (157, 1203)),
    "Winograd's method": (convolve, (2, 32, 39, 41), (43, 32, 3, 3)),
    "panels": (np.matmul, (171, 1300), (1300, 153)),
    "streamed": (np.matmul, (7, 450), (450, 1101)),
    "few columns": (np.matmul, (1301, 259), (259, 3)),
    "a long sum": (lambda x, y: x.T @ y, (8300, 9), (8300, 21)),
    "a direct convolution": (convolve, (2, 19, 23, 21), (43, 19, 7, 7)),
    "a depthwise convolution": (depthwise, (2, 19, 43, 41), (19, 3, 3)),
    "a kernel's gradient": (weight_gradient, (4, 16, 35, 33), (24, 16, 3, 3)),
    "attention": (lambda q, k: fs.nn.softmax(q @ k.mT + np.tri(200, 300)) @ k, (3, 200, 24), (3, 300, 24)),
}
OFTEN = ["inner products"]


@pytest.mark.parametrize("name", [n if n in OFTEN else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_results_are_the_same_on_any_number_of_cores(name, monkeypatch):
    function, *shapes = CASES[name]
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    results, target = [], host.host_target()
    for cores in (1, 3, 32):
        monkeypatch.setattr(host, "host_target", lambda cores=cores: dataclasses.replace(target, cores=cores))
        results.append(fs.jit(function)(*arrays))
    assert all(np.array_equal(result, results[0]) for result in results)
