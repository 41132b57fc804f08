import numpy as np
import pytest

import fusile as fs
from tests.oracle import DTYPES, check_misuses, check_table, sample

pytestmark = pytest.mark.usefixtures("target")

ARGUMENTS = {"x": sample((2, 3), np.float32), "u": sample(3, np.uint8), "n": 4, "f": 0.5}


def test_filled_and_converted():
    table = """
        np.zeros(3), np.ones((2, n), int), np.zeros((), bool)
        np.ones([2, 3], order="F"), np.empty((0, 2)), np.zeros(u.shape)
        np.zeros_like(a=u), np.empty_like(prototype=x).shape
        np.full((2, 3), 7), np.full(n, f, np.float32), np.full((2, 3), u), np.full(2, x[0, 0]), np.full(2, 2.9, int)
        np.zeros_like(u), np.ones_like(x, int), np.full_like(x, 3, shape=(n,)), np.full_like(u, 2.5), np.zeros_like(f)
        np.array([x[0, 0], 1]), np.array([u, u])
        np.array([[n, f], [1, 2]]), np.array([x[0], u], np.float16), np.array(n)
        np.array([1, 2]), np.array([]), np.asarray(f)
        np.asarray([[True]]), np.array(x[0, 0]), np.array(range(3), float)
        np.float32(u), np.int16(x[0, 0]), np.float64(n)
        np.bool_(x), bfloat16(x[0, 0]), x.dtype.type(2), np.float32("inf")
    """
    check_table(table, **ARGUMENTS)


def test_casts():
    lines = ["[a.astype(dtype) for dtype in dtypes if dtype.kind != 'u' or a.dtype.kind in 'biu']"]
    for dtype in DTYPES[::3]:
        check_table(lines, a=sample(5, dtype), dtypes=DTYPES)


def test_ranges():
    table = """
        np.arange(5), np.arange(n), np.arange(2, 11, 3)
        np.arange(5, 0, -2), np.arange(3, 1), np.arange(n, n + 3), np.arange(-n)
        np.arange(0, 1, 0.1), np.arange(f, 3), np.arange(4.0)
        np.arange(1, 2, 0.3, np.float32), np.arange(0.5, 5, 1.5, int)
        np.arange(3, dtype=np.float16), np.arange(250, 260, dtype=np.uint8), np.arange(np.int8(3)), np.arange(stop=3)
        np.arange(np.float32(2.5)), np.arange(0, 9, n), np.arange(np.prod(x.shape)), np.arange(5, 0, -1, np.uint8)
        np.linspace(0, 1, 5), np.linspace(f, 2, n, endpoint=False)
        np.linspace(0, 10, 4, dtype=int), np.linspace(0, 1, 1)
        np.linspace(x[0], 4, 3, axis=1), np.linspace(x.min(), x.max(), 7, retstep=True), np.linspace(0, 1, 0)
        np.logspace(0, 2, 3), np.logspace(0, f, n, base=2, dtype=np.float32), np.logspace(0, 1, 2, base=[2, 3])
        np.meshgrid(u, x[0, :2]), np.meshgrid(u, u, [1, 2], indexing="ij"), np.meshgrid(u, x, sparse=True)
        np.indices((2, n)), np.indices((2, 3), np.int8, sparse=True), np.fromfunction(lambda i, j: i - j * f, (2, n))
        np.mgrid[:2, :n], np.ogrid[:2, 0:1:3j], np.mgrid[1:2:0.25], np.mgrid[-1:1:3j, :2], x[np.s_[u[:1] % 2, :n]]
        np.r_[0, u, n], np.r_[f, x[0], 1:3], np.r_[x, x], np.c_[u, x.T], np.c_[u, u], np.r_[0:1:3j, [2]]
    """
    check_table(table, scale=1, layout=False, **ARGUMENTS)


