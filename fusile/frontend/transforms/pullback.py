"""`vjp` outside `jit`. One trace gives both passes: the first returns its residuals, and the second is recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.types import TensorType, is_inexact
from fusile.frontend import calls, containers, pytrees
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.scalars import from_size
from fusile.frontend.trace import active, current, fail
from fusile.frontend.transforms.bodies import Split, split
from fusile.frontend.transforms.differentiated import Differentiated, dense, fitted
from fusile.frontend.transforms.recording import Recording, sized
from fusile.frontend.transforms.transformed import Transformed, run
from fusile.passes.differentiate import reverse

_Function = Callable[..., Any]


def detached_vjp(function: _Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    (result, *aux), backward, symbols, kept = run("vjp", _forward, function, primals, has_aux)
    # It takes `function` only to compile for the same target, and never calls it.
    pull = Transformed("vjp", function, functools.partial(_pull, backward, symbols))
    return result, Pullback(functools.partial(pull, kept)), *aux


def cotangent_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs:
        cause = "A pullback takes one positional argument, which has the structure of the function's result."
        raise fail(cause, "put several cotangents in one tuple, as the results are.", TypeError)
    return args[0]


class Pullback(calls.Inlined):
    def __init__(self, pull: _Function) -> None:
        self._function = pull

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._inline(args, kwargs) if active() else self._function(cotangent_of(args, kwargs))

    def __repr__(self) -> str:
        return "<pullback of fs.vjp>"

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.call(calls.outside().root(self._function, "pullback"), cotangent_of(args, kwargs))


class _Backward:
    """What all the calls of one program share. The recording takes the float cotangents, and then the residuals."""

    def __init__(self, recording: Recording, traced: Differentiated) -> None:
        self.recording, self.result_types = recording, traced.result.types
        self.scalars = [is_scalar for part in traced.inputs for is_scalar in part.scalars]


def _forward(function: _Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    trace, traced = current(), Differentiated("vjp", function, primals, {}, range(len(primals)), has_aux)
    b, types = trace.builder, traced.result.types
    results, pull = reverse(b, traced.body, traced.primals, [True] * len(traced.primals))

    def fill(*floats: ir.Value) -> list[ir.Value]:
        remaining = iter(floats)
        found = pull([next(remaining) if _is_float(type_) else None for type_ in types])
        return list(map(dense, found, map(b.type_of, traced.primals)))

    body = b.body(list(filter(_is_float, types)), fill, "pullback")
    backward = trace.outside.root(_Backward(Recording(body), traced), "pullback")
    symbols = tuple((name, from_size(sizes.symbol(name))) for name in trace.hints)
    # The structures are returned as trees, since a constant in one may differ from call to call.
    kept = tuple(map(Tracer.new, body.captures)), _outline(traced.result), tuple(map(_outline, traced.inputs))
    return traced.outputs(results)[: 1 + has_aux], backward, symbols, kept


def _pull(backward: _Backward, named: Any, _: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    (residuals, result, primals), cotangent, symbols = containers.opened(args[0]), args[1], dict(named)
    found, structure = pytrees.flatten(result)
    paths = [pytrees.spell("result", keys) for keys, _ in found]
    like = Split([], paths, structure, [sized(type_, symbols) for type_ in backward.result_types], [], [])
    given = [x for x in fitted(cotangent, "cotangent", like, "result") if x is not None]
    for residual in split(residuals, "residuals").values:
        given.append(values.restate(residual, tuple(map(current().specialize, values.shape_of(residual)))))
    made = zip(backward.recording.replay(given, symbols), backward.scalars, strict=True)
    return pytrees.flatten(primals)[1].unflatten(Tracer.new(x, scalar=is_scalar) for x, is_scalar in made)


def _outline(tree: Split) -> Any:
    return tree.structure.unflatten([...] * len(tree.types))


def _is_float(type_: TensorType) -> bool:
    return is_inexact(type_.dtype)
