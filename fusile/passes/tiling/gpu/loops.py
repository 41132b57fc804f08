"""Chooses a GPU's blocks for a kernel that is not a matrix product: powers of two, grown until threads have enough.

Blocks first grow along whatever is contiguous in memory, so that loads are wide. A row that several passes need is then
held whole if registers allow, and read once. What room is left goes to more rows, while there are programs enough.
"""

from __future__ import annotations

import math
from collections import Counter

from fusile.dialects.tile import can_scan
from fusile.passes.target import WIDEST_LOAD, GpuTarget
from fusile.passes.tiling.axes import stride
from fusile.passes.tiling.nest import SUMS, Nest, Node
from fusile.passes.tiling.schedule import Candidate, Schedule, cost_of, grid_loops, power_of_two, schedule_candidates

_WARPS = 4
_MOST_THREADS = 512
"""Beyond this a thread has fewer than 128 registers."""
_LINE = 128
"""Bytes that a warp should read side by side."""
_REGISTERS = 64
"""What a thread may fill with blocks. Addresses and math functions need the rest."""
_LIGHT = 120
"""The cost of a body that is short enough to repeat for twice the elements."""
_WORTH_TUNING = 1 << 20
"""Elements, below which any config takes about as long as a launch."""
_LONGEST_SORT_BLOCK = 1024


def schedule_loops(nest: Nest, target: GpuTarget) -> Schedule:
    return _Chooser(nest, target).choose()


