"""Kernels over groups of rows. Each is the plain product of one group, whose place and size a program looks up."""

from __future__ import annotations

from fusile.passes.tiling.groups.nest import GroupedNestBuilder
from fusile.passes.tiling.groups.writer import GroupWriter

__all__ = ["GroupWriter", "GroupedNestBuilder"]
