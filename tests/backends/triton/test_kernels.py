"""What only a GPU's kernels do, on the interpreter: splits, scans, atomics, merges, tiles and wide offsets."""

import functools
import re

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton import launcher
from fusile.backends.triton.library import RESERVED
from fusile.passes.decompose import sorts
from tests.oracle import FLOATS, assert_same, bfloat16, check, define, edge_values, sample

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("compiled_too")]

rng = np.random.default_rng(0)
jit = functools.partial(fs.jit, target="triton-interpreter")


def run(function, *arguments, **options):
    """Compare with NumPy, and give the program."""
    jitted = jit(function, **options)
    check(function, *arguments, jitted=jitted)
    return jitted.compile(*arguments)


def kinds(program):
    return [kernel.kind for kernel in program.kernels]


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_a_row_that_fits_in_registers_is_read_once():
    source = run(softmax, sample((9, 3000), "f4")).stages["triton"]
    assert source.count("tl.load") == 1 and "in range" not in source


def test_a_longer_row_takes_passes_and_no_memory():
    program = run(softmax, sample((2, 10_000), "f4"))
    assert kinds(program) == ["reduction"] and "tile.arena = 0" in program.stages["tiled"]


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [((200_003,), None, 2), ((3, 70_000), 1, 2), ((9001, 20), 0, 2), ((50, 3, 1000), (0, 2), 2), ((300, 2000), 1, 1)],
)
def test_a_long_reduction_is_split_only_if_the_rest_is_short(shape, axis, kernels):
    assert len(run(lambda x: x.sum(axis), sample(shape, "f4")).kernels) == kernels


@pytest.mark.parametrize(("shape", "axis"), [((100_003,), 0), ((2, 65536), 1), ((30_001, 3), 0)])
def test_a_long_search_finds_the_first_extremum_or_nan(shape, axis):
    search, length = jit(lambda x: (x.argmax(axis), x.argmin(axis))), shape[axis]
    for places, value in [([length - 1], 5), ([8191, 8192], -np.inf), ([29_000, 20_000], np.nan), (np.s_[:], -np.inf)]:
        x = np.zeros(shape, "f4")
        np.moveaxis(x, axis, 0)[places] = value
        assert_same(search(x), (x.argmax(axis), x.argmin(axis)))
    assert search.compile(x)._compiled.plan.temporaries


def test_a_symbolic_length_is_split_whatever_it_was_at_first():
    def function(x):
        return x.sum(), x.cumsum()

    jitted = jit(function, dynamic={"x": {0: "N"}})
    for length in (5, 0, 1, 8192, 8193, 40_000):
        check(function, sample(length, "i4"), jitted=jitted)
    assert len(jitted._programs) == 1


@pytest.mark.parametrize("code", ["x.sum()", "x.max(0)", "x.argmin(0)", "x[:, 0] @ x[:, 1]", "x.T @ x"])
def test_programs_share_a_symbolic_axis_when_it_turns_out_long(code):
    function = define(code, "x")
    program = jit(function).compile(fs.Spec(("N", 8), "f4"))
    kernels = program._compiled.plan.kernels.values()
    assert max(kernel.grid(kernel.configs[0], {"N": 10**7}) for kernel in kernels) > 500
    for length in (1, 3001, 20_000):
        check(function, sample((length, 8), "f4"), jitted=program)


