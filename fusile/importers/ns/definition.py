"""A checked network's methods as Python functions, whose lines are those of the .ns file.

So the IR, `explain()` and errors at run time point at the user's own source, and a trace has no tree to guard.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fusile.importers.ns import batches, checked
from fusile.importers.ns.checked import Method, Network, Step
from fusile.importers.ns.operations import Pass
from fusile.importers.ns.syntax import Position
from fusile.nn.errors import bad_value
from fusile.nn.module import Array

ROWS = "rows"
"""The symbol for the first `Dynamic` size of each input."""

_UFUNCS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}


class Definition:
    """All of a model but its arrays. Being callable, it is structure in a pytree, and so is never looked into."""

    def __init__(self, network: Network, file: str) -> None:
        self.network, self.file = network, file
        methods = {"forward": network.forward, "train": network.train}
        self.methods = {name: batches.with_any_rows(network, method) for name, method in methods.items() if method}
        self.takes_one_row = batches.takes_one_row(network)
        self.mixture = next((layer for layer in network.layers.values() if isinstance(layer, checked.MoE)), None)
        self._functions: dict[str, Callable[..., Array]] = {}
        for name, method in self.methods.items():
            self._functions[name] = self._translated(name, method)

    def __call__(self, method: str, run: Pass, *inputs: Array) -> Array:
        return self._functions[method](run, *inputs)

    def parameters(self, method: str) -> Mapping[str, checked.Type]:
        if method not in self.methods:
            cause = f"{self.network.name} has no `{method}` method, so it has no loss."
            raise bad_value(cause, "write one, or train it with fs.nn.fit and a loss of your choice.")
        return self.methods[method].parameters

    def input_sizes(self, method: str) -> list[tuple[int | str, ...]]:
        """The shape of each parameter's batch. The `Dynamic` sizes of one are `ROWS`, size2, size3..."""
        shapes = []
        for type_ in self.parameters(method).values():
            symbols = itertools.chain([ROWS], (f"size{number}" for number in itertools.count(2)))
            shape = (None, *type_.shape) if method == "forward" and self.takes_one_row else type_.shape
            shapes.append(tuple(next(symbols) if size is None else size for size in shape))
        return shapes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self.network == other.network

    def __hash__(self) -> int:
        return hash(self.network.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self.network, self.file)

    def __repr__(self) -> str:
        return self.network.name

    def _translated(self, name: str, method: Method) -> Callable[..., Array]:
        """`def name(run, v0, ...)`, with a statement for each step. The user's names enter only as string literals."""
        count = len(method.parameters)
        function: Any = _statement(f"def {name}(run, {_values(range(count))}): return v{method.result}", method.at)
        function.body[:0] = [
            _statement(f"v{number} = {self._expression(step)}", step.at)
            for number, step in enumerate(method.steps, count)
        ]
        scope = dict(self._functions)
        exec(compile(ast.Module([function], []), self.file, "exec"), scope)
        return scope[name]

    def _expression(self, step: Step) -> str:
        operands = _values(step.operands)
        match step.op:
            case "forward":
                return f"forward(run, {operands})"
            case "layer":
                return _application(self.network.layers[str(step.constants[0])], operands)
            case "@":
                return _call("matmul", operands)
            case op if op in _UFUNCS:
                return _call("elementwise", operands, _UFUNCS[op])
            case op if op in checked.ACTIVATIONS:
                return _call("activation", operands, op, *step.constants)
        return _call(step.op, operands, *step.constants)


def _application(layer: checked.Layer, x: str) -> str:
    match layer:
        case checked.Dense():
            return _call("activation", _call("dense", x, layer.name), layer.activation)
        case checked.Dropout():
            return _call("dropout", x, layer.rate)
        case checked.LayerNorm():
            return _call("layer_norm", x)
        case checked.Embedding():
            return _call("embedding", x, layer.name)
        case checked.Attention():
            return _call("attention", x, layer.name, layer.num_heads, layer.causal)
    return _call("experts", x, layer.name)


def _call(operation: str, operands: str, *constants: object) -> str:
    return f"run.{operation}({', '.join(filter(None, [operands, *map(repr, constants)]))})"


def _values(numbers: Iterable[int]) -> str:
    return ", ".join(f"v{number}" for number in numbers)


def _statement(text: str, at: Position) -> ast.stmt:
    """Its columns are left out, since a traceback would underline the wrong part of the user's line."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt | ast.expr | ast.arg):
            node.lineno = node.end_lineno = at.line
            node.col_offset = node.end_col_offset = -1
    return statement
