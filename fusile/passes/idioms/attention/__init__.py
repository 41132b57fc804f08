"""Attention, however it is spelled, becomes kernels that chain its products and never store its scores."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from mlir import ir

from fusile.dialects import reading, sizes
from fusile.dialects.builder import new_module
from fusile.dialects.flow import FlowBuilder
from fusile.passes.idioms.attention.chains import ChainWriter, describe
from fusile.passes.idioms.attention.replacing import Survey
from fusile.passes.idioms.finding import Finding
from fusile.passes.rewrite import main_of
from fusile.passes.target import CpuTarget, Target


def chain_attention(module: ir.Module, target: Target) -> ir.Module:
    """Outline each attention, and each part of its gradient, as a function that is to be one kernel."""
    main, hints = main_of(module), reading.symbols(module)
    if not (survey := _survey(module, target)):
        return module
    b = FlowBuilder(new_module(hints))
    b.finish(survey.rebuild(b, b.arguments_like(main), ChainWriter(b, hints, target)), main.writes())
    return b.module


def find_attention(module: ir.Module, target: Target) -> Iterator[Finding]:
    for survey in _survey(module, target):
        for match in survey.matches:
            yield Finding("attention", match.last.location, True, describe(match, reading.symbols(module), target))
        for op, reason in survey.search.near_misses:
            yield Finding("attention", op.location, False, reason)


def _survey(module: ir.Module, target: Target) -> Survey:
    return Survey(
        main_of(module),
        functools.partial(sizes.typical, hints=reading.symbols(module)),
        outer={},
        may_cross=isinstance(target, CpuTarget),
    )
