"""One program, compiled from a Spec, serves every size."""

import itertools

import numpy as np
import pytest

import fusile as fs
from tests.oracle import check, define, sample

pytestmark = pytest.mark.usefixtures("target")

ANY_SIZE = """
    x + x[:, :1] * v[:, None], np.where(x > 0, v[:, None], 0)
    x[::2] + 0, x[::-1].T * 2, x.reshape(-1, 2) + 0, x.T.ravel() + 0
    x.sum(0), x.mean(1), x.mean(), x.std(0, ddof=1), np.nanmean(v), x.max(0, initial=0), x.argmax(1), np.linalg.norm(v)
    x.cumsum(0), np.sort(x, 0), np.searchsorted(np.sort(v), x), x[np.argsort(v, stable=True)], v / len(v), v * x.size
    x.T @ x, v @ x, np.outer(v, v), np.einsum("ij,kj,k->i", x, x, v), x[:, None, None] @ np.ones((1, 1, 4, 2), "f4")
    np.concatenate([x, x]), np.stack([v, v], 1), np.tile(v, 2), np.repeat(x, 3, 0), np.pad(x, 1), np.flip(x) + 0
    np.arange(len(v)), np.zeros_like(x), np.eye(len(v)), np.tril(x), np.diag(v), np.trace(x), np.ones(x.shape[::-1])
    np.broadcast_to(x[:, :1].sum(0, keepdims=True), x.shape) + 0
    [y + 0 for y in np.array_split(v, 3)], np.meshgrid(v, v)
    y = np.zeros((len(v), 2)); y[:, 1] = v; y[::2] += 1; y[y > 1] = 7; y
    y = (x * 2).T.reshape(-1); y += 1; y
    x[:, 1:] += x[:, :-1]; x[np.arange(len(v)), v.astype(int) % 4] = 9
    x[1:] - x[:-1], v[2:] - 2 * v[1:-1] + v[:-2], v[1:][1:] + v[:-2], v[: len(v) - 1] * v[1:], np.arange(1, len(v))
    x[3:], x[:5], v[-3:], v[1::2], v[-2::-1], v[5:1:-2], v[-4:3], v[:2000], np.split(v, [2, 4])
    v[len(v) - 3 :], v[-len(v) :] + v, v[: len(v) - 2] - v[2:], np.roll(v, -(len(v) // 2))
    x - x[:1], v[-1:] * v, (v - v[:1]).sum(), x[1:2, ::2].flatten(), np.concatenate([v[1:], v[:1]]) + v
    np.diff(v), np.diff(x, 2, 0), np.trapezoid(v), np.trace(x, -2), np.linspace(0, 1, len(v)), v[np.argsort(v)[-3:]]
    np.roll(x, 1, 0), np.roll(v, -3) + v, np.roll(x, 7), np.roll(x, (2, 1), (0, 1))
    x[1:-1] = x[2:] + x[:-2]; v[1:] += v[:-1]; v[:2] = 0; x[-3::2] = 1; v[3:]
"""
NOT_EMPTY = """
    x[-1] + x[0], x.max(0), v.argmin(), v[:3].max(), np.delete(v, -1), x.reshape(len(x), -1) + 0
    [np.pad(v, width, mode) for width in (1, 3) for mode in ("edge", "wrap", "reflect", "symmetric")]
    np.broadcast_to(x[:1], x.shape) + 0, np.einsum("ij,ij->j", x[:1], x)
    x[0] = 1; v[-1] = 0
"""


@pytest.mark.parametrize(
    ("line", "smallest"),
    [
        (line.strip(), smallest)
        for smallest, table in enumerate([ANY_SIZE, NOT_EMPTY])
        for line in table.splitlines()[1:]
    ],
)
def test_one_program_for_all_sizes(line, smallest):
    function = define(line, "xv")
    program = fs.jit(function).compile(fs.Spec(("N", 4), "float32"), fs.Spec(("N",), "float32"))
    for size in (smallest, 1, 2, 3, 5, 19):
        x, v = sample((size, 4), np.float32), sample(size, np.float32, 1)
        check(function, x, v, jitted=program, layout=False, label=f"{size}")


@pytest.mark.parametrize("code", ["x[0]", "x[-1] = 0", "x.max()", "x.reshape(len(x), -1)", "np.pad(x, 1, 'wrap')"])
def test_a_program_raises_what_numpy_does_on_an_empty_axis(code):
    function = define(code, "x")
    program = fs.jit(function).compile(fs.Spec(("N", 2), "float64"))
    check(function, sample((0, 2)), jitted=program)


