"""The text of a program after each stage of the compiler."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

from mlir import ir

from fusile.backends import cache, stack
from fusile.backends.cpu import llvm, lower
from fusile.backends.triton import emit, report
from fusile.backends.triton.runtime.architectures import architecture_named
from fusile.dialects.context import workspace
from fusile.errors import Error
from fusile.passes import pipeline
from fusile.passes.target import CpuTarget, Target

_EXTENSIONS = {"llvm-ir": "ll", "asm": "s", "triton": "py", "ptx": "ptx", "amdgcn": "s"}
"""The kind of file that a stage is dumped to, if it is not MLIR."""


class Stages(Mapping[str, str]):
    """Printing is slow, so each text is made on demand, by compiling again."""

    def __init__(self, traced: ir.Module, target: Target) -> None:
        saved = io.BytesIO()
        traced.operation.write_bytecode(saved)
        self._bytecode, self._target = saved.getvalue(), target
        self._is_deep = stack.is_deepened()
        self._texts: dict[str, str] = {}
        if isinstance(target, CpuTarget):
            ours, theirs = ["vector", "llvm-dialect", "llvm-ir", "asm"], []
        else:
            ours, theirs = ["triton"], ["ttir", "ttgir", "llvm-ir", "ptx" if target.vendor == "cuda" else "amdgcn"]
        self._names, self._tritons = ["traced", *pipeline.STAGES, *ours, *theirs], theirs

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[ir.Module]:
        """The traced module, in a new workspace."""
        with stack.deepened() if self._is_deep else contextlib.nullcontext(), workspace():
            yield ir.Module.parse(self._bytecode)

    def __getitem__(self, name: str) -> str:
        if name in self and name not in self._texts:
            try:
                self._print(name)
            except Exception:
                if name not in self._texts:  # The stages before a failure are what explains it.
                    raise
        return self._texts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<stages: {', '.join(self)}>"

    def _print(self, wanted: str) -> None:
        target, texts = self._target, self._texts
        with self._reopened() as traced:
            texts["traced"] = traced.operation.get_asm(enable_debug_info=True, use_local_scope=True)
            if wanted == "traced":
                return
            for name, module in (
                run_to_llvm(traced, target) if isinstance(target, CpuTarget) else run_passes(traced, target)
            ):
                texts[name] = str(module)
            if isinstance(target, CpuTarget):
                texts["llvm-ir"] = llvm.to_llvm_ir(module)
                texts["asm"] = llvm.to_assembly(texts["llvm-ir"], target)
                return
            plan = emit.make_plan(traced, module, target)
        texts["triton"] = plan.source
        if wanted in self._tritons:
            texts |= report.stages(plan, architecture_named(target.name), cache.store)


def run_passes(module: ir.Module, target: Target) -> Iterator[tuple[str, ir.Module]]:
    for name, run in pipeline.STAGES.items():
        module = run(module, target)
        yield name, module


def run_to_llvm(traced: ir.Module, target: CpuTarget) -> Iterator[tuple[str, ir.Module]]:
    """Each stage's module in turn. It is good only until the next is asked for."""
    for name, module in run_passes(traced, target):
        yield name, module
    module = lower.lower(module, target)
    yield "vector", module
    llvm.to_llvm_dialect(module)
    yield "llvm-dialect", module


def dump(stages: Mapping[str, str], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, (name, text) in enumerate(stages.items()):
            _write_whole(folder / f"{number}-{name}.{_EXTENSIONS.get(name, 'mlir')}", text)
    except OSError as error:
        raise Error(
            f"FUSILE_DUMP names a folder that cannot be written: {error}\nFix: unset it, or name another."
        ) from None


def _write_whole(path: Path, text: str) -> None:
    """A stage that a full disk has cut short would mislead."""
    try:
        path.write_text(text, "utf-8")
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
