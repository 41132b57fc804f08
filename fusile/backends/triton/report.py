"""What a plan compiles to on an architecture, found with no device."""

from __future__ import annotations

from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import Architecture
from fusile.backends.triton.runtime.plan import Plan, Variant
from fusile.backends.triton.runtime.toolchain import Binary, Store

COMMENTS = {"ttir": "//", "ttgir": "//", "llvm-ir": ";", "ptx": "//", "amdgcn": ";"}


def chosen(plan: Plan, architecture: Architecture, store: Store | None = None) -> list[tuple[Variant, Binary]]:
    """The first candidate of each launch, if every array starts aligned and each symbol has its typical value."""
    symbols = dict(plan.symbols)
    launches = toolchain.launches(plan, symbols)
    firsts = {
        (name, starts): next(
            toolchain.candidates(plan.source, plan.kernels[name], starts, symbols, architecture, store)
        )
        for name, starts in dict.fromkeys(launches)
    }
    return [firsts[launch] for launch in launches]


def stages(plan: Plan, architecture: Architecture, store: Store | None = None) -> dict[str, str]:
    """The text of each of Triton's stages, for all the distinct kernels."""
    binaries = dict(chosen(plan, architecture, store))
    return {
        name: "\n".join(
            f"{COMMENTS[name]} {variant.kernel.name}: {variant.config}\n{binary.texts[name].strip()}\n"
            for variant, binary in binaries.items()
        )
        for name in ("ttir", "ttgir", "llvm-ir", "ptx" if architecture.vendor == "cuda" else "amdgcn")
    }
