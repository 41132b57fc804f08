"""The gradient of each NumPy function that takes floats, against finite differences of NumPy's own."""

import re
from operator import attrgetter

import numpy as np
import pytest

import fusile as fs
from scripts.list_functions import MODULES, entry_point, supported
from tests.oracle import NAMESPACE, define

UNARY = """negative positive absolute fabs sign reciprocal square conjugate cbrt exp exp2 expm1 log1p sin cos tan arcsin
arccos arctan sinh cosh tanh arcsinh arctanh deg2rad rad2deg radians degrees sinc floor ceil trunc rint round around fix
modf nan_to_num sum prod max min amax amin ptp mean average var std linalg.norm linalg.vector_norm linalg.matrix_norm
nansum nanprod nanmax nanmin nanmean nanvar nanstd nancumsum nancumprod cumsum cumprod diff trapezoid sort ravel
transpose matrix_transpose linalg.matrix_transpose squeeze atleast_1d atleast_2d atleast_3d flip flipud fliplr rot90
unstack diagonal linalg.diagonal trace linalg.trace diag diagflat tril triu zeros_like ones_like array asarray
asanyarray ascontiguousarray asfortranarray copy real imag asarray_chkfinite require from_dlpack i0 median nanmedian
ediff1d gradient cov corrcoef fft.fftshift fft.ifftshift histogram_bin_edges""".split()
BINARY = """add subtract multiply divide floor_divide remainder fmod divmod maximum minimum fmax fmin heaviside hypot
logaddexp logaddexp2 arctan2 copysign vdot inner outer tensordot kron vecdot linalg.tensordot linalg.vecdot append
broadcast_arrays meshgrid""".split()
JOINS = "concatenate stack vstack hstack dstack column_stack block".split()
SPECIAL = "erf erfc ndtr expit log_expit cbrt exp2 expm1 log1p sinc softmax log_softmax logsumexp".split()
COMPLEX = """negative absolute sign reciprocal square sqrt conjugate angle exp exp2 expm1 log log2 log10 log1p sin cos
tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh sum prod mean var std cumsum cumprod sort_complex cov
linalg.norm""".split()
FOURIER = "fft ifft fft2 ifft2 fftn ifftn hfft irfft irfft2 irfftn".split()
REAL_FOURIER = "rfft rfft2 rfftn ihfft".split()
SERIES = """polynomial.polyval chebyshev.chebval hermite.hermval hermite_e.hermeval laguerre.lagval
legendre.legval""".split()
MATRICES = [
    "a = x[:, :3] + y[:, 1:]",
    "a = x[:, :3] + 1j * y[:, 1:]",
    "a = np.kron(x[:2, :3], y[:, :2]) + np.diag(x.ravel()[:6])",
]
"""Real, complex, and too large to be written out."""
ALGEBRA = """
    np.linalg.solve(a, a.T**2), np.linalg.solve(a, a[0] ** 2), np.linalg.inv(a), np.linalg.matrix_power(a, -2)
    np.linalg.det(a), np.linalg.slogdet(a), np.linalg.cholesky(a @ a.T.conj()), np.linalg.eigvalsh(a)
    np.linalg.qr(a), np.linalg.qr(a[:, :2], "complete"), np.linalg.qr(a[:2], "r")
    np.linalg.svdvals(a[:2]), np.linalg.svd(a, compute_uv=False), np.linalg.cond(a), np.linalg.norm(a, "nuc")
    np.linalg.pinv(a[:2]), np.linalg.lstsq(a[:, :2], a[:, 2])
    """.strip().splitlines()
