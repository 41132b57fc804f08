"""Reading IR: decoded views of ops and functions. The IR stays the only copy that passes hand on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir

from fusile.dialects import codec
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.control import CAPTURES, CHECKPOINT, GLUE, RULE, Body, Call, Control, If, Scan, While
from fusile.dialects.counters import COUNTER
from fusile.dialects.opdef import Kind, OpDef, require
from fusile.dialects.sizes import Size, substitute, symbols_of
from fusile.dialects.tile import CONFIGS
from fusile.dialects.types import Shape, TensorType, contiguous_strides
from fusile.errors import IRError

SYMBOLS = "fusile.symbols"
"""On the module: each symbolic size, with a typical value for the cost models. Programs take them sorted by name."""
STRIDES = "fusile.strides"
"""On an argument: its strides in elements, if it is not in C order."""
WRITES = "fusile.writes"
"""On a result: the argument whose memory receives it, instead of a new array."""

_CONTROL = ("func.call", "scf.for", "scf.while", "scf.if")
_GLUE = {f"fusile.{name}" for name in GLUE}


@dataclass(slots=True, eq=False)
class Op:
    """An op of the fusile or tile dialect."""

    definition: OpDef
    operands: list[ir.Value]
    attributes: dict[str, Any]
    result: Any
    type: Any
    location: ir.Location

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def results(self) -> list[ir.Value]:
        return [] if self.result is None else [self.result]

    @property
    def sizes(self) -> list[Size]:
        """All that are in its attributes."""
        found: list[Size] = []
        for key, kind in self.definition.attributes.items():
            if kind in (Kind.SIZE, Kind.SIZES, Kind.SHAPE):
                found += [self.attributes[key]] if kind is Kind.SIZE else self.attributes[key]
        return found

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(*self.sizes)

    def substituted(self, symbols: Mapping[str, Size]) -> dict[str, Any]:
        """Its attributes, with these in the place of some symbols."""
        found = dict(self.attributes)
        for key, kind in self.definition.attributes.items():
            if kind is Kind.SIZE:
                found[key] = substitute(found[key], symbols)
            elif kind in (Kind.SIZES, Kind.SHAPE):
                found[key] = tuple(substitute(size, symbols) for size in found[key])
        return found


Step: TypeAlias = Op | Control


def type_of(value: ir.Value) -> Any:
    """The Python form of a value's type: a `TensorType` in the array dialect."""
    return codec.decode_type(value.type) or read(value.owner).type


def read(operation: ir.OpView) -> Op:
    name = operation.operation.name
    definition = DEFINITIONS.get(name)
    if definition is None:
        raise IRError(f"{name} is not an op of the fusile or tile dialect")
    result = operation.result if definition.has_result else None
    type_: Any = None if result is None else codec.decode_type(result.type)
    operands, attributes = list(operation.operands), {}
    for key, kind in definition.stored:
        try:
            stored = operation.attributes[key]
        except KeyError:
            raise IRError(f"it needs the attribute {key}, {kind.value}") from None
        attributes[key] = codec.decode(kind, stored)
    for key, field in definition.implied:
        attributes[key] = getattr(type_, field, None)
        if attributes[key] is None:
            raise IRError(f"its result's type has no {field}")
    if result is not None and type_ is None:
        type_ = definition.infer(*map(type_of, operands), **attributes)
    return Op(definition, operands, attributes, result, type_, operation.location)


def attribute(operation: ir.OpView, name: str, kind: Kind, default: Any = None) -> Any:
    return codec.decode(kind, operation.attributes[name]) if name in operation.attributes else default