def test_python_can_ask_for_a_value_made_inside():
    table = """
        x * 2 if np.arange(4).sum() == 6 else x
        x.reshape(np.prod(x.shape)), x[: int(np.sqrt(n))], np.arange(3).tolist(), np.eye(2)[0, 0].item()
        count = np.prod(x.shape); ([0] * count, count * (1,), {6: "six"}[count], str(count))
        a = np.zeros(3, int); a[1] = 2; [x[:, i] for i in a]
        np.linalg.inv(np.eye(3) * 2) @ u, np.unique(np.arange(5) // 2), 3 in np.arange(n), f"{np.ones(2).sum():.2f}"
    """
    check_table(table, **ARGUMENTS)


def test_a_mask_made_inside_is_no_argument():
    program = fs.jit(lambda x: np.where(np.arange(9)[:, None] >= np.arange(9), x, np.zeros((9, 9)))).compile(
        np.ones((9, 9))
    )
    assert "%arg1" not in program.stages["traced"]


def test_selection_and_comparison():
    table = """
        np.where(x > 0, x, 0), np.where(u, 1, 2.5)
        np.where(x > 0, u, 1), np.where(True, u, x), np.where(x[0, 0], 1, 2)
        np.clip(x, -1, 1), x.clip(0), x.clip(max=f), np.clip(x, None, None), np.clip(u, -5, 300), np.clip(u, 1.5, 6)
        np.clip(x, 1, -1), np.clip(x, u, 9), np.clip(x, min=0, max=1)
        np.clip(y, -1, 1), np.clip(x, nan, 1), np.clip(5, 0, u)
        np.clip(x, 0, 1, out=x)
        np.select([x < 0, x < 1], [-x, u], 7), np.select([u > 3], [u]), np.select([x > 0], [1], f)
        np.isclose(y, y), np.isclose(y, y, equal_nan=True)
        np.isclose(x, f, atol=1), np.isclose(u, 5, 0.5), np.isclose(1, y)
        bool(np.allclose(np.ones(2), 1)), np.array_equal(x, u)
        np.bool_(np.allclose(x, x)), np.bool_(np.array_equal(y, y, True))
        np.nan_to_num(y), np.nan_to_num(y, nan=f, posinf=9, neginf=-9), np.nan_to_num(u), np.nan_to_num(y[0])
        np.nan_to_num(y, copy=False)
        np.isposinf(y), np.isneginf(y), np.isin(u, [5, 8]), np.isin(x, y, invert=True), np.fix(x), np.sinc(x * 0.3)
        np.round(x), x.round(1), np.around(x * 100, -1), np.round(u, -1), np.round(u), np.round(y, 2), np.round(f)
    """
    check_table(table, y=np.array([np.nan, np.inf, -np.inf, 1.0, 0.125]), **ARGUMENTS)


def test_an_int_that_does_not_fit_wraps_or_raises_as_in_this_numpy():
    table = """
        np.where(x > 0, u, -1)
        np.where(u > 3, u, big)
        np.select([u > 3], [u], -1)
    """
    check_table(table, errors=True, big=1000, **ARGUMENTS)


def test_misuses():
    table = """
        np.zeros(-1)
        np.zeros(2.5)
        np.zeros(f)
        np.zeros(2, "nonsense")
        np.zeros(2, x)
        np.zeros(2, order="K")
        np.zeros(2, device="gpu")
        np.full(2, u)
        np.full(2, 300, np.uint8)
        np.array([x, u])
        np.array([n * 100], np.int8)
        np.uint8(-1)
        np.arange(0, 5, 0)
        np.arange(inf)
        np.linspace(0, 1, -1)
        np.meshgrid(u, indexing="yx")
        np.where(x > 0, x)
        np.where(x > 0, x, u[:2])
        np.select([x], [x])
        np.select([x > 0], [x, x])
        np.clip(x, 0)
        np.clip(u, 300, 400)
    """
    check_misuses(table, **ARGUMENTS)
