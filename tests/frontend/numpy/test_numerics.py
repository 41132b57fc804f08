"""Interpolation, differences, polynomials, cross products, and editing arrays."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, check_misuses, check_table, sample

ARRAYS = {
    "a": sample((4, 5)),
    "f": sample((4, 3), np.float32, 1),
    "i": sample((2, 3), np.int32, 2),
    "u": sample(11, np.uint8),
    "v": sample(5, seed=3),
    "t": np.array([-2, -0.5, 0, 1, 1.75]),
    "odd": np.array([np.inf, np.inf, 1, np.nan, -np.inf]),
    "at": np.array([3, 0, 3, -1]),
    "h": 0.5,
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("triton-interpreter", marks=pytest.mark.slow)], indirect=True)
def test_common_calls(target):
    table = """
        np.interp(a, t, v), np.interp(a, t, odd, -7, h), np.interp(odd, t, v), np.interp(h, t, v, period=3)
        np.gradient(a), np.gradient(a.T, t, axis=0, edge_order=2), np.ediff1d(v, 1, [2, 3])
        np.polyval(v, f), np.polynomial.chebyshev.chebval(a, v), np.polyder(v), np.polyint(v), np.vander(v, 3)
        np.cross(f, i[0]), np.geomspace(h, t[3:], 4)
        np.insert(a, 1, h, 1), np.insert(v, at, a[:, 0])
        np.piecewise(a, [a < 0, a > 1], [np.exp, lambda x: x * h, 3])
    """
    check_table(table, scale=4, **ARRAYS)


@pytest.mark.slow
def test_other_spellings():
    table = """
        np.interp(odd, t[:1], v[:1]), np.interp(t, t[:2], i[0, :2], right=9), np.interp(u, [0, 2, 2, 5], v[:4])
        np.interp(t, odd[[4, 2, 0]], v[:3])
        np.gradient(f, h), np.gradient(i, 2, t[:3]), np.gradient(u, edge_order=2), np.gradient(odd, np.arange(5))
        np.gradient(f, np.float64(3), axis=-1, edge_order=2), np.gradient(v[:2], t[:2]), np.gradient(v[0])
        z = v + 1j * t; np.interp(a, t, z, 2), np.gradient(z, h), np.polyval(z, a), np.cross(z[:3], f), np.vander(z)
        np.geomspace(1j * h, 8, 3), np.polynomial.legendre.legval(1j * t, v), np.insert(1j * v, at, h)
        np.ediff1d(i), np.ediff1d(v[:0], to_begin=h)
        np.polyval([1, 2], i), np.polyval(v, h), np.polyval(v[:0], a), np.polyval(f, v[:3]), np.polyval(f[0], h)
        np.polyder(i[0], 2), np.polyder(v, 7), np.polyint(f[0], 2, 1), np.polyint(v, 2, [1, h])
        np.polyadd(v, i[0]), np.polysub(1, v), np.vander(f[0]), np.vander(u, 3, True), np.vander(v, 0)
        P = np.polynomial; P.polynomial.polyval(v, f), P.polynomial.polyval(h, f[0]), P.legendre.legval(v, a, False)
        P = np.polynomial; P.legendre.legval(t, v), P.hermite.hermval(t, v[:3]), P.hermite_e.hermeval(h, f)
        P = np.polynomial; P.laguerre.lagval(t, v), P.chebyshev.chebval(i, [2]), P.chebyshev.chebval(t, i[0, :2])
        np.cross(i, i[::-1]), np.cross(f.T, f, axisa=0, axisc=0), np.linalg.cross(f[0], v[:3])
        np.geomspace(t[0], -h, 3, False), np.geomspace(t[3:], 9, 3, axis=1, dtype=np.float32), np.geomspace(h, 2, 1)
        np.linspace(v[0], v[1], 4), np.linspace(v, t, 3)
        np.insert(a, -1, v, 0), np.insert(a, [1], f, 1), np.insert(i, 2, [1.5, 2]), np.insert(v, [1, 1, 0], 7)
        np.insert(a.T, slice(0, 4, 2), 9, 1), np.insert(v, at[0], t), np.insert(v, [], 1), np.insert(v, 5, h)
        np.polymul(t, v[:1]), np.apply_over_axes(np.sum, a, [0, -1])
        np.where(np.array_equiv(a, v), 1, np.array_equiv(a, u))
        np.isfortran(a.T), np.isfortran(v), np.asarray_chkfinite(a), np.require(a, None, "FW"), np.require(i, float)
        np.place(a, a > 0, t[:3]); a
        np.piecewise(i, [i > 0], [lambda x, k: x / k], 2), np.piecewise(h, [h < 0, h > 0], [-1, lambda x: 2 * x])
        np.packbits(u), np.packbits(a > 0, 0, "little"), np.unpackbits(u, count=-3), np.unpackbits(u[:, None], 1, 10)
    """
    check_table(table, scale=4, layout=False, **ARRAYS)


@pytest.mark.filterwarnings("ignore:Arrays of 2-dimensional vectors")
def test_cross_products_in_the_plane_where_numpy_still_has_them():
    table = "np.cross(f[:, :2], v[:2]), np.cross(f[:, :2], odd[:3]), np.cross(f, v[:2]), np.cross(v[:2], t[:2])"
    check_table(table, errors=True, **ARRAYS)


def test_many_points_find_their_bins_whether_or_not_those_are_even():
    def binned(x, edges):
        return np.interp(x, edges, np.cos(9 * edges)), np.histogram(x, edges)[0]

    jitted, even = fs.jit(binned), np.linspace(0, 1, 11)
    x = np.resize([*even, *np.nextafter(even, -1), -np.inf, np.inf, np.nan, 1e300, 0.33], 5000)
    for edges in (even, even + 0.02 * np.sin(9 * even), even**3):
        check(binned, x, edges, jitted=jitted, scale=1)


@pytest.mark.slow
def test_symbolic_sizes():
    def curves(x):
        return np.gradient(x), np.interp(x, np.arange(len(x)), x), np.insert(x, 1, 0), np.polyder(x)

    program = fs.jit(curves).compile(fs.Spec(("N",), "float64"))
    for size in (2, 3, 20):
        check(curves, sample(size), jitted=program, scale=4)


def test_interp_has_slopes_at_its_knots():
    knots, heights = np.array([0.0, 1, 3]), np.array([1.0, 3, 4])
    along, up = fs.grad(lambda x, y: np.interp(x, knots, y).sum(), (0, 1))(np.array([-1, 0, 1, 2.0]), heights)
    assert along.tolist() == [0, 2, 0.5, 0.5] and up.tolist() == [2, 1.5, 0.5]


def test_a_piece_sees_a_changed_global(monkeypatch):
    jitted = fs.jit(lambda x: np.piecewise(x, [x > 0], [scaled]))
    assert jitted(np.ones(1)) == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert jitted(np.ones(1)) == 3


SCALE = 2


def scaled(x):
    return SCALE * x


def test_misuses():
    table = """
        np.interp(a, t, u)
        np.interp(a, t[:0], t[:0])
        np.interp(a, t, t, period=0)
        np.gradient(v[:1])
        np.gradient(a, 1, 2, 3)
        np.gradient(a, t, t)
        np.ediff1d(i, h)
        np.cross(a, a)
        np.asarray_chkfinite(odd)
        np.insert(v, 6, 0)
        np.insert(v, at + 4, 0)
        np.geomspace(t, 1)
        np.piecewise(a, [a > 0], [1, 2, 3])
    """
    check_misuses(table, **ARRAYS)
