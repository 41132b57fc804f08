"""What a plan compiles to on an architecture, found with no device."""

from __future__ import annotations

from collections.abc import Mapping

from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import Architecture
from fusile.backends.triton.runtime.plan import ALIGNMENT, Launch, Plan, Variant
from fusile.backends.triton.runtime.toolchain import Binary, Store
from fusile.dialects.sizes import evaluate

_COMMENTS = {"ttir": "//", "ttgir": "//", "llvm-ir": ";", "ptx": "//", "amdgcn": ";"}


def chosen(
    plan: Plan, architecture: Architecture, store: Store | None = None, symbols: Mapping[str, int] | None = None
) -> list[tuple[Variant, Binary]]:
    """The first candidate of each launch, if every array starts aligned. Symbols default to their typical values."""
    symbols = dict(plan.symbols) if symbols is None else symbols
    launches = [
        (step.kernel, tuple(evaluate(place.offset, symbols) % ALIGNMENT for place in step.buffers))
        for step in plan.steps
        if isinstance(step, Launch)
    ]
    firsts = {
        (name, offsets): next(
            toolchain.candidates(plan.source, plan.kernels[name], offsets, symbols, architecture, store)
        )
        for name, offsets in dict.fromkeys(launches)
    }
    return [firsts[launch] for launch in launches]


def stages(plan: Plan, architecture: Architecture, store: Store | None = None) -> dict[str, str]:
    """The text of each of Triton's stages, for all the distinct kernels."""
    binaries = dict(chosen(plan, architecture, store))
    return {
        name: "\n".join(
            f"{_COMMENTS[name]} {variant.kernel.name}: {variant.config}\n{binary.texts[name].strip()}\n"
            for variant, binary in binaries.items()
        )
        for name in ("ttir", "ttgir", "llvm-ir", "ptx" if architecture.vendor == "cuda" else "amdgcn")
    }


def resources(variant: Variant, binary: Binary) -> str:
    """As in `38 registers, no spills, 8 KiB of shared memory, 75% occupancy (BLOCK=1024, num_warps=4, ...)`."""
    shared_bytes = binary.shared_bytes + binary.static_shared_bytes
    parts = [
        f"{binary.registers} registers",
        f"{binary.spilled_bytes} bytes spilled" if binary.spilled_bytes else "no spills",
        f"{amount(shared_bytes)} of shared memory" if shared_bytes else "no shared memory",
        *([f"{binary.tensor_columns} columns of tensor memory"] if binary.tensor_columns else []),
        f"{binary.occupancy:.0%} occupancy",
    ]
    return f"{', '.join(parts)} ({variant.config})"


def amount(count: int) -> str:
    return f"{count} bytes" if count < 1024 else f"{count / 1024:.3g} KiB"
