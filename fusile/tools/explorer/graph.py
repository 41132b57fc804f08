"""The `fused` stage as boxes inside boxes: ops in kernels, and kernels in loops and branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from mlir import ir

from fusile.dialects import reading
from fusile.dialects.control import Body, Call, If, Scan, While
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Function, Op, Step, source_line, type_of
from fusile.dialects.types import DTYPES, TensorType
from fusile.passes.report import Kernel
from fusile.tools.explorer.layout import End, Shape, Wire, lay_out
from fusile.tools.explorer.marks import Line

LETTER = 6.7
"""The width of a character of the monospaced labels."""
ROW, TEXT_ROW, PADDING = 22, 15, 10
_LONGEST_NAME, _MOST_LISTED = 28, 3
_FEW_STEPS = 12
"""In a longer program an argument is named at each use, since the edges from one place would hide the rest."""


@dataclass(eq=False)
class Node(Shape):
    """The places of its children and wires are relative to its own corner."""

    kind: str = "port"
    label: str = ""
    detail: str = ""
    tip: str = ""
    lines: Sequence[Line] = ()
    launch: int | None = None
    """For a kernel, its position in `Program.kernels`."""
    summary: list[str] = field(default_factory=list)
    """Rows of text, in a kernel whose ops are not drawn."""
    children: list[Node] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)
    inset: tuple[float, float] = (0, 0)
    inputs: list[float] = field(default_factory=list)
    """The offset of each port. With none, all edges meet at the centre."""
    outputs: list[float] = field(default_factory=list)

    def end(self, ports: Sequence[float], number: int) -> End:
        return End(self, ports[number] if number < len(ports) else 0)


class _Scope:
    """The inside of one box, as it is filled."""

    def __init__(self, arguments: Iterable[ir.Value] = ()) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[object, End] = {}
        self._wires: dict[End, Wire] = {}
        self._inputs = [self.add(Node(pin="top"), (), [argument]) for argument in arguments]

    def add(self, node: Node, operands: Iterable[object], results: Iterable[object] = ()) -> Node:
        self.nodes.append(node)
        for number, operand in enumerate(operands):
            self.connect(operand, node.end(node.inputs, number))
        self.sources.update((result, node.end(node.outputs, number)) for number, result in enumerate(results))
        return node

    def connect(self, value: object, target: End) -> None:
        if source := self.sources.get(value):
            targets = self._wires.setdefault(source, Wire(source, [])).targets
            targets += [target] * (target not in targets[-2:])

    def forget(self, values: Iterable[object]) -> None:
        """Draw no more edges from these."""
        for value in values:
            self.sources.pop(value, None)

    def close(self, box: Node, results: Iterable[Iterable[object]], spacing: float) -> Node:
        """Lay it out inside `box`. Each of `results` has the values that may leave by one port."""
        outputs = [self.add(Node(pin="bottom"), values) for values in results]
        box.children, box.wires = self.nodes, list(self._wires.values())
        width, height = lay_out(box.children, box.wires, spacing)
        box.width = max(width + 2 * PADDING + 12 * (box.kind == "loop"), _text_width(box))
        top = ROW + (0 if self._inputs else PADDING) if box.label else PADDING
        box.inset = (box.width - width) / 2, top
        box.height = top + height + (0 if outputs else PADDING)
        box.inputs, box.outputs = ([port.x - width / 2 for port in ports] for ports in (self._inputs, outputs))
        return box


class Grapher:
    def __init__(self, kernels: Sequence[Kernel], notes: Sequence[str], shows_ops: bool) -> None:
        """`notes` has a few words for the heading of each kernel, if it is not empty."""
        self._launches = iter(enumerate(kernels))
        self._notes, self._shows_ops = notes, shows_ops

    def main(self, module: ir.Module, names: Mapping[int, str]) -> Node:
        """`names` has those of the arguments, by position."""
        main, scope = reading.functions(module)["main"], _Scope()
        positions = {argument: number for number, argument in enumerate(main.arguments)}

        def draw_arguments(values: Iterable[ir.Value]) -> None:
            for value in dict.fromkeys(values):
                if value in positions and (value not in scope.sources or len(main.steps) > _FEW_STEPS):
                    scope.add(_terminal("argument", names[positions[value]], value), (), [value])

        for step in main.steps:
            is_listed = isinstance(step, Call) and not self._shows_ops and len(main.steps) > _FEW_STEPS
            read = [names[positions[x]] for x in dict.fromkeys(step.operands) if x in positions]
            if is_listed:
                scope.forget(x for x in step.operands if x in positions)
            else:
                draw_arguments(step.operands)
            self._step(scope, step, read * is_listed)
        writes = main.writes()
        for number, result in enumerate(main.results):
            draw_arguments([result])
            fresh = "result" + f" {number}" * (len(main.results) - len(writes) > 1)
            scope.add(_terminal("result", names[writes[number]] if number in writes else fresh, result), [result])
        return scope.close(Node(kind="program"), (), ROW)

    def _step(self, scope: _Scope, step: Step, arguments: Sequence[str] = ()) -> None:
        """`arguments` are names to list in a kernel's box."""
        lines = _lines([step])
        match step:
            case Op():
                node = _op(step, {})
            case Call():
                node = self._kernel(step.body.function, arguments)
            case Scan():
                node = self._body(
                    step.body, Node(kind="loop", label="loop", detail=f"{step.length} turns", lines=lines)
                )
            case While():
                inner = _Scope(step.operands)
                test = self._body(step.test, Node(kind="body", label="while", lines=lines))
                inner.add(test, [*step.carries, *step.test.captures], [step.test])
                body = self._body(step.body, Node(kind="body", label="do", lines=lines))
                inner.add(body, [*step.carries, *step.body.captures, step.test], step.results)
                box = Node(kind="loop", label="while loop", lines=lines)
                node = inner.close(box, ([result] for result in step.results), ROW)
            case If():
                inner, numbers = _Scope(step.operands), range(len(step.results))
                for label, arm in zip(("then", "else"), step.bodies):
                    box = self._body(arm, Node(kind="body", label=label, lines=lines))
                    inner.add(box, [*arm.captures, step.predicate], [(label, number) for number in numbers])
                box = Node(kind="branch", label="branch", lines=lines)
                node = inner.close(box, ([("then", number), ("else", number)] for number in numbers), ROW)
        scope.add(node, step.operands, step.results)

    def _body(self, body: Body, box: Node) -> Node:
        scope = _Scope(body.function.arguments)
        for step in body.function.steps:
            self._step(scope, step)
        return scope.close(box, ([result] for result in body.results), ROW)

    def _kernel(self, function: Function, arguments: Sequence[str]) -> Node:
        (launch, kernel), ops = next(self._launches), function.ops()
        detail = " ".join([kernel.kind, *self._notes[launch : launch + 1]]).strip()
        tip = f"{kernel.name} writes {', '.join(kernel.outputs)}\nIt is stored because {kernel._reason}"
        box = Node(kind=f"kernel {kernel.kind}", label=kernel.name, detail=detail, tip=tip, lines=_lines(ops))
        box.launch = launch
        if not self._shows_ops:
            counts = Counter(op.name for op in ops if op.definition.role not in (Role.SOURCE, Role.REINDEX))
            words = [name + f" ×{count}" * (count > 1) for name, count in counts.most_common(3)]
            box.summary = [", ".join(words + ["…"] * (len(counts) > 3)) or "copy", _short(type_of(function.results[0]))]
            listed = [f"← {_shortened(name)}" for name in arguments[:_MOST_LISTED]]
            box.summary += listed + [f"and {len(arguments) - _MOST_LISTED} more"] * (len(arguments) > _MOST_LISTED)
            box.width = max(_text_width(box), LETTER * max(map(len, box.summary)) + 2 * PADDING)
            box.height = ROW + 8 + TEXT_ROW * len(box.summary)
            return box
        scope, results = _Scope(function.arguments), set(function.results)
        constants = {op.result: op for op in ops if op.name == "constant" and op.result not in results}
        for op in ops:
            if op.result not in constants:
                scope.add(_op(op, constants), op.operands, op.results)
        return scope.close(box, ([result] for result in function.results), 13)


