"""Quantiles, histograms and covariances."""

import itertools

import numpy as np
import pytest

import fusile as fs
from fusile.frontend.numpy.statistics.order_statistics import _exchanges
from tests.oracle import Outcome, check, check_misuses, check_refusals, check_table, edge_values, sample

RNG = np.random.default_rng(0)
HOLES = np.where(RNG.random((4, 7)) < 0.3, np.nan, sample((4, 7)))
HOLES[1], HOLES[2] = np.nan, sample(7)
ARRAYS = {
    "a": sample((4, 7)),
    "v": RNG.normal(size=40),
    "w": RNG.random(40),
    "f": RNG.normal(size=(3, 4, 2)).astype(np.float32),
    "i": RNG.integers(0, 9, 40),
    "u": sample((5, 6), np.uint8),
    "long": RNG.lognormal(size=(2, 150)),
    "holes": HOLES,
    "q": np.array([0, 0.1, 0.25, 0.5, 0.9, 1]),
    "p": 0.3,
    "e": np.zeros((0, 3)),
}
METHODS = (
    "inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull linear "
    "median_unbiased normal_unbiased lower higher midpoint nearest"
).split()


@pytest.mark.parametrize("target", ["cpu", pytest.param("triton-interpreter", marks=pytest.mark.slow)], indirect=True)
def test_quantiles(target):
    table = """
        np.median(a, 1), np.median(v), np.median(long, 1), np.median(u, 0), np.median(holes, 1)
        np.nanmedian(holes, 1, keepdims=True), np.median(e, 0), np.median(e, 1)
        np.quantile(f, p, (0, 2)), np.percentile(long, [5, 50], axis=1), np.nanquantile(holes, q, 1)
        int(np.median(np.arange(5))) + a
        o = np.zeros(2); np.median(np.arange(4.0).reshape(2, 2), 0, o); o + p
    """
    check_table(table, layout=False, **ARRAYS)


@pytest.mark.parametrize("target", ["cpu", pytest.param("triton-interpreter", marks=pytest.mark.slow)], indirect=True)
def test_counts(target):
    table = """
        np.bincount(i, minlength=9), np.bincount(i, w, 12), np.bincount(np.arange(40) % 3, w)
        np.histogram(v, 6), np.histogram(i, 4, (1, 7), weights=w, density=True), np.histogram(holes, q)
        np.histogram2d(v, w, (2, 3))
        np.cov(a), np.corrcoef(v, w)
    """
    check_table(table, scale=1, layout=False, **ARRAYS)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_in_equal_bins(dtype):
    """Most of these clouds have a histogram. The tall ones project outside the bins, where NumPy raises."""

    def count(z):
        return np.histogram(z, 5), np.histogram(z, 3, (-1, 1)), np.histogram_bin_edges(z)

    jitted, random, errors = fs.jit(count), np.random.default_rng(0), set()
    for height in np.geomspace(0.01, 30, 40):
        z = (random.standard_normal(12) + 1j * height * random.standard_normal(12)).astype(dtype)
        errors.add(type(Outcome.of(count, [z]).error))
        check(count, z, scale=1, jitted=jitted)
    assert errors == {type(None), IndexError, ValueError}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_methods(method):
    table = f"""
        np.quantile(v, q, method="{method}"), np.percentile(u, 40, 0, method="{method}")
        np.nanquantile(holes, q, 1, method="{method}"), np.quantile(f, 1, 1, method="{method}", keepdims=True)
    """
    check_table(table, scale=1, layout=False, **ARRAYS)


