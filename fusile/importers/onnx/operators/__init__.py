"""ONNX's operators as NumPy formulas. Each file is one subject, and importing it registers its operators."""

from fusile.importers.onnx.operators import (  # noqa: F401
    activations,
    casts,
    control,
    elementwise,
    finding,
    margins,
    matrices,
    packed,
    randomness,
    reductions,
    scattering,
    sequences,
    shapes,
    slicing,
    sources,
)
