"""Products of vectors, matrices and tensors. Each is a matter of labelling axes for `contract`."""

from __future__ import annotations

import operator
import string
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT32, DType
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, is_sequence
from fusile.frontend.arrays.dispatch import implements
from fusile.frontend.numpy.common import (
    axis_tuple,
    conjugated,
    deliver,
    destination,
    np_,
    order_for,
    order_letter,
    result_dtype,
    working,
)
from fusile.frontend.numpy.matrices import eye
from fusile.frontend.numpy.ufuncs import loop_dtypes
from fusile.frontend.trace import current, fail

Labels = Sequence[Hashable]

_MANY_LABELS = 32
"""A contraction names its axes by letters, and passes need some to spare. Past this many, most axes have size 1."""


@dataclass
class Term:
    """A value with a distinct label for each axis."""

    value: ir.Value
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, Size]:
        return dict(zip(self.labels, values.shape_of(self.value)))

    def summed_to(self, needed: Labels) -> Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        value = values.op("reduce", self.value, combine="add", axes=axes)
        return Term(value, [label for label in self.labels if label in needed])

    def squeezed(self) -> Term:
        sizes = {label: size for label, size in self.sizes.items() if size != 1}
        return Term(values.reshape(self.value, tuple(sizes.values())), list(sizes))

    def untransposed(self) -> Term:
        """The labels can say what a transpose does. The derivative of a product is then laid out as its array is."""
        op = current().producer(self.value)
        if op is None or op.name != "transpose":
            return self
        labels = dict(zip(op.attributes["permutation"], self.labels))
        return Term(op.operands[0], [labels[axis] for axis in range(len(labels))])

    def arranged(self, sizes: dict[Hashable, Size]) -> ir.Value:
        """The value with its axes in the order of `sizes`, and repeated along those that it lacks."""
        own = [label for label in sizes if label in self.labels]
        value = values.transpose(self.value, map(self.labels.index, own))
        return values.spread(value, tuple(sizes.values()), tuple(map(list(sizes).index, own)))


def terms_of(operands: Sequence[Tracer], labels: Sequence[Labels], dtype: DType) -> tuple[list[Term], dict[Any, Size]]:
    """The operands, ready to contract, and each label's size. An axis of size 1 that broadcasts is dropped."""
    sizes: dict[Hashable, Size] = {}
    for x, names in zip(operands, labels):
        for label, size in zip(names, x.sizes):
            try:
                (sizes[label],) = values.common_shape((sizes.get(label, 1),), (size,))
            except ValueError:
                raise mismatch(operands) from None
    # Bools are counted, and a count of floats that is positive stays so however it rounds.
    wide = FLOAT32 if dtype == BOOL else working(dtype)
    terms = []
    for x, names in zip(operands, labels):
        kept = [label for label, size in zip(names, x.sizes) if values.spans(size, sizes[label])]
        value = values.cast(values.cast(x.load(), dtype), wide)
        value = values.restate(value, tuple(sizes[label] if label in kept else 1 for label in names))
        terms.append(Term(values.reshape(value, tuple(sizes[label] for label in kept)), kept))
    return terms, sizes


def multiply_terms(left: Term, right: Term, needed: Labels) -> Term:
    """The product of two terms, summed over the labels that are not `needed`. The others keep that order."""
    left, right = left.summed_to([*needed, *right.labels]), right.summed_to([*needed, *left.labels])
    sizes = left.sizes | right.sizes
    kept = [label for label in needed if label in sizes]
    if len(kept) == len(sizes):
        ordered = {label: sizes[label] for label in kept}
        return Term(values.op("multiply", left.arranged(ordered), right.arranged(ordered)), kept)
    if len(sizes) > _MANY_LABELS and 1 in sizes.values():
        product = multiply_terms(left.squeezed(), right.squeezed(), kept)
        return Term(values.reshape(product.value, tuple(sizes[label] for label in kept)), kept)
    if len(sizes) > len(string.ascii_letters):
        cause = f"A product has {len(sizes)} axes whose size is not 1, and the limit is {len(string.ascii_letters)}."
        raise fail(cause, "merge axes with reshape.")
    left, right = left.untransposed(), right.untransposed()
    letters = dict(zip(sizes, string.ascii_letters))
    subscripts = "{},{}->{}".format(
        *("".join(map(letters.__getitem__, part)) for part in (left.labels, right.labels, kept))
    )
    return Term(values.op("contract", left.value, right.value, subscripts=subscripts), kept)


def mismatch(operands: Sequence[Tracer]) -> Exception:
    shapes = " and ".join(values.show(x.sizes) for x in operands)
    fix = "axes that are multiplied together must have equal sizes. Check for a missing transpose."
    return fail(f"shapes {shapes} are not aligned", fix, ValueError)


def _contract(a: Tracer, left: Labels, b: Tracer, right: Labels, result: Labels, dtype: DType) -> Tracer:
    """Axes that are summed over must match exactly. The others broadcast."""
    for label in left:
        if label not in result and not current().equal(a.sizes[left.index(label)], b.sizes[right.index(label)]):
            raise mismatch([a, b])
    (first, second), _ = terms_of([a, b], [left, right], dtype)
    return Tracer.new(values.cast(multiply_terms(first, second, result).value, dtype), scalar=True)


