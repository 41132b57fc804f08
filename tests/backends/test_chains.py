"""Kernels of chained contractions, against NumPy: their tiles' edges, the tiles that they skip, and special values."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu.elementwise import apply
from tests.backends.cpu.harness import RUNNABLE, Loop
from tests.fuzz.fences import fenced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
slow = pytest.mark.slow
SYMBOLIC = {"q": {-2: "T"}, "k": {-2: "S"}, "v": {-2: "S"}}


def normal(*shapes, dtype=np.float32):
    """Each ends at a page that cannot be touched."""
    rng, arrays = np.random.default_rng(0), [fenced(math.prod(x), np.dtype(dtype), True).reshape(x) for x in shapes]
    for array in arrays:
        array[...] = rng.standard_normal(array.shape)
    return arrays


def operands(queries, keys, depth=12, width=9, heads=2, dtype=np.float32):
    return normal((heads, queries, depth), (heads, keys, depth), (heads, keys, width), dtype=dtype)


def positions(q, k):
    return np.arange(q.shape[-2])[:, None], np.arange(k.shape[-2])


def weights(scores):
    top = scores.max(-1, keepdims=True)
    e = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def masked(q, k, v, mask):
    return weights(np.where(mask, q @ k.mT * 0.25, -np.inf)) @ v


def plain(q, k, v):
    return weights(q @ k.mT * 0.25) @ v


def causal(q, k, v):
    i, j = positions(q, k)
    return masked(q, k, v, j <= i)


def window(q, k, v, end, span):
    i, j = positions(q, k)
    i = i + (end - q.shape[-2])
    return masked(q, k, v, ~(j > i) & (i - j < span))


def causal_gradient(q, k, v, g):
    return fs.vjp(causal, q, k, v)[1](g)


def gradient_by_hand(q, k, v, g):
    q, k, v, g = (x.astype(np.float64) for x in (q, k, v, g))
    i, j = positions(q, k)
    p, dp = weights(np.where(j <= i, q @ k.mT * 0.25, -np.inf)), g @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * 0.25
    shared = tuple(axis for axis in range(q.ndim - 2) if k.shape[axis] == 1)
    return ds @ k, (ds.mT @ q).sum(shared, keepdims=True), (p.mT @ g).sum(shared, keepdims=True)


def count_chains(program):
    """A chain that tiling does not recognise would still give the right answer, in plain loops."""
    count = sum(kernel.kind == "chain" for kernel in program.kernels)
    assert program.stages["tiled"].count("tile.chained") == count
    return count


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def check(function, *arguments, tolerance=1e-5, **options):
    program = fs.jit(function, **options).compile(*arguments)
    assert count_chains(program) == 1
    assert_close(program(*arguments), function(*arguments), tolerance)
    return program


def test_one_program_serves_every_length(target):
    program = check(causal, *operands(70, 70), dynamic=SYMBOLIC)
    for queries, keys in [(0, 3), (1, 1), (2, 200), (33, 5), (101, 103)]:
        arguments = operands(queries, keys)
        assert_close(program(*arguments), causal(*arguments))


def test_a_window_may_lie_anywhere(target):
    q, k, v = operands(40, 210, heads=1)
    program = check(window, q, k, v, np.array(150), np.array(30))
    for end, span in [(0, 5), (17, 1), (210, 100), (230, 7), (100, 0), (100, 2**63 - 1), (-(2**50), 9), (2**50, 2**51)]:
        arguments = q, k, v, np.array(end), np.array(span)
        assert_close(program(*arguments), window(*arguments))

    # Were a hidden tile multiplied, this would show.
    q, k, v = operands(40, 210, heads=1)
    expected = window(q, k, v, 50, 5), window(q, k, v, 210, 5)
    for end, hidden, answer in zip((50, 210), (slice(130, None), slice(120)), expected):
        poisoned = v.copy()
        poisoned[:, hidden] = np.nan
        assert_close(program(q, k, poisoned, np.array(end), np.array(5)), answer)


def test_a_window_without_limit_may_start_before_the_keys(target):
    check(window, *operands(40, 35, heads=1), np.array(35), np.array(2**63 - 1))


@pytest.mark.parametrize(
    "hashed", [lambda i, j: j * 2**26 - i, lambda i, j: j - i + (2**31 - 9)], ids=["times", "plus"]
)
def test_a_mask_wraps_in_int32(hashed):
    def scrambled(q, k, v):
        return masked(q, k, v, hashed(*(x.astype(np.int32) for x in positions(q, k))) > 0)

    check(scrambled, *operands(8, 70, heads=1))


def test_special_values(target):
    q, k, v = operands(37, 230, heads=1)
    mask = np.ones((37, 230), bool)
    mask[3], mask[16:, :200], mask[5, 1:] = False, False, False
    q[0, 6], q[0, 7, 0], q[0, 8] = np.nan, np.inf, 1e4 * q[0, 8]
    v[0, 220, 2], v[0, 221, 3] = np.inf, np.nan
    mask[:, 220:222] = mask[:, 220:222] | (np.arange(37)[:, None] > 5)
    program = fs.jit(masked).compile(q, k, v, mask)
    actual, expected = program(q, k, v, mask), masked(q, k, v, mask)
    assert count_chains(program) == 1
    # A hidden value need not spread its NaN.
    assert_close(actual[0, 6:], expected[0, 6:])
    assert_close(actual[..., 4:], expected[..., 4:])
    assert not actual[0, 3, 4:].any() and np.array_equal(actual[0, 5, 4:], v[0, 0, 4:])


@pytest.mark.parametrize("groups", [pytest.param(1, marks=slow), 3])
@pytest.mark.parametrize(("queries", "keys"), [(37, 50), pytest.param(130, 130, marks=slow)])
def test_a_cpu_makes_the_whole_gradient_in_one_kernel(queries, keys, groups):
    arguments = normal((8, groups, queries, 12), (8, 1, keys, 12), (8, 1, keys, 20), (8, groups, queries, 20))
    program = fs.jit(causal_gradient).compile(*arguments)
    assert count_chains(program) == 2
    for actual, expected in zip(program(*arguments), gradient_by_hand(*arguments)):
        assert_close(actual, expected, 5e-5)


@slow
@pytest.mark.parametrize("heads", [2, 8])
def test_one_gradient_serves_every_length(heads, target):
    def arguments_for(queries, keys):
        return *operands(queries, keys, 33, 16, heads), *normal((heads, queries, 16))

    program = fs.jit(causal_gradient, dynamic=SYMBOLIC | {"g": {-2: "T"}}).compile(*arguments_for(70, 90))
    assert count_chains(program) == (2 if target == "cpu" and heads == 8 else 3)
    for arguments in (arguments_for(*lengths) for lengths in [(1, 1), (5, 40), (107, 99)]):
        for actual, expected in zip(program(*arguments), gradient_by_hand(*arguments)):
            assert_close(actual, expected, 5e-5)


def test_tensor_cores_keep_the_digits_of_float32_weights(compiled_too):
    q, k, v = operands(40, 70, 16, 16, 1, ml_dtypes.bfloat16)
    v[0, 0, 3] = np.inf
    program = check(causal, q, k, v, tolerance=2e-6, target="triton-interpreter")
    assert "input_precision" not in program.stages["triton"]


@slow
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("sizes", [(64, 64, 64, 64), (17, 301, 2, 130), (150, 33, 80, 3)], ids=str)
def test_dtypes_and_widths(dtype, sizes, target):
    tolerance = {np.float64: 1e-13, np.float16: 4e-3}.get(dtype, 1e-5)
    check(causal, *operands(*sizes, dtype=dtype), tolerance=tolerance)


@slow
@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda x: x[:, ::-1, ::-1],
        lambda x: np.ascontiguousarray(x.mT).mT,
        lambda x: np.pad(x, [(0, 0), (0, 0), (0, 1024 - x.shape[-1])])[..., : x.shape[-1]],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
)
def test_layouts(lay_out, target):
    check(plain, *map(lay_out, operands(50, 512)))


@slow
def test_symbolic_widths(target):
    program = check(causal, *operands(40, 40), dynamic={"q": {2: "D"}, "k": {2: "D"}, "v": {2: "E"}})
    for depth, width in [(0, 3), (1, 1), (37, 600)]:
        arguments = operands(40, 40, depth, width)
        assert_close(program(*arguments), causal(*arguments), 3e-5)


@slow
@pytest.mark.parametrize("name", ["cpu:sse4", "cpu:avx2", "cpu:avx512", "cpu:neon"])
def test_each_vector_width(name):
    arguments = *operands(83, 83, 20, 40, 8), *normal((8, 83, 40))
    program = fs.jit(causal_gradient, target=name).compile(*arguments)
    assert count_chains(program) == 2 and program.stages["asm"]
    if name in [target.name for target in RUNNABLE]:
        for actual, expected in zip(program(*arguments), gradient_by_hand(*arguments)):
            assert_close(actual, expected, 5e-5)


@slow
def test_a_long_row_is_summed_accurately():
    q, k, v = operands(20, 200_000, heads=1)
    exact = plain(*(x.astype(np.float64) for x in (q, k, v + 1)))
    assert_close(fs.jit(plain)(q, k, v + 1), exact, 2e-6)


@slow
@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
@pytest.mark.parametrize(("dtype", "tf32"), [("float16", False), ("float32", True), ("float32", False)])
def test_a_gpu_spills_nothing(name, dtype, tf32):
    pytest.importorskip("triton")
    from fusile.backends.triton import report
    from fusile.backends.triton.runtime.architectures import architecture_named

    program = fs.jit(causal, target=name, tf32=tf32).compile(*[fs.Spec((48, 1000, 128), dtype)] * 3)
    ((_, binary),) = report.chosen(program._compiled.plan, architecture_named(name))
    assert binary.spilled_bytes == 0
    if dtype == "float16" or tf32:
        assert re.search("mma|mfma", binary.texts.get("ptx") or binary.texts["amdgcn"])


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)], ids=str)
def test_decay_is_exp_to_within_an_ulp_of_one(dtype):
    x = np.concatenate([-np.geomspace(1e-9, 800, 5000), [0, -np.inf, np.nan]]).astype(dtype)
    for target in RUNNABLE:
        (actual,) = Loop(lambda x: apply("decay", x), [dtype], target)(x)
        assert np.abs(actual - np.exp(x.astype(np.longdouble)))[:-1].max() <= np.finfo(dtype).eps
        assert actual[-3] == 1 and actual[-2] == 0 and np.isnan(actual[-1])
        assert np.all((actual[:-1] >= 0) & (actual[:-1] <= 1))
