import numpy as np
import pytest

import fusile as fs
from tests.oracle import check_misuses, check_refusals, check_table, define, sample

pytestmark = pytest.mark.usefixtures("target")

ARGUMENTS = {
    "x": np.arange(60, dtype=np.float32).reshape(3, 4, 5) - 20,
    "v": sample(5, np.float32),
    "k": np.array([2, -1, 0, 2]),
    "j": np.array([[1], [-3]], np.int8),
    "s": np.int64(-2),
    "z": np.array(1),
    "n": 2,
}
KEYS = """
    1 | -1, 2 | 1, 2, 3 | ... | () | None | 1, ..., None, 2 | ::-1 | 1:, ::2, -2::-3 | 5: | :, 3:1
    :, -9:9, 9:-9:-1 | 1, 2, 3, ... | n | -n, n: | :n, ::n | ..., n - 1:n + 1 | np.int8(1) | np.arange(3)[1]
    k | :, k | k, k | k, :, k | j, k | 1, k | 1, :, k | :, k, ..., k | k, None, k | ..., j | k, 1:3 | ::-1, k, ::2
    k[:0] | [0, 1], [1, 2], [2, 3] | [] | [[0], [2]], 1 | range(2) | [s, 1] | k.astype(np.uint64) % 3
    s | :, s | s, s, s | s, k | s, 1:, s | z | z, z, z | 0, z | True | False, 0 | :, True, k
    [True, False, True] | :, np.arange(4) > 1, 2 | np.tri(3, 4, dtype=bool) | np.arange(3) < 2, [0, 1]
    np.ix_(k, [0, 3])
"""
KEYS = [key.strip() for line in KEYS.split("\n") for key in line.split(" | ") if key.strip()]


def test_reads():
    # A view at an index that is known only at run time is returned as a copy.
    check_table([f"x[{key}] * 1" if key in ("s", ":, s", "s, 1:, s") else f"x[{key}]" for key in KEYS], **ARGUMENTS)


def test_writes():
    check_table([f"x[{key}] = np.arange(x[{key}].size).reshape(x[{key}].shape)" for key in KEYS], **ARGUMENTS)


def test_writes_through_views():
    table = """
        x[1:] = x[:-1]
        x[::-1] = x
        x[0, 1:] += x[0, :-1]
        x[k] += 1
        x.T[1:, 2] = v[1:, None]
        x[1][::2].T[::-1][0] = 7
        x[1:, ::-1].T[k, :, 1] = -v[:4]
        x[:, 1:][1, k] = v
        x[:, None, 1][k % 3, k * 0] = v
        x.reshape(6, 10)[1::2, 3] = 0
        x[1].reshape(-1)[k] = v[:4]
        x[:, :2].reshape(-1)[0] = 5
        x[:, :2].reshape(3, 10)[:, 0] = 5
        x.T.ravel()[0] = 5
        x.T.ravel("F")[1] = 5
        x[0, 0, ::2].ravel()[0] = 5
        x.flatten()[0] = 5; x.copy()[0] = 5; x.astype(x.dtype)[0] = 5; np.array(x)[0] = 5; x[k][0] = 5; x[z][0] = 5
        np.asarray(x)[0] = 1; x.astype(x.dtype, copy=False)[1] = 2; np.ascontiguousarray(x)[2, 0] = 3
        row = x[s]; row += 1; row[0] = v; x[1, 1] = 0; row * 1
        x[s][s][s] = 1
        a = x[0]; before = a + 0; x[0] = 1; (before, a, a + 0)
        e = x[0, 0, 0]; x[0] = 1; e
        x[0, 0], x[0, 1] = x[0, 1], x[0, 0]
        x[0] = v[None, None, None]; x[1, 0] = [1, 2, n, s, 5]; x[2, 0, 0] = True
        k[0] = 2.9; k[1:] = v[:3]
        x.view(np.int32)[0] += 1
        np.einsum("ii->i", x[0, :, :4])[:] = 0
        np.flip(np.moveaxis(x, 0, -1), 1)[0, 0] = 3; np.split(x, 2, 1)[1][0] = 4
        x.T.flat[::7] = [1, 2]; x.flat[3] = 9; (x.flat[5], x.T.flat[k], list(v.flat))
        x[1].fill(n); np.copyto(x[0], v, where=v > 0); np.putmask(x[2], x[2] > 25, [1, 2, 3])
        np.put(x.T, k, [5, 6]); v.put([7, -9], 1, mode="clip")
        np.fill_diagonal(x[1], [1, 2]); np.fill_diagonal(x[2].T, n)
        np.put_along_axis(x, x.argmax(1, keepdims=True), 0, 1); np.put_along_axis(v, k, 3, None)
        for row in x: row -= row.mean()
        a = np.zeros((3, 4)); b = a.T; b[1] = v[:3]; a[0] += 1; (a, b, a[1:], a.copy())
        a = np.arange(6); a.shape = (2, 3); a[1] = 0; a
        a = np.empty_like(x.T); a[...] = 1; a[0] = x[..., 0].T; a
    """
    check_table(table, **ARGUMENTS)


