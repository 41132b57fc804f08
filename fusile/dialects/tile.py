"""The `tile` dialect: a grid of programs that load, compute on, reduce, multiply and store masked blocks.

A block's axes have names, and elementwise ops broadcast by name. `range` introduces an axis; its lanes at or past the
extent are off, and no load or store touches memory for them. Index arithmetic is one expression, in the names of the
op's `!tile.variable` operands and of the module's symbolic sizes. Loops are `scf.for`.

The function `main` is the launch plan: `temporary`, `advance`, `check`, and a `func.call` for each launch, inside
whatever `scf` ops the program's control flow needs. Those carry no values: a loop's carries stay in their buffers.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from fusile.dialects.array import check_bitcast
from fusile.dialects.elementwise import ELEMENTWISE, REDUCIBLE, Elementwise, check_combine
from fusile.dialects.opdef import Kind, OpDef, Role, require
from fusile.dialects.sizes import Size
from fusile.dialects.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    INDEX,
    INT32,
    INT64,
    TRUTH,
    BlockType,
    BufferType,
    DType,
    Shape,
    Type,
    VariableType,
)

Axes = tuple[tuple[str, int], ...]

SORT_PADDING = 256
"""Elements past a row's end that `sort` may use, so that it works in whole vectors."""

GRID = "tile.grid"
"""On a kernel: how many programs there are along each axis."""
CYCLES = "tile.cycles"
"""On a kernel: a rough count of the cycles that all of its programs take."""
CONFIGS = "tile.configs"
"""On a GPU's kernel: the ways to run it, the likeliest first. Each has `WARPS`, `STAGES`, and a value for each symbol
that stands for a block's size. The types show the sizes of the first."""
WARPS, STAGES = "num_warps", "num_stages"
GROUP = "tile.group"
"""On a GPU's kernel: programs take the last two axes of the grid in bands of this many rows, a column at a time, so
that those which run together read the same memory."""
CHAINED = "tile.chained"
"""On a kernel whose dots feed other dots: the axis that those sum over. Its lanes past a loop's end add nothing."""
SPARSE = "tile.sparse"
"""On such a kernel: a mask may make whole blocks of weights zero, and their products may then be left out."""
ARENA = "tile.arena"
"""On `main`: how many bytes its temporaries need."""


WIDER_SUMS = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, np.dtype(np.int8): INT32}
"""What tensor cores multiply, each with the dtype in which they add its products."""


def block_symbol(axis: str, symbols: Container[str]) -> str:
    """The name that `CONFIGS` has for the size of an axis's blocks, if they set it."""
    name = f"BLOCK_{axis.upper()}"
    while name in symbols:
        name += "_"
    return name


