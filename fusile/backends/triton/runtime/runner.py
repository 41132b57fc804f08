"""Checks a bundle's kernels against NumPy's stored answers, and times them."""

from __future__ import annotations

import argparse
import functools
import importlib
import io
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fusile.backends.triton.runtime import peers, plan_format, stopwatch, toolchain
from fusile.backends.triton.runtime.architectures import architecture_named
from fusile.backends.triton.runtime.device import Allocation, Device, open_device
from fusile.backends.triton.runtime.example import Buffer, Example
from fusile.backends.triton.runtime.executor import Executor
from fusile.dialects.sizes import evaluate
from fusile.errors import CheckFailed, Error, make_error

_PROFILES = 7
_HOST_SECONDS = 1e-4
"""Ample for queuing one launch between two events."""


def main(folder: Path, arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("run.py", description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--interpret", action="store_true", help="check on Triton's interpreter, with no device")
    modes.add_argument("--compile", action="store_true", help="only compile, and print what each kernel needs")
    parser.add_argument("--all-configs", action="store_true", help="do so for every candidate configuration")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU to use (default: 0)")
    parser.add_argument("--no-torch", action="store_true", help="do not time PyTorch, even if it is installed")
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Names need not be ASCII, and the locale may be.
    try:
        runner = _Runner(folder, options.all_configs)
        if options.compile:
            runner.compile()
        elif options.interpret:
            runner.interpret()
        else:
            runner.run(options.device, with_torch=not options.no_torch)
    except CheckFailed as failure:
        print(f"run.py: check {failure.number} failed on the value {failure.detail}, unlike in NumPy.", file=sys.stderr)
        return 1
    except (Error, MemoryError) as error:
        print(f"run.py: {error}", file=sys.stderr)
        return 1
    return int(runner.has_failed)


class _Runner:
    def __init__(self, folder: Path, all_configs: bool) -> None:
        self._folder, self._all_configs = folder, all_configs
        self._bundle = bundle = plan_format.read(folder)
        self._plan, self._symbols = bundle.plan, bundle.symbols
        self._target = architecture_named(bundle.target)
        self._entries: dict[str, bytes] = {}
        self.has_failed = False

    def compile(self) -> None:
        print(f"{self._bundle.name}, compiled for {self._target}")
        if not self._plan.launches:
            print("  It has no kernels: it computes nothing, or only returns what it was given.")
        for name, starts in dict.fromkeys(toolchain.launches(self._plan, self._symbols)):
            found = toolchain.candidates(
                self._plan.source, self._plan.kernels[name], starts, self._symbols, self._target
            )
            for variant, binary in itertools.islice(found, None if self._all_configs else 1):
                print(f"  {name}: {binary.resources} ({variant.config})")

    def interpret(self) -> None:
        from fusile.backends.triton.runtime.interpreter import run_plan

        if "bfloat16" in self._plan.source or any("bfloat16" in each.buffers for each in self._plan.kernels.values()):
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                raise make_error("The interpreter needs ml_dtypes for bfloat16.", "pip install ml_dtypes.") from None
        example = self._example()
        print(f"{self._bundle.name}, on Triton's interpreter")
        for pick in range(self._most_configs() if self._all_configs else 1):
            inputs = example.inputs()
            results = run_plan(self._plan, [array for _, array in inputs], self._symbols, pick)
            differences = example.differences([buffer for buffer, _ in inputs], list(map(Buffer.of, results)))
            self._report(f"candidate {pick + 1}", differences)

    def run(self, ordinal: int, with_torch: bool) -> None:
        example, device = self._example(), open_device(self._target.vendor, ordinal)
        note = f", though it was tuned for {self._target}" * (device.architecture != self._target)
        print(f"{self._bundle.name}, on {device.name} ({device.architecture}){note}")
        for pick in range(self._most_configs() if self._all_configs else 0):
            self._check(Executor(self._plan, device, self._store, pick), example, f"candidate {pick + 1}")
        executor = Executor(self._plan, device, self._store)
        self._check(executor, example, "the fastest candidate")
        if self.has_failed:
            return
        self._time(executor, example)
        if with_torch:
            for line in peers.compare(self._folder, self._bundle, example, ordinal):
                print(line, flush=True)

    def _example(self) -> Example:
        return Example(self._folder, self._plan.arguments, self._bundle.answers, self._symbols)

    def _store(self, name: str, build: Callable[[], bytes]) -> bytes:
        if name not in self._entries:
            self._entries[name] = build()
        return self._entries[name]

    def _most_configs(self) -> int:
        return max((len(kernel.configs) for kernel in self._plan.kernels.values()), default=1)

    def _time(self, executor: Executor, example: Example) -> None:
        device, size = executor.device, stopwatch.STALL_BYTES
        _allocations, arguments = self._uploaded(device, [buffer for buffer, _ in example.inputs()])
        spare, call = device.allocate(2 * size), functools.partial(executor.run, arguments, self._symbols)
        watch = stopwatch.Stopwatch(device.time, lambda: device.copy(spare.address, spare.address + size, size))
        print(watch.row("fusile", call))
        launches = [step.kernel for step in self._plan.launches]
        profiles = []
        for _ in range(_PROFILES):
            watch.get_ahead(call, _HOST_SECONDS * len(launches))
            profiles.append(executor.profile(arguments, self._symbols))
        for name, times in zip(launches, zip(*profiles)):
            print(stopwatch.line(f"  {name}", statistics.median(times)), f"({executor.configs.get(name, 'not run')})")

    def _uploaded(self, device: Device, buffers: Sequence[Buffer]) -> tuple[list[Allocation], list[int | bytes]]:
        """The memory that holds the inputs, and what a launch takes for each."""
        allocations = [device.allocate(buffer.memory.nbytes) for buffer in buffers]
        for allocation, (memory, _) in zip(allocations, buffers):
            device.upload(allocation.address, memory.ctypes.data, memory.nbytes)
        return allocations, [allocation.address + buffer.origin for allocation, buffer in zip(allocations, buffers)]

    def _check(self, executor: Executor, example: Example, label: str) -> None:
        device, inputs = executor.device, [buffer for buffer, _ in example.inputs()]
        allocations, arguments = self._uploaded(device, inputs)
        outputs = executor.run(arguments, self._symbols)
        results = [Buffer(np.empty(evaluate(array.bytes, self._symbols), np.uint8)) for array in self._plan.results]
        for allocation, (memory, _) in zip([*allocations, *outputs], [*inputs, *results]):
            device.download(memory.ctypes.data, allocation.address, memory.nbytes)
            # The next run may get this memory, and must not find right answers already there.
            spoiled = np.full_like(memory, 0xFF)
            device.upload(allocation.address, spoiled.ctypes.data, spoiled.nbytes)
        differences = example.differences(inputs, results)
        configs = [f"{name} ran with {config}" for name, config in executor.configs.items()] if differences else []
        self._report(label, differences + configs)

    def _report(self, label: str, differences: list[str]) -> None:
        self.has_failed |= bool(differences)
        verdict = "DIFFERS from NumPy" if differences else "agrees with NumPy"
        print(
            f"  {verdict}, with {label} of each kernel", *(f"    {line}" for line in differences), sep="\n", flush=True
        )
