"""Which elements of its operands one element of an op's result is made from.

Fusion and tiling both walk a kernel from its results to its inputs, carrying an index over the kernel's loop variables.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from fusile.dialects.array import split_subscripts
from fusile.dialects.groups import GROUPED, MATMUL
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op, type_of
from fusile.dialects.reindexing import Index, slice_source
from fusile.dialects.segments import DEAL, SEGMENTED
from fusile.dialects.sizes import Size, symbol, symbols_of, typical
from fusile.dialects.types import Shape

REDUCTIONS = ("reduce", "argreduce")
IN_PLACE = ("update_slice", "scatter", *SEGMENTED)
"""As the root of a kernel, these write into their first operand's memory."""


ALWAYS_UNROLLED = 4
"""A loop that is known to be no longer than this is unrolled."""


class Access(NamedTuple):
    at: Index
    guarded: bool = False
    """Whether the index may be out of range, where a select will discard the value."""


class Step(NamedTuple):
    accesses: list[Access]
    """One for each operand."""
    bound: tuple[str, ...] = ()
    """The loop variables that the op sums over."""
    indirect: tuple[str, ...] = ()
    """The variables that stand for the values of a gather's or scatter's indices."""


class Variables:
    """The variables of one kernel."""

    def __init__(self, hints: dict[str, int]) -> None:
        self.extents: dict[str, Size] = {}
        self.hints = hints
        self.reserved: frozenset[str] = frozenset()
        """Names that no reduction reuses."""
        self._sources: dict[str, frozenset[str]] = {}
        self._indirect: dict[Hashable, str] = {}

    def typical(self, size: Size) -> int:
        return typical(size, self.hints)

    def fresh(self, extent: Size, stems: Sequence[str] = "ijklmn") -> str:
        names = (f"{stem}{number or ''}" for number in itertools.count() for stem in stems)
        name = next(name for name in names if name not in self.extents and name not in self.hints)
        self.extents[name] = extent
        return name

    def domain(self, shape: Shape) -> Index:
        """The index of every element of an array, in new variables."""
        return tuple(0 if size == 1 else symbol(self.fresh(size)) for size in shape)

    def loops_in(self, index: Index) -> frozenset[str]:
        """The loop variables that an index changes with, directly or through data."""
        names = symbols_of(*index).intersection(self.extents)
        return frozenset().union(*(self._sources.get(name, (name,)) for name in names))

    def enclosing(self, loops: Sequence[str], free: frozenset[str]) -> tuple[str, ...]:
        """Of `loops`, outermost first, those that a value that changes with `free` cannot be hoisted out of."""
        real = [name for name in loops if not (isinstance(n := self.extents.get(name), int) and n <= ALWAYS_UNROLLED)]
        depth = max((depth for depth, name in enumerate(real, 1) if name in free), default=0)
        return tuple(name for name in loops if name in free or name in real[:depth])

    def is_indirect(self, index: Index) -> bool:
        return not symbols_of(*index).isdisjoint(self._sources)

    def sweep(self, shape: Iterable[Size], outer: Index) -> tuple[Index, tuple[str, ...]]:
        """Variables for a reduction's loops.

        They reuse a name of equal extent where they can. The passes over one row then index it alike, which is how a
        value that they share is seen to be one value.
        """
        taken = set(self.loops_in(outer)) | set(self._sources) | self.reserved
        index: list[Size] = []
        bound: list[str] = []
        for size in shape:
            if size != 1:
                free = (n for n, extent in self.extents.items() if extent == size and n not in taken and n not in bound)
                bound.append(next(free, None) or self.fresh(size))
            index.append(0 if size == 1 else symbol(bound[-1]))
        return tuple(index), tuple(bound)

    def indirect(self, op: Op, index: Index) -> tuple[Index, tuple[str, ...]]:
        """Where in its table element `index` of a gather's result, or of a scatter's updates, lies."""
        axes, shape = op.attributes["axes"], type_of(op.operands[0]).shape
        split = len(index) - (len(shape) - len(axes))
        names = []
        for axis in axes:
            key = op.result, index[:split], axis
            if key not in self._indirect:
                self._indirect[key] = name = self.fresh(shape[axis], "g")
                self._sources[name] = self.loops_in(index[:split])
            names.append(self._indirect[key])
        rest = iter(index[split:])
        return tuple(symbol(names[axes.index(a)]) if a in axes else next(rest) for a in range(len(shape))), tuple(names)


