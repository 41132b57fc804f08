"""Arrays past 2**31 elements and 2**32 bytes, and memory maps. Zeros that nobody writes cost no memory."""

import mmap
import os

import numpy as np
import pytest

import fusile as fs
from tests.survive.processes import in_child

ROWS, COLUMNS = 2**16 + 3, 2**16 + 1
LONG = ROWS * COLUMNS
MARKS = {5: 1, 2**31 + 1: -2, 2**32 + 9: 3, LONG - 3: 7}
PLACES, VALUES = np.array(list(MARKS)), np.array(list(MARKS.values()), np.int8)


@pytest.fixture(params=["fixed", "symbolic"])
def jit(request):
    return lambda function: fs.jit(function, dynamic={0: {0: "N"}} if request.param == "symbolic" else None)


def marked(x):
    x[PLACES] = VALUES
    return x


def sparse_file(path, size, **options):
    with open(path, "wb") as file:
        file.truncate(size)
    return np.memmap(path, np.int8, "r+", **options)


def nonzeros(x):
    """By flat position. NumPy finds those of a bool array much faster."""
    flat = x.reshape(-1)
    return {int(place): flat[place].item() for place in np.flatnonzero(flat.view(bool) if x.itemsize == 1 else flat)}


def test_far_elements_of_a_map_are_read_and_written(jit, tmp_path):
    def touch(x, places):
        grid = x.reshape(-1, COLUMNS)
        read = x[places] * 2, x[-9:] + 1, x[:: -(2**31) - 1].copy(), grid.T[-3, -4:] * 2, grid[-1].argmax()
        x[places - 1] = 9
        np.add.at(x, places, 1)
        x[2**32 + 20 : 2**32 + 90] += 4
        return *read, x[places + 1 - 2 * (places & 1)], x[2**32 : 2**32 + 100].cumsum()

    ours, theirs = (marked(sparse_file(tmp_path / name, LONG)) for name in ("ours", "theirs"))
    for got, expected in zip(jit(touch)(ours, PLACES), touch(theirs, PLACES), strict=True):
        np.testing.assert_array_equal(got, np.asarray(expected), strict=True)
    for place in MARKS:
        assert ours[place - 2 : place + 90].tolist() == theirs[place - 2 : place + 90].tolist()
    with pytest.raises(IndexError, match=str(LONG)):
        jit(lambda x, places: x[places])(ours, PLACES + 3)


def test_the_largest_element_is_found_past_32_bits():
    assert fs.jit(np.argmax)(marked(np.zeros(LONG, np.int8))) == LONG - 3


@pytest.mark.slow
def test_reductions(jit):
    x = marked(np.zeros(LONG, np.int8))
    assert jit(lambda x: (x.sum(), x.argmin(), x[::-1].argmin()))(x) == (9, 2**31 + 1, LONG - 2**31 - 2)
    assert jit(lambda x: x.sum())(np.broadcast_to(True, LONG)) == LONG
    rows, columns = jit(lambda x: (x.max(1), x.T.min(1)))(x.reshape(ROWS, COLUMNS))
    assert nonzeros(rows) == {place // COLUMNS: value for place, value in MARKS.items() if value > 0}
    assert nonzeros(columns) == {(2**31 + 1) % COLUMNS: -2}


@pytest.mark.slow
def test_maps(jit):
    x = marked(np.zeros(LONG, np.int8))
    assert nonzeros(jit(lambda x: x[::-1] > 0)(x)) == {LONG - 1 - place: True for place in MARKS if MARKS[place] > 0}


@pytest.mark.slow
def test_a_transposition():
    x = marked(np.zeros(LONG, np.int8)).reshape(ROWS, COLUMNS)
    turned = {place % COLUMNS * ROWS + place // COLUMNS: value for place, value in MARKS.items()}
    assert nonzeros(fs.jit(lambda x: x.T.copy())(x)) == turned


@pytest.mark.slow
def test_a_running_sum():
    sums = fs.jit(lambda x: x.cumsum(dtype=np.int8))(marked(np.zeros(LONG, np.int8)))
    assert sums[PLACES].tolist() == [1, -1, 2, 9] and sums[PLACES - 1].tolist() == [0, 1, -1, 2] and sums[-1] == 9


@pytest.mark.slow
def test_contractions(jit):
    x = marked(np.zeros(LONG, np.int8))
    assert jit(np.dot)(x, x) == 63
    expected = np.zeros((ROWS, 2), np.int8)
    np.add.at(expected, PLACES // COLUMNS, VALUES[:, None])
    assert np.array_equal(jit(np.matmul)(x.reshape(ROWS, COLUMNS), np.ones((COLUMNS, 2), np.int8)), expected)


@pytest.mark.slow
def test_wide_elements_pass_32_bits_of_bytes_first(jit):
    x = np.zeros((2**16 + 8, 2**14), np.float32)
    x[-1, -1] = 3
    products, total = jit(lambda x, w: (x @ w, x.sum()))(x, np.ones((2**14, 16), np.float32))
    assert total == 3 and products[-1].tolist() == [3] * 16 and not products[:-1].any()


def bump(x):
    x[1:] += 1
    return x * 2


@pytest.mark.parametrize("offset", [0, 3])
def test_each_mode_of_a_map(target, tmp_path, offset):
    path, values = tmp_path / "data", np.arange(100.0)
    path.write_bytes(bytes(offset) + values.tobytes())
    jitted, bumped = fs.jit(bump), values + (values > 0)
    for mode, stored in [("c", values), ("r+", bumped)]:
        x = np.memmap(path, np.float64, mode, offset)
        np.testing.assert_array_equal(jitted(x), 2 * bumped, strict=True)
        x.flush()
        assert x.tolist() == bumped.tolist() and path.read_bytes()[offset:] == stored.tobytes()
    x = np.memmap(path, np.float64, "r", offset)
    with pytest.raises(ValueError, match="read-only"):
        jitted(x)
    view = fs.jit(lambda x: x[::-2])(x)
    del x
    assert view.tolist() == bumped[::-2].tolist() and not view.flags.writeable


def test_nothing_is_read_past_the_end_of_a_file(tmp_path):
    def work(x, grid, w):
        x[1:-1] += x[2:] - x[:-2]
        return np.pad(x, 2) * 2, x[::3].sum(), x.argmax(), x.cumsum(), grid.T.copy(), grid.max(0), w @ grid, grid.T @ w

    def at_the_end(name, shape, dtype):
        """The page after the array is mapped, but the file has shrunk, so touching it is a bus error."""
        whole = sparse_file(tmp_path / name, 2 * mmap.PAGESIZE)
        os.truncate(tmp_path / name, mmap.PAGESIZE)
        values = (np.arange(np.prod(shape)) % 7).astype(dtype).reshape(shape)
        array = whole[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(dtype).reshape(shape)
        array[...] = values
        return array

    def scenario():
        arrays = at_the_end("x", (333,), np.int8), at_the_end("grid", (13, 37), "f4"), at_the_end("w", (13,), "f4")
        expected = work(*map(np.array, arrays))
        for ours, theirs in zip(fs.jit(work)(*arrays), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)

    in_child(scenario)
