"""The caller's arrays: sizes, layouts, shared memory and aliasing."""

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from tests.frontend.calling import X, agrees, assert_same, programs, refusal

pytestmark = pytest.mark.usefixtures("target")


def numbers(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


def misaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "C": lambda x: x.copy(),
    "Fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "window": lambda x: np.pad(x, 2)[2:-2, 2:-2],
    "misaligned": misaligned,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "swapped and strided": lambda x: x.repeat(2, 1).astype(x.dtype.newbyteorder())[:, ::2],
    "field": field,
}


def read_and_write(x):
    x[1:] += x[:-1]
    return x.sum(0), x, x[::-1, 1:], x.ravel()


def test_one_function_over_every_layout():
    jitted = fs.jit(read_and_write)
    for layout in 2 * list(LAYOUTS.values()):
        ours, theirs = layout(numbers(3, 4)), layout(numbers(3, 4))
        actual, expected = jitted(ours), read_and_write(theirs)
        assert_same((ours, actual[:3]), (theirs, expected[:3]))
        np.testing.assert_array_equal(actual[3], expected[3])
        assert actual[1] is ours
        assert [np.shares_memory(a, ours) for a in actual] == [np.shares_memory(a, theirs) for a in expected]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_sizes_that_keep_changing_are_generalised(layout):
    jitted = fs.jit(lambda x, y: (x * y).sum(1) / len(x) + x.shape[1])
    for n in range(2, 10):
        agrees(jitted, layout(numbers(n, 2 * n + 1)), numbers(2 * n + 1))
    assert programs(jitted) == 3


def random_view(rng, base):
    view = base.transpose(rng.permutation(3)) if rng.random() < 0.5 else base
    steps = rng.choice([1, 1, 1, 2, -1], 3)
    return view[tuple(slice(None, None, step) for step in steps)][: rng.choice([0, 1, 2, 3, 9, 9, 9])]


@pytest.mark.filterwarnings("ignore::fusile.errors.RecompileWarning")
@pytest.mark.parametrize("seed", range(2))
def test_a_random_run_of_shapes_and_layouts(seed):
    """Whether `reshape` gives a view decides what the write does, so a program that is reused wrongly shows."""

    def function(x):
        x.reshape(x.shape[0], x.shape[1] * x.shape[2])[:, ::2] += 100
        return x[:, ::-1], x.sum(1)

    jitted, rng = fs.jit(function), np.random.default_rng(seed)
    for _ in range(40):
        shape, choice = rng.integers(1, 6, 3), rng.integers(2**32)
        bases = numbers(*shape), numbers(*shape)
        ours, theirs = (random_view(np.random.default_rng(choice), base) for base in bases)
        assert_same(jitted(ours), function(theirs))
        assert_same(*bases)


def test_a_general_program_does_not_take_what_it_does_not_fit():
    jitted = fs.jit(lambda x, y: x + y)
    for m, n in [(2, 2), (3, 3), (4, 4), (1, 5), (6, 1), (0, 0), (1, 1), (9, 9)]:
        agrees(jitted, np.ones(m), np.arange(n))
    refusal(jitted, np.ones(4), np.arange(5), kind=ValueError, line="x + y")
    before = programs(jitted)
    agrees(jitted, np.ones(20), np.arange(20))
    assert programs(jitted) == before


def test_strides_that_keep_changing_are_generalised():
    jitted = fs.jit(lambda x: x * 2)
    for step in [*range(2, 9), -2, -3]:
        agrees(jitted, numbers(100)[::step][:5])
    assert programs(jitted) == 4


def test_a_general_stride_does_not_cover_a_dense_array():
    @fs.jit
    def jitted(x):
        x.reshape(-1)[0] = -1

    for width in (4, 5, 6, 7, 3):
        x = numbers(2, width)[:, :3]
        jitted(x)
        assert (x[0, 0] == -1) == (width == 3)


def test_a_size_that_python_needs_stays_fixed():
    jitted = fs.jit(lambda x: [row.sum() for row in x])
    for n in range(2, 6):
        agrees(jitted, numbers(n, 2))
    assert not any(program._is_symbolic for program in jitted._programs)


