"""Fusion: decides which ops share a kernel, and outlines each kernel as a function that the program calls."""

from __future__ import annotations

from mlir import ir

from fusile.passes.fusion.outline import Outliner
from fusile.passes.target import Target


def fuse(module: ir.Module, target: Target) -> ir.Module:
    """Group ops into kernels, by bytes saved against work repeated."""
    return Outliner(module, target).module
