"""The constants that describe one network to the `.ll` files, whose types are in `types.ll`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from fusile.importers.ns.entries import Entries
from fusile.tools.exporting import failures
from fusile.tools.ns_runtime.memory import Memory
from fusile.tools.ns_runtime.methods import NAMES, Method

_MESSAGES = {
    "no_error": "",
    "null_pointer": "A pointer is null.",
    "out_of_memory": "There is not enough memory.",
    "wrong_weight_count": "The count is not the network's weight count, which is {count}.",
    "unsuitable_cpu": "This CPU lacks the instruction set that the library was compiled for, which is {cpu}.",
    "wrong_count": "input_numel is not that of a batch, which is {batch}.",
    "bad_rate": "lr must be finite and at least 0.",
    "no_train": "The network has no `train` method.",
    "no_experts": "The network has no MoE layer.",
    "bad_experts": "No expert changed. A birth needs a dead slot, and a merge or a kill two live experts.",
    "cannot_read": "The checkpoint cannot be read.",
    "cannot_write": "The checkpoint cannot be written.",
    "not_a_file": "The path names something other than a plain file.",
    "foreign_file": "The file is not an NSM1 or NSM2 checkpoint.",
    "wrong_length": "The checkpoint is truncated, or has the wrong length for this network.",
    "other_network": "The checkpoint's weight count is not the network's, which is {count}.",
    "other_experts": "The checkpoint does not have this network's one MoE layer, of the capacity {capacity}.",
    "bad_flags": "The checkpoint has no live expert, or one that is neither alive nor dead.",
}


def source(entries: Entries, memory: Memory, methods: Mapping[str, Method], cpu: str) -> str:
    """LLVM IR, to follow the `.ll` files in one module."""
    tables = _Tables()
    names, counts = list(entries.network.weights), [math.prod(shape) for shape in entries.network.weights.values()]
    takes_labels = "train" not in entries.definition.methods or len(entries.inputs("train")) > 1
    tables.define("takes_labels", f"i1 {int(takes_labels)}")
    numbers = {"weight_count": sum(counts), "capacity": entries.capacity, "initial_count": len(memory.initial)}
    for name, number in {**numbers, "model_bytes": memory.bytes, "alive_place": memory.alive}.items():
        tables.define(name, f"i64 {number}")

    rows = (_row(tables.text(name), sum(counts[:number]), counts[number]) for number, name in enumerate(names))
    tables.define("weights", _array("%Weight", rows))
    tables.define("layout", f"{{ i64, ptr }} {_row(len(names), '@weights')}")
    tables.define("weight_places", _array("i64", map(str, memory.weights)))
    rows = (_row(place, tables.unnamed(_bytes(value)), len(value)) for place, value in memory.initial.items())
    tables.define("initial", _array("%Initial", rows))
    for name in NAMES:
        tables.define(name, f"%Method {tables.method(methods[name]) if name in methods else 'zeroinitializer'}")

    infer = methods["infer"]
    batch = f"{infer.row_floats} floats" if infer.most_rows == 1 else f"one or more rows of {infer.row_floats} floats"
    for name, message in _MESSAGES.items():
        text = message.format(count=sum(counts), capacity=entries.capacity, cpu=cpu, batch=batch)
        tables.define(name, _string(text))
    return "\n".join(tables.lines) + "\n"


class _Tables:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def define(self, name: str, value: str) -> None:
        self.lines.append(f"@{name} = internal constant {value}")

    def unnamed(self, value: str) -> str:
        self.define(name := f"table.{len(self.lines)}", value)
        return f"@{name}"

    def text(self, text: str) -> str:
        return self.unnamed(_string(text))

    def method(self, method: Method) -> str:
        operands, signature, gather = method.operands, method.operands.signature, f"@{method.symbol}.gather"
        self.lines.append(f"declare i64 {gather}(ptr, ptr, ptr, ptr, ptr)")
        self.lines.append(f"declare i64 @{method.symbol}(ptr, ptr, ptr)")
        places = self.unnamed(_array("%Operand", (_row(int(base), offset) for base, offset in method.places)))
        counts = map(len, (method.places, signature.arguments, signature.symbols))
        scratch = operands.scratch_bytes, *operands.offsets
        messages = (
            [failures.literal(assumption.message) for assumption in operands.assumptions],
            _check_messages(method),
        )
        lists = [self.unnamed(_array("ptr", map(self.text, each))) for each in messages]
        batch = method.row_floats, method.most_rows
        return _row(gather, f"@{method.symbol}", places, *counts, *scratch, *lists, *batch)


def _check_messages(method: Method) -> Iterator[str]:
    """Every size has a name here, so all that a message can show is its check's detail."""
    for check in method.program._checks:
        yield failures.of_check(*check, (), 1).cause.replace("%lld", "%1$lld")


def _row(*fields: int | str) -> str:
    """Numbers are `i64`, and names are pointers."""
    return f"{{ {', '.join(f'ptr {field}' if isinstance(field, str) else f'i64 {field}' for field in fields)} }}"


def _array(type_: str, items: Iterable[str]) -> str:
    typed = [f"{type_} {item}" for item in items]
    return f"[{len(typed)} x {type_}] [{', '.join(typed)}]"


def _string(text: str) -> str:
    return _bytes(text.encode(errors="backslashreplace") + b"\0")


def _bytes(content: bytes) -> str:
    """Every byte is escaped, so a user's name stays text."""
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    return f'[{len(content)} x i8] c"{escaped}"'
