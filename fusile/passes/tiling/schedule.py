"""A schedule says how a kernel's loops are cut into blocks, and how programs share them out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fusile.dialects import tile
from fusile.dialects.sizes import Expr, Size, symbol
from fusile.dialects.types import DType
from fusile.passes.tiling.nest import SUMS, Nest, Node

_HALF_PAGE = 2048


@dataclass(frozen=True)
class Staging:
    """Loads that are contiguous along `row`, whose share a program first transposes into scratch memory."""

    loads: list[Node]
    row: str
    column: str
    side: int
    """Of the squares in which it does so."""
    depth: int
    """How many loops of the grid are around that."""


@dataclass
class Schedule:
    grid: tuple[str, ...]
    """The loops that programs share out, outermost first."""
    blocks: dict[str, int] = field(default_factory=dict)
    """How many steps of a loop are taken at once, where that is not 1."""
    simd: frozenset[str] = frozenset()
    flat: frozenset[str] = frozenset()
    """The loops that fit in one block, and so are no loops at all."""
    chunks: dict[str, Size] = field(default_factory=dict)
    """How much of each grid loop one program covers."""
    cycles: float = 0
    """For each point of the grid's loops, at the typical sizes."""
    streams: bool = False
    """As in the op `dot`."""
    is_dot: bool = False
    """Whether the blocks are a contraction's tiles, which live in caches and not in registers."""
    dot: tuple[str, dict[str, Any]] | None = None
    """The op and its attributes, for a contraction that has several loops on a side."""
    configs: list[dict[str, int]] = field(default_factory=list)
    """For a GPU, the entries of `tile.configs`."""
    tuned: dict[str, str] = field(default_factory=dict)
    """The loops whose block `configs` set, each with its symbol there."""
    group: int = 1
    prefetches: dict[Node, Node] = field(default_factory=dict)
    """For a load or store, the prefetch that goes with it."""
    second_pass: list[tuple[int, Size]] = field(default_factory=list)
    """The buffers and offsets that the second pass over a row prefetches."""
    uncached: dict[int, bool] = field(default_factory=dict)
    """The buffers whose stores go straight to memory, each with whether its runs start on a cache line."""
    staging: Staging | None = None
    sums_pairs: bool = False
    """Whether its first sum is a tile in registers, which adds as a contraction does."""

    @property
    def run(self) -> int:
        """Blocks that a long sum adds plainly, before it adds their total with compensation. NumPy's runs are 16."""
        return 16 if self.sums_pairs else 8

    @property
    def is_tiled(self) -> bool:
        """Whether the grid's blocks have two sides."""
        return sum(self.blocks.get(name, 1) > 1 for name in self.grid) > 1

    def step(self, name: str) -> Size:
        """The size of a loop's blocks, under any config."""
        return symbol(self.tuned[name]) if name in self.tuned else self.blocks.get(name, 1)

    def largest_block(self, name: str) -> int:
        """A GPU's blocks are powers of two, so what this divides they all do."""
        if name in self.tuned:
            return max(config[self.tuned[name]] for config in self.configs)
        return self.blocks.get(name, 1)


@dataclass(frozen=True)
class Candidate:
    """One way for a GPU to run a kernel."""

    blocks: dict[str, int]
    warps: int
    stages: int = 1


def schedule_candidates(nest: Nest, grid: tuple[str, ...], candidates: list[Candidate], simd: set[str]) -> Schedule:
    """One schedule that serves them all, in which a program covers one block of each loop of the grid."""
    extents, first = nest.variables.extents, candidates[0].blocks
    blocks = {name: block for name, block in first.items() if block > 1}
    flat = frozenset(
        name
        for name, block in blocks.items()
        if isinstance(size := extents[name], int) and size <= block and all(c.blocks[name] == block for c in candidates)
    )
    schedule = Schedule(tuple(name for name in grid if name not in flat), blocks, frozenset(simd), flat)
    schedule.tuned = {name: tile.block_symbol(name, nest.variables.hints) for name in blocks if name not in flat}
    schedule.chunks = {name: schedule.step(name) for name in schedule.grid}
    for candidate in candidates:
        config = {text: candidate.blocks[name] for name, text in schedule.tuned.items()}
        config |= {tile.WARPS: candidate.warps, tile.STAGES: candidate.stages}
        schedule.configs += [config] * (config not in schedule.configs)
    return schedule


def cost_of(node: Node) -> int:
    if node.kind == "constant":
        return 0
    name = node.detail if node.kind in ("reduce", "cumulate") else node.kind
    return {"argreduce": 6, "contract": 2}.get(name) or (tile.OPS[name].cost if name in tile.OPS else 1)


def grid_loops(nest: Nest) -> tuple[str, ...]:
    """The loops that every result has, and that no sum would have to be repeated for."""
    shared = frozenset.intersection(*(store.free for store in nest.stores)).difference(nest.serial)
    for node in nest.nodes:
        if node.kind in SUMS and node.bound:
            shared &= node.free
    return tuple(name for name in nest.stores[-1].bound if name in shared)


def inner_loops(store: Node, grid: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in store.bound if name not in grid)


def own_loops(contraction: Node, store: Node) -> dict[Node, list[str]]:
    """For each operand, the loops over the result that only it changes with."""
    sides = contraction.operands
    return {x: [name for name in store.bound if name in x.free - y.free] for x, y in (sides, sides[::-1])}


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def crowds_cache(pitch: Size | float, dtype: DType) -> bool:
    """Whether rows so many elements apart fall in one or two sets of the first-level cache, and so evict each other."""
    return not isinstance(pitch, Expr) and pitch != 0 and pitch * dtype.itemsize % _HALF_PAGE == 0
