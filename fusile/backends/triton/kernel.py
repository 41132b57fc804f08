"""Prints one kernel of the tile dialect as a Triton function, a statement for an op.

A tensor has just the axes that its value varies along, and gains the others by a subscript where it is used.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from mlir import ir

from fusile.backends.triton import elementwise
from fusile.backends.triton.elementwise import Term
from fusile.backends.triton.indices import Speller
from fusile.backends.triton.library import RESERVED
from fusile.backends.triton.runtime.plan import INDEX
from fusile.backends.triton.survey import Survey
from fusile.dialects import reading
from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.reading import Function, Op, type_of
from fusile.dialects.sizes import Size, product, symbols_of
from fusile.dialects.types import BOOL, FLOAT32, INT64, kind_of

_ATOMICS = {"maximum": "max", "minimum": "min", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_BYTE = np.dtype(np.int8)
_BUILTINS = ("float", "range", "pid", INDEX)


class _Variable(NamedTuple):
    text: str
    axes: tuple[str, ...]
    mask: str | None = None
    """Which lanes of a range are on, unless all always are."""


class KernelPrinter:
    def __init__(self, kernel: Function, survey: Survey, is_in_place: bool, tf32: bool) -> None:
        """`is_in_place` says that some launch passes the same memory to be read and to be written."""
        self._kernel, self._survey, self._tf32 = kernel, survey, tf32
        self._reread = survey.loaded.intersection(survey.stored, kernel.arguments)
        self._orders_stores, self._has_loaded = is_in_place or bool(self._reread), False
        reach = survey.reach
        self._index = INDEX if not isinstance(reach, int) else "tl.int64" if reach >= 2**31 else None
        """The type that offsets are widened to."""
        self._lines: list[str] = []
        self.locations: list[ir.Location] = []
        """Of each row of the function's body."""
        self._location = ir.Location.unknown()
        self._indent = 1
        self._taken = {*RESERVED, *_BUILTINS, *survey.tuned}
        self._names = {name: name for name in survey.tuned}
        self._names |= {name: self._claim(name if name[0].isalpha() else f"size{name}") for name in survey.symbols}
        self._variables: dict[str, _Variable] = {}
        self._texts: dict[ir.Value, str] = {}
        self._known: dict[ir.Value, np.generic] = {}
        self._zero_filled: set[ir.Value] = set()
        self._counts: dict[str, itertools.count[int]] = {}

    def text(self) -> str:
        survey, buffers = self._survey, self._kernel.arguments
        for buffer in buffers:
            self._texts[buffer] = self._numbered("out" if buffer in survey.stored else "in")
        for op in survey.scratch:
            self._texts[op.result] = self._numbered("scratch")
        parameters = [*self._texts.values(), *(self._names[name] for name in survey.symbols)]
        parameters += [f"{name}: tl.constexpr" for name in survey.tuned + [INDEX] * (self._index == INDEX)]
        self._programs = self._split_program_id()
        self._block(self._kernel.body)
        return "\n".join(["@triton.jit", f"def {self._kernel.name}({', '.join(parameters)}):", *self._lines]) + "\n"

    def _split_program_id(self) -> list[str]:
        """The launch has one axis, since a second could not be longer than 65,535."""
        grid, spell = self._survey.grid, self._speller(())
        if not grid:
            return []
        self._line(f"pid = {self._widened('tl.program_id(0)')}")
        if len(grid) == 1:
            return ["pid"]
        counts = [self._assign(self._numbered("count"), spell.count(count)) for count in grid[1:]]
        programs = []
        for axis in range(len(grid)):
            text = " // ".join(["pid", *counts[axis:]]) + (f" % {counts[axis - 1]}" if axis else "")
            programs.append(self._assign(self._numbered("pid"), text))
        if self._survey.group > 1:
            pair = ", ".join(programs[-2:])
            rows = counts[-2] if len(grid) > 2 else spell.count(grid[0])
            self._line(f"{pair} = tl.swizzle2d({pair}, {rows}, {counts[-1]}, {self._survey.group})")
        return programs

    def _block(self, operations: Iterable[ir.OpView]) -> None:
        for operation in operations:
            self._location = operation.location
            if operation.operation.name == "scf.for":
                self._loop(operation)
                continue
            op = reading.read(operation)
            text = self._elementwise(op) if op.name in ELEMENTWISE else getattr(self, f"_print_{op.name}")(op)
            if text is not None:
                self._texts[op.result] = text if text.isidentifier() else self._assign(self._numbered("v"), text)

    def _loop(self, operation: ir.OpView) -> None:
        body = operation.regions[0].blocks[0]
        (counter, *current), (*ops, end) = body.arguments, body.operations
        start, stop, step = (self._texts[bound] for bound in list(operation.operands)[:3])
        for value, result, initial in zip(current, operation.results, list(operation.operands)[3:]):
            self._texts[value] = self._texts[result] = self._assign(self._numbered("total"), self._tensor(initial))
        outer = set(self._taken), dict(self._variables)
        loop = reading.read(ops[0]).attributes
        self._texts[counter] = self._claim(loop["name"] + "_start" * (loop["block"] > 1))
        if self._index:  # The counter takes the type of the bounds.
            start, stop = (f"tl.cast({bound}, {self._index})" if bound.isdigit() else bound for bound in (start, stop))
        self._line(f"for {self._texts[counter]} in range({start}, {stop}{f', {step}' * (step != '1')}):")
        self._indent += 1
        self._block(ops)
        changed = [(self._texts[old], self._tensor(new)) for old, new in zip(current, end.operands) if old != new]
        if changed:
            self._line(" = ".join(", ".join(side) for side in zip(*changed)))
        self._indent -= 1
        self._taken, self._variables = outer

    def _print_program_id(self, op: Op) -> None:
        self._variables[op.attributes["name"]] = _Variable(self._programs[op.attributes["axis"]], ())

    def _print_scalar(self, op: Op) -> None:
        self._texts[op.result] = self._speller(()).size(op.attributes["value"])

    def _print_range(self, op: Op) -> None:
        name, extent, start = op.attributes["name"], op.attributes["extent"], self._texts[op.operands[0]]
        if op.attributes["block"] == 1:
            self._variables[name] = _Variable(
                start if start.isidentifier() else self._assign(self._claim(name), start), ()
            )
            return
        spell, text, mask = self._speller(()), self._claim(name), None
        lanes = self._widened(f"tl.arange(0, {spell.size(self._survey.blocks[name])})")
        self._assign(text, lanes if start == "0" else f"{start} + {lanes}")
        if extent % self._survey.largest[name] != 0:
            mask = self._assign(self._claim(f"{text}_mask"), f"{text} < {spell.size(extent)}")
        self._variables[name] = _Variable(text, (name,), mask)

    def _print_bind(self, op: Op) -> None:
        value, name = self._tensor(op.operands[0]), op.attributes["name"]
        text = self._assign(self._claim(name), f"{value}.to({self._index or 'tl.int32'})")
        self._variables[name] = _Variable(text, self._axes(op.operands[0]))

    def _print_let(self, op: Op) -> None:
        name, value = op.attributes["name"], self._tensor(op.operands[0])
        self._names[name] = self._assign(self._claim(name), f"{value}.to({self._index or 'tl.int32'})")

    def _print_constant(self, op: Op) -> None:
        if axes := self._axes(op.result):
            self._texts[op.result] = elementwise.filled(op.attributes["value"], self._shape(axes))
        else:
            self._known[op.result] = op.attributes["value"]

    def _print_index(self, op: Op) -> str | None:
        if isinstance(value := op.attributes["value"], int):
            self._known[op.result] = INT64.type(value)
            return None
        return f"tl.cast({self._speller(self._axes(op.result)).size(value)}, tl.int64)"

    def _print_live(self, op: Op) -> str:
        axes = self._axes(op.result)
        return self._mask(axes, (), axes) or elementwise.filled(np.True_, self._shape(axes))

    def _print_inside(self, op: Op) -> str | None:
        return self._mask(self._axes(op.result), op.attributes["guards"], ())

    def _print_load(self, op: Op) -> str:
        if op.operands[0] in self._reread:
            self._line("tl.debug_barrier()")  # Another thread may have stored this on the last trip.
        self._has_loaded = True
        pointer, mask, _ = self._access(op, op.operands[1:])
        if mask and op.result in self._survey.multiplied:
            # Zeros from the load itself, and not from a select, let it go straight to shared memory.
            self._zero_filled.add(op.result)
            mask += ", other=0"
        return f"tl.load({pointer}{mask})" + " != 0" * (op.type.dtype == BOOL)

    def _print_store(self, op: Op, function: str = "store", options: str = "") -> None:
        if self._orders_stores and self._has_loaded:
            self._line("tl.debug_barrier()")  # Another thread may have yet to load what this overwrites.
            self._has_loaded = False
        pointer, mask, axes = self._access(op, op.operands[2:])
        term = self._term(op.operands[1], axes)
        value = elementwise.cast(term, _BYTE if term.dtype == BOOL else term.dtype)
        self._line(f"tl.{function}({pointer}, {value}{mask}{options})")

    def _print_atomic(self, op: Op) -> None:
        combine = op.attributes["combine"]
        self._print_store(op, f"atomic_{_ATOMICS.get(combine, combine)}", ', sem="relaxed"')

    def _print_cast(self, op: Op) -> str:
        return elementwise.cast(self._term(op.operands[0]), op.type.dtype)

    def _print_bitcast(self, op: Op) -> str:
        return elementwise.bitcast(self._term(op.operands[0]), op.type.dtype)

    def _print_decay(self, op: Op) -> str:
        return elementwise.decay(self._term(op.operands[0]))

    def _elementwise(self, op: Op) -> str:
        axes = self._axes(op.result)
        return elementwise.apply(op.name, *(self._term(operand, axes) for operand in op.operands))

    _print_multiply_add = _elementwise

    def _print_reduce(self, op: Op) -> str:
        (x,), spell = op.operands, elementwise.reduce if op.name == "reduce" else elementwise.scan
        return spell(op.attributes["combine"], self._term(x), self._axes(x).index(op.attributes["axis"]))

    _print_scan = _print_reduce

    def _print_dot(self, op: Op) -> str:
        (m, n), k = self._axes(op.result), op.attributes["axis"]
        arguments = []
        for operand, axes in zip(op.operands, ((m, k), (k, n))):
            term = self._term(operand, axes)
            text = self._spread(term.text, self._axes(operand), axes)
            if (mask := self._mask(axes, (), [k])) and not (operand in self._zero_filled and text == term.text):
                zero = Term("", term.dtype, term.dtype.type(0))
                text = elementwise.apply("where", Term(mask, BOOL), Term(text, term.dtype), zero)
            arguments.append(text if text.isidentifier() else self._assign(self._numbered("v"), text))
        arguments.append(self._tensor(op.operands[2]))
        if kind_of(dtype := type_of(op.operands[0]).dtype) == "f" and dtype.itemsize > 2:
            arguments.append(f'input_precision="{"tf32" if self._tf32 and dtype == FLOAT32 else "ieee"}"')
        if op.type.dtype != FLOAT32:
            arguments.append(f"out_dtype={elementwise.triton_type(op.type.dtype)}")
        return f"tl.dot({', '.join(arguments)})"

    def _print_scratch(self, op: Op) -> None:
        if self._survey.grid:
            self._line(f"{self._texts[op.result]} += pid * {self._speller(()).factor(op.attributes['length'])}")

    def _print_argsort(self, op: Op) -> None:
        keys, order = (self._texts[operand] for operand in op.operands)
        spell, block = self._speller(()), product(self._survey.blocks.values())
        self._line(f"argsort({keys}, {order}, {spell.size(op.attributes['length'])}, {spell.size(block)})")

    def _access(self, op: Op, variables: Sequence[ir.Value]) -> tuple[str, str, tuple[str, ...]]:
        """The pointers, the `mask=` argument if there is need of one, and their axes."""
        offset, axes = op.attributes["offset"], self._axes(*variables)
        pointer = self._texts[op.operands[0]] + (f" + {self._speller(axes).factor(offset)}" if offset else "")
        moving = [axis for name in symbols_of(offset) if name in self._variables for axis in self._variables[name].axes]
        mask = self._mask(axes, op.attributes["guards"], axes)
        return self._spread(pointer, moving, axes), f", mask={mask}" if mask else "", axes

    def _mask(self, axes: Sequence[str], guards: Sequence[Size], ranges: Iterable[str]) -> str | None:
        """Where the lanes of `ranges` are on, and no guard is negative."""
        parts = [mask + _subscript([name], axes) for name in ranges if (mask := self._variables[name].mask)]
        tests = list(map(self._speller(axes).guard, guards))
        return " & ".join(parts + [f"({test})" if len(parts + tests) > 1 else test for test in tests]) or None

    def _speller(self, axes: Sequence[str]) -> Speller:
        names, depths = dict(self._names), {}
        for name, (text, own, _) in self._variables.items():
            names[name] = text + _subscript(own, axes)
            depths[name] = 1 + max((1 + self._survey.axes.index(axis) for axis in own), default=0)
        return Speller(names, depths, self._survey.extents, frozenset(self._survey.tuned))

    def _axes(self, *values: ir.Value) -> tuple[str, ...]:
        names = {name for value in values for name, _ in type_of(value).axes}
        return tuple(name for name in self._survey.axes if name in names)

    def _shape(self, axes: Iterable[str]) -> str:
        return f"[{', '.join(str(self._survey.blocks[name]) for name in axes)}]"

    def _spread(self, text: str, own: Iterable[str], axes: Sequence[str]) -> str:
        return text if set(own) == set(axes) else f"tl.broadcast_to({text}, {self._shape(axes)})"

    def _term(self, value: ir.Value, axes: Sequence[str] = ()) -> Term:
        if value in self._known:
            return Term("", type_of(value).dtype, self._known[value])
        return Term(self._texts[value] + _subscript(self._axes(value), axes), type_of(value).dtype)

    def _tensor(self, value: ir.Value) -> str:
        return elementwise.filled(self._known[value], "[]") if value in self._known else self._texts[value]

    def _widened(self, text: str) -> str:
        return f"{text}.to({self._index})" if self._index else text

    def _claim(self, name: str) -> str:
        """A name that nothing in scope has. Assigning to an outer name in a loop would make it a carried value."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _numbered(self, stem: str) -> str:
        return self._claim(f"{stem}{next(self._counts.setdefault(stem, itertools.count()))}")

    def _assign(self, name: str, text: str) -> str:
        self._line(f"{name} = {text}")
        return name

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)
        self.locations.append(self._location)


def _subscript(own: Sequence[str], axes: Sequence[str]) -> str:
    """What gives a tensor with the axes `own` a place for each of `axes`. A scalar needs none."""
    if not own or len(own) >= len(axes):
        return ""
    return f"[{', '.join(':' if name in own else 'None' for name in axes)}]"
