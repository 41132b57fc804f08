import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, check_misuses, check_table, sample

X, STARTS = sample((9, 4)), np.array([1, 1, 2, 6, 8])


def test_reduceat(target):
    table = """
        np.add.reduceat(x, starts), np.maximum.reduceat(x[:, 0], starts), np.subtract.reduceat(x.T, starts, 1)
        np.add.reduceat(x > 0, [0, 4]), np.logical_or.reduceat(x > 2, np.arange(3)), np.add.reduceat(x, starts[:0])
        np.add.reduceat(x, [0, 4, 1, 5, 2, 2, 8]), np.multiply.reduceat(x, [3, 0], 1, np.float32)
    """
    check_table(table, x=X, starts=STARTS, layout=False)


def test_a_scatter_by_segments_is_a_fold(target):
    def fold(x, edges):
        owners, totals = np.searchsorted(edges, np.arange(len(x)), "right"), np.ones((4, 7))
        np.subtract.at(totals.T, owners, x)
        return totals, np.searchsorted(edges, np.arange(len(x))), np.add.reduceat(-0.0 * abs(x[:, 0]), STARTS)

    edges, jitted = np.array([-3, 2, 2, 7, np.iinfo(int).max]), fs.jit(fold)
    for ours, theirs in zip(jitted(X, edges), fold(X, edges)):
        assert ours.tobytes() == theirs.tobytes()
    assert ("fold_segments(subtract)" in jitted.compile(X, edges).explain()) == (target == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.complex64])
def test_folds_of_every_kind(dtype):
    def fold(x, starts):
        totals = np.ones_like(x[:5])
        np.add.at(totals, np.minimum(np.searchsorted(starts, np.arange(len(x)), "right"), 4), x)
        return totals, [ufunc.reduceat(x, starts) for ufunc in (np.add, np.multiply, np.maximum, np.logical_or)]

    for shape in [(9,), (9, 3), (9, 2, 35)]:
        check(fold, sample(shape, dtype), STARTS, scale=10, layout=False)


def deal(weights, places, edges, x, totals):
    owners = np.searchsorted(edges, np.arange(len(weights)), "right")
    np.add.at(totals, places, (weights * x[owners].T).T)


def dealt(rows, columns=(), dtype=np.float32, segments=37):
    """Small integers, whose sums are exact in any order. Some segments are empty, and no row goes to the last place."""
    rng = np.random.default_rng(0)
    edges, totals = np.sort(rng.integers(-9, rows + 9, segments - 1)), np.full((11, *columns), -0.0).astype(dtype)
    weights, x = (rng.integers(-2, 3, shape).astype(dtype) for shape in (rows, (segments, *columns)))
    return weights, rng.integers(10, size=rows), edges, x, totals


def assert_deals_as_numpy(jitted, arguments):
    expected = arguments[-1].copy()
    deal(*arguments[:-1], expected)
    jitted(*arguments)
    assert arguments[-1].tobytes() == expected.tobytes()


@pytest.mark.parametrize(("rows", "columns", "tables"), [(50, (), 1), (300_000, (), 8), (5000, (19,), 2)])
def test_a_scatter_of_what_segments_gather_loops_over_them(rows, columns, tables):
    jitted, arguments = fs.jit(deal), dealt(rows, columns)
    assert_deals_as_numpy(jitted, arguments)
    kernels = jitted.compile(*arguments).kernels
    assert not any(kernel.kind == "cumulate" for kernel in kernels)
    (kernel,) = (kernel for kernel in kernels if "deal_segments" in kernel.ops)
    assert kernel.outputs[0].startswith(f"float32[{tables},")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.complex64])
@pytest.mark.parametrize("columns", [(), (1,), (2, 35)])
def test_one_such_scatter_serves_any_sizes(dtype, columns):
    jitted = fs.jit(deal, dynamic={"weights": {0: "E"}, "places": {0: "E"}, "edges": {0: "G"}, "x": {0: "S"}})
    for rows, segments in [(200_000, 37), (5, 40), (0, 3), (1, 1), (70, 2)]:
        assert_deals_as_numpy(jitted, dealt(rows, columns, dtype, segments))


def test_rows_that_lie_across_memory_are_transposed_before_many_gathers():
    def take(x, at):
        return x[at], x[at[:3]]

    x, at = sample((8, 5)).T, np.arange(20) % 5
    check(take, x, at, layout=False)
    assert fs.jit(take).compile(x, at).stages["fused"].count("fusile.stored") == 1


def test_an_index_that_is_clipped_to_its_axis_is_clamped_once():
    def take(x, at):
        return np.take(x, at, 0, mode="clip"), x[np.minimum(np.maximum(at, 1), 7)]

    at = np.array([-20, 0, 3, 8, 20])
    check(take, X, at)
    assert fs.jit(take).compile(X, at).stages["optimized"].count("fusile.minimum") == 1


def test_reduceat_refuses_bad_indices():
    check_misuses(["np.add.reduceat(x, s + 1)", "np.add.reduceat(x, [-1])", "np.add.reduceat(x, [s])"], x=X, s=STARTS)
    with pytest.raises(fs.Error, match="decrease"):
        fs.jit(np.add.reduceat)(X, STARTS[::-1])


def test_iterators_and_polynomial_objects():
    table = """
        [(i, t) for i, t in np.ndenumerate(x[:2, :2])], np.fromiter((t * t for t in x[0]), np.float32, 3)
        np.fromiter(iter(x[:2]), (float, 4)), np.fromiter([], int), special.ndtr(x)
        np.poly1d([1, 2, 3])(x), np.polynomial.Polynomial([1, 2], [0, 4])(x), np.polynomial.Legendre([1, 2, 3])(x)
    """
    check_table(table, x=X)


def test_a_captured_polynomial_does_not_go_stale():
    p = np.polynomial.Chebyshev([1.0, 2.0, 3.0])
    jitted = fs.jit(lambda x: p(x))
    for lead in (1.0, 5.0):
        p.coef[0] = lead
        check(lambda x: p(x), X, jitted=jitted)
