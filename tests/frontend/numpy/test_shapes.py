import numpy as np
import pytest

from tests.oracle import check_misuses, check_refusals, check_table, sample

pytestmark = pytest.mark.usefixtures("target")

ARGUMENTS = {
    "x": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "a": sample((3, 4), np.int16),
    "v": sample(4),
    "s": np.int64(3),
    "n": 2,
}


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: np.repeat(x, 2, 0)[::-2]])
def test_views_and_copies(layout):
    table = """
        x.reshape(-1), x.reshape(6, 4), x.reshape((2, -1, 2))
        x.reshape(1, 2, 3, 1, 4), np.reshape(x, (4, 6), order="F")
        x.reshape(n, -1), x.reshape(4, 6, order="A")
        x.reshape(-1, copy=True), x[:, :0].reshape(0, 7), x[0, 0, :1].reshape(())
        x.ravel(), x.ravel("F"), x.ravel("K"), x.flatten(), x.flatten("F"), x[:, 0].ravel(), x[..., ::2].reshape(-1)
        x.T, x.mT, x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.permute_dims(x, [0, -1, 1])
        x.swapaxes(0, -1), np.moveaxis(x, 0, 2)
        np.moveaxis(x, (0, 1), (-1, 0)), np.rollaxis(x, 2), np.rollaxis(x, 0, 3)
        x[:1, :, :1].squeeze(), np.squeeze(x[:1, :1], 1), np.expand_dims(x, 1), np.expand_dims(x, (0, -1))
        np.atleast_1d(s), np.atleast_2d(v, x), np.atleast_3d(v), np.atleast_3d(a), s.reshape(1), s.T, s[None], s[...]
        np.flip(x), np.flip(x, (0, 2)), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(x, 2), np.rot90(x, -1, (2, 1))
        np.broadcast_to(x[:, :1], (5, 2, 3, 4)), np.broadcast_to(n, 3), [y + 0 for y in np.broadcast_arrays(x, v)]
        np.lib.stride_tricks.sliding_window_view(x, 2, -1), np.lib.stride_tricks.sliding_window_view(x, (1, 2, 3))
        np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 2))[:, ::2] + 1
        x.diagonal(), x.diagonal(1, 2, 1), np.diagonal(x, -1, 1, 2), x.diagonal(9), np.diag(x[0]), np.linalg.diagonal(x)
        np.split(x, 2, 2), np.split(x, [1, 3, 2], -1), np.array_split(x, 3, 2), np.hsplit(x, 3), np.vsplit(x, [1])
        np.dsplit(x, n), np.hsplit(v, 2), np.unstack(x, axis=1), list(x)
        x.copy(), np.copy(x), x.copy("F"), x.astype(int), x.astype(int, "C"), np.astype(x, np.float32, copy=False), +x
        np.array(x), np.asarray(x), np.asarray(x, order="F")
        np.ascontiguousarray(x), np.asfortranarray(x), x.real, x.conj()
        np.array(x, float, ndmin=4), x.view(), x.view(np.uint32), x.imag, np.zeros_like(x), np.ones_like(x, order="C")
        x.shape, x.ndim, x.size, x.dtype, x.itemsize, x.nbytes, x.strides, x.T[1:].strides, len(x), x.device
        x.flags.c_contiguous, x.T.flags["C_CONTIGUOUS"], x.flags.writeable, np.shape(x), np.ndim(n), np.size(x, 1)
        isinstance(x, np.ndarray), np.isscalar(x[0, 0, 0]), np.isscalar(x), np.result_type(x, n), np.iscomplexobj(x)
    """
    check_table(table, **ARGUMENTS | {"x": layout(ARGUMENTS["x"])})


def test_joining():
    table = """
        np.concatenate([x, x[:1]]), np.concatenate((a, x[0], a[:, :0], a), -1), np.concatenate([x, v, n], None)
        np.concatenate(x), np.concatenate([a, a], dtype=np.float32)
        np.concatenate([v, [1, 2]]), np.concatenate([a.T, a.T])
        np.concatenate([v[2:], v[:2]], out=v)
        np.stack([a, x[0], a], 1), np.stack([s, s]), np.vstack([a, v]), np.hstack([v, s, 1]), np.hstack([a, a])
        np.concatenate([np.broadcast_to(v, (3, 4))] * 2), np.stack([a.T, a.T], 1), v[a.T % 4], a[a.T % 3]
        np.dstack([a, a]), np.column_stack([v, a.T]), np.append(v, 1), np.append(a, [v], 0)
        np.block([[a, a], [v, v]]), np.block([v, s]), np.block(a)
        np.tile(v, 2), np.tile(a, (2, 1, 3)), np.tile(x, n), np.tile(a, (0, 2)), np.resize(a, (5, 3)), np.resize(v, 2)
        np.repeat(a, 2), a.repeat(n, 0), np.repeat(a, [1, 0, 2], 0), np.repeat(s, 3), np.repeat(v, [2]), np.repeat(v, 0)
        np.roll(v, 1), np.roll(a, -5), np.roll(x, (1, 2), (0, 2))
        np.roll(x, 7, (1, 1)), np.roll(a, n, 1), np.roll(a.T, 4, 0)
        np.roll(a, s, 1), np.roll(v[:0], 1), np.roll(v, -n), np.roll(v, n * 5)
    """
    check_table(table, **ARGUMENTS)


