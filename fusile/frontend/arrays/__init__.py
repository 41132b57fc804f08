"""The traced array: NumPy's mutable arrays and views, modelled over the immutable values of the IR."""

from fusile.frontend.arrays import weak
from fusile.frontend.arrays.boundary import Export, export, final_value, wrap_input
from fusile.frontend.arrays.convert import wrap_known
from fusile.frontend.arrays.tracer import Tracer, known_value

__all__ = ["Export", "Tracer", "export", "final_value", "known_value", "wrap_input", "wrap_known"]

weak.define_operators()
