"""Each program's entry, `i64 NAME(ptr buffers, ptr symbols, ptr detail)`, which does what the JIT's launcher does.

`buffers` points to the arguments of `main` and then its new results, and `symbols` to an i64 for each symbol. It
returns 0, a negative status, or 1 + the number of a failed check, whose detail it stores unless `detail` is null.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from llvmlite import ir

from fusile.backends.cpu.footprint import Footprint
from fusile.backends.cpu.launcher import Signature
from fusile.backends.operands import INT64_MAX
from fusile.dialects.sizes import Call, Size, symbol, terms_of, total
from fusile.dialects.types import MOST_BYTES

NO_MEMORY, UNSUPPORTED_CPU = -1, -3

_WORD, _POINTER = ir.IntType(64), ir.PointerType()
_ENTRY = ir.FunctionType(_WORD, [_POINTER] * 3)


def plan_name(program: str) -> str:
    """Every plan is called `main`, so they are renamed, to what is no name in C."""
    return f"{program}.plan"


def source(programs: Mapping[str, tuple[Signature, Footprint]]) -> str:
    module = ir.Module()
    run = ir.Function(module, ir.FunctionType(_WORD, [*[_POINTER] * 4, _WORD]), "fusile_run")
    for name, (signature, footprint) in programs.items():
        plan, entry = ir.Function(module, _ENTRY, plan_name(name)), ir.Function(module, _ENTRY, name)
        builder = ir.IRBuilder(entry.append_basic_block())
        builder.ret(builder.call(run, [plan, *entry.args, _bytes_taken(builder, entry.args[1], signature, footprint)]))
    return str(module)


def _bytes_taken(builder: ir.IRBuilder, table: ir.Value, signature: Signature, footprint: Footprint) -> ir.Value:
    """What a call takes at least, or more than any machine has if one of its sizes would overflow."""
    sizes = CheckedSizes(builder, table, signature.symbols)
    results = total(result.size * result.dtype.itemsize for result in signature.results)
    for size in (footprint.values, results, footprint.arena, *sorted((size for size, _ in footprint.scratch), key=str)):
        sizes.refuse_if(builder.icmp_signed(">", sizes.value(size), _WORD(MOST_BYTES)))
    arena = sizes.value(footprint.arena)
    return builder.select(sizes.is_refused, _WORD(INT64_MAX), arena)


class CheckedSizes:
    """Evaluates sizes, and notes whether any step overflowed."""

    def __init__(self, builder: ir.IRBuilder, table: ir.Value, symbols: Sequence[str]) -> None:
        self._builder, self.is_refused = builder, ir.IntType(1)(False)
        self._atoms: dict[str, ir.Value] = {}
        for number, name in enumerate(symbols):
            self._atoms[name] = builder.load(builder.gep(table, [_WORD(number)], source_etype=_WORD), typ=_WORD)
            self.refuse_if(builder.icmp_signed("<", self.value(symbol(name)), _WORD(0)))

    def refuse_if(self, truth: ir.Value) -> None:
        self.is_refused = self._builder.or_(self.is_refused, truth)

    def value(self, size: Size) -> ir.Value:
        terms = []
        for atoms, coefficient in terms_of(size):
            factors = [*map(self._atom, atoms), _WORD(max(-INT64_MAX, min(coefficient, INT64_MAX)))]
            terms.append(functools.reduce(lambda a, b: self._checked(self._builder.smul_with_overflow(a, b)), factors))
        return functools.reduce(lambda a, b: self._checked(self._builder.sadd_with_overflow(a, b)), terms)

    def _checked(self, pair: ir.Value) -> ir.Value:
        self.refuse_if(self._builder.extract_value(pair, 1))
        return self._builder.extract_value(pair, 0)

    def _atom(self, atom: str) -> ir.Value:
        if isinstance(atom, Call) and atom not in self._atoms:
            builder, left, right = self._builder, self.value(atom.left), self.value(atom.right)
            if atom.function == "//":
                # For a positive divisor, floor(a/b) is ~(~a/b) when a is negative.
                sign, divisor = builder.ashr(left, _WORD(63)), self._extreme(">", right, _WORD(1))
                self._atoms[atom] = builder.xor(builder.sdiv(builder.xor(left, sign), divisor), sign)
            else:
                self._atoms[atom] = self._extreme("<" if atom.function == "min" else ">", left, right)
        return self._atoms[atom]

    def _extreme(self, order: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._builder.select(self._builder.icmp_signed(order, a, b), a, b)
