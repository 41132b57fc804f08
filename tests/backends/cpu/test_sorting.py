"""Sorts of values alone, and of a few ranks. Both must give what the stable sort does, bit for bit."""

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu.sorting import networks
from fusile.passes.target import NAMED_TARGETS

LENGTHS = [*range(70), 127, 128, 129, 255, 257, 1000, 4097, 30_011]
SLOW = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("f2", "?", "u1", "i2", "i4", "u4", "u8")]


def rows(n, dtype):
    """Spread out, in order both ways, with few values, periodic, and with every extreme."""
    rng, dtype = np.random.default_rng(n), np.dtype(dtype)
    if dtype.kind == "f":
        wide, edges = rng.standard_normal(n), [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1]
    else:
        ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        wide, edges = rng.integers(*ends, n, dtype, endpoint=True), ends
    edges = np.array(edges, dtype)
    periodic = [np.arange(n) % period for period in (19, 25, 31, 49)]
    found = [wide, np.sort(wide), np.sort(wide)[::-1], rng.integers(-3, n // 2 + 1, n), *periodic]
    return np.stack([row.astype(dtype) for row in (*found, rng.choice(edges, n), np.full(n, edges[1]))])


def assert_identical(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (ours, theirs)))


def ranks(x):
    found = (
        np.argsort(x, kind="stable")[:, :5],
        np.argsort(x[:, ::-1], kind="stable")[:, ::-1][:, :7:2],
        np.sort(x[::-1], kind="stable")[:, x.shape[1] // 2],
        np.sort(x.T, 0, kind="stable")[90:100],
    )
    return [view.copy() for view in found]


def sorts(program):
    return sorted(op for op in ("argselect", "argsort", "sort") if f'"fusile.{op}"' in program.stages["fused"])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", *SLOW])
def test_values_of_any_length(dtype):
    program = fs.jit(lambda x: np.sort(x), dynamic={"x": {1: "N"}}).compile(rows(1000, dtype))
    assert sorts(program) == ["sort"]
    for x in (rows(n, dtype) for n in LENGTHS):
        assert_identical([program(x)], [np.sort(x, kind="stable")])


@pytest.mark.parametrize("dtype", ["f8", *SLOW])
def test_one_long_row(dtype):
    program = fs.jit(lambda x: np.sort(x), dynamic={"x": {0: "N"}}).compile(rows(70_000, dtype)[0])
    for x in (row for n in (0, 1, 255, 513, 1024, 70_001) for row in rows(n, dtype)):
        assert_identical([program(x)], [np.sort(x, kind="stable")])


@pytest.mark.parametrize("dtype", ["f4", "f8", *SLOW])
def test_rows_that_fit_in_registers(dtype):
    def each(arrays):
        return [np.sort(x, kind="stable") for x in arrays]

    arrays = [rows(n, dtype) for n in (1, 2, 10, 32, 33)]
    assert_identical(fs.jit(each)(arrays), each(arrays))


@pytest.mark.parametrize("dtype", ["f8", *SLOW])
def test_a_few_ranks_are_selected(dtype):
    program = fs.jit(ranks, dynamic={"x": {1: "N"}}).compile(rows(1000, dtype))
    assert sorts(program) == ["argselect"]
    for x in (rows(n, dtype) for n in LENGTHS if n >= 100):
        assert_identical(program(x), ranks(x))


def test_an_order_that_is_needed_whole_is_found_once():
    def both(x):
        order = np.argsort(x, kind="stable")
        return order, order[:3], x[order]

    x = rows(1000, "f8")[0]
    program = fs.jit(both).compile(x)
    assert sorts(program) == ["argsort"]
    assert_identical(program(x), both(x))


def test_selection_in_a_loop_and_under_transforms():
    def least(x):
        return (np.sort(x)[:4] * np.arange(1, 5)).sum()

    x = rows(500, "f8")[:3]
    expected = np.zeros_like(x)
    np.put_along_axis(expected, x.argsort()[:, :4], np.arange(1, 5), 1)
    np.testing.assert_array_equal(fs.jit(fs.vmap(fs.grad(least)))(x), expected)
    totals = fs.jit(lambda x: fs.scan(lambda total, row: (total, least(row)), 0.0, x)[1])(x)
    np.testing.assert_allclose(totals, [least(row) for row in x])


class Lanes:
    """A vector for the networks, which is its own emitter."""

    def __init__(self, values):
        self.values, self.lanes, self.emit = values, len(values), self

    def shuffle(self, x, y, picks):
        return Lanes(np.concatenate([x.values, y.values])[picks])


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_the_networks_of_every_vector_width(lanes, count, monkeypatch):
    monkeypatch.setattr(networks, "at_most", lambda x, y: Lanes(np.minimum(x.values, y.values)))
    monkeypatch.setattr(networks, "at_least", lambda x, y: Lanes(np.maximum(x.values, y.values)))
    for seed in range(10):
        x = np.random.default_rng(seed).permutation(count * lanes)
        found = [networks.sort_vectors(list(map(Lanes, x.reshape(count, lanes))))]
        if count > 2:
            runs = np.sort(x.reshape(2, -1)).reshape(2, -1, lanes)
            found.append(networks.merge_vectors(*(list(map(Lanes, run)) for run in runs)))
        for vectors in found:
            np.testing.assert_array_equal(np.concatenate([v.values for v in vectors]), np.sort(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMED_TARGETS)
def test_it_compiles_for_each_target(name):
    program = fs.jit(lambda x: (np.sort(x), np.argsort(-x)[:, :3]), target=name).compile(rows(1000, "f4"))
    assert "fusile_argsort32" in program.stages["asm"]
