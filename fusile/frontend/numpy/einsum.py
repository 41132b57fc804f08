"""`einsum`, as a sequence of two-operand contractions in the order that costs least."""

from __future__ import annotations

import itertools
import operator
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.dialects.sizes import Size
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import (
    converted,
    deliver,
    destination,
    np_,
    order_for,
    order_letter,
    result_dtype,
    working,
)
from fusile.frontend.numpy.contractions import Labels, Term, mismatch, multiply_terms, terms_of
from fusile.frontend.numpy.matrices import diagonal_view
from fusile.frontend.trace import current, fail

_EXHAUSTIVE = 5
"""Up to this many operands, trying every order is quick."""


@implements(np.einsum)
def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: str = "K", casting: str = "safe"
) -> Tracer:
    """The order of contraction is always chosen here, so `optimize` has nothing left to ask for."""
    if not operands:
        raise ValueError("einsum needs subscripts and at least one operand")
    subscripts, *given = operands if isinstance(operands[0], str) else from_sublists(operands)
    arrays = [as_tracer(item) for item in given]
    is_plain = out is None and dtype is None
    if out is not None and dtype is None:
        dtype = np.result_type(destination(out).dtype, *(x.dtype for x in arrays))
    # NumPy also rejects malformed subscripts here.
    dtype = result_dtype(np.einsum, subscripts, *arrays, dtype=dtype, casting=casting)
    inputs, output = parse(subscripts, [x.ndim for x in arrays])
    letter = order_letter(order, "K", arrays)
    for number, labels in enumerate(inputs):
        arrays[number], inputs[number] = _without_repeats(arrays[number], labels)
    if len(arrays) == 1 and len(inputs[0]) == len(output) and is_plain and output:
        return arrays[0].transpose([inputs[0].index(label) for label in output])

    terms, sizes = terms_of(arrays, inputs, dtype)
    for step in _path(terms, output, sizes):
        first, *others = [terms[number] for number in sorted(step)]
        terms = [term for number, term in enumerate(terms) if number not in step]
        while others:
            second, *others = others
            needed = dict.fromkeys([*output, *(label for term in terms + others for label in term.labels)])
            first = multiply_terms(first, second, list(needed))
        terms.append(first)
    value = terms[0].summed_to(output).arranged({label: sizes[label] for label in output})
    return deliver(Tracer.new(values.cast(value, dtype), order_for(letter, len(output), []), scalar=True), out, casting)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Tracer:
    factors = [as_tracer(item) for item in arrays]
    if len(factors) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(factors) == 2:
        return factors[0].dot(factors[1], out)
    if any(x.ndim != 2 for x in factors[1:-1]) or any(x.ndim not in (1, 2) for x in factors):
        raise fail(
            "Each array must be two-dimensional.", "only the first and last may be vectors.", np.linalg.LinAlgError
        )
    if not all(current().equal(a.sizes[-1], b.sizes[0]) for a, b in itertools.pairwise(factors)):
        raise mismatch(factors)
    labels = [[number, number + 1] for number in range(len(factors))]
    # A vector at either end has only the label that it shares.
    labels[0], labels[-1] = labels[0][-factors[0].ndim :], labels[-1][: factors[-1].ndim]
    # `dot` takes bfloat16, which `einsum` does not.
    dtype = result_dtype(lambda *arrays: np.linalg.multi_dot(arrays), *factors)
    wide = [converted(x, working(dtype)) for x in factors]
    return deliver(converted(einsum(*itertools.chain(*zip(wide, labels))), dtype), out)


def from_sublists(operands: Sequence[Any]) -> list[Any]:
    letters = string.ascii_uppercase + string.ascii_lowercase

    def spell(sublist: Any) -> str:
        if not all(item is ... or 0 <= operator.index(item) < len(letters) for item in sublist):
            raise ValueError(f"subscript is not within the valid range [0, {len(letters)})")
        return "".join("..." if item is ... else letters[item] for item in sublist)

    paired = len(operands) // 2 * 2
    output = "->" + spell(operands[-1]) if paired < len(operands) else ""
    return [",".join(map(spell, operands[1:paired:2])) + output, *operands[:paired:2]]


def parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """Each axis's label. The axes of an ellipsis are labelled by negative numbers, so that they align at the end."""
    parts, arrow, result = subscripts.replace(" ", "").partition("->")

    def labels(text: str, hidden: int) -> Labels:
        before, dots, after = text.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    texts = parts.split(",")
    counts = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks)]
    if not arrow:
        once = [letter for letter, count in Counter(parts).items() if count == 1 and letter.isalpha()]
        result = "..." + "".join(sorted(once))
    return list(map(labels, texts, counts)), labels(result, max(counts))


def _without_repeats(x: Tracer, labels: Labels) -> tuple[Tracer, Labels]:
    """Take the diagonal for each label that repeats."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            if not current().equal(x.sizes[first], x.sizes[second]):
                raise ValueError(f"dimensions in operand for collapsing index {label!r} don't match")
            diagonal = np_.moveaxis(diagonal_view(x, 0, first, second), -1, first)
            return _without_repeats(diagonal, [*labels[:second], *labels[second + 1 :]])
    return x, labels


def _path(terms: Sequence[Term], output: Labels, sizes: dict[Any, Size]) -> list[tuple[int, ...]]:
    """The terms to multiply at each step. They are removed, and their product goes at the end."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    numbers = {label: number for number, label in enumerate(sizes)}
    arguments: list[Any] = []
    for term in terms:
        shape = [max(current().hint(sizes[label]), 1) for label in term.labels]
        arguments += [np.broadcast_to(False, shape), [numbers[label] for label in term.labels]]
    search = "optimal" if len(terms) <= _EXHAUSTIVE else "greedy"
    # Without a memory limit NumPy refuses any intermediate that is larger than the operands.
    path, _ = np.einsum_path(*arguments, [numbers[label] for label in output], optimize=(search, 2**62))
    return path[1:]
