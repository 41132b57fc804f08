"""Taking the contenders through each workload in turn."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import exports, neuralscript, overheads, scaling, training, transforms, worker
from benchmarks.library import timing as library
from benchmarks.process import Process
from benchmarks.published import start
from benchmarks.published import timing as published
from benchmarks.published.cases import GPT2, SMOL
from benchmarks.scientific import timing
from benchmarks.workloads import Workload
from fusile.tools import limits

ROUNDS = 3
OP_COUNTS = (100, 1_000, 10_000)


@dataclass
class Row:
    workload: Workload
    sizes: tuple[int, ...]
    traffic: int
    """The bytes that it must read and write."""
    flops: int
    """In float32's terms, so one of float64 counts twice."""
    bandwidth: float = 0
    seconds: dict[str, float] = field(default_factory=dict)
    first_call: dict[str, float] = field(default_factory=dict)
    extra_bytes: int | None = None

    @property
    def score(self) -> float | None:
        peers = [seconds for name, seconds in self.seconds.items() if name != "fusile"]
        return min(peers) / self.seconds["fusile"] if peers and "fusile" in self.seconds else None

    def limit(self, fma_peak: float) -> tuple[float, str]:
        """The least seconds that the machine allows, and which of its limits decides that."""
        return max((self.traffic / self.bandwidth, "bandwidth"), (self.flops / fma_peak, "FMA peak"))


