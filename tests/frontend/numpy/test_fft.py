"""`np.fft` and `scipy.fft`. Each length is its own kernel, so the default tests take one of each kind."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.fft

import fusile as fs
from fusile.passes.report import traffic
from tests.oracle import COMPLEX, Outcome, assert_same, check, check_misuses, check_table, sample

fft = np.fft
on_both = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("triton-interpreter", marks=pytest.mark.slow)], indirect=True
)


def noise(shape, dtype=np.complex128):
    real, imag = np.random.default_rng(0).standard_normal((2, *np.atleast_1d(shape)))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_accurate(function, x):
    """The error is a few roundings of a typical term, as pocketfft's is. Long doubles give the truth."""
    for result, exact in zip(fs.jit(function)(x), function(x.astype(np.result_type(x, np.longdouble))), strict=True):
        assert result.shape == exact.shape and result.real.dtype == x.real.dtype
        assert np.linalg.norm(result - exact) <= 4 * np.finfo(x.dtype).eps * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 32), "c16"), ((3, 35), "c8"), ((2, 34), "c16"), (67, "c8")],
    ids=["blocks", "odd radices", "matrix", "chirp"],
)
@on_both
def test_each_method(target, shape, dtype):
    assert_accurate(lambda z: [fft.fft(z)], noise(shape, dtype))


@pytest.mark.slow
def test_a_long_signal_takes_a_kernel_for_each_stage():
    assert_accurate(lambda z: [fft.ifft(z)], noise(1 << 15))


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 2, 5, 7, 9, 12, 13, 15, 16, 17, 18, 26, 61, 77, 134, 360, 1009, 1023, 4096])
def test_lengths(n):
    dtype = COMPLEX[n % 3 > 0]
    assert_accurate(
        lambda z: [fft.fft(z), fft.irfft(z, n, axis=1), fft.rfft(z.real.T.copy(), axis=0)], noise((6, n), dtype)
    )


@on_both
def test_functions_and_keywords(target):
    table = """
        np.fft.fft(z, norm="ortho"), np.fft.ifft(z, 2, 0), np.fft.fft(x, 3, axis=0, norm="forward"), np.fft.fft(z, 1)
        np.fft.rfft(x), np.fft.rfft(x, axis=0), np.fft.ihfft(x), np.fft.rfft(x[0, :3], n=4)
        np.fft.irfft(z, 4), np.fft.irfft(z[:, :3]), np.fft.irfft(z, 3, 0), np.fft.hfft(z, 4), np.fft.irfft(z, 1)
        np.fft.fft2(z), np.fft.ifftn(z.T), np.fft.fftn(z, (-1, 2), (1, 0)), np.fft.rfft2(x), np.fft.irfftn(z[:, :3])
        np.fft.fft(z[:0]), np.fft.rfft(x[:, :0], 2), np.fft.fftn(z, axes=()), np.fft.fft([x[0, 0], 2])
        np.fft.rfft(x, 2, norm="ortho"), np.fft.fft(z, out=z)
        np.fft.fft(x[:1], out=z[::-1]), np.fft.hfft(z[:, :3], out=x)
        np.fft.fftshift(z), np.fft.ifftshift(x, 0), np.fft.fftshift(x[0], axes=(-1,))
    """
    check_table(table, scale=20, x=sample((3, 4)), z=sample((3, 4), complex))


def test_dtypes():
    names = {"b": bool, "i": np.int8, "h": np.float16, "f": np.float32, "c": np.complex64}
    table = [f"np.fft.fft({name}), np.fft.irfft({name}, norm='ortho')" for name in names]
    table += [f"np.fft.rfft({name})" for name in "bihf"]
    check_table(table, scale=10, **{name: sample(2, dtype) for name, dtype in names.items()})


def test_misuses():
    table = """
        np.fft.fft(x, 0)
        np.fft.fft(x[:, :0])
        np.fft.fft(x, 2.0)
        np.fft.fft(x, axis=2)
        np.fft.fft(x[0, 0])
        np.fft.ifft(x, norm="other")
        np.fft.irfft(x[:, :1])
        np.fft.rfft(x * 1j)
        np.fft.fft2(x[0])
        np.fft.fftn(x, (2,), (0, 1))
        np.fft.fft(x, out=x)
        np.fft.rfft(x, out=x * 1j)
        np.fft.fftshift(x, 2)
        np.fft.fftfreq(2.0, x[0, 0])
    """
    check_misuses(table, x=sample((3, 4)))


def test_scipy():
    def transforms(x, z):
        return (
            [scipy.fft.fft(z, workers=-1), scipy.fft.ifft2(z, norm="forward"), scipy.fft.fftshift(x)],
            [scipy.fft.rfftn(x, s=2), scipy.fft.irfft2(z), scipy.fft.hfftn(z, (2, 2)), scipy.fft.ihfft2(x)],
            [scipy.fft.irfft(x.astype(np.float16)), scipy.fft.fft(x, scipy.fft.next_fast_len(len(x)), 0)],
        )

    check(transforms, sample((2, 2)), sample((2, 2), np.complex64), scale=10)
    for misuse in (lambda z: scipy.fft.rfft(z), lambda z: scipy.fft.fftn(z, axes=(0, 0))):
        check(misuse, sample((2, 2), complex))


