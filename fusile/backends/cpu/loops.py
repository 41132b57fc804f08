"""What both kinds of kernel share: a decoded `scf.for`, a loop over blocks with a ragged end, and scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mlir import ir

from fusile.backends.cpu.access import BYTE
from fusile.backends.cpu.blocks import Scope, Span
from fusile.backends.cpu.emit import Emitter, Val
from fusile.backends.cpu.indices import evaluate
from fusile.dialects.reading import Op, read
from fusile.dialects.sizes import Size, ceil_divide
from fusile.passes.target import CACHE_LINE


@dataclass(eq=False)
class Loop:
    bounds: list[ir.Value]
    initial: list[ir.Value]
    arguments: list[ir.Value]
    body: list[Op | Loop]
    yields: list[ir.Value]
    results: list[ir.Value]

    @property
    def dot(self) -> Op | None:
        return next((op for op in self.body if isinstance(op, Op) and op.name == "dot"), None)


def read_body(block: ir.Block) -> list[Op | Loop]:
    *operations, _ = block.operations
    return [
        _read_loop(operation) if operation.operation.name == "scf.for" else read(operation) for operation in operations
    ]


def flattened(body: Sequence[Op | Loop]) -> Iterator[Op]:
    for op in body:
        yield from flattened(op.body) if isinstance(op, Loop) else [op]


def cone(ops: Sequence[Op], roots: Iterable[ir.Value], is_given: Callable[[Op], bool]) -> list[Op]:
    """Those of `ops` that compute `roots` from the ones that are given, operands first."""
    needed, found = set(roots), []
    for op in reversed(ops):
        if op.result in needed and not is_given(op):
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


def hoisted(ops: Sequence[Op], names: Collection[str], sums: ir.Value) -> tuple[list[Op], list[Op]]:
    """Those of `ops` that can be computed outside the loops over some axes, in which `sums` is read, and the rest."""
    outside: list[Op] = []
    inside: list[Op] = []
    late = {sums}
    for op in ops:
        if op.name == "store" or not late.isdisjoint(op.operands) or any(name in names for name, _ in op.type.axes):
            inside.append(op)
            late.update(op.results)
        else:
            outside.append(op)
    return outside, inside


def _read_loop(operation: ir.OpView) -> Loop:
    block, operands = operation.regions[0].blocks[0], list(operation.operands)
    yields = list(block.operations[len(block.operations) - 1].operands)
    return Loop(
        operands[:3], operands[3:], list(block.arguments)[1:], read_body(block), yields, list(operation.results)
    )


def sweep(
    emit: Emitter,
    start: int | Val,
    stop: int | Val,
    block: int,
    is_vector: bool,
    ragged: int | None,
    carried: list[Val],
    visit: Callable[[Span, Sequence[Val]], Sequence[Val] | None],
) -> list[Val]:
    """Whole blocks, and then what is left: as one vector with some lanes off, or else one step at a time.

    `ragged` is how long the last block is when it is not whole, if that is known.
    """

    def whole(at: Val, *parts: Val) -> Sequence[Val] | None:
        return visit(Span(at, block, block if is_vector else None), parts)

    if ragged == 0:
        return emit.loop(start, stop, block, carried, whole)
    edge: int | Val
    if isinstance(start, int) and isinstance(stop, int):
        edge = stop - (stop - start) % block
    else:
        length = stop - start
        edge = stop - (length & (block - 1) if block.bit_count() == 1 else length % block)
    if not (isinstance(edge, int) and edge == start):
        carried = emit.loop(start, edge, block, carried, whole)
    if not is_vector:
        return emit.loop(edge, stop, 1, carried, lambda at, *parts: visit(Span(at), parts))
    live = stop - edge if ragged is None or isinstance(edge, int) else ragged
    width = min(block, max(2, 1 << (live - 1).bit_length())) if isinstance(live, int) and not carried else block
    last = Span(edge, width, live)
    if isinstance(edge, int):
        return list(visit(last, carried) or ()) if live != 0 else carried
    return emit.branch(edge < stop, lambda: visit(last, carried), lambda: carried, carried)


@dataclass
class ScratchPlan:
    pointer: Val
    size: Size = 0
    _offsets: dict[Hashable, Size] = field(default_factory=dict)

    def place(self, key: Hashable, size: Size, scope: Scope) -> Val:
        """A kernel's body may be lowered more than once, and each copy then gets the same memory."""
        if key not in self._offsets:
            self._offsets[key] = self.size
            self.size += ceil_divide(size, CACHE_LINE) * CACHE_LINE
        return scope.emit.address(self.pointer, evaluate(scope.emit, self._offsets[key], scope.symbols), BYTE)
