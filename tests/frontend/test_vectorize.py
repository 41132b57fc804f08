import math

import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, sample

X, K = sample((2, 3), np.float32), np.array([3, 0, 5], np.int8)
GAIN = 2.0


@np.vectorize
def wave(t, phase=0):
    return GAIN * math.sin(t + phase)


@np.vectorize
def ramp(t):
    return GAIN * t if t > 0 else 0.0


def test_the_dtype_is_that_of_numpys_scalars_and_the_values_are_pythons(target):
    def function(x, k):
        pair = np.vectorize(lambda a, b: (a * b, b * 20 // 20 > 2))
        scaled = np.vectorize(lambda a, table: a * table[1], otypes=[float], excluded={"table"})
        return wave(x, phase=k), wave(x[0, 0]), pair(x, k), scaled(x, table=k), scaled(x[:0], table=[1, 2])

    check(function, X, K)


def test_a_change_to_what_the_function_reads_is_seen(monkeypatch):
    def function(x):
        return wave(x), x * ramp(np.arange(-1.0, 2))

    jitted = fs.jit(function)
    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        check(function, X, jitted=jitted)


def test_known_elements_may_choose_among_the_values_of_an_array():
    def function(x):
        return np.vectorize(lambda t: x[0, 0] * t if t > 0 else x[1, 1])(np.arange(-1, 3).reshape(2, 2))

    jitted = fs.jit(function)
    for x in (X, -X):
        check(function, x, jitted=jitted)


def test_a_branch_on_an_element_is_refused():
    with pytest.raises(fs.Error, match="np.where"):
        fs.jit(lambda x: ramp(x))(X)
