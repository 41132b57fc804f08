"""Searches for many values at once, which start from a table of cells."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, check

RNG = np.random.default_rng(0)
KNOTS = np.sort(RNG.standard_normal(100))
EXTREMES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e308, -1e308]


def both_sides(table, x):
    return np.searchsorted(table, x), np.searchsorted(table, x, "right")


def tables():
    yield KNOTS
    yield KNOTS[::5].repeat(5)
    yield np.geomspace(1e-30, 1, 100)
    yield np.zeros(100)
    yield KNOTS * 1e-320
    yield np.linspace(-1, 1, 100) * 1.7e308
    for first, last in [(-np.inf, 9), (-9, np.inf), (-9, np.nan)]:
        yield np.r_[first, KNOTS[1:-1], last]


def test_any_table_gives_the_exact_place():
    jitted = fs.jit(both_sides)
    for table in tables():
        near = [table, np.nextafter(table, np.inf), np.nextafter(table, -np.inf)]
        x = np.concatenate([*near, EXTREMES, 2 * RNG.standard_normal(40_000)])
        assert_same(jitted(table, x), both_sides(table, x))


@pytest.mark.parametrize("start", [-500, 2**62])
def test_integers_that_floats_cannot_tell_apart(start):
    table, x = np.sort(RNG.integers(0, 50_000, 100)) + start, np.arange(-5, 50_005) + start
    check(both_sides, table, x)


def test_a_symbolic_table_may_be_short_or_empty():
    x = RNG.standard_normal(40_000)
    program = fs.jit(both_sides, dynamic={"table": {0: "N"}}).compile(KNOTS, x)
    for size in (0, 1, 2, 100):
        assert_same(program(KNOTS[:size], x), both_sides(KNOTS[:size], x))


def test_isin_searches_a_large_set(target):
    def members(x, tests, whole):
        pairs = (x, tests), (whole, tests), (whole, whole[:150] * 2), (whole, whole.astype("u8") * 3)
        return [np.isin(*pair) for pair in pairs], np.isin(x, tests, invert=True)

    x, tests = (np.r_[RNG.integers(-300, 300, n) / 2, EXTREMES] for n in (193, 150))
    check(members, x.reshape(2, -1), tests, np.arange(200))


def test_isin_with_selections():
    def members(x, tests):
        found = [np.isin(x, tests[tests > least], invert=invert) for least in (0, 1000) for invert in (False, True)]
        return found, np.isin(x[x > 0], tests).sum(), np.isin(x[x > 0], np.unique(tests), False, True).sum()

    check(members, np.arange(-100, 100), RNG.integers(-100, 100, 80))