def step_back(op: Op, access: Access, variables: Variables) -> Step:
    """For any op that can be computed an element at a time, inside another's kernel."""
    index, guarded = access
    attributes = op.attributes
    if op.definition.role in (Role.MAP, Role.SOURCE):
        return Step([access] * len(op.operands))
    shape = type_of(op.operands[0]).shape
    if op.definition.source is not None:
        return Step([Access(op.definition.source(index, shape, variables.extents, **attributes), guarded)])
    if op.name == "concatenate":
        axis = attributes["axis"]
        shifted = (*index[:axis], index[axis] - shape[axis], *index[axis + 1 :])
        return Step([Access(index, True), Access(shifted, True)])
    if op.name == "update_slice":
        return Step([access, Access(tuple(i - start for i, start in zip(index, attributes["starts"])), True)])
    if op.name == "gather":
        source, names = variables.indirect(op, index)
        position = Access(index[: len(type_of(op.operands[1]).shape)], guarded)
        return Step([Access(source, guarded), *[position] * len(names)], indirect=names)
    if op.name == "contract":
        left, right, result = split_subscripts(attributes["subscripts"])
        summed = [label for label in left if label not in result]
        inner, bound = variables.sweep((shape[left.index(label)] for label in summed), index)
        at = dict(zip([*result, *summed], index + inner))
        return Step([Access(tuple(at[label] for label in part)) for part in (left, right)], bound)
    axes = sorted(attributes["axes"]) if op.name == "reduce" else [attributes["axis"]]
    inner, bound = variables.sweep((shape[axis] for axis in axes), index)
    kept, reduced = iter(index), iter(inner)
    return Step([Access(tuple(next(reduced if axis in axes else kept) for axis in range(len(shape))))], bound)


def root_shape(op: Op) -> Shape:
    """What a kernel whose root is `op` loops over."""
    return type_of(op.operands[1]).shape if op.name in IN_PLACE else op.type.shape


def step_from_root(op: Op, index: Index, variables: Variables) -> tuple[Index, Step]:
    """For an op that needs a kernel of its own: where it stores, and what it reads other than its base."""
    if op.name == "update_slice":
        return slice_source(index, op.attributes["starts"], op.attributes["steps"]), Step([Access(index)])
    if op.name == "scatter":
        target, names = variables.indirect(op, index)
        position = Access(index[: len(type_of(op.operands[2]).shape)])
        return target, Step([Access(index), *[position] * len(names)], indirect=names)
    if op.name == DEAL:
        return index, Step([Access(index), Access(index[:1])])
    if op.name in GROUPED:
        # It stands for all groups at once, which is enough to say how often each element of a factor is read.
        shape = type_of(op.operands[1]).shape
        if op.name == MATMUL:
            (group, k), bound = variables.sweep(shape[:2], index)
            return index, Step([Access((index[0], k)), Access((group, k, index[1]))], bound)
        row, bound = variables.sweep(shape[:1], index)
        return index, Step([Access((*row, index[1])), Access((*row, index[2]))], bound)
    if op.name == "argselect":
        axis = op.attributes["axis"]
        row, bound = variables.sweep([type_of(op.operands[0]).shape[axis]], index)
        return index, Step([Access((*index[:axis], *row, *index[axis + 1 :]))], bound)
    return index, Step([Access(index)])