class Run:
    """The contenders' processes, and all that has been measured in them."""

    def __init__(self, folder: Path, scale: float) -> None:
        self._case, self._scale = folder / "case.pickle", scale
        self._processes: dict[str, Process] = {}
        self._maker = Process()
        self.fma_peak: float = self._maker.run(limits.fma_peak)
        self.rows: list[Row] = []
        self.start_up: dict[str, tuple[float, float]] = {}
        self.compile_seconds: dict[str, list[float | None]] = {}
        self.gradient_seconds: dict[str, tuple[float, float]] = {}
        self.scan_seconds: list[float | None] = []
        self.donated_bytes: tuple[int, int] | None = None
        self.attention_bytes: dict[str, list[int | None]] = {}
        self.autotuned_seconds: dict[str, tuple[float, float, float]] = {}
        self.epochs: dict[str, dict[str, training.Epochs]] = {}
        self.resident_bytes: list[int] | None = None
        self.programs: dict[str, dict[str, float]] = {}
        """For each scientific program: the seconds of each contender, and of fusile's `first call`."""
        self.published: dict[str, dict[str, float]] = {}
        self.starts: dict[str, start.Start] = {}
        self.exported_seconds: dict[str, tuple[float, float]] = {}
        self.step_seconds: dict[str, dict[str, float]] = {}
        self.library: dict[str, dict[str, float]] = {}
        self.failures: list[str] = []
        self.other_work = [limits.other_work()]

    def enter(self, contender: str) -> None:
        self._processes[contender] = Process()
        if seconds := self._ask(contender, "start", worker.start, contender):
            self.start_up[contender] = seconds

    def measure(self, workload: Workload) -> Row:
        traffic, itemsize = self._maker.run(worker.write_case, workload.name, self._scale, self._case)
        row = Row(workload, workload.scaled(self._scale), traffic, workload.flops(self._scale) * itemsize // 4)
        for name in self.start_up:
            if seconds := self._ask(name, workload.name, worker.load, workload.function, self._case):
                row.first_call[name] = seconds
        for _ in range(ROUNDS):
            for name in row.first_call:
                if seconds := self._ask(name, workload.name, worker.time_round):
                    row.seconds[name] = min(seconds, row.seconds.get(name, seconds))
            # Other work on the machine can only lower a limit's reading, so here too the best one counts.
            if workload.group != "call":
                row.bandwidth = max(row.bandwidth, self.bandwidth(row.traffic))
                self.fma_peak = max(self.fma_peak, self._maker.run(limits.fma_peak))
        if "fusile" in row.seconds:
            row.extra_bytes = self._ask("fusile", workload.name, overheads.extra_bytes)
        self.other_work.append(limits.other_work())
        self.rows.append(row)
        return row

    def measure_program(self, name: str) -> dict[str, float]:
        first = {who: self._ask(who, name, timing.load, name) for who in timing.CONTENDERS if who in self.start_up}
        found = self.programs[name] = {"first call": first["fusile"]} if first.get("fusile") else {}
        for _ in range(ROUNDS):
            for contender in filter(first.get, first):
                if seconds := self._ask(contender, name, timing.time_round, name):
                    found[contender] = min(seconds, found.get(contender, seconds))
        self.other_work.append(limits.other_work())
        return found

    def measure_published(self, name: str) -> dict[str, float]:
        self.published[name] = self._attempt(name, published.measure, name, ROUNDS) or {}
        self.other_work.append(limits.other_work())
        return self.published[name]

    def measure_library(self, name: str) -> dict[str, float]:
        hosts = {who: library.HOSTS[who] for who in library.CASES[name] if library.HOSTS[who] in self.start_up}
        firsts = {who: self._ask(host, name, library.load, name, who) for who, host in hosts.items()}
        if answers := [answer for first in firsts.values() for answer in first or ()]:
            self._attempt(name, library.require_agreement, *answers)
        found = self.library[name] = {}
        for who in [who for who, first in firsts.items() if first is not None] * ROUNDS:
            if seconds := self._ask(hosts[who], name, worker.time_round):
                found[who] = min(seconds, found.get(who, seconds))
        return found

    def measure_first_token(self) -> None:
        for name in (GPT2, SMOL):
            if found := self._attempt(f"the first token of {name}", start.measure, name, ROUNDS):
                self.starts[name] = found

    def measure_compile_time(self) -> None:
        for name in overheads.PROGRAMS:
            self.compile_seconds[name] = [
                self._ask("fusile", f"{name} of {ops} ops", overheads.compile_seconds, name, ops) for ops in OP_COUNTS
            ]

    def measure_transforms(self) -> None:
        for name in transforms.DIFFERENTIATED:
            if seconds := self._ask("fusile", f"gradient of {name}", transforms.gradient_seconds, name, self._scale):
                self.gradient_seconds[name] = seconds
        for steps in transforms.STEP_COUNTS:
            self.scan_seconds.append(self._ask("fusile", "scan", transforms.scan_compile_seconds, steps))
        self.donated_bytes = self._ask("fusile", "donation", transforms.donated_update_bytes, self._scale)

    def measure_attention_memory(self) -> None:
        for name in scaling.ATTENTIONS:
            self.attention_bytes[name] = [
                self._ask("fusile", f"{name} at {n}", scaling.attention_bytes, name, n) for n in scaling.LENGTHS
            ]

    def measure_autotuning(self) -> None:
        for name in scaling.AUTOTUNED:
            if seconds := self._ask("fusile", f"autotuning {name}", scaling.autotuned_seconds, name, self._scale):
                self.autotuned_seconds[name] = seconds

    def measure_exports(self) -> None:
        for name in exports.EXPORTED:
            if seconds := self._ask("fusile", f"exporting {name}", exports.seconds, name, self._scale):
                self.exported_seconds[name] = seconds

    def measure_neuralscript(self) -> None:
        builders = {who: build for who, build in neuralscript.BUILDERS.items() if who in self.start_up}
        for name in neuralscript.CASES:
            subject, folder = f"the {name} transformer", Path(tempfile.mkdtemp(dir=self._case.parent))
            losses = {who: self._ask(who, subject, neuralscript.load, builders[who], name, folder) for who in builders}
            ready, found = list(filter(losses.get, losses)), self.step_seconds.setdefault(name, {})
            if len(ready) > 1:
                self._attempt(subject, np.testing.assert_allclose, *losses.values(), 1e-4)
            for contender in ready * ROUNDS:
                if seconds := self._ask(contender, subject, worker.time_round):
                    found[contender] = min(seconds, found.get(contender, seconds))

    def measure_training(self) -> None:
        loops = {label: loop for label, loop in training.LOOPS.items() if loop[0] in self.start_up}
        for name in training.CASES if loops else ():
            found = self.epochs[name] = {}
            for _ in range(ROUNDS):
                for label, (contender, function, *options) in loops.items():
                    if epochs := self._ask(contender, f"training on {name}", function, name, self._scale, *options):
                        # Only the first round compiles.
                        first, later = found.get(label, epochs)
                        found[label] = training.Epochs(first, min(later, epochs.later))
            self.other_work.append(limits.other_work())
        if "fusile" in self.start_up:
            self.resident_bytes = self._ask("fusile", "memory in training", training.resident_bytes)

    def bandwidth(self, footprint: int) -> float:
        return self._maker.run(limits.bandwidth, footprint)

    def close(self) -> None:
        for process in (self._maker, *self._processes.values()):
            process.close()

    def _ask(self, contender: str, subject: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._attempt(f"{contender}, {subject}", self._processes[contender].run, function, *arguments)

    def _attempt(self, subject: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A failure is recorded and gives None, so that one does not cost the whole run."""
        try:
            return function(*arguments)
        except Exception as error:
            self.failures.append(f"{subject}: {type(error).__name__}: {str(error).strip()}")
            print(self.failures[-1], file=sys.stderr)
            return None


@contextlib.contextmanager
def running(contenders: Sequence[str], scale: float) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="fusile-bench-") as folder:
        for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "FUSILE_EAGER", "FUSILE_DUMP"):
            os.environ.pop(name, None)
        os.environ.update(FUSILE_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        with contextlib.closing(Run(Path(folder), scale)) as run:
            for contender in contenders:
                run.enter(contender)
            yield run
