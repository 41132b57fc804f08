"""Attention in reverse mode, which keeps one number for each row and computes the scores again.

The formula is restated around a checkpoint that gives the sums of exp(s - m) and of its products with the values. The
ordinary rules then give the gradient of a tiled kernel, for any scores, with all their conventions.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.control import Body
from fusile.dialects.reading import type_of
from fusile.passes.differentiate.branches import typical_size
from fusile.passes.differentiate.writer import Writer
from fusile.passes.idioms.attention.replacing import Survey, Values
from fusile.passes.idioms.attention.search import FEWEST, Match, sides
from fusile.passes.idioms.attention.terms import Label, TermWriter, extent


def checkpoint_attention(w: Writer, body: Body) -> Body:
    """A body that computes the same."""
    survey = Survey(body.function, typical_size, _is_wanted)
    if not survey:
        return body

    def write(match: Match, values: Values, orders: list[list[Label]]) -> Sequence[ir.Value]:
        assert match.softmax is not None
        shift, sums = match.softmax.shift, (match.softmax.weighted, match.softmax.total)
        outside = TermWriter(w.b, values)
        known = {shift: outside.write(shift)} | outside.write_stored(sums)
        inner = w.b.body([], lambda: list(map(TermWriter(w.b, values, known).write, sums)), "attention")
        w.attentions.add(inner.function)
        outside.written.update(zip(sums, w.b.apply([], inner, is_checkpoint=True)))
        return [outside.write(term, order) for (term, _), order in zip(match.results.values(), orders)]

    def fill(*parameters: ir.Value) -> list[ir.Value]:
        return survey.rebuild(w.b, body.bind(parameters, lambda value: value), write)

    return w.b.body(list(map(type_of, body.parameters)), fill, body.stem)


def _is_wanted(match: Match) -> bool:
    if match.softmax is None or match.softmax.needs_slope_of_peak:
        return False
    _, queries, _ = sides(match.softmax.weighted)
    return typical_size(extent(queries)) >= FEWEST


def pull_product(w: Writer, is_outer: bool, position: int, x: ir.Value, y: ir.Value, subscripts: str) -> ir.Value:
    """The cotangent of a product's operand, as `Writer.contract` gives it, but with no search of the scores."""
    if is_outer and position == 0:
        return w.contract(x, y, subscripts)
    if is_outer:
        left, right, _ = split_subscripts(subscripts)
        return w.op("contract", w.harmless(x, left, y, right), y, subscripts=subscripts)
    # A query or a key that is not finite makes a score that has a slope of 0, or else of NaN, which spreads anyway.
    operands = [x, y]
    if operands[position] in w.masked:
        other = operands[1 - position]
        operands[1 - position] = w.op("where", w.is_finite(other), other, w.full(0, w.type_of(other)))
    return w.op("contract", *operands, subscripts=subscripts)
