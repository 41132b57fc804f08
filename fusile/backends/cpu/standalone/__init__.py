"""Programs as one object file, or a shared library, that needs nothing but the C library.

The object holds the very code that the JIT would load, and the same thread pool and memory pool.
"""

from fusile.backends.cpu.standalone.building import build_object
from fusile.backends.cpu.standalone.entries import NO_MEMORY, UNSUPPORTED_CPU
from fusile.backends.cpu.standalone.linker import LinkError, link
from fusile.backends.cpu.standalone.processors import CPU_NAMES, instruction_set, target_named

__all__ = [
    "CPU_NAMES",
    "NO_MEMORY",
    "UNSUPPORTED_CPU",
    "LinkError",
    "build_object",
    "instruction_set",
    "link",
    "target_named",
]
