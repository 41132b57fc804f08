"""What each workload compiles to for a GPU, read from the code. It needs no GPU, and measures no time."""

from __future__ import annotations

import argparse
import fnmatch
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fusile as fs
from benchmarks import with_fusile, with_numpy
from benchmarks.workloads import WORKLOADS, Workload
from fusile.backends import cache
from fusile.backends.compile import resolve_target
from fusile.backends.triton import report
from fusile.backends.triton.runtime.architectures import ARCHITECTURES
from fusile.backends.triton.runtime.example import PERIOD
from fusile.backends.triton.runtime.loading import import_triton
from fusile.backends.triton.runtime.plan import ALIGNMENT
from fusile.backends.triton.runtime.toolchain import Binary
from fusile.dialects import reading, verify
from fusile.dialects.context import workspace
from fusile.passes import pipeline
from fusile.passes.report import traffic
from fusile.tools.bundle import write_bundle
from fusile.tools.call import Call
from fusile.tools.tables import table

_TARGETS = {"cuda:sm_90": "wgmma", "rocm:gfx942": "mfma"}
"""The default targets, with the instruction that their float16 and bfloat16 products must use."""
_CPU = "cpu:avx2"
_COLUMNS = "workload", "kernels (CPU)", "registers", "spilled", "shared", "occupancy", "aligned", "loads", "matrix"
_MATRIX = {
    "tcgen05": r"tcgen05\.mma",
    "wgmma": r"wgmma\.mma",
    "mma": r"\bmma\.sync",
    "mfma": "v_mfma",
    "wmma": "v_wmma",
}
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}
_LARGEST_UNREPEATED = 1 << 19

_PEER = '''

def functions(device):
    """The idioms for this bundle's workload."""
    return {name} if isinstance({name}, list) else [{name}]
'''
_RUN_ALL = '''\
"""Runs each bundle here with the same options. It exits with 1 if any fails."""

import subprocess
import sys
from pathlib import Path

failed = []
for script in sorted(Path(__file__).parent.glob("*/run.py")):
    print(f"{script.parent.name}: ", end="", flush=True)
    if subprocess.call([sys.executable, script, *sys.argv[1:]]):
        failed.append(script.parent.name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
'''


@dataclass(frozen=True)
class Case:
    workload: Workload
    dtype: str | None = None
    """In place of the workload's own."""

    @property
    def name(self) -> str:
        return f"{self.workload.name}/{self.dtype}" if self.dtype else self.workload.name

    @property
    def is_thin(self) -> bool:
        """Whether its products are of one row. Attention's sizes start with the batch and the heads."""
        return 1 in self.workload.sizes[-3:]

    @property
    def is_forward_attention(self) -> bool:
        return self.workload.function.endswith("attention") and not self.is_thin

    def arguments(self) -> list[np.ndarray]:
        return [array.astype(self.dtype or array.dtype, copy=False) for array in self.workload.arguments(1)]

    def jitted(self, target: str) -> Any:
        name = self.workload.function
        return fs.jit(getattr(with_fusile, name, None) or getattr(with_numpy, name), target=target)


CASES = [
    *(Case(workload) for workload in WORKLOADS.values() if workload.group in ("fused", "matmul", "attention")),
    *(
        Case(workload, dtype)
        for dtype in ("float16", "bfloat16")
        for workload in WORKLOADS.values()
        if workload.group in ("matmul", "attention") and workload.name not in ("matmul/float64", "attention_gradient")
    ),
]


@dataclass(frozen=True)
class Row:
    case: Case
    target: str
    binaries: Sequence[Binary]
    main: Binary
    """The one that moves the most bytes: of its chains, if it has any."""
    cpu_kernels: int
    splits: int
    """How many more sums the program has than the CPU's, once long ones are split."""
    is_aligned: bool

    def cells(self) -> list[str]:
        main, loads = self.main, load_bits(self.main)
        widest, shared = max(loads), main.shared_bytes + main.static_shared_bytes
        return [
            self.case.name,
            f"{len(self.binaries)} ({self.cpu_kernels})",
            str(main.registers),
            f"{max(binary.spilled_bytes for binary in self.binaries)} B",
            f"{shared} B" if shared < 1024 else f"{shared / 1024:.3g} KiB",
            f"{main.occupancy:.0%}",
            "yes" if self.is_aligned else "no",
            f"{widest} bits ({widest * loads.count(widest) / sum(loads):.0%})",
            matrix_instruction(main),
        ]

    def misses(self) -> Iterator[str]:
        if any(binary.spilled_bytes for binary in self.binaries):
            yield "it spills"
        if self.is_aligned and max(load_bits(self.main)) < 128:
            yield "its data is aligned, and it has no 128-bit load"
        if len(self.binaries) > self.cpu_kernels + self.splits:
            yield f"it has {len(self.binaries)} kernels, and the CPU has {self.cpu_kernels}"
        if self.case.is_forward_attention and len(self.binaries) > 1:
            yield "it is not one kernel"
        needed = _TARGETS.get(self.target) if self.case.dtype and not self.case.is_thin else None
        if needed and matrix_instruction(self.main) != needed:
            yield f"it does not use {needed}"


