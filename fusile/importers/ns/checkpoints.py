"""The language's checkpoints, NSM1 and NSM2, which the C interface reads and writes too."""

from __future__ import annotations

import os
import struct

import numpy as np

from fusile.nn.errors import bad_value, file_error
from fusile.nn.tensor_files import Location, located, replacing, require_file

_NSM1, _NSM2 = 0x4E534D31, 0x4E534D32
_HEADER = struct.Struct("<IQ")
"""The magic number and the count of weights. In NSM2 also the count of layers and the capacity, after the weights."""


def write(path: Location, weights: np.ndarray, alive: np.ndarray | None) -> None:
    """The file is replaced whole or not at all."""
    try:
        with replacing(located(path)) as draft, open(draft, "wb") as file:
            file.write(_HEADER.pack(_NSM1 if alive is None else _NSM2, weights.size))
            file.write(weights.astype("<f4", copy=False).data)
            if alive is not None:
                file.write(_HEADER.pack(1, alive.size) + np.asarray(alive, np.uint8).tobytes())
    except OSError as error:
        raise file_error(f"write the checkpoint {path}", error) from None


def read(path: Location, count: int, capacity: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The weights and the live experts of a model with so many of each. With no experts, the second is None."""
    end = _HEADER.size + 4 * count
    try:
        require_file(location := located(path))
        with open(location, "rb") as file:
            size, data = os.fstat(file.fileno()).st_size, file.read(end + _HEADER.size + capacity)
    except OSError as error:
        raise file_error(f"read the checkpoint {path}", error) from None

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise bad_value(f"{path} {fault}.", "pass a whole checkpoint of this network.")

    magic, found = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    require(magic in (_NSM1, _NSM2), "is not an NSM1 or NSM2 checkpoint")
    require(len(data) >= _HEADER.size, "is truncated")
    require(found == count, f"has {found} weights, but the network has {count}")
    require(magic == _NSM1 or capacity > 0, "has experts, but the network has none")
    whole = end if magic == _NSM1 else end + _HEADER.size + capacity
    if magic == _NSM2 and len(data) >= end + _HEADER.size:
        layers, found = _HEADER.unpack_from(data, end)
        require(layers == 1, f"has {layers} layers of experts, but the network has 1")
        require(found == capacity, f"has room for {found} experts, but the network for {capacity}")
    require(len(data) >= whole, f"is truncated: it has {len(data)} of {whole} bytes")
    require(size <= whole, f"has {size - whole} bytes too many")
    weights = np.frombuffer(data, "<f4", count, _HEADER.size)
    if magic == _NSM1:
        return weights, np.ones(capacity, bool) if capacity else None
    marks = np.frombuffer(data, np.uint8, capacity, end + _HEADER.size)
    require(marks.max() <= 1, "marks an expert as neither alive nor dead")
    require(marks.max() == 1, "has no live expert")
    return weights, marks.astype(bool)
