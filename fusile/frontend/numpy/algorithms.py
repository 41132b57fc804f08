"""What an iterative method is written with: compiled loops, indexing with no checks, and closed-form derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from fusile.dialects.control import Body, Rule
from fusile.dialects.sizes import Size
from fusile.dialects.types import INT64, Shape, TensorType
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.dispatch import unsupported
from fusile.frontend.numpy.common import without_derivative
from fusile.frontend.trace import current

_Arrays = Sequence[Tracer]


def scan(count: Size, step: Callable[..., _Arrays], *carries: Tracer) -> list[Tracer]:
    """For each `k` below `count`, `step(k, *carries)` gives the next carries and then any rows to stack."""
    body = _body(lambda *given: step(given[-1], *given[:-1]), [*_types(carries), TensorType((), INT64)], "step")
    turns = values.op("iota", shape=(count,))
    return _arrays(current().builder.scan(count, _values(carries), [turns], body))


def iterate(goes_on: Callable[..., Tracer], step: Callable[..., _Arrays], *carries: Tracer) -> list[Tracer]:
    """`carries = step(*carries)` for as long as `goes_on(*carries)`."""
    test = _body(lambda *given: [goes_on(*given)], _types(carries), "test")
    return _arrays(current().builder.while_(_values(carries), test, _body(step, _types(carries), "step")))


def branch(truth: Tracer, then: Callable[[], _Arrays], otherwise: Callable[[], _Arrays]) -> list[Tracer]:
    arms = (_body(arm, [], "branch", repeats=False) for arm in (then, otherwise))
    return _arrays(current().builder.if_(truth.load(), *arms))


def with_slope(
    results: _Arrays, inputs: _Arrays, slope: Callable[[_Arrays, _Arrays, _Arrays], _Arrays]
) -> list[Tracer]:
    """`results`, with `slope(results, inputs, tangents of the inputs)` for their tangents.

    Make them from copies of the inputs that have no derivative. `slope` is traced only when a derivative needs it, in
    another scope, so it must close over no array. Higher derivatives differentiate it in turn.
    """
    builder, count = current().builder, len(results)
    arguments = [*map(without_derivative, results), *inputs]
    types = _types(arguments)

    def push(*given: Tracer) -> _Arrays:
        inputs, tangents = given[count : len(types)], given[len(types) + count :]
        results = with_slope(given[:count], inputs, slope)
        return [*results, *slope(results, inputs, tangents)]

    rule = Rule("jvp", lambda: [_body(push, types * 2, "jvp", repeats=False)])
    number = current().numbered(builder.rules, rule, slope, count, *types)
    same = _body(lambda *given: given[:count], types, "custom", repeats=False)
    return _arrays(builder.apply(_values(arguments), same, rule=number))


def with_no_slope(results: _Arrays, inputs: _Arrays, what: str) -> list[Tracer]:
    """`results`, which depend on `inputs` in a way that no rule describes. Asking for `what` is then an error."""

    def refuse(*_: _Arrays) -> _Arrays:
        raise unsupported(what, "wrap the operand in fs.stop_gradient, if it may count as a constant there.")

    return with_slope(results, inputs, refuse)


def pick(x: Tracer, axis: int, index: Tracer) -> Tracer:
    """`x.take(index, axis)`, with an index out of range clamped to it."""
    axis %= x.ndim
    found, rank = values.op("gather", x.load(), index.load(), axes=(axis,)), index.ndim
    order = (*range(rank, rank + axis), *range(rank), *range(rank + axis, rank + x.ndim - 1))
    return Tracer.new(values.transpose(found, order), scalar=True)


def pick_each(x: Tracer, axis: int, index: Tracer) -> Tracer:
    """`pick` in each matrix of a stack, by an index or a vector of them that is that matrix's own."""
    axis, stack, rank = axis % x.ndim, range(x.ndim - 2), index.ndim
    members = [values.positions(index.sizes, k) for k in stack]
    found = values.op("gather", x.load(), *members, index.load(), axes=(*stack, axis))
    return Tracer.new(values.transpose(found, (*stack, rank, *range(len(stack), rank))) if axis > len(stack) else found)


def stored(x: Tracer) -> Tracer:
    """`x`, computed once into memory in C order, and not again wherever it is read."""
    return Tracer.new(values.op("stored", x.load()))


def placed(x: Tracer, axis: int, index: Tracer, update: Tracer, combine: str = "any") -> Tracer:
    """`x` with `update` where `pick` reads. Indices may repeat only if `combine` names an op."""
    axis, rank = axis % x.ndim, index.ndim
    order = (*range(axis, axis + rank), *range(axis), *range(axis + rank, update.ndim))
    moved = values.transpose(update.load(), order)
    return Tracer.new(values.op("scatter", x.load(), moved, index.load(), axes=(axis,), combine=combine))


def filled(number: complex, like: Tracer, shape: Shape) -> Tracer:
    return Tracer.new(values.constant(number, like.dtype, shape))


def _body(function: Callable[..., _Arrays], types: Sequence[TensorType], stem: str, repeats: bool = True) -> Body:
    trace = current()

    def fill(*parameters: ir.Value) -> list[ir.Value]:
        with trace.entered():
            return _values(function(*_arrays(parameters)))

    return trace.builder.body(types, fill, stem, repeats)


def _types(arrays: _Arrays) -> list[TensorType]:
    return [TensorType(x.sizes, x.dtype) for x in arrays]


def _values(arrays: _Arrays) -> list[ir.Value]:
    return [x.load() for x in arrays]


def _arrays(results: Sequence[ir.Value]) -> list[Tracer]:
    return [Tracer.new(value, scalar=True) for value in results]
