"""The complex ops that combine many elements, in terms of real ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import REDUCIBLE, identity
from fusile.dialects.sizes import Size, product
from fusile.passes.complex.arithmetic import ARITHMETIC, Pair, has_nan, is_nan, multiply, where
from fusile.passes.complex.forms import Splitter
from fusile.passes.complex.functions import FUNCTIONS
from fusile.passes.decompose.chunks import replaced, span
from fusile.passes.terms import Term, f

FORMULAS = ARITHMETIC | FUNCTIONS
_BYTE = np.dtype(np.uint8)
_CHUNK = 64
"""Elements. A scan launches kernels on each turn, so a long axis is cut into chunks, which share their turns."""


def reduce(r: Splitter, z: Pair, combine: str, axes: tuple[int, ...]) -> Pair:
    if combine == "add":
        return z.map(lambda part: r.term("reduce", part, combine=combine, axes=axes))
    shape = r.shape_of(z.real)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    merged = (*(shape[axis] for axis in kept), product(shape[axis] for axis in axes))
    z = z.map(lambda part: r.term("reshape", r.term("transpose", part, permutation=(*kept, *axes)), shape=merged))
    if combine == "multiply":
        return _product(r, z)
    # Of one element among neutral ones, each part is the extremum of its own.
    axis, neutral = len(kept), identity(combine, z.real.dtype)
    is_best = f.equal(r.positions(merged, axis), r.spread(argreduce(r, z, combine, axis), merged, [axis]))
    return z.map(lambda part: r.term("reduce", f.where(is_best, part, neutral), combine=combine, axes=(axis,)))


def _product(r: Splitter, z: Pair) -> Pair:
    """Along the last axis. Each round multiplies one half by the other."""
    *outer, length = r.shape_of(z.real)

    def cut(z: Pair, start: int, count: int) -> Pair:
        return z.map(lambda part: _span(r, part, len(outer), start, count))

    one = Pair(*(r.term("constant", value=z.real.dtype.type(part), shape=tuple(outer)) for part in (1, 0)))
    result = one
    if not isinstance(length, int):
        rows = _product(r, Pair(_in_chunks(r, z.real, len(outer), 1), _in_chunks(r, z.imag, len(outer), 0)))
        return Pair(*_scan(r, one, [_to_front(r, x, len(outer)) for x in rows], lambda a, *b: multiply(a, Pair(*b))))
    while length:
        length, is_odd = divmod(length, 2)
        if is_odd:
            result = multiply(result, cut(z, 2 * length, 1).map(lambda x: r.term("reshape", x, shape=tuple(outer))))
        z = multiply(cut(z, 0, length), cut(z, length, length))
    return result


def argreduce(r: Splitter, z: Pair, combine: str, axis: int) -> Term:
    """The real parts decide, and then the imaginary. `fmax` and `fmin` pass over a NaN, and the others find it."""
    shape, lacks_order = r.shape_of(z.real), has_nan(z)

    def best(key: Term) -> Term:
        found = r.term("reduce", f.where(lacks_order, np.nan, key), combine=combine, axes=(axis,))
        return r.spread(found, shape, [axis])

    leads = f.equal(z.real, best(z.real))
    wins = leads & f.equal(z.imag, best(f.where(leads, z.imag, identity(combine, z.real.dtype))))
    wins = wins if combine in ("fmax", "fmin") else wins | lacks_order
    return r.term("argreduce", r.term("cast", wins, dtype=_BYTE), combine="maximum", axis=axis)


def cumulate(r: Splitter, z: Pair, combine: str, axis: int) -> Pair:
    if combine in ("add", "subtract"):
        return z.map(lambda part: r.term("cumulate", part, combine=combine, axis=axis))
    shape = r.shape_of(z.real)
    length, lanes = r.typical(shape[axis]), r.typical(product(shape[:axis] + shape[axis + 1 :]))
    if combine not in REDUCIBLE or length < 4 * _CHUNK or lanes >= _CHUNK:
        return _cumulate_by_rows(r, z, combine, axis)
    # The chunks go side by side. Then each is combined with the total of those before it.
    within = _cumulate_by_rows(r, z.map(lambda part: _in_chunks(r, part, axis, 0)), combine, axis + 1)
    chunked = r.shape_of(within.real)
    totals = _cumulate_by_rows(r, within.map(lambda x: _span(r, x, axis + 1, _CHUNK - 1, 1)), combine, axis)

    def earlier(part: Term) -> Term:
        shifted = _span(r, r.term("concatenate", _span(r, part, axis, 0, 1), part, axis=axis), axis, 0, chunked[axis])
        return r.term("broadcast", shifted, shape=chunked, axes=tuple(range(len(chunked))))

    whole = where(f.equal(r.positions(chunked, axis), 0), within, FORMULAS[combine](totals.map(earlier), within))
    padded = replaced(shape, axis, chunked[axis] * _CHUNK)
    return whole.map(lambda part: _span(r, r.term("reshape", part, shape=padded), axis, 0, shape[axis]))


def _cumulate_by_rows(r: Splitter, z: Pair, combine: str, axis: int) -> Pair:
    rows = z.map(lambda part: _to_front(r, part, axis))
    shape = r.shape_of(rows.real)

    def turn(last: Pair, real: Term, imag: Term, position: Term) -> list[Term]:
        row = Pair(real, imag)
        return [*where(f.equal(position, 0), row, FORMULAS[combine](last, row))] * 2

    unused = r.term("constant", value=z.real.dtype.type(0), shape=shape[1:])
    order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
    stacked = Pair(*_scan(r, Pair(unused, unused), [*rows, r.positions(shape, 0)], turn)[2:])
    return stacked.map(lambda part: r.term("transpose", part, permutation=order))


def scatter(r: Splitter, base: Pair, updates: Pair, *indices: Term, axes: tuple[int, ...], combine: str) -> Pair:
    """For a `combine` that mixes the parts, one update at a time."""
    shape = r.shape_of(indices[0])
    rows = [r.term("reshape", x, shape=(product(shape), *r.shape_of(x)[len(shape) :])) for x in (*updates, *indices)]

    def turn(table: Pair, real: Term, imag: Term, *at: Term) -> list[Term]:
        combined = FORMULAS[combine](table.map(lambda part: r.term("gather", part, *at, axes=axes)), Pair(real, imag))
        return [r.term("scatter", *parts, *at, axes=axes, combine="replace") for parts in zip(table, combined)]

    return Pair(*_scan(r, base, rows, turn))


def argsort(r: Splitter, z: Pair, axis: int) -> Term:
    """Stable sorts from the least key to the chief. NumPy ranks a number with a NaN first by which parts are NaN."""
    shape = r.shape_of(z.real)
    real_is_nan, imag_is_nan = (r.term("cast", is_nan(part), dtype=_BYTE) for part in z)

    def permuted(x: Term, order: Term) -> Term:
        indices = (order if k == axis else r.positions(shape, k) for k in range(len(shape)))
        return r.term("gather", x, *indices, axes=tuple(range(len(shape))))

    order = r.term("argsort", z.imag, axis=axis)
    for key in (z.real, 2 * real_is_nan + imag_is_nan):
        order = permuted(order, r.term("argsort", permuted(key, order), axis=axis))
    return order


def _span(r: Splitter, x: Term, axis: int, start: Size, length: Size) -> Term:
    return Term(r, span(r, x.value, axis, start, length))


def _in_chunks(r: Splitter, x: Term, axis: int, filler: float) -> Term:
    """With `axis` as two: which chunk, and where in it. There is always at least one."""
    shape = r.shape_of(x)
    count = shape[axis] // _CHUNK + 1
    base = r.term("constant", value=x.dtype.type(filler), shape=replaced(shape, axis, count * _CHUNK))
    x = r.term("update_slice", base, x, starts=(0,) * len(shape), steps=(1,) * len(shape))
    return r.term("reshape", x, shape=(*shape[:axis], count, _CHUNK, *shape[axis + 1 :]))


def _to_front(r: Splitter, x: Term, axis: int) -> Term:
    return r.term("transpose", x, permutation=(axis, *(k for k in range(len(r.shape_of(x))) if k != axis)))


def _scan(r: Splitter, first: Pair, rows: Sequence[Term], turn: Callable[..., Sequence[Term]]) -> list[Term]:
    """`turn` takes the carry and an item of each of `rows`. It gives the next carry's parts, then any to stack."""
    carries, arrays = [x.value for x in first], [x.value for x in rows]

    def fill(*parameters: ir.Value) -> list[ir.Value]:
        real, imag, *items = (Term(r, parameter) for parameter in parameters)
        return [x.value for x in turn(Pair(real, imag), *items)]

    body = r.body([*map(r.type_of, carries), *r.row_types(arrays)], fill, "loop", repeats=True)
    return [Term(r, result) for result in r.scan(r.shape_of(rows[0])[0], carries, arrays, body)]


FOLDS: dict[str, Callable[..., Pair | Term]] = {
    fold.__name__: fold for fold in (reduce, argreduce, cumulate, scatter, argsort)
}
