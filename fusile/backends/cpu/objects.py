"""From the `tiled` stage to machine code: an object file for each kernel, and one for the plan.

LLVM works on other threads while Python lowers the next kernel, and a kernel that this process has compiled for another
program is not compiled again.
"""

from __future__ import annotations

import dataclasses
import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import Future

from mlir import ir

from fusile.backends.cpu import host, llvm, lower, runtime
from fusile.backends.cpu.footprint import Footprint
from fusile.backends.cpu.kernel import Needs, lower_kernel
from fusile.dialects import reading
from fusile.dialects.builder import new_module
from fusile.dialects.reading import Function
from fusile.passes.target import CpuTarget

_MOST_KEPT = 1024
_PLAN_LEVEL = 0
"""A plan only moves pointers between calls. Optimising it would take longer than many a kernel does."""

_kept: OrderedDict[str, tuple[Needs, bytes]] = OrderedDict()
"""The kernels that were last used, by the name of their entry point."""


def generate(tiled: ir.Module, target: CpuTarget) -> tuple[list[bytes], Footprint]:
    """Object files that, linked together, define `main`, and the memory that it takes."""
    (plan, kernels), symbols = lower.plan_and_kernels(tiled), list(reading.symbols(tiled))
    setting = f"{dataclasses.replace(target, variations=())} {symbols}"
    entries = {name: _entry_of(kernel, setting) for name, kernel in kernels.items()}
    needs: dict[str, Needs] = {}
    codes: dict[str, bytes | Future[bytes]] = {}
    threads = _Threads(min(host.thread_count(), target.cores))
    for name, entry in entries.items():
        if entry in codes:
            continue
        if kept := _kept.get(entry):
            needs[entry], codes[entry] = kept
        else:
            module = new_module()
            needs[entry] = lower_kernel(module, kernels[name], set(symbols), target, entry)
            codes[entry] = threads.start(_job(module, target))
    module = new_module()
    lower.lower_plan(module, plan, {name: needs[entry] for name, entry in entries.items()}, symbols, target)
    objects = [_job(module, target, _PLAN_LEVEL).run()]
    runtime.start()  # The first program of a process compiles that too, and now is the time to spare.
    for entry, code in codes.items():
        objects.append(code if isinstance(code, bytes) else code.result())
        _keep(entry, needs[entry], objects[-1])
    return objects, Footprint.of(plan, needs.values())


def _entry_of(kernel: Function, setting: str) -> str:
    """A name that stands for all that the kernel's code depends on."""
    return f"kernel_{hashlib.sha256(f'{setting} {kernel.text()}'.encode()).hexdigest()[:32]}"


def _job(module: ir.Module, target: CpuTarget, level: int = 2) -> llvm.Job:
    llvm.to_llvm_dialect(module)
    return llvm.Job(llvm.to_llvm_ir(module), target, level)


@llvm.exclusive
def _keep(entry: str, needs: Needs, code: bytes) -> None:
    _kept[entry] = needs, code
    _kept.move_to_end(entry)
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)


class _Threads:
    """A thread for each job, so that none outlives the compile, and none waits for the GIL before it can begin."""

    def __init__(self, most: int) -> None:
        self._most, self._free = most, threading.Semaphore(most)

    def start(self, job: llvm.Job) -> bytes | Future[bytes]:
        if self._most == 1:
            return job.run()
        code = Future[bytes]()

        def run() -> None:
            try:
                code.set_result(job.run())
            except BaseException as error:
                code.set_exception(error)
            finally:
                self._free.release()

        self._free.acquire()
        try:
            threading.Thread(target=run, name="fusile compiler").start()
        except RuntimeError:  # The system has no more threads, or Python is shutting down.
            run()
        return code
