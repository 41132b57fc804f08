"""From protocol buffers to a graph: checked, in order, with functions inlined and every name made unique."""

from __future__ import annotations

import inspect
import zlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusile.importers.onnx import registry, schemas
from fusile.importers.onnx.errors import Unsupported, invalid
from fusile.importers.onnx.files import ExternalData
from fusile.importers.onnx.graph import Definition, Graph, Node, Stream
from fusile.importers.onnx.structure import callee_of, in_order, label_of, require_finite
from fusile.importers.onnx.tensors import array_of, dense_array_of


@dataclass(frozen=True)
class Scope:
    """What the names in a node mean."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    """The unique name for each of the file's."""
    attributes: Mapping[str, tuple[Any, Scope]] = field(default_factory=dict)
    """Those of the function that it is in, each with the scope in which it was written."""


class Reader:
    def __init__(self, external: ExternalData, functions: Sequence[Any] = ()) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        """The initializers of every graph."""
        self._external = external
        self._functions = {(schemas.domain_of(f), f.name, f.overload): f for f in functions}
        self._uses: dict[str, int] = {}
        self._missing: dict[str, None] = {}

    def model(self, proto: Any) -> Graph:
        if not proto.HasField("graph") or not proto.graph.output:
            raise invalid("it has no graph, or its graph has no outputs")
        # Before version 3 of the format there was only the first opset.
        opsets = schemas.opsets_of(proto.opset_import) or ({"": 1} if proto.ir_version in (1, 2) else {})
        require_finite(proto.graph.node, self._functions)
        graph = self._graph(proto.graph, Scope(opsets))
        self._require_operators()
        return graph

    def function(self, function: Any, call: Any, opsets: Mapping[str, int]) -> Graph:
        """A function as a graph, with the attributes of one call and an input for each of that call's."""
        inputs = tuple(name and self._unique(name) for name in call.input)
        nodes: list[Node] = []
        outputs = self._inline(function, call, inputs, Scope(opsets), nodes)
        self._require_operators()
        return Graph(inputs, tuple(nodes), tuple(outputs))

    def _require_operators(self) -> None:
        if self._missing:
            raise Unsupported(
                f"The model needs ONNX operators that are not supported: {', '.join(self._missing)}.\n"
                "Fix: export it without them. docs/onnx.md lists the operators."
            )

    def _graph(self, proto: Any, outer: Scope) -> Graph:
        scope = replace(outer, names=outer.names.new_child())
        inputs = tuple(self._define(value.name, scope) for value in proto.input)
        initializers = [(tensor.name, array_of(tensor, self._external)) for tensor in proto.initializer]
        initializers += [(each.values.name, dense_array_of(each, self._external)) for each in proto.sparse_initializer]
        defaults = dict(scope.names.maps[0])
        for name, array in initializers:
            self.arrays[defaults.pop(name, "") or self._define(name, scope)] = array
        nodes: list[Node] = []
        self._read_nodes(proto.node, scope, nodes)
        return Graph(inputs, tuple(nodes), tuple(_found(value.name, scope, "an output") for value in proto.output))

    def _unique(self, name: str) -> str:
        """The first value of a name keeps it, so the main graph's inputs and initializers keep theirs."""
        unique = name
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name]}"
        self._uses[unique] = 1
        return unique

    def _define(self, name: str, scope: Scope, unique: str | None = None) -> str:
        if not name or not isinstance(name, str):
            raise invalid("a value has no name, or one that is not text")
        if name in scope.names.maps[0]:
            raise invalid(f"the value {name!r} is defined twice")
        scope.names[name] = self._unique(name) if unique is None else unique
        return scope.names[name]

    def _read_nodes(self, protos: Sequence[Any], scope: Scope, nodes: list[Node]) -> None:
        for proto in in_order(list(protos), scope.names):
            inputs = tuple(name and _found(name, scope, f"an input of {label_of(proto)}") for name in proto.input)
            if function := self._functions.get(callee_of(proto)):
                results = self._inline(function, proto, inputs, scope, nodes)
                for name, result in zip(proto.output, results):
                    if name:
                        self._define(name, scope, result)
            elif node := self._node(proto, _trimmed(inputs), scope):
                nodes.append(node)

    def _inline(self, function: Any, call: Any, inputs: Sequence[str], outer: Scope, nodes: list[Node]) -> list[str]:
        """Add a function's nodes, and give the names of the results that the call takes."""
        if len(inputs) > len(function.input) or len(_trimmed(call.output)) > len(function.output):
            raise invalid(f"{label_of(call)} has more inputs or outputs than its function")
        names = ChainMap(dict.fromkeys(function.input, "") | dict(zip(function.input, inputs)))
        opsets = {**outer.opsets, **schemas.opsets_of(function.opset_import)}
        scope = Scope(opsets, names)
        defaults = {attribute.name: (attribute, scope) for attribute in function.attribute_proto}
        scope = replace(scope, attributes=defaults | _attributes_of(call, outer))
        self._read_nodes(function.node, scope, nodes)
        taken = zip(function.output, call.output)
        return [wanted and _found(name, scope, f"an output of {function.name}") for name, wanted in taken]

    def _node(self, proto: Any, inputs: tuple[str, ...], scope: Scope) -> Node | None:
        """None if its operator is missing. Reading goes on, so that one error can name them all."""
        domain, op_type, label = schemas.domain_of(proto), proto.op_type, label_of(proto)
        if not isinstance(domain, str) or not isinstance(op_type, str) or domain not in scope.opsets:
            raise invalid(f"{label} is in the domain {domain or 'ai.onnx'!r}, for which no opset is imported")
        opset, given = scope.opsets[domain], _attributes_of(proto, scope)
        operator, schema = registry.find(domain, op_type, opset), schemas.schema_of(domain, op_type, opset)
        attributes = {name: self._attribute(*written, label) for name, written in given.items()}
        outputs = _trimmed([name and self._define(name, scope) for name in proto.output])
        if operator is None and not schemas.has_body(schema):
            self._missing[f"{domain + '.' if domain else ''}{op_type} (opset {opset})"] = None
            return None
        if schema is not None:
            schemas.require_fit(schema, label, inputs, outputs, {name: each for name, (each, _) in given.items()})
        alike = schemas.alike_inputs(schema, inputs)
        if operator is None:
            call = type(proto)(op_type=op_type, domain=domain, input=inputs, output=outputs)
            for name, (attribute, _) in given.items():
                call.attribute.append(attribute)
                call.attribute[-1].name = name
            definition = Definition(call.SerializeToString(), tuple(scope.opsets.items()))
            return Node(op_type, label, definition, inputs, outputs, {}, alike)
        attributes.pop("consumed_inputs", None)  # A hint about memory, in the first opset.
        if "outputs" in operator.signature.parameters:
            attributes["outputs"] = len(outputs)
        if "key" in operator.signature.parameters:
            attributes["key"] = Stream(zlib.crc32(repr(outputs).encode()))
        inputs = _bound(operator.signature, label, inputs, attributes)
        return Node(op_type, label, operator, inputs, outputs, attributes, alike)

    def _attribute(self, proto: Any, scope: Scope, label: str) -> Any:
        match proto.type:
            case proto.FLOAT | proto.INT:
                return proto.f if proto.type == proto.FLOAT else proto.i
            case proto.FLOATS | proto.INTS:
                return tuple(proto.floats if proto.type == proto.FLOATS else proto.ints)
            case proto.STRING:
                return proto.s.decode(errors="replace")
            case proto.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case proto.TENSOR:
                return array_of(proto.t, self._external)
            case proto.SPARSE_TENSOR:
                return dense_array_of(proto.sparse_tensor, self._external)
            case proto.GRAPH:
                return self._graph(proto.g, scope)
            case proto.TYPE_PROTO:
                return None  # Values carry their own types.
        raise invalid(f"the attribute {proto.name!r} of {label} is of no type that an operator takes")


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((position + 1 for position, name in enumerate(names) if name), default=0)])


def _found(name: str, scope: Scope, role: str) -> str:
    if name not in scope.names:
        raise invalid(f"{name!r}, which is {role}, is not defined")
    return scope.names[name]


def _attributes_of(node: Any, scope: Scope) -> dict[str, tuple[Any, Scope]]:
    """One that refers to an attribute of the function around it is absent if that is."""
    found = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else (a, scope) for a in node.attribute}
    return {name: written for name, written in found.items() if written}


def _bound(
    signature: inspect.Signature, label: str, inputs: tuple[str, ...], attributes: dict[str, Any]
) -> tuple[str, ...]:
    """The inputs, with an empty name for each that is left out and has no default."""
    parameters = signature.parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in attributes.keys() - {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}:
            raise Unsupported(f"The attribute {name!r} of {label} is not supported.")
    required = sum(each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters)
    inputs += ("",) * (required - len(inputs))
    try:
        signature.bind(*inputs, **attributes)
    except TypeError as error:
        raise Unsupported(f"The inputs and attributes of {label} are not supported: {error}.") from None
    return inputs
