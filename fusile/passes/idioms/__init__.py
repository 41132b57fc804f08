"""The catalog of idioms: formulas that get a schedule of their own, whoever wrote them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mlir import ir

from fusile.passes.idioms.attention import find_attention
from fusile.passes.idioms.convolution import find_convolutions
from fusile.passes.idioms.finding import Finding
from fusile.passes.target import Target

CATALOG: list[Callable[[ir.Module, Target], Iterable[Finding]]] = [find_attention, find_convolutions]
"""Each reads an `optimized` module, with the matcher that its rewrite uses."""


def findings(module: ir.Module, target: Target) -> list[Finding]:
    return [finding for search in CATALOG for finding in search(module, target)]