def test_masks_known_only_at_run_time():
    table = """
        x[x < 0] = 0
        x[x < 0] = n; x[x > 30] = v[:1]
        x[x[..., 0] > 0] = v
        x[:, x[0] > -9] = v[:3, None]
        x[1, :, v > 0] = v[:4]
        x[..., v > 0] = 1; x.T[v < 0, 1:] = 2
        x[x > 0] *= 2; x[x < 0] -= v[0]
        x[x[:, 0, 0] > 0] += v
        x[x < 0] = -x[x < 0]
        m = x > 0; x[m] = np.sqrt(x[m]) + (x * 2)[m] ** 2
        m = k >= 0; k[m] = 2 ** k[m]
        m = x > 0; kept = x[m]; x += 1; x[m] = kept
        x[v[0] > 0] = 1; x[v[0] <= 0] += 1
        x[np.arange(60).reshape(x.shape) % 2 == 0] = 0; v[np.arange(5) > 2] += v[:2]
    """
    check_table(table, **ARGUMENTS)


def test_functions():
    table = """
        np.take(x, k), x.take(j, 1), np.take(x, 7), np.take(v, [9, -9], mode="wrap"), np.take(v, k * 3, mode="clip")
        np.take([1.5, 2.5, 3.5], k), np.take(x, s, -1), np.take(x, [], 0), np.arange(10)[k], np.eye(3)[k]
        np.take(v, k, out=x[0, :, 0])
        np.take_along_axis(x, np.argsort(-x, 1), 1), np.take_along_axis(x[0], j.T, 1), np.take_along_axis(x, k, None)
        np.unravel_index(x.argmax(), x.shape)
        np.unravel_index(k + 1, (2, 2), "F"), x[np.unravel_index(x.argmin(), x.shape)]
        np.choose(k % 2, [v[:4], 7]), np.choose(k, [1, 2.5], mode="clip"), (k % 3).choose(x[:, :, 0], mode="wrap")
        x[0][np.triu_indices(4, 1)], x[np.nonzero(np.arange(3))]
        x[np.where(np.arange(3) > 1)], v[np.argsort([3, 1, 2])]
        np.ravel_multi_index((k + 1, j), (4, 2), ("raise", "wrap")), np.ravel_multi_index((1, z), (3, 4), order="F")
        x[0][np.triu_indices_from(x[0], 1)], x[0][np.tril_indices_from(x[0])], x[np.diag_indices_from(x[:, :3, :3])]
        np.apply_along_axis(np.sum, 1, x[:2]), np.apply_along_axis(lambda row, m: np.outer(row, row)[:m], 0, x[0], 2)
        np.delete(x, 1, 1), np.delete(v, [0, -1]), np.delete(v, slice(1, 3))
    """
    check_table(table, layout=False, **ARGUMENTS)


