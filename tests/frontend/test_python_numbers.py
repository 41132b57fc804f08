import cmath
import math

import numpy as np
import pytest

import fusile as fs
from tests.oracle import NAMESPACE, assert_same, check, check_refusals, check_table, sample

X, K = sample(6, np.float32), np.array([3, 0, 5, -2], np.int16)


@pytest.fixture(autouse=True)
def with_math(monkeypatch):
    monkeypatch.setitem(NAMESPACE, "math", math)
    monkeypatch.setitem(NAMESPACE, "cmath", cmath)


def test_conversions_give_pythons_own_numbers(target):
    table = """
        float(x.sum()), int(x[1]), bool(x[0] > 0), complex(x[0]), complex(x[0], k[0]), round(x[2]), int(k[3])
        x * float(x[0]), k + int(x[1]), x[int(k[0])], 1 / float(k[2]), float(k[0]) ** 2 + 1
        x.item(2), k[:1].item(), k.reshape(2, 2).item(1, 1), (x > 0)[0].item(), k.reshape(2, 2).tolist()
        math.floor(x[1]), math.ceil(x[1]), math.trunc(float(-x[1])), math.isnan(x[0]), math.isfinite(x[0])
        isinstance(int(k[0]), int), isinstance(float(x[0]), np.generic), type(x[0].item()) is float
        x / math.sqrt(x @ x), math.exp(x[0]), math.log(k[2]), math.log(k[2], 2), math.pow(x[0], 3), math.erf(x[0])
        math.atan2(x[0], 2), math.hypot(x[0], k[0]), math.asin(x[0] / 9), math.radians(k[0]), math.fmod(k[2], 3)
    """
    check_table(table, x=X, k=K)


@pytest.mark.parametrize("x", [[1.0, 3.0, 2.0], [np.nan, 1.0, 2.0], [1.0, np.nan, 2.0], [2.0, 1.0, np.nan]])
def test_min_and_max_compare_in_pythons_order(x):
    check(lambda x: (max(x), min(x), max(x[0], x[1]), min([x[1], x[2], x[0]]), max(-t for t in x)), np.array(x))


def test_the_winner_of_min_and_max_has_the_promoted_type():
    found = fs.jit(lambda x, k: (max(x[0], 100), min(k[0], 0.5), max(float(x[0]), 100)))(X, K)
    assert_same(found, (np.float32(100), np.float64(0.5), 100.0))


def test_functions_of_several_numbers():
    table = """
        max(k[0], 100_000), min(k[0], 100_000), min(-100_000, k[0]), max(-100_000, k[0])
        any(x > 0), all(x > 0), any(k[1:2]), all(k), any([x[0] > 9, 0]), all((k[0], 2.5))
        math.hypot(*x[:3]), math.hypot(k[3]), math.dist(x[:2], (1, k[0])), math.isclose(x[0], x[0] + 1e-12)
        max(x[x > -9]), min(k[k > 0]), sum(x[k[0] > x]), sum(k[k > 0]), sum((k > 0)[k < 9], 2)
    """
    check_table(table, x=X, k=K)


def test_cmath_takes_real_numbers_too():
    table = """
        cmath.sqrt(-abs(x[0])), cmath.log(k[3]), cmath.exp(x[0]) * x, cmath.acos(k[2] + 1j), cmath.isnan(x[0])
        cmath.phase(k[3]), cmath.polar(x[0] + 1j * x[1]), cmath.rect(x[0], x[1]), cmath.rect(k[3], 0)
    """
    check_table(table, x=X, k=K)


def test_a_python_complex_number_before_a_float64_scalar_gives_pythons():
    table = """
        1j * d[0], 1j * d.sum() * x, (c - d[0]) * x, complex(x[0]) / d[1] * x, complex(x[0]) * np.float64(2) * x
        d[0] * 1j * x, d[0] * complex(x[0]) * x, 1j * x[0], 1j * d[0, ...] * x, c * np.sqrt(2) * x
    """
    check_table(table, x=X, d=np.array([1.5, 2.0]), c=2j)


def test_round_is_pythons_for_its_own_numbers():
    def rounded(x, k):
        floats = [round(t, digits) for t in x.tolist() for digits in (0, 1, 2, 11)]
        return floats, [round(n, digits) for n in k.tolist() for digits in (-1, 2)], round(x[0], 1)

    jitted, k = fs.jit(rounded), np.array([15, 25, -25, 26])
    for x in ([0.15, 0.25, 2.675], [-0.05, 0.45, 2.5], [1e300, np.inf, -0.004], [1.115, -0.35, 1e14 + 0.25]):
        assert repr(jitted(np.array(x), k)) == repr(rounded(np.array(x), k))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: int(x[0]),
        lambda x: math.sqrt(x[0]),
        lambda x: math.log(x[0]),
        lambda x: math.exp(x[0]),
        lambda x: math.pow(x[0], -1.5),
        lambda x: 2 % float(x[0]),
        lambda x: cmath.log(x[0]),
        lambda x: cmath.exp(min(x[0], 1e4)),
    ],
)
def test_what_python_raises_is_raised_when_the_program_runs(function):
    jitted = fs.jit(function)
    for number in (2.5, 0.0, -1.0, 1000.0, np.inf, np.nan):
        check(function, np.array([number]), jitted=jitted)


def test_derivatives_pass_through():
    slopes = fs.grad(lambda x: max(x[0], x[1]) * float(x[2]) + math.sqrt(x[1]))(np.array([1.0, 4.0, 3.0]))
    assert_same(slopes, np.array([0, 3.25, 4]))


def test_a_numpy_scalar_argument_can_still_be_a_size():
    check(lambda x, n: x[: int(n)] * max(n, 1), X, np.int64(4))


def test_a_shape_or_a_branch_still_needs_a_value():
    table = """
        np.zeros(int(k[0])) -> cannot depend on array values
        1 if float(k[0]) > 0 else 2 -> np.where
        np.emath.sqrt(k) -> real or complex
        np.real_if_close(k * 1j) -> real or complex
        round(float(k[0]), 20) -> np.round
        np.tile(k, 3000).tolist() -> 10,000
    """
    check_refusals(table, k=K)


def test_a_loops_own_numbers_raise_nothing_and_leave_as_numpys():
    def turn(i, total):
        return total + min(9.0, 1 / i) + min(0.0, math.sqrt(i - 1))

    assert_same(fs.jit(lambda: fs.fori_loop(0, 3, turn, 0.0))(), np.float64(10.5))


def test_numbers_from_arrays_neither_wrap_nor_turn_into_nan():
    step = fs.jit(lambda k: (int(k[0]) * 6364136223846793005 + 1) % 1000)
    assert step(np.array([1])) == 6
    with pytest.raises(OverflowError, match="64 bits"):
        step(np.array([2]))
    power = fs.jit(lambda x: float(x[0]) ** float(x[1]))
    for pair in ([2.0, 0.5], [0.0, -1.0], [1e300, 2.0], [np.inf, 2.0]):
        check(lambda x: float(x[0]) ** float(x[1]), np.array(pair), jitted=power)
    with pytest.raises(ValueError, match="complex"):
        power(np.array([-2.0, 0.5]))
