"""CSE and dead-code removal. The upstream passes leave IRDL ops alone, as they cannot tell that they are pure."""

from __future__ import annotations

from mlir import ir

from fusile.passes.liveness import Liveness
from fusile.passes.rewrite import main_of, rewrite
from fusile.passes.target import Target


def cse(module: ir.Module, target: Target) -> ir.Module:
    """Make each distinct op once."""
    return rewrite(module, {}, merge=True)


def dce(module: ir.Module, target: Target) -> ir.Module:
    """Drop the ops that no result and no check depends on."""
    main = main_of(module)
    is_clean = len(module.body.operations) == 1 and len(Liveness().of(main).steps) == len(main.steps)
    return module if is_clean else rewrite(module, {})
