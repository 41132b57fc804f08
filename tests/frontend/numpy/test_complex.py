"""Complex arrays and scalars, against NumPy."""

import numpy as np

import fusile as fs
from tests.oracle import check, check_table, sample

Z, W, X = sample((3, 5), complex), sample((3, 5), complex, seed=1) + 0.125, sample((3, 5), seed=2)


def test_arithmetic():
    table = """
        z * w + 2j - x
        z / w, 1 / w, z / 2, z ** 2, w ** -2, w ** 0.5, w ** z, -z
        np.exp(1j * x), abs(z), z.conj(), np.angle(z), np.sqrt(z)
        z == w, z < w, np.maximum(z, w), np.where(x > 0, z, 1j)
        z.astype(np.complex64) * 1j, x.astype(np.float32) * 1j, z.astype(bool), z.astype(float)
        z.sum(0), z.prod(1), z.max(), z.argmin(1), z.cumsum(1), z.cumprod(0), np.sort(z)
        z @ w.T, x @ z.T
        z * c + s, c * c, s.real
    """
    check_table(table, scale=1, z=Z, w=W, x=X, c=1.5 - 2j, s=np.complex64(1 + 3j))


def test_views_and_writes():
    table = """
        z.real, z.imag, z[1:, ::2].imag.T, z.T, z.view(float), x[:, 1:].view(complex)
        np.concatenate([z, x]), z[[2, 0], 1], np.roll(z, 2), z.T * 2
        z[1, 2] = 3j
        z.imag[0] = 7; z.real = x
        z *= w
        np.add.at(z, [0, 0], w[0]); np.multiply.at(z, [1, 1], w[0])
        y = np.zeros(4, complex); y[1] = z[0, 0]; y.view(float)[0] = 2; y
    """
    check_table(table, scale=1, z=Z, w=W, x=X)


def test_both_back_ends(target):
    def function(z, w, c):
        w[1:] += c
        return np.exp(z) * w, abs(z).sum(), z @ w.T

    check(function, Z, W, 2j, scale=1, jitted=fs.jit(function, target=target))