def test_dynamic_axes():
    jitted = fs.jit(lambda x, y: (x * y[:, None], x.shape, x.size), dynamic={"x": {0: "B"}, 1: {-1: "B"}})
    for n in (5, 0, 1, 70):
        agrees(jitted, numbers(n, 3), numbers(n))
    assert programs(jitted) == 1
    assert "B" in refusal(jitted, numbers(4, 3), numbers(5), kind=ValueError)


def test_zero_strides_and_memory_maps(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float64, "w+", shape=(2, 3))
    jitted = fs.jit(lambda out, x: np.add(x, 1, out=out))
    assert jitted(mapped, np.broadcast_to(X[0], (2, 3))) is mapped
    np.testing.assert_array_equal(mapped, X[[0, 0]] + 1)


def test_rank_zero():
    jitted = fs.jit(lambda x: (x, x * 2, np.asarray(x), np.asarray(x + 1)))
    for x in (np.array(2.0), np.float64(2), 2.0, np.int8(3), np.bool_(True), ml_dtypes.bfloat16(2)):
        agrees(jitted, x)


def test_results_alias_as_in_numpy():
    @fs.jit
    def jitted(x):
        y = x + 1
        return y, y, y.T[1:], x.copy(), x.copy(), np.broadcast_to(x, (2, 2, 3))

    x = X.copy()
    agrees(jitted, x)
    y, same, view, first, second, repeated = jitted(x)
    assert y is same and np.shares_memory(y, view) and np.shares_memory(x, repeated) and not repeated.flags.writeable
    assert not any(np.shares_memory(*pair) for pair in [(first, second), (first, x), (y, jitted(x)[0])])


def increment(a, b):
    a += 1
    return b * 2


def test_arguments_that_share_memory():
    jitted, x = fs.jit(increment), numbers(8)
    agrees(jitted, x, numbers(8))
    agrees(jitted, x, x)
    for a, b in [(x[:4], x[4:]), (x[::2], x[1::2])]:
        agrees(jitted, a, b)
    assert "shares memory" in refusal(jitted, x[:4], x[2:6])
    assert "shares memory" in refusal(jitted, x, x.view())
    assert "each other" in refusal(jitted, np.lib.stride_tricks.as_strided(x, (3, 3), (8, 8)), X)
    agrees(fs.jit(lambda a, b: a + b), x[:4], x[2:6])


def test_shared_memory_among_many_and_with_a_captured_array():
    table, rows = numbers(3), list(numbers(6, 3))

    @fs.jit
    def jitted(rows):
        rows[0] += table

    agrees(jitted, rows)
    refusal(jitted, [*rows[:5], rows[0].view()])
    refusal(jitted, [table.view(), *rows[1:]])


def test_a_read_only_argument_cannot_be_written():
    jitted = fs.jit(increment)
    agrees(jitted, X.copy(), X)
    refusal(jitted, X, X.copy(), kind=ValueError, line="a += 1")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("convert", [np.ma.array, np.matrix, np.clongdouble, lambda x: x.astype(object), np.longdouble])
def test_unsupported_arrays(convert):
    jitted = fs.jit(lambda x: x * x)
    jitted(X)
    assert "`x`" in refusal(jitted, convert(X), kind=TypeError)


def test_a_symbolic_stride_keeps_its_place_in_memory_order():
    jitted = fs.jit(lambda x: x.ravel("K") * 1)
    wide = [np.arange(3.0 * n).reshape(3, n)[:, :24:8] for n in (32, 40, 48)]
    for x in (*wide, np.arange(24.0).reshape(3, 8)[:, :3].T):
        assert_same(jitted(x), x.ravel("K"))


def test_typical_values_suit_long_axes_and_leave_something_to_slice():
    program = fs.jit(lambda x, k: x[k:] * 2, dynamic={"x": {0: "N"}}).compile(np.ones(4), 3)
    assert "N = 256 : i64, n1 = 2 : i64" in program.stages["traced"]
