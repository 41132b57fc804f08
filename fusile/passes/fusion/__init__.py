"""Fusion: decides which ops share a kernel, and outlines each kernel as a function that the program calls."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.control import Call, Control
from fusile.dialects.reading import Op
from fusile.passes import fused
from fusile.passes.cleanup import dce
from fusile.passes.fusion.outline import Outliner
from fusile.passes.rewrite import main_of
from fusile.passes.target import Target


def fuse(module: ir.Module, target: Target) -> ir.Module:
    """Group ops into kernels, by bytes saved against work repeated."""
    # The outliner keeps every carry of a loop, so none may be dead.
    is_straight = all(isinstance(step, Op) or _calls_kernel(step) for step in main_of(module).steps)
    return Outliner(module if is_straight else dce(module, target), target).module


def _calls_kernel(step: Control) -> bool:
    return fused.calls_whole(step) or isinstance(step, Call) and fused.is_chain(step.body.function)