def load_bits(binary: Binary) -> list[int]:
    """The width of each instruction that loads from global memory. Those with `.nc` read libdevice's tables."""
    if ptx := binary.texts.get("ptx"):
        loads = re.findall(r"\bld\.global(?!\.nc)\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
        copies = re.findall(r"\bcp\.async\.c[ag]\.shared\.global\S* \[[^]]*\], \[[^]]*\], (\w+)", ptx)
        return [int(count or 1) * int(bits) for count, bits in loads] + [8 * int(size, 0) for size in copies]
    loads = re.findall(
        r"\b(?:global|buffer)_load_\w*?(?:[biu](\d+)|(byte|short|dword(?:x\d)?))", binary.texts["amdgcn"]
    )
    return [int(bits or _AMD_BITS[name]) for bits, name in loads]


def matrix_instruction(binary: Binary) -> str:
    assembly = binary.texts.get("ptx") or binary.texts["amdgcn"]
    return next((name for name, pattern in _MATRIX.items() if re.search(pattern, assembly)), "none")


def inspect(case: Case, targets: Sequence[str]) -> Iterator[Row]:
    arguments = case.arguments()
    is_aligned = all(array.shape[-1] * array.itemsize % ALIGNMENT == 0 for array in arguments)
    cpu = case.jitted(_CPU).compile(*arguments)
    for target in targets:
        program = case.jitted(target).compile(*arguments)
        binaries = [binary for _, binary in report.chosen(program._compiled.plan, ARCHITECTURES[target], cache.store)]
        moved = [(kernel.kind == "chain", traffic(kernel, {})[0]) for kernel in program.kernels]
        splits = max(_sums(program, target) - _sums(cpu, _CPU), 0)
        yield Row(case, target, binaries, binaries[moved.index(max(moved))], len(cpu.kernels), splits, is_aligned)


def _sums(program: fs.Program, target: str) -> int:
    with workspace():
        module = verify.parse(program.stages["optimized"])
        for name in ("chain-attention", "decompose"):
            module = pipeline.PASSES[name](module, resolve_target(target))
        ops = (op for function in reading.functions(module).values() for op in reading.walk(function.block))
        return sum(op.name in ("reduce", "argreduce", "contract") for op in ops)


def write_bundles(cases: Sequence[Case], target: str, folder: Path) -> None:
    """Large inputs repeat and large answers are stored as sums, so that the whole set is small enough to travel."""
    script = folder / "run_all.py"
    if script.exists() and script.read_text("utf-8") != _RUN_ALL:
        raise fs.Error(f"{script} is not ours to replace: name another folder.")
    idioms = Path(__file__).with_name("with_torch.py").read_text("utf-8")
    for case in cases:
        print(case.name, file=sys.stderr)
        arguments = tuple(
            np.resize(array.reshape(-1)[:PERIOD], array.shape) if array.size > _LARGEST_UNREPEATED else array
            for array in case.arguments()
        )
        peer = idioms + _PEER.format(name=case.workload.function)
        write_bundle(Call(case.jitted(target), arguments, {}), folder / case.name.replace("/", "-"), True, peer)
    script.write_text(_RUN_ALL, "utf-8")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"Wrote {len(cases)} bundles for {target}, {size / 2**20:.1f} MiB in all. Run: python {script}")


def show(cases: Sequence[Case], targets: Sequence[str]) -> int:
    rows: list[Row] = []
    misses = []
    for case in cases:
        try:
            rows += inspect(case, targets)
        except fs.Error as error:
            misses.append(f"Failed: {case.name}: {error}")
    for target in targets:
        print(f"### `{target}`, with Triton {import_triton().__version__}\n")
        print(table(_COLUMNS, [row.cells() for row in rows if row.target == target], markdown=True), end="\n\n")
    misses += [f"Missed: {row.case.name} on {row.target}: {miss}." for row in rows for miss in row.misses()]
    print("\n".join(misses) or "No target is missed.")
    return int(bool(misses))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a group, a workload, or a pattern such as '*16' (default: all)"
    )
    parser.add_argument("--target", action="append", choices=ARCHITECTURES, help=f"default: {' and '.join(_TARGETS)}")
    parser.add_argument(
        "--export", type=Path, metavar="FOLDER", help="instead, write bundles for the first target, and run_all.py"
    )
    options = parser.parse_args(arguments)
    chosen = []
    for name in options.names or ["*"]:
        found = [case for case in CASES if case.workload.group == name or fnmatch.fnmatchcase(case.name, name)]
        chosen += found or parser.error(f"nothing is named {name!r}")
    cases, targets = [case for case in CASES if case in chosen], list(dict.fromkeys(options.target or _TARGETS))
    try:
        if not options.export:
            return show(cases, targets)
        write_bundles(cases, targets[0], options.export)
    except (fs.Error, OSError) as error:
        parser.exit(1, f"{error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
