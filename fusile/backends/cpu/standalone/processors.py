"""The instruction sets that a library can be built for, and how it finds out whether a CPU has its own."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fusile.backends.cpu import host, llvm, runtime
from fusile.errors import make_error
from fusile.passes.target import NAMED_TARGETS, CpuTarget

CPU_NAMES = ("native", "sse4", "avx2", "avx512", "neon")

_SPELLINGS = {
    "native": "host",
    "sse4": "sse4.2 sse42 x86-64-v2",
    "avx2": "x86-64-v3",
    "avx512": "avx-512 avx512f x86-64-v4",
    "neon": "aarch64 arm64 arm armv8 armv8-a",
}
_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20}
    | {"movbe": 22, "popcnt": 23, "xsave": 26, "avx": 28, "f16c": 29},
    (1, 0, _EDX): {"cx8": 8, "cmov": 15, "mmx": 23, "fxsr": 24, "sse": 25, "sse2": 26},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6},
    (0x80000001, 0, _EDX): {"64bit": 29},
}
"""The bit that tells of each of LLVM's features, by leaf, subleaf and register. A library uses no other feature."""
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE6}
"""The registers that the operating system must preserve, as bits of XCR0."""


def target_named(cpu: str | None = None) -> CpuTarget:
    """What `--cpu` means. The default is tuned for this machine, and keeps to its widest named instruction set."""
    wanted = "cpu" if cpu is None else str(cpu).strip().lower().replace("_", "-").removeprefix("cpu:")
    if wanted in ("cpu", "default"):
        target = host.host_target()
        return _limited(checkable(target), host.LEVELS[f"cpu:{_level(target)}"])
    for name, others in _SPELLINGS.items():
        if wanted in (name, *others.split()):
            return checkable(host.host_target()) if name == "native" else NAMED_TARGETS[f"cpu:{name}"]
    raise make_error(f"There is no instruction set {cpu!r}.", f"use one of {', '.join(CPU_NAMES)}.", ValueError)


def instruction_set(target: CpuTarget) -> str:
    """What a CPU needs, for people to read: `avx2`, or `avx2 with sse4a`."""
    level = _level(target)
    extras = sorted(_features(checkable(target)) - host.LEVELS[f"cpu:{level}"])
    return f"{level} with {', '.join(extras)}" if extras else level


def checkable(target: CpuTarget) -> CpuTarget:
    """`target`, less the features that a library cannot ask a CPU about. Every 64-bit Arm processor has NEON."""
    if runtime.machine_of(target) == "aarch64":
        neon = NAMED_TARGETS["cpu:neon"]
        return replace(target, triple=neon.triple, cpu=neon.cpu, features=neon.features)
    known = frozenset(name for bits in _CPUID.values() for name in bits)
    return replace(_limited(target, known), triple=NAMED_TARGETS["cpu:sse4"].triple)


def baseline(target: CpuTarget) -> CpuTarget:
    """What every processor of the architecture can run."""
    if runtime.machine_of(target) == "aarch64":
        return NAMED_TARGETS["cpu:neon"]
    return replace(NAMED_TARGETS["cpu:sse4"], cpu="x86-64", features="")


def requirements_source(target: CpuTarget) -> str:
    """The tables that `@cpu_is_supported` goes through."""
    if runtime.machine_of(target) == "aarch64":
        return ""
    if not llvm.assembles_x86():  # LLVM has `cpuid` only as assembly.
        raise make_error("A library for x86-64 cannot be built on an Arm machine.", "build it on an x86-64 one.")
    features = _features(target)
    masks: defaultdict[tuple[int, int, int], int] = defaultdict(int)
    for place, bits in _CPUID.items():
        for name in features.intersection(bits):
            masks[place] |= 1 << bits[name]
    rows = [(*place, mask) for place, mask in masks.items()] + [(0, 0, 0, 0)]
    table = ", ".join("%Need { " + ", ".join(f"i32 u{number:#x}" for number in row) + " }" for row in rows)
    state = max((bits for name, bits in _SAVED_STATE.items() if name in features), default=0)
    return (
        f"@needs = internal constant [{len(rows)} x %Need] [{table}]\n@needed_state = internal constant i32 {state}\n"
    )


def _features(target: CpuTarget) -> frozenset[str]:
    listed = (feature[1:] for feature in target.features.split(",") if feature.startswith("+"))
    return host.LEVELS.get(target.name, frozenset()).union(listed)


def _level(target: CpuTarget) -> str:
    levels = (name for name, needed in host.LEVELS.items() if needed <= _features(target))
    return next(levels, "cpu:sse4").removeprefix("cpu:")


def _limited(target: CpuTarget, allowed: frozenset[str]) -> CpuTarget:
    features = (each if each[1:] in allowed else f"-{each[1:]}" for each in target.features.split(","))
    return replace(target, features=",".join(features))
