"""Each way that a CPU multiplies matrices. The values are quarters, so that a sum in any order is exact."""

import re

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, bfloat16, sample

SHAPES = {
    "panels over several slabs": ("nn", 70, 2100, 53),
    "panels from the transpose": ("nt", 70, 77, 53),
    "a transposed left operand in place": ("tn", 37, 300, 61),
    "a transposed left operand in bands": ("tn", 512, 35, 77),
    "a transposed left operand whose slab crowds the cache": ("tn", 128, 300, 61),
    "a few rows over wide panels": ("nn", 19, 203, 1030),
    "streamed": ("nn", 7, 45, 1101),
    "streamed under one row": ("nn", 1, 45, 1101),
    "inner products": ("nt", 7, 4203, 29),
    "inner products with one row": ("nt", 1, 1027, 515),
    "few columns": ("nn", 301, 259, 3),
    "few columns of a transpose": ("tn", 301, 259, 3),
    "a short sum": ("nn", 71, 19, 53),
    "a long sum": ("tn", 9, 8300, 21),
}
OFTEN = ["streamed", "inner products"]


def operands(layout, rows, depth, columns, dtype=np.float32, weights=None):
    x = sample((depth, rows), dtype).T if layout[0] == "t" else sample((rows, depth), dtype)
    shape = (columns, depth) if layout[1] == "t" else (depth, columns)
    w = sample(shape, weights or dtype, seed=1)
    return x, w.T if layout[1] == "t" else w, sample(columns, dtype, seed=2)


def dense(x, w, bias):
    return np.maximum(x @ w + bias, 0)


def assert_exact(function, *arguments, **options):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(fs.jit(function, **options)(*arguments), function(*arguments), strict=True)


@pytest.mark.parametrize("name", SHAPES)
def test_a_product_keeps_special_values_in_their_row_and_column(name):
    x, w, bias = operands(*SHAPES[name])
    w[-1, -1], w[0, 1] = np.inf, np.nan
    if len(x) > 1:
        x[-1, -1] = -np.inf
    assert_exact(dense, x, w, bias)


@pytest.mark.parametrize("name", [n if n in OFTEN else pytest.param(n, marks=pytest.mark.slow) for n in SHAPES])
def test_lanes_past_the_end_add_nothing_whatever_a_prologue_makes_of_them(name):
    x, w, _ = operands(*SHAPES[name])
    assert_exact(lambda x, w: (1 / x) @ (1 / w), np.exp2(np.round(x)), np.exp2(np.round(w)))


@pytest.mark.parametrize("weights", [np.float16, bfloat16, np.int8])
@pytest.mark.parametrize("name", OFTEN)
def test_narrow_weights_are_widened_in_registers(name, weights):
    def layer(x, w, scale):
        return x @ (w.astype(np.float32) * scale) if w.dtype == np.int8 else x @ w

    arguments = operands(*SHAPES[name], weights=weights)
    assert len(fs.jit(layer).compile(*arguments).kernels) == 1
    assert_exact(layer, *arguments)


@pytest.mark.parametrize("name", [n if n in OFTEN else pytest.param(n, marks=pytest.mark.slow) for n in SHAPES])
def test_a_product_serves_any_inner_size(name):
    layout, rows, depth, columns = SHAPES[name]
    x, w, bias = operands(layout, rows, depth, columns)
    compiled = fs.jit(dense, dynamic={"x": {1: "K"}, "w": {0: "K", 1: "N"}, "bias": {0: "N"}})
    for sizes in [(depth, columns), (depth + 37, 2), (5, columns + 9), (0, 3), (1, 1)]:
        x, w, bias = operands(layout, rows, *sizes)
        np.testing.assert_array_equal(compiled(x, w, bias), dense(x, w, bias))


@pytest.mark.parametrize("rows", [7, 71])
def test_a_last_strip_updates_each_row_once(rows):
    def update(c, x, w):
        c -= x @ w

    x, w, _ = operands("nn", rows, 19, 53)
    c = sample((rows, 53), np.float32)
    expected = c - x @ w
    fs.jit(update)(c, x, w)
    np.testing.assert_array_equal(c, expected)


def test_a_long_sum_with_few_results_is_shared_among_threads():
    program = fs.jit(lambda x, g: x.T @ g).compile(*[fs.Spec((1 << 20, 64), "float32")] * 2)
    assert "tensor<64x64x64xf32>" in program.stages["fused"]


def test_a_large_left_operand_is_transposed_once():
    x, w, bias = operands("tn", 1031, 517, 509)
    assert "faster in this layout" in str(fs.jit(dense).compile(x, w, bias).explain())
    assert_exact(dense, x, w, bias)


@pytest.mark.parametrize("target", ["cpu:sse4", "cpu:avx512", "cpu:neon"])
@pytest.mark.parametrize(
    "name", [n if n == "inner products" else pytest.param(n, marks=pytest.mark.slow) for n in SHAPES]
)
def test_a_product_compiles_for_other_vectors(name, target):
    assert fs.jit(dense).compile(*operands(*SHAPES[name]), target=target).stages["asm"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "int8", "bool"])
@pytest.mark.parametrize("name", SHAPES)
def test_products_of_other_dtypes(name, dtype):
    assert_exact(lambda x, w, _: x @ w, *operands(*SHAPES[name], dtype))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_products_of_random_shapes(seed):
    rng = np.random.default_rng(seed)
    layout, batch = rng.choice(["nn", "nt", "tn", "tt"]), rng.choice([1, 1, 3])
    rows, columns = (int(2 ** rng.uniform(0, 9)) for _ in range(2))
    x, w, bias = operands(layout, batch * rows, int(2 ** rng.uniform(2, 13)), columns, rng.choice(["f4", "f8"]))
    left = [lambda x: x, abs, lambda x: x[..., ::-1]][seed % 3]
    assert_exact(lambda x, w, bias: dense(left(x), w, bias), x.reshape(batch, rows, -1), w, bias)


def test_a_vector_times_a_matrix_of_few_columns_is_a_plain_sum():
    v, m = np.arange(1000.0, dtype=np.float32) % 7, np.arange(3000.0, dtype=np.float32).reshape(-1, 3) % 5
    program = fs.jit(np.matmul).compile(v, m)
    np.testing.assert_array_equal(program(v, m), v @ m, strict=True)
    assert "fusile.contract" not in program.stages["fused"]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1030, 132, 49), (37, 20, 197)])
def test_an_epilogue_with_work_for_each_row_and_a_long_formula(rows, depth, columns):
    def formula(x, w, variance):
        return np.tanh(x @ w / 1024 * (1 / np.sqrt(variance + 1)))

    x, w = sample((rows, depth), np.float32), sample((depth, columns), np.float32, seed=1)
    variance = np.arange(rows, dtype=np.float32)[:, None]
    assert_same(fs.jit(formula)(x, w, variance), formula(x, w, variance))


def test_a_long_epilogue_leaves_the_sums_their_registers():
    specs = fs.Spec((128, 400), "float32"), fs.Spec((400, 20), "float32")
    text = fs.jit(lambda x, w: np.tanh(np.exp(x @ w))).compile(*specs, target="cpu:avx2").stages["asm"]
    (loop,) = (block for block in re.split(r"\.LBB\w+:", text) if block.count("vfmadd231ps") == 12)
    assert "(%rsp)" not in loop
