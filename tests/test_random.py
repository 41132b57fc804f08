import hashlib

import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

import fusile as fs
from fusile import random
from fusile.random import exact, threefry

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

KEY = random.key(42)
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
N = 40_000
UNLIKELY = 1e-4
"""A p-value. The keys are fixed, so no test is flaky."""


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_known_answers_of_random123(counter, key, expected):
    for fold_in in (random.fold_in, fs.jit(random.fold_in)):
        assert tuple(fold_in(np.array(key, np.uint32), counter[0] << 32 | counter[1])) == expected


def test_keys_bits_and_uniform_floats_are_those_of_jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        for seed in (-3, 2**40 + 1):
            ours, theirs = random.key(seed), jax.random.PRNGKey(seed)
            np.testing.assert_array_equal(ours, theirs)
        calls = [("split", (2, 3)), ("fold_in", 7), *(("bits", (3, 2), f"uint{n}") for n in (8, 32, 64))]
        for name, *arguments in [*calls, ("uniform", (5,), "float32"), ("uniform", (5,), "float64")]:
            np.testing.assert_array_equal(*(getattr(m, name)(ours, *arguments) for m in (random, jax.random)))


def draws(key, n=257):
    logits = np.array([[0, 1, -np.inf, 0.5], [3, 3, 3, 2]])
    return {
        "split": random.split(key, n),
        "bits": random.bits(key, n, np.uint16),
        "uniform64": random.uniform(key, n, float, -1.1, 3.3),
        "uniform32": random.uniform(key, n, np.float32, -1.1, 3.3),
        "uniform16": random.uniform(key, n, ml_dtypes.bfloat16),
        "normal64": random.normal(key, n),
        "normal32": random.normal(key, n, np.float32),
        "normal16": random.normal(key, n, np.float16),
        "truncated": random.truncated_normal(key, np.array([-2, 0.5, 3, 30, -np.inf]), 31, (n, 5)),
        "randint64": random.randint(key, n, -5, 2**63),
        "randint8": random.randint(key, n, -100, 128, np.int8),
        "bernoulli": random.bernoulli(key, 0.3, n),
        "categorical": random.categorical(key, logits.astype(np.float32), shape=(n, 2)),
        "permutation": random.permutation(key, n),
    }


def digests(arrays):
    return {name: hashlib.sha256(x.tobytes()).hexdigest()[:12] for name, x in arrays.items()}


GOLDEN = {
    "split": "3d786d6f07e3",
    "bits": "3698fa4eccbc",
    "uniform64": "6d2edf936ec8",
    "uniform32": "a4d55241931e",
    "uniform16": "e720d9ae7f99",
    "normal64": "2b6d70b3572e",
    "normal32": "90a09a650e23",
    "normal16": "4bf839a19764",
    "truncated": "80ff2da8a868",
    "randint64": "42d18c9c5503",
    "randint8": "56023b9b8cf4",
    "bernoulli": "c43f7cdb2d2c",
    "categorical": "907f54ae4415",
    "permutation": "cc450174b51f",
}


def test_the_streams_never_change():
    assert digests(draws(KEY)) == GOLDEN


def test_every_target_gives_the_same_bits(target):
    assert digests(fs.jit(draws)(KEY)) == GOLDEN


def test_a_result_that_many_threads_share_has_the_same_bits():
    def draw(key):
        return random.normal(key, (300, 1001), np.float32)

    assert fs.jit(draw)(KEY).tobytes() == draw(KEY).tobytes()


def test_run_time_seeds_and_symbolic_shapes_need_one_program():
    def draw(x, seed, step, high):
        key = random.fold_in(random.key(seed), step)
        return x + random.uniform(key, x.shape, maxval=high), random.randint(key, x.shape[0], 0, step + 1, np.int32)

    program = fs.jit(draw).compile(fs.Spec(("A", "B"), float), 1, 2, 3.0)
    for shape, *numbers in [((3, 4), 0, 0, 1.0), ((1, 37), -(2**63), 5, 2.5), ((0, 2), 2**64 - 1, 9, 0.5)]:
        for got, want in zip(program(np.ones(shape), *numbers), draw(np.ones(shape), *numbers)):
            np.testing.assert_array_equal(got, want, strict=True)


