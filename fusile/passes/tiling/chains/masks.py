"""Finds the comparisons of positions that hide terms of a chain's sums, and the keys that they leave to a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.sizes import Size, calls_in, coefficient_of, product, substitute, symbol, terms_of, total
from fusile.dialects.types import BOOL, FLOAT64, INT32, INT64, DType, kind_of
from fusile.passes.tiling.nest import Nest, Node

_FAR = 1 << 30
"""A constant beyond this is clamped as a run-time value is, so that no guard overflows."""
_STEEP = {INT32: 1 << 8, INT64: _FAR}
"""A product with a greater factor may wrap, as a hash does."""
_WRAPPING = 2.0**62


class _Affine(NamedTuple):
    """An integer as an index expression, plus multiples of values that are the same all over a tile."""

    position: Size
    scalars: tuple[tuple[Node, int], ...] = ()

    def plus(self, other: _Affine, times: int = 1) -> _Affine:
        return _Affine(
            self.position + other.position * times, self.scalars + tuple((x, n * times) for x, n in other.scalars)
        )


def find_masks(nest: Nest, row: str, key: str, hidden: Mapping[Node, float]) -> list[Node]:
    """Turn comparisons of positions into guards. Returns those outside which each node of `hidden` has its value."""
    masks = []
    for node in list(nest.nodes):
        if node.kind not in ("less", "less_equal") or key not in node.free:
            continue
        low, high = (_affine(operand, {row, key}) for operand in node.operands)
        if low is None or high is None:
            continue
        margin = high.plus(low, -1).plus(_Affine(-(node.kind == "less")))
        if not all(isinstance(coefficient_of(margin.position, name), int) for name in (row, key)):
            continue
        if margin.scalars and any(calls_in(margin.position)):
            continue
        hiding = [truth for truth in (False, True) if _hides(nest, {node: np.bool_(truth)}, hidden)]
        is_negated = hiding == [True]
        made = _guard(nest, node, _Affine(-1).plus(margin, -1) if is_negated else margin)
        inside = made[-1] if is_negated else node
        if is_negated:
            node.kind, node.operands = "invert", (inside,)
        else:
            last = made.pop()
            node.kind, node.operands, node.expressions = last.kind, last.operands, last.expressions
        position = nest.nodes.index(node)
        nest.nodes[position:position] = made
        if hiding and coefficient_of(inside.expressions[0], key):
            masks.append(inside)
    nest.prune()
    nest.find_free_variables()
    return masks


def slopes(guard: Size, row: str, key: str) -> tuple[int, int]:
    across, along = coefficient_of(guard, row), coefficient_of(guard, key)
    assert isinstance(across, int) and isinstance(along, int)
    return across, along


def key_bounds(
    guards: Sequence[Size], row: str, key: str, rows: tuple[Size, Size], for_all: bool
) -> tuple[list[Size], list[Size]]:
    """Starts and stops, between which lie the keys that any of the `rows`, first to last, sees; or that all see."""
    starts, stops = [], []
    for guard in guards:
        across, along = slopes(guard, row, key)
        margin = substitute(guard, {key: 0, row: rows[(across > 0) != for_all]})
        if along > 0:
            starts.append(-(margin // along))
        else:
            stops.append(margin // -along + 1)
    return starts, stops


def _affine(node: Node, tile: set[str]) -> _Affine | None:
    if node.dtype not in (INT32, INT64):
        return None
    if node.kind == "index" and not node.operands:
        return _Affine(node.expressions[0])
    if node.kind == "constant" and abs(int(node.detail)) < _FAR:
        return _Affine(int(node.detail))
    if node.kind == "constant" and node.dtype == INT32:
        return None  # A sum with it may wrap.
    parts = [
        _affine(x, tile) for x in node.operands if node.kind in ("add", "subtract", "negative", "multiply", "cast")
    ]
    match node.kind, parts:
        case "cast", [_Affine() as x] if node.dtype == INT64 or not x.scalars:
            return x
        case "negative", [_Affine() as x]:
            return _Affine(0).plus(x, -1)
        case "add" | "subtract", [_Affine() as x, _Affine() as y]:
            return x.plus(y, 1 if node.kind == "add" else -1)
        case "multiply", [_Affine(int(n), ()), _Affine() as x] | [_Affine() as x, _Affine(int(n), ())] if (
            abs(n) < _STEEP[node.dtype]
        ):
            return _Affine(0).plus(x, n)
    return _Affine(0, ((node, 1),)) if node.free.isdisjoint(tile) else None


def _guard(nest: Nest, like: Node, margin: _Affine) -> list[Node]:
    """Nodes that end in the `inside` of `margin >= 0`."""
    made: list[Node] = []

    def make(kind: str, *operands: Node, dtype: DType = INT64, **fields: Any) -> Node:
        made.append(Node(kind, dtype, operands, like.location, **fields))
        return made[-1]

    def constant(value: float, dtype: DType) -> Node:
        return make("constant", dtype=dtype, detail=dtype.type(value))

    def sum_in(dtype: DType) -> Node:
        value = None
        for x, times in margin.scalars:
            term = x if x.dtype == dtype else make("cast", x, dtype=dtype)
            term = term if times == 1 else make("multiply", term, constant(times, dtype), dtype=dtype)
            value = term if value is None else make("add", value, term, dtype=dtype)
        assert value is not None
        return value

    if not margin.scalars:
        make("inside", dtype=BOOL, expressions=(margin.position,))
        return made
    # Beyond what the positions can make up for, all values of the scalars are alike. A bound index is not negative.
    extents = nest.variables.extents
    reach = 1 + total(
        abs(times) * product(extents.get(name, symbol(name)) for name in names)
        for names, times in terms_of(margin.position)
    )
    limit, least = make("index", expressions=(reach,)), make("index", expressions=(-reach,))
    value = sum_in(INT64)
    # The scalars come from both sides of the comparison, so their sum may wrap where neither side does.
    rough = sum_in(FLOAT64)
    value = make("where", make("less", constant(_WRAPPING, FLOAT64), rough, dtype=BOOL), limit, value)
    value = make("where", make("less", rough, constant(-_WRAPPING, FLOAT64), dtype=BOOL), least, value)
    clamped = make("maximum", make("minimum", value, limit), least)
    name = nest.variables.fresh(2 * reach + 1, "g")
    bound = make("bind", make("add", clamped, limit), detail=name)
    make("inside", bound, dtype=BOOL, expressions=(margin.position + symbol(name) - reach,))
    return made


def _hides(nest: Nest, known: dict[Node, Any], hidden: Mapping[Node, float]) -> bool:
    with np.errstate(all="ignore"):
        for node in nest.nodes:
            if node not in known and (value := _fold(node, [known.get(x) for x in node.operands])) is not None:
                known[node] = value
    return all(known.get(node) == value for node, value in hidden.items())


def _fold(node: Node, operands: list[Any]) -> Any:
    """A node's value from those of its operands that are known. What a mask hides is taken to be finite."""
    if node.kind == "constant":
        return node.detail
    given = [x for x in operands if x is not None]
    if not given or node.kind not in (*ELEMENTWISE, "cast"):
        return None
    first = operands[0]
    if node.kind == "where":
        if first is None:
            return operands[1] if len(given) == 2 and operands[1] == operands[2] else None
        return operands[1 if first else 2]
    if len(given) == len(operands):
        if node.kind == "cast":
            return np.asarray(first).astype(node.dtype)[()]
        return np.asarray(ELEMENTWISE[node.kind].evaluate(*map(np.asarray, operands)))[()]
    (x,) = given
    if node.dtype == BOOL:
        absorbs = node.kind == ("bitwise_or" if x else "bitwise_and")
    elif kind_of(node.dtype) == "f":
        leads = first is not None
        is_factor = node.kind == "multiply" or node.kind == "divide" and leads
        is_term = node.kind == "add" or node.kind == "subtract" and leads
        absorbs = is_factor and x == 0 or is_term and np.isinf(x)
    else:
        absorbs = False
    return x if absorbs else None
