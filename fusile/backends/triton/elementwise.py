"""How each op on the elements of blocks is spelled in Triton."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusile.dialects.types import DType


class Term(NamedTuple):
    """An operand: the name of a Triton tensor, perhaps with a subscript such as `[:, None]`, or else a constant."""

    text: str
    dtype: DType
    known: Any = None
    """A NumPy scalar, if it is a constant. Then `text` means nothing."""
