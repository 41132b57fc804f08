"""The limit on kernels. Each different one takes LLVM milliseconds, which is far more than an op takes to trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from fusile.dialects.reading import Function, source_line
from fusile.errors import Place, make_error
from fusile.passes.fused import is_kernel

MOST_KERNELS = 3_000


def require_few_kernels(functions: Collection[Function]) -> None:
    """Only tiling finds out which kernels are equal, and that is slow too. Those whose types differ cannot be."""
    if len(functions) <= MOST_KERNELS:
        return
    kernels = filter(is_kernel, functions)
    kinds = {tuple((op.operation.name, *op.results.types) for op in kernel.body): kernel for kernel in kernels}
    if len(kinds) > MOST_KERNELS:
        lines = Counter(source_line(op.location) for kernel in kinds.values() for op in kernel.body[-1:])
        busiest = next((line for line, _ in lines.most_common() if line), None)
        raise make_error(
            f"This function needs {len(kinds):,} different kernels, and the limit is {MOST_KERNELS:,}. "
            "A Python loop that stays unrolled makes new ones whenever its arrays change their shape.",
            "keep the shapes the same from turn to turn, with a mask in the place of a slice that grows or shrinks.",
            place=busiest and Place(*busiest, "the compiled function"),
        )
