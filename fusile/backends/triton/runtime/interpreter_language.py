"""Evaluating Triton source by the rules of Triton's compiler.

Triton's own front end types each op and turns it into calls of a builder. Triton's interpreter reaches it by patching
`triton.language`, which breaks any thread that is compiling. This walks the syntax tree, as the compiler does.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.hip import libdevice as amd_libdevice
from triton.runtime.jit import KernelInterface

from fusile.backends.triton.runtime.interpreter_ops import Builder, handle, numpy_dtype
from fusile.backends.triton.runtime.interpreter_tapes import run_builtin

Scope = dict[str, Any]

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.Not: "not",
}
_BUILTINS = {function.__name__: function for function in (range, len, float, int, isinstance, min, max)}


class Function(NamedTuple):
    definition: ast.FunctionDef
    globals: Scope


class _Return(NamedTuple):
    value: Any


@functools.lru_cache(maxsize=256)
def load(source: str) -> Scope:
    """The globals of a module, with a `Function` for each that it defines."""
    scope: Scope = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef):
            scope[statement.name] = Function(statement, scope)
        else:
            exec(compile(ast.Module([statement], []), "<kernels>", "exec"), scope)
    scope.update({name: amd_libdevice for name, value in scope.items() if value is libdevice})
    return scope


@functools.cache
def _function_of(function: Any) -> Function:
    """One of those that Triton writes in Triton, such as `tl.sum`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return Function(definition, function.__globals__)


def integer(value: int, type: Any) -> Any:
    return tl.tensor(handle(np.array([value], numpy_dtype(type)), type), type)


def pointer(address: int, dtype: str) -> Any:
    return integer(address, tl.pointer_type(tl.int8 if dtype == "bool" else getattr(tl, dtype)))


def _plain(value: Any) -> Any:
    """What is known at compile time is held as plain Python values."""
    if isinstance(value, tl.constexpr):
        return value.value
    return tuple(map(_plain, value)) if isinstance(value, tl.tuple) else value


@tl.core.builtin
def _to_tensor(value: Any, _semantic: Any) -> Any:
    return _semantic.to_tensor(value)


