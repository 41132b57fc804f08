"""How an export's LLVM IR is written: a module with its constants and its table of failures, and a function in it."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from fusile.tools.exporting.failures import Failure, literal

INT, WORD, POINTER, VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()
TRUTH, BYTE, FLOAT, DOUBLE = ir.IntType(1), ir.IntType(8), ir.FloatType(), ir.DoubleType()
NULL = POINTER(None)


class Module:
    def __init__(self) -> None:
        self.ir = ir.Module()
        self.failures: dict[Failure, int] = {}
        """The number of each."""
        self._constants: dict[bytes, ir.GlobalVariable] = {}

    def constant(self, content: bytes) -> ir.Value:
        if content not in self._constants:
            value = ir.ArrayType(BYTE, len(content))(bytearray(content))
            made = self._constants[content] = ir.GlobalVariable(self.ir, value.type, f"constant.{len(self._constants)}")
            made.initializer, made.global_constant, made.linkage, made.type = value, True, "private", POINTER
        return self._constants[content]

    def text(self, text: str) -> ir.Value:
        return self.constant(text.encode(errors="backslashreplace") + b"\0")

    def data(self, name: str) -> ir.Value:
        """A constant that another part of the object file defines."""
        made = ir.GlobalVariable(self.ir, BYTE, name)
        made.global_constant, made.storage_class, made.type = True, "hidden", POINTER
        return made

    def declared(self, name: str, type_: ir.FunctionType) -> ir.Function:
        return self.ir.globals.get(name) or ir.Function(self.ir, type_, name)


class Function(ir.IRBuilder):
    """A function that is being written. Its tables are arrays of 8-byte words."""

    def __init__(self, module: Module, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> None:
        function = module.declared(name, ir.FunctionType(result, parameters))
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.owner, self.arguments = module, function.args

    def run(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        type_ = ir.FunctionType(result, [POINTER if x.type.is_pointer else x.type for x in arguments])
        return self.call(self.owner.declared(name, type_), arguments)

    def room(self, words: int) -> ir.Value:
        with self.goto_entry_block():
            self.position_at_start(self.block)
            table = self.alloca(WORD, WORD(max(words, 1)))
        table.align, table.type = 16, POINTER
        return table

    def table(self, values: Sequence[ir.Value]) -> ir.Value:
        table = self.room(len(values))
        for number, value in enumerate(values):
            self.put(table, number, value)
        return table

    def moved(self, pointer: ir.Value, offset: ir.Value | int) -> ir.Value:
        return self.gep(pointer, [WORD(offset) if isinstance(offset, int) else offset], source_etype=BYTE)

    def put(self, table: ir.Value, number: int, value: ir.Value) -> None:
        self.store(value, self.moved(table, 8 * number))

    def get(self, table: ir.Value, number: int, type_: ir.Type = WORD) -> ir.Value:
        return self.load(self.moved(table, 8 * number), typ=type_)

    def is_set(self, value: ir.Value) -> ir.Value:
        return self.icmp_unsigned("!=", value, value.type(None))

    def print(self, to: ir.Value, room: ir.Value, pattern: str, *values: ir.Value) -> None:
        write = self.owner.declared("snprintf", ir.FunctionType(INT, [POINTER, WORD, POINTER], var_arg=True))
        self.call(write, [to, room, self.owner.text(pattern), *values])

    def fail_if(self, condition: ir.Value, failure: Failure, *values: ir.Value) -> None:
        """Keep the message for this thread, and return the status."""
        with self.if_then(condition, likely=False):
            number = self.owner.failures.setdefault(failure, len(self.owner.failures))
            room = self.run(
                "export.fail", ir.LiteralStructType([POINTER, WORD]), INT(failure.status.value), INT(number)
            )
            pattern = literal(failure.prefix) + failure.cause
            self.print(self.extract_value(room, 0), self.extract_value(room, 1), pattern, *values)
            self.ret(INT(failure.status.value))

    def is_equal(self, value: ir.Value, number: int) -> ir.Value:
        return self.icmp_signed("==", value, value.type(number))
