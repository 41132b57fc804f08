"""The checker of names and shapes: from a syntax tree to checked networks, or to all of its faults at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from fusile.importers.ns import checked, syntax
from fusile.importers.ns.bodies import Body, Context
from fusile.importers.ns.constants import Constants, Type
from fusile.importers.ns.faults import Faults, InvalidSource
from fusile.importers.ns.layer_kinds import define_layers
from fusile.importers.ns.sizes import Dynamic, Shape, Sizes, fresh
from fusile.importers.ns.syntax import Position

Named = TypeVar("Named", syntax.Network, syntax.Port, syntax.Method, syntax.Parameter)


def check(file: syntax.File) -> dict[str, checked.Network]:
    """The file's networks by name, in its order. Raises one `InvalidSource` that holds every fault."""
    faults = Faults()
    constants = Constants(file.aliases, faults)
    if not file.networks:
        faults.add(Position(1, 1), "The file defines no network")
    _by_name(file.networks, "network", faults)
    networks = [_Network(node, constants) for node in file.networks]
    if faults:
        raise InvalidSource("Static shape/type errors:", faults)
    return {network.node.name: network.finish() for network in networks}


def _by_name(nodes: Iterable[Named], kind: str, faults: Faults) -> dict[str, Named]:
    first: dict[str, Named] = {}
    for node in nodes:
        if first.setdefault(node.name, node) is not node:
            faults.add(node.at, f"Duplicate {kind} '{node.name}', first defined at {first[node.name].at}")
    return first


def _batch_of(input: Shape, declared: Shape) -> Shape:
    """What `train` must take: the input's rows, though not as many of them. The input may be one row's features."""
    if len(input) == 1 and len(declared) == 2 and isinstance(input[0], int):
        return Dynamic(), *input
    return (Dynamic(), *input[1:]) if len(input) > 1 and isinstance(input[0], int) else input


class _Network:
    def __init__(self, node: syntax.Network, outer: Constants) -> None:
        self.node, self.faults = node, outer.faults
        before = len(self.faults)
        self.constants = Constants((m for m in node.members if isinstance(m, syntax.Alias)), self.faults, outer)
        self.sizes = Sizes(self.faults)
        ports = _by_name((m for m in node.members if isinstance(m, syntax.Port)), "declaration", self.faults)
        self.ports = {name: self.constants.type(port.annotation, self.sizes) for name, port in ports.items()}
        self.layers = define_layers((m for m in node.members if isinstance(m, syntax.Layer)), self.constants)
        self.methods = _by_name((m for m in node.members if isinstance(m, syntax.Method)), "method", self.faults)
        if "forward" not in self.methods:
            self.faults.add(node.at, f"Network '{node.name}' is missing its 'forward' method")
        self.check_methods()
        if self.sizes.symbols and len(self.faults) == before:
            self.check_methods()  # A slice or a reshape may have met a symbol before the line that binds it.

    def check_methods(self) -> None:
        weights = {name: shape for layer in self.layers.values() for name, shape in layer.weights.items()}
        context = Context(self.constants, self.sizes, self.layers, weights)
        self.input, self.output = self.ports.get("input"), self.ports.get("output")
        self.forward = self.train = None
        if method := self.methods.get("forward"):
            self.forward = context.forward = Body(method, self.parameters(method), context)
            self.check_output(self.forward)
        if method := self.methods.get("train"):
            self.train = self.check_train(method, context)

    def check_train(self, method: syntax.Method, context: Context) -> Body:
        """An untyped second parameter has the output's type, as labels do, unless only the input's type fits."""
        before, met = len(self.faults), dict(self.sizes.met)
        is_open = len(method.parameters) > 1 and method.parameters[1].annotation is None
        for second in (self.output, self.input, self.output) if is_open else (self.output,):  # The last is reported.
            del self.faults[before:]
            self.sizes.met = dict(met)
            body = Body(method, self.parameters(method, second), context)
            self.check_loss(body)
            if len(self.faults) == before:
                break
        return body

    def parameters(self, method: syntax.Method, second: Type | None = None) -> dict[str, Type | None]:
        nodes = method.parameters or [syntax.Parameter(method.at, "input", None)]
        types: dict[str, Type | None] = {}
        for position, node in enumerate(_by_name(nodes, "parameter", self.faults).values()):
            defines_input = position == 0 and method.name == "forward" and "input" not in self.ports
            default = second if method.name == "train" and position == 1 else self.input
            type = default and Type(fresh(default.shape), default.dtype)
            if node.annotation:
                expected = type
                type = self.constants.type(node.annotation, self.sizes, expected.dtype if expected else "float32")
                if position == 0 and type and expected:
                    wanted = _batch_of(expected.shape, type.shape) if method.name == "train" else expected.shape
                    shape = self.sizes.unify_shapes(type.shape, wanted, node.at, "the input")
                    type = type if shape is None else Type(shape, type.dtype)
            elif defines_input:
                self.faults.add(node.at, f"The type of '{node.name}' is missing: declare the network's input")
            if defines_input:
                self.input = type
            types[node.name] = type
        return types

    def check_output(self, body: Body) -> None:
        returns = self.constants.type(body.method.returns, self.sizes) if body.method.returns else None
        if body.result is None or body.returned_at is None:
            return
        shape = body.result.shape
        for declared in filter(None, (returns, self.output)):
            what = "the output of 'forward'"
            shape = self.sizes.unify_shapes(shape, fresh(declared.shape), body.returned_at, what) or shape
        self.output = self.output or returns or Type(shape)

    def check_loss(self, body: Body) -> None:
        annotation = body.method.returns
        if annotation and (declared := self.constants.type(annotation, self.sizes)) and declared.shape:
            self.faults.add(annotation.at, f"'train' must return a scalar, not {self.sizes.show(declared.shape)}")
        elif body.result and body.returned_at and body.result.shape:
            self.faults.add(body.returned_at, f"'train' must return a scalar, not {self.sizes.show(body.result.shape)}")

    def finish(self) -> checked.Network:
        assert self.forward and self.forward.result and self.output
        forward, train = self.forward.finish(), self.train.finish() if self.train else None
        output = checked.Type(self.sizes.final(self.forward.result.shape), self.output.dtype)
        return checked.Network(
            self.node.name, next(iter(forward.parameters.values())), output, self.layers, forward, train
        )
