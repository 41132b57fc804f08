"""Complex contractions. The larger operand is read once, as it lies in memory."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusile.dialects.array import split_subscripts
from fusile.dialects.sizes import Size, product
from fusile.passes.complex.arithmetic import Pair, multiply
from fusile.passes.complex.forms import Interleaved, Split, Splitter
from fusile.passes.decompose.chunks import unused_label
from fusile.passes.terms import Term


class _Operand(NamedTuple):
    z: Split
    labels: str


def contract(r: Splitter, z: Split, w: Split, subscripts: str) -> Split:
    left, right, result = split_subscripts(subscripts)
    sizes = dict(zip(left + right, r.shape_of(r.pair(z).real) + r.shape_of(r.pair(w).real)))
    operands = _Operand(z, left), _Operand(w, right)
    large, small = sorted(
        operands, key=lambda x: (-r.typical(product(map(sizes.__getitem__, x.labels))), isinstance(x.z, Pair))
    )
    if isinstance(large.z, Interleaved) and not set(large.labels) <= set(small.labels) and unused_label(sizes):
        run = large.labels[r.fastest_axis(large.z)]
        if run not in small.labels or run not in result:
            return _in_one_product(r, large, small, run, result, sizes)
    if all(sizes[label] == 1 for label in small.labels if label not in large.labels):
        labels = result + "".join(label for label in left if label not in result)
        z, w = (r.pair(x.z).map(functools.partial(_arranged, r, x.labels, labels, sizes)) for x in operands)
        summed = tuple(range(len(result), len(labels)))
        return multiply(z, w).map(lambda part: r.term("reduce", part, combine="add", axes=summed))
    return multiply(r.pair(z), r.pair(w), functools.partial(_real_product, r, subscripts, sizes))


def _in_one_product(
    r: Splitter, large: _Operand, small: _Operand, run: str, result: str, sizes: dict[str, Size]
) -> Split:
    """`large` is contiguous along `run`, which its parts make twice as long. Those of `small` lengthen its own axis."""
    own = next((label for label in reversed(result) if label not in large.labels), None) or unused_label(sizes)
    assert own is not None
    single = {own: 1} | sizes
    double = single | {run: 2 * single[run], own: 2 * single[own]}

    def widened(z: Split, labels: str, last: str) -> tuple[Term, str]:
        moved = labels.replace(last, "") + last
        x = Term(r, r.interleaved(z))
        x = _arranged(r, labels + ".", moved + ".", dict(zip(labels, r.shape_of(x))) | {last: single[last], ".": 2}, x)
        return r.term("reshape", x, shape=(*r.shape_of(x)[:-2], double[last])), moved

    def contracted(parts: Pair, labels: str, made: str) -> Term:
        (x, first), (y, second) = widened(large.z, large.labels, run), widened(parts, labels, own)
        return r.term("contract", x, r.term("stored", y), subscripts=f"{first},{second}->{made}")

    def in_order(x: Term, labels: str) -> Term:
        extra = "." * (len(r.shape_of(x)) - len(labels))
        x = r.term(
            "transpose", x, permutation=tuple(map((labels + extra).index, result + own * (own not in result) + extra))
        )
        return r.term("reshape", x, shape=(*map(sizes.__getitem__, result), *[2] * len(extra)))

    (c, d), kept = r.pair(small.z), result.replace(own, "").replace(run, "")
    if run in result:
        # Each of the four products of parts is an element of the result.
        made = kept + own + run
        products = contracted(Pair(c, d), small.labels, made)
        shape = (*map(single.__getitem__, kept + own), 2, single[run], 2)
        order = (*range(len(kept) + 1), len(kept) + 2, len(kept) + 1, len(kept) + 3)
        products = r.term("transpose", r.term("reshape", products, shape=shape), permutation=order)
        (ac, ad), (bc, bd) = (r.pair(Interleaved(x.value)) for x in r.pair(Interleaved(products.value)))
        return Pair(ac - bd, ad + bc).map(lambda part: in_order(part, made))
    # A row [a, b] times the block [[c, d], [-d, c]] is the product, interleaved.
    columns = Pair(widened(Pair(c, -d), small.labels, run)[0], widened(Pair(d, c), small.labels, run)[0])
    products = contracted(columns, small.labels.replace(run, "") + run, kept + own)
    products = r.term("reshape", products, shape=(*map(single.__getitem__, kept + own), 2))
    return Interleaved(in_order(products, kept + own).value)


def _real_product(r: Splitter, subscripts: str, sizes: dict[str, Size], x: Term, y: Term) -> Term:
    """A real array has imaginary parts of 0. Their product need only show the other operand's infinities and NaNs."""
    left, right, result = split_subscripts(subscripts)
    for zeros, other, labels in ((x, y, right), (y, x, left)):
        if r.constant_of(zeros.value) == 0:
            summed = tuple(axis for axis, label in enumerate(labels) if label not in result)
            total = r.term("reduce", other * 0, combine="add", axes=summed)
            return _arranged(r, "".join(label for label in labels if label in result), result, sizes, total)
    return r.term("contract", x, y, subscripts=subscripts)


def _arranged(r: Splitter, labels: str, wanted: str, sizes: dict[str, Size], x: Term) -> Term:
    """`x` with the `wanted` axes, repeated along those that it lacks."""
    x = r.term("transpose", x, permutation=tuple(labels.index(label) for label in wanted if label in labels))
    added = [axis for axis, label in enumerate(wanted) if label not in labels]
    return r.spread(x, tuple(map(sizes.__getitem__, wanted)), added)
