"""Each kernel's time, beside the least that this machine's arithmetic or memory would allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusile.backends import strided
from fusile.backends.cpu import host
from fusile.backends.cpu.launcher import Signature
from fusile.backends.operands import Layout
from fusile.backends.triton.arrays import to_host
from fusile.backends.triton.runtime.device import open_device
from fusile.dialects import sizes
from fusile.dialects.types import is_inexact
from fusile.errors import CheckFailed, Error, TraceError
from fusile.frontend.program import OPERANDS_DIFFER, Program
from fusile.passes.report import Kernel, traffic
from fusile.passes.target import CpuTarget
from fusile.tools import limits
from fusile.tools.benchmark import KernelTime, time_kernels
from fusile.tools.state import State

_MOST_MADE_UP_BYTES, _MOST_MADE_UP_OPERATIONS = 2 << 30, 2e11
_LEAST_FOOTPRINT, _MOST_FOOTPRINT = 1 << 14, 1 << 28
_BUSY = 0.25
_PASS_ARGUMENTS = "Pass the call's arguments to report, or give each --size, to time it."

_fma_peak = functools.cache(limits.fma_peak)
_bandwidth = functools.cache(limits.bandwidth)


class Limit(NamedTuple):
    seconds: float
    name: str
    rate: float
    """In bytes or in operations a second."""


class Timing(NamedTuple):
    note: str
    """What the kernels were timed on, or why they were not."""
    symbols: dict[str, int]
    times: Sequence[KernelTime] = ()
    limits: Sequence[Limit | None] = ()


def time_program(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Timing:
    """With no arguments it makes some up. The kernels only ever write to copies."""
    with program._compiled.stages._reopened() as module:
        signature = Signature.of(module)
    given = _given_operands(program, args, kwargs)
    symbols = program._sizes(given) if given else {name: program._hints[name] for name in signature.symbols}
    if not program.kernels:
        return Timing("There is no kernel to time.", symbols)
    if reason := why_it_cannot_run(program):
        return Timing(f"Not timed. {reason}", symbols)
    layouts = [Layout.of(*each, False, symbols) for each in zip(signature.arguments, signature.strides)]
    if not given and (reason := _against_made_up(program, layouts, symbols)):
        return Timing(f"Not timed: {reason} {_PASS_ARGUMENTS}", symbols)
    busy = limits.other_work()
    try:
        operands = list(given) if given else [*map(_made_up, layouts), *symbols.values()]
        copies = {number: _copy(operands[number]) for number in signature.written}
        operands = [copies.get(number, operand) for number, operand in enumerate(operands)]
        times = time_kernels(program, lambda: tuple(operands), State({"written": list(copies.values())}))
    except CheckFailed:
        fix = "The call would raise an error." if given else _PASS_ARGUMENTS
        return Timing(
            f"Not timed: the {'' if given else 'made-up '}arguments fail a check of the function. {fix}", symbols
        )
    except (Error, MemoryError) as error:
        return Timing(f"Not timed. {error.cause if isinstance(error, TraceError) else error}", symbols)
    at = "".join(f", {name} = {value}" for name, value in symbols.items())
    note = f"Median times on {'the given' if given else 'made-up'} arguments{at}."
    if not isinstance(program._compiled.target, CpuTarget):
        return Timing(f"{note} The limits of a GPU are not measured.", symbols, times, [None] * len(times))
    cores = host.usable_cpus()
    note += (
        f" A limit is the longer of a kernel's arithmetic at the FMA peak of {cores} core{'s' * (cores > 1)}, and its"
        " bytes at the bandwidth of the cache or memory that they fit. A math function counts as one operation."
    )
    if busy > _BUSY:
        note += f" Other work was taking {busy:.0%} of the CPUs, so both are too slow."
    return Timing(note, symbols, times, [_limit(kernel, symbols) for kernel in program.kernels])


def why_it_cannot_run(program: Program) -> str | None:
    """What keeps this machine from timing it on any arguments."""
    target = program._compiled.target
    if isinstance(target, CpuTarget):
        return None if host.can_run(target) else f"It is compiled for {target.name}, which this machine cannot run."
    if target.is_interpreted:
        return "The interpreter runs kernels in Python, so its times would say nothing of a GPU's."
    try:
        open_device(target.vendor)
    except TraceError as error:
        return f"There is no GPU here to run it on. {error.cause}"
    return None


def _given_operands(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """A function of no parameters is timed on what it captures."""
    operands = program._operands(args, kwargs)
    if operands is None and (args or kwargs):
        miss = program._run(args, kwargs, lambda *operands: None)
        if miss is OPERANDS_DIFFER and program._accepts_copies:
            operands = program._in_c_order(program._gather(args, kwargs) or ())
        if operands is None or program._mismatch(operands):
            raise program._refusal(miss, args, kwargs)
    return operands


def _against_made_up(program: Program, layouts: Sequence[Layout], symbols: dict[str, int]) -> str | None:
    if any("while" in kernel._within for kernel in program.kernels):
        return "it has a while loop, which might never end on made-up arguments."
    memory = sum(high - low for low, high in map(strided.extent, layouts))
    memory = max(memory, *(sizes.evaluate(kernel._footprint, symbols) for kernel in program.kernels))
    operations = sum(traffic(kernel, symbols)[1] for kernel in program.kernels)
    is_large = memory > _MOST_MADE_UP_BYTES or operations > _MOST_MADE_UP_OPERATIONS
    return "it is too large to run unasked." if is_large else None


def _made_up(layout: Layout) -> np.ndarray:
    """Floats lie between 0.5 and 1, where most functions are defined. Integers are 0 or 1, which suits indices."""
    array, rng = strided.empty_like(layout), np.random.default_rng(0)
    draw = rng.uniform(0.5, 1, 4093) if is_inexact(layout.dtype) else rng.integers(2, size=4093)
    array[...] = np.resize(draw.astype(layout.dtype), layout.shape)
    return array


def _copy(array: Any) -> np.ndarray:
    copy = strided.empty_like(array)
    copy[...] = to_host(array)
    return copy


def _limit(kernel: Kernel, symbols: dict[str, int]) -> Limit | None:
    """None if only the data says how often it runs."""
    moved, operations = traffic(kernel, symbols)
    if not moved:
        return None
    # Each size of footprint takes a moment to measure. Rounding down errs towards a faster cache, so a limit stays one.
    footprint = min(max(sizes.evaluate(kernel._footprint, symbols), _LEAST_FOOTPRINT), _MOST_FOOTPRINT)
    bandwidth = _bandwidth(1 << int(math.log2(footprint)))
    peak = _fma_peak() / (2 if kernel._is_float64 else 1)
    return max(Limit(moved / bandwidth, "bandwidth", bandwidth), Limit(operations / peak, "FMA peak", peak))