@pytest.mark.parametrize("x", [[0] + [1e3] * 63, [1e-30, 1, 1e20, 1e20]])
def test_a_running_product_overflows_only_where_numpys_does(x):
    run(np.cumprod, np.array(x, "f4"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_sum_is_as_accurate_as_a_pairwise_one(dtype):
    x = np.full(1_000_001, 0.1, dtype)
    exact = float(x[0]) * len(x)
    assert abs(float(jit(np.sum)(x)) - exact) <= max(abs(float(x.sum()) - exact), 2 * np.spacing(x.sum()))


@pytest.mark.parametrize("shape", [(7,), (5000,), (3, 2500), (700, 40), (70_001,), (2, 66_000), (9000, 5)])
def test_running_sums_hand_on_from_block_to_block(shape):
    axis = int(np.argmax(shape))
    x = sample(shape, "f4")
    spoiled = x.copy()
    spoiled.flat[2 * x.size // 3] = np.nan
    run(
        lambda x, y: (x.cumsum(axis), np.maximum.accumulate(y, axis), np.ones(shape, "i1").cumsum(axis, "i1")),
        x,
        spoiled,
    )


@pytest.mark.parametrize("length", [5, 5000, 70_001])
def test_a_running_sum_of_negative_zeros_keeps_their_sign(length):
    assert np.signbit(jit(np.cumsum)(np.full(length, -0.0))).all()


def test_a_fold_that_cannot_be_regrouped_goes_in_order():
    assert "cumsum" not in run(lambda x: np.subtract.accumulate(x, 1), sample((70, 30))).stages["triton"]


@pytest.mark.parametrize("count", [5, 3000])
def test_the_last_write_to_a_place_stays(count):
    def write(x, y, rows, columns, values):
        x[rows] = values
        y[rows, columns] = values[:, 0]

    places = rng.integers(-4, 4, (2, count))
    program = run(write, np.zeros((9, 40)), np.zeros((9, 6)), *places, rng.random((count, 40)))
    assert ("atomic_max" in program.stages["triton"]) == (count > 16)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", bfloat16, "f4", "f8"])
def test_unbuffered_updates_of_repeated_places(dtype):
    names = {"f": "subtract fmax fmin", "V": "fmax", "b": "logical_xor"}
    names = "add maximum minimum " + names.get(np.dtype(dtype).kind, "subtract bitwise_and bitwise_or bitwise_xor")
    ufuncs = [getattr(np, name) for name in names.split()]

    def update(tables, at, values, extremes):
        for ufunc, table in zip(ufuncs, tables):
            ufunc.at(table, at, values if ufunc in (np.add, np.subtract) else extremes)

    at, extremes = rng.integers(40, size=100), rng.choice(edge_values(dtype), 100)
    tables = [sample(41, dtype) for _ in ufuncs]
    source = run(update, tables, at, sample(100, dtype), extremes).stages["triton"]
    assert "in range" not in source


def test_an_update_with_no_atomic_takes_its_indices_in_order():
    def update(x, at, values):
        np.multiply.at(x, at, values)

    source = run(update, sample((4, 50)), rng.integers(4, size=30), sample((30, 50), seed=1)).stages["triton"]
    assert re.search(r"debug_barrier\(\)\n.*tl\.load\(out0", source)


def test_a_store_over_what_other_threads_read_waits_for_them():
    def swap(x, y):
        old = x + 1
        x[...] = y.T
        return old

    def double(x):
        x *= 2

    assert "debug_barrier" in run(double, sample((70, 50))).stages["triton"]
    assert "debug_barrier" not in run(lambda x: x * 2, sample((70, 50))).stages["triton"]
    run(swap, sample((70, 50)), sample((50, 70), seed=1))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((20_001,), 0, "f4"), ((16_385, 2), 0, "i8"), ((17_000,), 0, "?")]
)
def test_a_long_sort_merges_stably(shape, axis, dtype):
    x = rng.choice(edge_values(dtype), shape)
    program = run(lambda x: np.argsort(x, axis, kind="stable"), x)
    assert kinds(program).count("sort") == 1 and "a loop of 3 turns" in program.explain()


def test_a_long_sort_of_symbolic_length_merges_as_often_as_it_must(monkeypatch):
    monkeypatch.setattr(sorts, "_RUN", 32)
    x = rng.choice(edge_values("f2"), (2, 150))
    program = jit(lambda x: np.argsort(x, kind="stable"), dynamic={"x": {1: "N"}}).compile(x)
    assert "scf.while" in program.stages["tiled"]
    for part in (x, x[:, :64].copy(), x[:, :2].copy()):
        assert_same(program(part), np.argsort(part, kind="stable"))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(130, 70, 200), (8, 100, 130), (130, 33, 3), (17, 16, 16)])
def test_products_with_a_prologue_and_an_epilogue(shape, dtype):
    m, k, n = shape
    a, b, bias = sample((m, k), dtype), sample((n, k), dtype, 1), sample(n, dtype, 2)
    program = run(lambda a, b, bias: np.maximum((a + a.dtype.type(1)) @ b.T + bias, 0), a, b, bias)
    assert kinds(program) == ["contraction"] and "tl.dot" in program.stages["triton"]


