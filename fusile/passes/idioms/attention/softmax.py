"""Restates any softmax and its product with the values in terms of what one pass over the keys can give.

That pass gives each row's peak m, and the sums of exp(s - m) and of its products with the values.
A formula may subtract any shift u instead. Its sums are then those times exp(m - u), which is one number for each row.
So all that the formula does with its rows, its guards and its NaN for an empty row included, stays as it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusile.dialects.types import BOOL, FLOAT32, HALVES, DType, kind_of
from fusile.passes.idioms.attention.finite_masks import with_infinite_mask
from fusile.passes.idioms.attention.invariance import ignores_peak
from fusile.passes.idioms.attention.spellings import respeller
from fusile.passes.idioms.attention.terms import Labels, Miss, Term, Terms, is_choice, within

Rewrite = Callable[[Term], Term]


class Softmax(NamedTuple):
    scores: Term
    peak: Term
    shift: Term
    """The peak, or 0 where that is -inf."""
    exponentials: Term
    total: Term
    weighted: Term
    results: list[Term]
    needs_slope_of_peak: bool
    """Whether the derivative that passes through the row's maximum does not cancel."""


class _Weights(NamedTuple):
    """They are exp(scores - peak) times the gates, and times a factor for each row."""

    scores: Term
    gates: tuple[Term, ...]
    factor: Callable[[Term, Rewrite], Term]
    """Given the peak, and how to restate what the formula computes for a row."""
    row_tests: tuple[Term, ...] = ()
    """Of a row's own scores. The weights of a row that fails one are zero, though its sums may be NaN."""


def restate(t: Terms, product: Term, results: Sequence[Term], skips: bool) -> Softmax:
    """`results` are made from `product`, and from the sums and maxima of the rows of its first operand.

    With `skips`, it is worth a check at run time to let a finite mask hide whole tiles.
    """
    product, *results = map(respeller(t), [product, *results])
    keys, (weights, values) = product.summed, product.operands
    reductions = [x for x in within(results) if x.name == "reduce" and x.is_scored]
    if any(not keys <= x.summed or x.detail == "add" and x.summed != keys for x in reductions):
        raise Miss("its softmax is not along the axis of the keys")
    outer = _weights(t, weights, keys)
    sums = {x: _weights(t, x.operands[0], keys) for x in reductions if x.detail == "add"}
    peaks = [x for x in reductions if x not in sums]
    if any(x.detail != "maximum" for x in peaks):
        raise Miss("it takes more from a row than its maximum and its sum")
    given = {outer.scores, *(x.scores for x in sums.values()), *(x.operands[0] for x in peaks)}
    if len(set(map(_bare, given))) > 1:
        raise Miss("its maximum, its sum and its weights are not of the same scores")

    gates = next((x.gates for x in sums.values()), ())
    if any(x.gates != gates for x in sums.values()) or outer.gates[: len(gates)] != gates:
        raise Miss("its sum and its weights are not scaled alike")
    # A mask that multiplies the weights before they are summed hides keys as one of -inf does, if no maximum counts.
    masks = gates if all(x.dtype == BOOL for x in gates) and ignores_peak(results, exactly=True) else ()
    scores = t.cast(outer.scores, _working(outer.scores.dtype))
    for mask in masks:
        scores = t.op("where", mask, scores, -np.inf)
    if skips:
        scores = with_infinite_mask(t, scores, keys)

    peak, shift, exponentials = online(t, scores, keys)
    total, dtype = t.reduce("add", _gated(t, exponentials, gates[len(masks) :]), keys), _working(product.dtype)
    weighted = t.contract(
        t.cast(_gated(t, exponentials, outer.gates[len(masks) :]), dtype), t.cast(values, dtype), keys
    )

    def substitute(term: Term, rewrite: Rewrite) -> Term | None:
        if term in peaks:
            top = shift if masks else peak
            return t.cast(t.reduce("maximum", top, rows) if (rows := term.summed - keys) else top, term.dtype)
        if term is product or term in sums:
            own, of = (weighted, outer) if term is product else (total, sums[term])
            own = _gated(t, own, list(map(rewrite, of.row_tests)))
            return t.cast(t.op("multiply", own, t.cast(of.factor(peak, rewrite), own.dtype)), term.dtype)
        return None if term.is_scored else term

    rewrite = t.rewriter(substitute)
    return Softmax(
        scores, peak, shift, exponentials, total, weighted, list(map(rewrite, results)), not ignores_peak(results)
    )


