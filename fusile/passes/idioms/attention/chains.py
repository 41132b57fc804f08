"""Writes a match as the function of a chain kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from fusile.dialects.flow import FlowBuilder
from fusile.dialects.sizes import symbol
from fusile.dialects.types import FLOAT32, HALVES
from fusile.passes import fused
from fusile.passes.idioms.attention.replacing import Values
from fusile.passes.idioms.attention.search import Match
from fusile.passes.idioms.attention.terms import Label, Term, TermWriter
from fusile.passes.indexing import Variables
from fusile.passes.target import Target


def describe(match: Match) -> str:
    if match.softmax is None:
        return "a kernel computes the scores a tile at a time, and stores none"
    return "one pass over the keys with an online softmax, which stores no score"


def write_chain(
    b: FlowBuilder, hints: dict[str, int], target: Target, match: Match, values: Values, orders: list[list[Label]]
) -> Sequence[ir.Value]:
    results = _lowered(match)
    stored = TermWriter(b, values).write_stored(results)

    def fill() -> list[ir.Value]:
        writer = TermWriter(b, values, stored)
        return [writer.write(term, order) for term, order in zip(results, orders)]

    body, variables = b.body([], fill, fused.CHAIN), Variables(hints)
    names = {label: symbol(variables.fresh(label.size)) for label in sorted({x for order in orders for x in order})}
    fused.mark_chain(body.function, [tuple(names[label] for label in order) for order in orders])
    return b.apply([], body)


def _lowered(match: Match) -> list[Term]:
    """The results, with no marks for derivatives, and with sums of halves in float32."""
    t, results = match.terms, [term for term, _ in match.results.values()]

    def lower(term: Term, rewrite: Callable[[Term], Term]) -> Term | None:
        if term.name == "stop_gradient":
            return rewrite(term.operands[0])
        if term.name == "contract" and term.dtype in HALVES:
            x, y = (t.cast(rewrite(x), FLOAT32) for x in term.operands)
            return t.cast(t.contract(x, y, term.summed), term.dtype)
        return None

    return list(map(t.rewriter(lower), results))
