"""The schedules of other CPUs, run on this one: LLVM splits vectors that are too wide, and spills what does not fit."""

import dataclasses
import math

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host
from fusile.passes.target import NAMED_TARGETS
from tests.fuzz.fences import fenced


@pytest.fixture(params=["cpu:avx512", pytest.param("cpu:neon", marks=pytest.mark.slow)], autouse=True)
def other_vectors(request, monkeypatch):
    model = NAMED_TARGETS[request.param]
    traits = {name: getattr(model, name) for name in ("vector_bytes", "registers", "masked_bytes")}
    machine = dataclasses.replace(host.host_target(), **traits, l2_bytes=model.l2_bytes, l3_bytes=256 << 10)
    monkeypatch.setattr(host, "host_target", lambda: machine)


def causal(q, k, v):
    return fs.nn.attention(q, k, v, causal=True)


def gradients(function):
    return fs.grad(lambda a, b, c: np.sin(function(a, b, c)).sum(), (0, 1, 2))


def strided(x, w, b):
    return fs.nn.conv2d(x, w / 8, b, stride=2, padding=1)


CASES = {
    "attention": (causal, (2, 70, 24), (2, 101, 24), (2, 101, 19)),
    "decoding": (causal, (4, 1, 40), (2, 1100, 40), (2, 1100, 24)),
    "attention's gradient": (gradients(causal), (1, 45, 17), (1, 70, 17), (1, 70, 9)),
    "convolution": (strided, (2, 5, 13, 18), (37, 5, 3, 3), (37,)),
    "winograd": (lambda x, w: fs.nn.conv2d(x, w, padding=1), (2, 33, 22, 29), (70, 33, 3, 3)),
    "depthwise": (lambda x, w: fs.nn.conv2d(x, w, groups=21), (2, 21, 11, 19), (21, 1, 3, 3)),
    "product": (lambda a, b, c: np.maximum(a @ b + c, 0), (67, 1030), (1030, 131), (131,)),
    "thin product": (lambda a, b: a @ b.T, (3, 517), (45, 517)),
    "transpose": (lambda x: x.T.copy(), (131, 77)),
    "streamed": (lambda x, y: x * 2 + y, (301, 517), (517,)),
    "variance": (lambda x: x.var(), (100_003,)),
    "distances": (lambda a, b: ((a[:, None] - b) ** 2).sum(-1), (37, 19), (101, 19)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64(name):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    operands = [fenced(math.prod(shape), np.dtype(np.float32), True).reshape(shape) for shape in shapes]
    for operand in operands:
        operand[...] = rng.standard_normal(operand.shape)
    results, expected = fs.jit(function)(*operands), function(*(x.astype(np.float64) for x in operands))
    for result, exact in zip(results, expected) if isinstance(results, tuple) else [(results, expected)]:
        np.testing.assert_allclose(result, exact, rtol=0, atol=1e-5 * np.abs(exact).max())


@pytest.mark.parametrize("rows", [1, 40])
def test_packed_weights_are_read_within_their_bytes(rows):
    rng, data = np.random.default_rng(0), fenced(21 * 288, np.dtype(np.uint8), True).reshape(21, 288)
    data[...] = rng.integers(0, 256, data.shape)
    data[:, 1::144] = data[:, 3::144] = 32
    matrix, x = fs.nn.QuantizedMatrix.from_gguf(data, "Q4_K"), rng.standard_normal((rows, 512), np.float32)
    exact = x.astype(np.float64) @ matrix.T
    np.testing.assert_allclose(fs.jit(lambda x: x @ matrix.T)(x), exact, rtol=0, atol=1e-5 * np.abs(exact).max())
