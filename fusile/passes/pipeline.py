"""Every pass by name, and the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Callable

from mlir import ir

from fusile.passes.batch import batch_main
from fusile.passes.cleanup import cse, dce
from fusile.passes.complex import split_complex
from fusile.passes.decompose import decompose
from fusile.passes.differentiate import jvp, vjp
from fusile.passes.fusion import fuse
from fusile.passes.idioms.attention import chain_attention
from fusile.passes.plan_memory import plan_memory
from fusile.passes.simplify import simplify
from fusile.passes.target import Target
from fusile.passes.tiling import tile

Pass = Callable[[ir.Module, Target], ir.Module]

PASSES: dict[str, Pass] = {
    run.__name__.replace("_", "-"): run
    for run in (split_complex, simplify, cse, dce, chain_attention, decompose, fuse, plan_memory, tile, jvp, vjp)
} | {"batch": batch_main}


def _sequence(*passes: Pass) -> Pass:
    return lambda module, target: functools.reduce(lambda module, run: run(module, target), passes, module)


# Simplification merges equal ops as it goes, so it needs no separate CSE.
STAGES: dict[str, Pass] = {
    "optimized": _sequence(split_complex, simplify, dce),
    "fused": _sequence(chain_attention, decompose, fuse, plan_memory),
    "tiled": tile,
}
