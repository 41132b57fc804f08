"""Products. Axes with one label are aligned, and zeros fill the empty places of every operand, so no NaN meets one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, is_sequence
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy import einsum
from fusile.frontend.numpy.common import axis_index, axis_tuple
from fusile.frontend.numpy.contractions import Labels
from fusile.frontend.numpy.masks.alignment import common_extent, conformed
from fusile.frontend.numpy.masks.mask import Extent
from fusile.frontend.numpy.masks.reductions import reduced
from fusile.frontend.numpy.masks.selection import filled, parts, rule, selected


def _contract(
    multiply: Callable[..., Tracer],
    operands: Sequence[Tracer],
    labels: Sequence[Labels],
    result: Labels,
    out: Any = None,
    sums_stretch: bool = False,
) -> Tracer:
    met: dict[Any, list[Extent]] = {}
    for x, names in zip(operands, labels):
        for label, extent in zip(names, parts(x)[1]):
            met.setdefault(label, []).append(extent)
    stretches = {label: sums_stretch or label in result for label in met}
    common = {label: common_extent(extents, stretches[label]) for label, extents in met.items()}
    fulls = []
    for x, names in zip(operands, labels):
        full, own = parts(x)
        for axis, label in enumerate(names):
            full = conformed(full, axis, own[axis], common[label], stretches[label])
        # An axis of size 1 that is stretched has no empty places of its own.
        extents = [1 if size == 1 == extent else common[n] for n, size, extent in zip(names, full.sizes, own)]
        fulls.append(filled(selected(full, extents), 0))
    return reduced(multiply(*fulls), [common[label] for label in result], (), out)


@rule("matmul linalg.matmul")
def _matmul(plain: Implementation, x1: Any, x2: Any, /, out: Any = None, **keywords: Any) -> Tracer:
    a, b = as_tracer(x1), as_tracer(x2)
    left, right = "ik" if a.ndim > 1 else "k", "kj" if b.ndim > 1 else "k"
    batches = [range(len(left) - a.ndim, 0), range(len(right) - b.ndim, 0)]
    labels, result = [[*batches[0], *left], [*batches[1], *right]], [*max(batches, key=len), *left[:-1], *right[1:]]
    out = out[0] if type(out) is tuple else out
    return _contract(lambda *fulls: plain(*fulls, **keywords), [a, b], labels, result, out)


def _summed_over(multiply: Any, a: Tracer, first: Sequence[int], b: Tracer, second: Sequence[int], out: Any) -> Tracer:
    left = list(range(a.ndim))
    right = [first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)]
    return _contract(multiply, [a, b], [left, right], [label for label in left + right if label not in first], out)


@rule("dot")
def _dot(plain: Implementation, a: Any, b: Any, out: Any = None) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    first, second = ([a.ndim - 1], [max(b.ndim - 2, 0)]) if a.ndim and b.ndim else ([], [])
    return _summed_over(plain, a, first, b, second, out)


@rule("inner")
def _inner(plain: Implementation, a: Any, b: Any, /) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    first, second = ([a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else ([], [])
    return _summed_over(plain, a, first, b, second, None)


@rule("vdot")
def _vdot(plain: Implementation, a: Any, b: Any, /) -> Tracer:
    return _summed_over(plain, as_tracer(a).ravel(), [0], as_tracer(b).ravel(), [0], None)


@rule("tensordot linalg.tensordot")
def _tensordot(plain: Implementation, a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    first, second = axes if is_sequence(axes) else (range(-axes, 0), range(axes))
    first, second = axis_tuple(first, a.ndim), axis_tuple(second, b.ndim)
    return _summed_over(lambda *fulls: plain(*fulls, axes), a, first, b, second, None)


@rule("vecdot linalg.vecdot")
def _vecdot(plain: Implementation, x1: Any, x2: Any, /, out: Any = None, *, axis: Any = -1, dtype: Any = None) -> Any:
    operands = [as_tracer(x1), as_tracer(x2)]
    labels: list[list[Any]] = [list(range(1 - x.ndim, 0)) for x in operands]
    result = list(range(1 - max(x.ndim for x in operands), 0))
    for x, names in zip(operands, labels):
        names.insert(axis_index(axis, x.ndim), "k")
    return _contract(lambda *fulls: plain(*fulls, axis=axis, dtype=dtype), operands, labels, result, out)


@rule("einsum")
def _einsum(plain: Implementation, *operands: Any, out: Any = None, **keywords: Any) -> Tracer:
    subscripts, *given = operands if isinstance(operands[0], str) else einsum.from_sublists(operands)
    arrays = [as_tracer(item) for item in given]
    labels, result = einsum.parse(subscripts, [x.ndim for x in arrays])
    return _contract(lambda *fulls: plain(subscripts, *fulls, **keywords), arrays, labels, result, out, True)