def _generalized(
    ufunc: np.ufunc,
    a: Tracer,
    left: str,
    b: Tracer,
    right: str,
    /,
    out: Any = None,
    *,
    casting: str = "same_kind",
    order: str | None = "K",
    dtype: Any = None,
    subok: bool = True,
) -> Tracer:
    """A ufunc that sums its operands' last axes, `left` and `right`, over `k`, and broadcasts the axes before them."""
    if a.ndim < len(left) or b.ndim < len(right):
        raise ValueError(f"{ufunc.__name__}: an input operand does not have enough dimensions")
    target = None if out is None or out is ... else destination(out)
    signature = None if dtype is None else (None, None, as_dtype(dtype))
    *_, dtype = loop_dtypes(ufunc, [a, b], [target], casting, signature)
    batches = [range(len(left) - a.ndim, 0), range(len(right) - b.ndim, 0)]
    labels = [*max(batches, key=len), *(left + right).replace("k", "")]
    result = _contract(a, [*batches[0], *left], b, [*batches[1], *right], labels, dtype)
    if target is None:
        letter = order_letter(order, "K", [a, b])
        return Tracer.new(result.load(), order_for(letter, result.ndim, []), scalar=out is not ...)
    return deliver(result, target)


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /, *out: Any, **keywords: Any) -> Tracer:
    a, b = as_tracer(x1), as_tracer(x2)
    return _generalized(np.matmul, a, "ik" if a.ndim > 1 else "k", b, "kj" if b.ndim > 1 else "k", *out, **keywords)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *out: Any, axis: Any = -1, keepdims: bool = False, **keywords: Any) -> Tracer:
    a, b = (np_.moveaxis(x, axis, -1) if x.ndim else x for x in (conjugated(as_tracer(x1)), as_tracer(x2)))
    if keepdims:
        target = out[0] if out else keywords.pop("out", None)
        return deliver(np_.expand_dims(_generalized(np.vecdot, a, "k", b, "k", **keywords), axis), target, "same_kind")
    return _generalized(np.vecdot, a, "k", b, "k", *out, **keywords)


@implements("matvec")
def matvec(x1: Any, x2: Any, /, *out: Any, **keywords: Any) -> Tracer:
    return _generalized(np.matvec, as_tracer(x1), "ik", as_tracer(x2), "k", *out, **keywords)


@implements("vecmat")
def vecmat(x1: Any, x2: Any, /, *out: Any, **keywords: Any) -> Tracer:
    return _generalized(np.vecmat, conjugated(as_tracer(x1)), "k", as_tracer(x2), "kj", *out, **keywords)


def _summed_over(a: Tracer, first: Sequence[int], b: Tracer, second: Sequence[int]) -> Tracer:
    left = list(range(a.ndim))
    right = [first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)]
    result = [label for label in left + right if label not in first]
    return _contract(a, left, b, right, result, result_dtype(np.dot, np.ones(1, a.dtype), np.ones(1, b.dtype)))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    first, second = axes if is_sequence(axes) else (range(-axes, 0), range(axes))
    first, second = axis_tuple(first, a.ndim), axis_tuple(second, b.ndim)
    if len(first) != len(second):
        raise ValueError("shape-mismatch for sum")
    return Tracer.new(_summed_over(a, first, b, second).load())


@implements(np.dot, method="dot")
def dot(a: Any, b: Any, out: Any = None) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    first, second = ([a.ndim - 1], [max(b.ndim - 2, 0)]) if a.ndim and b.ndim else ([], [])
    result = _summed_over(a, first, b, second)
    if out is not None and destination(out).dtype != result.dtype:
        raise ValueError(f"output array is not acceptable (its dtype must be {result.dtype})")
    return deliver(result, out)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    return _summed_over(a, [a.ndim - 1], b, [b.ndim - 1]) if a.ndim and b.ndim else dot(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Tracer:
    return dot(conjugated(as_tracer(a)).ravel(), as_tracer(b).ravel())


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Tracer:
    return np_.multiply(as_tracer(a).ravel()[:, None], as_tracer(b).ravel(), out=out)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Tracer:
    a, b = as_tracer(x1), as_tracer(x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError("Input arrays must be one-dimensional")
    return outer(a, b)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Tracer:
    x, n = as_tracer(a), operator.index(n)
    if x.ndim < 2 or not current().equal(*x.sizes[-2:]):
        raise fail("Last 2 dimensions of the array must be square", "pass a square matrix.", np.linalg.LinAlgError)
    if n < 0:
        x, n = np_.linalg.inv(x), -n
    if n < 2:
        return x if n else np_.broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape).copy()
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


@implements(np.kron)
def kron(a: Any, b: Any) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    if not (a.ndim and b.ndim):
        return a * b
    rank = max(a.ndim, b.ndim)
    a, b = a[(None,) * (rank - a.ndim)], b[(None,) * (rank - b.ndim)]
    blocks = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return Tracer.new(values.reshape(blocks.load(), tuple(m * n for m, n in zip(a.sizes, b.sizes))))
