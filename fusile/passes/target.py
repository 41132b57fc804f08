"""What the passes and the back ends know about a machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

CACHE_LINE = 64
ENOUGH_ROWS = 8
"""Fewer independent rows than this do not keep threads busy. It is fixed, so that no sum's order depends on them."""
WORTH_SHARING = 1 << 16
"""Elements, above which a kernel should run on several threads."""
LONG_PROGRAM = 1 << 15
"""Elements that one GPU program takes about as long to read as another kernel takes to start."""
WIDEST_LOAD = 16
"""Bytes that one GPU thread loads at once."""


@dataclass(frozen=True)
class CpuTarget:
    name: str
    triple: str
    cpu: str
    """LLVM's name for the processor."""
    features: str
    """LLVM's feature string, such as `+avx2,+fma`."""
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    has_fma: bool
    masked_bytes: int
    """The narrowest element with masked vector loads and stores, or 0 if there are none."""
    l1_bytes: int
    l2_bytes: int
    """Data cache sizes, for one core."""
    cores: int
    """How many programs a grid should keep busy. It shapes tiles, and never the order of a sum."""
    l3_bytes: int = 32 << 20
    """The cache that the cores share."""
    variations: tuple[tuple[str, str], ...] = ()
    """The kernels that autotuning found a better schedule for, each with its name in `tiling.variations`."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def longest_column(self) -> int:
        """The most rows over which a band of columns stays in cache between two passes."""
        return self.l2_bytes // (8 * self.vector_bytes)

    def memory_cost(self, size: int) -> int:
        """Instructions that take as long as writing or reading an element, of an array of `size` bytes."""
        return 6 if size < 16 * self.l2_bytes else 14

    def starves(self, rows: int, work: int) -> bool:
        """Whether `work` elements in `rows` independent parts leave the machine idle for long enough to matter."""
        return rows < ENOUGH_ROWS and work >= WORTH_SHARING


_X86, _ARM, _KIB = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", 1024
_AVX2 = "+avx,+avx2,+f16c,+fma"
_AVX512 = f"{_AVX2},+avx512bw,+avx512dq,+avx512f,+avx512vl"

NAMED_TARGETS = {
    target.name: target
    for target in [
        CpuTarget("cpu:sse4", _X86, "x86-64-v2", "+sse4.2", 16, 16, False, 0, 32 * _KIB, 256 * _KIB, 4),
        CpuTarget("cpu:avx2", _X86, "x86-64-v3", _AVX2, 32, 16, True, 4, 32 * _KIB, 512 * _KIB, 4),
        CpuTarget("cpu:avx512", _X86, "x86-64-v4", _AVX512, 64, 32, True, 1, 32 * _KIB, 1024 * _KIB, 4),
        CpuTarget("cpu:neon", _ARM, "generic", "+neon", 16, 32, True, 0, 64 * _KIB, 1024 * _KIB, 4),
    ]
}
"""Instruction sets that can be compiled for from any host."""


@dataclass(frozen=True)
class GpuTarget:
    name: str
    """As in `cuda:sm_90`."""
    lanes: int
    """Threads in a warp."""
    shared_bytes: int
    """The most shared memory that one program may have."""
    processors: int
    """How many programs run at once, if each has a multiprocessor to itself."""
    matrix_rows: int
    """The fewest rows in a tile that the fastest matrix instruction takes."""
    tf32: bool = False
    """Whether float32 contractions round their operands to TF32."""
    is_interpreted: bool = False
    """Whether its kernels run on Triton's interpreter. They are the same kernels."""

    @property
    def vendor(self) -> str:
        return self.name.partition(":")[0]

    @property
    def longest_column(self) -> int:
        return LONG_PROGRAM // 16

    def memory_cost(self, size: int) -> int:
        return 14

    def starves(self, rows: int, work: int) -> bool:
        return rows < 2 * self.processors and work > rows * LONG_PROGRAM


Target: TypeAlias = CpuTarget | GpuTarget
