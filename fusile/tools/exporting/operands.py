"""Where each operand of a program comes from in a call from C, and the native function that gathers them.

    i64 @NAME(ptr %sizes, ptr %given, ptr %buffers, ptr %symbols, ptr %scratch)

`sizes` has an i64 for each of `Operands.sizes`, and `given` a pointer for each of `Operands.parameters`: to an array's
element at index 0, or to a scalar. The function fills the first entries of `buffers`, one for each argument of `main`,
and all of `symbols`. What it computes lies in `scratch`, which is aligned to 16 bytes and must outlive the launch.
It returns 0, or 1 + the number of the assumption that fails.

It follows only the pointers of scalars. Whether a pointer is null, or arrays overlap, is for its caller to check.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from fusile.backends import strided
from fusile.backends.cpu.launcher import Signature
from fusile.backends.operands import Layout
from fusile.dialects import reading
from fusile.dialects.sizes import symbols_of
from fusile.dialects.types import DType, Shape, TensorType
from fusile.errors import make_error
from fusile.frontend.program import Program
from fusile.frontend.scalars import NUMBERS
from fusile.frontend.script import size_expression
from fusile.tools.exporting import storage
from fusile.tools.exporting.arithmetic import Arithmetic
from fusile.tools.exporting.code import Assumption, Native, value_of
from fusile.tools.exporting.emitting import POINTER, WORD, Function, Module
from fusile.tools.exporting.replay import PASSED, Replay, Stacked, is_native

_ALIGNMENT = 16


@dataclass(frozen=True)
class Parameter:
    """An array or a scalar that the caller passes."""

    path: str
    """What the user calls it, such as `params['w']`."""
    type: TensorType
    strides: Shape = ()
    """In elements."""
    scalar_type: builtins.type | None = None
    """The class of Python's or NumPy's, if it is a scalar. Python's have the dtypes that NumPy gives them."""
    position: int | None = None
    """Among the arguments of `main`, if it is one as it stands."""
    is_written: bool = False
    """Whether the function writes it, or stores a result in it because it is donated."""


@dataclass(frozen=True)
class Operands:
    signature: Signature
    sizes: list[str]
    """The symbols that are lengths of the parameters' axes. Any other is computed."""
    parameters: list[Parameter]
    """In the order of the arguments, and of the leaves within each."""
    assumptions: list[Assumption]
    conditions: list[str]
    """Those of the assumptions that the trace made, and not arithmetic, as the header lists them."""
    source: str
    """A module of LLVM IR, which defines the function."""
    data: Mapping[str, bytes]
    """What the program has of its own, by the names of the constants that `source` declares. Align each to 64."""
    scratch_bytes: int
    offsets: list[int]
    """Where each of the numbers that were asked for lies in `scratch`."""


def translate(program: Program, name: str, numbers: Sequence[tuple[Any, DType]] = ()) -> Operands:
    """Check now what the program assumes of all but its arguments, and write the function `name` for the rest.

    Each of `numbers`, a size or the name of one of the script's variables, is also left in `scratch`, with its dtype.
    """
    return _Translation(program, name).run(numbers)