def online(t: Terms, scores: Term, keys: Labels) -> tuple[Term, Term, Term]:
    """The peak, the shift and the exponentials, in the form that a chain kernel makes in one pass."""
    peak = t.stop_gradient(t.reduce("maximum", scores, keys))
    shift = t.op("where", t.op("equal", peak, -np.inf), 0, peak)
    return peak, shift, t.op("exp", t.op("subtract", scores, shift))


def _gated(t: Terms, weights: Term, gates: Sequence[Term]) -> Term:
    for gate in gates:
        is_mask = gate.dtype == BOOL
        weights = t.op("where", gate, weights, 0) if is_mask else t.op("multiply", weights, t.cast(gate, weights.dtype))
    return weights


def _weights(t: Terms, term: Term, keys: Labels) -> _Weights:
    if _is_float_cast(term):
        return _weights(t, term.operands[0], keys)
    if term.name == "exp":
        scores, exponent = _exponent(t, term.operands[0], keys)
        return _Weights(scores, (), lambda peak, rewrite: t.op("exp", exponent(peak, rewrite)))

    name, operands = term.name, list(term.operands)
    if name == "where" and operands[1].value == 0:
        operands = [t.op("invert", operands[0]), operands[2], operands[1]]
    if name == "where" and operands[2].value == 0:
        other, rest = operands[:2]
    elif name == "multiply":
        other, rest = sorted(operands, key=lambda x: _is_grid(x, keys))
    elif name == "divide":
        rest, other = operands
    else:
        raise Miss(f"its weights pass through `{name}` after `exp`")
    if _is_grid(other, keys) or not _is_grid(rest, keys) or name == "divide" and other.labels & keys:
        raise Miss(f"its weights pass through a `{name}` that is no plain scaling")
    inner = _weights(t, rest, keys)

    def scaled(peak: Term, rewrite: Rewrite) -> Term:
        factor = inner.factor(peak, rewrite)
        if name != "where":
            return t.op(name, factor, t.cast(rewrite(other), factor.dtype))
        # A row that keeps no weight is zero, even if its weights are NaN.
        kept = t.stored(t.reduce("bitwise_or", other, over)) if (over := other.labels & keys) else rewrite(other)
        return t.op("where", kept, factor, 0)

    if not other.labels & keys:
        tests = (other,) if name == "where" and other.is_scored else ()
        return inner._replace(factor=scaled, row_tests=inner.row_tests + tests)
    if name == "where":
        return inner._replace(gates=(*inner.gates, other), factor=scaled if _is_divided(rest) else inner.factor)
    if is_choice(other) and {x.value for x in other.operands[1:]} == {0, 1}:
        other = t.op("equal", other, 1)
    return inner._replace(gates=(*inner.gates, other))


def _is_divided(weights: Term) -> bool:
    return any(x.name == "reduce" and x.detail == "add" for x in within([weights]))


def _exponent(t: Terms, term: Term, keys: Labels) -> tuple[Term, Callable[[Term, Rewrite], Term]]:
    """The scores, and the exponent that a row's peak would have."""
    if not any(x.name == "reduce" and x.is_scored for x in within([term])):
        return term, lambda peak, rewrite: peak
    if _is_float_cast(term):
        return _exponent(t, term.operands[0], keys)
    operands = sorted(term.operands, key=lambda x: not _is_grid(x, keys)) if term.name == "add" else term.operands
    if term.name not in ("add", "subtract") or operands[1].labels & keys:
        raise Miss(f"its scores pass through `{term.name}` after their maximum is subtracted")
    scores, exponent = _exponent(t, operands[0], keys)
    return scores, lambda peak, rewrite: t.op(
        term.name, exponent(peak, rewrite), t.cast(rewrite(operands[1]), peak.dtype)
    )


def _is_grid(term: Term, keys: Labels) -> bool:
    return term.is_scored and not keys.isdisjoint(term.labels)


def _is_float_cast(term: Term) -> bool:
    return term.name == "cast" and kind_of(term.dtype) == kind_of(term.operands[0].dtype) == "f"


def _bare(term: Term) -> Term:
    widens = _is_float_cast(term) and term.dtype.itemsize > term.operands[0].dtype.itemsize
    return _bare(term.operands[0]) if widens or term.name == "stop_gradient" else term


def _working(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype
