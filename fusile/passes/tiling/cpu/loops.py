"""Chooses which loops lie across a CPU's vector lanes, how wide their blocks are, and how the grid divides the work."""

from __future__ import annotations

import functools
import math
from collections import Counter

from fusile.passes.indexing import ALWAYS_UNROLLED
from fusile.passes.target import CACHE_LINE, CpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.cpu.memory import plan_traffic
from fusile.passes.tiling.cpu.tiles import stage_transposed, tile_pairs
from fusile.passes.tiling.nest import SUMS, Nest, Node
from fusile.passes.tiling.schedule import Schedule, cost_of, grid_loops, inner_loops

PROGRAM_CYCLES = 4000
"""A program should be long enough to hide the cost of starting it, and no longer."""
_MOST_UNROLLED = 1000
"""The cost of a body, times the copies that unrolling makes of it."""
_MOST_COPIES = 32
_LONG = 1 << 18
"""Cycles, above which a kernel is worth more code."""
MOST_LANES = 64
_MOST_STARTS = 4
_TRANSPOSED_SIDE = 256
"""Where arrays run along different axes a program covers a square, so that it reads long runs of each."""


def schedule_loops(nest: Nest, target: CpuTarget) -> Schedule:
    return _Chooser(nest, target).choose()


class _Chooser:
    def __init__(self, nest: Nest, target: CpuTarget) -> None:
        self._nest, self._target = nest, target
        self._grid = () if nest.is_scatter else grid_loops(nest)
        self._loops = list(dict.fromkeys(name for node in reversed(nest.nodes) for name in reversed(node.bound)))
        self._trips = {name: nest.variables.typical(nest.variables.extents[name]) for name in self._loops}
        accesses = [node for node in nest.nodes if node.kind in ("load", "store")]
        self._strides = {node: {name: stride(nest, node, name) for name in node.free} for node in accesses}
        self._around = self._enclosing_loops()
        self._summed = {name for node in nest.nodes if node.kind in SUMS for name in node.bound}
        # A sort's loop is serial only in that it is not part of the grid; its other loops are what must go one by one.
        self._scalar = set(self._grid if nest.scratch else nest.serial)
        if nest.segments:
            # Each place has a loop of its own length, and together those cover the rows once.
            loops = nest.stores[0].bound
            places = loops[: loops.index(nest.segments) + 1]
            self._scalar.update(places)
            self._trips[nest.serial[0]] = -(-self._trips[nest.serial[0]] // math.prod(self._trips[n] for n in places))
            self._grid = places[:-1] if nest.is_scatter else self._grid
        self._spans = {node.free.union(node.bound) for node in nest.nodes}
        self._lanes = {name: self._register_lanes(name) for name in self._loops}
        self._cycles, self._body_cost = functools.cache(self._count_cycles), functools.cache(self._count_body)
        self._lane_by_lane_cost = functools.cache(self._count_lane_by_lane)

    def choose(self) -> Schedule:
        nest, target = self._nest, self._target
        schedule = stage_transposed(nest, self._grid, target)
        if schedule is None:
            schedule = tile_pairs(nest, self._grid, target) or self._vectorize()
            points = math.prod(self._trips[name] for name in schedule.grid)
            schedule.cycles = self._cycles(schedule.simd) / points
            self._divide(schedule)
        else:
            self._around = {node: tuple(sorted(at, key=schedule.grid.index)) for node, at in self._around.items()}
        plan_traffic(nest, schedule, self._around, target)
        return schedule

    def _vectorize(self) -> Schedule:
        candidates = [name for name in self._loops if name not in self._scalar]
        best = sorted(candidates, key=lambda name: self._cycles(frozenset([name])))[:_MOST_STARTS]
        starts = (frozenset([name]) for name in candidates if name in best)
        simd = min((self._extend(start, candidates) for start in starts), key=self._cycles, default=frozenset())
        cycles = self._cycles(simd)
        if self._cycles(frozenset()) < cycles:
            simd = frozenset()
        blocks = {} if self._nest.has_stages else self._unrolled(simd)  # A stage fills the registers as it is.
        blocks |= {name: self._vector_block(name, math.prod(blocks.values()), cycles > _LONG) for name in simd}
        extents = self._nest.variables.extents
        flat = frozenset(
            name for name, block in blocks.items() if isinstance(size := extents[name], int) and size <= block
        )
        return Schedule(tuple(name for name in self._grid if name not in flat), blocks, simd, flat)

    def _enclosing_loops(self) -> dict[Node, tuple[str, ...]]:
        """The loops that each node is computed in, once hoisted as far as it can be."""
        around = {store: self._grid + inner_loops(store, self._grid) for store in self._nest.stores}
        for node in reversed(self._nest.nodes):
            loops = tuple(name for name in around[node] if name not in node.bound) + node.bound
            loops = around[node] if node.kind == "store" else loops
            for operand in node.operands:
                around.setdefault(operand, self._nest.variables.enclosing(loops, operand.free))
        return around

    def _extend(self, simd: frozenset[str], candidates: list[str]) -> frozenset[str]:
        """Loops that never meet in one value can each be vectorised."""
        while True:
            options = [simd | {name} for name in candidates if name not in simd]
            options = [option for option in options if all(len(option & span) < 2 for span in self._spans)]
            best = min([simd, *options], key=self._cycles)
            if best is simd:
                return simd
            simd = best

    def _count_cycles(self, simd: frozenset[str]) -> float:
        steps = {name: -(-trips // self._lanes[name]) if name in simd else trips for name, trips in self._trips.items()}
        total = 0.0
        for node in self._nest.nodes:
            times = math.prod(steps[name] for name in self._around[node])
            lane = next(iter(simd & node.free.union(node.bound)), None)
            if node in self._strides:
                total += self._access_times(node, lane, steps) * self._access_cycles(node, lane)
            elif node.kind in SUMS:
                latency = 1 if lane else 3
                total += times * math.prod(steps[name] for name in node.bound) * max(cost_of(node), latency)
                total += times * (12 * cost_of(node) if lane in node.bound else 0)
            else:
                total += times * cost_of(node)
        return total / 2

    def _access_times(self, node: Node, lane: str | None, steps: dict[str, int]) -> int:
        """A loop that is unrolled whole is no loop, and does not hold an access inside the loops around it."""
        around = self._around[node]
        partner = self._partner(node, lane) if lane and self._strides[node][lane] > 1 else None
        if lane and partner and self._unroll_of(partner, lane) == self._trips[partner]:
            around = tuple({*self._nest.variables.enclosing(around, node.free - {partner}), partner})
        return math.prod(steps[name] for name in around)

    def _access_cycles(self, node: Node, lane: str | None) -> float:
        strides, around = self._strides[node], self._around[node]
        if lane is None:
            # A scalar walk with a long stride uses one element of each cache line.
            return 4 if around and strides.get(around[-1], 0) > 16 else 1
        lanes = min(self._lanes[lane], self._trips[lane])
        if strides[lane] <= 1:
            return 2
        if partner := self._partner(node, lane):
            # Rows are padded to a power of two, and longer ones than there are registers go through the stack.
            count = self._unroll_of(partner, lane) or 1
            padded = 1 << (count - 1).bit_length()
            return (2 + lanes / 3) * padded / count * (2 if padded > 16 else 1)
        return 2 * strides[lane] if strides[lane] <= 4 else 3 * lanes

    def _partner(self, node: Node, lane: str) -> str | None:
        """The loop that, unrolled, turns a strided access into whole rows and a transposition in registers."""
        if len(node.expressions) > 1 or math.isinf(self._strides[node][lane]):
            return None
        for name, step in self._strides[node].items():
            if step == 1 and name != lane and name not in self._scalar:
                block = self._unroll_of(name, lane)
                if block and block * (self._body_cost(name) + self._lane_by_lane_cost(name, lane)) <= _MOST_UNROLLED:
                    return name
        return None

    def _count_lane_by_lane(self, name: str, lane: str) -> int:
        """The code for a loop's guarded, strided accesses, which no partner turns into whole rows."""
        guarded = (strides for node, strides in self._strides.items() if len(node.expressions) > 1)
        return 3 * self._lanes[lane] * sum(name in strides and strides.get(lane, 0) > 1 for strides in guarded)

    def _unroll_of(self, name: str, lane: str) -> int | None:
        extent, lanes = self._nest.variables.extents[name], self._lanes[lane]
        if isinstance(extent, int) and extent <= (_MOST_COPIES if name in self._summed else 16):
            return extent
        return None if name in self._summed else min(lanes, 16)

    def _count_body(self, name: str) -> int:
        return sum(cost_of(node) for node in self._nest.nodes if name in node.free or name in node.bound)

    def _unrolled(self, simd: frozenset[str]) -> dict[str, int]:
        wanted: dict[str, int] = {}
        for node, strides in self._strides.items():
            for lane in simd & node.free:
                if strides[lane] > 1 and (name := self._partner(node, lane)) and name not in simd:
                    wanted.setdefault(name, self._unroll_of(name, lane) or 1)
        for name in self._loops:
            extent = self._nest.variables.extents[name]
            is_short = isinstance(extent, int) and extent <= ALWAYS_UNROLLED
            if is_short and name not in simd | self._scalar and not self._is_better_shared(name, simd):
                wanted.setdefault(name, self._trips[name])
        blocks: dict[str, int] = {}
        # Each copy of a guarded access has branches of its own, which are slow to compile.
        most = _MOST_COPIES // 2 if any(len(node.expressions) > 1 for node in self._strides) else _MOST_COPIES
        for name, block in wanted.items():
            copies = block * math.prod(blocks.values())
            if copies <= most and copies * self._body_cost(name) <= _MOST_UNROLLED:
                blocks[name] = block
        return blocks | dict.fromkeys(sorted(self._nest.whole - simd), 2)

    def _is_better_shared(self, name: str, simd: frozenset[str]) -> bool:
        """Whether each step of a short loop is worth a program, and has little in common with the others."""
        points = math.prod(self._trips[each] for each in self._grid)
        if name not in self._grid or self._cycles(simd) < points * PROGRAM_CYCLES:
            return False
        common = sum(cost_of(node) for node in self._nest.nodes if node.free and name not in node.free)
        steps = (strides.get(name, 0) for node, strides in self._strides.items() if len(node.free) > 1)
        return not any(0 < step < CACHE_LINE for step in steps) and 4 * common <= self._body_cost(name)

    def _register_lanes(self, name: str) -> int:
        """The dtype that most of the work is in fills one register. A wider one takes several."""
        work: Counter[int] = Counter()
        for node in self._nest.nodes:
            if name in node.free and (node in self._strides or node.dtype.kind == "f"):
                work[node.dtype.itemsize] += cost_of(node) * math.prod(self._trips[n] for n in self._around[node])
        size = max(max(work, key=lambda size: (work[size], size), default=8), max(work, default=8) // 2)
        return max(2, self._target.vector_bytes // size)

    def _vector_block(self, name: str, unrolled: int, is_long: bool) -> int:
        """Several registers at a time hide the latency of long chains: sums above all."""
        lanes, cost = self._lanes[name], self._body_cost(name) * unrolled
        carries = any(name in n.free.union(n.bound) for n in self._nest.nodes if n.kind in (*SUMS, "cumulate"))
        if any(strides.get(name, 0) > 1 for strides in self._strides.values()) or cost > 400 or self._nest.has_stages:
            registers = 1
        elif self._nest.segments:
            registers = self._target.registers // 2  # Each block reads the segment's indices again.
        elif carries:
            # A long sum down the columns holds three registers for each that it adds.
            columns = sum(node.kind in SUMS and name in node.free for node in self._nest.nodes)
            registers = 4 if cost <= 4 * self._target.registers and 12 * columns <= 1.5 * self._target.registers else 2
        else:
            registers = 4 if is_long else 2
        if any(node.kind == "argreduce" for node in self._nest.nodes):
            registers = min(registers, 2)
        block, extent = min(lanes * registers, MOST_LANES), self._nest.variables.extents[name]
        if not isinstance(extent, int):
            return min(block, max(lanes, 1 << (self._trips[name] - 1).bit_length()))
        # The last block of a sum is computed whole, whereas that of any other loop is narrowed.
        while (
            name in self._summed
            and block > lanes
            and (-extent % block) // lanes * cost > 8 + extent // lanes * cost // 8
        ):
            block //= 2
        return min(block, max(2, 1 << (extent - 1).bit_length()))

    def _divide(self, schedule: Schedule) -> None:
        """A program covers whole inner loops for as long as it stays short, and no less than `chunks` has."""
        cycles = max(schedule.cycles, 0.01)
        for name in reversed(schedule.grid):
            block = schedule.blocks.get(name, 1)
            wanted = (
                _TRANSPOSED_SIDE
                if schedule.is_tiled and block > 1 and not schedule.sums_pairs
                else PROGRAM_CYCLES / cycles
            )
            chunk = math.ceil(max(wanted, self._nest.variables.typical(schedule.chunks.get(name, 1))) / block) * block
            extent = self._nest.variables.extents[name]
            if isinstance(extent, int) and extent <= 1.5 * chunk:
                chunk = -(-extent // block) * block
            schedule.chunks[name] = chunk
            cycles *= min(chunk, self._trips[name])
