"""Fusion: decides which ops share a kernel, and outlines each kernel as a function that the program calls."""

from __future__ import annotations

from mlir import ir

from fusile.passes.cleanup import dce
from fusile.passes.fusion.outline import Outliner
from fusile.passes.target import Target


def fuse(module: ir.Module, target: Target) -> ir.Module:
    """Group ops into kernels, by bytes saved against work repeated."""
    # The outliner keeps every carry of a loop, so none may be dead.
    return Outliner(dce(module, target) if len(module.body.operations) > 1 else module, target).module
