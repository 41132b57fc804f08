"""Linear systems, inverses, determinants and the Cholesky factorisation."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, check_misuses, check_table, sample

L = np.linalg
slow = pytest.mark.slow


def normal(shape, dtype=float, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def general(*shape, dtype=float):
    """Well conditioned, with a determinant near 1 in size, and in need of pivoting."""
    unitary, _ = L.qr(normal((*shape, shape[-1]), dtype))
    return unitary * np.geomspace(0.8, 1.25, shape[-1]).astype(dtype)


def positive(*shape, dtype=float):
    a = general(*shape, dtype=dtype)
    return a @ a.mT.conj()


def everything(a, s, b):
    return L.solve(a, b), L.inv(a), L.det(a), L.slogdet(a), L.cholesky(s)


def check_everything(shape, dtype=float, jitted=None):
    arguments = general(*shape, dtype=dtype), positive(*shape, dtype=dtype), normal((shape[-1], 2), dtype)
    check(everything, *arguments, scale=4 + shape[-1] / 8, jitted=jitted)


@pytest.mark.parametrize("target", ["cpu", pytest.param("triton-interpreter", marks=slow)], indirect=True)
@pytest.mark.parametrize("size", [3, 6])
def test_small_stacks(target, size):
    def some(a, s):
        return L.solve(a, s), L.slogdet(a), L.cholesky(s)

    check(some, general(2, size), positive(2, size), scale=4)


def test_blocks():
    check(lambda s: L.cholesky(s), positive(40), scale=10)


@slow
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "shape", [(1,), (2,), (5, 4), (0,), (0, 5), (2, 0), (2, 1, 7), (300, 16), (2, 70), (333,)], ids=str
)
def test_sizes(shape, dtype):
    check_everything(shape, dtype)


@slow
def test_blocks_on_each_back_end(target):
    check_everything((50,))


@slow
@pytest.mark.parametrize("size", [3, 6])
def test_spellings(size):
    table = """
        np.linalg.solve(a, b[0, 0, :, 0]), np.linalg.solve(a[0], b), np.linalg.solve(a, b)
        np.linalg.solve(a, b[..., :0])
        np.linalg.solve(f, f), np.linalg.solve(f, i), np.linalg.inv(i), np.linalg.det(f), np.linalg.slogdet(z).sign
        np.linalg.inv(a.T[:, ::-1, 0]), np.linalg.det(i > 5), np.linalg.solve(f, z), np.linalg.matrix_power(a, -2)
        np.linalg.cholesky(np.where(np.tri(len(s)), s, nan))
        np.linalg.cholesky(np.triu(s) + 1j * np.eye(len(s)), upper=True)
        np.linalg.det(a * 0), np.linalg.slogdet(f[[0] * len(f)]), np.linalg.solve(i * 0, b[:0])
        np.linalg.inv(f * nan), np.linalg.det(f * nan), np.linalg.cholesky(s * nan)
        np.linalg.tensorsolve(t, b[0, 0, :3]), np.linalg.tensorsolve(t.T, b[0, 0, :3].T, (0,)), np.linalg.tensorinv(t)
        a * int(np.linalg.det(np.eye(5)))
    """
    arrays = {
        "a": general(2, size),
        "b": normal((3, 1, size, 2)),
        "s": positive(size),
        "t": general(6).reshape(3, 2, 6),
    }
    arrays |= {"f": general(size, dtype=np.float32), "z": general(size, dtype=np.complex64)}
    check_table(
        table, scale=4, layout=False, i=sample((size, size), np.int8) % 2 + 9 * np.eye(size, dtype=np.int8), **arrays
    )


@slow
def test_symbolic_sizes():
    matrices = fs.Spec(("B", "N", "N"), "float64")
    program = fs.jit(everything).compile(matrices, matrices, fs.Spec(("N", 2), "float64"))
    for shape in [(2, 0), (0, 3), (1, 1), (3, 5), (2, 32), (1, 70)]:
        check_everything(shape, jitted=program)


@slow
def test_the_residual_is_small_however_ill_conditioned():
    a = 1 / (1 + np.add.outer(np.arange(110.0), np.arange(110)))
    x = fs.jit(lambda a, b: L.solve(a, b))(a, a.sum(1))
    assert abs(a @ x - a.sum(1)).max() < 1e-15 * len(a) * abs(x).max()


@slow
def test_code_does_not_grow_with_the_size():
    def traced(size):
        program = fs.jit(lambda a: L.det(a)).compile(fs.Spec((size, size), "float64"))
        return program.stages["traced"].count("\n")

    assert traced(4096) <= traced(1024)


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=slow)])
def test_failures_are_linalg_errors(size):
    good, ones = np.eye(size), np.ones((size, size))
    for function, bad, words in [(L.inv, ones, "Singular"), (L.cholesky, ones, "not positive definite")]:
        jitted = fs.jit(lambda a, function=function: function(a))
        with pytest.raises(L.LinAlgError, match=words) as caught:
            jitted(np.stack([good, bad]))
        assert isinstance(caught.value, fs.Error) and __file__ in str(caught.value)
        np.testing.assert_array_equal(jitted(np.stack([good, good])), [good, good])


def test_misuses():
    table = """
        np.linalg.inv(a)
        np.linalg.det(a[0])
        np.linalg.cholesky(a[:, :2].astype(np.float16))
        np.linalg.solve(a[:, :2], a[0])
        np.linalg.solve(a[:, :2], a[0, 0])
        np.linalg.tensorinv(a, 0)
    """
    check_misuses(table, a=sample((2, 3)))
    with pytest.raises(L.LinAlgError, match="square"):
        fs.jit(lambda a: L.inv(a))(sample((2, 3)))


LOSSES = {
    "solve": lambda xp, a: xp.sin(xp.linalg.solve(a, a[0] ** 2).real).sum(),
    "inv": lambda xp, a: xp.sin(xp.linalg.inv(a).real).sum(),
    "det": lambda xp, a: xp.linalg.det(a).real,
    "slogdet": lambda xp, a: xp.linalg.slogdet(a)[1] + xp.linalg.slogdet(a)[0].real,
    "cholesky": lambda xp, a: xp.sin(xp.linalg.cholesky(a @ a.T.conj()).real).sum(),
}


def derivatives(library, xp, loss, order):
    def of_one(a):
        gradient = library.grad(lambda a: loss(xp, a))
        if order == 1:
            return gradient(a), library.jvp(lambda a: loss(xp, a), (a,), (a * a,))[1]
        return library.jvp(gradient, (a,), (a * a,))[1], library.grad(lambda a: (gradient(a) ** 2).sum())(a)

    return library.jit(library.vmap(of_one))


CASES = [(name, 5, order, 0) for name in LOSSES for order in (1, 2)]
CASES += [(name, 3, 2, 0) for name in LOSSES] + [(name, 5, 1, 0.3j) for name in LOSSES] + [("solve", 50, 2, 0)]


@slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_derivatives_against_jax(case):
    jax = pytest.importorskip("jax")
    name, size, order, twist = case

    def loss(xp, a):
        return LOSSES[name](xp, a + twist * a.T)

    a = general(2, size)
    with jax.enable_x64():
        expected = derivatives(jax, jax.numpy, loss, order)(a)
    for ours, theirs in zip(derivatives(fs, np, loss, order)(a), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12 * abs(np.asarray(theirs)).max())


def test_a_singular_matrix_has_its_cofactors_for_a_gradient():
    gradient = fs.grad(lambda a: L.det(a))(np.array([[0.0, 1, 2], [0, 3, 4], [0, 5, 7]]))
    np.testing.assert_allclose(gradient, [[1, 0, 0], [3, 0, 0], [-2, 0, 0]], atol=1e-13)