@pytest.mark.parametrize("dtype", ["f2", bfloat16])
@pytest.mark.parametrize("shape", [(20, 3000, 20), (1, 3000, 20), (2, 3000, 2), (20, 9000, 20)])
def test_products_of_halves_add_in_float32(shape, dtype):
    a, b = np.ones(shape[:2], dtype), np.ones(shape[1:], dtype)
    assert_same(jit(np.matmul)(a, b), np.full(shape[::2], shape[1], (a[:1, :1] @ b[:1, :1]).dtype))


def test_a_chain_of_layers_feeds_tensor_cores_narrow_values():
    def layers(x, w):
        return np.tanh(x @ w).astype(bfloat16) @ w

    spec = fs.Spec((128, 128), bfloat16)
    tiled = fs.jit(layers).compile(spec, spec, target="cuda:sm_90").stages["tiled"]
    assert len(re.findall(r'"tile.dot".*\(tensor<\w+xbf16', tiled)) == tiled.count('"tile.dot"') == 2


def test_int8_products_use_tensor_cores_and_other_integers_do_not():
    a, b = rng.integers(-128, 128, (2, 40, 40), "i1")
    assert "tl.dot" in run(lambda a, b: a.astype("i4") @ b.astype("i4"), a, b).stages["triton"]
    assert "tl.dot" not in run(np.matmul, a.astype("i8") << 40, b.astype("i8")).stages["triton"]


def test_few_tiles_with_a_long_sum_split_it():
    program = run(lambda x, y: x.T @ y, sample((9001, 20), "f4"), sample((9001, 30), "f4", 1))
    assert kinds(program).count("contraction") == 2 and "reduction" in kinds(program)


def test_float32_is_tf32_only_on_request():
    a = np.full((32, 32), 1 + 2**-20, "f4")
    identity = np.eye(32, dtype="f4")
    assert_same(jit(np.matmul)(a, identity) == a, np.ones(a.shape, bool))
    assert (jit(np.matmul, tf32=True)(a, identity) == 1).all()


EVERY_CONFIG = {
    "map": (lambda x: x[1:] * 2 - x[:-1], [(1_050_001,)]),
    "transposition": (lambda a, b: a.T + b, [(1030, 1021), (1021, 1030)]),
    "columns": (lambda x: (x.max(0), x.cumsum(0)[-1]), [(1100, 1000)]),
    "rows": (lambda x: x - x.max(1, keepdims=True), [(9000, 120)]),
    "product": (np.matmul, [(700, 45), (45, 650)]),
    "batched product": (np.matmul, [(2, 600, 40), (2, 40, 400)]),
}


@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_every_candidate_config_gives_the_answer(name, monkeypatch):
    function, shapes = EVERY_CONFIG[name]
    arguments = [sample(shape, "f4", seed) for seed, shape in enumerate(shapes)]
    program, run_plan = run(function, *arguments), launcher.run_plan
    count = max(len(kernel.configs) for kernel in program._compiled.plan.kernels.values())
    assert count > 1
    for pick in range(1, count):
        monkeypatch.setattr(launcher, "run_plan", lambda *given, pick=pick: run_plan(*given, pick))
        assert_same(program(*arguments), function(*arguments))


def test_offsets_are_64_bits_wide_only_where_sizes_need_it():
    def function(x, at):
        return x[:: 2**20] + 1, x[at], x[::-1][:: 2**21].sum()

    x = np.zeros(2**31 + 1000, "uint8")  # Pages that are only read take no memory.
    x[2**31], x[-1], x[-3] = 5, 7, 9
    at = np.array([len(x) - 3, 5])
    for jitted in (jit(function), jit(function, dynamic={"x": {0: "N"}})):
        assert_same(jitted(x, at), function(x, at))
    assert "int64" not in jit(lambda x: x + 1).compile(x[: 2**30]).stages["triton"]
    assert "program_id(0).to(tl.int64)" in jit(lambda x: x + 1).compile(x).stages["triton"]
    (kernel,) = jit(lambda x: x + 1).compile(fs.Spec(("N", 4), "u1"))._compiled.plan.kernels.values()
    assert [kernel.variant(kernel.configs[0], [], {"N": n}).is_wide for n in (2**28, 2**29)] == [False, True]


@pytest.mark.parametrize(
    "name", ["tl", "pid", "i", "v0", "in0", "INDEX", "BLOCK_I", "range", "__debug__", max(RESERVED)]
)
def test_a_size_may_have_any_name(name):
    def function(x):
        return np.exp(x).sum(1) // 2, np.sort(x[::2], 0)

    run(function, sample((7, 5)), dynamic={"x": {0: name}})
