"""Parsing, printing and verifying modules of both dialects."""

from __future__ import annotations

from mlir import ir

from fusile.dialects import codec, reading
from fusile.dialects.context import DEFINITIONS
from fusile.dialects.control import GLUE
from fusile.dialects.opdef import Kind, require
from fusile.dialects.reading import Function, blaming, read, type_of
from fusile.dialects.sizes import symbols_of
from fusile.dialects.types import TensorType, VariableType
from fusile.errors import IRError

_STRUCTURE = ("func.call", "func.return", "scf.for", "scf.while", "scf.if", "scf.yield", "scf.condition")


def to_text(module: ir.Module, locations: bool = False) -> str:
    return module.operation.get_asm(enable_debug_info=locations, use_local_scope=True, assume_verified=True)


def parse(text: str) -> ir.Module:
    """A verified module, in the current workspace."""
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise IRError(str(error)) from None
    verify(module)
    return module


def verify(module: ir.Module) -> None:
    """Run MLIR's verifier, then the type rule of each op."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise IRError(str(error)) from None
    declared = set(reading.symbols(module))
    for operation in module.body.operations:
        with blaming(operation):
            valid = operation.operation.name == "func.func" and len(operation.regions[0].blocks) == 1
            require(valid, "a module holds only functions with one block")
            function = Function(operation)
            _verify_signature(function, declared)
            blocks = {name for config in reading.configs(function) for name in config}
        _verify_block(function.block, declared | blocks)


def _verify_signature(function: Function, declared: set[str]) -> None:
    types = [codec.decode_type(argument.type) for argument in function.arguments]
    require(None not in types, "an argument cannot be a variable")
    for type_ in types:
        _require_known(symbols_of(*type_.shape) if isinstance(type_, TensorType) else frozenset(), declared)
    for number, strides in function.argument_attributes(reading.STRIDES, Kind.SIZES).items():
        type_ = types[number]
        require(isinstance(type_, TensorType) and len(strides) == len(type_.shape), "it needs a stride for each axis")
        _require_known(symbols_of(*strides), declared)
    writes = function.writes()
    require(len(set(writes.values())) == len(writes), "two results cannot be written to one argument")
    for result, argument in writes.items():
        fits = 0 <= argument < len(types) and types[argument] == type_of(function.results[result])
        require(fits, f"result {result} does not have the type of argument {argument}, which it is written to")


def _verify_block(block: ir.Block, declared: set[str]) -> None:
    for operation in block.operations:
        name = operation.operation.name
        if name in _STRUCTURE:
            for inner in (inner for region in operation.regions for inner in region.blocks):
                _verify_block(inner, declared)
            continue
        with blaming(operation):
            op = read(operation)
            types = [type_of(operand) for operand in op.operands]
            is_array_op = name.startswith("fusile.")
            for type_ in () if is_array_op and op.name in GLUE else types:
                require(isinstance(type_, TensorType) == is_array_op, "an operand's type belongs to the other dialect")
            inferred = DEFINITIONS[name].infer(*types, **op.attributes)
            if inferred is not None and codec.encode_type(inferred) != op.result.type:
                raise IRError(f"its result must be {codec.encode_type(inferred)}, not {op.result.type}")
            _require_known(op.symbols, declared | {t.name for t in types if isinstance(t, VariableType)})
            if name == "tile.let":
                declared = declared | {op.attributes["name"]}


def _require_known(names: frozenset[str], known: set[str]) -> None:
    unknown = ", ".join(sorted(names - known))
    require(not unknown, f"{unknown} must be declared in the module's {reading.SYMBOLS}")
