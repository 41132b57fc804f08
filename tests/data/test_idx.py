import gzip
import struct
import tracemalloc

import numpy as np
import pytest

import fusile as fs


def idx(code, shape, body=b""):
    return struct.pack(f">2xBB{len(shape)}I", code, len(shape), *shape) + body


GOOD = idx(8, (2, 3), bytes(range(6)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
@pytest.mark.parametrize("code, letter", {8: "B", 9: "b", 11: "h", 12: "i", 13: "f", 14: "d"}.items())
def test_every_element_type(code, letter, shape, pack, tmp_path):
    values = [n if letter == "B" else n - 3 for n in range(int(np.prod(shape)))]
    (tmp_path / "file").write_bytes(pack(idx(code, shape, struct.pack(f">{len(values)}{letter}", *values))))
    array = fs.data.read_idx(tmp_path / "file")
    np.testing.assert_array_equal(array, np.array(values, letter).reshape(shape), strict=True)
    assert array.flags.writeable


BAD = {
    "empty": (b"", "is empty"),
    "short header": (GOOD[:9], "within the sizes of its 2 axes"),
    "truncated": (GOOD[:-1], r"truncated: its header says uint8\[2, 3\], which is 6 bytes, but only 5"),
    "trailing": (GOOD + b"\0", "trailing bytes"),
    "trailing zeros": (gzip.compress(GOOD + bytes(20_000_000), 1), "trailing bytes"),
    "large claim": (idx(8, (2**30,), b"abc"), "only 3 follow"),
    "huge claim": (gzip.compress(idx(14, (2**32 - 1,) * 5, b"abc")), "only 3 follow"),
    "no such shape": (idx(8, (0, *(2**32 - 1,) * 4)), "no array can have"),
    "too many axes": (idx(8, (1,) * 200, b"a"), "no array can have"),
    "element type": (idx(10, (1,), b"a"), "not an IDX file"),
    "text": (b"a,b\n1,2\n", "not an IDX file"),
    "page": (b"\n<!DOCTYPE html><html>", "a web page"),
    "npy": (b"\x93NUMPY\x01\x00", "np.load"),
    "cut gzip": (gzip.compress(GOOD)[:-4], "truncated or damaged"),
    "checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "truncated or damaged"),
    "twice": (gzip.compress(gzip.compress(GOOD)), "gzipped twice"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_in_little_memory(name, tmp_path):
    content, message = BAD[name]
    (tmp_path / "digits.gz").write_bytes(content)
    read = fs.data.read_idx
    tracemalloc.start()
    try:
        with pytest.raises(fs.Error, match=f"digits.gz .*(?s:.*){message}"):
            read(tmp_path / "digits.gz")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [fs.data.read_idx, fs.data.read_csv])
def test_a_file_that_cannot_be_opened(read, tmp_path):
    with pytest.raises(fs.Error, match=r"Cannot read .*absent: No such file") as caught:
        read(tmp_path / "absent")
    assert isinstance(caught.value, FileNotFoundError)
    with pytest.raises(fs.Error, match="Is a directory"):
        read(tmp_path)
