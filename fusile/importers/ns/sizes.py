"""Sizes that are not written as numbers, and their unification."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusile.importers.ns import checked
from fusile.importers.ns.faults import Faults
from fusile.importers.ns.syntax import Position

MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**40
MAX_RANK = 16


@dataclass(frozen=True, eq=False)
class Symbol:
    """An undeclared name in a type: one size throughout its network."""

    name: str


@dataclass(frozen=True, eq=False)
class Dynamic:
    """One occurrence of `Dynamic`, or of an alias of it."""

    name: str = "Dynamic"


Size = int | Symbol | Dynamic
Shape = tuple[Size, ...]


class Sizes:
    """What one network has shown about its sizes.

    A symbol is bound to what it meets, and held to it. A `Dynamic` is never held to anything, but what it first meets
    is remembered, because that is how a network with a `Dynamic` width gets the width of its input.
    """

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.symbols: dict[str, Symbol] = {}
        self.met: dict[Size, Size] = {}

    def symbol(self, name: str) -> Symbol:
        return self.symbols.setdefault(name, Symbol(name))

    def resolve(self, size: Size) -> Size:
        """What the language's rules know of a size."""
        return size if isinstance(size, Dynamic) else self.settle(size)

    def settle(self, size: Size) -> Size:
        """What a size must be if the network is to run."""
        path = []
        while size in self.met:
            path.append(size)
            size = self.met[size]
        self.met.update(dict.fromkeys(path, size))
        return size

    def unify(self, a: Size, b: Size, at: Position) -> Size:
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a, int) and isinstance(b, int) and a != b:
            self.faults.add(at, f"Dimension mismatch: constant {a} vs {b}")
            return Dynamic()
        loose, firm = sorted((self.settle(a), self.settle(b)), key=_firmness)
        if loose != firm and not isinstance(loose, int):
            self.met[loose] = firm
        return max(a, b, key=_firmness)

    def unify_shapes(self, a: Shape, b: Shape, at: Position, what: str) -> Shape | None:
        if len(a) != len(b):
            self.faults.add(at, f"Rank mismatch in {what}: {self.show(a)} vs {self.show(b)}")
            return None
        return tuple(self.unify(m, n, at) for m, n in zip(a, b))

    def show(self, shape: Shape) -> str:
        sizes = (str(size) if isinstance(size, int) else size.name for size in map(self.resolve, shape))
        return f"Tensor[{', '.join(sizes)}]" if shape else "a scalar"

    def final(self, shape: Shape) -> checked.Shape:
        return tuple(size if isinstance(size, int) else None for size in map(self.settle, shape))


def _firmness(size: Size) -> int:
    return (Dynamic, Symbol, int).index(type(size))


def fresh(shape: Iterable[Size]) -> Shape:
    """The shape with `Dynamic`s of its own, so that what one method does with them says nothing about another."""
    return tuple(Dynamic(size.name) if isinstance(size, Dynamic) else size for size in shape)
