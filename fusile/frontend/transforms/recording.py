"""A body as plain Python data, which outlives its trace and can be written into another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from mlir import ir

from fusile.dialects import array, sizes
from fusile.dialects.control import Body, Call, Rule, Scan
from fusile.dialects.opdef import Kind
from fusile.dialects.reading import Op, Step, source_line, type_of
from fusile.dialects.types import TensorType
from fusile.frontend.trace import current, fail

_Symbols = Mapping[str, int]


class _Op(NamedTuple):
    name: str
    operands: list[int]
    attributes: dict[str, Any]
    results: list[int]
    location: tuple[str, int] | None


class Recording:
    """Make it inside the body's trace. Values become numbers, and locations become lines."""

    def __init__(self, body: Body, outer: Callable[[ir.Value], int] | None = None) -> None:
        """`outer` numbers the captures. Without it, they are parameters like the others."""
        function = body.function
        every = [*function.arguments, *(x for step in function.steps for x in step.results)]
        number = {value: n for n, value in enumerate(every)}.__getitem__
        self.types: list[TensorType] = list(map(type_of, body.parameters if outer else function.arguments))
        self._captures = list(map(outer, body.captures)) if outer else []
        self._steps = [_recorded(step, number) for step in function.steps]
        self._results, self._stem = list(map(number, body.results)), body.stem

    def replay(self, arguments: Sequence[ir.Value], symbols: _Symbols) -> list[ir.Value]:
        """Make its steps in the present trace, with these values for its symbolic sizes."""
        trace, values = current(), dict[Any, ir.Value](enumerate(arguments))
        b, location = trace.builder, trace.builder.location
        for step in self._steps:
            b.location = ir.Location.file(*step.location, 0) if step.location else ir.Location.unknown()
            if isinstance(step, _Op):
                made = [b.op(step.name, *[values[n] for n in step.operands], **_attributes(step, symbols))]
            else:
                step = dataclasses.replace(step, location=b.location)
                if isinstance(step, Scan):
                    step.length = sizes.evaluate(step.length, symbols)
                elif isinstance(step, Call) and step.rule is not None:
                    step.rule = len(b.rules)
                    b.rules.append(Rule("jvp", _refuse_rule))
                made = b.control_like(step, values, [inner._body(values, symbols) for inner in step.bodies])
            values.update(zip(step.results, made))
        b.location = location
        return [values[n] for n in self._results]

    def _body(self, outer: Mapping[int, ir.Value], symbols: _Symbols) -> Body:
        types, captures = [sized(type_, symbols) for type_ in self.types], [outer[n] for n in self._captures]
        return current().builder.body(types, lambda *given: self.replay([*given, *captures], symbols), self._stem)


def sized(type_: TensorType, symbols: _Symbols) -> TensorType:
    return TensorType(tuple(sizes.evaluate(size, symbols) for size in type_.shape), type_.dtype)


def _recorded(step: Step, number: Callable[[ir.Value], int]) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(number, item))
        if isinstance(item, Body):
            return Recording(item, number)
        if isinstance(item, ir.Location):
            return source_line(item)
        return number(item) if isinstance(item, ir.Value) else item

    if not isinstance(step, Op):
        return type(step)(**{name: plain(item) for name, item in vars(step).items()})
    attributes = {"number": current().checks[step.attributes["number"]]} if step.name == "check" else step.attributes
    return _Op(step.name, plain(step.operands), attributes, plain(step.results), plain(step.location))


def _attributes(op: _Op, symbols: _Symbols) -> dict[str, Any]:
    found = dict(op.attributes)
    if op.name == "check":
        current().checks.append(found["number"])
        return {"number": len(current().checks) - 1}
    for key, kind in array.OPS[op.name].attributes.items():
        if kind is Kind.SIZE:
            found[key] = sizes.evaluate(found[key], symbols)
        elif kind in (Kind.SIZES, Kind.SHAPE):
            found[key] = tuple(sizes.evaluate(size, symbols) for size in found[key])
    return found


def _refuse_rule() -> NoReturn:
    cause = "This differentiates a pullback that was made outside jit, through a function with a custom derivative."
    raise fail(cause, "call fs.vjp inside the function that is differentiated.")
