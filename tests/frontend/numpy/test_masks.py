"""Arrays whose length only the program knows: selections by a mask, `np.nonzero`'s results, and `x[:k]`."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, check, check_misuses, check_refusals, check_table, define, sample

M = np.array([0, 1, 1, 0, 1, 0, 1], bool)


def arguments(mask=M):
    """`p` and `B` hold what must never show wherever `m` is false. `w` has as many true elements as `m`."""
    size = len(mask)
    poison = np.resize([np.nan, np.inf, -np.inf], size)
    return {
        "m": mask,
        "w": np.roll(mask, 1),
        "v": sample(size, seed=1),
        "p": np.where(mask, sample(size, seed=2), poison),
        "i": np.where(mask, sample(size, np.int64, 3) % max(size, 1), -99),
        "A": sample((size, 3), seed=4),
        "B": np.where(mask[:, None], sample((size, 3), seed=5), poison[:, None]),
        "S": sample((size, size), seed=6),
        "z": sample(size, seed=7) + 1j * sample(size, seed=8),
        "k": np.array([2, 5, -2]),
    }


UPDATES = """
    v[m] = v[m] ** 2 + p[m]; m[m] = abs(v[m]) < 2; v[m] -= 1; m[v > 1] = False; v[~m] *= 2
    z[m] = z[m] ** 2 + z[m].conj() * p[m]; m[m] = abs(z[m]) < 2
    v[w] = p[m]; A[w] = B[m]; S[:, w] = S[m].T
    v[m] += p[m] * v[w]; i[m] = 2 ** i[m]
    kept = v[m]; m[:] = w; kept[kept > 0] = 9; kept += 1; v[m] = kept
    kept = A[m]; column = kept[:, 0]; column *= 3; np.exp(kept, out=kept, where=kept < 0); A[m] = kept
    A[m, 0] = p[m]; A[m, 1:] = B[m][:, :2]; A.T[::2, w] = p[m]
    S[S > 0] = S[S > 0][::-1]; S[np.ix_(m, w)] = np.outer(p[m], v[m])
    v[m] = np.select([p[m] > 0, p[m] < -1], [1, v[m]]) + np.nan_to_num(p[m]).round() + np.float32(p[m])
    v[m] = np.arange(m.sum()) + np.ones(len(p[m])) + np.zeros_like(p[m]) + np.full(p[m].shape, 2)
    v[i[m]] = p[m]; np.add.at(A, i[m], B[m]); np.maximum.at(S, (i[m], 0), p[m]); np.add.at(i, m, 1)
    r = np.where(m)[0]; v[r] = v[r] + p[r]; A[r, 1] = r; np.add.at(S, r // 2, 1)
    u = S > 0; T = S[..., None] * k; T[u] += k * T[u][:, :1]; T[u, 1] = S[u]; S[1:, 1:][u[1:, 1:]] *= 2; T
    r, c = np.nonzero(S > 0); S[r, c] += r; S[c, r] = v[c]
    q = z[m]; q.real[:] += 1; q.imag = p[m]; q.sort(); z[m] = q
    np.place(v, m, [1, 2, 3]); np.put(A, np.flatnonzero(m), 7)
    v[m] = np.sort(p[m]); A[m] = B[m][np.argsort(p[m], kind="stable")]; A[m, 0] = np.cumsum(p[m])
    v[: m.sum()] = p[m]; A[m.sum() :] = 0; view = S[k[0] : k[1]]; view += 1
"""

REDUCTIONS = """
    S[1:, ::2][S[1:, 1::2].sum() < S[1:, ::2]].var(), S.T[S > -1].max(initial=0)
    p[m].sum(), p[m].prod(), p[m].mean(), p[m].var(), p[m].std(ddof=1), i[m].sum(), i[m].mean(), z[m].sum()
    (p[m] > 0).any(), np.all(np.isfinite(p[m])), np.count_nonzero(p[m]), np.nansum(p[m]), p[m].max(initial=0)
    B[m].mean(axis=0), B[m].sum(), B[m].sum(1).sum(), B[m].std(0, keepdims=True), B.T[:, m].sum(-1), B[m, 0].sum()
    S[S > 0].mean(), S[m][:, w].sum(), p[m][p[m] > 0].sum(), B[m].max(1).sum(), np.add.reduce(B[m])
    len(p[m]), p[m].size, B[m].shape, B[m].size, np.size(S[S > 0]), np.float32(p[m]).sum() / (len(p[m]) + 1)
    np.linalg.norm(p[m]), np.linalg.norm(B[m], axis=1).sum(), np.linalg.norm(B[m], 1, 0)
    p[m] @ p[m], B[m].T @ B[m], np.dot(p[m], v[w]), (B[m] @ A[:3].T).sum(0), np.einsum("ij,i->j", B[m], p[m])
    (p[m][:, None] - p[m]).clip(0).sum(), (B[m] @ B[m].T).sum(), np.vdot(p[m], v[w]), np.isin(v, p[m])
    np.diff(p[m]).sum(), np.trapezoid(p[m], v[m]), p[m][1:3].sum(), p[m][::-2].sum(), np.cumprod(p[m]).sum()
    np.concatenate([p[m], v, v[w]]).mean(), np.stack([p[m], v[w]]).sum(1), np.column_stack([p[m], B[m]]).sum(0)
    p[m].reshape(-1, 1).sum(0), B[m].ravel()[::2].sum(), B[m].reshape(len(B[m]), -1, 1).sum(0), np.flip(p[m])[:1].sum()
    np.extract(m, p).sum(), B.compress(m, 0).sum(0), np.argwhere(S > 0).sum(0), np.flatnonzero(p[m] > 0).sum()
    np.searchsorted(np.sort(p[m]), v), np.searchsorted(np.sort(v), p[m]).sum(), np.take(v, i[m]).sum()
    np.unique(p[m]).sum(), np.unique(i, return_inverse=True)[1], (np.unique_counts(i[m])[1] ** 2).sum()
    v[: k[0]].sum(), v[k[0] : k[2]].mean(), S[k[0] :, k[0] :].sum(), v[k[1] : k[0] : -2].sum(), v[: k[1]] @ A[: k[1]]
    np.median(p[m]), np.median(B[m], 0), np.median(i[m]), np.nanmedian(B[m], 1).sum(), np.polyval(v[:3], p[m]).sum()
    np.histogram(p[m], 3), np.histogram(i[m], 2, (0, 6), weights=v[w]), np.bincount(i[m], minlength=len(v) + 1)
    np.cov(B[m].T), np.cov(p[m], v[w], bias=True), np.histogram2d(p[m], v[m], 2)[0]
    np.linalg.norm(z[m]), np.vdot(z[m], z[w]), special.logsumexp(p[m]), np.isclose(p[m], 1).any()
    np.cross(B[m], k).sum(0), np.bool_(np.allclose(p[m], v[w]))
    np.delete(A, m, 0).sum(0), np.choose(i[m] % 2, [p[m], 2]).sum(), isinstance(len(p[m]), int), np.sum([p[m], v[w]])
"""

NEEDING_ELEMENTS = """
    p[m].max(), p[m].min(), np.ptp(B[m], axis=0), i[m].max(), np.nanmin(p[m]), np.maximum.reduce(B[m])
    p[m].argmax(), B[m].argmin(0), B[m].argmax(), np.nanargmax(p[m]), (p[m] - inf).argmax(), B[m].argmax(1).max()
    p[m][0], p[m][-1], B[m][0], B[m][-1, 1], np.flatnonzero(m)[0], np.argwhere(S > 0)[0], np.cumsum(p[m])[-1]
    p[m][2], p[m][k[0]], p[m][k[::2]]
    np.where(m)[0][p[m].argmin()]
    np.average(B[m], 0, abs(p[m]) + 1), np.average(p[m], weights=v[w] ** 2 + 1, returned=True)
    np.quantile(p[m], [0.1, 0.9]), np.percentile(i[m], 60, method="higher"), np.corrcoef(B[m], rowvar=False)
    v[~m] = np.interp(np.flatnonzero(~m), np.flatnonzero(m), p[m])
    np.partition(p[m], 1)[1], np.take_along_axis(B[m], B[m].argsort(1), 1)[0], np.unravel_index(i[m], (9, 9))[1][0]
    v[m] = k[0] * np.arange(4); A[:4] = B[m]; (p[m] + v[:4]).sum()
"""


@pytest.mark.parametrize("table", [UPDATES, REDUCTIONS, NEEDING_ELEMENTS], ids=["updates", "reductions", "elements"])
def test_selections(table):
    check_table(table, scale=10, layout=False, **arguments())


@pytest.mark.slow
@pytest.mark.parametrize("mask", [M, M & False, M | True, np.arange(7) == 3, M[:0], M[1:2], np.resize(M, 70)])
def test_any_count_on_each_back_end(mask, target):
    check_table(UPDATES + REDUCTIONS + NEEDING_ELEMENTS, scale=100, layout=False, errors=True, **arguments(mask))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_covariance_of_a_selection_from_nothing():
    check_table("np.cov(B[m].T), np.cov(p[m], v[w], bias=True)", layout=False, **arguments(M[:0]))


def test_linear_systems():
    table = """
        v[m] = np.linalg.solve(K[np.ix_(m, m)], p[m]); np.linalg.det(K[m][:, w])
        np.linalg.solve(K[:3, :3], B[m].T).sum(1), np.linalg.slogdet(K[m][:, m])
        T = B[:, :2, None] + 9 * np.eye(2); A[m, :2] = np.linalg.solve(T[m], A[w, :2, None])[..., 0]
        np.linalg.lstsq(B[m], p[m])[0], np.polyfit(v[m], p[m], 1), np.linalg.inv(K[m][:, m]).sum()
    """
    check_table(table, scale=1000, layout=False, K=sample((7, 7)) + 9 * np.eye(7), **arguments())


def test_one_program_serves_every_size_and_count(target):
    function = define("v[w] = p[m]; p[m].mean(), B[m].T @ B[m], v[i[m]].sum(), len(p[m])", "mwvpiB")
    named = arguments()
    specs = [fs.Spec(("N", *named[name].shape[1:]), named[name].dtype) for name in "mwvpiB"]
    program = fs.jit(function).compile(*specs)
    for mask in (M, M & False, M[:0], M[1:2], np.resize(M, 40)):
        check(function, *map(arguments(mask).get, "mwvpiB"), jitted=program, scale=10)


def test_errors_at_run_time():
    table = """
        p[m & ~m].max()
        p[m & ~m].argmin()
        p[m][4]
        np.flatnonzero(m & ~m)[0]
        v[m] = v
        v[m] = v[~m]
        (v[m] + v[~m]).sum()
        v[i[~m]].sum()
        (2 ** i[~m]).sum()
        p[m][m].sum()
        S[S > 0] = S[:1]
        v[m[1:]] = 0
    """
    check_misuses(table, **arguments())


def test_what_needs_the_length_is_refused():
    table = """
        p[m] -> depends on array values
        np.nonzero(m) -> depends on array values
        np.unique(v) -> depends on array values
        [x for x in p[m]] -> depends on array values
        np.roll(p[m], 1).sum() -> depends on array values
        1 if len(p[m]) else 0 -> np.where
        v[: k[0]] -> start + np.arange(n)
    """
    check_refusals(table, **arguments())


def test_what_is_not_selected_stays_out_of_derivatives():
    def loss(weights, rows, mask):
        scores = rows[mask] @ weights
        return np.log(scores**2 + 1).mean() + (rows[mask] * weights).max() + np.cumprod(rows[mask, 0])[-1]

    weights, rows = np.array([0.3, -0.7, 1.1]), arguments()["B"]
    expected = fs.grad(loss, (0, 1))(weights, rows[M], np.ones(M.sum(), bool))
    actual = fs.grad(loss, (0, 1))(weights, rows, M)
    assert_same((actual[0], actual[1][M]), expected, scale=10)
    assert not actual[1][~M].any()
    step = 1e-6 * np.array([1, 0, 0])
    slope = (loss(weights + step, rows, M) - loss(weights - step, rows, M)) / 2e-6
    assert actual[0][0] == pytest.approx(slope, rel=1e-6)


def test_under_vmap_and_in_a_loop(target):
    def summary(row):
        kept = row[row > 0]
        return kept.mean() + kept[-1] + np.diff(kept).sum() + len(kept)

    def solve(lower, b):
        def step(row, x):
            x[row] = (b[row] - lower[row, :row] @ x[:row]) / lower[row, row]
            return x

        return fs.fori_loop(0, len(b), step, np.zeros_like(b))

    rows = arguments()["S"] + 4 * np.eye(7)
    assert_same(fs.jit(fs.vmap(summary))(rows), np.array([summary(row) for row in rows]), scale=10)
    assert_same(fs.jit(solve)(rows, rows[0]), np.linalg.solve(np.tril(rows), rows[0]), scale=100)


@pytest.mark.parametrize(
    "source",
    [
        "S[S > 0].mean()",
        "S[S > 0] = S[S > 0] ** 2 + 1",
        "u = S > 0; S[u] *= 2; u[u] = S[u] < 2; u",
        "r = np.nonzero(S > 0); S[r] += 1",
    ],
)
def test_a_masked_step_is_one_kernel(source):
    assert len(fs.jit(define(source, "S")).compile(sample((40, 50))).kernels) == 1
