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

from fusile.backends.cpu.llvm import exclusive
from fusile.dialects.types import MOST_BYTES
from fusile.errors import Error
from fusile.passes.target import NAMED_TARGETS, CpuTarget

MAX_THREADS = 1024

_SSE4 = frozenset("64bit cmov crc32 cx16 cx8 fxsr mmx popcnt sahf sse sse2 sse3 sse4.1 sse4.2 ssse3".split())
_AVX2 = _SSE4.union("avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave".split())
_AVX512 = _AVX2.union("avx512bw avx512cd avx512dq avx512f avx512vl".split())
LEVELS = {"cpu:avx512": _AVX512, "cpu:avx2": _AVX2, "cpu:sse4": _SSE4, "cpu:neon": frozenset({"neon"})}
"""All that each named instruction set takes for granted, widest first."""
_UNRECLAIMABLE = {"Active(anon)": "active_anon", "Inactive(anon)": "inactive_anon", "Unevictable": "unevictable"}
"""Memory that no file backs, as the system and a cgroup name it."""


def host_target() -> CpuTarget:
    """What the target `cpu` means: this machine, held to the instruction set in `FUSILE_CPU` if there is one."""
    return _host_target(os.environ.get("FUSILE_CPU", ""))


@functools.cache
@exclusive
def can_run(target: CpuTarget) -> bool:
    ours, theirs = (binding.get_triple_parts(triple) for triple in (binding.get_process_triple(), target.triple))
    needed = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    same_system = (ours.Arch, ours.ObjectFormat) == (theirs.Arch, theirs.ObjectFormat)
    return same_system and all(map(_features().get, needed.union(LEVELS.get(target.name, ()))))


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


def total_memory(root: Path = Path("/")) -> int:
    """The bytes of physical memory that the cgroup limits leave this process."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_memory_limits(root).values()])


def spare_memory(root: Path = Path("/")) -> int:
    """The most bytes that this process could gain, were every cached file dropped and all swap space used."""
    system = {name: 1024 * count for name, count in _counts(root / "proc/meminfo").items()}
    if "MemTotal:" not in system:
        return MOST_BYTES
    spare = [system["MemTotal:"] - sum(system.get(f"{name}:", 0) for name in _UNRECLAIMABLE)]
    for folder, limit in _memory_limits(root).items():
        used = _counts(folder / "memory.stat")
        # In the first version of cgroups, only the totals include the groups below.
        spare.append(limit - sum(used.get(f"total_{name}", used.get(name, 0)) for name in _UNRECLAIMABLE.values()))
    return max(0, min(spare) + system.get("SwapFree:", 0))


@functools.cache
@exclusive
def _host_target(chosen: str) -> CpuTarget:
    features = _features()
    supported = [name for name, level in LEVELS.items() if all(map(features.get, level))]
    if chosen:
        if f"cpu:{chosen}" not in supported:
            names = ", ".join(name.removeprefix("cpu:") for name in supported)
            raise Error(f"FUSILE_CPU is {chosen!r}, which this CPU cannot run.\nFix: unset it, or use one of {names}.")
        supported = [f"cpu:{chosen}"]
        features = {name: name in LEVELS[supported[0]] for name in features}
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


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder of this process's cgroup and of each one above it, with its version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, path = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from ((mount / level, 1 if controllers else 2) for level in (path, *path.parents))


def _quotas(root: Path) -> Iterator[float]:
    for folder, version in _cgroups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        match " ".join(_read(folder / name) for name in files).split():
            case [quota, period] if quota.isdigit() and period.isdigit() and int(period):
                yield int(quota) / int(period)


def _memory_limits(root: Path) -> dict[Path, int]:
    files = {1: "memory.limit_in_bytes", 2: "memory.max"}
    limits = {folder: _read(folder / files[version]) for folder, version in _cgroups(root, "memory")}
    return {folder: int(limit) for folder, limit in limits.items() if limit.isdigit() and int(limit) < MOST_BYTES}


def _counts(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line."""
    rows = map(str.split, _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
