"""Memory that was taken is given back.

Each test has its own interpreter, since what earlier tests leave behind could pass for a leak, or hide one.
"""

import ctypes
import gc
import os
import resource
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from mlir import ir

import fusile as fs
from fusile.backends.cpu import llvm, objects
from fusile.dialects.context import workspace
from fusile.errors import RecompileWarning
from fusile.frontend import places, rewriting
from tests.backends.cpu.programs import NOTHING, object_code
from tests.survive.processes import in_new_interpreter

MIB = 1 << 20

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs a recent glibc")


class Usage(NamedTuple):
    resident: int
    heap: int
    """The bytes that `malloc` has handed out, which show a leak long before the resident ones do."""
    objects: int
    mappings: int
    descriptors: int


class Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def usage():
    gc.collect()
    count = len(gc.get_objects())  # First, since the pages of this list may stay resident.
    mallinfo = ctypes.CFUNCTYPE(Mallinfo)(("mallinfo2", ctypes.CDLL(None)))().counts
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return Usage(resident, mallinfo[4] + mallinfo[7], count, mappings, len(os.listdir("/dev/fd")))


def assert_flat(step, warming, count, heap):
    """`heap` allows for the bounded caches and the linker in use, which are fuller at one time than at another."""
    # PR_SET_THP_DISABLE. Or Linux may, at any moment, fill half-used pages to make huge ones of them.
    ctypes.CDLL(None).prctl(41, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for number in range(warming):
        step(number)
    before = usage()
    for number in range(warming, warming + count):
        step(number)
    growth = Usage(*np.subtract(usage(), before).tolist())
    print(growth)
    assert growth.resident < heap + 8 * MIB and growth.heap < heap, growth
    assert growth.objects < 900 and growth.mappings < 16 and growth.descriptors == 0, growth


@pytest.mark.parametrize("count", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@in_new_interpreter
def test_calls_leave_memory_flat(count):
    jitted = fs.jit(lambda x, scale, at: {"picked": x[at] * scale, "all": x + 1}, dynamic={"x": {0: "N"}})
    whole, at = np.ones(5000), np.array([1, 2])

    def step(number):
        jitted(whole[: 3 + number % 50 * 99], number / 2, at)
        if number % 100 == 0:
            jitted(whole[: 3 + number // 100 % 4990], 1.0, at)
            with pytest.raises(IndexError):
                jitted(whole, 1.0, at + 9000)

    assert_flat(step, count // 20, count, heap=MIB // 4)


@in_new_interpreter
def test_code_that_is_unloaded_leaves_memory_flat():
    assert_flat(lambda _: llvm.Library(object_code(NOTHING), ["main"]), 64, 640, heap=MIB)


@in_new_interpreter
def test_translating_to_llvm_leaves_memory_flat():
    with workspace():
        module = ir.Module.parse(f'llvm.mlir.global constant @text("{"x" * 10_000}")')
        assert_flat(lambda _: llvm.to_llvm_ir(module), 2, 100, heap=MIB // 4)


@pytest.mark.slow
@in_new_interpreter
def test_a_thousand_functions_leave_memory_flat():
    def step(number):
        namespace = {}
        exec(compile(f"def f(x): return x + {number}", f"<cell {number}>", "exec"), namespace)
        assert fs.jit(namespace["f"])(np.ones(3))[0] == number + 1
        if number % 128 == 127:  # These are bounded, but would take thousands of functions to fill.
            for bounded in (rewriting._rewrite, places.is_library_file, places._is_hidden):
                bounded.cache_clear()
            gc.collect()

    objects._MOST_KEPT = 64
    assert_flat(step, 128, 1024, heap=2 * MIB)


@pytest.mark.slow
@in_new_interpreter
def test_a_thousand_shapes_leave_memory_flat():
    jitted = fs.jit(lambda x: x[:2] * len(range(len(x))))

    def step(number):
        assert jitted(np.ones(number + 2))[0] == number + 2

    objects._MOST_KEPT = 64
    with warnings.catch_warnings(action="ignore", category=RecompileWarning):
        assert_flat(step, 192, 1024, heap=2 * MIB)
