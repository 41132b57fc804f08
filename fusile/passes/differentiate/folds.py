"""The reductions, cumulations and scatters that are not sums."""

from __future__ import annotations

from mlir import ir

from fusile.dialects.control import Body
from fusile.dialects.elementwise import identity
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import product
from fusile.dialects.types import TensorType
from fusile.passes.differentiate.slopes import SLOPES, times_slope
from fusile.passes.differentiate.writer import Values, Writer, replaced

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
    return w.op("cumulate", _shifted(w, x, axis, 1), combine="multiply", axis=axis)


def _shifted(w: Writer, x: ir.Value, axis: int, first: float) -> ir.Value:
    shape, dtype = w.type_of(x)
    start = w.full(first, TensorType(replaced(shape, axis, 1), dtype))
    return w.along(w.op("concatenate", start, x, axis=axis), axis, 0, shape[axis])


def push_cumulate(w: Writer, op: Op, x: ir.Value, y: ir.Value, tangent: ir.Value) -> ir.Value:
    """The tangent of `y`, the cumulation of `x`."""
    carried, own = _step_slopes(w, op, x, y)
    found = _recur(w, carried, w.scaled(w.widened(tangent), own), op.attributes["axis"])
    return w.cast(found, op.type.dtype)


def pull_cumulate(w: Writer, op: Op, x: ir.Value, y: ir.Value, g: ir.Value) -> ir.Value:
    """The cotangent of `x`, given that of its cumulation `y`."""
    (carried, own), axis = _step_slopes(w, op, x, y), op.attributes["axis"]
    following = w.flip(_shifted(w, w.flip(carried, axis), axis, 0), axis)
    return w.scaled(_recur(w, following, w.widened(g), axis, reverse=True), own)


def _step_slopes(w: Writer, op: Op, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The slope of each element of `y` along the one before it, and along its own element of `x`."""
    combine, axis, x, y = op.attributes["combine"], op.attributes["axis"], w.widened(x), w.widened(y)
    zero, one, operands = w.full(0, w.type_of(x)), w.full(1, w.type_of(x)), [_shifted(w, y, axis, 1), x]
    carried, own = (
        times_slope(w, one, combine, n, operands, y) if n < len(SLOPES.get(combine, ())) else zero for n in range(2)
    )
    positions = w.positions(op.type.shape, axis)
    is_first = w.op("equal", positions, w.full(0, w.type_of(positions)))
    return w.op("where", is_first, zero, carried), w.op("where", is_first, one, own)


def _recur(w: Writer, factors: ir.Value, terms: ir.Value, axis: int, reverse: bool = False) -> ir.Value:
    """Along an axis, each element is the one before times its factor, plus its term."""
    order = [axis, *(other for other in range(len(w.type_of(terms).shape)) if other != axis)]
    rows = [w.transpose(x, order) for x in (factors, terms)]
    length, *rest = w.type_of(rows[0]).shape
    first = w.zeros(tuple(rest), terms)
    body = w.body([first, *rows], lambda total, factor, term: [w.add(w.scaled(total, factor), term)] * 2, "loop", 2)
    return w.untranspose(w.inherit(w.b.scan(length, [first], rows, body, reverse), body.results)[1], order)


def as_scan(w: Writer, op: Op) -> Body:
    """A function of a scatter's operands that does what it does, one application of `combine` a turn."""
    return w.b.body(list(map(type_of, op.operands)), lambda *operands: [_scatter(w, op, *operands)])


def _scatter(w: Writer, op: Op, base: ir.Value, *writes: ir.Value) -> ir.Value:
    index, axes = w.type_of(writes[1]), op.attributes["axes"]
    rows = [w.reshape(x, (index.size, *w.type_of(x).shape[len(index.shape) :])) for x in writes]

    def turn(table: ir.Value, update: ir.Value, *at: ir.Value) -> Values:
        combined = w.op(op.attributes["combine"], w.op("gather", table, *at, axes=axes), update)
        return [w.op("scatter", table, combined, *at, axes=axes, combine="replace")]

    return w.b.scan(index.size, [base], rows, w.body([base, *rows], turn, "loop", rows=len(rows)))[0]
