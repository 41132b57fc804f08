"""QR, eigenvalues, singular values and least squares."""

import numpy as np
import pytest

import fusile as fs
from tests.frontend.numpy.test_linalg import general, normal
from tests.oracle import check, check_misuses, check_refusals, check_table, sample

L = np.linalg
slow = pytest.mark.slow
ARRAYS = {
    "tall": normal((6, 3)),
    "stack": normal((2, 3, 4), seed=1),
    "z": normal((4, 4), complex),
    "f": general(3, dtype=np.float32),
    "flat": np.arange(12).reshape(4, 3),
    "x": np.linspace(-1, 1, 6),
    "y": sample(6),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("triton-interpreter", marks=slow)], indirect=True)
def test_common_calls(target):
    def common(a, b):
        return L.qr(a), L.eigvalsh(a.T @ a), L.lstsq(a, b)

    check(common, ARRAYS["tall"], ARRAYS["y"], scale=10, layout=False)


SPELLINGS = """
    np.linalg.qr(stack), np.linalg.qr(tall, "complete"), np.linalg.qr(z), np.linalg.qr(np.triu(f), "r")
    np.linalg.qr(tall[:0]), np.linalg.qr(tall[:, :0], "complete"), np.linalg.qr(tall * 1e200).Q
    np.linalg.eigvalsh(z), np.linalg.eigvalsh(stack[..., 1:], "u"), np.linalg.eigvalsh(np.diag(y))
    np.linalg.eigvalsh(f[:0, :0])
    np.linalg.svdvals(z), np.linalg.norm(stack, 2, (2, 0)), np.linalg.cond(f), np.linalg.cond(f * 0, 1)
    np.linalg.pinv(flat), np.linalg.pinv(z[:2]), np.linalg.matrix_rank(flat), np.linalg.pinv(tall[:0])
    np.linalg.matrix_rank(flat[0])
    np.linalg.lstsq(flat.T, tall[:3]), np.polyfit(x, y, 2, w=x + 2, cov=True), np.polyfit(x > 0, tall, 2)
"""


@slow
@pytest.mark.parametrize("line", SPELLINGS.strip().splitlines(), ids=lambda line: line.strip()[:24])
def test_other_spellings(line):
    check_table(line, scale=10, layout=False, **ARRAYS)


@slow
def test_larger_and_symbolic_sizes():
    def spectra(a):
        return L.svdvals(a), L.eigvalsh(a), L.matrix_rank(a[:, :1] * a[:1] + a[:, -1:] * a[-1:])

    program = fs.jit(spectra).compile(fs.Spec(("N", "N"), "float64"))
    for a in (normal((1, 1)), np.zeros((3, 3)), np.ones((9, 9)), normal((60, 60))):
        check(spectra, a, jitted=program, scale=20, layout=False)


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda a: L.qr(a).Q.sum(0) + L.qr(a).R[0],
        lambda a: L.eigvalsh(a[:3]) + L.svdvals(a),
        lambda a: L.lstsq(a, a[:, 0] ** 2)[0] + L.pinv(a.T)[0],
    ],
)
def test_derivatives_against_differences(function):
    a, step = normal((2, 5, 3)), normal((2, 5, 3), seed=1)
    gradients = fs.vmap(fs.grad(lambda a: np.sin(function(a)).sum()))(a)
    for one, gradient, along in zip(a, gradients, step):
        change = np.sin(function(one + 1e-6 * along)).sum() - np.sin(function(one - 1e-6 * along)).sum()
        np.testing.assert_allclose((gradient * along).sum(), change / 2e-6, atol=1e-7)


def test_a_second_derivative_of_singular_values_is_refused():
    with pytest.raises(fs.Error, match="second derivative"):
        fs.hessian(lambda a: L.svdvals(a)[0])(np.eye(2))


@slow
def test_errors():
    check_misuses(["np.linalg.svdvals(tall * nan)", "np.linalg.lstsq(tall, x[1:])", "np.linalg.qr(f, 'x')"], **ARRAYS)
    check_refusals(["np.linalg.svd(f) -> signs", "np.linalg.lstsq(flat, x[:4]) -> rank 2"], **ARRAYS)
