"""From a target's name and a traced module to something to call."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from mlir import ir

from fusile.backends import cache
from fusile.backends.cpu import autotuning, host, objects
from fusile.backends.cpu.footprint import Footprint
from fusile.backends.cpu.launcher import Launcher, Signature
from fusile.backends.operands import Launch
from fusile.backends.stages import Stages, dump, run_passes
from fusile.backends.triton import emit
from fusile.backends.triton import launcher as gpu_launcher
from fusile.backends.triton import report as gpu_report
from fusile.backends.triton.runtime.architectures import ARCHITECTURES, architecture_named
from fusile.backends.triton.runtime.loading import import_triton
from fusile.backends.triton.runtime.plan import Plan, Variant
from fusile.dialects.sizes import substitute
from fusile.errors import make_error
from fusile.passes import pipeline, report
from fusile.passes.plan_memory import plan_memory
from fusile.passes.target import NAMED_TARGETS, CpuTarget, GpuTarget, Target
from fusile.passes.tiling.variations import VARIATIONS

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
    rows = 64 if gpu.name in ("sm_90", "sm_100") else 16  # Four warps share each wgmma or tcgen05 instruction.
    limits = gpu.lanes, gpu.shared_bytes, gpu.processors, rows
    return GpuTarget(str(gpu), *limits, tf32=tf32 and gpu.has_tf32, is_interpreted=name == INTERPRETER)


class Compiled:
    """A traced module, compiled for a target. Make it inside the module's workspace, which it may outlive.

    `launch(*operands)` takes an array or scalar for each argument of `main`, and then an int for each symbol. It
    returns the results that are new arrays, or None, having done nothing, if the operands do not fit `main`.
    `profile(*operands)` runs it too, and returns the seconds that each launch of a kernel took.
    """

    def __init__(self, module: ir.Module, target: Target, name: str = "function") -> None:
        self.target, self.stages, self._name = target, Stages(module, target), name
        key = self._key = _key_of(module, target)
        if folder := os.environ.get("FUSILE_DUMP"):
            safe_name = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:100] or "function"
            dump(self.stages, Path(os.path.expanduser(folder), f"{safe_name}-{key[:8]}"))
        launcher: Launcher | gpu_launcher.Launcher | _Foreign
        if isinstance(target, GpuTarget):
            import_triton()
            # The cache is trusted with machine code, and so it is with a pickle.
            self.plan: Plan = pickle.loads(cache.fetch(key, lambda: pickle.dumps(_plan(module, target))))
            launcher = gpu_launcher.Launcher(self.plan, target, cache.store)
        elif host.can_run(target):
            code, footprint = _cached_objects(key, module, target)
            launcher = Launcher(code, Signature.of(module), footprint)
        else:
            launcher = _Foreign(target)
        self.launch: Launch = launcher.launch
        self.profile = launcher.profile

    @functools.cached_property
    def kernels(self) -> list[report.Kernel]:
        """One entry for each launch."""
        with self.stages._reopened() as module:
            modules = dict(run_passes(module, self.target))
            return report.describe(modules["fused"], modules["tiled"])

    def autotuned(self, operands: Sequence[Any]) -> Compiled:
        """The same program, with the schedule of each kernel that is the fastest on these operands.

        A GPU times its candidates at their first launch in any case.
        """
        target = self.target
        if not isinstance(target, CpuTarget) or not host.can_run(target):
            return self

        def search() -> bytes:
            launches = [kernel.name for kernel in self.kernels]
            every = {v: dataclasses.replace(target, variations=tuple((k, v) for k in launches)) for v in VARIATIONS}
            rivals = {variation: self._retargeted(other).profile for variation, other in every.items()}
            with self.stages._reopened() as module:
                written = Signature.of(module).written
            return json.dumps(autotuning.choose(self.profile, rivals, launches, operands, written)).encode()

        choices = tuple(map(tuple, json.loads(cache.store(f"autotuned {self._key}", search))))
        return self._retargeted(dataclasses.replace(target, variations=choices)) if choices else self

    def object_code(self, target: CpuTarget) -> tuple[list[bytes], Footprint, Signature]:
        """What a launcher would load for `target`, with the schedules that autotuning chose. The plan comes first."""
        if isinstance(self.target, CpuTarget):
            target = dataclasses.replace(target, variations=self.target.variations)
        with self.stages._reopened() as module:
            return *_cached_objects(_key_of(module, target), module, target), Signature.of(module)

    def _retargeted(self, target: Target) -> Compiled:
        with self.stages._reopened() as module:
            return Compiled(module, target, self._name)

    def explain(self) -> str:
        kernels = self.kernels
        if isinstance(self.target, CpuTarget) and (varied := dict(self.target.variations)):
            kernels = [
                dataclasses.replace(kernel, _schedule=f"{kernel._schedule} (autotuned: {varied[kernel.name]})")
                if kernel.name in varied
                else kernel
                for kernel in kernels
            ]
        if isinstance(self.target, GpuTarget):
            chosen = gpu_report.chosen(self.plan, architecture_named(self.target.name), cache.store)
            kernels = [
                dataclasses.replace(kernel, _schedule=self._schedule(variant), _resources=binary.resources)
                for kernel, (variant, binary) in zip(kernels, chosen, strict=True)
            ]
        with self.stages._reopened() as module:
            _, optimized = next(run_passes(module, self.target))
            return report.explain(kernels, report.describe_idioms(optimized, self.target))

    def _schedule(self, variant: Variant) -> str:
        kernel, config = variant.kernel, variant.config
        programs = substitute(kernel.programs, dict(config.blocks))
        others = len(kernel.configs) - 1
        rivals = f" (a device times {others} other config{'s' * (others > 1)} too)" if others else ""
        return f"{programs} program{'s' * (programs != 1)}, with {config}{rivals}"


class _Foreign:
    """The launcher of a program for another kind of CPU."""

    def __init__(self, target: CpuTarget) -> None:
        self._name = target.name

    def launch(self, *operands: Any) -> NoReturn:
        raise make_error(
            f"This program was compiled for {self._name}, which this machine cannot run.",
            'compile it for the target "cpu". Its stages can be read either way.',
        )

    profile = launch


def launch_of_fused(fused: ir.Module, target: Target) -> Launch:
    """Compile a module whose kernels are already chosen, past the disk cache. It is how `check` runs one alone."""
    tiled = pipeline.STAGES["tiled"](plan_memory(fused, target), target)
    if isinstance(target, GpuTarget):
        return gpu_launcher.Launcher(emit.make_plan(fused, tiled, target), target, cache.store).launch
    code, _ = objects.generate(tiled, target)
    return Launcher(code, Signature.of(fused)).launch


def _key_of(traced: ir.Module, target: Target) -> str:
    return cache.key_of(traced.operation.get_asm(print_generic_op_form=True, assume_verified=True), target)


def _cached_objects(key: str, traced: ir.Module, target: CpuTarget) -> tuple[list[bytes], Footprint]:
    return pickle.loads(cache.fetch(key, lambda: pickle.dumps(_objects(traced, target))))


def _objects(traced: ir.Module, target: CpuTarget) -> tuple[list[bytes], Footprint]:
    modules = dict(run_passes(traced, target))
    code, footprint = objects.generate(modules["tiled"], target)
    return code, footprint.with_values(modules["optimized"])


def _plan(traced: ir.Module, target: GpuTarget) -> Plan:
    return emit.make_plan(traced, dict(run_passes(traced, target))["tiled"], target)
