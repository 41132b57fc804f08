"""fusile compiles plain NumPy code to fused native kernels."""

from fusile.errors import Error
from fusile.frontend.jit import eager, jit
from fusile.frontend.program import Program
from fusile.frontend.spec import Spec

__all__ = ["Error", "Program", "Spec", "eager", "jit"]
