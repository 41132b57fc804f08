"""The statements and expressions of `forward` and `train`, checked and flattened into steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from fusile.importers.ns import checked, syntax
from fusile.importers.ns.arguments import match_arguments
from fusile.importers.ns.constants import Constants, Number, Type, describe, folded
from fusile.importers.ns.shapes import Misfit, Outcome, Rules
from fusile.importers.ns.sizes import MAX_ELEMENTS, MAX_RANK, MAX_SIZE, Dynamic, Shape, Size, Sizes
from fusile.importers.ns.syntax import Position


class Function(NamedTuple):
    op: str
    rule: Callable[..., Outcome]
    parameters: tuple[str, ...] = ("t",)
    """The name of each says how its argument is read. A last one with a star takes one argument or more."""
    defaults: Mapping[str, Number] = {}


TENSOR_PARAMETERS = {"t", "a", "b", "logits", "one_hot", "update"}
FUNCTIONS = {
    function.op: function
    for function in (
        *(Function(op, Rules.same) for op in ("identity", "relu", "gelu", "sigmoid", "tanh", "silu")),
        Function("leaky_relu", Rules.same, ("t", "slope"), {"slope": checked.LEAKY_SLOPE}),
        Function("dropout", Rules.same, ("t", "rate"), {"rate": checked.DROPOUT_RATE}),
        Function("softmax", Rules.softmax, ("t", "axis"), {"axis": -1}),
        Function("cross_entropy", Rules.cross_entropy, ("logits", "one_hot")),
        Function("concat", Rules.concat, ("a", "b", "axis")),
        Function("transpose", Rules.transpose),
        Function("reshape", Rules.reshape, ("t", "*size")),
        Function("slice", Rules.slice, ("t", "axis", "start", "stop")),
        Function("index", Rules.index, ("t", "axis", "*index")),
        Function("scatter", Rules.scatter, ("t", "axis", "update", "*index")),
    )
}
FUNCTIONS["swish"] = FUNCTIONS["silu"]
FUNCTIONS_IN_ANY_CASE = {folded(name): function for name, function in FUNCTIONS.items()}
PIPED = "->"
"""The name by which a stage of a pipeline gets its first argument. No file can spell it."""


class Tensor(NamedTuple):
    number: int
    shape: Shape


Value = Tensor | Number | None
"""Numbers stay numbers until they meet a tensor. None is the value of an expression with a fault."""


@dataclass
class Context:
    """What the methods of one network share."""

    constants: Constants
    sizes: Sizes
    layers: Mapping[str, checked.Layer]
    weights: Mapping[str, tuple[int, ...]]
    forward: Body | None = None


class Body:
    def __init__(self, method: syntax.Method, parameters: Mapping[str, Type | None], context: Context) -> None:
        self.method, self.parameters, self.context = method, parameters, context
        self.constants, self.sizes, self.faults = context.constants, context.sizes, context.constants.faults
        self.names: dict[str, Value] = {
            name: Tensor(number, type.shape) if type else None for number, (name, type) in enumerate(parameters.items())
        }
        self.fixed: set[str] = set()
        self.steps: list[tuple[checked.Step, Shape]] = []
        self.result: Tensor | None = None
        self.returned_at: Position | None = None
        for statement in method.body:
            value = self.evaluate(statement.value)
            if isinstance(statement, syntax.Assignment):
                self.assign(statement, value)
            elif self.returned_at is None:
                self.result, self.returned_at = self.tensor(value, statement.at), statement.at
        if self.returned_at is None:
            self.faults.add(method.at, f"'{method.name}' is missing a return statement")

    def finish(self) -> checked.Method:
        """For a network without faults, once all of it has been seen."""
        assert self.result is not None
        final = self.sizes.final
        parameters = {
            name: checked.Type(final(type.shape), type.dtype) for name, type in self.parameters.items() if type
        }
        steps = tuple(replace(step, shape=final(shape)) for step, shape in self.steps)
        return checked.Method(parameters, steps, self.result.number, self.method.at)

    def assign(self, statement: syntax.Assignment, value: Value) -> None:
        name, at = statement.name, statement.at
        if statement.keyword is None and name not in self.names:
            self.faults.add(at, f"Unknown name '{name}'; declare it with var or let")
        elif statement.keyword is None and name in self.fixed:
            self.faults.add(at, f"Cannot assign to '{name}' again: declare it with var instead of let")
        elif statement.keyword == "let":
            self.fixed.add(name)
        else:
            self.fixed.discard(name)
        if statement.annotation and (declared := self.constants.type(statement.annotation, self.sizes)):
            if isinstance(value, Tensor):
                shape = self.sizes.unify_shapes(value.shape, declared.shape, at, f"the type of '{name}'")
                value = None if shape is None else Tensor(value.number, shape)
            elif value is not None and self.sizes.unify_shapes((), declared.shape, at, f"the type of '{name}'") is None:
                value = None
        self.names[name] = value

    def evaluate(self, node: syntax.Expression) -> Value:
        match node:
            case syntax.Name():
                return self.look_up(node)
            case syntax.Call():
                return self.call(node)
            case syntax.Negation():
                x = self.evaluate(node.operand)
                if isinstance(x, Tensor):
                    return self.emit("negate", [x], node.at, lambda rules: rules.same(x.shape))
                return None if x is None else -x
            case syntax.Chain():
                value = self.evaluate(node.first)
                for link in node.links:
                    value = self.pipe(value, link) if link.operator == "->" else self.operate(value, link)
                return value
            case _:
                return self.constants.number(node)

    def look_up(self, node: syntax.Name) -> Value:
        name, context = node.text, self.context
        if name in self.names:
            return self.names[name]
        weight = f"{name}_w" if name in context.layers else name
        if type(layer := context.layers.get(name)) is checked.Layer:
            return None
        if layer and weight not in layer.weights:
            self.faults.add(node.at, f"Layer '{name}' has no single weight to stand for; apply it with '-> {name}'")
        elif weight in context.weights:
            shape = tuple(size or Dynamic() for size in context.weights[weight])
            return self.emit("weight", [], node.at, lambda _: (shape, (weight,)))
        elif name in self.constants.values or name == "Dynamic":
            return self.constants.number(node)
        else:
            self.faults.unknown(node.at, "name", name, chain(self.names, context.layers, *self.constants.values.maps))
        return None

    def operate(self, left: Value, link: syntax.Link) -> Value:
        op, right = link.operator, self.evaluate(link.operand)
        if op != "@" and not isinstance(left, Tensor) and not isinstance(right, Tensor):
            return self.constants.fold(op, left, right, link.at)
        a, b = self.tensor(left, link.at), self.tensor(right, link.at)
        if a is None or b is None:
            return None
        if op == "@":
            return self.emit(op, [a, b], link.at, lambda rules: (rules.matmul(a.shape, b.shape), ()))
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            return self.emit(op, [a, b], link.at, lambda rules: (rules.elementwise(f"'{op}'", a.shape, b.shape), ()))
        return self.emit(op, [a, b], link.at, lambda _: (a.shape or b.shape, ()))

    def pipe(self, value: Value, link: syntax.Link) -> Value:
        """`x -> f(y)` is `f(x, y)`. The first argument is read first, before a pipeline in `y` can replace it."""
        stage = link.operand
        assert isinstance(stage, syntax.Name | syntax.Call)
        call = stage if isinstance(stage, syntax.Call) else syntax.Call(stage.at, stage.text, ())
        self.names[PIPED] = value
        first = syntax.Argument(link.at, None, syntax.Name(link.at, PIPED))
        return self.call(replace(call, arguments=(first, *call.arguments)), unknown="layer")

    def call(self, call: syntax.Call, unknown: str = "function") -> Value:
        if layer := self.context.layers.get(call.callee):
            (x,) = self.tensors(call, ["t"])
            return x and self.emit("layer", [x], call.at, lambda rules: (rules.layer(layer, x.shape), (layer.name,)))
        if call.callee == "forward" and self.method.name == "train":
            return self.call_forward(call)
        if function := FUNCTIONS_IN_ANY_CASE.get(folded(call.callee)):
            return self.call_function(call, function)
        if call.callee == "forward":
            self.faults.add(call.at, "'forward' cannot call itself")
        else:
            self.faults.unknown(call.at, unknown, call.callee, chain(FUNCTIONS, self.context.layers))
        for argument in call.arguments:
            self.evaluate(argument.value)
        return None

    def call_forward(self, call: syntax.Call) -> Value:
        forward = self.context.forward
        if forward is None:
            return None
        arguments, types = self.tensors(call, list(forward.parameters)), list(forward.parameters.values())
        passed: dict[Size, Size] = {}
        for argument, type in zip(arguments, types):
            if argument is None or type is None:
                return None
            # The callee's own `Dynamic`s must not learn anything from this call.
            settled = [self.sizes.settle(size) for size in type.shape]
            wanted = tuple(passed.setdefault(s, Dynamic(s.name)) if isinstance(s, Dynamic) else s for s in settled)
            shape = self.sizes.unify_shapes(argument.shape, wanted, call.at, "the argument of 'forward'")
            if shape is None:
                return None
            passed.update(zip(settled, shape))
        if forward.result is None:
            return None
        settled = [self.sizes.settle(size) for size in forward.result.shape]
        result = tuple(passed.get(size, Dynamic()) if isinstance(size, Dynamic) else size for size in settled)
        return self.emit("forward", [x for x in arguments if x], call.at, lambda _: (result, ()))

    def call_function(self, call: syntax.Call, function: Function) -> Value:
        *_, last = parameters = function.parameters
        repeated = last.startswith("*") and all(argument.keyword is None for argument in call.arguments)
        rest = call.arguments[len(parameters) :] if repeated else ()
        head = replace(call, arguments=call.arguments[: len(call.arguments) - len(rest)])
        names = [name.lstrip("*") for name in parameters]
        given = match_arguments(head, [(name,) for name in names], function.defaults, self.faults)
        values = [self.argument(name, given[name]) if name in given else function.defaults.get(name) for name in names]
        values += [self.argument(names[-1], argument.value) for argument in rest]
        if None in values:
            return None
        operands = [value for value in values if isinstance(value, Tensor)]
        arguments = [value.shape if isinstance(value, Tensor) else value for value in values]
        return self.emit(function.op, operands, call.at, lambda rules: function.rule(rules, *arguments))

    def argument(self, parameter: str, node: syntax.Expression) -> Any:
        if parameter == "size" and isinstance(node, syntax.Name) and node.text not in self.names:
            if self.constants.is_dynamic(node.text):
                return Dynamic(node.text)
            if node.text in self.sizes.symbols:
                return self.sizes.symbols[node.text]
        value = self.evaluate(node)
        if parameter in TENSOR_PARAMETERS or value is None:
            return self.tensor(value, node.at)
        if isinstance(value, Tensor):
            self.faults.add(node.at, f"'{parameter}' must be a constant, not a tensor")
        elif parameter == "slope":
            return float(value)
        elif parameter == "rate":
            return self.constants.rate(value, node.at)
        elif parameter == "size" and value != -1:
            return self.constants.size(value, node.at, "A size of reshape")
        elif value != int(value):
            self.faults.add(node.at, f"'{parameter}' must be an integer, not {describe(value)}")
        elif abs(value) > MAX_SIZE:
            self.faults.add(node.at, f"'{parameter}' is out of range: {value} is beyond the limit of {MAX_SIZE}")
        else:
            return int(value)
        return None

    def tensors(self, call: syntax.Call, parameters: Sequence[str]) -> list[Tensor | None]:
        given = match_arguments(call, [(name,) for name in parameters], (), self.faults)
        return [self.argument("t", given[name]) if name in given else None for name in parameters]

    def tensor(self, value: Value, at: Position) -> Tensor | None:
        if isinstance(value, Number):
            return self.emit("number", [], at, lambda _: ((), (float(value),)))
        return value

    def emit(self, op: str, operands: list[Tensor], at: Position, rule: Callable[[Rules], Outcome]) -> Tensor | None:
        try:
            shape, constants = rule(Rules(self.sizes, at))
            elements = math.prod(size for size in map(self.sizes.resolve, shape) if isinstance(size, int))
            if op != "weight" and (elements > MAX_ELEMENTS or len(shape) > MAX_RANK):
                limits = f"{MAX_ELEMENTS} elements and {MAX_RANK} axes"
                raise Misfit(f"{self.sizes.show(shape)} is too large: the limits are {limits}")
        except Misfit as misfit:
            if misfit.args:
                self.faults.add(at, str(misfit))
            return None
        self.steps.append((checked.Step(op, tuple(x.number for x in operands), constants, (), at), shape))
        return Tensor(len(self.parameters) + len(self.steps) - 1, shape)