LINES = [
    *(f"np.{name}(x)" for name in UNARY),
    *(f"np.{name}(x, y)" for name in BINARY),
    *(f"np.{name}([x, y * x])" for name in JOINS),
    *(f"special.{name}(x)" for name in SPECIAL),
    *(f"np.{name}(x + 1j * y)" for name in COMPLEX),
    *(f"{module}.fft.{name}(x + 1j * y)" for module in ("np", "scipy") for name in FOURIER),
    *(f"{module}.fft.{name}(x)" for module in ("np", "scipy") for name in REAL_FOURIER),
    *(f"np.polynomial.{name}(x, y[0])" for name in SERIES),
    *(f"{matrix}; {line.strip()}" for matrix in MATRICES for line in ALGEBRA),
    *(f"np.pad(x, (2, 5), {mode!r})" for mode in "edge reflect symmetric wrap linear_ramp maximum mean median".split()),
    *"""
    np.sqrt(y), np.log(y), np.log2(y), np.log10(y), np.arccosh(1 + y), special.logit(y), special.xlogy(x, y)
    np.power(y, x), np.float_power(y, x), 2.0**x, x**2, x**3, x**7, x**-1, x**-2, x**-5, y**0.5, y**-1.5, y**2.3
    np.frexp(x * 1e3)[0], np.ldexp(x, 3), np.round(x, 2)
    np.where(x > 0, x, y), np.clip(x, -y, 0.5), np.select([x > 0, y > 0.5], [x, y]), np.choose(x > 0, [x, y])
    z = x.copy(); np.copyto(z, y, where=x > 0); np.putmask(z, y > 0.6, x * y); z
    z = x * 1; z[z < 0] *= 3; z[1, ::2] = z[0, 1::2] ** 2; z[:, 1] += z[:, 0] * y[:, 2]; z.T[3] = 0; z
    z = np.zeros((3, 4)); z[[0, 2, 0]] = x; z[[1, 1]] += y[:2]; np.add.at(z, [2, 2, 0], x * y); z
    z = y.copy(); np.multiply.at(z, [2, 2, 0], x); np.maximum.at(z, [1, 1, 0], x); np.subtract.at(z, [0, 0], y[1]); z
    z = x.copy(); np.put(z, [1, 5, 1], y[0, :3]); np.put_along_axis(z, y.argmax(1)[:, None], y[:, :1], 1); z
    z = np.empty((3, 3)); z[:] = x[:, :3]; np.fill_diagonal(z, y[:, 0]); np.sin(z, out=z); z.sort(0); z
    np.take(x, [1, 1, 7]), np.take_along_axis(x, y.argsort(1), 1), x[[0, 0], [1, 1]], x[y[0].argmax() % 3]
    x.max(0), x.min(1, keepdims=True), x.prod(1), x.var(0, ddof=1), x.sum(where=y > 0.5), np.average(x, 1, y)
    [np.linalg.norm(x, order, axis=1) for order in (1, 3, np.inf, -np.inf)], np.linalg.norm(x, 1)
    np.cumulative_sum(x, axis=0, include_initial=True), np.cumulative_prod(x, axis=1), np.trapezoid(x, y)
    np.maximum.accumulate(x, 1), np.logaddexp.accumulate(x), np.subtract.reduce(x), np.hypot.outer(x[0], y[1])
    np.apply_along_axis(np.cumprod, 0, x), np.partition(x, 1)[:, 1]
    np.matmul(x, y.T), np.dot(x[0], y[0]), np.matvec(x, y[0]), np.vecmat(x[:, 0], y), np.linalg.matmul(x.T, y)
    np.einsum("ij,kj,kl->il", x, y, x), np.einsum("ii->i", x[:, :3]), np.linalg.outer(x[0], y[1])
    np.linalg.multi_dot([x, y.T, x]), np.linalg.matrix_power(x[:, 1:], 3)
    np.reshape(x, (2, 6), order="F"), np.swapaxes(x, 0, 1), np.moveaxis(x, 0, 1), np.rollaxis(x, 1)
    np.expand_dims(x, 1), np.broadcast_to(x[0], (2, 5, 4)), np.r_[x, y], np.c_[x, y], np.astype(x, float)
    np.lib.stride_tricks.sliding_window_view(x, (2, 3)), np.lib.stride_tricks.as_strided(x * y, (3, 3), (8, 16))
    np.split(x, 2, 1), np.array_split(x, 2), np.vsplit(x, 3), np.hsplit(x, [1]), np.dsplit(x[None], 2)
    np.delete(x, 1, 1), np.tile(x, (2, 2)), np.repeat(x, [1, 0, 3], 0), np.resize(x, 17), np.roll(x, 5), np.pad(x, 1)
    np.full(3, x[0, 0]), np.full_like(x, y[1, 1]), np.linspace(x[0], y[0], 5), np.logspace(x[0, 0], y[0, 0], 4)
    special.logsumexp(np.stack([x, x[::-1], y * 0 + x[0, 0]]), 0), special.logsumexp(x - x[0, 0] * 0, axis=1)
    z = x + 1j * y; z * z[::-1], z / (z + 1), z**z, z**3, z @ z.T, np.vdot(z, z * x), z.view(float), z.real * z.imag
    z = x + 1j * y; z[0] *= z[1]; z.imag[2] = z.real[0]; z[abs(z) > 0.8] **= 2; z
    scipy.fft.hfft2(x + 1j * y), scipy.fft.hfftn(x + 1j * y), scipy.fft.ihfft2(x), scipy.fft.ihfftn(x)
    np.fft.fft(x.ravel(), 37, norm="ortho"), np.fft.irfft(x + 1j * y, 7), np.fft.rfft(x, 5, axis=0)
    np.fft.fftfreq(5, y[0, 0]), np.fft.rfftfreq(5, y[0, 1]), np.geomspace(y[0], y[1], 4)
    scipy.fft.fftfreq(5, y[0, 0]), scipy.fft.rfftfreq(5, y[0, 1]), scipy.fft.fftshift(x), scipy.fft.ifftshift(y)
    [np.convolve(x.ravel(), y[0], mode) for mode in ("full", "same")], np.correlate(x[0] + 1j * y[1], y.ravel())
    np.linalg.tensorsolve(np.outer(x[0], y[0]) + np.diag(y[2]), y[1]), np.linalg.tensorinv(x[:, :3], 1)
    np.cross(x[:, :3], y[:, 1:]), np.linalg.cross(x, y, axis=0), np.cov(x, y, aweights=y[0])
    np.quantile(x, y[0]), np.percentile(x, 30, axis=1), np.nanquantile(x, [0.2, 0.7], 0), np.nanpercentile(x, 50 * y[1])
    z = np.outer(x, y + 0.3); np.median(z), np.quantile(z, [0.1, 0.75]), np.unique_values(x).sum()
    np.histogram(x, 3, weights=y), np.histogram(x, 4, (-1, 1), density=True, weights=y)
    np.histogram2d(x[0], y[0], 2, weights=y[1]), np.histogramdd(x.T, 2, density=True, weights=y[1])
    np.interp(x, np.sort(y[0]) - 0.5, y[1]), np.interp(x, y[0], y[1], period=0.5), np.gradient(x, y[0].cumsum(), axis=1)
    np.polyval(y[0], x), np.polyadd(x[0], y[:, 0]), np.polysub(x[0], y[:, 0]), np.polymul(x[0], y[0]), np.vander(x[0])
    np.polyder(x[0]), np.polyint(x[0], k=y[0, 0]), np.polyfit(x.ravel(), y.ravel(), 2, w=y[::-1].ravel())
    np.unwrap(9 * x), np.piecewise(x, [x > 0], [np.sin, np.square]), np.apply_over_axes(np.prod, x, [1])
    np.bincount([0, 2, 0], x[:, 0], 3), np.insert(x, 1, y[0], 0)
    np.fromiter((v * v for _, v in np.ndenumerate(x)), float)
    x[y > 0.5].sum(), x[y > 0.5].var(), x[x > 0].prod(), x[y > 0.5].max(), np.log(x[x > 0]).sum(), np.median(x[x > 0])
    z = y.copy(); m = x > 0; z[m] = np.sqrt(x[m]) * y[m]; z[~m] = x[~m].cumsum(); np.place(z, y > 0.7, x[0]); z
    np.extract(x > 0, y).sum(), np.compress(y[0] > 0.3, x, 1).prod(1), np.sort(x[y > 0.4])[1], x[y > 0.4] @ y[y > 0.4]
    np.unique(x)[2], np.unique_all(x)[0][3], np.unique_counts(x)[0][4], np.unique_inverse(x)[0][5]
    m = x[:, 0] > 0; a = x @ y.T; np.linalg.solve(a[m][:, m], y[m, 0]).sum(), np.polyfit(x[y > 0.3], y[y > 0.3], 1)
    """.strip().splitlines(),
]
WITHOUT_SLOPE = """gcd lcm signbit nextafter spacing bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
bitwise_count logical_and logical_or logical_xor logical_not equal not_equal less less_equal greater greater_equal isnan
isinf isfinite isposinf isneginf isclose allclose array_equal isin any all argmax argmin count_nonzero nanargmax
nanargmin argsort lexsort argpartition searchsorted digitize tri diag_indices diag_indices_from tril_indices_from
triu_indices_from unravel_index ravel_multi_index ix_ s_ ones empty_like eye identity arange mgrid ogrid indices
fromfunction shape ndim size broadcast_shapes result_type can_cast common_type isscalar iterable iscomplexobj
isrealobj argwhere nonzero flatnonzero array_equiv finfo iinfo index_exp iscomplex isreal isfortran packbits unpackbits
linalg.matrix_rank""".split()

