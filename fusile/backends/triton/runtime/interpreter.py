"""Running Triton source on the CPU, in host memory."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusile.backends.triton.runtime.loading import import_triton
from fusile.backends.triton.runtime.plan import (
    ALIGNMENT,
    INDEX,
    Check,
    For,
    If,
    Launch,
    Place,
    Plan,
    Step,
    Variant,
    storage_dtype,
)
from fusile.dialects.sizes import evaluate
from fusile.errors import CheckFailed, make_error

_JUNK = 0x7F
"""The byte that fills fresh memory. It makes a huge number, or NaN, of every dtype."""


class Memory(NamedTuple):
    """A host pointer, and the bytes from `low` up to `high` that may be touched through it."""

    address: int
    low: int
    high: int


def run_kernel(source: str, variant: Variant, programs: int, buffers: Sequence[Memory], sizes: Sequence[int]) -> None:
    """A device runs programs in any order. Here the last goes first, so that a kernel which counts on order fails."""
    import_triton()
    from fusile.backends.triton.runtime.interpreter_language import Evaluator, integer, load, pointer, tl
    from fusile.backends.triton.runtime.interpreter_ops import Builder

    kernel = variant.kernel
    try:
        numbers = [*(buffer.address for buffer in buffers), *sizes]
        if any(is_aligned and number % ALIGNMENT for is_aligned, number in zip(variant.aligned, numbers, strict=True)):
            raise ValueError(f"it was compiled for a pointer or a size that is a multiple of {ALIGNMENT}, and is not")
        builder, index = Builder(buffers, kernel.written), tl.int64 if variant.is_wide else tl.int32
        builder.set_grid_dim(programs, 1, 1)
        arguments = [pointer(builder.address_of(number), dtype) for number, dtype in enumerate(kernel.buffers)]
        arguments += [integer(size, index) for size in sizes]
        constants = {**dict(variant.config.blocks), **({} if kernel.reach is None else {INDEX: index})}
        evaluator, function = Evaluator(builder), load(source)[kernel.name]
        with np.errstate(all="ignore"):
            for program in reversed(range(programs)):
                builder.set_grid_idx(program, 0, 0)
                evaluator.call(function, arguments, constants)
    except MemoryError:
        raise
    except Exception as error:
        lines = "".join(f"\n    {line}" for line in reversed(getattr(error, "__notes__", [])))
        cause = f"{kernel.name} failed on the Triton interpreter: {error}{lines}"
        raise make_error(cause, "this is a bug in fusile's compiler; please report it.") from error


def run_plan(plan: Plan, arguments: Sequence[np.ndarray], given: Mapping[str, int], pick: int = 0) -> list[np.ndarray]:
    """The results, each of its `storage_dtype`. Each kernel takes its config number `pick`, counting round."""
    symbols = dict(given)
    results = [
        _fresh(evaluate(result.bytes, symbols))
        .view(storage_dtype(result.dtype))
        .reshape([evaluate(size, symbols) for size in result.shape])
        for result in plan.results
    ]
    temporaries = [_fresh(evaluate(size, symbols)) for size in plan.temporaries]
    spaces = {"argument": arguments, "result": results, "temporary": temporaries}
    memories = {space: [_memory_of(array) for array in arrays] for space, arrays in spaces.items()}

    def locate(place: Place) -> Memory:
        address, low, high = memories[place.space][place.number]
        return Memory(address + evaluate(place.offset, symbols), low, high)

    def holds(place: Place) -> bool:
        return bool(_read(locate(place), 1))

    def run(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Launch):
                launch(step)
            elif isinstance(step, Check):
                if holds(step.failed):
                    raise CheckFailed(step.number, _read(locate(step.detail), 8))
            elif isinstance(step, For):
                for turn in range(evaluate(step.turns, symbols)):
                    if step.counter:
                        symbols[step.counter] = turn
                    run(step.body)
            elif isinstance(step, If):
                run(step.then if holds(step.holds) else step.otherwise)
            else:
                run(step.test)
                while holds(step.holds):
                    run(step.body + step.test)

    def launch(step: Launch) -> None:
        kernel, buffers = plan.kernels[step.kernel], [locate(place) for place in step.buffers]
        config = kernel.configs[pick % len(kernel.configs)]
        if programs := kernel.grid(config, symbols):
            variant = kernel.variant(config, [buffer.address for buffer in buffers], symbols)
            run_kernel(plan.source, variant, programs, buffers, [symbols[name] for name in kernel.symbols])

    run(plan.steps)
    return results


def _fresh(count: int) -> np.ndarray:
    return np.full(count, _JUNK, np.uint8)


def _memory_of(array: np.ndarray) -> Memory:
    address = array.__array_interface__["data"][0]
    return Memory(address, *(np.lib.array_utils.byte_bounds(array) if array.size else (address, address)))


def _read(memory: Memory, count: int) -> int:
    if not memory.low <= memory.address <= memory.high - count:
        raise make_error("The plan reads outside its buffer.", "this is a bug in fusile's compiler; please report it.")
    return int.from_bytes(ctypes.string_at(memory.address, count), "little", signed=True)
