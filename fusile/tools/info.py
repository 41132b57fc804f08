"""What a bug report or a benchmark needs to say of the installation and the machine."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform

import llvmlite.binding

from fusile.backends import cache
from fusile.backends.cpu import host
from fusile.passes.target import NAMED_TARGETS


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def describe() -> str:
    target, sizes = host.host_target(), []
    with contextlib.suppress(OSError):
        sizes = [entry.stat().st_size for entry in cache.directory().iterdir()]
    rows = {
        "fusile": version("fusile"),
        "Python": platform.python_version(),
        "NumPy": version("numpy"),
        "MLIR": version("xtc-mlir-python-bindings"),
        "LLVM": f"{'.'.join(map(str, llvmlite.binding.llvm_version_info))} (llvmlite {version('llvmlite')})",
        "CPU": f"{target.cpu} ({target.triple})",
        "vectors": f"{target.vector_bytes * 8} bits, {target.registers} registers" + ", FMA" * target.has_fma,
        "data caches": f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB",
        "threads": str(host.thread_count()),
        "targets": ", ".join(["cpu", *NAMED_TARGETS]),
        "disk cache": f"{cache.directory()} ({len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB)",
    }
    return "\n".join(f"{label:<13}{text}" for label, text in rows.items())
