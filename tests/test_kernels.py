"""What whole programs compile to, and the promises about numbers that only the back end can keep."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import fusile as fs

rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def residual_layer_norm(x, residual, gain, bias):
    h = x + residual
    return h, (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5) * gain + bias


def jacobi(u):
    new = u.copy()
    new[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new


def periodic_laplacian(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def adam_in_place(p, g, m, v):
    m *= 0.9
    m += 0.1 * g
    v[:] = 0.999 * v + 0.001 * g * g
    p -= 1e-3 * m / (np.abs(v) ** 0.5 + 1e-2)


def accelerations(position):
    d = position[None] - position[:, None]
    r2 = (d * d).sum(-1) + 0.01
    return (d / (r2 * np.sqrt(r2))[..., None]).sum(1)


ONE_KERNEL = {
    "softmax of gelu": (lambda x: softmax(gelu(x)), [(301, 517)]),
    "softmax of short rows": (softmax, [(1003, 10)]),
    "residual and layer norm": (residual_layer_norm, [(5, 67, 200), (5, 67, 200), (200,), (200,)]),
    "stencil": (jacobi, [(203, 317)]),
    "periodic stencil": (periodic_laplacian, [(203, 317)]),
    "dense layer": (lambda x, w, b: gelu(x @ w + b), [(3, 43, 600), (600, 130), (130,)]),
    "dense layer on one row": (lambda x, w, b: np.maximum(x @ w + b, 0), [(1, 600), (600, 130), (130,)]),
    "adam in place": (adam_in_place, [(70001,)] * 4),
    "nearest centroid": (lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), [(501, 32), (20, 32)]),
    "pairwise forces": (accelerations, [(300, 3)]),
}


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel_with_no_temporary(name, is_symbolic):
    function, shapes = ONE_KERNEL[name]
    ours = [normal(*shape) for shape in shapes]
    theirs = [array.astype("float64") for array in ours]
    specs = [fs.Spec(("B", *s[1:]) if is_symbolic and s == shapes[0] else s, "float32") for s in shapes]
    program = fs.jit(function).compile(*specs)
    assert len(program.kernels) == 1, program.explain()
    assert "tile.arena = 0" in program.stages["tiled"]
    for got, want in zip([program(*ours), *ours], [function(*theirs), *theirs]):
        if want is not None:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-4)  # Against float64, with sums of 600 products.


def test_explain_says_why_a_kernel_ends():
    text = fs.jit(lambda x, w: softmax(x @ w)).compile(normal(64, 64), normal(64, 64)).explain()
    assert text.startswith("2 kernels")
    assert "because it is read by a reduction" in text
    assert "test_kernels.py:" in text


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cpu:sse4", r"mulps\s.*%xmm"),
        ("cpu:avx2", r"vfmadd.*%ymm"),
        ("cpu:avx512", r"vfmadd.*%zmm"),
        ("cpu:neon", r"fmla\s.*\.4s"),
    ],
)
@pytest.mark.parametrize("name", ["softmax of gelu", "dense layer"])
def test_every_target_gets_vectors_of_its_own_width(name, target, instruction):
    function, shapes = ONE_KERNEL[name]
    program = fs.jit(function).compile(*(fs.Spec(shape, "float32") for shape in shapes), target=target)
    assert re.search(instruction, program.stages["asm"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3_000_001,), (9, 300_001), (2000, 1500)])
def test_long_sums_are_as_accurate_as_pairwise_ones(shape, dtype):
    row_sums = fs.jit(lambda x: (x.sum(-1), x.sum()))
    for x in (np.full(shape, 0.1, dtype), rng.random(shape).astype(dtype)):
        row = x.reshape(-1, shape[-1])[0]
        rows, total = row_sums(x)
        for got, pairwise, exact in [(rows.flat[0], row.sum(), math.fsum(row)), (total, x.sum(), math.fsum(x.flat))]:
            assert abs(float(got) - exact) <= max(abs(float(pairwise) - exact), 2 * np.spacing(pairwise))


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_long_sum_keeps_special_values(special):
    x = np.ones((2, 50_000), "float32")
    x[1, 777] = special
    np.testing.assert_array_equal(fs.jit(lambda x: x.sum(1))(x), x.sum(1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_sum_that_overflows_at_its_very_end_is_infinite(dtype):
    x = np.zeros((2, 8192), dtype)
    x[:, 0] = x[:, -64] = np.finfo(dtype).max  # One lane gets both, at every vector width.
    x[1] *= -1
    np.testing.assert_array_equal(fs.jit(lambda x: x.sum(1))(x), [np.inf, -np.inf])


@pytest.mark.parametrize("length", [65536, 100_003])
def test_a_long_argmax_finds_the_first_extremum_or_nan(length):
    search = fs.jit(lambda x: (x.argmax(), x.argmin()))
    for places in ([0], [length - 1], [16383, 16384], [70_000 % length, 20_000]):
        for value in (5.0, -np.inf, np.nan):
            x = np.zeros(length, "float32")
            x[places] = value
            assert search(x) == (x.argmax(), x.argmin())
    assert search(np.full(length, -np.inf, "float32")) == (0, 0)


def test_results_do_not_depend_on_the_number_of_threads():
    script = """if True:
        import hashlib, numpy as np, fusile as fs
        x = np.random.default_rng(0).standard_normal((700, 1100), "float32")
        parts = fs.jit(lambda x: (x.sum(), x.std(0), x.sum(1), x @ x.T, x[:3] @ x.T, x[0, :700] @ x))(x)
        print(hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest())"""
    digests = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"FUSILE_THREADS": count})
        for count in ("1", "2", "7")
    }
    assert len(digests) == 1


@pytest.mark.parametrize(("length", "rounds"), [(52, 40), (1002, 8), (100_002, 5)])
def test_a_chain_of_shuffles_keeps_its_offsets_small(length, rounds):
    def shuffle(x):
        for _ in range(rounds):
            x = x.reshape(2, -1).T.ravel()
        return x

    x = np.arange(length)
    np.testing.assert_array_equal(fs.jit(shuffle)(x), shuffle(x))


def test_doubling_an_array_does_not_double_the_kernels():
    def double(x):
        for _ in range(16):
            x = np.concatenate([x, x])
        return x

    program = fs.jit(double).compile(np.arange(3))
    assert len(program.kernels) < 50
    np.testing.assert_array_equal(program(np.arange(3)), double(np.arange(3)))


def test_a_broadcast_argument_may_become_empty():
    column_sums, row = fs.jit(lambda x: x.sum(0), dynamic={"x": {0: "B"}}), np.ones(1_000_000)
    for count in (3, 0):
        np.testing.assert_array_equal(column_sums(np.broadcast_to(row, (count, len(row)))), count * row)


def test_a_temporary_too_large_for_64_bits_is_an_error():
    def cubed(x):
        return np.cumsum(x[:, None, None] * x[:, None] * x, axis=0).sum()

    x = np.ones(2**21)
    with pytest.raises(MemoryError):
        fs.jit(cubed, dynamic={"x": {0: "N"}})(x)
    with pytest.raises(fs.Error, match="too big"):
        fs.jit(cubed)(x)


def test_offsets_and_counts_pass_two_to_the_31():
    x = np.zeros(2**31 + 1000, "uint8")  # Pages that are only read take no memory.
    x[-3], x[5] = 9, 2
    function = fs.jit(
        lambda x, at: (x.sum(), x.argmax(), x[at], x[::-1][:4] + 1, x[: 2**31].reshape(-1, 2**16).max(0)[5])
    )
    total, largest, picked, last, column = function(x, np.array([len(x) - 3, 5]))
    assert (total, largest, list(picked), list(last), column) == (11, len(x) - 3, [9, 2], [1, 1, 10, 1], 2)


def test_a_wide_stencil_stores_few_of_its_terms():
    def blur(x):
        return sum([x[i : i + 40, j : j + 40] * (i + j / 4) for i in range(13) for j in range(13)])

    x = np.arange(52.0 * 52).reshape(52, 52)
    program = fs.jit(blur).compile(x)
    assert len(program.kernels) <= 3
    assert all(len(kernel.outputs) <= 2 for kernel in program.kernels)  # A cut stores the sum so far, and a term.
    np.testing.assert_array_equal(program(x), blur(x))


@pytest.mark.parametrize("dynamic", [None, {"u": {0: "M", 1: "N"}}])
def test_a_padded_stencil_is_right_on_both_sides_of_its_interior(dynamic):
    def spread(u):
        total = sum(np.pad(u, ((i, 2 - i), (9 * j, 18 - 9 * j))) * (i - j) for i in range(3) for j in range(3))
        return total, total.sum(1)

    jitted = fs.jit(spread, dynamic=dynamic)
    for shape in [(7, 301), (1, 128), (3, 2)]:
        u = rng.integers(-9, 9, shape).astype("float32")
        np.testing.assert_equal(jitted(u), spread(u))


def test_a_sum_of_many_products_keeps_few_of_them():
    def total(x, ws):
        result = x @ ws[0]
        for w in ws[1:]:
            result = result + x @ w
        return result

    x, ws = normal(64, 64), [normal(64, 64) for _ in range(30)]
    program = fs.jit(total).compile(x, ws)
    assert int(re.search(r"tile.arena = (\d+)", program.stages["tiled"])[1]) <= 3 * x.nbytes
    np.testing.assert_allclose(program(x, ws), total(x, ws), atol=1e-3)


def test_a_long_sum_over_a_generator_keeps_none_of_its_terms():
    def blur(x, w):
        return sum(w[i, j] * x[i : i + 40, j : j + 40] for i in range(13) for j in range(13))

    x = np.arange(52.0 * 52).reshape(52, 52)
    program = fs.jit(blur).compile(x, x[:13, :13])
    assert len(program.kernels) <= 4 and "x40x40x" not in program.stages["fused"]
    np.testing.assert_array_equal(program(x, x[:13, :13]), blur(x, x[:13, :13]))
