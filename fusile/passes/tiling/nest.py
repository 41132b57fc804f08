"""One kernel as scalar formulas over loop variables, with all reindexing folded into offsets.

This is tiling's side table. It says what is computed, and nothing yet about order or blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from fusile.dialects.array import OVERWRITING, SORTS
from fusile.dialects.opdef import Role, require
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.reindexing import Index, flatten
from fusile.dialects.segments import DEAL, FOLD
from fusile.dialects.sizes import Size, is_nonnegative, name_of, product, symbol, symbols_of
from fusile.dialects.tile import is_atomic
from fusile.dialects.types import BOOL, FLOAT32, HALVES, INT64, DType, Shape, contiguous_strides
from fusile.passes import fused
from fusile.passes.indexing import IN_PLACE, Access, Step, Variables, step_back, step_from_root
from fusile.passes.target import GpuTarget, Target
from fusile.passes.tiling.sort_keys import sort_memory

SUMS = ("reduce", "argreduce", "contract")
"""The kinds of node that bind loop variables."""


@dataclass(eq=False)
class Node:
    """`kind` is an elementwise op, or one of constant, index, inside, load, store, bind, cumulate and `SUMS`."""

    kind: str
    dtype: DType
    operands: tuple[Node, ...]
    location: ir.Location
    expressions: tuple[Size, ...] = ()
    """An offset and its guards, the guards of `inside`, or the value of `index`."""
    detail: Any = None
    """A buffer's number, a constant, a `combine`, or the name that `bind` gives."""
    bound: tuple[str, ...] = ()
    """The loops that a sum or a store runs, outermost first."""
    is_volatile: bool = False
    """A running total, or a load of memory that the kernel writes. It must stay inside every loop."""
    free: frozenset[str] = frozenset()
    """The loop variables that it changes with."""


@dataclass(frozen=True)
class Groups:
    """The rows of a nest that stands for any one of several groups, and the names that say which."""

    count: Size
    rows: Size
    """Of all groups together, and any after the last."""
    matrix: Size
    """The elements that each group has to itself."""
    end: Node
    """The load of the end of the group before the one that `edge` names. It is not among the nest's nodes."""
    edge: str
    group: str
    first: str
    length: str
    """A symbolic size: the extent of `loop`, which counts rows from `first`."""
    loop: str


@dataclass
class Nest:
    variables: Variables
    nodes: list[Node] = field(default_factory=list)
    """Operands come first."""
    stores: list[Node] = field(default_factory=list)
    serial: tuple[str, ...] = ()
    """The loops of a scatter, cumulate or sort whose order matters."""
    scratch: list[tuple[DType, Size]] = field(default_factory=list)
    """Buffers that are numbered after the kernel's own."""
    sort: tuple[str, tuple[tuple[str, Size], ...]] | None = None
    """The op that runs on those between the two stores, and its attributes."""
    atomic: str | None = None
    """The op with which a scatter's store combines atomically."""
    is_chain: bool = False
    has_stages: bool = False
    """Whether its stores are runs, each to one buffer, that follow one another inside the grid's loops."""
    in_place: frozenset[int] = frozenset()
    """The buffers that share their memory with another."""
    temporaries: frozenset[int] = frozenset()
    """Those that a later kernel reads."""
    whole: frozenset[str] = frozenset()
    """Loops of two steps that must be one block, since both steps read what either of them overwrites."""
    groups: Groups | None = None
    segments: str | None = None
    """The loop over segments, whose rows are the first serial loop. A fold's one sum starts from its second operand,
    and runs between the last two. A scatter's store runs between its second and third."""

    @property
    def is_scatter(self) -> bool:
        return any(operand.kind == "bind" for operand in self.stores[-1].operands)

    @property
    def contraction(self) -> Node | None:
        """The product whose tiles the kernel is made of. No one of a chain's is that."""
        found = (node for node in self.nodes if node.kind == "contract" and node.bound)
        return None if self.is_chain else next(found, None)

    def prune(self) -> None:
        live = set(cone(self.stores))
        self.nodes = [node for node in self.nodes if node in live]

    def find_free_variables(self) -> None:
        loops = frozenset(name for node in self.nodes for name in node.bound)
        around = loops.intersection(*(store.bound for store in self.stores)) if self.has_stages else loops
        for node in self.nodes:
            inner = frozenset().union(*(operand.free for operand in node.operands))
            inner |= symbols_of(*node.expressions) & loops | (around if node.is_volatile else frozenset())
            node.free = inner.union(node.bound) if node.kind == "store" else inner.difference(node.bound)


