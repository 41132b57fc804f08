"""`grad` and its kin."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlir import ir

from fusile.dialects.types import Shape, TensorType
from fusile.frontend import containers
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.trace import active, current, fail
from fusile.frontend.transforms.differentiated import (
    AS_FLOATS,
    Differentiated,
    dense,
    fitted,
    rebuilt,
    require_floats,
    require_real,
)
from fusile.frontend.transforms.pullback import cotangent_of, detached_vjp
from fusile.frontend.transforms.transformed import Transformed, run
from fusile.passes.batch import batch, place_batch
from fusile.passes.differentiate import forward, reverse

_Function = Callable[..., Any]
_Argnums = int | Sequence[int]
_AS_AUX = "return floats, and anything else beside them with has_aux=True."


def grad(fun: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """The function that gives the gradient of `fun`, which returns a float scalar.

    The gradient has the structure, shapes and dtypes of the argument at `argnums`, or is a tuple if `argnums` is. With
    `has_aux`, `fun` returns `(scalar, aux)`, and the new function `(gradient, aux)`.
    """
    return _transformed("grad", _grad, fun, argnums, has_aux)


def value_and_grad(fun: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """As `grad`, but the new function gives `(fun(...), gradient)`."""
    return _transformed("value_and_grad", _value_and_grad, fun, argnums, has_aux)


def jacfwd(fun: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """The function that gives the Jacobian of `fun`, column by column, which suits few inputs.

    In the place of each leaf of the result is a tree like the argument, with shapes `result.shape + argument.shape`.
    """
    return _transformed("jacfwd", _jacfwd, fun, argnums, has_aux)


def jacrev(fun: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """As `jacfwd`, but row by row, which suits few results."""
    return _transformed("jacrev", _jacrev, fun, argnums, has_aux)


def hessian(fun: _Function, argnums: _Argnums = 0, has_aux: bool = False) -> _Function:
    """The function that gives the second derivatives of `fun`: `jacfwd(jacrev(fun))`."""
    return _transformed("hessian", _jacfwd, _transformed("hessian", _jacrev, fun, argnums, has_aux), argnums, has_aux)


def jvp(fun: _Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of `tangents`; then the auxiliary data, with `has_aux`."""
    return run("jvp", _jvp, fun, primals, tangents, bool(has_aux))


