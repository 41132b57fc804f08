"""Fusion: decides which ops share a kernel, and outlines each kernel as a function that `main` calls."""

from __future__ import annotations

from mlir import ir

from fusile.dialects import reading
from fusile.passes.fusion.grouping import group_ops
from fusile.passes.fusion.ordering import depth_first
from fusile.passes.fusion.outline import outline
from fusile.passes.rewrite import live_ops, main_of
from fusile.passes.target import Target


def fuse(module: ir.Module, target: Target) -> ir.Module:
    """Group ops into kernels, by bytes saved against work repeated."""
    main, symbols = main_of(module), reading.symbols(module)
    return outline(main, symbols, group_ops(main, depth_first(live_ops(main)), symbols, target))
