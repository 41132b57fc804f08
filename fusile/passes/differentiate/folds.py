"""The reductions, cumulations and scatters that are not sums."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.control import Body
from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import product
from fusile.dialects.types import TensorType
from fusile.passes.differentiate.writer import Values, Writer

_EXTREMA = {"maximum": "maximum", "minimum": "minimum", "fmax": "maximum", "fmin": "minimum"}


def weights(w: Writer, op: Op, x: ir.Value) -> ir.Value:
    """The slope of a reduction along each element of its operand."""
    shape, combine, axes = w.type_of(x).shape, op.attributes["combine"], sorted(op.attributes["axes"])
    if len(axes) == 1:
        return _weights_along(w, x, combine, axes[0])
    order = [axis for axis in range(len(shape)) if axis not in axes] + axes
    rows = w.reshape(w.transpose(x, order), (*op.type.shape, product(shape[axis] for axis in axes)))
    found = _weights_along(w, rows, combine, len(op.type.shape))
    return w.untranspose(w.reshape(found, tuple(shape[axis] for axis in order)), order)


def _weights_along(w: Writer, x: ir.Value, combine: str, axis: int) -> ir.Value:
    like = w.type_of(x)
    if combine == "multiply":
        # The product of the others. Dividing the whole product by an element would fail at a zero.
        x = w.widened(x)
        return w.op("scale", _product_before(w, x, axis), w.flip(_product_before(w, w.flip(x, axis), axis), axis))
    if combine != _EXTREMA[combine]:
        x = w.op("where", w.op("equal", x, x), x, w.full(identity(_EXTREMA[combine], like.dtype), like))
    first = w.op("argreduce", x, combine=_EXTREMA[combine], axis=axis)
    others = (other for other in range(len(like.shape)) if other != axis)
    return w.op("equal", w.positions(like.shape, axis), w.spread(first, like.shape, others))


def _product_before(w: Writer, x: ir.Value, axis: int) -> ir.Value:
    shape, dtype = w.type_of(x)
    one = w.full(1, TensorType((*shape[:axis], 1, *shape[axis + 1 :]), dtype))
    shifted = w.along(w.op("concatenate", one, x, axis=axis), axis, 0, shape[axis])
    return w.op("cumulate", shifted, combine="multiply", axis=axis)


def as_scan(w: Writer, op: Op) -> Body:
    """A function of the op's operands that does what it does, one application of `combine` a turn."""
    restate = _cumulate if op.name == "cumulate" else _scatter
    return w.b.body(list(map(type_of, op.operands)), lambda *operands: [restate(w, op, *operands)])


def _cumulate(w: Writer, op: Op, x: ir.Value) -> ir.Value:
    axis = op.attributes["axis"]
    order = [axis, *(other for other in range(len(op.type.shape)) if other != axis)]
    rows = w.transpose(x, order)
    (length, *rest), dtype = w.type_of(rows)

    def turn(total: ir.Value, row: ir.Value, number: ir.Value) -> Values:
        is_first = w.spread(w.op("equal", number, w.full(0, w.type_of(number))), tuple(rest), ())
        return [w.op("where", is_first, row, w.op(op.attributes["combine"], total, row))] * 2

    given = [w.full(1, TensorType(tuple(rest), dtype)), rows, w.op("iota", shape=(length,))]
    return w.untranspose(w.b.scan(length, given[:1], given[1:], w.body(given, turn, "loop", rows=2))[1], order)


def _scatter(w: Writer, op: Op, base: ir.Value, *writes: ir.Value) -> ir.Value:
    index, axes = w.type_of(writes[1]), op.attributes["axes"]
    rows = [w.reshape(x, (index.size, *w.type_of(x).shape[len(index.shape) :])) for x in writes]

    def turn(table: ir.Value, update: ir.Value, *at: ir.Value) -> Values:
        combined = w.op(op.attributes["combine"], w.op("gather", table, *at, axes=axes), update)
        return [w.op("scatter", table, combined, *at, axes=axes, combine="replace")]

    return w.b.scan(index.size, [base], rows, w.body([base, *rows], turn, "loop", rows=len(rows)))[0]