def vjp(fun: _Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from its cotangent to a tuple of theirs; then the auxiliary data, with `has_aux`.

    That function keeps what it needs of the forward pass, so nothing that changes afterwards affects it.
    """
    if active():
        return run("vjp", _vjp, fun, primals, bool(has_aux))
    return detached_vjp(fun, primals, bool(has_aux))


class _Options(NamedTuple):
    name: str
    positions: tuple[int, ...]
    is_single: bool
    has_aux: bool


def _transformed(name: str, rule: _Function, fun: _Function, argnums: _Argnums, has_aux: bool) -> _Function:
    argnums = containers.opened(argnums)
    is_single = not isinstance(argnums, tuple | list | range)
    try:
        positions = tuple(map(operator.index, [argnums] if is_single else argnums))
    except TypeError:
        cause = f"The argnums of {name} must be an integer or a tuple of them, not {argnums!r}."
        raise fail(cause, "give the positions of the arguments to differentiate.", TypeError) from None
    return Transformed(name, fun, functools.partial(_apply, rule, _Options(name, positions, is_single, bool(has_aux))))


def _apply(rule: _Function, options: _Options, function: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, positions, count = options.name, options.positions, len(args)
    if outside := [n for n in positions if not -count <= n < count]:
        cause = f"{name} differentiates argument {outside[0]}, but the call has {count} positional arguments."
        raise fail(cause, "pass that argument by position, or correct argnums.", TypeError)
    if len(unique := list(dict.fromkeys(n % count for n in positions))) < len(positions):
        raise fail(f"The argnums {positions} of {name} name an argument twice.", "name each once.", ValueError)
    return rule(Differentiated(name, function, args, kwargs, unique, options.has_aux), options)


def _value_and_grad(traced: Differentiated, options: _Options) -> Any:
    result = traced.result
    if result.paths != ["result"] or result.types[0].shape:
        found = result.types[0] if result.paths == ["result"] else result.structure._described()
        cause = f"{options.name} needs a function that returns a scalar, but `result` is {found}."
        fix = "sum the result, return the rest as (scalar, aux) with has_aux=True, or use fs.jacrev."
        raise fail(cause, fix, TypeError)
    require_floats(options.name, result, _AS_AUX)
    require_real(
        options.name, result, "return its `.real`, `.imag` or `abs`. If it is holomorphic, `.real` gives its slope."
    )
    results, pullback = reverse(current().builder, traced.body, traced.primals, [True] * len(traced.primals))
    gradients = traced.like_inputs(pullback([values.constant(1, result.types[0].dtype)]))
    outputs = traced.outputs(results)
    return outputs if options.has_aux else outputs[0], gradients[0] if options.is_single else gradients


def _grad(traced: Differentiated, options: _Options) -> Any:
    value, gradient = _value_and_grad(traced, options)
    return (gradient, value[1]) if options.has_aux else gradient


def _jvp(function: _Function, primals: Any, tangents: Any, has_aux: bool) -> tuple[Any, ...]:
    primals, tangents = containers.opened(primals), containers.opened(tangents)
    if not all(isinstance(group, tuple | list) for group in (primals, tangents)) or len(primals) != len(tangents):
        cause = "The primals and the tangents of jvp must be tuples or lists, with one item for each argument."
        raise fail(cause, "call it as jvp(f, (x,), (dx,)).", TypeError)
    traced = Differentiated("jvp", function, primals, {}, range(len(primals)), has_aux)
    given = [
        leaf
        for n, (tangent, like) in enumerate(zip(tangents, traced.inputs))
        for leaf in fitted(tangent, f"tangents[{n}]", like, f"primals[{n}]")
    ]
    results, found = forward(current().builder, traced.body, traced.primals, given, len(traced.result.types))
    result, aux = traced.outputs(results)
    return (result, rebuilt(traced.result, found), aux)[: 2 + has_aux]


def _vjp(function: _Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    trace, traced = current(), Differentiated("vjp", function, primals, {}, range(len(primals)), has_aux)
    results, pull = reverse(trace.builder, traced.body, traced.primals, [True] * len(traced.primals))
    scope = trace.scope

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        if active() is not trace or not scope.frame.is_open:
            cause = f"This pullback has escaped from the function given to {scope}, where fs.vjp made it."
            raise fail(cause, "call it inside that function, and return what it gives.")
        return traced.like_inputs(pull(fitted(cotangent, "cotangent", traced.result, "result")))

    result, aux = traced.outputs(results)
    return (result, Transformed("vjp", pullback, _call), aux)[: 2 + has_aux]


def _call(function: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(cotangent_of(args, kwargs))


def _jacfwd(traced: Differentiated, options: _Options) -> Any:
    require_floats(options.name, traced.result, _AS_AUX)
    for part in traced.inputs:
        require_floats(options.name, part, AS_FLOATS)
        require_real(options.name, part, "pass its real and imaginary parts as two arguments, or use fs.jvp.")
    b, types, primals = current().builder, traced.result.types, traced.primals

    def column(number: int, tangent: ir.Value) -> list[ir.Value]:
        tangents = [tangent if n == number else None for n in range(len(primals))]
        return list(map(dense, forward(b, traced.body, primals, tangents, len(types))[1], types))

    columns = [_over_basis(functools.partial(column, n), b.type_of(x), last=True) for n, x in enumerate(primals)]
    rows = [[blocks[n] for blocks in columns] for n in range(len(types))]
    return _jacobian(traced, options, rows, b.inline(traced.body, primals) if options.has_aux else None)


def _jacrev(traced: Differentiated, options: _Options) -> Any:
    require_floats(options.name, traced.result, _AS_AUX)
    require_real(options.name, traced.result, "return its real and imaginary parts as two results, or use fs.vjp.")
    for part in traced.inputs:
        require_floats(options.name, part, AS_FLOATS)
    b, types, primals = current().builder, traced.result.types, traced.primals
    results, pullback = reverse(b, traced.body, primals, [True] * len(primals))

    def row(number: int, cotangent: ir.Value) -> list[ir.Value]:
        return list(map(dense, pullback([None] * number + [cotangent]), map(b.type_of, primals)))

    rows = [_over_basis(functools.partial(row, n), type_, last=False) for n, type_ in enumerate(types)]
    return _jacobian(traced, options, rows, results if options.has_aux else None)


def _over_basis(linear: Callable[[ir.Value], list[ir.Value]], type_: TensorType, last: bool) -> list[ir.Value]:
    """What `linear` gives for each array of `type_` that has a single 1. Their axes come first, or `last`."""
    b, size = current().builder, type_.size
    if not type_.shape:
        return linear(values.constant(1, type_.dtype))
    identity = values.op("equal", *(values.positions((size, size), axis) for axis in range(2)))
    basis = values.reshape(values.cast(identity, type_.dtype), (size, *type_.shape))
    body = b.body([type_], linear)
    blocks = []
    for (value, axis), member in zip(batch(b, body, [basis], [0], size), body.results):
        shape: Shape = b.type_of(member).shape
        placed = place_batch(b, value, axis, len(shape) if last else 0, size)
        blocks.append(values.reshape(placed, shape + type_.shape if last else type_.shape + shape))
    return blocks


def _jacobian(
    traced: Differentiated, options: _Options, rows: list[list[ir.Value]], results: list[ir.Value] | None
) -> Any:
    def like_inputs(blocks: list[ir.Value]) -> Any:
        leaves = (Tracer.new(block, scalar=True) for block in blocks)
        trees = tuple(part.structure.unflatten([next(leaves) for _ in part.types]) for part in traced.inputs)
        return trees[0] if options.is_single else trees

    jacobian = traced.result.structure.unflatten(map(like_inputs, rows))
    return jacobian if results is None else (jacobian, traced.outputs(results)[1])
