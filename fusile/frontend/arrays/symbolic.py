"""The elements of a small known array as size expressions, so that reading `np.array(x.shape) // 2` fixes no size."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects import interpreter, sizes
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.dialects.types import BOOL, INT64, DType
from fusile.frontend.arrays import known
from fusile.frontend.scalars import as_size, from_size
from fusile.frontend.trace import current

_MOST_ELEMENTS = 256
_LARGEST = 2**48
"""A size expression stays below this, which leaves a kernel's 64 bits room for its own arithmetic."""


class _NoExpression(Exception):
    """The result is no size expression, so the operands must be specialised."""


def _divided(divide: Callable[[Size, Size], Size], truncates: bool, a: Size, b: Size) -> Size:
    if not current().holds(b - 1) or truncates and not current().holds(a):
        raise _NoExpression
    return divide(a, b)


def _extremum(choose: Callable[[Size, Size], Size], a: Size, b: Size) -> Size:
    if any(isinstance(size, int) and abs(size) >= _LARGEST for size in (a, b)):
        return a if current().holds(a - b) == (choose is sizes.maximum) else b
    return choose(a, b)


_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": functools.partial(_divided, operator.floordiv, False),
    "remainder": functools.partial(_divided, operator.mod, False),
    "fmod": functools.partial(_divided, operator.mod, True),
    "minimum": functools.partial(_extremum, sizes.minimum),
    "maximum": functools.partial(_extremum, sizes.maximum),
    "absolute": lambda a: a if current().holds(a) else -a,
    "sign": lambda a: 1 if current().holds(a - 1) else 0 if current().holds(a) else -1,
    "equal": lambda a, b: current().equal(a, b),
    "not_equal": lambda a, b: not current().equal(a, b),
    "less": lambda a, b: not current().holds(a - b),
    "less_equal": lambda a, b: current().holds(b - a),
    "greater": lambda a, b: not current().holds(b - a),
    "greater_equal": lambda a, b: current().holds(a - b),
    "where": lambda condition, a, b: a if condition else b,
}
"""For one element. A comparison is proved, or else guarded."""

_MOVES = ("concatenate", "update_slice")
_EXACT_IN_FLOATS = ("cast", "add", "subtract", "gather", *_MOVES)
"""Given whole numbers that a float holds exactly, these give what integers would, and never -0."""


def numbers_of(value: ir.Value) -> np.ndarray:
    """The contents of a known value, as objects if any is a symbolic size. Only what must be is specialised."""
    found: dict[ir.Value, np.ndarray] = {}
    for needed, producer in known.ancestry(value, found, _Leaves()):
        if producer is None:
            found[needed] = _leaf(needed)
        else:
            found[needed] = _result(producer, [found[operand] for operand in producer.operands], needed)
    if found[value].dtype != object:
        return found[value]
    numbers = _each(from_size, found[value])
    return _each(lambda number: number + 0.0, numbers) if current().type_of(value).dtype.kind == "f" else numbers


class _Leaves:
    """The values that are not followed back through their op."""

    def __contains__(self, value: Any) -> bool:
        return known.is_fixed(value) or known.scalar_of(value) is not None


def _leaf(value: ir.Value) -> np.ndarray:
    scalar, dtype = known.scalar_of(value), current().type_of(value).dtype
    if scalar is not None and scalar.python_type is int and dtype.kind in "iu":
        return _settled(np.array(as_size(scalar), object), dtype)
    return known.compute(value)


def _result(op: Op, operands: list[np.ndarray], value: ir.Value) -> np.ndarray:
    trace, dtype = current(), current().type_of(value).dtype
    if op.definition.name == "size":
        return _settled(np.array(op.attributes["value"], object), dtype)
    symbols = {name: trace.specialize(sizes.symbol(name)) for name in op.symbols}
    count = math.prod(sizes.evaluate(size, trace.hints) for size in trace.type_of(value).shape)
    if any(operand.dtype == object for operand in operands) and count <= _MOST_ELEMENTS:
        try:
            return _settled(_followed(op, operands, symbols, dtype), dtype)
        except _NoExpression:
            pass
    operands = [_specialized(array, trace.type_of(operand).dtype) for array, operand in zip(operands, op.operands)]
    return interpreter.evaluate(op.definition, operands, op.attributes, symbols)


def _followed(op: Op, operands: list[np.ndarray], symbols: dict[str, int], dtype: DType) -> np.ndarray:
    name = op.definition.name
    if any(current().type_of(operand).dtype.kind == "f" for operand in op.operands):
        if op.definition.role is not Role.REINDEX and name not in _EXACT_IN_FLOATS:
            raise _NoExpression
        operands = list(map(_whole, operands))
    objects = [operand.astype(object) for operand in operands]
    if op.definition.role is Role.REINDEX or name in _MOVES:
        return interpreter.evaluate(op.definition, objects, op.attributes, symbols)
    if name == "gather" and all(index.dtype != object for index in operands[1:]):
        return interpreter.evaluate(op.definition, operands, op.attributes, symbols)
    if name == "cast" and dtype == BOOL:
        return _each(lambda size: not current().equal(size, 0), *objects)
    if name == "cast" and dtype.kind in "iuf":
        return objects[0]
    if name == "reduce" and op.attributes["combine"] in _RULES:
        combine, folded = np.frompyfunc(_RULES[op.attributes["combine"]], 2, 1), objects[0]
        for axis in sorted(op.attributes["axes"], reverse=True):
            folded = np.asarray(combine.reduce(folded, axis), object)
        return folded
    if name in _RULES:
        return _each(_RULES[name], *objects)
    raise _NoExpression


def _whole(array: np.ndarray) -> np.ndarray:
    """Floats as integers, if nothing is lost."""
    if array.dtype.kind != "f":
        return array
    if not (np.abs(array.astype(float)) < _LARGEST).all() or (array % 1).any() or np.signbit(array[array == 0]).any():
        raise _NoExpression
    return array.astype(INT64)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = function(*(array[index] for array in arrays))
    return result


def _settled(elements: np.ndarray, dtype: DType) -> np.ndarray:
    """In `dtype` if none is symbolic. Python's integers never wrap, so each must lie in that dtype's range."""
    trace = current()
    for size in elements.flat if dtype != BOOL else ():
        if dtype.kind == "f":
            exact = min(2 ** (np.finfo(dtype).nmant + 1), _LARGEST)
            if not (trace.holds(size + exact) and trace.holds(exact - size)):
                raise _NoExpression
            continue
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        if dtype == INT64 and not isinstance(size, int):
            least, greatest = -_LARGEST, _LARGEST
        if not (trace.holds(size - least) and trace.holds(greatest - size)):
            return _each(lambda size: trace.specialize(size) % 2**64, elements).astype(np.uint64).astype(dtype)
    return elements if any(isinstance(size, sizes.Expr) for size in elements.flat) else elements.astype(dtype)


def _specialized(elements: np.ndarray, dtype: DType) -> np.ndarray:
    return _each(current().specialize, elements).astype(dtype) if elements.dtype == object else elements
