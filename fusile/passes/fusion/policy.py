"""Whether an op may be, and should be, computed inside the kernels that read it. A refusal is its reason, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from fusile.dialects.array import SORTS, split_subscripts
from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, Step, type_of
from fusile.dialects.reindexing import flatten
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.sizes import division_depth, name_of, symbols_of, typical
from fusile.dialects.types import contiguous_strides
from fusile.passes.decoding import decoding_of
from fusile.passes.fusion.group import Group, Use, names, trips
from fusile.passes.idioms.convolution.rules import staged_array
from fusile.passes.idioms.convolution.windows import convolution_of
from fusile.passes.indexing import ALWAYS_UNROLLED, REDUCTIONS, step_back
from fusile.passes.target import WORTH_SHARING, GpuTarget, Target

# Costs are in instructions for one element, as in the op table.
_NEGLIGIBLE = 4
"""Per element, beside whatever else a kernel does."""
_LAUNCH = 20_000
"""Another kernel, whatever its size."""
MOST_WEIGHT = 2400
"""Beyond this LLVM's time stops being linear, and a longer kernel saves no more traffic than two."""
_LONGEST_PROGRAM, _MOST_PARTIALS = 1 << 30, 1 << 26
"""In elements: what one program should reduce at most, and what may be stored to keep it so."""
_TRACKED = 12
_WIDELY = 16
_PLAIN = (Role.MAP, Role.SOURCE)
_MOST_PARTS = 32
_GUARDED = 8
"""Choosing between parts of an array, each of which is loaded only where it lies."""


class Cone(NamedTuple):
    """What computing a value from stored arrays would take, if everything that can be fused were."""

    cost: int
    inputs: frozenset[ir.Value]
    origins: frozenset[ir.Value]
    """The inputs, looking through reductions too."""
    parts: frozenset[tuple[ir.Value, int]] | None = None
    """While they are few, each op and load with its cost, so that one that is used twice counts once."""