def cone(roots: Iterable[Node]) -> Iterator[Node]:
    """The roots and all that they are made from, in no particular order."""
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += node.operands


class NestBuilder:
    def __init__(self, kernel: Function, strides: Sequence[Shape], hints: dict[str, int], target: Target) -> None:
        """`strides` are those of each argument, then of each result."""
        self.nest = Nest(Variables(hints))
        self._has_atomics = isinstance(target, GpuTarget)
        self._variables, self._strides = self.nest.variables, strides
        self._numbers = {argument: number for number, argument in enumerate(kernel.arguments)}
        self._wanted: dict[ir.Value, dict[Access, Step | None]] = defaultdict(dict)
        self._made: dict[Hashable, Node] = {}
        self._values: dict[tuple[ir.Value, Access], Node] = {}
        self._binds: dict[str, Node] = {}
        self._scratch: dict[ir.Value, int] = {}
        self._location = ir.Location.unknown()
        self._build(kernel)

    def _build(self, kernel: Function) -> None:
        ops, indices, strides = kernel.ops(), fused.indices_of(kernel), self._strides
        root = ops.pop() if fused.anchor_of(kernel) in fused.SPECIAL_ANCHORS else None
        shapes = [type_of(root.operands[1] if root and root.name in IN_PLACE else x).shape for x in kernel.results]
        require(list(map(len, indices)) == list(map(len, shapes)), f"{kernel.name} needs an index for each result")
        for index, shape in zip(indices, shapes):
            self._variables.extents |= {name: size for i, size in zip(index, shape) if (name := name_of(i))}
        if fused.anchor_of(kernel) == "chain":
            self.nest.is_chain, self._variables.reserved = True, frozenset(self._variables.extents)
        if fused.anchor_of(kernel) == fused.WHOLE:
            self._stages(ops, indices[0], len(kernel.arguments))
            return

        if root is None:
            wanted = [(result, Access(index)) for result, index in zip(kernel.results, indices)]
        else:
            place, step = step_from_root(root, indices[0], self._variables)
            wanted = list(zip(root.operands[root.name in IN_PLACE :], step.accesses))
        self._expand(ops, wanted)
        self._location = (root or ops[-1]).location if root or ops else self._location
        values = [self._value(*pair) for pair in wanted]
        first = len(kernel.arguments)
        if root is None:
            for number, (value, index) in enumerate(zip(values, indices), first):
                self._store(number, value, flatten(index, strides[number]), index)
        elif root.name == FOLD:
            self._fold(root, first, indices[0], values[0])
        elif root.name == DEAL:
            self._deal(root, first, indices[0], *values)
        else:
            self._special(root, first, indices[0], place, step, values)
        self.nest.prune()

    def _stages(self, ops: list[Op], domain: Index, number: int) -> None:
        """Every part of a stack has its own store, so what they share is computed once. Rows wait in scratch memory."""
        producers, rows = {op.result: op for op in ops}, domain[:-1]
        kept = [op for op in ops if op.name == "stored"]
        self._scratch = {op.result: later for later, op in enumerate(kept, number + 1)}
        self._numbers |= self._scratch
        self.nest.scratch, self.nest.has_stages = [(op.type.dtype, op.type.shape[-1]) for op in kept], True
        for stage, buffer in [*((op.operands[0], self._scratch[op.result]) for op in kept), (ops[-1].result, number)]:
            (stack,) = producers[stage].operands
            parts = list(_parts(stack, (0,) * len(type_of(stack).shape), producers))
            index = (*rows, *self._variables.domain(type_of(parts[0][0]).shape[len(rows) :]))
            self._wanted.clear()
            self._expand([op for op in ops if op.name != "stored"], [(part, Access(index)) for part, _ in parts[::-1]])
            for part, starts in parts:
                place = tuple(i + start for i, start in zip(index, starts))[len(rows) :]
                offset = flatten(place, contiguous_strides(type_of(stack).shape[len(rows) :]))
                offset = flatten((*rows, offset), self._strides[number]) if buffer == number else offset
                self._store(buffer, self._value(part, Access(index)), offset, index)
        self.nest.prune()

    def _expand(self, ops: list[Op], wanted: list[tuple[ir.Value, Access]]) -> None:
        for value, access in wanted:
            self._wanted[value][access] = None
        for op in reversed(ops):
            for access in self._wanted[op.result]:
                step = self._wanted[op.result][access] = step_back(op, access, self._variables)
                for operand, source in zip(op.operands, step.accesses):
                    self._wanted[operand][source] = None
        # A gather's indices name variables that its table is then read with, whichever of the two comes first.
        producers = {op.result: op for op in ops}
        pending = list(wanted)
        while pending:
            value, access = pending[-1]
            if value in self._numbers or (value, access) in self._values:
                pending.pop()
                continue
            op, found = producers[value], self._wanted[value][access]
            assert found is not None
            inputs = list(zip(op.operands, found.accesses))
            self._location = op.location
            missing = [pair for pair in inputs if pair[0] not in self._numbers and pair not in self._values]
            if found.indirect and not any(pair in missing for pair in inputs[1:]):
                self._bind(found, [self._value(*pair) for pair in inputs[1:]])
            if missing:
                pending.append(missing[-1] if found.indirect else missing[0])
            else:
                self._values[value, access] = self._compute(op, access, found, [self._value(*pair) for pair in inputs])

    def _value(self, value: ir.Value, access: Access) -> Node:
        if value not in self._numbers:
            return self._values[value, access]
        number, (shape, dtype) = self._numbers[value], type_of(value)
        if value in self._scratch:
            return self._node("load", dtype, expressions=access.at[-1:], detail=number, is_volatile=True)
        offset = flatten(access.at, self._strides[number])
        guards = self._empty_table_guards(access.at)
        # With a stride of 0 the offset lacks that loop, and the load may be hoisted out of it even if it is empty.
        guards += self._unproved(size - 1 for size, step in zip(shape, self._strides[number]) if step == 0)
        # So may one whose index does not change, as `i // 8192` does not in a short loop.
        fixed = [axis for axis, i in enumerate(access.at) if symbols_of(i).isdisjoint(self._variables.extents)]
        guards += () if access.guarded else self._unproved(shape[axis] - 1 - access.at[axis] for axis in fixed)
        if access.guarded and self._strides[number] == contiguous_strides(shape):
            # A neighbour in the same array is safe to read, and then only the array's two ends need care.
            guards += self._within((offset,), (product(shape),))
        elif access.guarded:
            guards += self._within(access.at, shape)
        return self._node("load", dtype, expressions=(offset, *guards), detail=number)

    def _within(self, index: Index, shape: Shape) -> tuple[Size, ...]:
        return self._unproved(guard for i, size in zip(index, shape) for guard in (i, size - 1 - i))

    def _unproved(self, guards: Iterable[Size]) -> tuple[Size, ...]:
        return tuple(guard for guard in guards if not is_nonnegative(guard, self._variables.extents))

    def _empty_table_guards(self, index: Index) -> tuple[Size, ...]:
        """Clamping keeps an index in range only if the axis has an element."""
        extents = self._variables.extents
        return self._unproved(extents[name] - 1 for name in sorted(symbols_of(*index).intersection(self._binds)))

    def _compute(self, op: Op, access: Access, step: Step, operands: list[Node]) -> Node:
        dtype, attributes = op.type.dtype, op.attributes
        if op.definition.role is Role.REINDEX or op.name == "gather":
            return operands[0]
        if op.name == "scale":
            return self._scaled(*operands)
        if op.definition.role is Role.MAP:
            return self._node(op.name, dtype, *operands)
        if op.name in ("constant", "empty"):
            return self.constant(attributes.get("value", dtype.type(0)))
        if op.name in ("iota", "size"):
            return self._node("index", INT64, expressions=access.at or (attributes["value"],))
        if op.name in ("concatenate", "update_slice"):
            chosen = 0 if op.name == "concatenate" else 1
            index, shape = step.accesses[chosen].at, type_of(op.operands[chosen]).shape
            if op.name == "concatenate":
                guards = self._unproved([shape[attributes["axis"]] - 1 - index[attributes["axis"]]])
            else:
                cut = [a for a, size in enumerate(shape) if size != op.type.shape[a]]
                guards = self._within(tuple(index[a] for a in cut), tuple(shape[a] for a in cut))
            if not guards or any(is_nonnegative(-1 - guard, self._variables.extents) for guard in guards):
                return operands[1 - chosen if guards else chosen]
            inside = self._node("inside", BOOL, expressions=guards)
            return self._node("where", dtype, inside, operands[chosen], operands[1 - chosen])
        require(op.name in SUMS, f"{op.name} can only be the root of a kernel")
        if op.name == "argreduce":
            operands.append(self._node("index", INT64, expressions=(step.accesses[0].at[attributes["axis"]],)))
        if op.name == "contract" and self.nest.is_chain:
            left, right = (self._variables.loops_in(access.at) for access in step.accesses)
            operands = [self._along(x, own.union(step.bound)) for x, own in zip(operands, (left - right, right - left))]
        if op.name == "contract":
            return self._contract(operands, dtype, step.bound)
        return self._node(op.name, dtype, *operands, detail=attributes.get("combine"), bound=step.bound)

    def _scaled(self, x: Node, y: Node) -> Node:
        zero = self.constant(x.dtype.type(0))
        either = self.apply("bitwise_or", *(self.apply("equal", factor, zero, dtype=BOOL) for factor in (x, y)))
        return self.apply("where", either, zero, self.apply("multiply", x, y))

    def _contract(self, operands: list[Node], dtype: DType, bound: tuple[str, ...]) -> Node:
        if dtype not in HALVES:
            return self._node("contract", dtype, *operands, bound=bound)
        wide = [self.apply("cast", operand, dtype=FLOAT32) for operand in operands]
        return self.apply("cast", self._contract(wide, FLOAT32, bound), dtype=dtype)

    def _along(self, node: Node, loops: frozenset[str]) -> Node:
        """A chain tells its loops apart by what changes with them, so even a broadcast operand must seem to."""
        missing = loops - symbols_of(*(size for x in cone([node]) for size in x.expressions))
        if not missing:
            return node
        always = self._node("inside", BOOL, expressions=tuple(map(symbol, sorted(missing))))
        return self.apply("where", always, node, self.constant(node.dtype.type(0)))

    def _bind(self, step: Step, indices: list[Node]) -> None:
        for name, index in zip(step.indirect, indices):
            last = self._node("index", INT64, expressions=(self._variables.extents[name] - 1,))
            clamped = self.apply("maximum", self.apply("minimum", index, last), self.constant(INT64.type(0)))
            self._binds[name] = self._node("bind", INT64, clamped, detail=name)

    def _special(self, root: Op, number: int, domain: Index, target: Index, step: Step, values: list[Node]) -> None:
        value, attributes = values[0], root.attributes
        offset = flatten(target, self._strides[number])
        guards: tuple[Size, ...] = ()
        if root.name == "scatter":
            self._bind(step, values[1:])
            guards = self._empty_table_guards(target)
            combine = attributes["combine"]
            if self._has_atomics and is_atomic(combine, value.dtype):
                self.nest.atomic = combine
            elif not self._has_atomics or combine != "any":
                self.nest.serial = _names(step.accesses[1].at)
            if combine not in (*OVERWRITING, self.nest.atomic):
                old = self._node("load", value.dtype, expressions=(offset, *guards), detail=number, is_volatile=True)
                value = self.apply(combine, old, value)
        elif root.name != "update_slice":
            position = domain[attributes["axis"]]
            self.nest.serial = _names((position,))
            if root.name in SORTS:
                value = self._sort(root, value, number, step.accesses[0].at, position)
            elif self.nest.serial:
                value = self._node(
                    "cumulate",
                    value.dtype,
                    value,
                    expressions=(position,),
                    detail=attributes["combine"],
                    is_volatile=True,
                )
        self._store(number, value, offset, domain, guards)

    def _fold(self, root: Op, number: int, domain: Index, value: Node) -> None:
        axis, variables = root.attributes["axis"], self._variables
        self.nest.segments, self.nest.serial = variables.fresh(root.type.shape[axis]), _names(domain[:1])
        place = symbol(self.nest.segments)
        ends = self._ends(root, place)
        offset = flatten((*domain[1 : axis + 1], place, *domain[axis + 1 :]), self._strides[number])
        old = self._node("load", value.dtype, expressions=(offset,), detail=number)
        operands = value, old, *ends
        total = self._node("reduce", value.dtype, *operands, detail=root.attributes["combine"], bound=self.nest.serial)
        self._store(number, total, offset, (place, *domain[1:]))

    def _deal(self, root: Op, number: int, domain: Index, row: Node, place: Node) -> None:
        factors, variables, (position, *columns) = root.operands[3], self._variables, domain
        tables, share = type_of(factors).shape[:2]
        (table,), segment = variables.domain((tables,)), variables.fresh(share)
        self.nest.segments, self.nest.serial = segment, (*_names((position,)), segment)
        ends, name = self._ends(root, table * share + symbol(segment)), variables.fresh(root.type.shape[1], "g")
        self._bind(Step([], indirect=(name,)), [place])
        factor = self._value(factors, Access((table, symbol(segment), *columns)))
        term = (
            self._scaled(row, factor) if root.attributes["product"] == "scale" else self.apply("multiply", row, factor)
        )
        target = table, symbol(name), *columns
        at = flatten(target, self._strides[number]), *self._empty_table_guards(target)
        total = self.apply("add", self._node("load", row.dtype, expressions=at, detail=number, is_volatile=True), term)
        loops = _names((table, symbol(segment), *domain))
        self.nest.stores.append(
            self._node("store", row.dtype, total, *ends, expressions=at, detail=number, bound=loops)
        )

    def _ends(self, root: Op, segment: Size) -> list[Node]:
        """The rows at which a segment starts and stops."""
        names = tuple(self._variables.fresh(type_of(root.operands[1]).shape[0] + 1, "g") for _ in range(2))
        edges = [self._value(root.operands[-1], Access((segment + n,))) for n in range(2)]
        self._bind(Step([], indirect=names), edges)
        return [self._binds[name] for name in names]

    def _sort(self, root: Op, value: Node, number: int, source: Index, position: Size) -> Node:
        """Stores the row's keys in scratch memory, and gives the load of what the sort makes of them."""
        sizes = dict(root.attributes)
        axis = sizes.pop("axis")
        length = type_of(root.operands[0]).shape[axis]
        key, self.nest.scratch = sort_memory(self, root.name, value, length)
        self.nest.sort = root.name, (("length", length), *sizes.items())
        self.nest.serial = _names(tuple(dict.fromkeys((position, source[axis]))))
        self._store(number + 1, key, source[axis], source)
        found = self._node(
            "load", self.nest.scratch[1][0], expressions=(position,), detail=number + 2, is_volatile=True
        )
        return found if found.dtype == root.type.dtype else self.apply("cast", found, dtype=root.type.dtype)

    def _store(self, number: int, value: Node, offset: Size, domain: Index, guards: tuple[Size, ...] = ()) -> None:
        store = self._node(
            "store", value.dtype, value, expressions=(offset, *guards), detail=number, bound=_names(domain)
        )
        self.nest.stores.append(store)

    def constant(self, value: Any) -> Node:
        return self._node("constant", value.dtype, detail=value)

    def apply(self, name: str, *operands: Node, dtype: DType | None = None) -> Node:
        return self._node(name, dtype or operands[-1].dtype, *operands)

    def _node(self, kind: str, dtype: DType, *operands: Node, **fields: Any) -> Node:
        """Equal nodes are one. The `bind` of each variable in an expression comes after the other operands."""
        named = symbols_of(*fields.get("expressions", ())).intersection(self._binds)
        operands += tuple(self._binds[name] for name in sorted(named))
        identity = fields["detail"].tobytes() if kind == "constant" else tuple(fields.items())
        key = kind, dtype, operands, identity
        if key not in self._made:
            self._made[key] = Node(kind, dtype, operands, self._location, **fields)
            self.nest.nodes.append(self._made[key])
        return self._made[key]


def _parts(stack: ir.Value, starts: Index, producers: dict[ir.Value, Op]) -> Iterator[tuple[ir.Value, Index]]:
    """The arrays that concatenations along any axes put together, and where each starts."""
    op = producers.get(stack)
    if op is None or op.name != "concatenate":
        yield stack, starts
        return
    (first, second), axis = op.operands, op.attributes["axis"]
    yield from _parts(first, starts, producers)
    yield from _parts(
        second, (*starts[:axis], starts[axis] + type_of(first).shape[axis], *starts[axis + 1 :]), producers
    )


def _names(index: Index) -> tuple[str, ...]:
    return tuple(name for name in map(name_of, index) if name)
