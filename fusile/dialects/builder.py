"""Building IR. Each op's type is inferred, and so checked, as the op is made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from mlir import ir

from fusile.dialects import codec
from fusile.dialects.context import DIALECTS, per_context
from fusile.dialects.counters import COUNTER
from fusile.dialects.opdef import Kind, OpDef
from fusile.dialects.reading import STRIDES, SYMBOLS, WRITES, Function, Op
from fusile.dialects.types import INDEX, Shape, TensorType, Type, contiguous_strides
from fusile.errors import IRError


def new_module(symbols: Mapping[str, int] | None = None) -> ir.Module:
    module = ir.Module.create()
    declare_symbols(module, symbols or {})
    return module


def declare_symbols(module: ir.Module, symbols: Mapping[str, int]) -> None:
    """Name each symbolic size that the module uses, with a typical value."""
    if symbols:
        module.operation.attributes[SYMBOLS] = codec.encode_hints(dict(symbols))


class Form:
    """An op's type and attributes, inferred and encoded."""

    __slots__ = ("definition", "name", "results", "stored", "type")

    def __init__(self, name: str, definition: OpDef, operands: Sequence[Type], attributes: Mapping[str, Any]) -> None:
        self.name, self.definition = name, definition
        try:
            self.type = definition.infer(*operands, **attributes)
        except IRError as error:
            raise IRError(f"{name}: {error}") from None
        self.stored = {key: codec.encode(kind, attributes[key]) for key, kind in definition.stored}
        self.results = [] if self.type is None else [codec.encode_type(self.type)]


@per_context
def _forms_of(dialect: str) -> dict[Hashable, Form]:
    return {}