def test_counters_do_not_wrap_at_32_bits(target):
    far = fs.jit(lambda key: random.bits(key, (3, 2**32))[:, :4].copy())(KEY)
    expected = [[np.bitwise_xor(*random.fold_in(KEY, row << 32 | n)) for n in range(4)] for row in range(3)]
    np.testing.assert_array_equal(far, expected)
    assert len(np.unique(far)) == 12


def test_dropout_and_noise_are_one_kernel_each():
    def dropout(key, x, rate):
        return np.where(random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    x = fs.Spec(("B", 512), "float32")
    assert len(fs.jit(dropout).compile(KEY, x, 0.1).kernels) == 1
    assert len(fs.jit(lambda key, x: x + 0.1 * random.normal(key, x.shape, x.dtype)).compile(KEY, x).kernels) == 1


def test_no_shape_gives_a_numpy_scalar():
    drawn = random.uniform(KEY), random.normal(KEY, dtype="f4"), random.integers(KEY, 5), random.bernoulli(KEY)
    assert list(map(type, drawn)) == [np.float64, np.float32, np.int64, np.bool_]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_uniform_and_normal_distributions(dtype):
    assert stats.kstest(random.uniform(KEY, N, dtype, -2, 5), stats.uniform(-2, 7).cdf).pvalue > UNLIKELY
    assert stats.kstest(random.normal(KEY, N, dtype), "norm").pvalue > UNLIKELY
    most = float(np.finfo(dtype).max)
    assert stats.kstest(random.uniform(KEY, N, dtype, -most, most) / most, stats.uniform(-1, 2).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_never_gives_maxval(dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    assert set(random.uniform(KEY, 200, dtype, 1, 1 + 2 * step).astype(float)) == {1, 1 + step}
    assert set(random.uniform(KEY, 200, dtype, -1 - step, -1).astype(float)) == {-1 - step}
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    assert set(random.uniform(KEY, 200, dtype, -tiny, 0).astype(float)) == {-tiny}
    assert random.uniform(KEY, N, dtype).max() < 1
    assert random.uniform(KEY, (), dtype, 2, 2) == 2


@pytest.mark.parametrize("width", [32, 64])
def test_normal_is_accurate_to_its_last_tail(width, monkeypatch):
    most = 2 ** (width - 1) - 1
    distances = np.geomspace(2, most // 2, 3000).astype(np.int64) // 2 * 2
    n = np.concatenate([[most], most - distances, distances + 1])
    monkeypatch.setattr(threefry, "odd", lambda *_: n.astype(f"int{width}"))
    got, scale = random.normal(KEY, n.shape, f"float{width}"), 0.5 ** (width - 1)
    expected = np.where(n * scale < 0.5, special.erfinv(n * scale) * 2**0.5, -special.ndtri((most - n + 1) * scale / 2))
    # In float64, SciPy's own error is as large as ours.
    assert np.max(np.abs(got - expected) / np.spacing(got)) < (4 if width == 32 else 8)


BOUNDS = [(-2, 2), (0, np.inf), (-np.inf, -3), (-1e-3, 3e-3), (8, 9), (9, 11), (-41, -40), (1000, np.inf)]


@pytest.mark.parametrize(("lower", "upper"), BOUNDS)
def test_truncated_normal(lower, upper):
    x = random.truncated_normal(KEY, lower, upper, 4000)
    u = random.uniform(KEY, 4000) + 0.5**53
    assert stats.kstest(x, stats.truncnorm(lower, upper).cdf).pvalue > UNLIKELY
    np.testing.assert_allclose(x, stats.truncnorm(lower, upper).ppf(u), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", FLOATS)
def test_truncated_normal_stays_inside(dtype):
    lower, upper = np.array([-0.01, 1, 6e4, -np.inf], dtype), np.array([0, 1.02, np.inf, -200], dtype)
    x = random.truncated_normal(KEY, lower, upper, (500, 4), dtype)
    assert x.dtype == dtype and ((lower < x) & (x < upper)).all()
    assert random.truncated_normal(KEY, 1e300, np.inf) == np.nextafter(1e300, np.inf)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_randint_has_no_bias(dtype):
    least, count = int(np.iinfo(dtype).min), 2 ** np.iinfo(dtype).bits
    # Three quarters of the range is where a remainder or a short product would favour some numbers most.
    for span, bins in [(count, 4), (count // 4 * 3, 3), (6, 6)]:
        x = np.array(random.randint(KEY, 9000, least, least + span, dtype).tolist(), object) - least
        assert x.min() >= 0 and x.max() < span
        for binned in (x * bins // span, x % bins):
            assert stats.chisquare(np.bincount(binned.astype(int), minlength=bins)).pvalue > UNLIKELY


def test_wide_products_are_exact():
    a, b = (np.append(random.bits(key, 50, np.uint64), np.uint64(2**64 - 1)) for key in random.split(KEY))
    high, low = threefry.scaled(a, b)
    assert [h << 64 | n for h, n in zip(high.tolist(), low.tolist())] == [
        x * (y + 1) for x, y in zip(a.tolist(), b.tolist())
    ]


def test_integers_is_randint():
    high = np.array([1, 10, 255], np.uint8)
    np.testing.assert_array_equal(random.integers(KEY, high), random.randint(KEY, 3, 0, high), strict=True)
    np.testing.assert_array_equal(random.integers(KEY, -3, 4, 9, "i1"), random.randint(KEY, 9, -3, 4, "i1"))


def test_bernoulli():
    counts = random.bernoulli(KEY, [0, 0.01, 0.7, 1], (N, 4)).sum(0)
    assert (counts[0], counts[3]) == (0, N)
    assert all(stats.binomtest(count, N, p).pvalue > UNLIKELY for count, p in zip(counts[1:], (0.01, 0.7)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_categorical(dtype):
    logits = np.array([[-np.inf, 0, 1, -3], [4e6, -np.inf, 4e6 + 1, 4e6 - 2]], dtype)
    for row, drawn in zip(logits, random.categorical(KEY, logits.T, 0, (N, 2)).T):
        counts, possible = np.bincount(drawn, minlength=4), np.isfinite(row)
        assert not counts[~possible].any()
        assert stats.chisquare(counts[possible], N * special.softmax(row[possible].astype(float))).pvalue > UNLIKELY
    assert random.categorical(KEY, [[0, np.inf, 5], [-np.inf] * 3]).tolist() == [1, 0]


def test_permutation():
    orders = [random.permutation(key, 3) @ [3, 1, 0] for key in random.split(KEY, 600)]
    counts = np.unique(orders, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > UNLIKELY
    # A stable sort leaves ties in order, and 32-bit keys would have about ten.
    assert len(np.unique(random.bits(KEY, 300_000, np.uint64))) == 300_000
    np.testing.assert_array_equal(random.permutation(KEY, 300_000), np.argsort(random.bits(KEY, 300_000, np.uint64)))
    x = np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(random.permutation(KEY, x, -1), x[:, random.permutation(KEY, 4)])


def test_log_and_exp():
    x = np.geomspace(1e-130, 4, 2000)
    np.testing.assert_array_max_ulp(exact.log(x), np.log(x), 2)
    np.testing.assert_array_max_ulp(exact.exp(-175 * x), np.exp(-175 * x), 2)


def test_gradients_flow_to_the_bounds():
    lower, upper = np.array([-1.0, 0, -np.inf, 3, 20, -0.5]), np.array([2.0, 1, 0, np.inf, 21, 0.25])
    u = random.uniform(KEY, 6)
    slopes = fs.grad(lambda a, b: random.uniform(KEY, 6, float, a, b).sum(), (0, 1))(np.zeros(6), np.ones(6))
    np.testing.assert_allclose(slopes, [1 - u, u], atol=1e-15)
    with fs.eager():
        slopes = fs.grad(lambda a, b: random.truncated_normal(KEY, a, b).sum(), (0, 1))(lower, upper)
    x = random.truncated_normal(KEY, lower, upper)
    expected = [(1 - u) * np.exp((x * x - lower**2) / 2), u * np.exp((x * x - upper**2) / 2)]
    np.testing.assert_allclose(slopes, expected, rtol=1e-9, atol=1e-12)


def test_under_vmap_and_scan():
    def draw(key):
        return random.uniform(key, 3), random.categorical(key, np.zeros(5, np.float32))

    def step(key, _):
        key, used = random.split(key)
        return key, random.uniform(used)

    keys = random.split(KEY, 4)
    for got, want in zip(fs.vmap(draw)(keys), zip(*map(draw, keys))):
        np.testing.assert_array_equal(got, want)
    key, expected = KEY, []
    for _ in range(3):
        key, drawn = step(key, None)
        expected.append(drawn)
    np.testing.assert_array_equal(fs.scan(step, KEY, None, length=3)[1], expected)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda key: random.normal(0), TypeError, "fs.random.key"),
        (lambda key: random.normal(random.split(key)), TypeError, r"shape \(2, 2\)"),
        (lambda key: random.normal(key.astype(int)), TypeError, "int64"),
        (lambda key: random.key(0.5), TypeError, "seed"),
        (lambda key: random.key("a"), TypeError, "seed"),
        (lambda key: random.key(2**64), OverflowError, "64 bits"),
        (lambda key: random.fold_in(key, key), TypeError, "one integer"),
        (lambda key: random.normal(key, (2, -1)), ValueError, "negative"),
        (lambda key: random.normal(key, (2**40, 2**40)), ValueError, "too many"),
        (lambda key: random.uniform(key, maxval=10**400), OverflowError, "too large"),
        (lambda key: random.normal(key, (2.0,)), TypeError, "not a shape"),
        (lambda key: random.normal(key, 2, int), TypeError, "floating-point"),
        (lambda key: random.normal(key, 2, "no dtype"), TypeError, "floating-point"),
        (lambda key: random.bits(key, 2, int), TypeError, "unsigned"),
        (lambda key: random.uniform(key, 2, float, 1, 0), ValueError, "minval <= maxval"),
        (lambda key: random.uniform(key, 2, "f2", 0, 1e6), ValueError, "finite"),
        (lambda key: random.uniform(key, 2, float, key, -1), ValueError, "minval <= maxval"),
        (lambda key: random.uniform(key, 3, float, np.zeros(2)), ValueError, "broadcast"),
        (lambda key: random.truncated_normal(key, 1, 1), ValueError, "lower < upper"),
        (lambda key: random.randint(key, 2, 3, 3), ValueError, "empty"),
        (lambda key: random.randint(key, 2, 0, 257, np.uint8), ValueError, "uint8"),
        (lambda key: random.randint(key, 2, 0, 2.5), TypeError, "maxval"),
        (lambda key: random.bernoulli(key, 1.5), ValueError, "probability"),
        (lambda key: random.categorical(key, np.zeros(0)), ValueError, "no category"),
        (lambda key: random.categorical(key, np.zeros(3), 1), ValueError, "no axis 1"),
        (lambda key: random.permutation(key, 2.5), TypeError, "float"),
    ],
)
def test_bad_input(call, kind, words):
    for function in (call, fs.jit(call)):
        with pytest.raises(kind, match=words) as caught:
            function(KEY)
        assert isinstance(caught.value, fs.Error) and caught.value.place.file == __file__


def test_numpys_generators_are_refused_where_a_draw_would_be_frozen():
    def looped(x):
        generator = np.random.default_rng(0)
        return fs.fori_loop(0, 3, lambda _, x: x + generator.random(), x)

    def branched(x):
        generator = np.random.default_rng(0)
        return fs.cond(x[0] > 0, lambda: x + generator.random(), lambda: x)

    def mapped(x):
        generator = np.random.default_rng(0)
        return fs.vmap(lambda x: x + generator.random())(x)

    for function in (looped, branched, mapped, lambda x: x + np.random.rand()):
        with pytest.raises(fs.Error, match=r"fs\.random"):
            fs.jit(function)(np.zeros(2))
    seeded_inside = fs.fori_loop(0, 2, lambda _, x: x + np.random.default_rng(0).random(), np.zeros(1))
    assert seeded_inside == 2 * np.random.default_rng(0).random()


def test_a_loops_index_serves_as_a_seed_a_bound_and_a_rate():
    def turn(i, total):
        key = fs.random.fold_in(fs.random.key(i), i)
        drawn = fs.random.uniform(key, maxval=i + 1) + fs.random.randint(key, (), 0, i + 2)
        return total + drawn + fs.optim.SGD(0.1 * i).lr

    expected = sum(turn(i, 0.0) for i in range(3))
    np.testing.assert_allclose(fs.fori_loop(0, 3, turn, np.float64(0)), expected, 1e-14)
