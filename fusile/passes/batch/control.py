"""Functions and their control flow, over a batch.

Where members take different paths, all of them compute every path, and a mask says which are running. What the others
compute is thrown away, so it must neither fail a check nor keep a loop going.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mlir import ir

from fusile.dialects.control import Body, Call, If, Rule, Scan, While
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.reading import Op, Step, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, TensorType, kind_of
from fusile.passes.batch.ops import Batch, Members, move_axis
from fusile.passes.batch.varying import Varying

Mask: TypeAlias = Members | None
"""Whether each member is running. None if all are."""
Scope: TypeAlias = Callable[[ir.Value], Members]


def shared(value: ir.Value) -> Members:
    return Members(value, False)


class Batcher(Batch):
    def __init__(self, b: FlowBuilder, size: Size) -> None:
        super().__init__(b, size)
        self._varying = Varying()

    def run(self, body: Body, arguments: Sequence[Members], outer: Scope = shared, mask: Mask = None) -> list[Members]:
        """Write the body's steps here. `outer` says what it captures."""
        values = body.bind(arguments, outer)
        for step in body.function.steps:
            self.b.location = step.location
            values.update(zip(step.results, self._step(step, values.__getitem__, mask)))
        return [values[result] for result in body.results]

    def _step(self, step: Step, scope: Scope, mask: Mask) -> list[Members]:
        if isinstance(step, Op) and (step.name != "check" or mask is None):
            return [self.op(step.name, *map(scope, step.operands), **step.attributes)]
        if mask is not None and not any(scope(x).varies for x in step.operands):
            mask = self.for_any(mask)
        if isinstance(step, Op):
            failed, detail = map(scope, step.operands)
            return [self.op("check", self._among(mask, failed), detail, **step.attributes)]
        varies = self._varying.of_step(step, lambda x: scope(x).varies)
        match step:
            case Scan():
                results = self._scan(step, scope, mask, varies)
            case While():
                results = self._while(step, scope, mask, varies)
            case If():
                results = self._if(step, scope, mask, varies)
            case Call():
                results = self._call(step, scope, mask, varies)
        return list(map(Members, results, varies))

    def _among(self, mask: Mask, truth: Members) -> Members:
        return truth if mask is None else self.op("bitwise_and", mask, truth)

    def _as(self, results: Sequence[Members], varies: Sequence[bool]) -> list[ir.Value]:
        return [self.rows(x) if wanted else x.value for x, wanted in zip(results, varies, strict=True)]

    def _body(
        self,
        like: Body,
        varies: Sequence[bool],
        fill: Callable[..., Sequence[ir.Value]],
        types: Sequence[TensorType] | None = None,
        repeats: bool = False,
    ) -> Body:
        """A body whose `fill` takes `Members`. `types` are one member's, and by default those of `like`."""
        types = list(map(type_of, like.parameters)) if types is None else types
        widened = list(map(self.widened, types, varies))
        return self.b.body(widened, lambda *parameters: fill(*map(Members, parameters, varies)), like.stem, repeats)

    def _scan(self, step: Scan, scope: Scope, mask: Mask, varies: list[bool]) -> list[ir.Value]:
        b, count, rows = self.b, len(step.carries), list(map(scope, step.rows))
        carries = self._as(list(map(scope, step.carries)), varies[:count])
        body = self._body(
            step.body,
            [*varies[:count], *(x.varies for x in rows)],
            lambda *given: self._as(self.run(step.body, given, scope, mask), varies),
            repeats=True,
        )
        by_turn = [move_axis(b, x.value, int(x.varies), 0) for x in rows]
        results = b.scan(step.length, carries, by_turn, body, step.reverse)
        return [move_axis(b, x, int(n >= count and varies[n]), 0) for n, x in enumerate(results)]

    def _while(self, step: While, scope: Scope, mask: Mask, varies: list[bool]) -> list[ir.Value]:
        first = list(map(scope, step.carries))
        if self._varying.of_body(step.test, varies, lambda x: scope(x).varies)[0]:
            return self._until_all_are_done(step, scope, mask, varies, first)
        some = None if mask is None else self.for_any(mask)

        def holds(*carries: Members) -> list[ir.Value]:
            return [self._among(some, *self.run(step.test, carries, scope, mask)).value]

        def turn(*carries: Members) -> list[ir.Value]:
            return self._as(self.run(step.body, carries, scope, mask), varies)

        test, body = (
            self._body(step.test, varies, holds, repeats=True),
            self._body(step.body, varies, turn, repeats=True),
        )
        return self.b.while_(self._as(first, varies), test, body)

    def _until_all_are_done(
        self, step: While, scope: Scope, mask: Mask, varies: list[bool], first: list[Members]
    ) -> list[ir.Value]:
        """The loop carries its own mask, and a member that has finished keeps its carries."""
        types, varies = [TensorType((), BOOL), *map(type_of, step.carries)], [True, *varies]

        def tested(running: Mask, carries: Sequence[Members]) -> list[ir.Value]:
            return self._as([self._among(running, *self.run(step.test, carries, scope, running)), *carries], varies)

        def turn(running: Members, *carries: Members) -> list[ir.Value]:
            pairs = zip(self.run(step.body, carries, scope, running), carries)
            self.b.location = step.location
            return tested(running, [old if new == old else self.select(running, new, old) for new, old in pairs])

        test = self._body(step.test, varies, lambda running, *_: [self.for_any(running).value], types, repeats=True)
        body, initial = self._body(step.body, varies, turn, types, repeats=True), tested(mask, first)
        self.b.location = step.location
        return self.b.while_(initial, test, body)[1:]

    def _if(self, step: If, scope: Scope, mask: Mask, varies: list[bool]) -> list[ir.Value]:
        predicate = scope(step.predicate)

        def arm(body: Body) -> Body:
            return self._body(body, [], lambda: self._as(self.run(body, [], scope, mask), varies))

        if not predicate.varies:
            return self.b.if_(predicate.value, *map(arm, step.bodies))
        masks = [self._among(mask, taken) for taken in (predicate, self.op("invert", predicate))]
        arms = [self.run(body, [], scope, taken) for body, taken in zip(step.bodies, masks)]
        self.b.location = step.location
        return [self.select(predicate, *pair).value for pair in zip(*arms)]

    def _call(self, step: Call, scope: Scope, mask: Mask, varies: list[bool]) -> list[ir.Value]:
        """The mask is a last argument, because a rule is written later, when only the arguments are in scope."""
        b, count, rule = self.b, len(step.arguments), step.rule
        arguments = [*map(scope, step.arguments), *([] if mask is None else [mask])]
        given = [x.varies for x in arguments]
        types = [TensorType(self.member_shape(x), b.type_of(x.value).dtype) for x in arguments]

        def fill(*parameters: Members) -> list[ir.Value]:
            return self._as(self.run(step.body, parameters[:count], scope, *parameters[count:]), varies)

        # Text has the number of a rule, but not the rule.
        if rule is not None and b.rules:
            b.rules.append(self._rule(b.rules[rule], count, types, given, varies))
            rule = len(b.rules) - 1
        return b.apply(
            [x.value for x in arguments], self._body(step.body, given, fill, types), step.is_checkpoint, rule
        )

    def _rule(self, rule: Rule, count: int, types: list[TensorType], given: list[bool], varies: list[bool]) -> Rule:
        """`types` and `given` describe the `count` arguments and then the mask, if there is one."""

        def jvp() -> list[Body]:
            (body,) = rule.write()

            def fill(*parameters: Members) -> list[ir.Value]:
                primals, tangents = parameters[: len(types)], parameters[len(types) :]
                made = self.run(body, [*primals[:count], *tangents[:count]], shared, *primals[count:])
                return self._as(made, varies * 2)

            return [self._body(body, given * 2, fill, types * 2)]

        def vjp() -> list[Body]:
            forward, backward = rule.write()
            saved: list[bool] = []

            def save(*parameters: Members) -> list[ir.Value]:
                made = self.run(forward, parameters[:count], shared, *parameters[count:])
                residuals = [*parameters[count:], *made[len(varies) :]]
                saved.extend(x.varies for x in residuals)
                return [*self._as(made[: len(varies)], varies), *(x.value for x in residuals)]

            def pull(*parameters: Members) -> list[ir.Value]:
                mask, rest = parameters[: len(types) - count], parameters[len(types) - count :]
                made = [*self.run(backward, rest, shared, *mask), *mask]
                return [self._cotangent(x, own, any(varies), *mask) for x, own in zip(made, given, strict=True)]

            first, taken = self._body(forward, given, save, types), list(map(type_of, backward.parameters))
            return [first, self._body(backward, saved + varies, pull, types[count:] + taken)]

        return rule._replace(write=jvp if rule.kind == "jvp" else vjp)

    def _cotangent(self, x: Members, is_own: bool, is_batched: bool, mask: Mask = None) -> ir.Value:
        """An argument that the members share gets the sum of theirs. One that is not running gives zero, never NaN."""
        shape, dtype = self.member_shape(x), self.b.type_of(x.value).dtype
        zero = shared(self.b.op("constant", value=dtype.type(0), shape=shape))
        if kind_of(dtype) != "f":
            return self.rows(zero) if is_own else zero.value
        x = x if mask is None else self.select(mask, x, zero)
        if not is_batched:
            return x.value
        return self.rows(x) if is_own else self.b.op("reduce", self.rows(x), combine="add", axes=(0,))
