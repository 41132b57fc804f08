import struct

import gguf
import numpy as np
import pytest

import fusile as fs
from fusile.models import read_gguf
from tests.models.gguf.writing import decoded, encoded, write

METADATA = {
    "count": 7,
    "negative": -3,
    "rate": 0.5,
    "flag": True,
    "text": "naïve",
    "words": ["", "a", "你好"],
    "numbers": [1, -2, 3],
    "nested": [["a"], ["b", "c"]],
}


@pytest.fixture
def small(tmp_path):
    blocks = encoded(np.ones((2, 32), np.float32), "Q8_0"), "Q8_0"
    return write(tmp_path / "small.gguf", "any", METADATA, {"blocks": blocks, "last": np.ones((2, 4), np.float32)})


def test_metadata_comes_as_python_values(small):
    found = read_gguf(small).metadata
    assert found.pop("general.architecture") == "any"
    found["numbers"] = found["numbers"].tolist()
    assert found == METADATA
    assert [type(value) for value in found.values()] == [type(value) for value in METADATA.values()]


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_tensors_are_those_of_the_gguf_package(tmp_path, alignment):
    values = np.random.default_rng(0).normal(size=(2, 3, 256)).astype(np.float32)
    tensors = {kind: (encoded(values, kind), kind) for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_K", "Q5_0")}
    metadata = alignment and {"general.alignment": alignment}
    path = write(tmp_path / "a.gguf", "any", metadata, {"odd": np.arange(3, dtype=np.int8), **tensors})
    found = read_gguf(path).tensors
    for expected in gguf.GGUFReader(path).tensors:
        tensor = found[expected.name]
        assert (tensor.type, tensor.data.tobytes()) == (expected.tensor_type.name, expected.data.tobytes())
        assert tensor.shape == ((3,) if tensor.name == "odd" else values.shape)
        assert not tensor.data.flags.writeable and not tensor.data.flags.owndata
    assert found["BF16"].data.dtype.name == "bfloat16"


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_dequantize_agrees_with_the_gguf_package(tmp_path, kind):
    data = encoded(np.random.default_rng(0).normal(size=(2, 3, 256)).astype(np.float32), kind)
    tensor = read_gguf(write(tmp_path / "a.gguf", tensors={"w": (data, kind)})).tensors["w"]
    np.testing.assert_array_equal(tensor.dequantize(), decoded(data, kind), strict=True)


def test_a_file_that_is_cut_anywhere_is_refused(small):
    whole = small.read_bytes()
    for length in range(len(whole)):
        small.write_bytes(whole[:length])
        with pytest.raises(fs.Error, match="truncated" if length else "empty"):
            read_gguf(small)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(b"\xff" * 8, marks=pytest.mark.slow),
        struct.pack("<Q", 2**62),
        pytest.param(b"\x00" * 8, marks=pytest.mark.slow),
    ],
    ids=["ones", "huge", "zeros"],
)
def test_damage_anywhere_is_an_error_of_ours_or_stays_within_the_file(small, damage):
    whole, refused = small.read_bytes(), 0
    for start in range(whole.index(b"last") + 36):
        small.write_bytes(whole[:start] + damage + whole[start + len(damage) :])
        try:
            assert sum(tensor.data.nbytes for tensor in read_gguf(small).tensors.values()) < len(whole)
        except fs.Error:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "message"),
    [
        (b"", 0, b"GGML", "not a GGUF file"),
        (b"", 0, b"version https", "Git LFS"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 10**12), "1,000,000,000,000 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 10**12), "1,000,000,000,000 entries"),
        (b"words", 8, struct.pack("<Q", 10**12), "1,000,000,000,000 items"),
        (b"numbers", 8, struct.pack("<Q", 10**12), "1,000,000,000,000 items"),
        (b"words", 16, struct.pack("<Q", 10**12), "a string would end"),
        (b"blocks", 4, struct.pack("<Q", 33), "`blocks` has rows of 33"),
        (b"blocks", 12, struct.pack("<Q", 3), "`blocks` and `last` overlap"),
        (b"last", 4, struct.pack("<QQ", 2**32, 2**32), "`last` would end"),
        (b"last", 20, struct.pack("<I", 999), "`last` has the type number 999"),
        (b"last", 24, struct.pack("<Q", 2**64 - 32), "`last` would end"),
        (b"last", 24, struct.pack("<Q", 70), "`last` does not start at a multiple of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_damage(small, after, skip, replacement, message):
    whole = small.read_bytes()
    start = whole.index(after) + len(after) + skip
    small.write_bytes(whole[:start] + replacement + whole[start + len(replacement) :])
    with pytest.raises(fs.Error, match=message) as caught:
        read_gguf(small)
    assert str(small) in str(caught.value)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="none.gguf"):
        read_gguf(tmp_path / "none.gguf")
    with pytest.raises(fs.Error, match="not a regular file"):
        read_gguf(tmp_path)
    with pytest.raises(fs.Error, match="string or a Path"):
        read_gguf(3)
