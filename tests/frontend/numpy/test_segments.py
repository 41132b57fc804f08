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
