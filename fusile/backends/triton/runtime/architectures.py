"""The GPU architectures that fusile compiles for, and their limits."""

from __future__ import annotations

from dataclasses import dataclass

from fusile.errors import make_error

_KIB = 1024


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

    def __str__(self) -> str:
        return f"{self.vendor}:{self.name}"


ARCHITECTURES = {
    str(architecture): architecture
    for architecture in [
        Architecture("cuda", "sm_80", 32, 163 * _KIB, 108, True),
        Architecture("cuda", "sm_86", 32, 99 * _KIB, 82, True),
        Architecture("cuda", "sm_89", 32, 99 * _KIB, 128, True),
        Architecture("cuda", "sm_90", 32, 227 * _KIB, 132, True),
        Architecture("cuda", "sm_100", 32, 227 * _KIB, 148, True),
        Architecture("cuda", "sm_120", 32, 99 * _KIB, 170, True),
        Architecture("rocm", "gfx90a", 64, 64 * _KIB, 104, False),
        Architecture("rocm", "gfx942", 64, 64 * _KIB, 304, True),
        Architecture("rocm", "gfx1100", 32, 64 * _KIB, 96, False),
    ]
}


def architecture_named(name: str) -> Architecture:
    """From a name such as `cuda:sm_90`."""
    if name not in ARCHITECTURES:
        cause = f"fusile does not know the GPU architecture {name!r}."
        raise make_error(cause, f"use one of {', '.join(ARCHITECTURES)}.", ValueError)
    return ARCHITECTURES[name]
