"""What a bug report or a benchmark needs to say of the installation and the machine."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform

import llvmlite.binding

from fusile.backends import cache
from fusile.backends.compile import INTERPRETER
from fusile.backends.cpu import host
from fusile.backends.triton.runtime.allocator import in_units
from fusile.backends.triton.runtime.architectures import ARCHITECTURES
from fusile.backends.triton.runtime.device import list_devices
from fusile.backends.triton.runtime.loading import import_triton
from fusile.errors import TraceError
from fusile.frontend.devices import VENDORS
from fusile.passes.target import NAMED_TARGETS


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def _triton() -> str:
    try:
        return str(import_triton().__version__)
    except TraceError as error:
        return _none(error)


def _gpus(vendor: str) -> str:
    try:
        found = list_devices(vendor)
    except TraceError as error:
        return _none(error)
    gpus = (f"{ordinal}: {gpu.name} ({gpu.architecture}, {in_units(gpu.memory)})" for ordinal, gpu in enumerate(found))
    return "; ".join(gpus) or "none: the driver finds no device."


def _none(error: TraceError) -> str:
    return f"none: {error.cause}" + f" Fix: {error.fix}" * bool(error.fix)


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
        "Triton": _triton(),
        **{vendor: _gpus(vendor) for vendor in VENDORS},
        "targets": ", ".join(["cpu", *NAMED_TARGETS]),
        "GPU targets": ", ".join([*VENDORS, *ARCHITECTURES, INTERPRETER]),
        "disk cache": f"{cache.directory()} ({len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB)",
        "cache limit": f"{cache.max_bytes() / 2**20:g} MiB",
    }
    return "\n".join(f"{label:<13}{text}" for label, text in rows.items())
