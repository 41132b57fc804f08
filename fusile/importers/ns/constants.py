"""What is known before a network runs: aliases, arithmetic on numbers, and types."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from fusile.importers.ns import checked, syntax
from fusile.importers.ns.faults import Faults
from fusile.importers.ns.sizes import MAX_RANK, MAX_SIZE, Dynamic, Shape, Size, Sizes
from fusile.importers.ns.syntax import Position

DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "bool")
REFUSED_DTYPES = ("fp8", "fp4")
TRUTHS = {"true": True, "false": False}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_NUMBER = 3.4e38

Number = int | float
Constant = Number | str | syntax.Tensor
"""A string is a word of the language: `Dynamic`, a dtype, an activation or a truth value."""


def folded(name: str) -> str:
    """One spelling for `LeakyReLU` and `leaky_relu`."""
    return name.lower().replace("_", "")


ACTIVATIONS = {folded(name): name for name in checked.ACTIVATIONS} | {
    "swish": "silu",
    "linear": "identity",
    "none": "identity",
}


class Type(NamedTuple):
    shape: Shape
    dtype: str = "float32"


class Constants:
    """The aliases of a file, or those of a network over its file's."""

    def __init__(self, aliases: Iterable[syntax.Alias], faults: Faults, outer: Constants | None = None) -> None:
        self.faults = faults
        self.values: ChainMap[str, Constant | None] = outer.values.new_child() if outer else ChainMap()
        first: dict[str, syntax.Alias] = {}
        repeats = [alias for alias in aliases if first.setdefault(alias.name, alias) is not alias]
        self.values.update(dict.fromkeys(first))
        self._define(first)
        for alias in repeats:
            if self.evaluate(alias.value) != self.values[alias.name]:
                faults.add(alias.at, f"Duplicate alias '{alias.name}', first defined at {first[alias.name].at}")

    def _define(self, aliases: dict[str, syntax.Alias]) -> None:
        """Evaluates each alias after those that it names: depth first, on a stack of our own, as chains may be long."""
        waiting = set(aliases)
        for root in aliases:
            path = {root: _names_in(aliases[root].value)} if root in waiting else {}
            while path:
                name, rest = path.popitem()
                needed = next(rest, None)
                if needed is None:
                    self.values[name] = self.evaluate(aliases[name].value)
                    waiting.remove(name)
                    continue
                path[name] = rest
                if needed.text in path:
                    self.faults.add(needed.at, f"Alias cycle: '{needed.text}' is defined in terms of itself")
                elif needed.text in waiting:
                    path[needed.text] = _names_in(aliases[needed.text].value)

    def evaluate(self, node: syntax.Expression | syntax.Tensor) -> Constant | None:
        match node:
            case syntax.Tensor():
                return node
            case syntax.Number():
                return self.bounded(node.value, node.at)
            case syntax.String():
                return node.text
            case syntax.Name(text=name) if name in self.values:
                return self.values[name]
            case syntax.Name(text=name):
                if (
                    name in ("Dynamic", *DTYPES, *REFUSED_DTYPES)
                    or folded(name) in TRUTHS
                    or folded(name) in ACTIVATIONS
                ):
                    return name
                self.faults.unknown(node.at, "name", name, chain(["Dynamic"], *self.values.maps))
            case syntax.Negation():
                return self.fold("-", 0, self.number(node.operand), node.at)
            case syntax.Chain() if all(link.operator in ARITHMETIC for link in node.links):
                value = self.number(node.first)
                for link in node.links:
                    value = self.fold(link.operator, value, self.number(link.operand), link.at)
                return value
            case _:
                self.faults.add(node.at, "Expected a constant: a number, an alias, or arithmetic on those")
        return None

    def number(self, node: syntax.Expression) -> Number | None:
        value = self.evaluate(node)
        if isinstance(value, str | syntax.Tensor):
            self.faults.add(node.at, f"Expected a number, but found {describe(value)}")
            return None
        return value

    def fold(self, symbol: str, a: Number | None, b: Number | None, at: Position) -> Number | None:
        if a is None or b is None:
            return None
        if symbol == "/" and b == 0:
            self.faults.add(at, "Division by zero")
            return None
        return self.bounded(ARITHMETIC[symbol](a, b), at)

    def bounded(self, value: Number, at: Position) -> Number | None:
        if abs(value) > MAX_NUMBER:
            self.faults.add(at, "This number is too large for float32")
            return None
        return value

    def size(self, value: Constant | None, at: Position, what: str) -> int | None:
        if value is None:
            return None
        if not isinstance(value, Number) or value != int(value) or value < 1:
            self.faults.add(at, f"{what} must be a positive integer, not {describe(value)}")
        elif value > MAX_SIZE:
            self.faults.add(at, f"{what} is too large: {value} is above the limit of {MAX_SIZE}")
        else:
            return int(value)
        return None

    def rate(self, value: Constant | None, at: Position) -> float | None:
        if isinstance(value, Number) and 0 <= value < 1:
            return float(value)
        if value is not None:
            self.faults.add(at, f"A dropout rate must be at least 0 and below 1, not {describe(value)}")
        return None

    def type(self, annotation: syntax.Annotation, sizes: Sizes, default_dtype: str = "float32") -> Type | None:
        if isinstance(annotation, syntax.Name):
            aliased = self.values.get(annotation.text)
            if not isinstance(aliased, syntax.Tensor):
                dtype = self._dtype(annotation)
                return Type((), dtype) if dtype else None
            annotation = aliased
        if len(annotation.sizes) > MAX_RANK:
            self.faults.add(annotation.at, f"A tensor has at most {MAX_RANK} axes, not {len(annotation.sizes)}")
            return None
        dtype = self._dtype(annotation.dtype) if annotation.dtype else None
        return Type(tuple(self._dimension(size, sizes) for size in annotation.sizes), dtype or default_dtype)

    def is_dynamic(self, name: str) -> bool:
        return self.values.get(name, name) == "Dynamic"

    def _dimension(self, node: syntax.Expression, sizes: Sizes) -> Size:
        if isinstance(node, syntax.Name):
            if self.is_dynamic(node.text):
                return Dynamic(node.text)
            if node.text not in self.values:
                return sizes.symbol(node.text)
        return self.size(self.evaluate(node), node.at, "A dimension") or Dynamic()

    def _dtype(self, node: syntax.Name) -> str | None:
        name = self.values.get(node.text, node.text)
        if name in DTYPES:
            return str(name)
        if name in REFUSED_DTYPES:
            self.faults.add(node.at, f"The type {name} is not supported; use float16 or float32")
        elif name is not None:
            self.faults.unknown(node.at, "type", node.text, DTYPES, listed=True)
        return None


def describe(value: Constant) -> str:
    return "a tensor type" if isinstance(value, syntax.Tensor) else repr(value)


def _names_in(node: syntax.Expression | syntax.Tensor) -> Iterator[syntax.Name]:
    """The names that `evaluate` looks up."""
    match node:
        case syntax.Name():
            yield node
        case syntax.Negation():
            yield from _names_in(node.operand)
        case syntax.Chain():
            for operand in (node.first, *(link.operand for link in node.links)):
                yield from _names_in(operand)
