"""An exported function as its callers see it. The header, the manifest and the loader all read this."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from fusile.dialects.sizes import Size, symbols_of
from fusile.dialects.types import DType, TensorType

NUMBER_DTYPES: dict[type, DType] = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}
"""How C holds each of Python's numbers."""


class Role(enum.StrEnum):
    INPUT = "in"
    INOUT = "in-out"
    OUTPUT = "out"
    NUMBER = "number"
    SIZE = "size"


@dataclass(frozen=True)
class Parameter:
    path: str
    """What the user calls it in Python."""
    role: Role
    type: TensorType
    holds: str = ""
    """For one that is in-out, the path of the result that it holds on return."""
    is_donated: bool = False
    """Whether it is in-out only because its caller has no more use for it."""
    is_computed_with: bool = False
    """Whether it is a scalar that sizes may be computed from."""

    @property
    def is_buffer(self) -> bool:
        """A complex number is one too, since C and C++ do not agree on how to pass it."""
        return self.role not in (Role.NUMBER, Role.SIZE) or self.type.dtype.kind == "c"

    @property
    def is_written(self) -> bool:
        return self.role in (Role.INOUT, Role.OUTPUT)


class Status(enum.IntEnum):
    """What an exported function returns. The numbers are part of the interface."""

    OK = 0
    NULL_POINTER = 1
    BAD_SIZE = 2
    BROKEN_ASSUMPTION = 3
    FAILED_CHECK = 4
    NO_MEMORY = 5
    UNSUITABLE_CPU = 6
    OVERLAP = 7


MEANINGS = {
    Status.OK: "success",
    Status.NULL_POINTER: "a buffer that is not empty is null",
    Status.BAD_SIZE: "a size is negative, or so large that an array's bytes overflow",
    Status.BROKEN_ASSUMPTION: "a size or a number is not one that the function was compiled for",
    Status.FAILED_CHECK: "the data failed a check, as an index that is out of range does",
    Status.NO_MEMORY: "there is not enough memory for the intermediate arrays",
    Status.UNSUITABLE_CPU: "this CPU lacks the instruction set that the function was compiled for",
    Status.OVERLAP: "a buffer that is written overlaps another",
}


def bytes_of(type_: TensorType) -> Size:
    return type_.size * type_.dtype.itemsize


def deciding(parameters: list[Parameter]) -> list[int]:
    """The positions of the parameters that give the outputs their shapes: the sizes, and the scalars if need be."""
    named = {parameter.path for parameter in parameters if parameter.role is Role.SIZE}
    used = symbols_of(*(size for parameter in parameters for size in parameter.type.shape))
    return [n for n, p in enumerate(parameters) if p.role is Role.SIZE or p.is_computed_with and not used <= named]


class Symbols:
    """The global names of the export `name`. Those with a dot are for `load_export` alone."""

    def __init__(self, name: str) -> None:
        self.call, self.packed, self.message = name, f"{name}_packed", f"{name}_message"
        self.sizes, self.failure = f"{name}.sizes", f"{name}.failure"
        self.acquire, self.release = f"{name}.acquire", f"{name}.release"

    def count(self, output: str) -> str:
        return f"{self.call}_{output}_count"
