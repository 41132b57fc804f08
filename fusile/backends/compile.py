"""From a traced module to something to call, and to the text of each stage on the way."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from mlir import ir

from fusile.backends import cache
from fusile.backends.cpu import host, llvm, lower
from fusile.backends.cpu.launcher import Launch, Launcher, Signature
from fusile.backends.triton.runtime.architectures import ARCHITECTURES, architecture_named
from fusile.dialects.context import workspace
from fusile.errors import Error, make_error
from fusile.passes import pipeline, report
from fusile.passes.target import NAMED_TARGETS, GpuTarget, Target

_EXTENSIONS = {
    **dict.fromkeys(["traced", "optimized", "fused", "tiled", "vector", "llvm-dialect"], "mlir"),
    "llvm-ir": "ll",
    "asm": "s",
}
"""Every stage in order, with the kind of file that it is dumped to."""


INTERPRETER = "triton-interpreter"
_VENDORS = ("cuda", "rocm")
_INTERPRETED = "cuda:sm_90"
"""The architecture whose kernels the interpreter runs."""


def check_target(name: str) -> None:
    """Refuse a name that is no target's, without touching a device."""
    names = ["cpu", *NAMED_TARGETS, *_VENDORS, *ARCHITECTURES, INTERPRETER]
    if isinstance(name, str) and name not in names and name.partition(":")[0] in _VENDORS:
        architecture_named(name)
    if not isinstance(name, str) or name not in names:
        raise make_error(f"There is no target {name!r}.", f"use one of {', '.join(names)}.", ValueError)


def resolve_target(name: str, tf32: bool = False) -> Target:
    """`cuda` and `rocm` stand for the architecture of this machine's device."""
    check_target(name)
    if name.startswith("cpu"):
        return NAMED_TARGETS.get(name) or host.host_target()
    if name in _VENDORS:
        from fusile.backends.triton.runtime.device import open_device

        gpu = open_device(name).architecture
    else:
        gpu = architecture_named(_INTERPRETED if name == INTERPRETER else name)
    return GpuTarget(str(gpu), gpu.lanes, gpu.shared_bytes, gpu.processors, tf32 and gpu.has_tf32, name == INTERPRETER)


class Compiled:
    """A traced module, compiled for a target. Make it inside the module's workspace, which it may outlive.

    `launch(*operands)` takes an array or scalar for each argument of `main`, and then an int for each symbol. It
    returns the results that are new arrays, or None, having done nothing, if the operands do not fit `main`.
    `profile(*operands)` runs it too, and returns the seconds that each launch of a kernel took.
    """

    def __init__(self, module: ir.Module, target: Target, name: str = "function") -> None:
        self.target = target
        saved = io.BytesIO()
        module.operation.write_bytecode(saved)
        self.stages = _Stages(saved.getvalue(), target)
        key = cache.key_of(module.operation.get_asm(print_generic_op_form=True, assume_verified=True), target)
        if folder := os.environ.get("FUSILE_DUMP"):
            safe_name = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:100] or "function"
            _dump(self.stages, Path(os.path.expanduser(folder), f"{safe_name}-{key[:8]}"))
        if host.can_run(target):
            launcher = Launcher(cache.fetch(key, lambda: _object_code(module, target)), Signature.of(module))
            self.launch: Launch = launcher.launch
            self.profile = launcher.profile
        else:
            self.launch = self.profile = functools.partial(_refuse_to_run, target)

    @functools.cached_property
    def kernels(self) -> list[report.Kernel]:
        """One entry for each launch."""
        with self.stages._reopened() as module:
            modules = dict(_run_passes(module, self.target))
            return report.describe(modules["fused"], modules["tiled"])

    def explain(self) -> str:
        return report.explain(self.kernels)


class _Stages(Mapping[str, str]):
    """The text of each stage. Printing is slow, so it is made on demand, by compiling again."""

    def __init__(self, bytecode: bytes, target: Target) -> None:
        self._bytecode, self._target = bytecode, target
        self._texts: dict[str, str] = {}

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[ir.Module]:
        """The traced module, in a new workspace."""
        with workspace():
            yield ir.Module.parse(self._bytecode)

    def __getitem__(self, name: str) -> str:
        if name in self and name not in self._texts:
            try:
                self._print(everything=name != "traced")
            except Exception:
                if name not in self._texts:  # The stages before a failure are what explains it.
                    raise
        return self._texts[name]

    def __contains__(self, name: object) -> bool:
        return name in _EXTENSIONS

    def __iter__(self) -> Iterator[str]:
        return iter(_EXTENSIONS)

    def __len__(self) -> int:
        return len(_EXTENSIONS)

    def __repr__(self) -> str:
        return f"<stages: {', '.join(self)}>"

    def _print(self, everything: bool) -> None:
        with self._reopened() as traced:
            self._texts["traced"] = traced.operation.get_asm(enable_debug_info=True, use_local_scope=True)
            if everything:
                for name, module in _run_to_llvm(traced, self._target):
                    self._texts[name] = str(module)
                self._texts["llvm-ir"] = llvm.to_llvm_ir(module)
                self._texts["asm"] = llvm.to_assembly(self._texts["llvm-ir"], self._target)


def _run_passes(module: ir.Module, target: Target) -> Iterator[tuple[str, ir.Module]]:
    for name, run in pipeline.STAGES.items():
        module = run(module, target)
        yield name, module


def _run_to_llvm(traced: ir.Module, target: Target) -> Iterator[tuple[str, ir.Module]]:
    """Each stage's module in turn. It is good only until the next is asked for."""
    for name, module in _run_passes(traced, target):
        yield name, module
    module = lower.lower(module, target)
    yield "vector", module
    llvm.to_llvm_dialect(module)
    yield "llvm-dialect", module


def _object_code(traced: ir.Module, target: Target) -> bytes:
    return llvm.to_object(llvm.to_llvm_ir(dict(_run_to_llvm(traced, target))["llvm-dialect"]), target)


def _dump(stages: Mapping[str, str], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, (name, text) in enumerate(stages.items()):
            (folder / f"{number}-{name}.{_EXTENSIONS[name]}").write_text(text, "utf-8")
    except OSError as error:
        raise Error(
            f"FUSILE_DUMP names a folder that cannot be written: {error}\nFix: unset it, or name another."
        ) from None


def _refuse_to_run(target: Target, *operands: Any) -> NoReturn:
    raise make_error(
        f"This program was compiled for {target.name}, which this machine cannot run.",
        'compile it for the target "cpu". Its stages can be read either way.',
    )
