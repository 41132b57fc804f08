"""Writes a match as the function of a chain kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from fusile.dialects.flow import FlowBuilder
from fusile.dialects.sizes import ceil_divide, symbol, typical
from fusile.dialects.types import FLOAT32, HALVES
from fusile.passes import fused
from fusile.passes.idioms.attention.replacing import Values
from fusile.passes.idioms.attention.search import Match, sides
from fusile.passes.idioms.attention.softmax import Softmax, online
from fusile.passes.idioms.attention.terms import Label, Term, Terms, TermWriter, extent, within
from fusile.passes.indexing import Variables
from fusile.passes.target import GpuTarget, Target

_CPU_PROGRAMS = 16
"""It is fixed, so that no sum's order depends on the number of threads."""
_ROWS = 32
"""About how many one program takes."""
_CPU_PIECE, _GPU_PIECE = 1024, 256
"""The fewest keys that are worth a program."""
_BLOCK = 128
"""Any block of keys that a GPU takes divides this, so none reaches into the next piece."""


def describe(match: Match, hints: dict[str, int], target: Target) -> str:
    if match.softmax is None:
        return "its scores are computed a tile at a time, and never stored"
    count = _pieces(match, hints, target)
    passes = "one pass over the keys" if count == 1 else f"one pass over each of {count} pieces of the keys"
    return f"{passes}, with an online softmax that stores no score"


@dataclass(frozen=True)
class ChainWriter:
    b: FlowBuilder
    hints: dict[str, int]
    target: Target

    def __call__(self, match: Match, values: Values, orders: list[list[Label]]) -> Sequence[ir.Value]:
        t, results = match.terms, [term for term, _ in match.results.values()]
        if (whole := match.softmax) is None:
            return self._kernel(t, results, orders, values)
        parts, merged = [whole.peak, whole.total, whole.weighted], dict[Term, Term]()
        if (count := _pieces(match, self.hints, self.target)) > 1:
            parts, merged = _in_pieces(t, whole, Label(-1, count))
        elif all(x in parts for x in within(results) if x.name == "reduce" and whole.peak in within([x])):
            return self._kernel(t, results, orders, values)
        # The rest needs more than one program's sums.
        made = self._kernel(t, parts, [sorted(part.labels) for part in parts], values)
        writer = TermWriter(self.b, values, dict(zip(parts, made)))
        rewrite = t.rewriter(lambda term, _: merged.get(term))
        return [writer.write(rewrite(term), order) for term, order in zip(results, orders)]

    def _kernel(self, t: Terms, results: list[Term], orders: list[list[Label]], values: Values) -> list[ir.Value]:
        def lower(term: Term, rewrite: Callable[[Term], Term]) -> Term | None:
            """No marks for derivatives are left, and halves are summed in float32."""
            if term.name == "stop_gradient":
                return rewrite(term.operands[0])
            if term.name == "contract" and term.dtype in HALVES:
                x, y = (t.cast(rewrite(x), FLOAT32) for x in term.operands)
                return t.cast(t.contract(x, y, term.summed), term.dtype)
            return None

        results = list(map(t.rewriter(lower), results))
        writer = TermWriter(self.b, values, TermWriter(self.b, values).write_stored(results))
        body = self.b.body([], lambda: list(map(writer.write, results, orders)), fused.CHAIN)
        variables = Variables(self.hints)
        names = {label: symbol(variables.fresh(label.size)) for label in sorted({x for order in orders for x in order})}
        fused.mark_chain(body.function, [tuple(names[label] for label in order) for order in orders])
        return self.b.apply([], body)


def _pieces(match: Match, hints: dict[str, int], target: Target) -> int:
    """How many programs should share each row's keys, if the heads and the queries are too few to keep all busy."""
    assert match.softmax is not None
    keys, queries, _ = sides(match.softmax.weighted)
    heads = match.softmax.total.labels - queries
    programs = typical(extent(heads), hints) * -(-typical(extent(queries), hints) // _ROWS)
    wanted, least = (
        (2 * target.processors, _GPU_PIECE) if isinstance(target, GpuTarget) else (_CPU_PROGRAMS, _CPU_PIECE)
    )
    if len(keys) > 1 or 2 * programs > wanted or typical(extent(queries), hints) > _ROWS:
        return 1
    return max(min(-(-wanted // programs), typical(extent(keys), hints) // least), 1)


def _in_pieces(t: Terms, whole: Softmax, piece: Label) -> tuple[list[Term], dict[Term, Term]]:
    """The peak and the sums of each piece of the keys, and the whole's in terms of those.

    A piece is a mask, so the kernel's skipping of hidden tiles does the cutting, for any number of keys.
    """
    (key,) = keys = whole.weighted.summed
    length = t.size(ceil_divide(key.size, piece.size * _BLOCK) * _BLOCK)
    offset = t.op("subtract", t.iota((key,)), t.op("multiply", t.iota((piece,)), length))
    inside = t.op("bitwise_and", t.op("less_equal", 0, offset), t.op("less", offset, length))
    peak, _, weights = online(t, t.op("where", inside, whole.scores, -np.inf), keys)
    parts = [
        peak,
        *map(
            t.rewriter(lambda term, _: weights if term is whole.exponentials else None), (whole.total, whole.weighted)
        ),
    ]

    pieces = frozenset([piece])
    top, _, shares = online(t, peak, pieces)
    total, weighted = (t.reduce("add", t.op("multiply", x, t.cast(shares, x.dtype)), pieces) for x in parts[1:])
    return parts, {whole.peak: top, whole.total: total, whole.weighted: weighted}
