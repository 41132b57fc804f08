"""Rarer spellings of a softmax, as rules that give the usual one."""

from __future__ import annotations

from collections.abc import Callable

from fusile.passes.idioms.attention.terms import Term, Terms


def respeller(t: Terms) -> Callable[[Term], Term]:
    def respell(term: Term, rewrite: Callable[[Term], Term]) -> Term | None:
        if not term.is_scored:
            return term
        term = t.like(term, [rewrite(x) for x in term.operands])
        return _scale_first(t, term) or _sum_with_peaks(t, term) or term

    return t.rewriter(respell)


def _scale_first(t: Terms, term: Term) -> Term | None:
    """(s - max(s)) / c is s / c - max(s / c), for a constant c > 0. One below 1 might make a masked score overflow."""
    match term:
        case Term("multiply", (Term("constant") as factor, shifted)):
            pass
        case Term("multiply" | "divide", (shifted, Term("constant") as factor)):
            pass
        case _:
            return None
    match shifted:
        case Term("subtract", (scores, Term("reduce", (reduced,), detail="maximum") as peak)) if reduced is scores:
            if 0 < factor.value <= 1 if term.name == "multiply" else 1 <= factor.value < float("inf"):
                scaled = t.op(term.name, scores, factor)
                return t.op("subtract", scaled, t.reduce("maximum", scaled, peak.summed))
    return None


def _sum_with_peaks(t: Terms, term: Term) -> Term | None:
    """SciPy's logsumexp counts the peaks apart: log1p(sum(e - is_peak) / count) + log(count) is log(sum(e))."""
    match term:
        case Term("add", (Term("log1p", (Term("divide", (rest, count)),)), Term("log", (again,)))) if count is again:
            match rest, count:
                case (
                    Term("reduce", (Term("subtract", (weights, is_peak)),), detail="add"),
                    Term("reduce", (counted,), detail="add"),
                ) if counted is is_peak and rest.summed == count.summed:
                    return t.op("log", t.reduce("add", weights, rest.summed))
    return None