class Policy:
    def __init__(
        self,
        arguments: Sequence[ir.Value],
        written: set[ir.Value],
        steps: Sequence[Step],
        hints: dict[str, int],
        target: Target,
    ) -> None:
        self._hints, self._target, self._written = hints, target, written
        self._producers = {op.result: op for op in steps if isinstance(op, Op)}
        self._arguments = set(arguments)
        self._users = Counter(operand for step in steps for operand in set(step.operands))
        self._factors = {
            self._source(x) for op in self._producers.values() if op.name == "contract" for x in op.operands
        }
        self._bases = {op.operands[0] for op in self._producers.values() if op.name == "update_slice"}
        contractions = [op for op in self._producers.values() if op.name == "contract"]
        self._decoding = {
            value for op in contractions for x in op.operands for value in decoding_of(x, self._producers.get, hints)
        }
        self._staged = {staged_array(op, self._producers.get, hints, target) for op in contractions}
        self.cones = {argument: self._stored(argument) for argument in arguments}
        for step in steps:
            for result in step.results:
                self.cones[result] = self._cone(step) if isinstance(step, Op) else self._stored(result)
        self._by_products = set(self._find_by_products())

    def size(self, value: ir.Value) -> int:
        return typical(type_of(value).size, self._hints)

    def needs_own_kernel(self, op: Op) -> str | None:
        if op.name == "update_slice":
            base, update = op.operands
            producer = self._producers.get(base)
            is_stored = base in self._written or producer is not None and producer.definition.role is Role.OTHER
            is_stored = is_stored or producer is not None and producer.name == "empty"
            # An array that is filled a piece at a time is stored anyway, and a product can store its own piece.
            made = self._producers.get(self._source(update))
            is_stored = is_stored or op.result in self._bases and made is not None and made.name == "contract"
            is_dense = all(step == 1 for step in op.attributes["steps"]) and 4 * self.size(update) >= self.size(base)
            return "it is written in place" if is_stored or not is_dense else None
        return {
            **dict.fromkeys(("scatter", *SEGMENTED), "it is written in place"),
            "cumulate": "each of its elements needs the one before",
            **dict.fromkeys(SORTS, "a sort needs its whole row"),
            **dict.fromkeys(GROUPED, "its tiles follow groups that are known only when it runs"),
        }.get(op.name)

    def refusal(self, op: Op, uses: Sequence[Use]) -> str | None:
        if op.definition.role is Role.SOURCE:
            return None
        if op.name == "stored" and not any(use.is_prologue for use in uses):
            return "the function that makes it keeps it for its next steps"
        if op.name == "stored":
            return "a contraction reads it many times, and faster in this layout"
        is_reindexing = op.definition.role is Role.REINDEX
        expands = is_reindexing and self.size(op.result) > self.size(op.operands[0])
        if any(use.group.weight > MOST_WEIGHT for use in uses) and not expands:
            return "the kernel that reads it is already as long as is useful"
        if op.result in self._decoding and (all(use.is_prologue for use in uses) or not self.cones[op.result].inputs):
            return None  # Packed weights are decoded by each product, and their shift counts are constants there.
        if is_reindexing:
            # Nested divisions multiply in length and in the size of their terms, which must fit in 64 bits.
            sources = (step_back(op, use.access, use.group.variables).accesses[0].at for use in uses)
            if op.name == "reshape" and any(division_depth(i) > 1 for index in sources for i in index):
                return "it is read through several reshapes, and finding each element would cost more than a copy"
            if op.name == "reshape" and any(use.is_prologue for use in uses) and self._merges_heads(op):
                return "a contraction reads it faster once its axes are adjacent"
            return None
        if op.name == "update_slice" and op.result in self._staged and all(use.is_prologue for use in uses):
            return None  # A convolution pads each element once, and not once for each window.
        if op.name == "cast" and all(use.is_prologue for use in uses):
            if type_of(op.operands[0]).dtype.itemsize < op.type.dtype.itemsize:
                return None  # The narrow value is less to store, and is what tensor cores take.
        if op.name not in (*REDUCTIONS, "contract"):
            # A sum of many products would otherwise keep them all until its last kernel.
            products = self._contractions_before(op)
            if any(products > (0 if use.is_prologue else 1) and use.group.has_contraction for use in uses):
                return "it finishes one contraction, and the kernel that reads it has another"
            if op.result in self._by_products and all(use.group.has_contraction for use in uses):
                return "it is made beside an earlier contraction's epilogue, and is less to keep than its inputs"
            return self._repeats_too_much(op, uses)
        if len(uses) > 1:
            return f"it is read in {len(uses)} places, and would be computed for each"
        (use,) = uses
        if use.access.guarded or use.group.variables.is_indirect(use.access.at):
            return "it is read through padding, a concatenation or an index array"
        if use.group.has_contraction:
            return "it is read by a kernel that already has a contraction"
        if use.group.is_special and use.group.root.name != "update_slice":
            return f"it is read by a {use.group.anchor}"
        return self._contraction(op, use) if op.name == "contract" else self._reduction(op, use)

    def splits_rows_badly(self, use: Use, work: int) -> str | None:
        """For a value that would be computed once a row, in a kernel that then works through its rows."""
        group, rows = use.group, use.free
        if group.rows is not None:
            return None if rows == group.rows else "the kernel that reads it runs along other rows"
        if not rows <= names(group.loops):
            return "it would be computed again for each element that reads it"
        leading = rows == names(group.loops[: len(rows)])
        length = trips(group.loops) // trips(group.loops_over(rows))
        if not leading and length > self._target.longest_column:
            return "its columns are too long to stay in cache between two passes"
        if not leading and trips(group.loops) >= max(4 * work, WORTH_SHARING):
            return "the kernel that reads it would have to run down its columns, for little gain"
        return self._starves_threads(trips(group.loops_over(rows)), work + trips(group.loops))

    def is_whole(self, op: Op, use: Use) -> bool:
        """Whether `use` visits every element of the result exactly once."""
        extents, axes = use.group.variables.extents, [i for i in use.access.at if i != 0]
        sizes = tuple(1 if i == 0 else extents.get(name_of(i) or "") for i in use.access.at)
        plain = not use.access.guarded and not use.group.variables.is_indirect(use.access.at)
        return plain and sizes == op.type.shape and len(set(axes)) == len(axes)

    def is_epilogue(self, op: Op) -> bool:
        """Whether storing it would spare storing a contraction, which nothing else reads."""
        pending = [op] if op.definition.role is Role.MAP and self._contractions_before(op) else []
        while pending:
            sole = (self._producers.get(x) for x in set(pending.pop().operands) if self._users[x] == 1)
            for step in filter(None, sole):
                if step.name == "contract":
                    return True
                pending += [step] * (step.definition.role is Role.MAP)
        return False

    def _find_by_products(self) -> Iterator[ir.Value]:
        """Costly maps of one contraction alone that stand beside its activation, as a slope kept for a gradient does.

        The kernel of the activation can store one. A later kernel would need the contraction and the costly part too.
        """
        made: set[ir.Value] = set()
        read: set[ir.Value] = set()
        for op in self._producers.values():
            if op.name != "contract":
                read.update(op.operands)
                if op.definition.role is Role.MAP and self.cones[op.result].cost > 4 * _NEGLIGIBLE:
                    made.add(op.result)
                continue
            for factor in made.intersection(op.operands):
                if self._contractions_before(self._producers[factor]) == 1:
                    alike = (x for x in made - read - {factor} if type_of(x) == type_of(factor))
                    yield from (x for x in alike if self.cones[x].inputs == self.cones[factor].inputs)
            made, read = set(), set()

    def _contractions_before(self, op: Op) -> int:
        producers = (self._producers.get(value) for value in self.cones[op.result].inputs)
        return sum(p is not None and p.name == "contract" and p.type.shape == op.type.shape for p in producers)

    def _repeats_too_much(self, op: Op, uses: Sequence[Use]) -> str | None:
        size, cone = self.size(op.result), self.cones[op.result]
        evaluations, kernels = sum(use.evaluations for use in uses), len({use.group for use in uses})
        if len(uses) == 1 and evaluations <= size or cone.cost <= _NEGLIGIBLE and len(uses) <= 16:
            return None
        streams = sum(min(self.size(value), size) for value in cone.inputs) // size
        saved = size * self._target.memory_cost(size * op.type.dtype.itemsize) * (1 + kernels - (kernels - 1) * streams)
        # Each use is another copy of the code, however few elements it covers.
        if (evaluations - size) * cone.cost <= saved + _LAUNCH and (len(uses) - 1) * cone.cost <= 64:
            return None
        if kernels > 1:
            return f"{kernels} kernels read it, and storing it costs less than computing it in each"
        times = max(len(uses), round(evaluations / size))
        return f"it would be computed {times} times over, which costs more than storing it"

    def _reduction(self, op: Op, use: Use) -> str | None:
        group, work = use.group, self.size(op.operands[0])
        if trips(group.loops_over(use.free)) > self.size(op.result):
            return "it would be computed again for each element that reads it"
        if group.reduces_last_axis not in (None, reduces_last_axis(op)) and work > WORTH_SHARING // 16:
            if use.free <= names(group.loops):
                return "the kernel that reads it reduces along another axis"
        if not reduces_last_axis(op) and not use.free <= names(group.loops) and work >= WORTH_SHARING:
            return "its columns are reduced a band of rows at a time, so that memory is read in order"
        if is_per_row(use):
            return self.splits_rows_badly(use, work)
        if use.free != names(use.enclosing) or _is_held_by_a_sum(use):
            return "it would be computed again for each element that reads it"
        if isinstance(self._target, GpuTarget) and division_depth(op.type.size) and not use.free <= names(group.loops):
            return "it reduces chunks of an axis that may be long, which programs share"
        rows = trips(group.loops if group.rows is None else group.loops_over(group.rows))
        if self._elements_reduced(op) > rows * _LONGEST_PROGRAM and self.size(op.result) <= _MOST_PARTIALS:
            return "the kernel that reads it would have programs too long for Ctrl-C to wait for"
        return self._starves_threads(rows, work)

    def _elements_reduced(self, op: Op) -> int:
        """Looking through the partial results that a long reduction is split into."""
        most, step = 0, self._producers.get(op.result)
        while step is not None and step.name in (*REDUCTIONS, "reshape", "slice"):
            most = max(most, self.size(step.operands[0]) if step.name in REDUCTIONS else 0)
            step = self._producers.get(step.operands[0])
        return most

    def _contraction(self, op: Op, use: Use) -> str | None:
        group = use.group
        if group.reduces_last_axis is not None or group.rows is not None:
            return "it is read by a reduction, which needs whole rows and not tiles"
        domain = names(group.loops)
        results = all(group.variables.loops_in(index) == domain for index in group.results.values())
        # Tiling splits the loops that a reshape merges, and a convolution's tile may have any number of them.
        is_regrouped = trips(group.loops) == self.size(op.result) and convolution_of(op, self._producers.get)
        if not (
            (is_regrouped or self.is_whole(op, use) or self._is_reshaped(op, use)) and use.free == domain and results
        ):
            return "it is sliced, reshaped or broadcast before it is read"
        return None

    def _is_reshaped(self, op: Op, use: Use) -> bool:
        """Whether a contraction is read in its own order, with no loop that merges its rows with its columns."""
        group, (left, right, result) = use.group, split_subscripts(op.attributes["subscripts"])
        if group.is_special or group.root.type.size != op.type.size:
            return False
        flat = flatten(group.domain, contiguous_strides(group.root.type.shape))
        if flatten(use.access.at, contiguous_strides(op.type.shape)) != flat:
            return False
        sides = {(name, n in left, n in right) for n, i in zip(result, use.access.at) for name in symbols_of(i)}
        # Any other reindexing would keep the loops from being joined again, and so narrow the tiles.
        is_plain = all(
            member.name in ("reshape", "broadcast") or member.definition.role in _PLAIN for member in group.members
        )
        return is_plain and len(sides) == len(group.loops)

    def _starves_threads(self, rows: int, work: int) -> str | None:
        if self._target.starves(rows, work):
            return "the kernel that reads it would have too few rows to share among threads"
        return None

    def _stored(self, value: ir.Value) -> Cone:
        large = frozenset([value] if self.size(value) > 1 else [])
        return Cone(1, large, large, frozenset([(value, 1)]))

    def _cone(self, op: Op) -> Cone:
        cones = [self._as_read(operand) for operand in dict.fromkeys(op.operands)]
        origins = _union([cone.origins for cone in cones])
        if op.name in REDUCTIONS:
            return self._stored(op.result)._replace(origins=origins)
        if op.name == "contract" or self.needs_own_kernel(op):
            return self._stored(op.result)
        own = 0 if op.name == "constant" else op.definition.cost
        own = _GUARDED if op.name in ("concatenate", "update_slice") and self._joins_arrays(op) else own
        cost, parts = own + sum(cone.cost for cone in cones), None
        if all(cone.parts is not None and len(cone.parts) <= _MOST_PARTS for cone in cones):
            parts = frozenset([(op.result, own)]).union(*(cone.parts or () for cone in cones))
            cost = sum(each for _, each in parts)
        if op.name == "broadcast" and self.size(op.result) >= _WIDELY * self.size(op.operands[0]):
            cost = min(cost, 1)  # Its operand is hoisted or stored, and not computed for each element.
            parts = frozenset([(op.result, cost)])
        return Cone(min(cost, MOST_WEIGHT), _union([cone.inputs for cone in cones]), origins, parts)

    def _as_read(self, value: ir.Value) -> Cone:
        """A contraction's operand that is costly, or another's epilogue, will be in memory for all that read it."""
        cone, op = self.cones[value], self._producers.get(value)
        if value in self._factors and op is not None and op.definition.role is Role.MAP:
            if cone.cost > 4 * _NEGLIGIBLE or self._contractions_before(op):
                return self._stored(value)._replace(origins=cone.origins | {value})
        return cone

    def _merges_heads(self, op: Op) -> bool:
        """Whether a reshape merges the short rows of a computed array, which a transposition has brought together."""
        moved = self._producers.get(op.operands[0])
        if moved is None or moved.name != "transpose" or isinstance(self._target, GpuTarget):
            return False
        (source,), order = moved.operands, moved.attributes["permutation"]
        producer = self._producers.get(source)
        is_computed = source not in self._arguments and (
            producer is None or producer.definition.role is not Role.REINDEX
        )
        is_merged = order[-1] == len(order) - 1 and op.type.shape[-1:] != moved.type.shape[-1:]
        return is_computed and is_merged and self.size(source) >= WORTH_SHARING

    def _joins_arrays(self, op: Op) -> bool:
        """Unlike a margin, a part that is a small share of the whole leaves no stretch without guards."""
        return 2 * self.size(op.operands[1]) <= self.size(op.result) and not all(
            x in self._producers and self._producers[x].name == "constant" for x in op.operands[1:]
        )

    def _source(self, value: ir.Value) -> ir.Value:
        while (op := self._producers.get(value)) is not None and op.name in ("reshape", "transpose"):
            (value,) = op.operands
        return value