def is_atomic(combine: str, dtype: DType) -> bool:
    """Whether GPUs have an atomic instruction that is the op."""
    on_integers = ("add", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
    return dtype.itemsize >= 4 and combine in (("add",) if dtype.kind == "f" else on_integers)


def can_scan(combine: str, dtype: DType) -> bool:
    """Whether a cumulate may be regrouped. Part of a product of floats can overflow where no running one does."""
    return combine in REDUCIBLE and (combine != "multiply" or dtype.kind != "f")


def _blocks(*operands: Type) -> list[BlockType]:
    blocks = [operand for operand in operands if isinstance(operand, BlockType)]
    require(len(blocks) == len(operands), "it takes blocks")
    return blocks


def _element(buffer: Type) -> DType:
    require(isinstance(buffer, BufferType), "it takes a buffer")
    assert isinstance(buffer, BufferType)
    return buffer.dtype


def joint_axes(*operands: Type) -> Axes:
    """The axes that any of the operands varies along, by name."""
    sizes: dict[str, int] = {}
    for operand in operands:
        for name, size in operand.axes if isinstance(operand, BlockType | VariableType) else ():
            require(sizes.setdefault(name, size) == size, f"axis {name} has blocks of {sizes[name]} and of {size}")
    return tuple(sorted(sizes.items()))


def _index_axes(variables: tuple[Type, ...]) -> Axes:
    require(all(isinstance(variable, VariableType) for variable in variables), "it takes variables")
    return joint_axes(*variables)


def _elementwise(row: Elementwise) -> OpDef:
    def infer(*operands: Type) -> BlockType:
        return BlockType(joint_axes(*operands), row.result_dtype(*(block.dtype for block in _blocks(*operands))))

    return OpDef(row.name, ("x", "y", "z")[: row.arity], infer, role=Role.MAP, cost=row.cost)


def _bitcast(x: Type, dtype: DType) -> BlockType:
    (block,) = _blocks(x)
    check_bitcast(block.dtype, dtype)
    return BlockType(block.axes, dtype)


def _decay(x: Type) -> BlockType:
    (block,) = _blocks(x)
    return BlockType(block.axes, ELEMENTWISE["exp"].result_dtype(block.dtype))


def _scalar(*variables: Type, value: Size) -> Type:
    require(not _index_axes(variables), "its variables must be scalars")
    return INDEX


def _range(start: Type, name: str, block: int, extent: Size, simd: int) -> VariableType:
    require(start == INDEX and block > 0, "it takes an index, and a positive block size")
    return VariableType(name, ((name, block),) if block > 1 else ())


def _bind(value: Type, name: str, extent: Size) -> VariableType:
    (block,) = _blocks(value)
    require(block.dtype == INT64, f"it takes int64, not {block.dtype}")
    return VariableType(name, block.axes)


def _let(value: Type, name: str, extent: Size) -> None:
    require(not _bind(value, name, extent).axes, "it takes a scalar")


def _load(buffer: Type, *variables: Type, offset: Size, guards: Shape) -> BlockType:
    return BlockType(_index_axes(variables), _element(buffer))


def _store(buffer: Type, value: Type, *variables: Type, offset: Size, guards: Shape) -> None:
    (block,) = _blocks(value)
    require(block.dtype == _element(buffer), f"it cannot store {block.dtype} in a buffer of {_element(buffer)}")
    require(set(block.axes) <= set(_index_axes(variables)), "the value has an axis that the variables lack")


def _atomic(buffer: Type, value: Type, *variables: Type, combine: str, offset: Size, guards: Shape) -> None:
    _store(buffer, value, *variables, offset=offset, guards=guards)
    require(is_atomic(combine, _element(buffer)), f"there is no atomic {combine} of {_element(buffer)}")


def _prefetch(buffer: Type, *variables: Type, offset: Size) -> None:
    _load(buffer, *variables, offset=offset, guards=())


def _reduce(x: Type, combine: str, axis: str) -> BlockType:
    (block,) = _blocks(x)
    require(combine in REDUCIBLE, f"combine must be one of {', '.join(REDUCIBLE)}, not {combine!r}")
    check_combine(combine, block.dtype)
    require(axis in dict(block.axes), f"the block has no axis {axis}")
    return BlockType(tuple(pair for pair in block.axes if pair[0] != axis), block.dtype)


def _scan(x: Type, combine: str, axis: str) -> Type:
    _reduce(x, combine, axis)
    return x


def _dot(lhs: Type, rhs: Type, accumulator: Type, axis: str, streams: int) -> BlockType:
    left, right, result = _blocks(lhs, rhs, accumulator)
    require(left.dtype == right.dtype, "operands must have one dtype")
    require(result.dtype in (left.dtype, WIDER_SUMS.get(left.dtype)), f"{left.dtype} cannot sum to {result.dtype}")
    kept = {pair for pair in joint_axes(left, right) if pair[0] != axis}
    require(
        kept <= set(result.axes) and axis not in dict(result.axes), f"the accumulator must have all axes but {axis}"
    )
    return result


def _direct_dot(lhs: Type, rhs: Type, accumulator: Type, **method: Any) -> BlockType:
    left, right, result = _blocks(lhs, rhs, accumulator)
    require(left.dtype == right.dtype == result.dtype, "operands must have one dtype")
    require(set(result.axes) <= set(joint_axes(left, right)), "the accumulator has an axis that the operands lack")
    return result


def _sort(keys: Type, result: Type, length: Size, run: Size) -> None:
    require(_element(keys) == _element(result), "the keys and the result must have one dtype")
    require(_element(keys).itemsize >= 4, "keys must have 32 or 64 bits")


def _argsort(keys: Type, order: Type, **sizes: Size) -> None:
    require(_element(keys).name in ("uint32", "uint64"), "keys must be uint32 or uint64")
    require(_element(order) == INT64, "the order must be int64")


def _check(failed: Type, detail: Type, number: int) -> None:
    require((_element(failed), _element(detail)) == (BOOL, INT64), "it takes a buffer of bool and one of int64")


def _truth(flag: Type) -> Type:
    require(_element(flag) == BOOL, "it takes a buffer of bool")
    return TRUTH


def _buffer(dtype: DType, **placement: Any) -> BufferType:
    return BufferType(dtype)


_ACCESS = {"offset": Kind.SIZE, "guards": Kind.SIZES}

_KERNEL_OPS = [
    # This program's position along one axis of the kernel's `tile.grid`.
    OpDef("program_id", (), lambda name, axis: VariableType(name, ()), {"name": Kind.TEXT, "axis": Kind.INT}),
    # start, start + 1, ..., `block` of them. `simd` is 1 for an axis that should lie across the lanes of a vector.
    OpDef("range", ("start",), _range, {"name": Kind.TEXT, "block": Kind.INT, "extent": Kind.SIZE, "simd": Kind.INT}),
    # Names an index that comes from data, and is below `extent` unless that is 0.
    OpDef("bind", ("value",), _bind, {"name": Kind.TEXT, "extent": Kind.SIZE}),
    # Makes a value a symbolic size for the rest of its region. It must be below `extent`, and not negative.
    OpDef("let", ("value",), _let, {"name": Kind.TEXT, "extent": Kind.SIZE}, has_result=False),
    OpDef("scalar", ("*variables",), _scalar, {"value": Kind.SIZE}),
    OpDef("index", ("*variables",), lambda *v, value: BlockType(_index_axes(v), INT64), {"value": Kind.SIZE}),
    # Where the lanes of all of these ranges are on.
    OpDef("live", ("*ranges",), lambda *v: BlockType(_index_axes(v), BOOL)),
    # Where no guard is negative.
    OpDef("inside", ("*variables",), lambda *v, guards: BlockType(_index_axes(v), BOOL), {"guards": Kind.SIZES}),
    OpDef("constant", (), lambda value, axes: BlockType(axes, value.dtype), {"value": Kind.SCALAR, "axes": Kind.AXES}),
    # A lane that is off, or has a negative guard, touches no memory, and loads an unspecified value.
    OpDef("load", ("buffer", "*variables"), _load, _ACCESS),
    OpDef("store", ("buffer", "value", "*variables"), _store, _ACCESS, has_result=False),
    # A store that combines each lane's value with what is there, in any order. Lanes and programs may share a place.
    OpDef("atomic", ("buffer", "value", "*variables"), _atomic, {"combine": Kind.TEXT, **_ACCESS}, has_result=False),
    # A hint that this memory will soon be used. Any offset is safe.
    OpDef("prefetch", ("buffer", "*variables"), _prefetch, {"offset": Kind.SIZE}, has_result=False),
    # The same buffer, with a hint that nothing will read what is stored in it before the caches have lost it.
    # `aligned` is 1 if each run of stores starts a whole number of cache lines into it.
    OpDef("uncached", ("buffer",), lambda buffer, aligned: BufferType(_element(buffer)), {"aligned": Kind.INT}),
    # x*y + z, rounded once if the machine can.
    OpDef("multiply_add", ("x", "y", "z"), lambda *v: BlockType(joint_axes(*v), _blocks(*v)[0].dtype), role=Role.MAP),
    OpDef("cast", ("x",), lambda x, dtype: BlockType(_blocks(x)[0].axes, dtype), {"dtype": Kind.DTYPE}, role=Role.MAP),
    OpDef("bitcast", ("x",), _bitcast, {"dtype": Kind.DTYPE}, role=Role.MAP),
    # exp(x) for x <= 0, as a softmax's weight: its error is small beside 1, and it may give 0 for a subnormal result.
    OpDef("decay", ("x",), _decay, role=Role.MAP, cost=12),
    # Combines every lane of an axis, on or off.
    OpDef("reduce", ("x",), _reduce, {"combine": Kind.TEXT, "axis": Kind.TEXT}),
    # Combines each lane with all before it.
    OpDef("scan", ("x",), _scan, {"combine": Kind.TEXT, "axis": Kind.TEXT}),
    # accumulator + the sum of lhs*rhs over the lanes of `axis` that are on. With `streams`, a CPU reads the right
    # operand where it lies, and does not pack it.
    OpDef("dot", ("lhs", "rhs", "accumulator"), _dot, {"axis": Kind.TEXT, "streams": Kind.INT}),
    # The same over all the axes that the accumulator lacks, for a CPU. Each three of `slides`, a, b and r, say that
    # `lhs` changes with ranges a and b only through a + r*b. They count the rows' ranges, and then those of the sum.
    OpDef("direct_dot", ("lhs", "rhs", "accumulator"), _direct_dot, {"slides": Kind.INTS}),
    # The same with vectors along the first range, which is a row's and which `slides` counts too. The right operand
    # has the last `outputs` of the ranges before the sum's.
    OpDef("place_dot", ("lhs", "rhs", "accumulator"), _direct_dot, {"slides": Kind.INTS, "outputs": Kind.INT}),
    # `direct_dot` by Winograd's method, for two slides, on patches of `points`. It takes the rows in blocks of `parts`.
    OpDef(
        "winograd_dot",
        ("lhs", "rhs", "accumulator"),
        _direct_dot,
        dict.fromkeys(("slides", "parts", "points"), Kind.INTS),
    ),
    # Likewise, where the rows have the short side of each slide, and the sum has the long one.
    OpDef("winograd_sum", ("lhs", "rhs", "accumulator"), _direct_dot, {"slides": Kind.INTS, "points": Kind.INTS}),
    # Memory that is private to a program.
    OpDef("scratch", (), _buffer, {"dtype": Kind.DTYPE, "length": Kind.SIZE}),
    # Fills `order` with the stable order of `keys`, which it may overwrite.
    OpDef("argsort", ("keys", "order"), _argsort, {"length": Kind.SIZE}, has_result=False),
    # The same for `count` ranks from `start` on. Both buffers are twice `length`, and this `order` is three times.
    OpDef(
        "argselect",
        ("keys", "order"),
        _argsort,
        dict.fromkeys(("length", "start", "count"), Kind.SIZE),
        has_result=False,
    ),
    # Sorts numbers into `result`. `keys` has `SORT_PADDING` more than `length`, and `result` twice as many as that.
    # `run` is that of the array op.
    OpDef("sort", ("keys", "result"), _sort, {"length": Kind.SIZE, "run": Kind.SIZE}, has_result=False),
]

_PLAN_OPS = [
    # The `bytes` that start `offset` bytes into the call's arena, whose size is the function's `tile.arena`.
    OpDef("temporary", (), _buffer, {"dtype": Kind.DTYPE, "offset": Kind.SIZE, "bytes": Kind.SIZE}),
    # The same buffer from `offset` elements on, so that kernels that differ only in where they start are one kernel.
    OpDef("advance", ("buffer",), lambda buffer, offset: BufferType(_element(buffer)), {"offset": Kind.SIZE}),
    # The first element of a buffer of bool, for an `scf.if` or `scf.while` of the plan.
    OpDef("truth", ("flag",), _truth),
    OpDef("check", ("failed", "detail"), _check, {"number": Kind.INT}, has_result=False),
]

OPS = {op.name: op for op in [*_KERNEL_OPS, *map(_elementwise, ELEMENTWISE.values()), *_PLAN_OPS]}
