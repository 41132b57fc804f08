"""A mask of -1e9 hides a key only while the scores are small beside it, and the row sees some other key.

Both can be checked in a pass over the queries and the keys. If they hold, a mask of -inf changes no bit of the result,
and lets the kernel skip tiles. If not, that mask is moved aside, so that one kernel serves either way.
"""

from __future__ import annotations

import functools

import numpy as np

from fusile.dialects.types import BOOL, FLOAT64, INT64
from fusile.passes.idioms.attention.terms import Labels, Term, Terms, extent, is_choice

_HIGHEST_FILL = -4000
"""Half of it is well below where `exp` gives 0 in any dtype."""
_NEAR, _ASIDE = 1 << 30, 1 << 60


def with_infinite_mask(t: Terms, scores: Term, keys: Labels) -> Term:
    """The same weights, from scores that are -inf wherever a finite mask of positions is known to hide them."""
    found = _finite_mask(t, scores)
    if found is None:
        return scores
    visible, fill, unmasked = found
    if not keys <= visible.labels or (bound := _bound(t, unmasked)) is None:
        return scores
    is_seeing = _all(t, "bitwise_and", t.reduce("bitwise_or", visible, keys))
    is_safe = t.op("bitwise_and", is_seeing, t.op("less", bound, -fill / 4))
    slack = t.stored(t.op("where", is_safe, t.constant(0, INT64), _ASIDE))
    return t.op("where", _widened(t, visible, slack, True), scores, -np.inf)


def _finite_mask(t: Terms, scores: Term) -> tuple[Term, float, Term] | None:
    """Where a key is visible, what stands for the others or is added to them, and the scores before that."""
    if scores.name == "cast":
        return (
            _finite_mask(t, scores.operands[0]) if scores.operands[0].dtype.itemsize < scores.dtype.itemsize else None
        )
    if scores.name == "where":
        mask, unmasked = scores, next(x for x in scores.operands[1:] if x.is_scored or x is scores.operands[2])
    elif scores.name == "add":
        mask, unmasked = sorted(scores.operands, key=lambda x: x.is_scored)
        if not is_choice(mask) or 0 not in (x.value for x in mask.operands[1:]):
            return None
    else:
        return None
    condition, *arms = mask.operands
    for visible, fill in zip((t.op("invert", condition), condition), arms):
        if fill.name == "constant" and -np.inf < float(fill.value) <= _HIGHEST_FILL and not visible.is_scored:
            return visible, float(fill.value), unmasked
    return None


def _bound(t: Terms, term: Term) -> Term | None:
    """A float64 that no element's magnitude exceeds, but for rounding. It is NaN if an element may be."""
    if not term.is_scored:
        return t.cast(_all(t, "maximum", t.op("absolute", term)), FLOAT64)
    bounds = [bound for x in term.operands if x.dtype != BOOL and (bound := _bound(t, x)) is not None]
    if len(bounds) < sum(x.dtype != BOOL for x in term.operands):
        return None
    match term.name:
        case "cast" if term.operands[0].dtype == BOOL:
            bound = t.constant(1, FLOAT64)
        case "cast" | "negative" | "tanh" | "stop_gradient":
            bound = bounds[0]
        case "add" | "subtract" | "where":
            bound = t.op("add", *bounds)
        case "multiply":
            bound = t.op("multiply", *bounds)
        case "divide" if not term.operands[1].labels:
            bound = t.op("divide", *bounds)
        case "contract":
            depth = t.cast(t.size(extent(term.summed)), FLOAT64)
            bound = functools.reduce(functools.partial(t.op, "multiply"), bounds, depth)
        case _:
            return None
    # A bound that the term's own dtype cannot hold is infinite.
    return t.cast(t.cast(bound, term.dtype), FLOAT64)


def _all(t: Terms, combine: str, x: Term) -> Term:
    return t.reduce(combine, x, x.labels) if x.labels else x


def _widened(t: Terms, condition: Term, slack: Term, truth: bool) -> Term:
    """It is `truth` at least where `condition` is, and everywhere if `slack` is not 0."""
    name, operands = condition.name, condition.operands
    if name == "invert":
        return t.op(name, _widened(t, operands[0], slack, not truth))
    if name in ("bitwise_and", "bitwise_or"):
        return t.op(name, *(_widened(t, x, slack, truth) for x in operands))
    if name in ("less", "less_equal") and all(map(_is_position, operands)):
        return t.op(name, operands[0], t.op("add" if truth else "subtract", operands[1], slack))
    return t.constant(truth, BOOL)


def _is_position(term: Term) -> bool:
    if term.dtype != INT64:
        return False
    if term.name in ("add", "subtract", "negative"):
        return all(map(_is_position, term.operands))
    return term.name in ("iota", "size") or term.name == "constant" and abs(int(term.value)) < _NEAR
