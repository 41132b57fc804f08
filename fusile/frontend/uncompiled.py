"""A trace that only the NumPy interpreter runs, as a transform's is in eager mode."""

from __future__ import annotations

from mlir import ir

from fusile.frontend.program import Program
from fusile.passes.target import Target


class _Traced:
    """Stands in for `Compiled`, with the first stage alone."""

    launch = None

    def __init__(self, module: ir.Module, target: Target, name: str) -> None:
        self.stages = {"traced": module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)}


class Uncompiled(Program):
    """Call it with `_interpret`."""

    _compiler = _Traced  # type: ignore[assignment]
