import numpy as np
import pytest
import scipy.special

import fusile as fs
from tests.oracle import FLOATS, assert_same, edge_values


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_erf_is_scipys(target, dtype):
    x = edge_values(dtype)
    expected = scipy.special.erf(x.astype(float)).astype(dtype)
    assert_same(fs.erf(x), expected)
    assert_same(fs.jit(fs.erf)(x), expected)


@pytest.mark.parametrize("x", [0.5, 1, [1, -2], np.float32(2), np.ones((0, 2)), np.ones(2, ">f8")], ids=repr)
def test_other_arguments(x):
    for erf in (fs.erf, fs.jit(lambda x: fs.erf(x))):
        assert_same(erf(x), scipy.special.erf(x))


def test_it_is_one_op_with_a_derivative():
    assert fs.jit(fs.erf).compile(np.ones(3)).stages["optimized"].count("fusile.") == 1
    assert fs.grad(fs.erf)(0.0) == pytest.approx(2 / np.sqrt(np.pi), rel=1e-15)


def test_it_takes_only_real_numbers():
    with pytest.raises(fs.Error, match="complex128"):
        fs.erf(1j)
