"""fs.grouped_matmul, against one matrix for each row."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fusile as fs
from tests.nn.layer_checks import close, normal

slow = pytest.mark.slow


def by_rows(x, w, sizes):
    groups = (np.arange(len(x))[:, None] >= np.cumsum(sizes)).sum(1)
    return np.einsum("nk,nkm->nm", x, np.concatenate([w, np.zeros_like(w[:1])])[groups])


def with_gradients(x, w, sizes, g):
    y, pull = fs.vjp(lambda x, w: fs.grouped_matmul(x, w, sizes), x, w)
    return y, *pull(g)


def expected(x, w, sizes, g):
    x, w, g = (np.asarray(each, float) for each in (x, w, g))
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes))):
        own = slice(end - size, end)
        y[own], dx[own], dw[group] = x[own] @ w[group], g[own] @ w[group].T, x[own].T @ g[own]
    return y, dx, dw


def check(function, sizes, rows, depth, width, dtype=np.float32):
    """What no group uses is NaN, and must not be read."""
    sizes = np.array(sizes, np.int32)
    shapes = (rows, depth), (len(sizes), depth, width), (rows, width)
    x, w, g = (normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    x[sizes.sum() :], w[sizes == 0], g[sizes.sum() :] = np.nan, np.nan, np.nan
    for actual, wanted in zip(function(x, w, sizes, g), expected(x, w, sizes, g), strict=True):
        assert actual.dtype == dtype
        close(np.asarray(actual), wanted, scale=2 * max(rows, depth, width) ** 0.5)


def test_one_program_serves_any_rows_and_sizes(target):
    rows = fs.Spec(("N", 200), "float32"), fs.Spec(("N", 37), "float32")
    program = fs.jit(with_gradients).compile(rows[0], fs.Spec((4, 200, 37), "float32"), np.zeros(4, np.int32), rows[1])
    cases = [([0, 0, 0, 0], 0), ([0, 0, 1, 0], 1), ([0, 0, 0, 0], 3), ([12, 0, 13, 5], 41), ([1, 130, 0, 9], 140)]
    for sizes, count in cases + [([0, 1100, 3, 600], 2500)] * (target == "cpu"):
        check(program, sizes, count, 200, 37)


SHAPES = [(1, 1, 1), (9, 1, 40), (9, 40, 1), (1, 64, 64), (7, 3, 2), (300, 520, 5), (260, 5, 300), (150, 1100, 130)]


@slow
@pytest.mark.parametrize("shape", [*SHAPES, (0, 4, 4), (4, 0, 4), (4, 4, 0)], ids=str)
def test_shapes(target, shape):
    rows, function = shape[0], fs.jit(with_gradients)
    for sizes in ([0, rows, 0], [rows // 30, rows // 2, rows // 3], [rows], []):
        check(function, sizes, *shape)


@pytest.mark.parametrize("dtype", [np.float16, *(pytest.param(each, marks=slow) for each in (bfloat16, np.float64))])
def test_floats(target, dtype):
    check(fs.jit(with_gradients), [3, 0, 25], 30, 32, 20, dtype)


@slow
def test_every_size_may_be_symbolic(target):
    specs = [fs.Spec(shape, "float32") for shape in [("N", "K"), ("G", "K", "M"), ("N", "M")]]
    program = fs.jit(with_gradients).compile(*specs[:2], fs.Spec(("G",), "int32"), specs[2])
    for sizes, *shape in [([], 3, 2, 2), ([2], 3, 1, 1), ([2, 1], 3, 0, 2), ([0, 1] * 9 + [70], 85, 33, 50)]:
        check(program, sizes, *shape)


def test_it_runs_uncompiled_and_eagerly():
    with fs.eager():
        check(fs.jit(with_gradients), [2, 0, 3], 6, 4, 5, bfloat16)
    assert fs.grouped_matmul([[1], [2], [3]], [[[10]], [[100]]], [1, 1]).tolist() == [[10], [200], [0]]


@pytest.mark.parametrize("dtypes", ["bh", *(pytest.param(pair, marks=slow) for pair in ("?f", "fd", "Ff", "ii"))])
def test_dtypes_promote_and_layouts_are_free(target, dtypes):
    x, w = (normal(24, 40) * 9).astype(dtypes[0]).T[::-1], (normal(3, 20, 24) * 9).astype(dtypes[1]).swapaxes(1, 2)
    x, sizes = x * 1j + x[::-1] if dtypes[0] == "F" else x, np.array([30, 9, 0, 9, 5], np.uint8)[::2]
    for function in (fs.grouped_matmul, fs.jit(fs.grouped_matmul)):
        np.testing.assert_allclose(np.asarray(function(x, w, sizes)), by_rows(x, w, sizes), 1e-4, 1e-3, strict=True)


@slow
def test_operands_are_computed_in_the_product(target):
    def both(product, x, w, scales, order, sizes):
        return (
            product(np.take(x, order, 0, mode="clip") * 2, w * scales[:, None, None], sizes),
            product(np.ones_like(x), w, sizes),
            product(x, np.broadcast_to(scales[:, None, None], w.shape), sizes),
            product(np.repeat(x[:20], 2, 0), np.pad(w[:, 1:], ((0, 0), (1, 0), (0, 0))), sizes),
        )

    operands = normal(40, 24), normal(3, 24, 20), normal(3), np.arange(40)[::-1], np.array([4, 0, 30])
    for actual, wanted in zip(fs.jit(both)(fs.grouped_matmul, *operands), both(by_rows, *operands)):
        close(np.asarray(actual), wanted, scale=30)


X, W, SIZES = normal(7, 3), normal(3, 3, 2), np.array([2, 0, 4])


def loss(product):
    return lambda x, w, sizes=SIZES: np.sin(product(x, w, sizes)).sum()


def agree(transformed, *operands):
    with fs.eager():
        wanted = transformed(loss(by_rows))(*operands)
    actual = fs.jit(transformed(loss(fs.grouped_matmul)))(*operands)
    for ours, theirs in zip(fs.tree.leaves(actual), fs.tree.leaves(wanted), strict=True):
        close(np.asarray(ours), theirs, scale=30)


def test_second_derivatives():
    agree(lambda f: lambda x, w: fs.jvp(fs.grad(f, (0, 1)), (x, w), (x, w)), X, W)


@slow
def test_hessian(target):
    agree(lambda f: fs.hessian(f, (0, 1)), X, W)


@pytest.mark.parametrize(
    "axes", [(0, None, 0), *(pytest.param(each, marks=slow) for each in [(0, 0, 0), (None, 0, None), (None, None, 0)])]
)
def test_gradients_of_a_batch(axes):
    stacks = normal(2, *X.shape), normal(2, *W.shape), np.array([SIZES, [0, 7, 0]])
    operands = [stack[0] if axis is None else stack for stack, axis in zip(stacks, axes)]
    agree(lambda f: fs.vmap(fs.grad(f, (0, 1)), axes), *operands)


def test_rows_that_the_loss_leaves_out_do_not_spoil_the_gradient():
    def masked(w, x):
        return np.where(np.arange(7)[:, None] > 0, fs.grouped_matmul(x, w, SIZES), 0).sum()

    with fs.eager():
        close(fs.grad(masked)(W, np.where(np.arange(7)[:, None] > 0, X, np.nan)), fs.grad(masked)(W, X))


def test_no_matrix_is_stored_for_a_row_or_a_tile():
    specs = [fs.Spec(shape, "float32") for shape in [(4096, 64), (64, 64, 64), (4096, 64)]]
    program = fs.jit(with_gradients).compile(*specs[:2], fs.Spec((64,), "int64"), specs[2], target="cuda:sm_90")
    assert int(re.search(r"tile.arena = \D?(\d+)", program.stages["tiled"])[1]) < 4096


def test_sizes_are_checked_on_each_call(target):
    for function in (fs.grouped_matmul, fs.jit(fs.grouped_matmul)):
        for sizes, message in [([2, -1, 3], "size -1"), ([2, 3, 3], "8 rows"), ([2**62] * 3, "more than `x` has")]:
            with pytest.raises(ValueError, match=message) as caught:
                np.asarray(function(X, W, np.array(sizes)))
            assert isinstance(caught.value, fs.Error)


@pytest.mark.parametrize(
    ("operands", "kind", "message"),
    [
        ((X[0], W, SIZES), ValueError, "shapes"),
        ((X[:, 1:], W, SIZES), ValueError, "shapes"),
        ((X, W, SIZES[1:]), ValueError, "shapes"),
        ((X, W, SIZES / 1), TypeError, "pass integers"),
        ((X > 0, W > 0, SIZES), TypeError, "pass numbers"),
    ],
)
def test_misuse(operands, kind, message):
    for function in (fs.grouped_matmul, fs.jit(fs.grouped_matmul)):
        with pytest.raises(kind, match=message) as caught:
            function(*operands)
        assert isinstance(caught.value, fs.Error)


@slow
def test_results_do_not_depend_on_the_threads():
    script = """
import zlib, numpy as np, fusile as fs
from tests.test_grouped import normal, with_gradients
operands = normal(700, 300), normal(4, 300, 90), np.array([5, 530, 0, 101]), normal(700, 90)
print([zlib.crc32(result) for result in fs.jit(with_gradients)(*operands)])
"""
    runs = (os.environ | {"FUSILE_THREADS": count} for count in "17")
    one, many = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in runs)
    assert one == many
