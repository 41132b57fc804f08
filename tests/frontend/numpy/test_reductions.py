import numpy as np
import pytest

import fusile as fs
from tests.oracle import DTYPES, assert_same, bfloat16, check_misuses, check_table, sample

pytestmark = pytest.mark.usefixtures("target")

NAMES = "sum prod max min mean var std any all argmax argmin cumsum cumprod".split()
SKIPPING_NAN = [f"nan{name}" for name in NAMES if name not in ("any", "all")]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    lines = [f"np.{name}(x, 1)" for name in [*NAMES, "nansum", "nanmax", "nanmean", "linalg.vector_norm", "sort"]]
    lines = [line.replace("norm(x, 1)", "norm(x, axis=1)") for line in lines]
    check_table(
        [*lines, "np.diff(x)", "np.argsort(x, stable=True)", "np.average(x, weights=x * x)"], x=sample((2, 4), dtype)
    )


def test_axes():
    axes = ["", "axis=0", "axis=-1, keepdims=True", "axis=None, keepdims=True"]
    lines = [f"x.{name}({axis})" for name in NAMES[:-2] for axis in axes]
    lines += [f"np.{name}(x, {axis})" for name in ("sum", "max", "var") for axis in ("(0, 2)", "()", "(2, -2)")]
    lines += [f"np.{name}(x[0, 0, 0])" for name in NAMES] + ["x.T.sum(1)", "x.T.cumsum(1)", "x.T.std(0, keepdims=True)"]
    check_table(lines, x=sample((2, 3, 4), np.float32))


def test_nan_and_infinity():
    x = np.array([[1, np.nan, 3, np.nan], [-np.inf, 2, 2, np.inf], [np.nan, -1, -1, -4], [np.nan] * 4])
    lines = [f"np.{name}(x[:{3 if 'nanarg' in name else 4}], 1)" for name in NAMES + SKIPPING_NAN]
    check_table([*lines, "np.nanvar(x, 1, ddof=2)", "np.nanstd(x[::2])", "np.nanargmax(x[0], keepdims=True)"], x=x)


def test_empty_axes():
    lines = [f"np.{name}(x, {axis})" for name in [*NAMES, "sort", "nanmean"] for axis in (0, 1)]
    check_table(lines, errors=True, x=np.zeros((0, 3), np.float32))


def test_keywords_and_kin():
    table = """
        x.sum(1, where=m), x.sum(initial=5), x.prod(0, where=m[0], initial=2), x.max(1, where=m, initial=-1)
        x.sum(dtype=np.float64), x.sum(0, np.int8), i.mean(dtype=np.float32), i.mean(1, int), x.cumsum(1, np.float64)
        x.mean(1, where=m), x.var(0, where=m), m.any(0, where=~m[0]), m.all(where=m), np.amax(x), np.amin(x, 0)
        x.var(1, ddof=1), x.std(ddof=20), np.var(x, correction=0.5), np.std(x, 1, mean=x.mean(1, keepdims=True))
        x.var(dtype=np.float64), i.std(0, np.float32), np.ptp(x, 1), np.count_nonzero(i), np.count_nonzero(x, 0)
        x.sum(0, out=o)
        i.mean(0, out=o)
        x.std(0, out=o)
        x.argmax(0, out=k)
        x.cumsum(1, out=x)
        np.average(x), np.average(x, 1, o + 3, returned=True), np.average(i, 0, returned=True, keepdims=True)
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(o), x.cumsum(), x[0, 0].cumsum()
        np.diff(x, 2), np.diff(x, axis=0, prepend=0), np.diff(i, append=x), np.diff(x, 9), np.diff(x, 0), np.diff(m)
        np.trapezoid(x), np.trapezoid(x, o), np.trapezoid(x, dx=0.5, axis=0)
        np.signbit(np.sum(-abs(x[:1]) * 0, 0)), np.signbit(np.sum(-abs(x) * 0, ()))
    """
    x, i, m = (sample((3, 4), dtype) for dtype in (np.float32, np.int16, bool))
    check_table(table, x=x, i=i, m=m, o=sample(4, np.float32), k=np.zeros(4, np.intp))


def test_norms():
    lines = [f"np.linalg.norm(x, {order}, 1)" for order in ("None", 0, 1, 2, 3, -1, 0.5, "inf", "-inf")]
    lines += [f"np.linalg.norm(x, {order}, (2, 0), True)" for order in ("None", "'fro'", 1, -1, "inf", "-inf")]
    lines += ["np.linalg.norm(x), np.linalg.norm(x[0], 1), np.linalg.norm(x[0, 0], inf), np.linalg.norm(x > 0)"]
    lines += ["np.linalg.vector_norm(x, ord=1), np.linalg.matrix_norm(x), np.linalg.norm(x, keepdims=True)"]
    check_table(lines, layout=False, x=sample((2, 3, 4), np.float32))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    x = np.ones(5000, dtype)
    results = fs.jit(lambda x: (x.sum(), x.cumsum()[-1], x.mean(), np.dot(x, x), (x * 200).std()))(x)
    assert_same(results, tuple(map(dtype, (5000, 5000, 1, 5000, 0))))


def test_variance_does_not_cancel():
    check_table("x.var(), x.std()", x=1e9 + sample(64))


def test_sorting():
    table = """
        np.sort(x), np.sort(x, 0), np.sort(x, None), np.sort(x.T), np.sort(x[:, :0]), np.sort(x > 0, kind="stable")
        x.argsort(kind="stable"), np.argsort(x, 0, stable=True), np.argsort(x, None, stable=True), np.argsort(x[0, 0])
        x.sort()
        x.T[1:].sort(0)
        np.partition(x, 2)[:, 2], np.take_along_axis(x, np.argpartition(x, -1)[:, -1:], 1), np.lexsort(x[1:])
        np.searchsorted(s, x), np.searchsorted(s, x, "right"), s.searchsorted(0.5), np.searchsorted(s[:0], x)
        np.searchsorted(s[:4], x), np.searchsorted([1, 2, 3], x), np.searchsorted(x[1], s, sorter=np.argsort(x[1]))
        np.digitize(x, s[:-1]), np.digitize(x, s[-2::-1], right=True), np.digitize(0.5, s[:-1])
    """
    x = sample((3, 7), np.float32)
    x[0, 1:5] = np.nan, np.inf, -np.inf, np.nan
    check_table(table, x=x, s=np.array([-np.inf, -1, 0, 0, 0.5, 2, np.nan]))


def test_misuses():
    table = """
        x.sum(2)
        x.sum((0, 0))
        x.sum([0])
        x.sum(0.5)
        x.sum(colour=1)
        x.sum(*[None] * 9)
        x.sum(0, out=x)
        x.max(where=x > 0)
        x.argmax((0, 1))
        x.cumsum(5)
        np.nanargmax(x * nan)
        np.average(x, weights=x[0])
        np.average(x, weights=x * 0)
        np.var(x, ddof=1, correction=1)
        np.diff(x, -1)
        np.diff(x[0, 0])
        np.linalg.norm(x[0], "fro")
        np.linalg.norm(x, 3)
        np.linalg.norm(x[None], 1)
        np.sort(x, kind="bogus")
        np.sort(x[0, 0])
        np.partition(x, 3)
        np.searchsorted(x, 1)
        np.searchsorted(x[0], 1, "middle")
        np.digitize(x, x[0] * 0 + [1, 3, 2])
    """
    check_misuses(table, x=sample((2, 3)))
