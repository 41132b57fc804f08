"""The syntax tree of a NeuralScript file: what was written, and where."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Position(NamedTuple):
    """A place in the file. Both count from 1, and a column is one character."""

    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.line}:{self.column}"


@dataclass(frozen=True)
class Node:
    at: Position


@dataclass(frozen=True)
class Name(Node):
    text: str


@dataclass(frozen=True)
class Number(Node):
    value: int | float


@dataclass(frozen=True)
class String(Node):
    text: str


@dataclass(frozen=True)
class Negation(Node):
    operand: Expression


@dataclass(frozen=True)
class Argument(Node):
    keyword: str | None
    value: Expression


@dataclass(frozen=True)
class Call(Node):
    callee: str
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Link(Node):
    """One of `+ - * / @ ->`, and what stands on its right."""

    operator: str
    operand: Expression


@dataclass(frozen=True)
class Chain(Node):
    """Operators applied from left to right. It is flat, so that only brackets make the tree deep."""

    first: Expression
    links: tuple[Link, ...]


Expression = Name | Number | String | Negation | Call | Chain


@dataclass(frozen=True)
class Tensor(Node):
    sizes: tuple[Expression, ...]
    dtype: Name | None


Annotation = Tensor | Name
"""A name is a scalar's dtype, or an alias of a type."""


@dataclass(frozen=True)
class Assignment(Node):
    keyword: str | None
    """`var` or `let`, or None where a name is assigned again."""
    name: str
    annotation: Annotation | None
    value: Expression


@dataclass(frozen=True)
class Return(Node):
    value: Expression


Statement = Assignment | Return


@dataclass(frozen=True)
class Parameter(Node):
    name: str
    annotation: Annotation | None


@dataclass(frozen=True)
class Method(Node):
    """`forward` or `train`. A `grad` block opens no scope, so its statements stand in the body with the others."""

    name: str
    parameters: tuple[Parameter, ...]
    returns: Annotation | None
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Port(Node):
    """The declaration of `input` or `output`."""

    name: str
    annotation: Annotation


@dataclass(frozen=True)
class Layer(Node):
    name: str
    definition: Call


@dataclass(frozen=True)
class Alias(Node):
    name: str
    value: Expression | Tensor


@dataclass(frozen=True)
class Network(Node):
    name: str
    members: tuple[Alias | Port | Layer | Method, ...]


@dataclass(frozen=True)
class File:
    aliases: tuple[Alias, ...]
    networks: tuple[Network, ...]
