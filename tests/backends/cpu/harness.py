"""Runs a function of `Val`s over NumPy arrays, as a compiled loop."""

import ctypes
import struct

import numpy as np
from mlir import ir

from fusile.backends.cpu import llvm
from fusile.backends.cpu.emit import POINTER, Emitter
from fusile.backends.cpu.host import can_run
from fusile.dialects.context import workspace
from fusile.dialects.types import BOOL, INT64
from fusile.passes.target import NAMED_TARGETS

RUNNABLE = [target for target in NAMED_TARGETS.values() if can_run(target)]
_BYTE = np.dtype(np.uint8)
_SYMBOL_TABLE = 2


def loop_ir(function, dtypes, target, lanes):
    """The LLVM IR of `loop(count, pointers)`, and the dtypes of what `function` returns, a `Val` or a list of them."""
    with workspace():
        module = ir.Module.create()
        emit = Emitter(module, target, "loop", [(INT64, 1), (POINTER, 1)])
        count, table = emit.parameters
        result_dtypes = []

        def element(position, index, dtype):
            return emit.address(emit.load(emit.address(table, position, INT64), POINTER), index, dtype)

        def body(index):
            operands = []
            for position, dtype in enumerate(map(np.dtype, dtypes)):
                value = emit.load(element(position, index, dtype), _BYTE if dtype == BOOL else dtype, lanes)
                operands.append(value.ne(0) if dtype == BOOL else value)
            results = function(*operands)
            for result in results if isinstance(results, list) else [results]:
                pointer = element(len(dtypes) + len(result_dtypes), index, result.dtype)
                emit.store(pointer, emit.splat(emit.resize(result, _BYTE) if result.dtype == BOOL else result, lanes))
                result_dtypes.append(result.dtype)

        emit.loop(0, count, lanes, [], body)
        emit.finish()
        llvm.to_llvm_dialect(module)
        return llvm.to_llvm_ir(module), result_dtypes


class Loop:
    """Call it with one array for each of `dtypes`. It returns a list of arrays."""

    def __init__(self, function, dtypes, target, lanes=None):
        self.dtypes = dtypes
        self.lanes = lanes or target.vector_bytes // 4
        text, self.result_dtypes = loop_ir(function, dtypes, target, self.lanes)
        self.library = llvm.Library(llvm.to_object(text, target), ["loop"])
        self.entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(self.library["loop"])

    def __call__(self, *arrays):
        count = len(arrays[0])
        padded = -(-count // self.lanes) * self.lanes
        inputs = [np.resize(np.asarray(array, dtype), padded) for array, dtype in zip(arrays, self.dtypes)]
        outputs = [np.empty(padded, dtype) for dtype in self.result_dtypes]
        pointers = np.array([array.ctypes.data for array in inputs + outputs], np.uint64)
        self.entry(padded, pointers.ctypes.data)
        return [output[:count] for output in outputs]


def undefined_symbols(text, target):
    """What the ELF object of some LLVM IR needs from outside."""
    code = llvm.to_object(text, target)
    [start], [count] = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + 64 * index) for index in range(count)]
    [(_, offset, size, strings)] = [section for section in sections if section[0] == _SYMBOL_TABLE]
    names = code[sections[strings][1] :]
    symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + size])
    return [names[name:].partition(b"\0")[0].decode() for name, section in symbols if name and not section]
