"""Transforms and control flow over complex values. Derivatives have JAX's conventions."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, sample

Z, W = sample((2, 3), complex) / 3 + 0.1 + 0.05j, sample((2, 3), complex, seed=1) / 3 - 0.2j + 0.03
HOLOMORPHIC = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh"
HOLOMORPHIC += " arctanh reciprocal"


def mixed(xp, z, x):
    w = z * x + xp.exp(1j * x) / z.conj()
    rows = [abs(w) + xp.angle(z), w.imag * z**3, z**w, xp.where(x > 0, z, w.real), xp.cumprod(w, 1), z.astype("c16")]
    return xp.stack([*rows, *(getattr(xp, name)(z) for name in HOLOMORPHIC.split())]), z @ w.T, xp.vdot(z, w), w.var()


@pytest.mark.slow
def test_both_modes_agree_with_jax():
    jax = pytest.importorskip("jax")
    x = W.real.copy()
    cotangents = tuple(sample(y.shape, y.dtype, seed=4)[()] for y in mixed(np, Z, x))

    def both(library, xp):
        def function(z, x):
            return mixed(xp, z, x)

        return library.jvp(function, (Z, x), (W, x))[1], library.vjp(function, Z, x)[1](cotangents)

    with jax.enable_x64(True):
        expected = jax.tree.leaves(jax.jit(lambda: both(jax, jax.numpy))())
    with fs.eager():
        actual = fs.tree.leaves(both(fs, np))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-11)


def test_a_gradient_is_the_conjugate_of_the_steepest_ascent(target):
    gradient = fs.jit(fs.grad(lambda z: (abs(z @ W.T) ** 2).sum()), target=target)(Z)
    assert_same(gradient, 2 * (Z @ W.T).conj() @ W, scale=1)


def test_the_slope_of_arccosh_on_the_left():
    """JAX's has the wrong sign there."""
    z, step = np.array([-0.5 + 0.25j, -3 - 1j]), 1e-6
    differences = (np.arccosh(z + step) - np.arccosh(z - step)) / (2 * step)
    with fs.eager():
        np.testing.assert_allclose(fs.jvp(np.arccosh, (z,), (np.ones_like(z),))[1], differences, 1e-8)


def test_a_slope_holds_on_the_real_axis():
    z = np.array([1, 4], complex)
    assert_same(fs.jvp(lambda z: np.exp(z) + np.sqrt(z), (z,), (1j * z,))[1], (np.exp(z) + 0.5 / np.sqrt(z)) * 1j * z)


@pytest.mark.parametrize(("transform", "given"), [(fs.grad, 1.0), (fs.jacrev, 1.0), (fs.jacfwd, 1j)])
def test_a_derivative_that_would_lose_a_part_is_refused(transform, given):
    with pytest.raises(TypeError, match="complex") as caught:
        transform(lambda x: x * 1j)(given)
    assert isinstance(caught.value, fs.Error)


def test_control_flow(target):
    def escape(c):
        return fs.while_loop(lambda s: (abs(s[0]) < 2) & (s[1] < 9), lambda s: (s[0] ** 2 + c, s[1] + 1), (0j, 0))

    def fill(n, z):
        z[n] = complex(n, 1) * z[n - 1]
        return z

    def function(z, w):
        scanned = fs.scan(lambda total, row: (total * row + 1j, total), w[0], z)
        chosen = fs.cond(z[0, 0].real > 0, lambda: z * w, lambda: w)
        loss = fs.grad(lambda x: fs.scan(lambda a, row: (a * row + x, None), w[0], z)[0].imag.sum())(z[0].real)
        return fs.vmap(escape)(4 * z[0]), scanned, chosen, fs.fori_loop(1, 6, fill, z.flatten()), loss

    with fs.eager():
        expected = function(Z, W)
    assert_same(fs.jit(function, target=target)(Z, W), expected, scale=1)


def test_a_carry_is_updated_in_place():
    def fill(n, z):
        z[n] = z[n - 1] * 1j
        return z

    program = fs.jit(lambda z: fs.fori_loop(1, 1000, fill, z * 2)).compile(np.ones(1000, complex))
    loop = program.stages["optimized"].partition("func.func private")[2]
    assert loop.count("-> tensor<1000x2xf64>\n") == 1 and "tensor<1000xf64>" not in loop
