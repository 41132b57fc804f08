"""A user's function, traced for a derivative, and the checks on what goes into it and comes out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from mlir import ir

from fusile.dialects.types import TensorType, is_inexact
from fusile.frontend import containers, pytrees
from fusile.frontend.arrays import values
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.signature import Signature
from fusile.frontend.trace import fail
from fusile.frontend.transforms.bodies import Split, invoke, shielded, split, trace_body

AS_FLOATS = "pass floats, as 2.0 for 2; or leave it out of what is differentiated, by argnums or a closure."


class Differentiated:
    """`function(*args, **kwargs)` as a body, whose parameters are the leaves of the arguments at `positions`."""

    result: Split
    """It leaves out the auxiliary data, whose leaves follow among the body's results."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        has_aux: bool,
    ) -> None:
        if not callable(function):
            cause = f"{name} takes a function, not a {function.__class__.__name__}."
            raise fail(cause, "pass the function itself, without calling it.", TypeError)
        signature = Signature(function, static=(), dynamic=None, donate=())
        self.inputs = [split(args[n], signature.name_at(n)) for n in positions]
        self.primals = [value for part in self.inputs for value in part.values]
        for n, part in zip(positions, self.inputs):
            if not all(is_inexact(type_.dtype) for type_ in part.types):
                require_floats(name, part, AS_FLOATS, but=set(_buffers(args[n], part.name)))
        if not self.primals:
            for n, part in zip(positions, self.inputs):
                _refuse_constants(name, args[n], part.name)

        def call(*varied: Any) -> Any:
            given = dict(zip(positions, varied))
            every = [given[n] if n in given else shielded(argument) for n, argument in enumerate(args)]
            made = invoke(function, *every, **{key: shielded(value) for key, value in kwargs.items()})
            if has_aux and not (isinstance(made := containers.opened(made), tuple | list) and len(made) == 2):
                cause = f"With has_aux=True, the function given to {name} must return a pair."
                raise fail(cause, "return (result, aux), or leave out has_aux.", TypeError)
            result, aux = made if has_aux else (made, None)
            self.result = split(result, "result")
            return self.result.rebuild(self.result.values), aux

        self.body, self._both = trace_body(call, self.inputs, stem="differentiated")

    def outputs(self, results: Sequence[ir.Value]) -> tuple[Any, Any]:
        """The result and the auxiliary data."""
        return self._both.rebuild(results)

    def like_inputs(self, derivatives: Sequence[ir.Value | None]) -> tuple[Any, ...]:
        remaining = iter(derivatives)
        return tuple(rebuilt(part, [next(remaining) for _ in part.types]) for part in self.inputs)


def _refuse_constants(name: str, argument: Any, path: str) -> None:
    """A float in a dataclass is structure, so it would come back unchanged, and pass for its own derivative."""
    for keys, _ in pytrees.flatten(argument, lambda node: weak_type(node) is float)[0]:
        cause = (
            f"{name} has nothing to differentiate: `{pytrees.spell(path, keys)}` is a Python float in a dataclass, "
            "which is a constant."
        )
        raise fail(cause, "make it an np.float64, or hold it in a dict or a named tuple.", TypeError)


def _buffers(tree: Any, path: str) -> Iterator[str]:
    """The paths of the leaves that a layer lists in its `buffers`. They never train, so they need not be floats."""

    def listed(node: Any) -> Sequence[str]:
        names = getattr(type(node), "buffers", ())
        return names if isinstance(names, tuple | list) else ()

    own = {f".{name}" for name in listed(tree)}
    for keys, item in pytrees.flatten(tree, lambda node: node is not tree and bool(listed(node)))[0]:
        if listed(item):
            yield from _buffers(item, pytrees.spell(path, keys))
        elif keys and str(keys[0]) in own:
            yield pytrees.spell(path, keys)


def rebuilt(like: Split, derivatives: Sequence[ir.Value | None]) -> Any:
    return like.rebuild([dense(*pair) for pair in zip(derivatives, like.types)])


def dense(derivative: ir.Value | None, like: TensorType) -> ir.Value:
    return values.constant(0, like.dtype, like.shape) if derivative is None else derivative


def require_floats(name: str, tree: Split, fix: str, but: Collection[str] = ()) -> None:
    for path, type_ in zip(tree.paths, tree.types):
        if not is_inexact(type_.dtype) and path not in but:
            raise fail(f"`{path}` is {type_}, but {name} differentiates only floats.", fix, TypeError)


def require_real(name: str, tree: Split, fix: str) -> None:
    """One pass for each element would find the derivative of its real part alone."""
    for path, type_ in zip(tree.paths, tree.types):
        if type_.dtype.kind == "c":
            raise fail(f"`{path}` is {type_}, but {name} needs it to be real, not complex.", fix, TypeError)


def fitted(tree: Any, path: str, like: Split, other: str) -> list[ir.Value | None]:
    """The leaves of the tangent or cotangent `tree`, in the types of `like`. Those of integers are ignored."""
    given = split(tree, path)
    pytrees.require_same(given.structure, like.structure, path, other, TypeError)
    found: list[ir.Value | None] = []
    for n, (value, own, wanted) in enumerate(zip(given.values, given.types, like.types)):
        is_float, same_shape = is_inexact(wanted.dtype), values.same_shape(own.shape, wanted.shape)
        adapts = given.weak[n] and (own.dtype.kind != "c" or wanted.dtype.kind == "c")
        if not same_shape or is_float and own.dtype != wanted.dtype and not adapts:
            cause = f"`{given.paths[n]}` is {own}, but it goes with `{like.paths[n]}`, which is {wanted}."
            raise fail(cause, "give both one shape and dtype.", TypeError if same_shape else ValueError)
        found.append(values.cast(values.restate(value, wanted.shape), wanted.dtype) if is_float else None)
    return found
