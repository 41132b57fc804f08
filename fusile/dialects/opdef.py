"""What it takes to declare an op."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusile.errors import IRError


class Kind(enum.Enum):
    """What an attribute holds. `SHAPE`, `DTYPE` and `AXES` are read from the result's type, and not stored twice."""

    INT = "an integer"
    INTS = "a list of integers"
    SIZE = "a size"
    SIZES = "a list of sizes"
    TEXT = "a string"
    SCALAR = "a typed number"
    SHAPE = "shape"
    DTYPE = "dtype"
    AXES = "axes"

    __hash__ = object.__hash__  # `Enum`'s own is written in Python, and every attribute is looked up by its kind.


_IN_RESULT_TYPE = (Kind.SHAPE, Kind.DTYPE, Kind.AXES)


class Role(enum.Enum):
    """How an op's result depends on its operands, which is what fusion goes by."""

    SOURCE = enum.auto()
    """It has no operands."""
    MAP = enum.auto()
    """Each element comes from the same element of each operand."""
    REINDEX = enum.auto()
    """Each element is an element of the one operand, at an index that `source` computes."""
    OTHER = enum.auto()


@dataclass(frozen=True, eq=False)
class OpDef:
    """One row of an op table. Each rule takes the attributes as keywords."""

    name: str
    operands: tuple[str, ...]
    """Their names. The last may start with `*`, for any number."""
    infer: Callable[..., Any]
    """From the operands' types to the result's, or None for no result. Raises `IRError` on a broken rule."""
    attributes: Mapping[str, Kind] = field(default_factory=dict)
    evaluate: Callable[..., Any] | None = None
    """The op's meaning, on NumPy arrays."""
    source: Callable[..., Any] | None = None
    """For a reindexing: from (index into the result, the operand's shape, loop extents) to the operand's index."""
    role: Role = Role.OTHER
    cost: int = 1
    """Rough number of vector instructions for one float32 vector."""
    has_result: bool = True

    @functools.cached_property
    def stored(self) -> list[tuple[str, Kind]]:
        """The attributes that the op holds."""
        return [(key, kind) for key, kind in self.attributes.items() if kind not in _IN_RESULT_TYPE]

    @functools.cached_property
    def implied(self) -> list[tuple[str, str]]:
        """The others, each with the field of the result's type that has it."""
        return [(key, kind.value) for key, kind in self.attributes.items() if kind in _IN_RESULT_TYPE]


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)
