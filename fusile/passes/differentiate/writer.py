"""What both modes write their ops with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.control import Body, Call, If, Rule
from fusile.dialects.flow import FlowBuilder
from fusile.dialects.opdef import Role, require
from fusile.dialects.reading import Function, Op, Step, source_line, type_of
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, FLOAT16, FLOAT32, HALVES, DType, Shape, TensorType
from fusile.errors import Place, TraceError, make_error
from fusile.passes.differentiate.coverage import Coverage
from fusile.passes.differentiate.dependence import Dependence, is_float

Values: TypeAlias = list[ir.Value]
Derivatives: TypeAlias = "list[ir.Value | None]"
"""Tangents or cotangents. None is a zero.

A half's cotangent is float32 from where many terms may be added to it, until an op or the caller needs a half.
"""

_KEEP_ZEROS = frozenset(
    "add subtract negative multiply scale divide cast where concatenate update_slice reduce cumulate contract gather "
    "scatter complex real imag".split()
)


def refusal(step: Step, cause: str, fix: str) -> TraceError:
    line = source_line(step.location)
    return make_error(cause, fix, TypeError, line and Place(*line, "a differentiated function"))


def require_derivative(op: Op) -> None:
    if op.name == "bitcast" or not is_float(op.result):
        raise refusal(
            op,
            "This makes a float from the bits of a value that is being differentiated, and bits have no derivative.",
            "use arithmetic, or apply fs.stop_gradient to the value first, or give the function an fs.custom_jvp.",
        )


def _within(step: Step) -> Iterator[Step]:
    """It, and every step of its bodies."""
    yield step
    for body in () if isinstance(step, Op) else step.bodies:
        for inner in body.function.steps:
            yield from _within(inner)


def chooses(step: Step) -> bool:
    """Whether it, or a step inside it, takes one float and leaves another."""
    choices = (x for x in _within(step) if isinstance(x, If) or isinstance(x, Op) and x.name == "where")
    return any(is_float(result) for choice in choices for result in choice.results)


@dataclasses.dataclass(frozen=True)
class Writer:
    b: FlowBuilder
    makes_checks: bool = True
    """False while it computes again what has been checked once."""
    follows_rules: bool = True
    """False while it transposes a custom rule, which may apply its own function to a tangent."""
    dependence: Dependence = dataclasses.field(default_factory=Dependence)
    masked: set[ir.Value] = dataclasses.field(default_factory=set)
    """The values that may hold the zeros of a branch that was not taken."""
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    attentions: set[Function] = dataclasses.field(default_factory=set)
    """The checkpoints that stand for attention."""

    def recomputing(self) -> Writer:
        return dataclasses.replace(self, makes_checks=False)

    def transposing(self) -> Writer:
        return dataclasses.replace(self, follows_rules=False)

    def type_of(self, value: ir.Value) -> TensorType:
        return self.b.type_of(value)

    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
        result = self.b.op(name, *operands, **attributes)
        definition, masked = self.b.definitions[name], [x for x in operands if x in self.masked]
        self.coverage.follow(definition, list(operands), masked, result)
        if masked and result not in self.coverage.whole:
            if name in _KEEP_ZEROS or definition.role is Role.REINDEX:
                self.masked.add(result)
        return result

    def _is_dense(self, x: ir.Value) -> bool:
        """Whether it is an argument of the program, such as a bias, which fills in the zeros that it is added to."""
        while (op := self.b.producers.get(x)) is not None and (op.name == "cast" or op.definition.role is Role.REINDEX):
            (x,) = op.operands
        return x not in self.masked and isinstance(x, ir.BlockArgument)

    def full(self, number: float, like: TensorType) -> ir.Value:
        return self.b.op("constant", value=like.dtype.type(number), shape=like.shape)

    def dense(self, derivative: ir.Value | None, of: ir.Value) -> ir.Value:
        """The derivative as an array of the type of `of`."""
        like = type_of(of)
        return self.full(0, like) if derivative is None else self.cast(derivative, like.dtype)

    def probe(self, of: ir.Value, is_varied: bool) -> ir.Value:
        """Where a custom rule is transposed. Any point suits a linear one, but some treat 0 apart, and some clip."""
        like = type_of(of)
        return self.full((2.0**-14 if like.dtype == FLOAT16 else 2.0**-40) if is_varied else 0, like)

    def narrowed(self, derivatives: Derivatives, of: Sequence[ir.Value]) -> Derivatives:
        return [None if g is None else self.dense(g, x) for g, x in zip(derivatives, of)]

    def total(self, cotangent: ir.Value | None, of: ir.Value) -> ir.Value:
        """The cotangent as an array that any number of terms can be added to."""
        return self.widened(self.dense(None, of) if cotangent is None else cotangent)

    def widened(self, x: ir.Value) -> ir.Value:
        return self.cast(x, FLOAT32) if self.type_of(x).dtype in HALVES else x

    def alike(self, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
        return (x, y) if self.type_of(x).dtype == self.type_of(y).dtype else (self.widened(x), self.widened(y))

    def zeros(self, shape: Shape, like: ir.Value) -> ir.Value:
        return self.full(0, TensorType(shape, self.type_of(like).dtype))

    def add(self, x: ir.Value | None, y: ir.Value) -> ir.Value:
        return y if x is None else self.op("add", *self.alike(x, y))

    def cast(self, x: ir.Value, dtype: DType) -> ir.Value:
        return x if self.type_of(x).dtype == dtype else self.op("cast", x, dtype=dtype)

    def reshape(self, x: ir.Value, shape: Shape) -> ir.Value:
        return x if self.type_of(x).shape == shape else self.op("reshape", x, shape=shape)

    def transpose(self, x: ir.Value, order: Iterable[int]) -> ir.Value:
        order = tuple(order)
        return x if list(order) == sorted(order) else self.op("transpose", x, permutation=order)

    def untranspose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.transpose(x, map(order.index, range(len(order))))

    def spread(self, x: ir.Value, shape: Shape, axes: Iterable[int]) -> ir.Value:
        return x if self.type_of(x).shape == shape else self.op("broadcast", x, shape=shape, axes=tuple(axes))

    def positions(self, shape: Shape, axis: int) -> ir.Value:
        return self.spread(self.op("iota", shape=(shape[axis],)), shape, (axis,))

    def along(self, x: ir.Value, axis: int, start: Size, length: Size, step: int = 1) -> ir.Value:
        """A slice of one axis."""
        shape = self.type_of(x).shape
        starts, steps = replaced((0,) * len(shape), axis, start), replaced((1,) * len(shape), axis, step)
        return self.op("slice", x, starts=starts, steps=steps, shape=replaced(shape, axis, length))

    def flip(self, x: ir.Value, axis: int) -> ir.Value:
        length = self.type_of(x).shape[axis]
        return self.along(x, axis, length - 1, length, -1)

    def scaled(self, derivative: ir.Value, slope: ir.Value) -> ir.Value:
        """Their product, in the derivative's dtype. The slope may be of a wider float, or of bools."""
        like, dtype = self.type_of(derivative), self.type_of(slope).dtype
        if dtype == BOOL:
            return self.op("where", slope, derivative, self.full(0, like))
        return self.cast(self.op("scale", self.cast(derivative, dtype), slope), like.dtype)

    def contract(self, x: ir.Value, y: ir.Value, subscripts: str) -> ir.Value:
        """A contraction in which the zeros that a `where` left win over infinity and NaN."""
        left, right, _ = split_subscripts(subscripts)
        operands = self.harmless(x, left, y, right), self.harmless(y, right, x, left)
        return self.op("contract", *operands, subscripts=subscripts)

    def harmless(self, x: ir.Value, labels: str, other: ir.Value, others: str) -> ir.Value:
        """`x`, less the infinities and NaNs that meet only zeros. Higher derivatives need its finite elements."""
        if other not in self.masked:
            return x
        like, shared = self.type_of(x), [label for label in others if label in labels]
        is_met = self.op("not_equal", other, self.full(0, self.type_of(other)))
        if axes := tuple(axis for axis, label in enumerate(others) if label not in labels):
            is_met = self.op("reduce", is_met, combine="bitwise_or", axes=axes)
        is_met = self.transpose(is_met, (shared.index(label) for label in labels if label in shared))
        is_met = self.spread(is_met, like.shape, sorted(map(labels.index, shared)))
        return self.op("where", self.op("bitwise_or", is_met, self.is_finite(x)), x, self.full(0, like))

    def is_finite(self, x: ir.Value) -> ir.Value:
        if self.type_of(x).dtype.kind == "c":
            return self.op("bitwise_and", *(self.is_finite(self.op(part, x)) for part in ("real", "imag")))
        return self.op("less", self.op("absolute", x), self.full(float("inf"), self.type_of(x)))

    def repeat(self, step: Step, values: dict[ir.Value, ir.Value]) -> None:
        """Make a step again, on the counterparts of its operands, and note those of its results."""
        self.b.location, operands = step.location, [values[x] for x in step.operands]
        if isinstance(step, Call) and step.body.function in self.attentions:
            # Its mask leaves no zeros in its results, which would cost every later product a search for them.
            values.update(zip(step.results, self.inline(step.body.moved(values.__getitem__), [])))
        elif not isinstance(step, Op):
            bodies = [body.moved(values.__getitem__) for body in step.bodies]
            if not self.makes_checks and any(isinstance(x, Op) and x.name == "check" for x in _within(step)):
                bodies = list(map(self.rebuilt, bodies))
            results = self.b.control_like(step, values, bodies)
            values.update(zip(step.results, results))
            if not self.masked.isdisjoint(operands) or chooses(step):
                self.masked.update(results)
        elif step.result is not None:
            values[step.result] = self.op(step.name, *operands, **step.attributes)
            if chooses(step) and 0 in map(self.constant_of, operands[1:]):
                self.masked.add(values[step.result])
            elif self.masked and step.name in ("add", "subtract") and any(map(self._is_dense, operands)):
                # Only the function's own sums: a tangent or a cotangent that is passed in is often zero.
                self.masked.discard(values[step.result])
        elif self.makes_checks:
            self.op(step.name, *operands, **step.attributes)

    def constant_of(self, x: ir.Value) -> Any:
        """What every element is, or None if that is not known."""
        op = self.b.producers.get(x)
        return op.attributes["value"] if op is not None and op.name == "constant" else None

    def inline(self, body: Body, arguments: Sequence[ir.Value]) -> Values:
        values = body.bind(arguments, lambda value: value)
        for step in body.function.steps:
            self.repeat(step, values)
        return [values[result] for result in body.results]

    def rebuilt(self, body: Body) -> Body:
        return self.b.body(list(map(type_of, body.parameters)), lambda *given: self.inline(body, given), body.stem)

    def rule_of(self, call: Call, varied: set[ir.Value]) -> Rule | None:
        if call.rule is None or not (self.follows_rules or self.b.rules[call.rule].is_linear):
            return None
        require(call.rule < len(self.b.rules), "a custom derivative is Python code, which the text of IR does not hold")
        closed = [False] * len(call.arguments) + [x in varied for x in call.body.captures]
        if self.dependence.between(call.body.function, closed, [True] * len(call.results)):
            raise refusal(
                call,
                "This function has a custom derivative, but closes over a value that is being differentiated. "
                "Its rule says nothing of that value.",
                "pass the value as an argument, or close over fs.stop_gradient of it.",
            )
        return self.b.rules[call.rule]

    def body(self, given: Values, fill: Callable[..., Values], stem: str, rows: int = 0, masks: bool = False) -> Body:
        """A body for `given`, of which the last `rows` come a row at a time. With `masks`, a turn masks the carries."""
        count = len(given) - rows
        types = [TensorType(shape[n >= count :], dtype) for n, (shape, dtype) in enumerate(map(self.type_of, given))]

        def marked(*parameters: ir.Value) -> Values:
            self.masked.update(parameters[: count if masks else 0])
            self.inherit(parameters, given)
            return fill(*parameters)

        return self.b.body(types, marked, stem, repeats=stem in ("loop", "test"))

    def inherit(self, values: Sequence[ir.Value], models: Sequence[ir.Value]) -> Values:
        """`values`, each now masked if its model is."""
        self.masked.update(x for x, model in zip(values, models) if model in self.masked)
        return list(values)

    def branch(self, predicate: ir.Value, *arms: Callable[[], Values]) -> Values:
        bodies = [self.b.body([], arm, "branch") for arm in arms]
        results = self.b.if_(predicate, *bodies)
        self.masked.update(results)
        return results


def replaced(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


class Sums(dict[ir.Value, ir.Value]):
    """The cotangent so far of each varied value of one function."""

    def __init__(self, w: Writer, varied: set[ir.Value]) -> None:
        self._w, self._varied = w, varied

    def add(self, values: Sequence[ir.Value], cotangents: Sequence[ir.Value | None]) -> None:
        for x, g in zip(values, cotangents):
            if g is not None and x in self._varied:
                self[x] = self._w.add(self.get(x), g)

    def seed(self, arguments: Sequence[ir.Value], totals: Sequence[ir.Value | None]) -> None:
        """Start from the caller's totals. That of an argument that is not varied here stays as it is."""
        self.update((x, total) for x, total in zip(arguments, totals) if total is not None)

    def take(self, values: Sequence[ir.Value]) -> Derivatives:
        return [self.pop(x, None) if x in self._varied else None for x in values]
