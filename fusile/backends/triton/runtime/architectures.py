"""The GPU architectures that fusile compiles for, and their limits."""

from __future__ import annotations

from dataclasses import dataclass

from fusile.errors import make_error

_KIB = 1024

MAX_THREADS = 1024
"""In one program, on every architecture."""
_QUARTERS = 4
"""A multiprocessor has this many register files, and each warp lives in one of them."""


@dataclass(frozen=True)
class Multiprocessor:
    """What the programs that run side by side on one multiprocessor, or compute unit, have to share."""

    warps: int
    programs: int
    registers: int
    """For one lane, in one register file."""
    register_unit: int
    """A thread gets registers in multiples of this."""
    shared_bytes: int
    shared_unit: int
    reserved_bytes: int = 0
    """Shared memory that the driver adds to each program's."""
    scalar_registers: int = 0
    """In one register file, if they are few enough to limit anything."""
    tensor_columns: int = 0
    """Of tensor memory, in which `tcgen05` instructions accumulate."""

    def resident(self, warps: int, registers: int, scalar_registers: int, shared_bytes: int, columns: int) -> int:
        """How many programs with these needs run at once. With none, such a program cannot be launched."""
        limits = [self.programs, self.warps // warps]
        if registers:
            limits.append(self.registers // _round_up(registers, self.register_unit) * _QUARTERS // warps)
        if scalar_registers and self.scalar_registers:
            limits.append(self.scalar_registers // scalar_registers * _QUARTERS // warps)
        if shared_bytes:
            limits.append(self.shared_bytes // _round_up(shared_bytes + self.reserved_bytes, self.shared_unit))
        if columns:
            limits.append(self.tensor_columns // columns)
        return min(limits)


@dataclass(frozen=True)
class Architecture:
    vendor: str
    """`cuda` or `rocm`."""
    name: str
    lanes: int
    """Threads in a warp."""
    shared_bytes: int
    """The most shared memory that one program may have."""
    processors: int
    """Multiprocessors, or compute units, in the best-known device. It shapes tiles, and nothing depends on it."""
    has_tf32: bool
    multiprocessor: Multiprocessor

    def __str__(self) -> str:
        return f"{self.vendor}:{self.name}"


def _nvidia(name: str, processors: int, warps: int, programs: int, kib: int, tensor_columns: int = 0) -> Architecture:
    """The limits are those of the CUDA toolkit's `cuda_occupancy.h` and of its programming guide."""
    limits = Multiprocessor(warps, programs, 512, 8, kib * _KIB, 128, _KIB, tensor_columns=tensor_columns)
    return Architecture("cuda", name, 32, limits.shared_bytes - limits.reserved_bytes, processors, True, limits)


# The limits are those of LLVM's AMDGPU back end. On RDNA, Triton's programs share a pair of compute units.
_CDNA = Multiprocessor(32, 32, 512, 8, 64 * _KIB, 512, scalar_registers=800)
_RDNA3 = Multiprocessor(64, 64, 1536, 24, 128 * _KIB, 512)

ARCHITECTURES = {
    str(architecture): architecture
    for architecture in [
        _nvidia("sm_80", 108, warps=64, programs=32, kib=164),
        _nvidia("sm_86", 82, warps=48, programs=16, kib=100),
        _nvidia("sm_89", 128, warps=48, programs=24, kib=100),
        _nvidia("sm_90", 132, warps=64, programs=32, kib=228),
        _nvidia("sm_100", 148, warps=64, programs=32, kib=228, tensor_columns=512),
        _nvidia("sm_120", 170, warps=48, programs=24, kib=100),
        Architecture("rocm", "gfx90a", 64, 64 * _KIB, 104, False, _CDNA),
        Architecture("rocm", "gfx942", 64, 64 * _KIB, 304, True, _CDNA),
        Architecture("rocm", "gfx1100", 32, 64 * _KIB, 96, False, _RDNA3),
    ]
}


def architecture_named(name: str) -> Architecture:
    """From a name such as `cuda:sm_90`."""
    if name not in ARCHITECTURES:
        cause = f"fusile does not know the GPU architecture {name!r}."
        raise make_error(cause, f"use one of {', '.join(ARCHITECTURES)}.", ValueError)
    return ARCHITECTURES[name]


def _round_up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit
