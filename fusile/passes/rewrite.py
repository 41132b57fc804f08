"""The driver for rewrite rules. It builds a new function, since the handle of an erased op would dangle."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from mlir import ir

from fusile.dialects import reading
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.opdef import require
from fusile.dialects.reading import Function, Op
from fusile.dialects.sizes import Size, typical
from fusile.dialects.types import TensorType

Rule: TypeAlias = "Callable[[Rewriter, Op], ir.Value | None]"
"""Given an op that is about to be made, returns a value to use instead, or None if it does not apply."""


class Rewriter(Builder):
    """A builder that offers each op to the rules before making it, the ops that rules make included."""

    def __init__(
        self, source: Function, symbols: dict[str, int], rules: Mapping[str, Sequence[Rule]], merge: bool
    ) -> None:
        self.module = new_module(symbols)
        super().__init__(self.module)
        self.values = self.arguments_like(source)
        self.strides = dict(zip(self.values.values(), source.strides()))
        self.symbols, self._rules = symbols, rules
        self._made: dict[Hashable, ir.Value] | None = {} if merge else None

    def op(self, name: str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
        if rules := self._rules.get(name):
            definition = self.definitions[name]
            type_ = definition.infer(*map(self.type_of, operands), **attributes)
            proposed = Op(definition, list(operands), attributes, None, type_, self.location)
            for rule in rules:
                if (replacement := rule(self, proposed)) is not None:
                    return replacement
        if self._made is None or name == "empty":
            return super().op(name, *operands, **attributes)
        # By bytes, since 0.0 == -0.0 and NaN != NaN.
        exact = {"value": (attributes["value"].dtype, attributes["value"].tobytes())} if name == "constant" else {}
        key = name, operands, frozenset((attributes | exact).items())
        if key not in self._made:
            self._made[key] = super().op(name, *operands, **attributes)
        return self._made[key]

    def producer(self, value: ir.Value, name: str) -> Op | None:
        op = self.producers.get(value)
        return op if op is not None and op.name == name else None

    def constant_of(self, value: ir.Value) -> Any:
        op = self.producer(value, "constant")
        return None if op is None else op.attributes["value"]

    def splat(self, value: Any, like: TensorType) -> ir.Value:
        return self.op("constant", value=like.dtype.type(value), shape=like.shape)

    def typical(self, size: Size) -> int:
        return typical(size, self.symbols)


def main_of(module: ir.Module) -> Function:
    functions = reading.functions(module)
    require(list(functions) == ["main"], "this pass takes a module with one function, main, that is not yet fused")
    return functions["main"]


def live_ops(function: Function) -> list[Op]:
    """The ops that a result or a check depends on."""
    live, kept = set(function.results), []
    for op in reversed(function.ops()):
        if op.result is None or op.result in live:
            live.update(op.operands)
            kept.append(op)
    return kept[::-1]


def rewrite(
    module: ir.Module,
    rules: Mapping[str, Sequence[Rule]],
    merge: bool = False,
    at_roots: Mapping[str, Rule] | None = None,
) -> ir.Module:
    """The live ops of `module` under `rules`, which are keyed by op name. With `merge`, equal ops are made once.

    A rule in `at_roots` is for a tree of like ops, and sees only the op at the top.
    """
    source, at_roots = main_of(module), at_roots or {}
    ops = live_ops(source)
    inner = {x for op in ops if op.name in at_roots for x in op.operands} - set(source.results)
    rewriter = Rewriter(source, reading.symbols(module), rules, merge)
    for op in ops:
        value = rewriter.copy(op, rewriter.values)
        if op.name in at_roots and op.result not in inner and (made := rewriter.producer(value, op.name)):
            value = at_roots[op.name](rewriter, made) or value
        rewriter.values[op.result] = value
    rewriter.finish([rewriter.values[result] for result in source.results], source.writes())
    return rewriter.module