def _op(op: Op, constants: Mapping[ir.Value, Op]) -> Node:
    """A constant operand is written in its label."""
    label = op.name + (f" {op.attributes['combine']}" if "combine" in op.attributes else "")
    folded = [constants[x] for x in op.operands if x in constants] + [op] * (op.name == "constant")
    words = [_number(constant.attributes["value"]) for constant in folded]
    if op.type and (op.definition.role is not Role.MAP or op.name in ("cast", "bitcast")):
        words.append(_short(op.type))
    kind = "op view" if op.definition.role in (Role.SOURCE, Role.REINDEX) else "op"
    tip = f"{label} → {op.type}" if op.type else label
    return _sized(Node(kind=kind, label=label, detail=" ".join(words), tip=tip, lines=_lines([op, *folded])))


def _terminal(kind: str, name: str, value: ir.Value) -> Node:
    label = _shortened(name)
    return _sized(Node(kind=kind, label=label, detail=_short(type_of(value)), tip=f"{name}: {type_of(value)}"))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


def _sized(node: Node) -> Node:
    node.width, node.height = _text_width(node), ROW
    return node


def _text_width(node: Node) -> float:
    return LETTER * len(f"{node.label} {node.detail}".strip()) + 2 * PADDING


def _lines(steps: Iterable[Step]) -> list[Line]:
    return list(dict.fromkeys(line for step in steps if (line := source_line(step.location))))


def _short(type_: TensorType) -> str:
    name = "bool" if type_.dtype.kind == "b" else DTYPES[type_.dtype]
    return name + f"[{','.join(map(str, type_.shape))}]" * bool(type_.shape)


def _number(value: np.generic) -> str:
    return str(value) if value.dtype.kind in "biu" else f"{float(value):.4g}"