class _Translation:
    def __init__(self, program: Program, name: str) -> None:
        self._program, self._script, self._name = program, program._script, name
        with program._compiled.stages._reopened() as module:
            self._signature = Signature.of(module)
            arguments = reading.functions(module)["main"].arguments
            self._unused = {position for position, argument in enumerate(arguments) if not any(argument.uses)}
        self._f = Function(Module(), name, WORD, [POINTER] * 5)
        self._given_sizes, self._given, self._buffers, self._symbol_table, self._scratch = self._f.arguments
        self._code = Arithmetic(self._f)
        self._replay = Replay(program, self._code, self._read)
        self._positions = {expression: position for position, expression in enumerate(program._expressions)}
        self._paths = {position: path for position, path, _, _ in program._expected}
        self._symbols = {variable: symbol for symbol, variable in program._variables.items()}
        self._sizes: list[str] = []
        self._parameters: dict[str, Parameter] = {}
        self._slots: dict[str, ir.Value] = {}
        """Where each parameter's pointer is put, once its place in `given` is known."""
        self._pointers: dict[int, ir.Value] = {}
        """By position, the arguments of `main` that the caller passes."""
        self._numpy_scalars: dict[str, tuple[ir.Value, DType]] = {}
        self._data: dict[str, bytes] = {}
        self._scratch_bytes = 0

    def run(self, numbers: Sequence[tuple[Any, DType]]) -> Operands:
        f, code, signature, variables = self._f, self._code, self._signature, self._program._variables
        entry, body = f.block, f.append_basic_block()
        f.position_at_end(body)
        self._replay.run()
        code.place = None
        for number, symbol in enumerate(signature.symbols):
            f.put(self._symbol_table, number, value_of(self._replay.values[variables[symbol]]))
        for position in range(len(signature.arguments)):
            f.put(self._buffers, position, self._pointers.get(position) or self._own_operand(position))
        offsets = []
        for wanted, dtype in numbers:
            value = self._replay.value_of(wanted if type(wanted) is str else size_expression(wanted, variables))
            offsets.append(self._scratch_bytes)
            self._computed(value, TensorType((), dtype))
        # The script unpacks a whole tuple before it looks into any item, so it meets the leaves in another order.
        leaves = [variable for variable in self._script.leaves if variable in self._parameters]
        code.finish()
        f.position_at_end(entry)
        for number, variable in enumerate(leaves):
            f.put(self._slots[variable], 0, f.get(self._given, number, POINTER))
        f.branch(body)
        inputs = self._sizes, [self._parameters[variable] for variable in leaves]
        assumed = code.assumptions, self._replay.conditions
        return Operands(signature, *inputs, *assumed, str(f.owner.ir), self._data, self._scratch_bytes, offsets)

    def _read(self, variable: str, expression: ast.expr) -> Any:
        """What a variable that is read from the arguments holds."""
        if variable in self._script.leaves:
            return self._parameter(variable, self._script.leaves[variable])
        match expression:
            case ast.Call(ast.Attribute(ast.Name(scalar), "item")) if scalar in self._numpy_scalars:
                return storage.load(self._code, *self._numpy_scalars[scalar])
            case ast.Subscript(ast.Attribute(_, "shape")) if variable in self._symbols:
                return self._size(self._symbols[variable])
        if variable in self._symbols:
            raise _unsuited(self._program._reads.paths(variable)[0], "has gaps that depend on its sizes")
        return PASSED

    def _size(self, symbol: str) -> Native:
        code = self._code
        size = Native(int, self._f.get(self._given_sizes, len(self._sizes)))
        code.require(code.compare("ge", size, 0), f"The size {symbol} is negative.", ValueError)
        self._sizes.append(symbol)
        return size

    def _parameter(self, variable: str, kind: type) -> Any:
        code, signature = self._code, self._signature
        self._slots[variable] = self._f.room(1)
        pointer = self._f.get(self._slots[variable], 0, POINTER)
        path, position = self._program._reads.paths(variable)[0], self._positions.get(variable)
        scalar_type = kind if kind in NUMBERS or issubclass(kind, np.generic) else None
        if position in self._paths:
            self._pointers[position] = pointer
            layout = signature.arguments[position], signature.strides[position]
            self._parameters[variable] = Parameter(path, *layout, scalar_type, position, position in signature.written)
            return PASSED
        if scalar_type is None:
            raise _unsuited(path, "is byte-swapped, or has strides that are not whole elements")
        self._parameters[variable] = Parameter(path, TensorType((), dtype := np.dtype(kind)), (), scalar_type)
        if kind in NUMBERS:
            return storage.load(code, pointer, dtype)
        self._numpy_scalars[variable] = pointer, dtype
        return PASSED

    def _own_operand(self, position: int) -> ir.Value:
        """The pointer to an argument of `main` that the caller does not pass."""
        type_, value = self._signature.arguments[position], self._replay.value_of(self._program._expressions[position])
        if is_native(value):
            return self._computed(value, type_)
        path = self._paths.get(position)
        if position in self._signature.written:
            cause = f"The function writes to `{path}`, which an exported function holds as a constant."
            raise make_error(cause, "pass it as an argument, so that the caller owns it.")
        with np.errstate(all="ignore"):
            array = np.asarray(value, type_.dtype if path is None else None)
        if path is not None:
            array = self._fitted(array, position, path)
        if position in self._unused and not self._program._aliases_inputs:
            return self._scratch  # Its panels are read in its place, and it would double the library.
        low, high = strided.extent(array)
        contents = bytes((ctypes.c_char * (high - low)).from_address(array.ctypes.data + low)) if high else b"\0"
        self._data[name := f"{self._name}.data.{position}"] = contents
        return self._f.moved(self._f.owner.data(name), -low)

    def _fitted(self, array: np.ndarray, position: int, path: str) -> np.ndarray:
        """A captured array, which may have been replaced since the trace, and whose sizes may have names."""
        type_, strides = self._signature.arguments[position], self._signature.strides[position]
        hints, code = self._program._hints, self._code
        if Layout.of(type_, strides, False, hints).fault(array):
            cause = f"`{path}` no longer has the dtype, shape and layout that this program was compiled for."
            raise make_error(cause, "compile the function again, and export the new program.", ValueError)
        for symbol in sorted(symbols_of(*type_.shape, *strides)):
            is_same = code.compare("eq", self._replay.values[self._program._variables[symbol]], hints[symbol])
            code.require(is_same, f"The size {symbol} must be {hints[symbol]}, as it is in `{path}`.", ValueError)
        return array

    def _computed(self, value: Any, type_: TensorType) -> ir.Value:
        pointer = self._f.moved(self._scratch, self._scratch_bytes)
        for place, number in enumerate(numbers := _flattened(value)):
            storage.store(self._code, number, self._f.moved(pointer, place * type_.dtype.itemsize), type_.dtype)
        self._scratch_bytes += -(-len(numbers) * type_.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return pointer


def _flattened(value: Any) -> list[Any]:
    if type(value) is Stacked:
        return [number for item in value.items for number in _flattened(item)]
    return [value] if is_native(value) else np.ravel(value).tolist()


def _unsuited(path: str, fault: str) -> Exception:
    cause = f"The array that `{path}` was compiled for {fault}, which a C caller cannot say."
    return make_error(cause, "compile it for an array in C order, or for a Spec.")
