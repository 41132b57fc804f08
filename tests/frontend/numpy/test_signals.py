"""`convolve`, `correlate` and `i0`."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, check_misuses, check_table, sample


def test_modes():
    table = """
        np.convolve(a, v), np.convolve(v, a, "same"), np.convolve(a, v, "valid"), np.convolve(a, 2), np.convolve(v, v)
        np.correlate(a, v), np.correlate(v, a, "same"), np.correlate(a, v[:2], "same"), np.correlate(z, a, 2)
    """
    check_table(table, a=sample(7), v=sample(4, seed=1), z=sample(2, complex), layout=False)


def test_dtypes():
    table = """
        np.convolve(i * 9, i * 7), np.convolve(b, b[:2], "valid"), np.correlate(h, h[:3]), np.correlate(i, c[:3])
    """
    check_table(table, i=sample(5, np.int8), b=sample(9, bool), h=sample(5, np.float16), c=sample(3, np.complex64))


def test_what_is_not_finite_reaches_only_the_sums_that_hold_it():
    a, v = sample(9), sample(4, seed=1)
    a[4], v[0] = np.nan, np.inf
    check(lambda a, v: np.convolve(a, v), a, v)


def test_one_program_serves_any_lengths(target):
    def smoothed(a, v):
        return np.convolve(a, v, "same")

    program = fs.jit(smoothed).compile(fs.Spec(("n",), "float32"), fs.Spec(("m",), "float32"))
    for n, m in [(1, 1), (5, 1), (5, 2), (6, 6), (70, 41)]:
        check(smoothed, sample(n, np.float32), sample(m, np.float32, 1), jitted=program)


@pytest.mark.slow
def test_a_program_for_long_taps_serves_short_ones():
    def full(a, v):
        return np.correlate(a, v, "full")

    jitted = fs.jit(full, dynamic={"a": {0: "n"}, "v": {0: "m"}})
    for n, m in [(2200, 2100), (9, 2), (9, 3), (40, 33)]:
        check(full, sample(n), sample(m, seed=1), jitted=jitted)


def test_gradient():
    a, v, g = sample(6), sample(3, seed=1), sample(8, seed=2)
    by_signal, by_taps = fs.grad(lambda a, v: np.convolve(a, v) @ g, (0, 1))(a, v)
    np.testing.assert_array_equal(by_signal, np.correlate(g, v))
    np.testing.assert_array_equal(by_taps, np.correlate(g, a))


def test_i0():
    check(lambda x: np.i0(x), np.array([0, 1e-9, -1, 8, 19.99, 20, 35, 700, 720, np.nan]))


def test_misuses():
    table = """
        np.convolve(a, a[:0])
        np.correlate(a[:0], a)
        np.convolve(a[None], a)
        np.correlate(a, 2)
        np.convolve(a, a, "other")
        np.convolve(a, a, None)
        np.i0(a * 1j)
    """
    check_misuses(table, a=sample(3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "c16", "i4"])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (2, 3), (40, 7), (8, 101), (64, 64), (2100, 2050)])
def test_lengths(n, m, dtype):
    def every_mode(a, v):
        return [function(a, v, mode) for function in (np.convolve, np.correlate) for mode in ("valid", "same", "full")]

    check(every_mode, sample(n, dtype), sample(m, dtype, 1), layout=False)
