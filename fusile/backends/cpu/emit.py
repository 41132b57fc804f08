"""A typed front for building `arith`, `vector`, `scf` and `llvm` ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from fusile.dialects.codec import parse_type
from fusile.dialects.context import per_context, per_workspace
from fusile.dialects.types import BFLOAT16, BOOL, INT64, DType, kind_of
from fusile.passes.target import CpuTarget

POINTER = np.dtype(object)
"""Stands for `!llvm.ptr` where a dtype is expected."""

Operand: TypeAlias = "Val | int | float"

_ARITHMETIC = {  # For floats, signed integers, and unsigned integers or bools.
    "+": ("addf", "addi", "addi"),
    "-": ("subf", "subi", "subi"),
    "*": ("mulf", "muli", "muli"),
    "/": ("divf", "divsi", "divui"),
    "%": ("remf", "remsi", "remui"),
    "&": (None, "andi", "andi"),
    "|": (None, "ori", "ori"),
    "^": (None, "xori", "xori"),
    "<<": (None, "shli", "shli"),
    ">>": (None, "shrsi", "shrui"),
}
# MLIR's numbers for each predicate, in the same three columns. Only `!=` holds for a NaN.
_PREDICATES = {"==": (1, 0, 0), "!=": (13, 1, 1), "<": (4, 2, 6), "<=": (5, 3, 7), ">": (2, 4, 8), ">=": (3, 5, 9)}
_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}


def _operator(sign: str, reflected: bool = False) -> Callable[[Val, Operand], Val]:
    def apply(self: Val, other: Operand) -> Val:
        return self.emit.binary(sign, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(slots=True, eq=False)
class Val:
    """A scalar (`lanes` is 1) or a vector, of any width: LLVM splits it into registers.

    The operators are the machine's: `/` and `%` truncate and trap on integers, and shifts must be in range. Python
    numbers and scalars take on the other operand's type. bfloat16 is held as its bits, and has no arithmetic.
    """

    emit: Emitter
    value: ir.Value
    dtype: DType
    lanes: int
    known: Any = None
    """The value of every lane, if it is a constant."""

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __mod__ = _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    eq, ne = _operator("=="), _operator("!=")

    def __neg__(self) -> Val:
        return self.emit.op("arith.negf", self.dtype, self.lanes, self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ ~self.dtype.type(0)

    def __bool__(self) -> bool:
        raise TypeError("a Val has no value until the kernel runs")


@per_context
def mlir_type(dtype: DType, lanes: int = 1) -> ir.Type:
    if dtype == POINTER:
        return parse_type("!llvm.ptr" if lanes == 1 else f"vector<{lanes}x!llvm.ptr>")
    element = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return parse_type(element if lanes == 1 else f"vector<{lanes}x{element}>")


@per_context
def attr(text: str) -> ir.Attribute:
    return ir.Attribute.parse(text)


@per_context
def _literal(dtype: DType, lanes: int, data: bytes) -> ir.Attribute:
    """`data` is one element for all lanes, or one for each."""
    is_float = dtype.kind == "f"
    numbers = np.frombuffer(data, dtype if dtype == BOOL else f"{'u' if is_float else 'i'}{dtype.itemsize}").tolist()
    text = ", ".join(hex(n) if is_float else str(n).lower() for n in numbers)
    if lanes > 1:
        text = f"dense<[{text}]>" if len(numbers) > 1 else f"dense<{text}>"
    return ir.Attribute.parse(text if dtype == BOOL and lanes == 1 else f"{text} : {mlir_type(dtype, lanes)}")


@per_context
def _addressing(itemsize: int) -> dict[str, ir.Attribute]:
    return {
        "elem_type": ir.TypeAttr.get(parse_type(f"i{8 * itemsize}")),
        "rawConstantIndices": attr("array<i32: -2147483648>"),
    }


@per_workspace
def _functions_of(module: ir.Module) -> set[str]:
    """The names that emitters have defined or declared. Searching the module would take quadratic time."""
    return set()


class Emitter:
    """Appends one `func.func` to a module."""

    def __init__(
        self,
        module: ir.Module,
        target: CpuTarget,
        name: str,
        parameters: Sequence[tuple[DType, int]],
        private: bool = False,
        cold: bool = False,
    ) -> None:
        """Calls to a `cold` function are laid out, and given registers, as if they almost never ran."""
        self.module, self.target = module, target
        self.location = ir.Location.unknown()
        attributes = {"sym_name": ir.StringAttr.get(name)}
        if private:
            attributes |= {"sym_visibility": attr('"private"'), "llvm.linkage": attr("#llvm.linkage<internal>")}
        if cold:
            attributes["passthrough"] = attr('["cold"]')
        self._function = ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        _functions_of(module).add(name)
        self._entry = self._function.regions[0].blocks.append(*(mlir_type(*parameter) for parameter in parameters))
        self._point = ir.InsertionPoint(self._entry)
        self._constants: dict[tuple[DType, int, bytes], Val] = {}
        self._integers: dict[tuple[int, DType, int], Val] = {}
        """A quicker way to the commonest of those."""
        self.parameters = [Val(self, value, *type_) for value, type_ in zip(self._entry.arguments, parameters)]

    def finish(self, *results: Val) -> None:
        self.create("func.return", [], results)
        signature = ir.FunctionType.get([p.value.type for p in self.parameters], [r.value.type for r in results])
        self._function.attributes["function_type"] = ir.TypeAttr.get(signature)

    def create(
        self, name: str, types: Sequence[ir.Type], operands: Sequence[Val], regions: int = 0, **attributes: ir.Attribute
    ) -> ir.Operation:
        values = [operand.value for operand in operands]
        return ir.Operation.create(name, types, values, attributes, regions=regions, loc=self.location, ip=self._point)

    def op(self, name: str, dtype: DType, lanes: int, /, *operands: Val, **attributes: ir.Attribute) -> Val:
        """Any op with one result."""
        types, values = [mlir_type(dtype, lanes)], [operand.value for operand in operands]
        operation = ir.Operation.create(name, types, values, attributes, loc=self.location, ip=self._point)
        return Val(self, operation.result, dtype, lanes)

    def constant(self, value: Any, dtype: DType = INT64, lanes: int = 1) -> Val:
        """`value` in every lane, or one value a lane if it is a sequence. Integers wrap."""
        if type(value) is int and (result := self._integers.get((value, dtype, lanes))) is not None:
            return result
        array = np.asarray(value)
        if array.dtype != dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        key = dtype, lanes, array.tobytes()
        if (result := self._constants.get(key)) is None:
            outer, self._point = self._point, ir.InsertionPoint.at_block_begin(self._entry)
            result = self._constants[key] = self.op("arith.constant", dtype, lanes, value=_literal(*key))
            result.known, self._point = None if array.ndim else array[()], outer
        if type(value) is int:
            self._integers[value, dtype, lanes] = result
        return result

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the very start of the function, where an op may use nothing but parameters."""
        outer, self._point = self._point, ir.InsertionPoint.at_block_begin(self._entry)
        yield
        self._point = outer

    def splat(self, x: Val, lanes: int) -> Val:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1
        if x.known is not None:
            return self.constant(x.known, x.dtype, lanes)
        return self.op("vector.broadcast", x.dtype, lanes, x)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Val]:
        """The operands as values of one dtype and width."""
        dtype = None
        for operand in operands:
            if isinstance(operand, Val):
                assert dtype is None or operand.dtype == dtype, (dtype, operand.dtype)
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
        assert dtype is not None
        return [self.splat(x, lanes) if isinstance(x, Val) else self.constant(x, dtype, lanes) for x in operands]

    def binary(self, sign: str, left: Operand, right: Operand) -> Val:
        x, y = self.unify(left, right)
        assert x.dtype != BFLOAT16
        column = _COLUMNS[x.dtype.kind]
        if sign in _PREDICATES:
            predicate = attr(f"{_PREDICATES[sign][column]} : i64")
            return self.op("arith.cmpi" if column else "arith.cmpf", BOOL, x.lanes, x, y, predicate=predicate)
        result = self.op(f"arith.{_ARITHMETIC[sign][column]}", x.dtype, x.lanes, x, y)
        if sign == "/" and x.dtype.kind == "f" and x.lanes > 1:
            # LLVM takes a lane that is known to be 0 / 0, as padding is, for 0, and then drops the mask that hides it.
            fence = attr('"llvm.arithmetic.fence"')
            segments = {"operandSegmentSizes": attr("array<i32: 1, 0>"), "op_bundle_sizes": attr("array<i32>")}
            return self.op("llvm.call_intrinsic", x.dtype, x.lanes, result, intrin=fence, **segments)
        return result

    def select(self, condition: Val, chosen: Operand, otherwise: Operand) -> Val:
        x, y = self.unify(chosen, otherwise, lanes=condition.lanes)
        if condition.known is not None:
            return x if condition.known else y
        return self.op("arith.select", x.dtype, x.lanes, condition, x, y)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Val:
        """`x*y + z`, rounded once where the target has the instruction."""
        a, b, c = self.unify(x, y, z)
        if self.target.has_fma and a.dtype.kind == "f":
            return self.op("math.fma", a.dtype, a.lanes, a, b, c)
        return a * b + c

    def bitcast(self, x: Val, dtype: DType) -> Val:
        if mlir_type(x.dtype) == mlir_type(dtype):
            return Val(self, x.value, dtype, x.lanes)
        return self.op("arith.bitcast", dtype, x.lanes, x)

    def resize(self, x: Val, dtype: DType) -> Val:
        """Extend or truncate an integer or bool."""
        assert kind_of(x.dtype) != "f" and kind_of(dtype) in "iu"
        if x.dtype != BOOL and x.dtype.itemsize >= dtype.itemsize:
            return (
                self.op("arith.trunci", dtype, x.lanes, x)
                if x.dtype.itemsize > dtype.itemsize
                else self.bitcast(x, dtype)
            )
        return self.op("arith.extsi" if x.dtype.kind == "i" else "arith.extui", dtype, x.lanes, x)

    def shuffle(self, x: Val, y: Val, picks: Sequence[int]) -> Val:
        """Lanes of `x` followed by `y`, by position; -1 is any value."""
        mask = attr(f"array<i32: {', '.join(map(str, picks))}>")
        return self.op("llvm.shufflevector", x.dtype, len(picks), x, y, mask=mask)

    def extract(self, x: Val, lane: int | Val) -> Val:
        if x.lanes == 1:
            return x
        return self.op("llvm.extractelement", x.dtype, 1, x, self.constant(lane) if isinstance(lane, int) else lane)

    def insert(self, x: Val, element: Val, lane: int | Val) -> Val:
        if x.lanes == 1:
            return element
        position = self.constant(lane) if isinstance(lane, int) else lane
        return self.op("llvm.insertelement", x.dtype, x.lanes, x, element, position)

    def any(self, mask: Val) -> Val:
        return mask if mask.lanes == 1 else self.op("llvm.intr.vector.reduce.or", BOOL, 1, mask)

    def loop(
        self,
        start: int | Val,
        stop: int | Val,
        step: int | Val,
        carried: Sequence[Val],
        body: Callable[..., Sequence[Val] | None],
    ) -> list[Val]:
        """An `scf.for`. `body(counter, *carried)` returns the next carried values."""
        bounds = [self.constant(bound) if isinstance(bound, int) else bound for bound in (start, stop, step)]
        types = [value.value.type for value in carried]
        operation = self.create("scf.for", types, [*bounds, *carried], regions=1)
        self._fill(operation.regions[0], [bounds[0], *carried], body)
        return self._like(operation.results, carried)

    def long_loop(
        self, stop: int | Val, step: int, carried: Sequence[Val], body: Callable[..., Sequence[Val]]
    ) -> list[Val]:
        """A `loop` from 0 whose values have the first claim on registers.

        LLVM takes every loop to have a few dozen turns, and so would serve a more deeply nested one first.
        """
        state = [self.constant(0), *carried]
        types = [value.value.type for value in state]
        operation = self.create("scf.execute_region", types[1:], [], regions=1)
        entry, test, turn, done = (operation.regions[0].blocks.append(*taken) for taken in ([], types, [], []))
        outer, (counter, *now) = self._point, self._like(test.arguments, state)

        def jump(name: str, operands: Sequence[Val], *to: ir.Block, **attributes: ir.Attribute) -> None:
            values = [operand.value for operand in operands]
            ir.Operation.create(name, [], values, attributes, list(to), loc=self.location, ip=self._point)

        self._point = ir.InsertionPoint(entry)
        jump("cf.br", state, test)
        self._point = ir.InsertionPoint(test)
        weights, groups = attr("array<i32: 4096, 1>"), attr("array<i32: 1, 0, 0>")
        jump("cf.cond_br", [counter < stop], turn, done, branch_weights=weights, operandSegmentSizes=groups)
        self._point = ir.InsertionPoint(turn)
        after = body(counter, *now)
        jump("cf.br", [counter + step, *after], test)
        self._point = ir.InsertionPoint(done)
        self.create("scf.yield", [], now)
        self._point = outer
        return self._like(operation.results, carried)

    def repeat(self, carried: Sequence[Val], test: Callable[..., Val], body: Callable[..., Sequence[Val]]) -> list[Val]:
        """An `scf.while`: `carried = body(*carried)` for as long as the scalar `test(*carried)` holds."""
        operation = self.create("scf.while", [value.value.type for value in carried], carried, regions=2)
        self._fill(operation.regions[0], carried, lambda *now: [test(*now), *now], "scf.condition")
        self._fill(operation.regions[1], carried, body)
        return self._like(operation.results, carried)

    def branch(
        self,
        condition: Val,
        then: Callable[[], Sequence[Val] | None],
        otherwise: Callable[[], Sequence[Val] | None] = lambda: (),
        like: Sequence[Val] = (),
    ) -> list[Val]:
        """An `scf.if` on a scalar. Both arms return values with the types of `like`."""
        if condition.known is not None:
            return list((then() if condition.known else otherwise()) or ())
        operation = self.create("scf.if", [value.value.type for value in like], [condition], regions=2)
        self._fill(operation.regions[0], [], then)
        self._fill(operation.regions[1], [], otherwise)
        return self._like(operation.results, like)

    def call(self, name: str, arguments: Sequence[Val], results: Sequence[tuple[DType, int]] = ()) -> list[Val]:
        """Call a function of this module, or declare and call one that the runtime provides."""
        types = [mlir_type(*result) for result in results]
        if not self.defines(name):
            self.declare(name, ir.FunctionType.get([argument.value.type for argument in arguments], types))
        operation = self.create("func.call", types, arguments, callee=ir.FlatSymbolRefAttr.get(name))
        return [Val(self, value, *result) for value, result in zip(operation.results, results)]

    def declare(self, name: str, signature: ir.Type) -> None:
        """A function that is linked in from elsewhere."""
        _functions_of(self.module).add(name)
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": attr('"private"'),
            "function_type": ir.TypeAttr.get(signature),
        }
        ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint.at_block_begin(self.module.body)
        )

    def defines(self, name: str) -> bool:
        return name in _functions_of(self.module)

    def address(self, pointer: Val, offset: int | Val, dtype: DType) -> Val:
        """`pointer + offset`, in elements. A vector of offsets gives a vector of pointers."""
        if isinstance(offset, int):
            if offset == 0:
                return pointer
            offset = self.constant(offset)
        return self.op("llvm.getelementptr", POINTER, offset.lanes, pointer, offset, **_addressing(dtype.itemsize))

    def load(self, pointer: Val, dtype: DType, lanes: int = 1) -> Val:
        """No alignment is assumed."""
        return self.op("llvm.load", dtype, lanes, pointer, alignment=attr("1 : i64"))

    def store(self, pointer: Val, value: Val) -> None:
        self.create("llvm.store", [], [value, pointer], alignment=attr("1 : i64"))

    def stack(self, size: int) -> Val:
        """`size` bytes of the function's frame, on a cache line."""
        with self.at_entry():
            count = self.op("arith.constant", INT64, 1, value=attr(f"{size} : i64"))
            element = ir.TypeAttr.get(parse_type("i8"))
            return self.op("llvm.alloca", POINTER, 1, count, elem_type=element, alignment=attr("64 : i64"))

    def _fill(
        self, region: ir.Region, like: Sequence[Val], body: Callable[..., Any], terminator: str = "scf.yield"
    ) -> None:
        block = region.blocks.append(*(value.value.type for value in like))
        outer, self._point = self._point, ir.InsertionPoint(block)
        self.create(terminator, [], body(*self._like(block.arguments, like)) or ())
        self._point = outer

    def _like(self, values: Sequence[ir.Value], like: Sequence[Val]) -> list[Val]:
        return [Val(self, value, model.dtype, model.lanes) for value, model in zip(values, like)]
