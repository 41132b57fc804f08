"""Complex arrays and scalars, against NumPy."""

import cmath

import numpy as np
import pytest

import fusile as fs
from tests.oracle import COMPLEX, assert_same, check, check_misuses, check_refusals, check_table, edge_values, sample

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

Z, W, X = sample((3, 5), complex), sample((3, 5), complex, seed=1) + 0.125, sample((3, 5), seed=2)
SPECIAL = [0, -0.0, 1, -2, 0.5, np.inf, -np.inf, np.nan]
GRID = np.stack(np.meshgrid(SPECIAL, SPECIAL), -1).view(complex).ravel()
FUNCTIONS = "sqrt exp exp2 log log2 log10 sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
FUNCTIONS += " reciprocal sign absolute angle rint isnan isinf isfinite"
WIDELY = [
    ("sqrt exp log tanh arcsin", np.complex128),
    *(pytest.param(FUNCTIONS, dtype, marks=pytest.mark.slow, id=f"all-{dtype}") for dtype in COMPLEX),
]


@pytest.mark.parametrize(("names", "dtype"), WIDELY)
def test_math_over_the_whole_range(names, dtype, target):
    rng, reach = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    parts = [rng.choice([-1, 1], (2, 500)) * np.exp(rng.uniform(-size, size, (2, 500))) for size in (3, reach)]
    near_overflow, near_one = reach + rng.normal(size=50) + 1j * rng.normal(size=50), np.exp(1j * rng.normal(size=50))
    z = np.concatenate(
        [edge_values(dtype), *(x + 1j * y for x, y in parts), near_overflow, near_one * 1.01], dtype=dtype
    )

    def function(z):
        return [getattr(np, name)(z) for name in names.split()]

    with np.errstate(all="ignore"):
        results = zip(names.split(), fs.jit(function, target=target)(z), function(z))
    for name, actual, expected in results:
        assert_same(actual, expected, label=name)
        for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
            is_zero = (ours == 0) & (theirs == 0) & np.isfinite(z) & (expected == expected)
            assert (np.signbit(ours) == np.signbit(theirs))[is_zero].all(), name


def test_special_values_of_two_operands():
    table = """
        a * b, a / b, a ** b, a < b, a >= b, a != b, np.maximum(a, b), np.fmin(a, b), np.logical_and(a, b)
        b ** 3, b ** -2, b ** -1, b ** 0.5, b ** 1.5, np.nan_to_num(b), np.isclose(a, b)
        np.sort(b), np.searchsorted(np.sort(b), a), m.max(1), m.argmin(0), np.nanmax(m, 0), np.nansum(m, 1)
    """
    check_table(table, a=GRID[:, None], b=GRID, m=np.random.default_rng(0).permutation(GRID).reshape(-1, 2))


def test_a_product_rounds_as_numpys_does(target):
    z, w = np.random.default_rng(0).normal(size=(2, 64, 2)).view(complex)[..., 0]
    if not (z * z.conj()).imag.any():
        pytest.skip("NumPy has no fused multiply-add on this machine")
    np.testing.assert_array_equal(fs.jit(lambda z, w: (z**2 + w) * z, target=target)(z, w), (z**2 + w) * z)


def test_functions():
    table = """
        z * w + 2j - x, z.conj(), np.expm1(z), np.log1p(w), np.round(z / 3, 1), np.iscomplex(z)
        z.astype(np.complex64) * 1j, x.astype(np.float32) * 1j, z.astype(bool), z.astype(int), np.complex64(x)
        z.sum(0), z.prod(1), z.max(), z.cumsum(1), z.cumprod(0), z.mean(), z.std(1), np.linalg.norm(z), z.any()
        np.vdot(z, w), np.vecdot(z, w), np.linspace(0, 1j, 4), np.full(2, 1j), np.arange(3, dtype=complex)
        np.mgrid[0:1:n * 1j], np.unwrap(3 * x), np.unwrap((4 * x).astype(int), axis=0, period=4)
        1e12 * special.log1p(z / 1e12)
    """
    check_table(table, scale=1, z=Z, w=W, x=X, n=3)


def test_products():
    table = """
        z @ w.T, z.T @ w, z @ w[0], w[:, 0] @ z, x @ z.T, (z * 2) @ (w * 3).T, (z * 2) @ w[0]
        np.einsum("bij,bjk->bki", t, t.mT), np.einsum("ijb,jb->ib", t, w), np.einsum("aij,ik->jak", t, w)
    """
    check_table(table, scale=10, layout=False, z=Z, w=W, x=X, t=sample((2, 3, 5), complex, seed=3))