class Function:
    """A `func.func`."""

    def __init__(self, operation: ir.OpView, others: Mapping[str, Function] | None = None) -> None:
        """`others` has the functions that it calls, by the time that `steps` is asked for."""
        self.operation, self._others = operation, {} if others is None else others
        self.name: str = operation.attributes["sym_name"].value
        self.block = operation.regions[0].blocks[0]
        self.arguments: list[ir.Value] = list(self.block.arguments)
        *self.body, terminator = self.block.operations
        self.results: list[ir.Value] = list(terminator.operands)

    @property
    def counter(self) -> str | None:
        """For the body of a scan, the symbol that counts its turns."""
        return attribute(self.operation, COUNTER, Kind.TEXT)

    def ops(self) -> list[Op]:
        """The body, which must hold nothing but ops of our dialects."""
        return [read(operation) for operation in self.body]

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The body of a function of the array dialect, control flow included."""
        return [self.step_of(operation) for operation in self.body if operation.operation.name not in _GLUE]

    def step_of(self, operation: ir.OpView) -> Step:
        if (name := operation.operation.name) not in _CONTROL:
            return read(operation)
        operands, common = list(operation.operands), (list(operation.results), operation.location)
        if name == "func.call":
            count = len(operands) - attribute(operation, CAPTURES, Kind.INT, 0)
            marks = CHECKPOINT in operation.attributes, attribute(operation, RULE, Kind.INT)
            return Call(*common, operands[:count], self._body([operation], count), *marks)
        regions = [list(region.blocks[0].operations) if region.blocks else [] for region in operation.regions]
        if name == "scf.if":
            return If(*common, _glue(operands[0], "truth").operands[0], *(self._body(ops, 0) for ops in regions))
        if name == "scf.while":
            return While(*common, operands, *(self._body(ops, len(operands)) for ops in regions))
        rows, stacked = (
            [read(op) for op in regions[0] if op.operation.name == f"fusile.{n}"] for n in ("row", "with_row")
        )
        carries = operands[3 : len(operands) - len(stacked)]
        start, length, step = (_glue(bound, "count").attributes["value"] for bound in operands[:3])
        require((start, step) == (0, 1), "a loop must count up from 0 in ones")
        body = self._body(regions[0], len(carries) + len(rows))
        reverse = any(op.attributes["reverse"] for op in rows + stacked)
        return Scan(*common, length, carries, [op.operands[0] for op in rows], body, reverse)

    def _body(self, operations: list[ir.OpView], parameters: int) -> Body:
        calls = [operation for operation in operations if callee(operation)]
        require(len(calls) == 1, "each region must call one function")
        return Body(self._others[str(callee(calls[0]))], list(calls[0].operands)[parameters:])

    def text(self) -> str:
        """Without its name and locations, so equal functions have equal texts."""
        text = self.operation.operation.get_asm(use_local_scope=True, assume_verified=True)
        return text.replace(f"@{self.name}(", "@(", 1)

    def argument_attributes(self, name: str, kind: Kind) -> dict[int, Any]:
        return self._entries("arg_attrs", name, kind)

    def result_attributes(self, name: str, kind: Kind) -> dict[int, Any]:
        return self._entries("res_attrs", name, kind)

    def strides(self) -> list[Shape]:
        """The element strides of each argument."""
        given = self.argument_attributes(STRIDES, Kind.SIZES)
        types: list[TensorType] = [type_of(argument) for argument in self.arguments]
        return [given.get(number, contiguous_strides(type_.shape)) for number, type_ in enumerate(types)]

    def writes(self) -> dict[int, int]:
        """For each result that goes into an argument's memory, that argument's position."""
        return self.result_attributes(WRITES, Kind.INT)

    def _entries(self, group: str, name: str, kind: Kind) -> dict[int, Any]:
        entries = self.operation.attributes[group] if group in self.operation.attributes else ()
        return {number: codec.decode(kind, entry[name]) for number, entry in enumerate(entries) if name in entry}


def functions(module: ir.Module) -> dict[str, Function]:
    found: dict[str, Function] = {}
    found.update((function.name, function) for function in (Function(op, found) for op in module.body.operations))
    return found


def _glue(value: ir.Value, name: str) -> Op:
    require(isinstance(value, ir.OpResult) and value.owner.name == f"fusile.{name}", f"it takes a fusile.{name}")
    return read(value.owner)


def symbols(module: ir.Module) -> dict[str, int]:
    """Each symbolic size with its typical value, sorted by name."""
    attributes = module.operation.attributes
    return codec.decode_hints(attributes[SYMBOLS]) if SYMBOLS in attributes else {}


def configs(kernel: Function) -> list[dict[str, int]]:
    """The ways to run a kernel that is tiled for a GPU."""
    attributes = kernel.operation.attributes
    if CONFIGS not in attributes:
        return []
    require(isinstance(attributes[CONFIGS], ir.ArrayAttr), f"{CONFIGS} must be a list")
    return [codec.decode_hints(config) for config in attributes[CONFIGS]]


def walk(block: ir.Block) -> Iterator[Op]:
    """The ops of our dialects in a block, and in the loops inside it."""
    for operation in block.operations:
        if operation.operation.name in DEFINITIONS:
            yield read(operation)
        for region in operation.regions:
            yield from walk(region.blocks[0])


def callee(operation: ir.OpView) -> str | None:
    """The function that `operation` calls, if it is a `func.call`."""
    return operation.attributes["callee"].value if operation.operation.name == "func.call" else None


def source_line(location: ir.Location) -> tuple[str, int] | None:
    return (location.filename, location.start_line) if location.is_a_file() else None


@contextlib.contextmanager
def blaming(operation: ir.OpView) -> Iterator[None]:
    """Put the op's place and name in front of an `IRError`."""
    try:
        yield
    except IRError as error:
        line = source_line(operation.location)
        place = f"{line[0]}:{line[1]}: " if line else ""
        raise IRError(f"{place}{operation.operation.name}: {error}") from None