class _Chooser:
    def __init__(self, nest: Nest, target: GpuTarget) -> None:
        self._nest, self._target, self._grid = nest, target, grid_loops(nest)
        self._loops = list(dict.fromkeys(name for node in reversed(nest.nodes) for name in reversed(node.bound)))
        """From the innermost out."""
        self._trips = {name: nest.variables.typical(nest.variables.extents[name]) for name in self._loops}
        self._spans = {node.free.union(node.bound) for node in nest.nodes}
        accesses = [node for node in nest.nodes if node.kind in ("load", "store")]
        self._accesses = sorted(accesses, key=lambda node: -self._points(node.free))
        self._work = max(map(self._points, self._spans))
        self._blocks = {name: 2 if name in nest.whole else 1 for name in self._loops}

        value = nest.stores[0].operands[0]
        self._is_scan = value.kind == "cumulate" and can_scan(value.detail, value.dtype)
        self._scalar = set(self._grid if nest.scratch else () if self._is_scan else nest.serial)
        self._has_sums = self._is_scan or any(node.kind in SUMS for node in nest.nodes)
        self._each = self._elements_per_thread()

    def choose(self) -> Schedule:
        budget = _LONGEST_SORT_BLOCK if self._nest.scratch else _WARPS * self._target.lanes * self._each
        contiguous = self._coalesce(budget)
        self._hold_rows()
        inner = [name for name in self._loops if name not in self._grid]
        for name in [*(name for name in inner if name in contiguous), *reversed(self._grid), *inner]:
            self._fill(name, budget)
        if self._programs() <= self._target.processors and not self._nest.scratch:
            for name in inner:  # A program that has a processor to itself may as well fill it.
                self._fill(name, _MOST_THREADS * self._each)
        return schedule_candidates(self._nest, self._grid, self._candidates(), set(contiguous[:1]))

    def _points(self, names: frozenset[str]) -> int:
        return math.prod(self._trips[name] for name in names)

    def _large(self) -> list[Node]:
        """The accesses that most of the time goes to."""
        most = self._points(self._accesses[0].free)
        return [node for node in self._accesses if 16 * self._points(node.free) >= most]

    def _elements_per_thread(self) -> int:
        """Enough for the widest load of each array. Triton repeats the body for each, so a long one gets no more."""
        sizes = [node.dtype.itemsize for node in self._large()]
        each = min(WIDEST_LOAD // min(sizes), 4 * WIDEST_LOAD // max(sizes))
        cost = sum(cost_of(node) * max(1, node.dtype.itemsize // 4) for node in self._nest.nodes)
        if cost > _LIGHT or each * max(sizes) > WIDEST_LOAD:
            return each
        return each * (4 if self._has_sums and self._registers_per_element() <= 3 else 2)

    def _registers_per_element(self) -> int:
        """A rough count of what is live at once: each array that is read, each running sum, and a value in between."""
        loads = [node for node in self._nest.nodes if node.kind == "load" and self._points(node.free) > 1]
        widest = max(node.dtype.itemsize for node in self._nest.nodes if node.free or node.kind == "store")
        indirect = sum(node.kind in ("argreduce", "bind") for node in self._nest.nodes)
        return (1 + len(loads)) * max(1, widest // 4) + 2 * indirect

    def _largest(self, blocks: dict[str, int], name: str | None = None) -> int:
        """Elements in the largest value, of those that change with `name` if it is given."""
        return max(math.prod(blocks[n] for n in span) for span in self._spans if name is None or name in span)

    def _programs(self) -> int:
        return math.prod(-(-self._trips[name] // self._blocks[name]) for name in self._grid)

    def _limit(self, name: str) -> int:
        return 1 if name in self._scalar else max(2, power_of_two(self._trips[name]))

    def _grow(self, name: str, wanted: int, budget: int) -> None:
        while self._blocks[name] < min(wanted, self._limit(name)) and 2 * self._largest(self._blocks, name) <= budget:
            self._blocks[name] *= 2

    def _coalesce(self, budget: int) -> list[str]:
        """Give each large access a run of adjacent elements. Returns the loops of those runs, the weightiest first."""
        runs: dict[str, int] = {}
        for node in self._large():
            steps = {
                name: step for name in self._loops if name in node.free if (step := stride(self._nest, node, name))
            }
            if steps:
                name = min(steps, key=steps.__getitem__)
                runs[name] = max(runs.get(name, 0), _LINE // node.dtype.itemsize)
        # In turns, so that a transposition gets a square.
        for wanted in (1 << bit for bit in range(1, _LINE.bit_length())):
            for name, run in runs.items():
                self._grow(name, min(wanted, run), budget)
        return list(runs)

    def _hold_rows(self) -> None:
        extents = self._nest.variables.extents
        passes = Counter(name for node in self._nest.nodes for name in node.bound)
        most = _MOST_THREADS * min(16, max(_REGISTERS // self._registers_per_element(), self._each // 2))
        for name in self._loops:
            is_shared = passes[name] > 1 and any(node.kind in SUMS and name in node.bound for node in self._nest.nodes)
            if is_shared and isinstance(extents[name], int):
                whole = self._blocks | {name: self._limit(name)}
                if self._largest(whole, name) <= most:
                    self._blocks = whole

    def _fill(self, name: str, budget: int) -> None:
        extent = self._nest.variables.extents[name]
        while self._blocks[name] < self._limit(name) and 2 * self._largest(self._blocks, name) <= budget:
            block = self._blocks[name]
            if name in self._grid and self._programs() < 4 * self._target.processors:
                # Fewer programs would idle processors, which matters only once each has more than a few loads to do.
                if self._work // self._programs() >= _WARPS * self._target.lanes * min(self._each, 4):
                    return
            if isinstance(extent, int) and block >= 128 and extent > 2 * block and -extent % (2 * block) > extent / 8:
                return  # Too many lanes would be off.
            self._blocks[name] *= 2

    def _candidates(self) -> list[Candidate]:
        lanes, elements = self._target.lanes, self._largest(self._blocks)
        narrowest = min(node.dtype.itemsize for node in self._large())
        each = min(self._each, max(WIDEST_LOAD // narrowest, elements // (_WARPS * lanes)))
        threads = min(elements // each, _MOST_THREADS)
        if self._wide_loads(self._accesses[0]) == threads // 2 and elements <= threads * self._each:
            threads //= 2  # Or each would load only half of its widest from the largest array.
        warps = max(1, threads // lanes)
        candidates = [Candidate(self._blocks, warps)]
        if self._work < _WORTH_TUNING or self._nest.scratch:
            return candidates
        can_double = 2 * warps * lanes <= _MOST_THREADS
        if can_double and elements * narrowest >= 2 * warps * lanes * WIDEST_LOAD:
            candidates.append(Candidate(self._blocks, 2 * warps))
        elif warps > 1:
            candidates.append(Candidate(self._blocks, warps // 2))
        name = next((name for name in self._loops if 1 < self._blocks[name] < self._limit(name)), None)
        if name and can_double:
            candidates.append(Candidate(self._blocks | {name: 2 * self._blocks[name]}, 2 * warps))
        return candidates

    def _wide_loads(self, access: Node) -> int:
        """How many of the widest loads one block of an access is, or 0 if it is not aligned for them."""
        size, steps = access.dtype.itemsize, [stride(self._nest, access, name) for name in access.free]
        is_aligned = 1 in steps and all(step == 1 or step * size % WIDEST_LOAD == 0 for step in steps)
        return math.prod(self._blocks[name] for name in access.free) * size // WIDEST_LOAD if is_aligned else 0