def is_per_row(use: Use) -> bool:
    """Whether the value changes with only some of the loops over the kernel's results."""
    domain = names(use.group.loops)
    return use.free < domain or use.group.rows is not None and not use.group.rows <= use.free


def _is_held_by_a_sum(use: Use) -> bool:
    """Whether it changes with a sum that runs inside a loop that it lacks. Even a short sum may stay a loop."""
    summed = use.free - names(use.group.loops)
    depth = max((depth for depth, (name, _) in enumerate(use.loops) if name in summed), default=0)
    return any(name not in use.free and count > ALWAYS_UNROLLED for name, count in use.loops[:depth])


def reduces_last_axis(op: Op) -> bool:
    shape = type_of(op.operands[0]).shape
    axes = op.attributes["axes"] if op.name == "reduce" else (op.attributes["axis"],)
    return max((axis for axis, size in enumerate(shape) if size != 1), default=None) in axes


def can_take_sibling(group: Group) -> bool:
    return not group.is_special and not group.has_contraction and group.weight <= MOST_WEIGHT // 4


def _union(sets: Sequence[frozenset[ir.Value]]) -> frozenset[ir.Value]:
    """Capped, so that the analysis stays linear. The last operands are the most recent, and win."""
    result: frozenset[ir.Value] = frozenset()
    for members in reversed(sets):
        if len(result) + len(members) <= _TRACKED:
            result |= members
    return result
