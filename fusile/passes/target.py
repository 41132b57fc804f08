"""What the passes and the back ends know about a machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

CACHE_LINE = 64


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

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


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
    """How many programs a grid should keep busy."""
    tf32: bool = False
    """Whether float32 contractions round their operands to TF32."""
    is_interpreted: bool = False
    """Whether its kernels run on Triton's interpreter. They are the same kernels."""


Target: TypeAlias = CpuTarget | GpuTarget
