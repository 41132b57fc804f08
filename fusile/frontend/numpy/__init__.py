"""NumPy's functions, spelled in the primitives of the array dialect. Each module registers one subject."""

from fusile.frontend.numpy import (  # noqa: F401
    attributes,
    comparisons,
    contractions,
    creation,
    cumulative,
    einsum,
    elementwise,
    index_tricks,
    indexing,
    joining,
    matrices,
    norms,
    padding,
    ranges,
    reductions,
    selection,
    shapes,
    sorting,
    statistics,
    taking,
)
from fusile.frontend.numpy.protocols import lookup

__all__ = ["lookup"]