Y = np.random.default_rng(0).uniform(0.2, 0.9, (3, 4))
X = np.random.default_rng(1).uniform(0.2, 0.9, (3, 4)) * np.resize([1, -1, -1, 1, 1], (3, 4))


def named(path):
    module, _, name = path.partition(".")
    return entry_point(attrgetter(name)(NAMESPACE[module]))


def test_every_function_is_covered():
    """By identity, so that an alias such as `np.acos` needs no line."""
    used = {named(path) for path in re.findall(r"\b(?:np|special|scipy)\.[\w.]+", "\n".join(LINES))}
    flat = {named(f"np.{name}") for name in WITHOUT_SLOPE}
    functions = {f"{module}.{name}": entry for module in MODULES for name, entry in supported(module).items()}
    assert [name for name, entry in functions.items() if (entry in used) == (entry in flat)] == []


def weighed(part, phase):
    angles = phase + np.arange(part.size)
    return (part * (np.exp(1j * angles) if np.iscomplexobj(part) else np.cos(angles))).real.sum()


def loss_of(line):
    function = define(line.strip(), "xy")

    def loss(x, y):
        parts = fs.tree.leaves(function(x, y))
        return sum(weighed(np.ravel(part), n) for n, part in enumerate(parts))

    return loss


def check_gradients(loss, gradients, line):
    step = 1e-6
    for seed in range(2):
        dx, dy = np.random.default_rng(seed).uniform(-1, 1, (2, 3, 4))
        slope = (loss(X + step * dx, Y + step * dy) - loss(X - step * dx, Y - step * dy)) / (2 * step)
        np.testing.assert_allclose(np.vdot(gradients, [dx, dy]), slope, 1e-6, 1e-7, equal_nan=False, err_msg=line)


@pytest.mark.parametrize("stride", [6, pytest.param(1, marks=pytest.mark.slow)])
def test_interpreted(stride):
    for line in LINES[::stride]:
        loss = loss_of(line)
        with fs.eager():
            check_gradients(loss, fs.grad(loss, (0, 1))(X, Y), line)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_compiled(line, target):
    loss = loss_of(line)
    check_gradients(loss, fs.jit(fs.grad(loss, (0, 1)))(X, Y), line)