class Evaluator:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._replaced: dict[Any, Callable[..., Any]] = {
            tl.reduce: self._reduce,
            tl.associative_scan: self._scan,
            tl.range: self._range,
            range: self._range,
            tl.static_range: range,
            tl.static_assert: _require,
            min: functools.partial(self._extremum, min, tl.minimum),
            max: functools.partial(self._extremum, max, tl.maximum),
            **dict.fromkeys((tl.multiple_of, tl.max_contiguous, tl.max_constancy), lambda x, values: x),
        }

    def call(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any] = {}) -> Any:
        if isinstance(function, KernelInterface):
            function = _function_of(function.fn)
        if isinstance(function, Function):
            outcome = self._run(function.definition.body, self._bind(function, args, keywords))
            return outcome and outcome.value
        if function in self._replaced:
            return self._replaced[function](*args, **keywords)
        if not tl.core.is_builtin(function):
            return _plain(function(*args, **keywords))
        if inspect.ismethod(function):
            function, args = function.__func__, [function.__self__, *args]
        return run_builtin(self._builder, function, args, keywords)

    def _bind(self, function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Scope:
        signature, scope = function.definition.args, {"": function.globals}
        names = [parameter.arg for parameter in signature.args]
        given = {**dict(zip(names, args)), **keywords}
        for name, default in zip(reversed(names), reversed(signature.defaults)):
            scope[name] = self._value(default, scope)
        scope.update(given)
        if len(given) != len(args) + len(keywords) or scope.keys() != {"", *names}:
            raise TypeError(f"{function.definition.name} takes {names}, not {len(args)} values and {[*keywords]}")
        return scope

    def _run(self, statements: Sequence[ast.stmt], scope: Scope) -> _Return | None:
        for statement in statements:
            try:
                if outcome := self._execute(statement, scope):
                    return outcome
            except Exception as error:
                error.add_note(ast.unparse(statement).splitlines()[0])
                raise
        return None

    def _execute(self, statement: ast.stmt, scope: Scope) -> _Return | None:
        match statement:
            case ast.AnnAssign(ast.Name(name), ast.Attribute(attr="constexpr"), ast.expr() as value):
                scope[name] = self._value(value, scope)
            case ast.Assign([target], value):
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target, op, value):
                self._assign(target, self._operate(op, self._value(target, scope), self._value(value, scope)), scope)
            case ast.Expr(value):
                self._value(value, scope)
            case ast.Return(value):
                return _Return(value and self._value(value, scope))
            case ast.If(test, body, orelse):
                condition = self._value(test, scope)
                run = self._run_region if isinstance(condition, tl.tensor) and not orelse else self._run
                return run(body if _is_true(condition) else orelse, scope)
            case ast.While(test, body):
                while _is_true(self._value(test, scope)):
                    self._run_region(body, scope)
            case ast.For(ast.Name(name), steps, body):
                for step in self._value(steps, scope):
                    scope[name] = step
                    (self._run_region if isinstance(step, tl.tensor) else self._run)(body, scope)
            case ast.Assert(test):
                _require(self._value(test, scope))
            case ast.Pass():
                pass
            case _:
                raise NotImplementedError(f"{type(statement).__name__} statements are not supported")
        return None

    def _run_region(self, statements: Sequence[ast.stmt], scope: Scope) -> _Return | None:
        """Names that it defines end with it, and those that it changes keep their types."""
        inner = scope.copy()
        outcome = self._run(statements, inner)
        for name, old in scope.items():
            if (new := inner[name]) is not old:
                if isinstance(old, tl.tensor) and old.type.name != new.type.name:
                    raise TypeError(f"{name} changes from {old.type} to {new.type}")
                scope[name] = new
        return outcome

    def _assign(self, target: Any, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Tuple):
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item, scope)
        else:
            scope[target.id] = self.call(_to_tensor, [value]) if isinstance(value, int | float) else value

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Name(name):
                if name in scope:
                    return scope[name]
                if name not in scope[""] and name not in _BUILTINS:
                    raise NameError(f"{name} is not defined")
                return _plain(scope[""].get(name, _BUILTINS.get(name)))
            case ast.Constant(value):
                return value
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(op, self._value(left, scope), self._value(right, scope))
            case ast.Attribute(base, name):
                return _plain(getattr(self._value(base, scope), name))
            case ast.Call(function, args, keywords):
                named = {str(keyword.arg): self._value(keyword.value, scope) for keyword in keywords}
                return self.call(self._value(function, scope), [self._value(arg, scope) for arg in args], named)
            case ast.Subscript(base, index):
                return self.call(self._value(base, scope).__getitem__, [self._value(index, scope)])
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._value(item, scope) for item in items)
            case ast.Slice(None, None, None):
                return slice(None)
            case ast.UnaryOp(op, operand):
                return self._operate(op, self._value(operand, scope))
            case ast.IfExp(test, body, orelse):
                return self._value(body if _is_true(self._value(test, scope)) else orelse, scope)
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(_is_true(self._value(x, scope)) for x in operands)
        raise NotImplementedError(f"{type(node).__name__} expressions are not supported")

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            return (operands[0] is operands[1]) == isinstance(op, ast.Is)
        name = _OPERATORS[type(op)]
        if isinstance(operands[0], tl.tensor):
            return run_builtin(self._builder, getattr(tl.tensor, f"__{name}__"), operands, {})
        if isinstance(operands[-1], tl.tensor):
            return run_builtin(self._builder, getattr(tl.tensor, f"__r{name}__"), operands[::-1], {})
        return getattr(operator, f"__{name}__")(*operands)

    def _extremum(self, of_numbers: Any, of_tensors: Any, *args: Any) -> Any:
        if any(isinstance(arg, tl.tensor) for arg in args):
            return functools.reduce(lambda x, y: self.call(of_tensors, [x, y]), args)
        return of_numbers(args)

    def _range(self, *bounds: Any, **hints: Any) -> Iterator[Any]:
        """The counter is a tensor, of the widest type among the bounds."""
        tensors = [self.call(_to_tensor, [bound]) for bound in bounds]
        type = max([tl.int32, *(bound.type for bound in tensors)], key=lambda type: type.int_bitwidth)
        return (integer(step, type) for step in range(*(bound.handle.data.item() for bound in tensors)))

    def _combine(self, function: Any, type: Any, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """A combiner is typed for scalars. Its ops are elementwise, so here each scalar holds a whole array."""
        result = self.call(function, [tl.tensor(handle(side, type), type) for side in (left, right)])
        if result.type != type:
            raise TypeError(f"a combiner of {type} returns {result.type}")
        return result.handle.data

    def _reduce(self, input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
        data = input.handle.data
        axes = range(data.ndim) if axis is None else [axis % data.ndim]
        shape = [1 if at in axes else size for at, size in enumerate(data.shape) if keep_dims or at not in axes]
        data = data.reshape(-1, 1) if axis is None else np.moveaxis(data, axis, 0)
        while half := len(data) // 2:
            data = self._combine(combine_fn, input.dtype, data[:half], data[half:])
        return _tensor(data, input.dtype, shape)

    def _scan(self, input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
        result = input.handle.data.copy()
        data = np.moveaxis(result, axis, 0)[:: -1 if reverse else 1]
        for gap in (2**level for level in range(len(data).bit_length() - 1)):
            data[gap:] = self._combine(combine_fn, input.dtype, data[:-gap], data[gap:])
        return _tensor(result, input.dtype, list(result.shape))


def _tensor(data: np.ndarray, dtype: Any, shape: list[int]) -> Any:
    return tl.tensor(handle(data.reshape(shape or 1), dtype), tl.block_type(dtype, shape) if shape else dtype)


def _is_true(condition: Any) -> bool:
    return bool(condition.handle.data.item() if isinstance(condition, tl.tensor) else condition)


def _require(condition: Any, message: str = "an assertion does not hold") -> None:
    if not _is_true(condition):
        raise AssertionError(message)