@pytest.mark.parametrize(
    ("code", "op", "checks"),
    [
        ("x[1:].T[::2, 1] += 1", "update_slice", 0),
        ("x[1:, 2].T[k] = 1", "scatter", 1),
        ("np.sort(x)", "gather", 0),
        ("x[0][np.arange(4), x[1].argmax(1)]", "gather", 0),
        ("v[np.clip(k, 0, 4)]", "gather", 0),
        ("v[k % 5]", "gather", 0),
    ],
)
def test_an_access_is_one_op_and_is_checked_only_if_it_may_fail(code, op, checks):
    traced = fs.jit(define(code, ARGUMENTS)).compile(*ARGUMENTS.values()).stages["traced"]
    counts = {name: traced.count(f'"fusile.{name}"') for name in ("update_slice", "scatter", "gather", "check")}
    assert counts == {"update_slice": 0, "scatter": 0, "gather": 0, op: 1, "check": checks}


def test_misuses():
    table = """
        x[3]
        x[0, -5]
        x[n + 1]
        x[k + 1]
        x[k - 3]
        x[k + 1] = 0
        x[s * 2]
        x[[0, 3]]
        x[:0][k]
        x[k * 2**61]
        v[np.minimum(k * 9, 5)]
        v[np.arange(6)]
        v[k.astype(np.uint8)]
        x[0, 0, 0, 0]
        x[..., ...]
        x[0.5]
        x[v]
        x["a"]
        x[::0]
        x[0.5:]
        x[k, k[:3]]
        x[v > 0]
        x[v > 0] = 0
        x[0] = v[:2]
        x[k] = v[:2]
        x[0, 0, 0] = v
        j[0] = 300
        k[0] = nan
        s[()] = 1
        np.broadcast_to(v, (2, 5))[0] = 1
        np.diagonal(x)[0] += 1
        np.lib.stride_tricks.sliding_window_view(v, 2)[0] = 1
        a = x + 1; a.flags.writeable = False; a[k] = 0
        np.take(v, k + 3)
        np.take(v, v)
        np.take(v, k, mode="bounce")
        np.take_along_axis(x, k, 0)
        np.choose(k, [1, 2])
        np.unravel_index(k, (2, 2))
        np.copyto(k, 0.5)
        len(s)
        s.mT
        {v: 1}
        np.ravel_multi_index((k, k), (3, 3))
        bool(v)
    """
    check_misuses(table, **ARGUMENTS)


def test_a_bad_index_is_named():
    with pytest.raises(IndexError, match="index -7 is out of bounds for axis 1 with size 4"):
        fs.jit(lambda x, k: x[:, k])(ARGUMENTS["x"], np.array([0, -7]))


def test_refusals():
    table = """
        x[x > 0] -> depends on array values
        x[x[:, 0, 0] > 0, [0]] -> depends on array values
        np.nonzero(x) -> depends on array values
        np.where(x > 0) -> depends on array values
        np.unique(x) -> depends on array values
        np.repeat(k, k + 1) -> depends on array values
        np.shares_memory(x, x) -> share memory
        np.zeros(3)[1:].base -> base
        x.shape = (60,) -> reshape
        v[z : 2 * z] -> start + np.arange(n)
    """
    check_refusals(table, **ARGUMENTS)


def test_choosing_and_casting_within_a_selection():
    table = """
        m = x > 0; x[m] = np.where(x[m] > 1, 1, -x[m])
        m = x > 0; x[m] = np.clip(x[m] * 3, 1, 4).astype(np.int8)
        m = x < 0; x[m] = x[m].copy().clip(-1)
        m = x[:, 0] > 0; x[m] = np.where(x[0] > 0, x[m], x[1])
    """
    check_table(table, x=sample((6, 5)))


def test_a_slice_at_a_numpy_integer_is_shortened_as_numpys_is():
    batch, x = fs.jit(lambda x, start: x[start : start + 4] * 2), np.arange(10.0)
    for start in np.array([0, 4, 8, 12, -2]):
        assert batch(x, start).tolist() == (x[start : start + 4] * 2).tolist()


def test_slice_bounds_beyond_64_bits():
    check_table(["x[: 2**70] + 0", "x[-(2**70) :: 2] + 0", "x[2**70 : -(2**70) : -1] + 0"], x=sample(5))