def test_a_stencil_is_one_kernel_for_all_sizes():
    function = define("u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]", "u")
    program = fs.jit(function).compile(fs.Spec(("N", "M"), "float64"))
    assert len(program.kernels) == 1
    for shape in itertools.product((0, 1, 2, 3, 21), repeat=2):
        check(function, sample(shape), jitted=program)


def test_sizes_grow_linearly_with_rounds_of_slicing_and_joining():
    def coarsen(u, rounds):
        for _ in range(rounds):
            u = (u[2:] + u[:-2])[::2]
            u = np.concatenate([u[:1], u, u[-1:]])
        return u

    jitted = fs.jit(coarsen, dynamic={0: {0: "N"}}, static="rounds")
    few, many = (max(map(len, jitted.compile(sample(900), n).stages["traced"].splitlines())) for n in (4, 8))
    assert many <= 2 * few
    for size in (900, 2):
        check(coarsen, sample(size), 8, jitted=jitted)


def test_a_slice_of_bounded_length_can_be_unpacked():
    function = define("a, b, c = x[:3]; a * b + c", "x")
    program = fs.jit(function).compile(fs.Spec(("N",), "float64"))
    for size in (3, 8):
        check(function, sample(size), jitted=program)


def test_one_program_for_all_slice_bounds_of_one_sign():
    function = define("x[a:b] * 2, x[b:a:-2], x[a : a + 3].sum()", "xab")
    program = fs.jit(function).compile(sample(6), 1, 4)
    for a, b in itertools.product((0, 2, 5, 6, 9), repeat=2):
        check(function, sample(6), a, b, jitted=program)


def test_a_symbolic_size_of_one_broadcasts():
    jitted = fs.jit(lambda a, b: a + b, dynamic={0: {0: "A"}, 1: {0: "B"}})
    for sizes in [(3, 3), (1, 3), (3, 1), (2, 3), (1, 1), (0, 1)]:
        check(np.add, *map(sample, sizes), jitted=jitted)


@pytest.mark.parametrize(
    "code",
    [
        "flat = x.T.reshape(-1); flat[0] = 7",
        "flat = x[:, :n].reshape(-1); flat += 1",
        "y = x * 2; flat = y.T.ravel(); flat[0] = 7; y",
        "flat = x.T.ravel(); x[0] = 7; flat + 0",
    ],
)
def test_a_reshape_that_is_a_view_for_some_sizes_only(code):
    function = define(code, "xn")
    for order in ([(3, 2), (1, 2), (3, 4)], [(1, 4), (3, 2)]):
        jitted = fs.jit(function, dynamic={0: {0: "N"}})
        for rows, n in order:
            check(function, sample((rows, 4)), n, jitted=jitted)


def test_an_index_that_is_broadcast_to_nothing_is_not_checked():
    function = define("x[k, [9]]", "xk")
    jitted = fs.jit(function, dynamic={1: {0: "N"}})
    for size in (2, 0):
        check(function, sample((3, 4)), np.zeros(size, int), jitted=jitted)


def test_slice_bounds_known_at_run_time():
    function = define("y = x[a:b] * 2; x[b:a:-2] = 0; x[a] = 5; y", "xab")
    jitted = fs.jit(function)
    for a, b in [(1, 4), (2, 5), (4, 2), (-3, 9), (0, -9), (5, 5), (6, 1), (-7, 1)]:
        check(function, sample(6), a, b, jitted=jitted)


def test_a_table_is_sliced_to_an_open_size():
    table = sample((20, 4))
    program = fs.jit(lambda x: x + table[: len(x)]).compile(fs.Spec(("T", 4), "float64"))
    for length in (0, 1, 7, 20):
        np.testing.assert_array_equal(program(np.ones((length, 4))), 1 + table[:length])
    with pytest.raises(ValueError, match="T"):
        program(np.ones((21, 4)))


def test_only_an_error_may_show_an_open_size():
    def refuse(x):
        raise ValueError(f"It has {len(x)} rows, in the shape {x.shape}.")

    spec = fs.Spec(("B", 4), "float64")
    with pytest.raises(ValueError, match=r"It has B rows, in the shape \(B, 4\)"):
        fs.jit(refuse).compile(spec)
    with pytest.raises(fs.Error, match="which a Spec leaves open"):
        fs.jit(lambda x: x * len(f"{len(x)}")).compile(spec)
