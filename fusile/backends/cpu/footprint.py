"""The memory that a call takes, and whether it can be had.

Linux grants memory that it does not have, and kills the process that then uses it. So a large call asks first.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mlir import ir

from fusile.backends.cpu import host, runtime
from fusile.backends.cpu.kernel import Needs
from fusile.backends.operands import out_of_memory
from fusile.dialects import reading
from fusile.dialects.counters import given, is_counted
from fusile.dialects.opdef import Kind
from fusile.dialects.sizes import Size, evaluate, total
from fusile.dialects.tile import ARENA
from fusile.dialects.types import MOST_BYTES


@dataclass(frozen=True)
class Footprint:
    """What a program takes besides its results, in bytes."""

    arena: Size = 0
    scratch: frozenset[tuple[Size, Size]] = frozenset()
    """What each thread of a kernel takes, with the kernel's number of programs."""
    values: Size = 0
    """One of each symbolic type, in all. What is fused away takes no memory, but its indices must not overflow."""

    @classmethod
    def of(cls, plan: reading.Function, kernels: Iterable[Needs]) -> Footprint:
        pairs = ((needs.scratch, needs.programs) for needs in kernels if needs.scratch != 0)
        scratch = frozenset(pair for pair in pairs if not any(map(is_counted, pair)))
        return cls(reading.attribute(plan.operation, ARENA, Kind.SIZE), scratch)

    def with_values(self, module: ir.Module) -> Footprint:
        """Add those of a module in the array dialect."""
        functions = reading.functions(module).values() if given(reading.symbols(module)) else ()
        steps = (step for function in functions for step in function.steps)
        types = {step.type for step in steps if isinstance(step, reading.Op) and step.results}
        sizes = (type_.size * type_.dtype.itemsize for type_ in types)
        return replace(self, values=total(size for size in sizes if not isinstance(size, int) and not is_counted(size)))

    def evaluate(self, symbols: Mapping[str, int]) -> int:
        if (values := evaluate(self.values, symbols)) > MOST_BYTES:
            return values
        threads = runtime.thread_count()
        scratch = (evaluate(size, symbols) * min(evaluate(count, symbols), threads) for size, count in self.scratch)
        return evaluate(self.arena, symbols) + max(scratch, default=0)


def require_room(needed: int) -> None:
    if needed > host.spare_memory():
        runtime.empty_pool()
        if needed > (spare := host.spare_memory()):
            raise out_of_memory(f"They take at least {needed / 2**30:,.1f} GiB, and {spare / 2**30:,.1f} GiB is free.")