def test_matrices():
    table = """
        np.tril(x), np.triu(x, 1), np.tril(a, -n), np.triu(v), np.tril(a > 0), np.tri(3, 4, 1, int)
        np.diag(v), np.diag(v, 2), np.diag(v, -n), np.diagflat(a[:2, :2])
        np.trace(a), x.trace(1, 1, 2), np.linalg.trace(x)
        np.eye(3), np.eye(2, 4, 1, np.float32), np.eye(n, k=-1, order="F"), np.identity(2, bool)
    """
    check_table(table, **ARGUMENTS)


def test_pad():
    modes = "constant edge reflect symmetric wrap maximum minimum mean median linear_ramp".split()
    table = """
        np.pad(a, 1, constant_values=n), np.pad(a, (1, 2), constant_values=((1, 2), (3, 4))), np.pad(a.T, [[1], [0]])
        np.pad(v, n, constant_values=-inf), np.pad(a[:0], 1)
        np.pad(a, 0), np.pad(v, np.array([1, 0]), constant_values=s)
        np.pad(a, 2, "reflect", reflect_type="odd")
        np.pad(v, 2, "symmetric", reflect_type="odd"), np.pad(v[:1], 2, "reflect")
        np.pad(v, 2, "mean", stat_length=(1, 3))
        np.pad(v, (4, 2), "linear_ramp", end_values=(1, -1)), np.pad(a, {-1: 1})
    """
    lines = [f"np.pad(a, ((1, 2), (0, 2)), '{mode}'), np.pad(v, (9, 6), '{mode}')" for mode in modes]
    check_table([*lines, *table.splitlines()], scale=1, **ARGUMENTS)


def test_as_strided():
    table = """
        np.lib.stride_tricks.as_strided(x, (2, 2, 3), (48, 16, 4)) + 0
        np.lib.stride_tricks.as_strided(v[1:], (2, 2), (8, -8))
        np.lib.stride_tricks.as_strided(a, (3,), (sum(a.strides),))[1:] = 0
    """
    check_table(table, layout=False, **ARGUMENTS)


def test_misuses():
    table = """
        x.reshape(5, -1)
        x.reshape(-1, -1)
        x.reshape(7)
        x[:0].reshape(0, -1)
        x.reshape(2.5)
        x.T.reshape(-1, copy=False)
        x.transpose(0, 1)
        x.transpose(0, 0, 1)
        x.swapaxes(0, 3)
        v.mT
        x.squeeze(0)
        np.expand_dims(x, 5)
        np.broadcast_to(x, (3, 4))
        np.lib.stride_tricks.sliding_window_view(v, 5)
        np.lib.stride_tricks.sliding_window_view(x, 2)
        np.concatenate([x, a])
        np.concatenate([a, a.T])
        np.concatenate([s, s])
        np.concatenate([])
        np.concatenate([v, v], dtype=int)
        np.stack([a, a.T])
        np.split(x, 3)
        np.array_split(x, 0)
        np.repeat(v, -1)
        np.repeat(v, [1, 2])
        np.pad(v, -1)
        np.pad(v, 1.5)
        np.pad(v, 1, "bogus")
        np.pad(v, 1, "edge", constant_values=1)
        np.pad(v[:0], 1, "edge")
        np.pad(a, (1, 2, 3))
        np.diag(x)
        np.diagonal(v)
        x.astype(int, casting="safe")
        np.array(x, int, copy=False)
        b = x.T; b.shape = (24,)
    """
    check_misuses(table, **ARGUMENTS)


def test_a_view_with_another_item_size():
    table = """
        x.view(np.uint8), x[1:].view(np.int16), b.view(np.uint32), b[:, 2:6].view(np.float16), b[:0].view(np.int64)
        b.view(np.uint16).view(np.int8), b[::2, 1:5].view(np.uint16).strides, x.T[..., :1].view(np.uint8).strides
        b[:, 1:5].view(np.uint16)[1] = 513
        x.view(np.uint8)[..., 1] ^= 1
    """
    arguments = {
        "x": np.linspace(1, 2, 6, dtype=np.float32).reshape(2, 3),
        "b": np.arange(24, dtype="u1").reshape(3, 8),
    }
    check_table(table, **arguments)
    check_misuses("b[:, :3].view(np.uint16)\nb.T.view(np.uint16)\nx[0, 0, ...].view(np.uint8)", **arguments)
    check_refusals("x[1:].view(np.uint8) -> byte-swapped", x=np.arange(4, dtype=">i4"))


def test_refusals():
    table = """
        x.view(bool) -> as bool
        np.lib.stride_tricks.sliding_window_view(v, 2, writeable=True) -> writeable
        np.pad(v, 9, "reflect", reflect_type="odd") -> odd reflection
    """
    check_refusals(table, **ARGUMENTS)
