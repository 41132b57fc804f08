"""A program's script, run once at export for what every call shares, and translated for what each call brings.

This is partial evaluation. A variable holds one of Python's own values, a number that only native code will know, or
a part of the arguments whose form the C function's parameters fix, so that no guard on it is left to check.
"""

from __future__ import annotations

import ast
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusile.errors import TraceError, make_error
from fusile.frontend.program import Program
from fusile.frontend.scalars import rounded
from fusile.frontend.script import Miss
from fusile.tools.exporting import functions
from fusile.tools.exporting.arithmetic import Arithmetic
from fusile.tools.exporting.choices import Choice
from fusile.tools.exporting.code import Complex, Native, Untranslatable, kind_of

PASSED = object()
"""A part of the arguments that is no number."""

_MOST_NAMES = 8
_METHODS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_RELATIONS: dict[type, str] = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}


@dataclass(frozen=True)
class Stacked:
    """An array of numbers that are computed on each call. An item may be such an array itself."""

    items: tuple[Any, ...]


def is_native(value: Any) -> bool:
    return type(value) in (Native, Complex, Choice, Stacked) or type(value) is tuple and any(map(is_native, value))


class Replay:
    """`read(variable, expression)` gives what a variable that is read from the arguments holds."""

    def __init__(self, program: Program, code: Arithmetic, read: Callable[[str, ast.expr], Any]) -> None:
        self._program, self._script, self._code, self._read = program, program._script, code, read
        self.values: dict[str, Any] = {**self._script.namespace, "args": PASSED, "kwargs": PASSED}
        self._unknown = {"args", "kwargs"}
        """The variables that Python cannot compute with."""
        self.conditions: list[str] = []
        """In words, what the trace assumed that is left for each call to check."""

    def run(self) -> None:
        for statement in ast.parse("\n".join(self._script.lines)).body:
            match statement:
                case ast.Assign([ast.Name(variable)], expression):
                    self._assign(variable, expression)
                case ast.Assign([ast.Tuple(names)], expression):
                    items = self._unpacked(expression)
                    for name in map(ast.unparse, names):
                        item = next(items, PASSED)
                        self._bind(name, self._read(name, expression) if item is PASSED else item)
                case ast.If(ast.UnaryOp(ast.Not(), condition), [ast.Return(ast.Name(miss))]):
                    self._guard(condition, self.values[miss])

    def value_of(self, expression: str) -> Any:
        return self._evaluate(ast.parse(expression, mode="eval").body)

    def _unpacked(self, expression: ast.expr) -> Iterator[Any]:
        """The items that Python has. A method's program has its first argument, `self`, and no other."""
        if self._is_passed(expression):
            return iter(self._program._bound_arguments if ast.unparse(expression) == "args" else ())
        return iter(self._in_python(expression))

    def _bind(self, variable: str, value: Any) -> None:
        self.values[variable] = value
        if value is PASSED or is_native(value):
            self._unknown.add(variable)

    def _assign(self, variable: str, expression: ast.expr) -> None:
        if self._is_passed(expression):
            return self._bind(variable, self._read(variable, expression))
        kind, place = self._script.computed.get(variable, (None, None))
        self._code.place = place
        try:
            self._bind(variable, self._evaluate(expression, kind))
        except Untranslatable as what:
            cause = f"An exported function has no Python, and cannot compute {what} on a run-time number."
            fix = "compute it in the caller and pass it in, use NumPy's function, or list the number in static=."
            raise make_error(cause, fix, None, place) from None

    def _guard(self, condition: ast.expr, miss: Miss) -> None:
        if self._is_passed(condition):
            match condition:
                case ast.Compare(ast.Name(a), [ast.Is()], [ast.Name(b)]) if b not in self._script.namespace:
                    is_alias = self.values[a] is self.values[b] or self._script.leaves.keys() & {a, b}
                    if is_alias and not self._is_self(a, b):
                        cause = f"This program takes it that {miss.assumption}, which a C caller cannot promise."
                        raise make_error(cause, "compile it for separate arguments, or for Specs.")
            return
        try:
            holds = self._code.truth(self._evaluate(condition))
        except Untranslatable as what:
            cause = f"An exported function has no Python, and cannot check that {miss.assumption}: it needs {what}."
            raise make_error(cause, "list the number in static=.") from None
        if holds is False:
            raise _stale(self._message(miss), miss.kind)
        if holds is not True:
            self._code.require(holds, self._message(miss), miss.kind)
            self._note(miss)

    def _is_self(self, variable: str, owner: str) -> bool:
        """Whether it is the `__self__` of one of `owner`'s methods, which a caller has no way to make another."""
        definitions = self._script.definitions()
        method, _, name = definitions.get(variable, "").partition(".")
        return name == "__self__" and definitions.get(method, "").rpartition(".")[0] == owner

    def _message(self, miss: Miss) -> str:
        reads = self._program._reads
        assumption = reads.assumption(miss, self._program._unnamed)
        others = [f"`{path}`" for path in reads.paths(miss.condition) if f"`{path}" not in assumption]
        message = f"This program was compiled on an assumption that does not hold here: {assumption}."
        return message + f" It depends on {', '.join(others[:_MOST_NAMES])}." * bool(others)

    def _note(self, miss: Miss) -> None:
        """A header is shipped, so this names the file of Python without its folder."""
        program = self._program
        named = {variable: size for size, variable in program._variables.items() if size not in program._unnamed}
        words, _, place = program._reads.assumption(miss, program._unnamed).partition(" at ")
        formula = program._reads.formula(miss.condition, named) or words
        if not _is_vacuous(formula, named.values()):
            self.conditions.append(f"{formula}  ({os.path.basename(place)})" if place else formula)

    def _is_passed(self, expression: ast.expr) -> bool:
        return any(self.values[name] is PASSED for name in self._unknown_in(expression))

    def _unknown_in(self, expression: ast.expr) -> list[str]:
        return [node.id for node in ast.walk(expression) if type(node) is ast.Name and node.id in self._unknown]

    def _in_python(self, expression: ast.expr) -> Any:
        try:
            return eval(compile(ast.Expression(expression), "<frozen fusile export>", "eval"), self.values)
        except Exception as error:
            cause = f"What this program reads can no longer be read ({type(error).__name__}: {error})."
            raise _stale(cause, TypeError) from None

    def _evaluate(self, expression: ast.expr, kind: type | None = None) -> Any:
        """Both sides of a choice are computed. The script has choices only between what cannot fail."""
        if not self._unknown_in(expression):
            return self._in_python(expression)
        code, evaluate = self._code, self._evaluate
        match expression:
            case ast.Name(variable):
                return self._settled(self.values[variable])
            case ast.Tuple(items):
                return tuple(map(evaluate, items))
            case ast.Subscript(items, ast.Constant(index)):
                return evaluate(items)[index]
            case ast.Attribute(number, name):
                return functions.attribute(code, evaluate(number), name)
            case ast.UnaryOp(ast.Not(), operand):
                return code.negated(code.truth(evaluate(operand)))
            case ast.UnaryOp(sign, operand):
                return getattr(code, _METHODS[type(sign)])(evaluate(operand))
            case ast.BinOp(left, sign, right):
                pair = [self._unsettled(left), self._unsettled(right)]
                is_real = type(sign) is ast.Div or not {float, complex}.isdisjoint(map(kind_of, pair))
                a, b = map(_real, pair) if is_real else map(self._settled, pair)
                return (
                    code.pow(a, b, kind or float)
                    if type(sign) is ast.Pow
                    else getattr(code, _METHODS[type(sign)])(a, b)
                )
            case ast.BoolOp(word, [first, *others]):
                result = evaluate(first)
                for other in others:
                    if (truth := code.truth(result)) is (type(word) is ast.Or):
                        break
                    choices = result, evaluate(other)
                    result = code.select(truth, *(choices if type(word) is ast.Or else choices[::-1]))
                return result
            case ast.IfExp(condition, then, otherwise):
                return code.select(evaluate(condition), _real(self._unsettled(then)), evaluate(otherwise))
            case ast.Compare(ast.Call(ast.Name("type"), [number]), [ast.Is()], [expected]):
                value = self._unsettled(number)
                if (found := value.kind if type(value) is Choice else kind_of(value)) is not evaluate(expected):
                    raise Untranslatable(f"a result that is not a {found.__name__}")
                return True
            case ast.Compare(ast.Call(ast.Name("repr"), [number]), [ast.Eq()], [ast.Constant(str(text))]):
                return self._is_same(evaluate(number), float(text))
            case ast.Compare(first, signs, others) if all(type(sign) in _RELATIONS for sign in signs):
                # Equality may be that of a number that the trace has specialised on, type and all.
                side = self._settled if type(signs[0]) is ast.Eq else _real
                relations = [_RELATIONS[type(sign)] for sign in signs]
                sides = [side(self._unsettled(x)) for x in (first, *others)]
                return code.all(*map(code.compare, relations, sides, sides[1:]))
            case ast.Call(callee, given):
                return self._call(evaluate(callee), [*map(self._unsettled, given)], kind)
        raise Untranslatable("this expression")

    def _call(self, function: Any, arguments: list[Any], kind: type | None) -> Any:
        if function is np.array:
            return Stacked(arguments[0])
        if function is rounded:  # Storing an operand rounds it.
            return _real(arguments[0])
        if function is float or kind is float and function is not math.ldexp and inspect.getmodule(function) is math:
            arguments = [*map(_real, arguments)]
        elif function is not min and function is not max:
            arguments = [*map(self._settled, arguments)]
        if function is isinstance:
            return issubclass(kind_of(arguments[0]), arguments[1])
        return functions.apply(self._code, function, arguments, kind)

    def _unsettled(self, expression: ast.expr) -> Any:
        """Its value, which may be a `Choice`."""
        is_variable = type(expression) is ast.Name and expression.id in self._unknown
        return self.values[ast.unparse(expression)] if is_variable else self._evaluate(expression)

    def _settled(self, value: Any) -> Any:
        return value.settled(self._code) if type(value) is Choice else value

    def _is_same(self, number: Native, value: float) -> Any:
        code = self._code
        if math.isnan(value):
            return code.compare("ne", number, number)
        return code.compare("eq", code.cast(int, "bitcast", number), int(np.float64(value).view(np.int64)))


def _is_vacuous(formula: str, sizes: Iterable[str]) -> bool:
    """Comparing two shapes leaves such as `(B == B) | (B == 1)`."""
    truths = {"True", "(True)", *(form.format(size) for size in sizes for form in ("{0} == {0}", "({0} == {0})"))}
    terms = formula.split(" | ")
    return not truths.isdisjoint(terms) and all(term.count("(") == term.count(")") for term in terms)


def _real(value: Any) -> Any:
    return value.real if type(value) is Choice else value


def _stale(cause: str, kind: type[Exception]) -> TraceError:
    return make_error(cause, "compile the function again, and export the new program.", kind)