@pytest.mark.slow
def test_other_spellings():
    table = """
        np.median(f, ()), np.median(a > 0), np.median(a[0, 0]), np.median(f.astype(np.float16), (2, 0), keepdims=True)
        np.nanmedian(u), np.nanpercentile(holes, q.reshape(2, 3) * 100, 0), np.nanquantile(e, 0.5, 0)
        np.quantile(f, q.astype(np.float32)), np.quantile(f, [0.5], 0), np.quantile(holes, 0.5, 1)
        o = np.zeros(4); np.median(a, 1, out=o); o
        np.quantile(v, q, weights=w, method="inverted_cdf")
        np.nanquantile(holes, q, 1, weights=abs(a) + 1, method="inverted_cdf")
        np.bincount(u[0], minlength=256), np.bincount(v > 0, minlength=2), np.bincount(i[:0], minlength=2)
        np.histogram(f), np.histogram(u, 3), np.histogram(e), np.histogram(a * 0), np.histogram(v, 3, (1, 1))
        np.histogram(f, 7, (-1, p)), np.histogram(i, [0, 2, 2, 8], weights=i), np.histogram(a, 18, density=True)
        np.histogram(v, 3, weights=w.astype(np.float32)), np.histogram_bin_edges(v, 3, (v[0], 9))
        np.histogram(np.arange(101) / 100 + 0 * p, 100, (0, 1))
        np.histogramdd(a.T[:, :3], 2, density=True), np.histogramdd(v), np.histogramdd(f[0], (2, q))
        np.histogram2d(v, i, q, weights=w), np.histogram2d(v, w, 3, [[-1, 1], [0, 1]], density=True)
        np.cov(v), np.cov(a, rowvar=False, bias=True), np.cov(v, w, ddof=0), np.cov(f[0], dtype=np.float32)
        np.cov(v, w, fweights=i, aweights=w), np.cov(v, i, fweights=i), np.cov(e), np.cov(a[:, :1])
        z = a + 1j * a[::-1]; np.cov(z), np.corrcoef(z), np.median(z, 1), np.nanmedian(holes + 1j * a, 0)
        np.histogram(v, 3, weights=w * 1j)
        np.corrcoef(v), np.corrcoef(a, rowvar=False), np.corrcoef(u)
    """
    check_table(table, scale=1, layout=False, **ARRAYS)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 9, 11])
def test_a_network_sorts_every_row_of_bits(count):
    rows = np.array(list(itertools.product((0, 1), repeat=count)))
    expected = np.sort(rows)
    for pair in map(list, _exchanges(count)):
        rows[:, pair] = np.sort(rows[:, pair])
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize("dtype", ["f8", *(pytest.param(x, marks=pytest.mark.slow) for x in "f4 f2 i8 u8 i1".split())])
def test_a_search_finds_every_rank_among_extremes_and_ties(dtype):
    x = RNG.choice(edge_values(dtype), (3, 200))
    x = np.where(x == x, x, 1)

    def ranked(x, q):
        return np.quantile(x, q, 1, method="nearest")

    jitted = fs.jit(ranked)
    for q in np.linspace(0, 1, 200).reshape(-1, 2):
        check(ranked, x, q, jitted=jitted)


@pytest.mark.slow
def test_symbolic_sizes():
    def summary(x):
        return np.median(x), np.histogram(x, 4, (-1, 1)), np.bincount(x > 0, x, 2)

    program = fs.jit(summary).compile(fs.Spec(("N",), "float64"))
    for size in (1, 2, 7, 100):
        check(summary, sample(size), jitted=program)


def test_slopes_follow_the_stable_order_under_vmap():
    x, scales = sample((2, 70)), np.array([1.0, 3.0])
    slopes = fs.vmap(fs.grad(lambda x: np.quantile(x, [0.2, 0.5]) @ scales + np.median(x[:5])))(x)
    expected = fs.vmap(fs.grad(lambda x: np.sort(x)[[13, 14, 34, 35]] @ [0.2, 0.8, 1.5, 1.5] + np.sort(x[:5])[2]))(x)
    np.testing.assert_allclose(slopes, expected, atol=1e-14)


def test_misuses():
    table = """
        np.quantile(v, p + 1)
        np.quantile(v, 0.5, method="best")
        np.quantile(e, 0.5, 0)
        np.median(a, 2)
        np.bincount(i - 1, minlength=9)
        np.bincount(i - 1, w, 9)
        np.bincount(v, minlength=9)
        np.bincount(u, minlength=9)
        np.histogram(holes)
        np.histogram(v, 0)
        np.histogram(v, 2.5)
        np.histogram(v, w)
        np.cov(f)
    """
    check_misuses(table, **ARRAYS)


def test_refusals():
    table = """
        np.bincount(i) -> minlength
        np.bincount(i, minlength=8) -> the value 8
        np.histogram(v, "auto") -> number of bins
    """
    check_refusals(table, **ARRAYS)
