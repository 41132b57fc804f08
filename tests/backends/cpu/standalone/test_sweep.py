"""Every kind of kernel in a library: on Arm under qemu, and on x86-64 under valgrind."""

import platform
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host as machine
from fusile.backends.cpu.standalone import elf
from tests.backends.cpu import test_vector_widths
from tests.backends.cpu.standalone.hosting import Library, assert_close, build_host, tool, valgrind

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
FLOATS = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
INTEGERS = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def integers(count, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([0, 1, limits.min, limits.max, limits.max, 0], dtype)
    return RNG.permutation(np.concatenate([edges, RNG.integers(limits.min, limits.max, count - 6, dtype)]))


def special(dtype):
    return RNG.permutation(np.concatenate([[0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan], 2 * normal(59)])).astype(
        dtype
    )


def each(names):
    return lambda *operands: [getattr(np, name)(*operands) for name in names.split()]


def newton(x):
    def step(root):
        return (root + x / root) / 2

    return fs.while_loop(lambda root: np.abs(root * root - x).max() > 1e-9, step, np.ones_like(x))


def recurrent(h, xs, w):
    return fs.scan(lambda h, x: (np.tanh(h @ w / 8 + x), h.sum()), h, xs)


def training(w, x, labels):
    return fs.value_and_grad(lambda w: fs.nn.cross_entropy(fs.nn.gelu(x @ w[0] / 6) @ w[1], labels))(w)


def quantized(x, codes, scales):
    return x @ (codes.reshape(21, 8, 32) * scales[..., None]).reshape(21, 256).T


UNARY = each(
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh "
    "arctanh floor ceil rint trunc sign abs isnan signbit"
)
BINARY = each("power arctan2 hypot fmod remainder floor_divide maximum fmin logaddexp copysign nextafter less")
WHOLE = each("floor_divide remainder multiply maximum gcd left_shift right_shift less")
REDUCTIONS = each("sum max argmin cumsum any")
GROUPS = {
    "schedules": {
        name: (function, *(normal(*shape) for shape in shapes))
        for name, (function, *shapes) in test_vector_widths.CASES.items()
    },
    "math": {f"unary {t.__name__}": (UNARY, special(t)) for t in (np.float16, np.float32, np.float64)}
    | {f"binary {t.__name__}": (BINARY, special(t), special(t)) for t in (np.float32, np.float64)}
    | {f"large angles {t.__name__}": (each("sin cos"), normal(37, dtype=t) * t(1e30)) for t in FLOATS[2:]},
    "dtypes": {f"whole {t.__name__}": (WHOLE, integers(45, t), integers(45, t)) for t in INTEGERS}
    | {f"reduce {t.__name__}": (REDUCTIONS, integers(1001, t)) for t in INTEGERS[::3]}
    | {f"to float {t.__name__}": (lambda x: [x.astype(to) for to in FLOATS], integers(45, t)) for t in INTEGERS}
    | {
        f"from {t.__name__}": (
            lambda x: [x.astype(to) for to in (*FLOATS, *INTEGERS, bool)],
            abs(normal(45, dtype=t) * t(30)),
        )
        for t in FLOATS
    }
    | {
        f"product {t.__name__}": (lambda a, b: (a @ b, a[0] @ b), normal(35, 70, dtype=t), normal(70, 41, dtype=t))
        for t in (np.float16, np.float64, np.int32, np.complex64)
    },
    "others": {
        f"sort {t.__name__}": (lambda x: (np.sort(x), np.argsort(x, kind="stable")), (normal(3, 701) * 30).astype(t))
        for t in (np.float16, np.float32, np.float64, np.int8, np.int64)
    }
    | {
        "long sort": (lambda x: (np.sort(x), np.median(x)), normal(70_001)),
        "reductions": (lambda x: (x.max(0), x.argmax(1), x.std(0), x.cumsum(1), x.mean()), normal(131, 203)),
        "scatter": (
            lambda i, x: (np.bincount(i, x, 50)[:50], x[i]),
            RNG.integers(0, 50, 999),
            normal(999, dtype=float),
        ),
        "stencil": (lambda x: np.pad(x, 1)[2:, 1:-1] + np.roll(x, 3, 1) + x[::-1], normal(33, 47)),
        "fourier": (lambda x: np.fft.rfft(x), normal(5, 120, dtype=float)),
        "solve": (lambda a, b: np.linalg.solve(a + 20 * np.eye(19), b), normal(19, 19, dtype=float), normal(19, 2)),
        "while": (newton, abs(normal(29, dtype=float)) + 1),
        "scan": (recurrent, normal(5, 37), normal(11, 5, 37), normal(37, 37)),
        "training": (training, [normal(37, 53), normal(53, 10)], normal(70, 37), RNG.integers(0, 10, 70)),
        "quantized": (quantized, normal(3, 256), integers(21 * 256, np.int8).reshape(21, 256), normal(21, 8)),
        "random": (lambda key: fs.random.normal(key, (1001,)), fs.random.key(1)),
    },
}


def assert_calls_only_the_c_library(library):
    """A C compiler would quietly link its own helpers, such as those that convert float16."""
    listing = subprocess.run([tool("readelf"), "-W", "--dyn-syms", library.path], capture_output=True, text=True).stdout
    assert elf.read(library.object.read_bytes()).undefined <= set(re.findall(r"(\w+)@GLIBC", listing))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("cpu", ["neon", "sse4", "avx2", "avx512"])
def test_agrees_with_numpy(tmp_path, cpu, group):
    if cpu != "neon" and platform.machine() != "x86_64":
        pytest.skip("this machine is not x86-64")
    host = build_host(tmp_path, "aarch64" if cpu == "neon" else None)
    library = Library(tmp_path, cpu, GROUPS[group])
    assert_calls_only_the_c_library(library)
    if cpu != "neon" and not machine.can_run(library.target):
        return
    (answers,), _ = library.run(host)
    for name, result in library.results(answers).items():
        function, *arguments = GROUPS[group][name]
        with np.errstate(all="ignore"), fs.eager():
            assert_close(result, function(*arguments), name)
    if cpu in ("sse4", "avx2"):  # valgrind's CPU ends there. It does not treat every NaN as a real one does.
        (answers,), complaints = library.run([*valgrind(), *host])
        assert complaints == "" and all(isinstance(answer, tuple) for answer in answers)
