"""The rules that spare a CPU the parts of a sort that nothing reads, and share out the rest."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, ceil_divide, maximum, minimum
from fusile.dialects.tile import SORT_PADDING
from fusile.dialects.types import INT64, Shape
from fusile.passes.decompose.chunks import padded, replaced, span
from fusile.passes.rewrite import Rewriter
from fusile.passes.target import ENOUGH_ROWS, WORTH_SHARING, CpuTarget

_SHORTEST = 128
"""A sample of a shorter row says too little."""
_NARROW = 8
"""Selection pays for at most one rank in this many."""

_Users = Mapping[ir.Value, list[Op]]
_Ranks = tuple[Size, Size]


class Orders:
    """What a module reads of each `argsort`. A rule sees only a copy of one, so those that look alike count as one."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module

    def select_ranks(self, r: Rewriter, op: Op) -> ir.Value | None:
        """An order that is read only through narrow slices. The other ranks repeat the nearest that is read."""
        axis, shape = op.attributes["axis"], op.type.shape
        if (found := self._reads.get(_likeness(op))) is None or r.typical(shape[axis]) < _SHORTEST:
            return None
        starts, stops = zip(*(ranks for ranks, _ in found))
        start, stop = functools.reduce(minimum, starts), functools.reduce(maximum, stops)
        if not 0 < _NARROW * r.typical(stop - start) <= r.typical(shape[axis]):
            return None
        start = minimum(maximum(start, 0), shape[axis])  # An empty slice may start anywhere.
        count = maximum(minimum(stop, shape[axis]) - start, 0)
        chosen = r.op("argselect", *op.operands, axis=axis, start=start, count=count)
        first = r.op("broadcast", r.op("size", value=start), shape=(shape[axis],), axes=())
        ranks = r.op("subtract", r.op("iota", shape=(shape[axis],)), first)
        permutation = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
        return r.op("transpose", r.op("gather", chosen, ranks, axes=(axis,)), permutation=permutation)

    def sort_values(self, r: Rewriter, op: Op) -> ir.Value | None:
        """A gather by an array's own order, if that is all that the order is for."""
        order = _own_order(op, r.producers.get)
        if order is None or not all(is_sorted for _, is_sorted in self._reads.get(_likeness(order), [((), False)])):
            return None
        return r.op("sort", op.operands[0], **order.attributes, run=0)

    @functools.cached_property
    def _reads(self) -> dict[Hashable, list[tuple[_Ranks, bool]]]:
        """The ranks that each use needs, and whether it needs only the values there."""
        reads: dict[Hashable, list[tuple[_Ranks, bool]]] = defaultdict(list)
        for function in reading.functions(self._module).values():
            ops = [step for step in function.steps if isinstance(step, Op) and step.definition.has_result]
            producers, users = {op.result: op for op in ops}, defaultdict(list)
            for op in ops:
                for operand in op.operands:
                    users[operand].append(op)
            for order in (op for op in ops if op.name == "argsort"):
                axis, found = order.attributes["axis"], reads[_likeness(order)]
                sorts = [op for op in users[order.result] if _own_order(op, producers.get) is order]
                found += [(ranks, True) for op in sorts for ranks in _ranks_read(op.result, axis, users)]
                found += [(ranks, False) for ranks in _ranks_read(order.result, axis, users, sorts)]
        return {likeness: found for likeness, found in reads.items() if found}


def share_long_sort(r: Rewriter, op: Op, target: CpuTarget) -> ir.Value | None:
    """Each core sorts a piece of a long row, which leaves one thread only the last few merges."""
    (x,), axis, (shape, dtype) = op.operands, op.attributes["axis"], op.type
    length, pieces = shape[axis], min(target.cores, ENOUGH_ROWS)
    is_long = r.typical(length) >= WORTH_SHARING and r.typical(op.type.size) < pieces * r.typical(length)
    if op.attributes["run"] != 0 or not is_long or dtype.itemsize < 4:  # So few kinds of integer are counted.
        return None
    run = maximum(ceil_divide(length, pieces * SORT_PADDING), 1) * SORT_PADDING
    if dtype.kind == "f":
        rows = padded(r, x, axis, pieces * run, dtype.type("nan"))
    else:  # A number from outside their range would keep integers from being counted.
        most = r.op("reduce", x, combine="maximum", axes=tuple(range(len(shape))))
        padding = r.op("broadcast", most, shape=replaced(shape, axis, pieces * run - length), axes=())
        rows = r.op("concatenate", x, padding, axis=axis)
    cut = r.op("reshape", rows, shape=(*shape[:axis], pieces, run, *shape[axis + 1 :]))
    runs = r.op("reshape", r.op("sort", cut, axis=axis + 1, run=0), shape=r.type_of(rows).shape)
    return r.op("sort", span(r, runs, axis, 0, length), axis=axis, run=run)


def _likeness(order: Op) -> Hashable:
    return str(order.location), type_of(order.operands[0]), order.attributes["axis"]


def _ranks_read(value: ir.Value, axis: int, users: _Users, but: Sequence[Op] = ()) -> Iterator[_Ranks]:
    whole = 0, type_of(value).shape[axis]
    if len(users[value]) < len(list(value.uses)):  # It is returned, or control flow takes it.
        yield whole
    for op in (op for op in users[value] if not any(op is other for other in but)):
        if op.name == "transpose":
            yield from _ranks_read(op.result, op.attributes["permutation"].index(axis), users)
        elif op.name == "slice":
            first, step = op.attributes["starts"][axis], op.attributes["steps"][axis]
            last = first + step * (op.type.shape[axis] - 1)
            yield (first, last + 1) if step > 0 else (last, first + 1)
        else:
            yield whole


def _own_order(op: Op, producer: Callable[[ir.Value], Op | None]) -> Op | None:
    """The `argsort` by which `op` gathers each row of the same array, if it does."""
    if op.name != "gather" or op.attributes["axes"] != tuple(range(len(op.type.shape))):
        return None
    table, *indices = op.operands
    others = [axis for axis, index in enumerate(indices) if not _counts(index, axis, op.type.shape, producer)]
    order = producer(indices[others[0]]) if len(others) == 1 else None
    is_own = order and order.name == "argsort" and order.operands[0] == table and order.attributes["axis"] == others[0]
    return order if is_own else None


def _counts(index: ir.Value, axis: int, shape: Shape, producer: Callable[[ir.Value], Op | None]) -> bool:
    """Whether each element of `index` picks its own position along `axis`."""
    if shape[axis] == 1:
        return True
    spread = producer(index)
    if spread is None or spread.name != "broadcast" or spread.attributes["axes"] != (axis,):
        return False
    source = producer(spread.operands[0])
    return source is not None and source.name == "iota" and source.type == ((shape[axis],), INT64)
