"""IDX files, the format of MNIST."""

from __future__ import annotations

import io
import math
import struct

import numpy as np

from fusile.data.files import Path, opened
from fusile.nn.errors import bad_value

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_AGAIN = "download or copy it again."


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, which may be gzipped, with its own dtype in this machine's byte order."""
    with opened(path, "an IDX file") as stream:
        magic = stream.read(4)
        if not magic:
            raise bad_value(f"{path} is empty.", _AGAIN)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
            cause = f"{path} is not an IDX file: it starts with {magic!r}, not two zeros, an element type and a rank."
            raise bad_value(cause)
        dtype, rank = np.dtype(_DTYPES[magic[2]]), magic[3]
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise bad_value(f"{path} is truncated: it ends within the sizes of its {rank} axes.", _AGAIN)
        shape = struct.unpack(f">{rank}I", sizes)
        wanted = math.prod(shape) * dtype.itemsize
        data = _at_most(stream, wanted + 1)
    claim = f"its header says {dtype.name}{list(shape)}, which is {wanted:,} bytes"
    if len(data) < wanted:
        raise bad_value(f"{path} is truncated: {claim}, but only {len(data):,} follow.", _AGAIN)
    if len(data) > wanted:
        raise bad_value(f"{path} has trailing bytes: {claim}, but more follow.", _AGAIN)
    try:
        return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)
    except ValueError:
        raise bad_value(f"{path} is damaged: {claim}, and no array can have that shape.", _AGAIN) from None


def _at_most(stream: io.BufferedIOBase, count: int) -> bytearray:
    """In pieces, so that memory follows what the file holds and not what it claims."""
    data = bytearray()
    while piece := stream.read(min(count - len(data), 1 << 20)):
        data += piece
    return data
