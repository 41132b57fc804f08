"""The CPU schedules that only large arrays get, on a machine whose caches are made to look tiny."""

import dataclasses

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def tiny_caches(monkeypatch):
    machine = dataclasses.replace(host.host_target(), l2_bytes=16 << 10, l3_bytes=32 << 10)
    monkeypatch.setattr(host, "host_target", lambda: machine)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def check(function, *arrays, rtol=0.0, **options):
    """Returns the program's stages."""
    program = fs.jit(function, **options).compile(*arrays)
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for ours, theirs in zip(fs.tree.leaves(program(*arrays)), fs.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, strict=True)
    return program.stages


@pytest.mark.parametrize("dynamic", [None, {0: {0: "m", 1: "n"}}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_stores_that_bypass_the_caches_start_anywhere_in_a_line(dtype, dynamic):
    stages = check(lambda u: u[1:, 2:] - u[:-1, :-2], normal(37, 613, dtype=dtype), dynamic=dynamic)
    assert "tile.uncached" in stages["tiled"] or not host.host_target().has("avx2")


def test_an_update_in_place_goes_through_the_caches():
    x = normal(40_001)
    program = fs.jit(lambda x: x + 1, donate=(0,)).compile(x)
    assert "tile.uncached" not in program.stages["tiled"]


def test_gathered_rows_are_prefetched_without_reading_past_the_indices():
    stages = check(lambda table, rows: table[rows], normal(50, 96), rng.integers(-50, 50, 301))
    assert "tile.prefetch" in stages["tiled"]


@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((131, 203), np.float32, None), ((3, 65, 70), np.float64, None), ((70, 141), np.int32, {0: {0: "m", 1: "n"}})],
)
def test_a_large_transposition_is_staged(shape, dtype, dynamic):
    a = (100 * normal(*shape)).astype(dtype)
    stages = check(lambda a: np.ascontiguousarray(a.swapaxes(-1, -2)) * 3, a, dynamic=dynamic)
    assert "tile.scratch" in stages["tiled"]


@pytest.mark.parametrize(("width", "dtype"), [(5, np.float32), (10, np.float32), (7, np.float64)])
def test_short_rows_are_turned_in_overlapping_squares(width, dtype):
    check(lambda x: x - x.max(axis=1, keepdims=True), normal(1003, width, dtype=dtype))


@pytest.mark.parametrize(("rows", "others", "width", "dtype"), [(211, 37, 9, np.float32), (70, 19, 50, np.float64)])
def test_distances_between_all_pairs_are_summed_in_tiles(rows, others, width, dtype):
    def distances(a, b):
        return ((a[:, None] - b) ** 2).sum(axis=-1)

    a, b = normal(rows, width, dtype=dtype), normal(others, width, dtype=dtype)
    a[3, 1], a[5, 0], b[-1] = np.nan, np.inf, b[2]
    assert "tile.multiply_add" in check(distances, a, b, rtol=1e-5)["tiled"]
    check(lambda a, b: distances(a, b).argmin(axis=1), a, b)


@pytest.mark.parametrize(("shape", "axis"), [((2003, 37), 0), ((70_001,), None), ((1200, 5, 13), (0, 2))])
def test_a_variance_in_one_pass_does_not_cancel(shape, axis, target):
    x = normal(*shape) + np.float32(10_000)
    variance = fs.jit(lambda x: x.var(axis=axis))
    mean = fs.jit(lambda x: x.mean(axis=axis, keepdims=True))(x)  # Its rounding alone can add 2e-6.
    np.testing.assert_allclose(variance(x), np.square(x.astype(np.float64) - mean).mean(axis=axis), rtol=1e-6)
    x.flat[7] = np.inf
    assert np.isnan(variance(x)).sum() == 1


@pytest.mark.parametrize("centre", [np.max, lambda x: x[:8].mean()])
def test_an_infinity_is_infinitely_far_from_any_other_centre(centre):
    x = normal(1 << 17)
    x[70_000] = -np.inf
    assert fs.jit(lambda x: ((x - centre(x)) ** 2).sum())(x) == np.inf


def test_a_variance_in_one_pass_overflows_and_underflows_as_a_plain_one():
    squares = fs.jit(lambda x: ((x - x.mean()) ** 2).sum())
    assert squares(np.full(1 << 17, 1e35, "f4")) == np.inf
    assert all(squares(np.full(1 << 17, value, "f4")) >= 0 for value in np.geomspace(1e-17, 1e-15, 50))


def test_column_mean_and_deviation_read_the_array_once(target):
    program = fs.jit(lambda x: (x.mean(axis=0), x.std(axis=0))).compile(normal(2048, 64))
    assert sum("2048" in "".join(kernel.inputs) for kernel in program.kernels) == 1


def test_a_few_long_rows_are_shared_among_programs():
    x = normal(4, 30_000)
    program = fs.jit(lambda x: np.log1p(x * x).sum(1)).compile(x)
    assert "runs as 4 programs" in str(program.explain())
    np.testing.assert_allclose(program(x), np.log1p(x * x).sum(1), rtol=1e-5)
