"""Convolutions in every spelling against NumPy, and their gradients against the transposes of the same formulas."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusile as fs
from tests.oracle import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def windows(x, size, stride=1, pad=1, dilation=1, first=2, fill=0):
    axes = tuple(range(first, first + len(size)))
    widths = [np.broadcast_to(pad if axis in axes else 0, 2).tolist() for axis in range(x.ndim)]
    view = sliding_window_view(np.pad(x, widths, constant_values=fill), [(n - 1) * dilation + 1 for n in size], axes)
    steps = [stride if axis in axes else 1 for axis in range(x.ndim)] + [dilation] * len(size)
    return view[tuple(slice(None, None, step) for step in steps)]


def nchw(**options):
    return lambda x, w: np.einsum("nchwij,ocij->nohw", windows(x, w.shape[2:], **options), w, optimize=True)


def nhwc(**options):
    return lambda x, w: np.tensordot(windows(x, w.shape[:2], first=1, **options), w, ((4, 5, 3), (0, 1, 2)))


def im2col(x, w):
    view = windows(x, w.shape[2:], stride=2).transpose(0, 2, 3, 1, 4, 5)
    return (view.reshape(-1, w[0].size) @ w.reshape(len(w), -1).T).reshape(*view.shape[:3], -1)


def depthwise(**options):
    return lambda x, w: np.einsum("nchwij,cij->nchw", windows(x, w.shape[1:], **options), w)


def grouped(x, w):
    view = windows(x, w.shape[3:])
    y = np.einsum("ngchwij,gocij->ngohw", view.reshape(len(x), len(w), -1, *view.shape[2:]), w)
    return y.reshape(len(x), -1, *y.shape[3:])


def in_rank(subscripts, **options):
    return lambda x, w: np.einsum(subscripts, windows(x, w.shape[2:], **options), w)


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


CASES = {
    "plain": (nchw(), (2, 5, 9, 11), (19, 5, 3, 3)),
    "im2col": (im2col, (2, 3, 7, 10), (9, 3, 3, 2)),
    "depthwise": (depthwise(), (2, 11, 6, 9), (11, 3, 3)),
    "channels last": (nhwc(dilation=2, pad=(2, 1)), (2, 7, 9, 5), (3, 2, 5, 10)),
    "unpadded": (nhwc(pad=0), (2, 9, 9, 6), (3, 3, 6, 17)),
    "filled": (nchw(fill=2.5, pad=3), (1, 3, 7, 8), (8, 3, 3, 3)),
    "sparse": (nchw(stride=3, dilation=2), (2, 4, 13, 11), (9, 4, 2, 3)),
    "shortcut": (nchw(stride=2, pad=0), (3, 9, 7, 8), (16, 9, 1, 1)),
    "wide shortcut": (nchw(stride=2, pad=0), (2, 9, 7, 8), (65, 9, 1, 1)),
    "patches": (nchw(stride=4, pad=0), (2, 3, 8, 12), (16, 3, 4, 4)),
    "grouped": (grouped, (2, 12, 5, 6), (4, 2, 3, 3, 3)),
    "strided depthwise": (depthwise(stride=2, pad=2), (3, 9, 11, 8), (9, 5, 5)),
    "one output": (nchw(), (2, 3, 9, 9), (1, 3, 3, 3)),
    "line": (in_rank("ncwi,oci->now", stride=2, pad=(4, 0)), (3, 6, 41), (10, 6, 5)),
    "volume": (in_rank("ncdhwijk,ocijk->nodhw"), (2, 3, 4, 5, 6), (9, 3, 3, 2, 3)),
    "tiny": (im2col, (1, 3, 2, 2), (9, 3, 3, 2)),
    "deep": (nchw(stride=2), (1, 171, 7, 7), (35, 171, 3, 3)),
    "many terms": (nchw(), (7, 2, 23, 23), (5, 2, 3, 3)),
    "winograd": (nchw(), (3, 35, 22, 25), (41, 35, 3, 3)),
    "winograd, few pixels": (nchw(), (1, 275, 7, 8), (141, 275, 3, 3)),
    "winograd, few pixels, channels last": (nhwc(), (1, 8, 7, 275), (3, 3, 275, 141)),
    "winograd, channels last": (nhwc(pad=2), (2, 27, 22, 24), (5, 4, 24, 48)),
    "winograd, five points": (nchw(), (9, 43, 9, 12), (61, 43, 3, 3)),
    "winograd, strided": (nchw(stride=2), (9, 35, 16, 23), (41, 35, 4, 4)),
    "winograd, strided, a tap short": (nchw(stride=2), (3, 75, 29, 39), (131, 75, 3, 3)),
    "winograd, strided, few pixels": (nchw(stride=2), (30, 91, 8, 8), (77, 91, 4, 4)),
    "winograd, strided, channels last": (nhwc(stride=3, pad=2), (4, 45, 46, 27), (7, 8, 27, 64)),
    "few outputs": (nchw(), (2, 9, 7, 21), (3, 9, 3, 3)),
    "few outputs, strided": (nchw(stride=3), (2, 5, 9, 47), (2, 5, 2, 4)),
    "one output of many": (nchw(stride=2), (2, 171, 5, 29), (1, 171, 3, 3)),
}
USUAL = ["plain", "im2col", "depthwise", "few outputs"]
NAMES = [name if name in USUAL else slow(name) for name in CASES]


def assert_close(actual, expected):
    """An error is measured against the largest value."""
    assert_same(np.asarray(actual), expected, 4 * np.abs(expected[np.isfinite(expected)]).max(initial=1))


def skip_if_large(target, name):
    if target != "cpu" and name.startswith(("winograd", "deep", "many", "one output of")):
        pytest.skip("it is about a CPU's tiles, and too large for the interpreter")


@pytest.mark.parametrize("name", NAMES)
def test_a_convolution_is_one_kernel_with_its_epilogue(target, name):
    skip_if_large(target, name)
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape) for shape in shapes)
    x.flat[[3, -1]] = np.inf, np.nan
    jitted = fs.jit(lambda x, w: np.maximum(convolve(x, w) + 1, 0))
    assert_close(jitted(x, w), np.maximum(convolve(x, w) + 1, 0))
    program = jitted.compile(x, w)
    assert "found convolution" in program.explain()
    if target == "cpu":
        assert len(program.kernels) == (2 if name == "wide shortcut" else 1)  # Its pixels are copied side by side.
        assert ("Winograd" in program.explain()) == ("winograd" in program.stages["tiled"]) == ("winograd" in name)
        assert "place_dot" in program.stages["tiled"] or not name.startswith(("few outputs", "one output of"))


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_the_transposes(target, name):
    skip_if_large(target, name)
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape, dtype=np.float64) for shape in shapes)
    g = normal(*convolve(x, w).shape, dtype=np.float64)
    pull = fs.jit(lambda x, w, g: fs.vjp(convolve, x, w)[1](g))
    arguments = [array.astype(np.float32) for array in (x, w, g)]
    dx, dw = map(np.asarray, pull(*arguments))
    u, v = np.cos(x), np.cos(w)
    for gradient, direction, change in (dx, u, convolve(x + u, w)), (dw, v, convolve(x, w + v)):
        error = np.vdot(gradient, direction) - np.vdot(change - convolve(x, w), g)
        assert abs(error) < 1e-5 * np.linalg.norm(gradient)
    assert "not matched" not in pull.compile(*arguments).explain()


@pytest.mark.parametrize("name", ["winograd", "winograd, few pixels", "winograd, strided, a tap short"])
def test_winograd_keeps_infinities_and_nans_in_their_windows(name):
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape) for shape in shapes)
    x[0, 3, 5, 5], x[-1, 0, -1, -1], w[7, 2, 0, 1] = np.inf, np.nan, -np.inf
    jitted = fs.jit(convolve, dynamic={"x": {0: "N", 2: "H", 3: "W"}})
    assert "Winograd" in jitted.compile(x, w).explain()
    for part in x, x[:1, :, :5, :2].copy(), x[:0]:
        assert_close(jitted(part, w), convolve(part, w))


@pytest.mark.parametrize("name", ["winograd, strided", slow("winograd"), slow("winograd, channels last")])
def test_winograd_sums_a_kernels_gradient_and_keeps_infinities_in_their_taps(name):
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape) for shape in shapes)
    x = np.concatenate([x, x * 0.5, -x[::-1]])
    g = normal(*convolve(x, w).shape)
    pull = fs.jit(lambda x, g: fs.vjp(lambda w: convolve(x, w), w)[1](g)[0], dynamic={0: {0: "N"}, 1: {0: "N"}})
    program = pull.compile(x, g)
    assert "Winograd" in program.explain()
    assert "winograd_sum" in program.stages["tiled"]
    holed = x.copy()
    holed[-1, 0, 0, 0], holed[0, -1, -1, -1] = np.inf, np.nan
    for arguments in (x, g), (holed, g), (x[:1], g[:1]), (x[:0], g[:0]):
        with fs.eager():
            expected = pull(*arguments)
        assert_close(pull(*arguments), expected)


@pytest.mark.parametrize("name", ["plain", slow("im2col"), slow("strided depthwise"), slow("grouped")])
def test_a_masked_result_hides_the_nans_in_its_window(name):
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape) for shape in shapes)
    holed = x.copy()
    holed[0, :, 2, 3] = np.nan
    is_kept = ~np.isnan(convolve(holed, w))
    gradient = fs.jit(fs.grad(lambda w, x: np.where(is_kept, convolve(x, w), 0).sum()))
    assert_close(gradient(w, holed), gradient(w, x))
    holed[1, 0, 0, 0] = np.nan
    assert np.isnan(gradient(w, holed)).any()
    assert "found convolution" in gradient.compile(w, x).explain()


def test_the_gradient_of_windows_that_abut_is_a_reshape():
    x, g = normal(2, 3, 7, 6), normal(2, 3, 3, 3, 2, 2)
    pull = fs.jit(lambda x, g: fs.vjp(lambda x: windows(x, (2, 2), stride=2, pad=0), x)[1](g)[0])
    expected = np.zeros_like(x)
    expected[:, :, :6] = g.swapaxes(3, 4).reshape(2, 3, 6, 6)
    assert_same(pull(x, g), expected)
    assert len(pull.compile(x, g).kernels) == 1


STRIDED = {
    "overlapping": ((2, 9, 8), lambda x: sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]),
    "frames": ((2, 300), lambda x: sliding_window_view(x, 40, 1)[:, 3::7]),
    "few frames": ((2, 60), lambda x: sliding_window_view(x, 40, 1)[:, ::9]),
    "gaps": ((2, 17), lambda x: sliding_window_view(x, 2, 1)[:, 1::3]),
    "dilated": ((2, 23), lambda x: sliding_window_view(x, 7, 1)[:, ::2, ::-3]),
    "one axis abuts": ((2, 9, 7), lambda x: sliding_window_view(x, (3, 2), (1, 2))[:, ::2, ::2]),
    "backwards": ((3, 90), lambda x: sliding_window_view(x, 12, 1)[1:, ::-5, ::2]),
}


@pytest.mark.parametrize("dynamic", [None, slow({0: {1: "T"}})])
@pytest.mark.parametrize("name", ["overlapping", "frames", *map(slow, list(STRIDED)[2:])])
def test_the_gradient_of_strided_windows_stores_none_between_them(target, name, dynamic):
    shape, view = STRIDED[name]

    def weights(like):
        return (np.arange(like.size).reshape(like.shape) % 13).astype(np.float32)

    pull = fs.jit(fs.grad(lambda x: (view(x) * weights(view(x))).sum()), dynamic=dynamic)
    for extra in range(3 if dynamic else 1):
        x = normal(shape[0], shape[1] + extra, *shape[2:])
        places = view(np.arange(x.size).reshape(x.shape))
        expected = np.bincount(places.ravel(), weights(places).ravel(), x.size)
        assert_same(pull(x), expected.reshape(x.shape).astype(x.dtype))
    if not dynamic:
        shapes = re.findall(r"tensor<([\dx]+)xf32>", pull.compile(x).stages["optimized"])
        assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) == max(x.size, places.size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "depthwise", "im2col", "channels last", "few outputs"])
def test_symbolic_sizes(name):
    convolve, *shapes = CASES[name]
    x, w = (normal(*shape) for shape in shapes)
    pull = fs.value_and_grad(lambda x, w: np.sin(convolve(x, w)).sum(), (0, 1))
    first = 1 if name == "channels last" else 2
    jitted = fs.jit(pull, dynamic={0: {0: "N", first: "H", first + 1: "W"}})
    for batch, height, width in (2, 7, 9), (1, 2, 2), (5, 40, 35):
        x = np.moveaxis(
            normal(batch, shapes[0][3 if first == 1 else 1], height, width), 1, 3 if first == 1 else 1
        ).copy()
        for actual, expected in zip(jitted(x, w)[1], fs.jit(pull)(x.astype(float), w.astype(float))[1]):
            assert_close(actual, expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.int8, *map(slow, [np.int64, np.float64, np.float16])])
@pytest.mark.parametrize("name", ["plain", slow("depthwise"), slow("few outputs, strided")])
def test_other_dtypes_and_layouts(name, dtype):
    convolve, *shapes = CASES[name]
    x, w = (np.rint(3 * normal(*shape)).astype(dtype) for shape in shapes)
    x, w = np.asfortranarray(x)[:, :, ::-1], w[::-1]
    expected = convolve(x.astype(np.int64), w.astype(np.int64)).astype(dtype)
    np.testing.assert_array_equal(fs.jit(convolve)(x, w), expected)


@pytest.mark.slow
def test_taps_that_are_far_apart():
    convolve, x, w = in_rank("ncwi,oci->now", dilation=2000, pad=(2000, 0)), normal(2, 5, 4100), normal(9, 5, 2)
    assert_close(fs.jit(convolve)(x, w), convolve(x, w))


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["cpu:avx512", "cpu:neon", "cpu:sse4"])
@pytest.mark.parametrize("name", ["plain", "depthwise", "winograd", "winograd, strided", "few outputs, strided"])
def test_other_vector_widths_compile(name, machine):
    convolve, *shapes = CASES[name]
    assert fs.jit(convolve).compile(*(normal(*shape) for shape in shapes), target=machine).stages["asm"]


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda x, w: np.einsum("nchwij,ocij->nohw", np.tanh(windows(x, (3, 3))), w), "before it is windowed"),
        (lambda x, w: (windows(x, (3, 3)) * w[0, :, None, None]).sum(axis=(1, 4, 5)), "np.einsum"),
        (lambda x, w: windows(x, (3, 3)).reshape(-1, 8) @ w.reshape(8, -1), "a reshape cuts across"),
    ],
)
def test_a_near_miss_says_why(formula, reason):
    explanation = fs.jit(formula).compile(normal(2, 2, 4, 4), normal(4, 2, 3, 3)).explain()
    assert "not matched as convolution" in explanation
    assert reason in explanation


def test_the_gradients_of_interleaved_slices_are_one_kernel(target):
    def corners(x):
        return [x[:, i::2, j::3] for i, j in [(0, 0), (1, 2), (0, 1), (1, 2)]]

    x, gs = normal(2, 6, 12), list(np.rint(9 * normal(4, 2, 3, 4)))
    gs[0][0, 0, 0] = np.inf
    expected = np.zeros_like(x)
    for corner, g in zip(corners(expected), gs):
        corner += g
    pull = fs.jit(lambda x, gs: fs.vjp(corners, x)[1](gs)[0])
    assert_same(pull(x, gs), expected)
    assert len(pull.compile(x, gs).kernels) == 1


def test_guarded_strided_loads_are_not_unrolled_for_a_transposed_store():
    x, g = normal(16, 14, 14), normal(16, 12, 12, 3, 3)
    pull = fs.jit(lambda x, g: fs.vjp(lambda x: sliding_window_view(x, (3, 3), (1, 2)), x)[1](g)[0])
    assert pull.compile(x, g).stages["llvm-ir"].count("insertelement") < 300
