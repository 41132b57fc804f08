"""NumPy's functions, spelled in the primitives of the array dialect. Each module registers one subject."""

from fusile.frontend.numpy import (  # noqa: F401
    array_api,
    attributes,
    bits,
    comparisons,
    contractions,
    creation,
    cumulative,
    differences,
    editing,
    einsum,
    elementwise,
    fft,
    index_tricks,
    indexing,
    interpolation,
    iteration,
    joining,
    linalg,
    matrices,
    padding,
    polynomials,
    ranges,
    reductions,
    requirements,
    selection,
    shapes,
    signals,
    sorting,
    statistics,
    taking,
)
from fusile.frontend.numpy.protocols import lookup

# These extend what the others have registered.
from fusile.frontend.numpy import masks, shortcuts  # noqa: F401  # isort: skip

__all__ = ["lookup"]
