"""The machine that this process runs on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as binding

from fusile.errors import Error
from fusile.passes.target import NAMED_TARGETS, CpuTarget

MAX_THREADS = 1024

_SSE4 = frozenset("64bit cmov crc32 cx16 cx8 fxsr mmx popcnt sahf sse sse2 sse3 sse4.1 sse4.2 ssse3".split())
_AVX2 = _SSE4.union("avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave".split())
_AVX512 = _AVX2.union("avx512bw avx512cd avx512dq avx512f avx512vl".split())
_LEVELS = {"cpu:avx512": _AVX512, "cpu:avx2": _AVX2, "cpu:sse4": _SSE4, "cpu:neon": frozenset({"neon"})}
"""All that each named instruction set takes for granted, widest first."""


def host_target() -> CpuTarget:
    """What the target `cpu` means: this machine, held to the instruction set in `FUSILE_CPU` if there is one."""
    return _host_target(os.environ.get("FUSILE_CPU", ""))


@functools.cache
def can_run(target: CpuTarget) -> bool:
    ours, theirs = (binding.get_triple_parts(triple) for triple in (binding.get_process_triple(), target.triple))
    needed = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    same_system = (ours.Arch, ours.ObjectFormat) == (theirs.Arch, theirs.ObjectFormat)
    return same_system and all(map(_features().get, needed.union(_LEVELS.get(target.name, ()))))


def thread_count() -> int:
    """The size of the thread pool, the calling thread included."""
    text = os.environ.get("FUSILE_THREADS", "").strip()
    if not text:
        return min(usable_cpus(), MAX_THREADS)
    with contextlib.suppress(ValueError):
        if 1 <= int(text) <= MAX_THREADS:
            return int(text)
    raise Error(
        f"FUSILE_THREADS is {text!r}, but it must be a whole number from 1 to {MAX_THREADS}.\n"
        f"Fix: unset it to use the {usable_cpus()} CPUs that this process may run on."
    )


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs the affinity mask and the cgroup quotas leave this process."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *map(math.ceil, _quotas(root))]))


@functools.cache
def _host_target(chosen: str) -> CpuTarget:
    features = _features()
    supported = [name for name, level in _LEVELS.items() if all(map(features.get, level))]
    if chosen:
        if f"cpu:{chosen}" not in supported:
            names = ", ".join(name.removeprefix("cpu:") for name in supported)
            raise Error(f"FUSILE_CPU is {chosen!r}, which this CPU cannot run.\nFix: unset it, or use one of {names}.")
        supported = [f"cpu:{chosen}"]
        features = {name: name in _LEVELS[supported[0]] for name in features}
    # Any other processor gets the narrowest description, and LLVM expands what it lacks.
    model = NAMED_TARGETS[supported[0] if supported else "cpu:sse4"]
    caches = _cache_sizes()
    return dataclasses.replace(
        model,
        name="cpu",
        triple=binding.get_process_triple(),
        cpu=binding.get_host_cpu_name(),
        features=",".join(f"{'+' if present else '-'}{name}" for name, present in sorted(features.items())),
        l1_bytes=caches.get(1) or model.l1_bytes,
        l2_bytes=caches.get(2) or model.l2_bytes,
        l3_bytes=caches.get(3) or model.l3_bytes,
        cores=usable_cpus(),
    )


@functools.cache
def _features() -> dict[str, bool]:
    features = dict(binding.get_host_cpu_features())
    if binding.get_triple_parts(binding.get_process_triple()).Arch == "aarch64":
        features["neon"] = True  # Every such CPU has it, but LLVM does not say so on every system.
    return features


def _cache_sizes() -> dict[int, int]:
    """The bytes of data cache at each level that the system tells of."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(ValueError):
            if _read(cache / "type") != "Instruction":
                sizes[int(_read(cache / "level"))] = int(_read(cache / "size").removesuffix("K")) * 1024
    return sizes


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit of this process's cgroup and of each one above it, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
