"""Python's numbers are run-time values, until Python itself needs them."""

import math
import warnings

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import X, agrees, assert_same, programs, refusal

pytestmark = pytest.mark.usefixtures("target")


def test_arithmetic_is_replayed():
    @fs.jit
    def jitted(x, rate, step):
        decay = rate * math.cos(step / 10) / (1 - 0.9**step) + max(rate, 0.15) - abs(-rate) + float(step // 2)
        return x * decay + step % 3, np.float32(2) * rate, divmod(step, 2), round(rate, 1), int(rate * 50), rate > 0.2

    for step, rate in enumerate([0.1, 0.2, 0.31, -4.0], 1):
        agrees(jitted, X.astype(np.float32), rate, step)
    assert programs(jitted) == 1


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_they_are_weakly_typed(dtype):
    jitted = fs.jit(lambda x, s: x * s)
    for number in (True, 3, 0.1, 1e300, -math.inf, math.nan):
        with np.errstate(all="ignore"):
            agrees(jitted, X.astype(dtype), number)
    assert programs(jitted) == 3


def test_the_range_is_checked_on_each_call():
    jitted, x = fs.jit(lambda x, n: x + n), np.ones(3, np.uint8)
    agrees(jitted, x, 255)
    for number in (256, -1, 2**70):
        assert f"{number} out of bounds" in refusal(jitted, x, number, kind=OverflowError, line="x + n")


def test_pythons_own_errors_are_raised_on_each_call():
    jitted = fs.jit(lambda x, s: x * (1 / s) * math.sqrt(s))
    agrees(jitted, X, 2.0)
    refusal(jitted, X, 0.0, kind=ZeroDivisionError, line="1 / s")
    refusal(jitted, X, -1.0, kind=ValueError, line="sqrt")


def test_a_result_whose_type_depends_on_the_value():
    jitted = fs.jit(lambda x, n: (x * 2**n, max(n, 0.5)))
    for n in (2, -2, 3):
        agrees(jitted, X.astype(int), n)


def test_a_branch_compiles_once_for_each_side():
    jitted = fs.jit(lambda x, rate: x * rate if rate > 0 else -x)
    for rate in (0.1, 0.2, -1.0, -2.0, 0.3):
        agrees(jitted, X, rate)
    assert programs(jitted) == 2


def test_slice_bounds_stay_run_time_values():
    jitted = fs.jit(lambda x, start: x[start : start + 4] * 2)
    for start in range(1, 12):
        agrees(jitted, np.arange(20.0), start)
    assert programs(jitted) == 1
    for start in (18, 25, -3, -7):
        agrees(jitted, np.arange(20.0), start)


def test_equal_values_of_another_type_or_sign_are_told_apart():
    for jitted in (fs.jit(lambda s: repr(s)), fs.jit(lambda s: repr(s), static=0)):
        for value in (1, 1.0, True, 0.0, -0.0, math.nan, math.nan, (1, 0.0), (1.0, -0.0)):
            assert jitted(value) == repr(value)
        assert programs(jitted) == 8


def repeated(x, n):
    for _ in range(n):
        x = x + 1
    return x


def test_specialising_again_and_again_warns_once():
    jitted = fs.jit(repeated)
    with pytest.warns(UserWarning, match=r"compiled 8 times.*test_scalars.py") as caught:
        for n in range(10):
            assert_same(jitted(X, n + 1), X + n + 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_static_parameter_does_not_warn():
    jitted = fs.jit(repeated, static="n")
    with warnings.catch_warnings(action="error"):
        for n in range(10):
            assert_same(jitted(X, n + 1), X + n + 1)


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint16])
@pytest.mark.parametrize(
    "cut", [lambda x, i: x[i : i + 4] * 2, lambda x, i: x[2 * i : 2 * (i + 1)].sum() + x[:i].sum()]
)
def test_a_numpy_integer_is_a_run_time_bound_of_a_slice(kind, cut):
    jitted = fs.jit(cut)
    for start in (3, 0, 8, 9, 40):
        agrees(jitted, np.arange(10.0), kind(start))
    assert programs(jitted) == 1


def test_a_numpy_integer_that_wraps_around_or_is_negative_cuts_as_in_numpy():
    jitted = fs.jit(lambda x, i: x[i : i + 100] * 2)
    with np.errstate(over="ignore"):
        for start in (3, 27, 28, 100, -5, -110, 4):
            agrees(jitted, np.arange(300.0), np.int8(start))