def test_a_real_operand_of_a_product_has_imaginary_zeros():
    z = np.array([[complex(np.inf, 1), 1], [2, 3j]])
    assert np.isnan(fs.jit(lambda x, z: x @ (z + 0))(np.ones((2, 2)), z)[:, 0].imag).all()


def test_views_and_writes():
    table = """
        z.real, z.imag, z[1:, ::2].imag.T, z.T, z.view(float), x[:, 1:].view(complex), z.imag.strides
        np.concatenate([z, x]), z[[2, 0], 1], np.roll(z, 2), z.T * 2, f * f, f.real + 1
        z[1, 2] = 3j
        z.imag[0] = 7; z.real = x
        z[:, 1:] *= z[:, :-1]
        np.add.at(z, [0, 0], w[0]); np.multiply.at(z, [1, 1], w[0])
        y = np.zeros(4, complex); y[1] = z[0, 0]; y.view(float)[0] = 2; y
        swapped[0] += 1j; swapped.imag, field.imag, field * 2
    """
    field = np.zeros(3, [("x", "f8"), ("z", "c16")])["z"]
    field[:] = Z[:, 0]
    check_table(table, z=Z, w=W, x=X, f=np.asfortranarray(Z), swapped=Z.astype(">c8"), field=field)


def test_misuses_and_refusals():
    table = """
        z // 2
        np.floor(z)
        np.hypot(z, z)
        x += z
        x[0] = 1j
        x.imag = 1
        x[z]
        z.T.view(float)
        x.view(complex)
        np.isposinf(z)
        c < 1
    """
    check_misuses(table, z=Z, x=X, c=1j)
    check_refusals("special.erf(z) -> `erf` of complex128\nz.view(np.complex64) -> A view of complex128", z=Z)


def test_a_cast_to_real_warns_at_the_users_line():
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        fs.jit(lambda z: z.astype(float))(Z)
    assert caught[0].filename == __file__


def test_python_numbers_are_run_time_values():
    traces = []

    def function(z, c, a):
        traces.append(None)
        return z * c + cmath.exp(1j * a), z * complex(a, c.imag), c.conjugate() * abs(c)

    jitted, z = fs.jit(function), Z.astype(np.complex64)
    results = [jitted(z, c, a) for c, a in ((1j, 0.5), (2 - 0.5j, -3.0))]
    assert len(traces) == 1
    assert_same(results, [function(z, 1j, 0.5), function(z, 2 - 0.5j, -3.0)], scale=1)
    check(lambda z, s: (z * s, s * s, s.imag), z, np.complex128(1 + 3j))


def test_an_update_is_one_kernel_with_no_copy(target):
    def function(z, w):
        z *= w

    z, w = (sample((67, 33), np.complex64, seed) for seed in range(2))
    jitted = fs.jit(function, target=target)
    check(function, z, w, jitted=jitted)
    assert len(jitted.compile(z, w).kernels) == 1


def test_a_donated_array_holds_the_result():
    z = Z.copy()
    result = fs.jit(lambda z: z * z + 1j, donate="z")(z)
    assert np.shares_memory(result, z)
    assert_same(result, Z * Z + 1j)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", COMPLEX)
def test_large_arrays(dtype):
    table = """
        z @ w.T, z.T @ w, z @ w[0], w[:, 0] @ z, z[:3] @ w.T, z.real @ w.T, f @ w[0], w[:, 0] @ f
        z.sum(0), z.sum(1), z.cumsum(0), f.sum(0), f.sum(1), z.argmax(), np.argsort(z[0], stable=True), z.var(0)
        y = np.exp(1j * z.real).ravel()[:1000]; y.cumprod(), y.prod(), np.maximum.accumulate(y)
        z[1:-1] += 1j * (z[2:] + z[:-2]); f *= w; w[:, ::2] *= 1j
        np.einsum("ijk,k->ij", np.lib.stride_tricks.sliding_window_view(z, 5, 1), w[0, :5])
    """
    z, w = (sample((131, 259), dtype, seed) for seed in range(2))
    check_table(table, scale=100, layout=False, z=z, w=w, f=np.asfortranarray(z))


@pytest.mark.parametrize("name", ["cpu", pytest.param("triton-interpreter", marks=pytest.mark.slow)])
def test_symbolic_sizes(name):
    def function(z):
        z[::2] *= 1j
        return z.prod(), z.cumprod(), z.max(initial=0), z @ z, z.view(float).sum()

    program = fs.jit(function, target=name).compile(fs.Spec(("N",), "complex128"))
    for length in (0, 1, 70):
        check(function, np.exp(1j * np.arange(length)), scale=10, jitted=program)
