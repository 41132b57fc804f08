"""The functions that a header declares, in LLVM IR. They check a call, lay out its memory, and run the program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from llvmlite import ir

from fusile.backends.cpu import standalone
from fusile.backends.cpu.standalone.entries import CheckedSizes
from fusile.backends.operands import out_of_memory
from fusile.dialects.sizes import Size
from fusile.dialects.types import MOST_BYTES
from fusile.errors import TraceError
from fusile.frontend.outline import Memory, Number
from fusile.passes.target import CACHE_LINE
from fusile.tools.exporting.delivery import Copy, Delivery, Place, Temporary
from fusile.tools.exporting.emitting import BYTE, DOUBLE, INT, NULL, POINTER, VOID, WORD, Function, Module
from fusile.tools.exporting.failures import DETAIL, Failure, literal
from fusile.tools.exporting.interface import MEANINGS, Parameter, Role, Status, Symbols, bytes_of, deciding
from fusile.tools.exporting.names import parameter_names
from fusile.tools.exporting.operands import Operands

PROGRAM, OPERANDS = "export.program", "export.operands"
_PREPARE = "export.prepare"

_BY_VALUE = {"b": BYTE, "i": WORD, "f": DOUBLE}
_NULL_POINTER = Failure(Status.NULL_POINTER, ValueError, "`%s` is null.")
_NEGATIVE = Failure(Status.BAD_SIZE, ValueError, "The size %s is %lld, which is negative.")
_TOO_LARGE = Failure(Status.BAD_SIZE, ValueError, "The sizes are so large that an array's bytes overflow.")
_OVERLAP = Failure(Status.OVERLAP, ValueError, "`%s`, which is written, overlaps `%s`.", "pass a copy of one of them.")


class Entry:
    """`parameters` are the delivery's and then the sizes. `checks` has a failure for each sign of each detail."""

    def __init__(
        self,
        name: str,
        parameters: list[Parameter],
        operands: Operands,
        delivery: Delivery,
        numbers: Mapping[Number, int],
        checks: Sequence[tuple[Failure, Failure]],
        instruction_set: str,
    ) -> None:
        self.module = Module()
        self._symbols, self._parameters, self._names = Symbols(name), parameters, parameter_names(parameters)
        self._operands, self._delivery, self._numbers = operands, delivery, numbers
        self._signature, self._checks, self._instruction_set = operands.signature, checks, instruction_set
        self.exports: list[str] = []
        self._define_prepare()
        self._define_packed()
        self._define_call()
        for position, parameter in enumerate(parameters):
            if parameter.role is Role.OUTPUT:
                self._define_count(position)
        self._define_message()
        self._define_for_loader()

    def _public(self, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> Function:
        self.exports.append(name)
        return Function(self.module, name, result, parameters)

    def _positions(self, *roles: Role) -> list[int]:
        return [position for position, parameter in enumerate(self._parameters) if parameter.role in roles]

    def _define_prepare(self) -> None:
        """`(parameters, buffers, symbols, scratch)`: check the sizes, the inputs and what the trace assumed."""
        f = Function(self.module, _PREPARE, INT, [POINTER] * 4)
        given, *found = f.arguments
        values = []
        for position in self._positions(Role.SIZE):
            pointer, name = f.get(given, position, POINTER), self.module.text(self._names[position])
            f.fail_if(f.not_(f.is_set(pointer)), _NULL_POINTER, name)
            values.append(f.get(pointer, 0))
            f.fail_if(f.icmp_signed("<", values[-1], WORD(0)), _NEGATIVE, name, values[-1])
        table = f.table(values)
        sizes = CheckedSizes(f, table, self._operands.sizes)
        self._check_buffers(f, given, sizes, self._positions(Role.INPUT, Role.INOUT, Role.NUMBER))
        outcome = f.run(OPERANDS, WORD, table, given, *found)
        for number, (message, kind) in enumerate(self._operands.assumptions, 1):
            fix = "export one more program, for such values."
            f.fail_if(f.is_equal(outcome, number), Failure(Status.BROKEN_ASSUMPTION, kind, literal(message), fix))
        f.ret(INT(0))

    def _prepared(self, f: Function, given: ir.Value, refuse: Callable[[ir.Value], object]) -> list[ir.Value]:
        """The launch's buffers and symbols, and the memory of the numbers that are computed for it."""
        signature = self._signature
        counts = len(signature.arguments) + len(signature.results), len(signature.symbols)
        found = [f.room(words) for words in (*counts, self._operands.scratch_bytes // 8)]
        status = f.run(_PREPARE, INT, given, *found)
        with f.if_then(f.is_set(status), likely=False):
            refuse(status)
        return found

    def _check_buffers(self, f: Function, given: ir.Value, sizes: CheckedSizes, positions: list[int]) -> ir.Value:
        """Refuse one that is too large or null. It gives their table, as `buffers.ll` describes it."""
        rows: list[ir.Value] = []
        for position in positions:
            parameter, name = self._parameters[position], self.module.text(self._names[position])
            count = _bounded(f, sizes, bytes_of(parameter.type))
            rows += f.get(given, position, POINTER), count, WORD(int(parameter.is_written)), name
        f.fail_if(sizes.is_refused, _TOO_LARGE)
        table = f.table(rows)
        null = f.run("export.find_null", POINTER, table, WORD(len(positions)))
        f.fail_if(f.is_set(null), _NULL_POINTER, null)
        return table

    def _define_packed(self) -> None:
        f = self._public(self._symbols.packed, INT, [POINTER])
        (given,), delivery, signature = f.arguments, self._delivery, self._signature
        cause = f"This CPU lacks {literal(self._instruction_set)}, which the function was compiled for."
        unsuitable = Failure(Status.UNSUITABLE_CPU, None, cause, "export it with an instruction set that this CPU has.")
        f.fail_if(f.is_set(f.run("fusile_start", WORD)), unsuitable)
        if self._parameters:
            f.fail_if(f.not_(f.is_set(given)), _NULL_POINTER, self.module.text("parameters"))
        buffers, symbols, scratch = self._prepared(f, given, f.ret)
        sizes = CheckedSizes(f, symbols, signature.symbols)

        starts = [WORD(0)]
        for size in delivery.temporaries:
            lines = f.and_(f.add(_bounded(f, sizes, size), WORD(CACHE_LINE - 1)), WORD(-CACHE_LINE))
            starts.append(f.add(starts[-1], lines))
            sizes.refuse_if(f.icmp_unsigned(">", starts[-1], WORD(MOST_BYTES)))
        positions = self._positions(Role.INPUT, Role.INOUT, Role.OUTPUT)
        table = self._check_buffers(f, given, sizes, positions)
        pair = f.run("export.find_overlap", ir.LiteralStructType([POINTER] * 2), table, WORD(len(positions)))
        written, other = f.extract_value(pair, 0), f.extract_value(pair, 1)
        f.fail_if(f.is_set(written), _OVERLAP, written, other)

        arena = f.run("fusile_acquire", POINTER, starts[-1]) if delivery.temporaries else NULL
        if delivery.temporaries:
            f.fail_if(f.not_(f.is_set(arena)), _no_memory())

        def slot(memory: Memory) -> int:
            return memory.number + len(signature.arguments) * (not memory.is_argument)

        def address(place: Place) -> ir.Value:
            match place:
                case int():
                    return f.get(given, place, POINTER)
                case Temporary():
                    return f.moved(arena, starts[place.number])
                case Memory():
                    return f.get(buffers, slot(place), POINTER)
                case Number():
                    return f.moved(scratch, self._numbers[place])
            return self.module.constant(place)

        for memory, home in delivery.homes.items():
            f.put(buffers, slot(memory), address(home))
        for copy in delivery.before:
            _copy(f, copy, address, sizes.value)
        detail = f.table([WORD(0)])
        outcome = f.run(PROGRAM, WORD, buffers, symbols, detail)
        # Sizes that are first evaluated in this branch are not used after it.
        with f.if_then(f.is_equal(outcome, 0), likely=True):
            for copy in delivery.after:
                _copy(f, copy, address, sizes.value)
        f.run("fusile_release", VOID, arena)
        self._report(f, outcome, f.get(detail, 0), symbols)

    def _report(self, f: Function, outcome: ir.Value, detail: ir.Value, symbols: ir.Value) -> None:
        f.fail_if(f.is_equal(outcome, standalone.NO_MEMORY), _no_memory())
        is_negative = f.icmp_signed("<", detail, WORD(0))
        places = {symbol: place for place, symbol in enumerate(self._signature.symbols)}
        for number, (positive, negative) in enumerate(self._checks, 1):
            is_this = f.is_equal(outcome, number)
            for failure, condition in {negative: f.and_(is_this, is_negative), positive: is_this}.items():
                values = [detail if name == DETAIL else f.get(symbols, places[name]) for name in failure.values]
                f.fail_if(condition, failure, *values)
        f.ret(INT(0))

    def _packing(self, name: str, result: ir.Type, positions: Sequence[int]) -> tuple[Function, ir.Value]:
        """A function of these parameters, and the table of all. Any other points to memory that nothing reads."""
        parameters = [self._parameters[position] for position in positions]
        f = self._public(name, result, [POINTER if p.is_buffer else _BY_VALUE[p.type.dtype.kind] for p in parameters])
        given = {
            position: argument if parameter.is_buffer else f.table([argument])
            for position, parameter, argument in zip(positions, parameters, f.arguments)
        }
        unread = self.module.constant(b"\0")
        return f, f.table([given.get(position, unread) for position in range(len(self._parameters))])

    def _define_call(self) -> None:
        f, given = self._packing(self._symbols.call, INT, range(len(self._parameters)))
        f.ret(f.run(self._symbols.packed, INT, given))

    def _define_count(self, position: int) -> None:
        name, positions = self._symbols.count(self._names[position]), deciding(self._parameters)
        if positions == self._positions(Role.SIZE):
            f = self._public(name, WORD, [WORD] * len(positions))
            sizes = CheckedSizes(f, f.table(f.arguments), self._operands.sizes)
        else:
            f, given = self._packing(name, WORD, positions)
            _, symbols, _ = self._prepared(f, given, lambda _: f.ret(WORD(-1)))
            sizes = CheckedSizes(f, symbols, self._signature.symbols)
        type_ = self._parameters[position].type
        _bounded(f, sizes, bytes_of(type_))
        count = sizes.value(type_.size)
        f.ret(f.select(sizes.is_refused, WORD(-1), count))

    def _define_message(self) -> None:
        f = self._public(self._symbols.message, POINTER, [INT])
        (status,), general = f.arguments, self.module.text("no exported function returns this status")
        for known, meaning in MEANINGS.items():
            general = f.select(f.is_equal(status, known.value), self.module.text(meaning), general)
        f.ret(f.run("export.message", POINTER, status, general))

    def _define_for_loader(self) -> None:
        f = self._public(self._symbols.sizes, INT, [POINTER] * 2)
        given, wanted = f.arguments
        _, symbols, _ = self._prepared(f, given, f.ret)
        for number in range(len(self._signature.symbols)):
            f.put(wanted, number, f.get(symbols, number))
        f.ret(INT(0))
        f = self._public(self._symbols.failure, INT, [])
        f.ret(f.run("export.failure_number", INT))
        f = self._public(self._symbols.acquire, POINTER, [WORD])
        f.run("fusile_start", WORD)
        f.ret(f.run("fusile_acquire", POINTER, *f.arguments))
        f = self._public(self._symbols.release, VOID, [POINTER])
        f.run("fusile_release", VOID, *f.arguments)
        f.ret_void()


def _bounded(f: Function, sizes: CheckedSizes, count: Size) -> ir.Value:
    value = sizes.value(count)
    sizes.refuse_if(f.icmp_unsigned(">", value, WORD(MOST_BYTES)))
    return value


def _no_memory() -> Failure:
    error = out_of_memory()
    assert isinstance(error, TraceError)
    return Failure(Status.NO_MEMORY, error.kind, error.cause, error.fix)


def _copy(f: Function, copy: Copy, address: Callable[[Place], ir.Value], value: Callable[[Size], ir.Value]) -> None:
    """The inner axes that are dense on both sides are one run of bytes."""
    axes = [axis for axis in zip(copy.type.shape, copy.target_strides, copy.source_strides) if axis[0] != 1]
    run: Size = copy.type.dtype.itemsize
    while axes and axes[-1][1] == axes[-1][2] == run:
        run = run * axes.pop()[0]
    table = f.table([value(size) for axis in axes for size in axis])
    source, run_bytes = f.moved(address(copy.source), value(copy.offset)), value(run)
    with f.if_then(f.is_set(value(copy.type.size))):
        f.run("export.copy", VOID, address(copy.target), source, table, WORD(len(axes)), run_bytes)
