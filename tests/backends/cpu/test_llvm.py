import ctypes
import dataclasses
import gc
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

from fusile.backends.cpu import llvm
from fusile.backends.cpu.emit import POINTER, Emitter
from fusile.backends.cpu.host import host_target
from fusile.dialects.context import workspace
from fusile.dialects.types import FLOAT32
from fusile.errors import IRError
from fusile.passes.target import NAMED_TARGETS


def square_plus_one(target, lanes=16):
    with workspace():
        module = ir.Module.create()
        emit = Emitter(module, target, "f", [(POINTER, 1)])
        x = emit.load(emit.parameters[0], FLOAT32, lanes)
        emit.store(emit.parameters[0], x * x + 1)
        emit.finish()
        llvm.to_llvm_dialect(module)
        return llvm.to_llvm_ir(module)


def compile_and_run():
    library = llvm.Library(llvm.to_object(square_plus_one(host_target()), host_target()), ["f"])
    x = np.arange(16, dtype=np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["f"])(x.ctypes.data)
    return x.tolist()


def test_threads_compile_and_run_at_once():
    results = []
    threads = [threading.Thread(target=lambda: results.append(compile_and_run())) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[n * n + 1 for n in range(16)]] * 6


@pytest.mark.parametrize(
    "name, register", [("cpu:sse4", "xmm"), ("cpu:avx2", "ymm"), ("cpu:avx512", "zmm"), ("cpu:neon", ".4s")]
)
def test_each_target_uses_its_width_and_contracts_nothing(name, register):
    target = NAMED_TARGETS[name]
    assembly = llvm.to_assembly(square_plus_one(target), target)
    assert register in assembly
    assert not re.search("fmadd|fmla", assembly)


def test_a_cpu_that_prefers_256_bits_still_gets_512():
    target = dataclasses.replace(NAMED_TARGETS["cpu:avx512"], cpu="skylake-avx512")
    assert "zmm" in llvm.to_assembly(square_plus_one(target), target)


def test_an_op_without_a_lowering_is_named():
    with workspace():
        module = ir.Module.parse('func.func @f() { %0 = "tile.constant"() : () -> f32 \n return }')
        with pytest.raises(IRError, match="tile.constant"):
            llvm.to_llvm_dialect(module)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_code_is_unloaded_with_its_library():
    def executable(address):
        rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = ([int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1])
        return any(start <= address < stop for start, stop in spans)

    library = llvm.Library(llvm.to_object(square_plus_one(host_target()), host_target()), ["f"])
    address = library["f"]
    assert executable(address)
    del library
    gc.collect()
    assert not executable(address)