def test_one_program_serves_any_batch_and_step(target):
    def spectra(x, step):
        return fft.rfft(x.T.copy(), axis=0), fft.fft(x, 2, axis=0), fft.fftfreq(len(x) + 1, step), fft.fftshift(x, 0)

    program = fs.jit(spectra).compile(fs.Spec(("B", 4), "float64"), 0.5)
    for rows, step in [(0, 0.5), (1, 2.0), (9, 0.1)]:
        check(spectra, sample((rows, 4)), step, jitted=program, scale=10, layout=False)


def test_a_symbolic_length_specialises():
    def tapered(x):
        n = len(x)
        return fft.rfft(x * np.hanning(n) * np.kaiser(n, 4.0)) * fft.rfftfreq(n, x[1] - x[0])

    jitted = fs.jit(tapered, dynamic={"x": {0: "n"}})
    for n in (4, 6):
        check(tapered, np.arange(n) / 2, jitted=jitted, scale=10)


@on_both
def test_derivatives_and_batches(target):
    def filtered(x):
        return fft.irfft(fft.rfft(x) * np.array([1, 2j - 1, 3])) + fft.fft(x + 1j * x[::-1], 3, norm="ortho").imag.sum()

    def loss(x):
        return (filtered(x) ** 2).sum() / 2

    def derivatives(x, rows):
        gradient = fs.grad(loss)
        return fs.vmap(gradient)(rows), fs.jvp(filtered, (x,), (rows[0],))[1], fs.jvp(gradient, (x,), (rows[0],))[1]

    x, rows, matrix = noise(4, float), noise((2, 4), float), np.stack(list(map(filtered, np.eye(4))), 1)
    expected = rows @ matrix.T @ matrix, matrix @ rows[0], matrix.T @ matrix @ rows[0]
    Outcome.of(fs.jit(derivatives), (x, rows)).assert_like(Outcome(expected, (x, rows)), scale=100)


OF_COMPLEX = ["fft", "ifft", "irfft", "hfft", "fft2", "ifft2", "irfft2", "fftn", "ifftn", "irfftn"]
OF_REAL = ["rfft", "ihfft", "rfft2", "rfftn"]


def check_with_gradient(name, shape):
    """NumPy's result, and the gradient that the transform's matrix gives, with a column for each real number."""
    transform, x = getattr(fft, name), noise(shape, float if name in OF_REAL else complex)
    weights, units = noise(transform(x).shape), np.eye(x.size).reshape(-1, *shape)

    def loss(x):
        return (transform(x) * weights).real.sum()

    slopes = [loss(unit) - (0 if name in OF_REAL else 1j * loss(1j * unit)) for unit in units]
    actual = fs.jit(lambda x: (transform(x), fs.grad(loss)(x)))(x)
    for result, expected in zip(actual, (transform(x), np.reshape(slopes, shape)), strict=True):
        assert_same(result, expected, 10 * abs(expected).max(), name)


@pytest.mark.parametrize("name", ["ifft2", "irfft2", "rfftn"])
def test_gradients_over_several_axes(name):
    check_with_gradient(name, (2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_COMPLEX + OF_REAL)
def test_every_transform_and_its_gradient_at_prime_lengths(name):
    check_with_gradient(name, (2, 3, 67))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(1 << 8, 1 << 16), (251, 65_521)], ids=["powers of two", "primes"])
def test_the_work_grows_as_n_log_n(lengths):
    def work(n):
        kernels = fs.jit(lambda z: fft.fft(z)).compile(fs.Spec((n,), "complex128")).kernels
        return sum(traffic(kernel, {})[1] for kernel in kernels) / (n * np.log2(n))

    short, long = map(work, lengths)
    assert short / 2 < long < 2 * short


def test_transforms_of_one_shape_share_their_code():
    def steps(z):
        for _ in range(100):
            z = fft.fft(fft.fft(z) * 0.5) / 16
        return z, fft.fft(z) + fft.fft(z)

    z, jitted = noise((8, 32)), fs.jit(steps)
    check(steps, z, jitted=jitted, scale=1000)
    transforms = [kernel.name for kernel in jitted.compile(z).kernels if kernel.kind == "fft"]
    assert len(transforms) <= 5 and len(set(transforms)) == 1


def test_a_cpu_takes_short_rows_through_all_stages_at_once(target):
    z, jitted = noise((8, 32)), fs.jit(lambda z: fft.fft(z))
    check(lambda z: fft.fft(z), z, jitted=jitted, scale=10)
    assert [kernel.kind for kernel in jitted.compile(z).kernels] == ["fft"] * (1 if target == "cpu" else 2)


@pytest.mark.slow
def test_the_example_recovers_its_signal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[3] / "examples/fft.py"), run_name="__main__")
    difference, observed, recovered = map(float, re.findall(r"\d\.\d+(?:e-\d+)?", capsys.readouterr().out))
    assert difference < 1e-14 and recovered < observed / 4 and (tmp_path / "fft.png").exists()
