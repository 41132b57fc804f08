"""Symbols that count the turns of a loop, from 0. The sizes in its body may use them, so a slice may move or shrink.

The module lists them with its other symbols, but no caller gives them a value. A scan's body names its counter.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fusile.dialects.sizes import Call, Expr, Extents, Size, maximum, minimum, product, symbol, terms_of, total

COUNTER = "fusile.counter"
"""On the body of a scan, and on a loop of a tiled `main`: the symbol that counts its turns."""
PREFIX = "_turn"


def is_counter(name: str) -> bool:
    return name.startswith(PREFIX)


def given(symbols: Iterable[str]) -> list[str]:
    """Those that a caller gives."""
    return [name for name in symbols if not is_counter(name)]


def counters_in(attributes: Mapping[str, Any]) -> set[str]:
    """Those that an op's attributes use."""
    items = (item for value in attributes.values() for item in (value if type(value) is tuple else (value,)))
    return {name for item in items if type(item) is Expr for name in item.symbols if is_counter(name)}


def is_counted(size: Size) -> bool:
    return type(size) is Expr and any(map(is_counter, size.symbols))


def largest(size: Size, turns: Extents) -> Size:
    """A bound on `size` over all the `turns` of each counter, which is tight for one that is linear."""
    return _bound(size, turns, True)


def _bound(size: Size, turns: Extents, is_upper: bool) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(turns):
        return size

    def bound(atom: str, is_upper: bool) -> Size:
        if not isinstance(atom, Call):
            return symbol(atom) if atom not in turns else largest(turns[atom], turns) - 1 if is_upper else 0
        left = _bound(atom.left, turns, is_upper)
        if atom.function == "//":
            return left // maximum(1, _bound(atom.right, turns, not is_upper))
        return (minimum if atom.function == "min" else maximum)(left, _bound(atom.right, turns, is_upper))

    return total(
        factor * product(bound(atom, is_upper == (factor > 0)) for atom in atoms) for atoms, factor in terms_of(size)
    )
