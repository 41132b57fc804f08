"""One call of a function that has a custom derivative, and the tracing of its rules when a derivative asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal

from mlir import ir

from fusile.dialects.control import Body, Rule
from fusile.dialects.types import TensorType, is_inexact
from fusile.errors import Place, TraceError, make_error
from fusile.frontend import attributes, containers, pytrees
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.places import user_place
from fusile.frontend.signature import Signature
from fusile.frontend.trace import current, fail
from fusile.frontend.transforms.bodies import Split, invoke, require_array, split, trace_body
from fusile.frontend.transforms.closures import Closure
from fusile.frontend.transforms.picking import Picked

_Function = Callable[..., Any]
_Values = Sequence[ir.Value]
_ZERO = object()


class RuledCall:
    """Its arguments are the leaves that have derivatives, the arrays among the fixed arguments, and the closure."""

    kind: ClassVar[Literal["jvp", "vjp"]]

    def __init__(
        self,
        name: str,
        function: _Function,
        rules: Sequence[_Function],
        args: tuple[Any, ...],
        fixed: Sequence[int],
        local: Sequence[Any],
    ) -> None:
        """`fixed` has the positions of the arguments with no derivative. `local` may close over traced arrays."""
        self._name, self._function, self._rules, self._place = name, function, rules, user_place()
        self._is_fixed = [position in fixed for position in range(len(args))]
        name_at = Signature(function, (), None, ()).name_at
        self._free = [split(x, name_at(position)) for position, x in enumerate(args) if position not in fixed]
        self._fixed = Picked([args[position] for position in fixed])
        self._held = split(self._fixed.leaves, "nondiff_argnums")
        constants = [part.structure.unflatten([None] * len(part.values)) for part in self._free]
        self._closure = Closure([*local, *constants, self._fixed.replaced([None] * len(self._held.values))])
        self._primals = [value for part in self._free for value in part.values]
        self._constants = [*(values.op("stop_gradient", x) for x in self._held.values), *self._closure.values]

    def make(self, reverse_only: bool) -> Any:
        def call(*given: Any) -> Any:
            return invoke(self._function, *self._merged(given[:-2], self._fixed.replaced(given[-2])))

        b, unused = current().builder, split(list(map(Tracer.new, self._closure.values)), "closure")
        body, self._result = trace_body(call, [*self._free, self._held, unused], stem="custom")
        b.rules.append(Rule(self.kind, self._write, reverse_only=reverse_only))
        return self._result.rebuild(b.apply([*self._primals, *self._constants], body, rule=len(b.rules) - 1))

    def _write(self) -> list[Body]:
        if not self._rules:
            cause = f"`{self._name}` is a custom_{self.kind} with no rule, so it has no derivative."
            raise make_error(cause, f"give it one with {self._name}.def{self.kind}.", place=self._place)
        trace = current()
        location = trace.builder.location
        with trace.applying(f"custom_{self.kind}"):
            bodies = self._bodies()
        trace.builder.location = location
        return bodies

    def _bodies(self) -> list[Body]:
        raise NotImplementedError

    def _body(self, known: _Values, others: Sequence[Sequence[TensorType]], fill: _Function, stem: str) -> Body:
        """`fill` takes lists of parameters: for the `known` values, for the constants, and for each of `others`."""
        b = current().builder
        groups = [list(map(b.type_of, known)), list(map(b.type_of, self._constants)), *others]

        def grouped(*parameters: ir.Value) -> _Values:
            if examples := current().examples:
                examples.passed.update(zip(parameters, [*known, *self._constants]))
            remaining = iter(parameters)
            with current().entered():
                return fill(*([next(remaining) for _ in group] for group in groups))

        return b.body([type_ for group in groups for type_ in group], grouped, stem)

    @contextlib.contextmanager
    def _as_when_called(self, constants: _Values) -> Iterator[list[Any]]:
        """It gives the fixed arguments."""
        count = len(self._held.types)
        with self._closure.restored(constants[count:]):
            yield self._fixed.replaced(self._held.rebuild(constants[:count], keep_weak=True))

    def _trees(self, leaves: _Values) -> tuple[Any, ...]:
        remaining = iter(leaves)
        return tuple(part.rebuild([next(remaining) for _ in part.types], keep_weak=True) for part in self._free)

    def _merged(self, free: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
        sources = iter(free), iter(fixed)
        return [next(sources[is_fixed]) for is_fixed in self._is_fixed]

    @contextlib.contextmanager
    def _blaming(self, rule: _Function) -> Iterator[None]:
        """The rule is not running, so an error would get the line of the derivative."""
        try:
            yield
        except TraceError as error:
            code = getattr(rule, "__code__", None)
            error.place = Place(code.co_filename, code.co_firstlineno, code.co_name) if code else self._place
            raise

    def _invoke(self, rule: _Function, parameters: str, *args: Any) -> Any:
        with self._blaming(rule):
            try:
                Signature(rule, (), None, ()).check(args, {}, rule)
            except TypeError as error:
                cause = f"This rule of `{self._name}` cannot take the {len(args)} arguments that it is given."
                raise fail(cause, f"give it the parameters {parameters}.", TypeError) from error
        return invoke(rule, *args)

    def _parts(self, returned: Any, count: int, rule: str, what: str) -> Sequence[Any]:
        parts, kind = containers.opened(returned), attributes.type_of(returned)
        if not issubclass(kind, tuple | list) or len(parts) != count:
            found = f"{kind.__name__} of {len(parts)}" if issubclass(kind, tuple | list) else kind.__name__
            cause = f"The {rule} rule of `{self._name}` must return a tuple of {count}, but it returns a {found}."
            raise fail(cause, f"return {what}.", TypeError)
        return parts

    def _like(self, model: Split, tree: Any, name: str, is_derivative: bool = False) -> list[ir.Value]:
        """The leaves of `tree`, which must have the structure and types of `model`. A derivative may have a None."""
        if is_derivative:
            found, prefix = pytrees.flatten(tree, lambda item: item is None)
            zeros = pytrees.matched(prefix, model.structure.unflatten([_ZERO] * len(model.types)), name, model.name)
            tree = prefix.unflatten(zero if x is None else x for (_, x), zero in zip(found, zeros, strict=True))
        found, structure = pytrees.flatten(tree)
        pytrees.require_same(structure, model.structure, name, model.name, TypeError)
        leaves = []
        for (keys, leaf), path, type_, is_weak in zip(found, model.paths, model.types, model.weak):
            if leaf is _ZERO or is_derivative and not is_inexact(type_.dtype):
                leaves.append(_zeros(type_))
            else:
                leaves.append(self._leaf(leaf, pytrees.spell(name, keys), type_, path, is_weak))
        return leaves

    def _leaf(self, leaf: Any, name: str, type_: TensorType, path: str, is_weak: bool) -> ir.Value:
        """A Python number has no dtype of its own, whichever of the two is one."""
        require_array(leaf, name)
        value = as_tracer(leaf).load()
        found = current().type_of(value)
        converts = is_inexact(type_.dtype) and (weak_type(leaf) or is_weak and is_inexact(found.dtype))
        converts = converts and (found.dtype.kind != "c" or type_.dtype.kind == "c")
        fits = len(found.shape) == len(type_.shape) and all(map(current().equal, found.shape, type_.shape))
        if not fits or found.dtype != type_.dtype and not converts:
            cause = f"In the rule of `{self._name}`, `{name}` is a {found}, but `{path}` is a {type_}."
            raise fail(cause, "give it the same shape and dtype.", TypeError if fits else ValueError)
        return values.cast(values.restate(value, type_.shape), type_.dtype)


def _zeros(type_: TensorType) -> ir.Value:
    return values.constant(0, type_.dtype, type_.shape)


class JvpCall(RuledCall):
    kind = "jvp"

    def _bodies(self) -> list[Body]:
        (rule,) = self._rules

        def push(primals: _Values, constants: _Values, tangents: _Values, _: _Values) -> _Values:
            with self._as_when_called(constants) as fixed:
                returned = self._invoke(
                    rule, "(*nondiff_arguments, primals, tangents)", *fixed, self._trees(primals), self._trees(tangents)
                )
                with self._blaming(rule):
                    result, tangent = self._parts(returned, 2, "jvp", "the result and its tangent")
                    made = self._like(self._result, result, "primal_out")
                    return made + self._like(self._result, tangent, "tangent_out", is_derivative=True)

        types = [list(map(current().type_of, group)) for group in (self._primals, self._constants)]
        return [self._body(self._primals, types, push, "jvp")]


class VjpCall(RuledCall):
    kind = "vjp"

    def _bodies(self) -> list[Body]:
        forward, backward = self._rules
        kept: list[tuple[Picked, Split]] = []

        def save(primals: _Values, constants: _Values) -> _Values:
            with self._as_when_called(constants) as fixed:
                returned = self._invoke(forward, "(*arguments)", *self._merged(self._trees(primals), fixed))
                with self._blaming(forward):
                    result, residuals = self._parts(returned, 2, "fwd", "the result and the residuals")
                    picked = Picked(residuals)
                    kept.append((picked, split(picked.leaves, "residuals")))
                    return [*self._like(self._result, result, "primal_out"), *kept[0][1].values, *constants]

        def pull(saved: _Values, constants: _Values, cotangents: _Values) -> _Values:
            with self._as_when_called(constants) as fixed:
                residuals = picked.replaced(arrays.rebuild(saved, keep_weak=True))
                given = *fixed, residuals, self._result.rebuild(cotangents)
                returned = self._invoke(backward, "(*nondiff_arguments, residuals, cotangent)", *given)
                with self._blaming(backward):
                    parts = self._parts(returned, len(self._free), "bwd", "a cotangent for each argument, as `(dx,)`")
                    pairs = enumerate(zip(self._free, parts))
                    made = [x for n, pair in pairs for x in self._like(*pair, f"cotangents[{n}]", is_derivative=True)]
            return [*made, *map(_zeros, map(current().type_of, constants))]

        first = self._body(self._primals, [], save, "fwd")
        ((picked, arrays),) = kept
        return [first, self._body(arrays.values, [self._result.types], pull, "bwd")]