class Builder:
    """Appends one function to a module. Ops get `location`, which the caller keeps up to date."""

    def __init__(self, module: ir.Module, name: str = "main", dialect: str = "fusile") -> None:
        self.location = ir.Location.unknown()
        self.producers: dict[ir.Value, Op] = {}
        self._types: dict[ir.Value, Any] = {}
        self._dialect, self.definitions, self._forms = dialect, DIALECTS[dialect], _forms_of(dialect)
        self._argument_attributes: list[dict[str, ir.Attribute]] = []
        attributes = {"sym_name": ir.StringAttr.get(name)}
        if name != "main":
            attributes["sym_visibility"] = ir.StringAttr.get("private")
        self.function = ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        self._block = self.function.regions[0].blocks.append()
        self._point = ir.InsertionPoint(self._block)

    def type_of(self, value: ir.Value) -> Any:
        return self._types[value]

    def argument(
        self, type_: Type, strides: Shape | None = None, attributes: Mapping[str, ir.Attribute] | None = None
    ) -> ir.Value:
        """Add an argument, at any time before `finish`. `strides` are in elements."""
        entry = dict(attributes or {})
        if strides is not None and isinstance(type_, TensorType) and strides != contiguous_strides(type_.shape):
            entry[STRIDES] = codec.encode(Kind.SIZES, strides)
        self._argument_attributes.append(entry)
        value = self._block.add_argument(codec.encode_type(type_), ir.Location.unknown())
        self._types[value] = type_
        return value

    def arguments_like(self, function: Function) -> dict[ir.Value, ir.Value]:
        """Add the arguments of another function, and map those to these."""
        pairs = zip(function.arguments, function.strides())
        return {old: self.argument(codec.decode_type(old.type), strides) for old, strides in pairs}  # type: ignore[arg-type]

    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
        """Make an op of this builder's dialect. Sequences must be tuples, and integers Python's own."""
        form = self.form(name, operands, attributes)
        operation = ir.Operation.create(
            form.name, form.results, operands, form.stored, loc=self.location, ip=self._point
        )
        if form.type is None:
            return None
        result = operation.result
        self._types[result] = form.type
        self.producers[result] = Op(form.definition, list(operands), attributes, result, form.type, self.location)
        return result

    def form(self, name: str, operands: Sequence[ir.Value], attributes: Mapping[str, Any]) -> Form:
        """Check an op without making it. Ops that differ only in which values they take have the very same form."""
        types = tuple(map(self._types.__getitem__, operands))
        if name == "constant":  # By bytes, since 0.0 == -0.0 and NaN != NaN.
            value = attributes["value"]
            key = name, types, frozenset({**attributes, "value": (value.dtype, value.tobytes())}.items())
        else:
            key = name, types, frozenset(attributes.items())
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = Form(f"{self._dialect}.{name}", self.definitions[name], types, attributes)
        return form

    def copy(self, op: Op, values: Mapping[ir.Value, ir.Value]) -> ir.Value:
        """Make `op` again here, on the counterparts of its operands."""
        self.location = op.location
        return self.op(op.name, *[values[operand] for operand in op.operands], **op.attributes)

    def call(
        self,
        function: str,
        operands: Sequence[ir.Value],
        result_types: Sequence[Type] = (),
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> list[ir.Value]:
        stored = {"callee": ir.FlatSymbolRefAttr.get(function), **(attributes or {})}
        types = [codec.encode_type(type_) for type_ in result_types]
        results = list(
            ir.Operation.create("func.call", types, operands, stored, loc=self.location, ip=self._point).results
        )
        self._types.update(zip(results, result_types))
        return results

    @contextlib.contextmanager
    def loop(
        self, start: ir.Value, stop: ir.Value, step: ir.Value, carried: list[ir.Value], name: str | None = None
    ) -> Iterator[ir.Value]:
        """An `scf.for`, which yields its counter. Sizes may use that by its `name`.

        `carried` is updated in place. It holds the initial values on entry, the current ones in the body, which
        replaces them with the next, and the final ones on exit.
        """
        types = [value.type for value in carried]
        operation = ir.Operation.create(
            "scf.for", types, [start, stop, step, *carried], regions=1, loc=self.location, ip=self._point
        )
        if name:
            operation.attributes[COUNTER] = codec.encode(Kind.TEXT, name)
        block = operation.regions[0].blocks.append(start.type, *types)
        counter, *current = block.arguments
        self._types[counter] = INDEX
        for initial, inside, result in zip(carried, current, operation.results):
            self._types[inside] = self._types[result] = self._types[initial]
        outer, self._point = self._point, ir.InsertionPoint(block)
        carried[:] = current
        yield counter
        ir.Operation.create("scf.yield", operands=carried, loc=self.location, ip=self._point)
        self._point = outer
        carried[:] = operation.results

    def repeat(
        self, carried: Sequence[ir.Value], holds: Callable[..., ir.Value], step: Callable[..., Sequence[ir.Value]]
    ) -> list[ir.Value]:
        """An `scf.while`: `carried = step(*carried)` for as long as `holds(*carried)`."""
        operation = self._structure("scf.while", carried, [self._types[value] for value in carried])
        self._fill(operation.regions[0], carried, lambda *current: [holds(*current), *current], "scf.condition")
        self._fill(operation.regions[1], carried, step)
        return list(operation.results)

    def branch(self, truth: ir.Value, types: Sequence[Type], *arms: Callable[[], Sequence[ir.Value]]) -> list[ir.Value]:
        """An `scf.if`, with its two arms."""
        operation = self._structure("scf.if", [truth], types)
        for region, arm in zip(operation.regions, arms, strict=True):
            self._fill(region, [], arm)
        return list(operation.results)

    def _structure(self, name: str, operands: Sequence[ir.Value], types: Sequence[Type]) -> ir.Operation:
        encoded = [codec.encode_type(type_) for type_ in types]
        operation = ir.Operation.create(name, encoded, operands, regions=2, loc=self.location, ip=self._point)
        self._types.update(zip(operation.results, types))
        return operation

    def _fill(
        self,
        region: ir.Region,
        like: Sequence[ir.Value],
        fill: Callable[..., Sequence[ir.Value]],
        end: str = "scf.yield",
    ) -> None:
        block = region.blocks.append(*(value.type for value in like))
        self._types.update(zip(block.arguments, [self._types[value] for value in like]))
        outer, self._point = self._point, ir.InsertionPoint(block)
        operands = fill(*block.arguments)
        ir.Operation.create(end, operands=operands, loc=self.location, ip=self._point)
        self._point = outer

    def finish(
        self,
        results: Sequence[ir.Value] = (),
        writes: Mapping[int, int] | None = None,
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> None:
        """Return `results`. `writes` maps a result's position to that of the argument whose memory receives it."""
        ir.Operation.create("func.return", operands=results, ip=self._point)
        signature = ir.FunctionType.get(
            [value.type for value in self._block.arguments], [value.type for value in results]
        )
        stored = {"function_type": ir.TypeAttr.get(signature), **(attributes or {})}
        if any(self._argument_attributes):
            stored["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in self._argument_attributes])
        if writes:
            entries = [{WRITES: codec.encode(Kind.INT, writes[n])} if n in writes else {} for n in range(len(results))]
            stored["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in entries])
        for name, value in stored.items():
            self.function.attributes[name] = value
