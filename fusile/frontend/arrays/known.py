"""Values that do not depend on the function's array arguments. They are computed only when Python asks for them."""

from __future__ import annotations

import enum
import weakref
from collections import ChainMap
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np
from mlir import ir

from fusile.dialects import interpreter, sizes
from fusile.dialects.reading import Op
from fusile.dialects.types import DType
from fusile.frontend.scalars import Scalar, concrete
from fusile.frontend.trace import Trace, current


class _Depends(enum.IntEnum):
    NOTHING = 0
    SCALARS = 1
    """On symbolic sizes or run-time Python scalars, which can be specialised."""
    ARRAYS = 2


@dataclass
class _Knowledge:
    arrays: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    scalars: dict[ir.Value, Scalar] = field(default_factory=dict)
    verdicts: dict[ir.Value, _Depends] = field(default_factory=dict)


_KNOWLEDGE: weakref.WeakKeyDictionary[Trace, _Knowledge] = weakref.WeakKeyDictionary()


def _knowledge() -> _Knowledge:
    trace = current()
    return _KNOWLEDGE.get(trace) or _KNOWLEDGE.setdefault(trace, _Knowledge())


def table(array: np.ndarray) -> ir.Value:
    """A value with the present contents of `array`."""
    frozen = np.array(array, order="C")
    frozen.flags.writeable = False
    value, knowledge = current().builder.table(frozen), _knowledge()
    knowledge.arrays[value], knowledge.verdicts[value] = frozen, _Depends.NOTHING
    return value


def operand(scalar: Scalar, dtype: DType) -> ir.Value:
    """A run-time Python scalar as a value. Asking for its contents specialises the function on it."""
    value, knowledge = scalar.operand(dtype), _knowledge()
    knowledge.scalars[value], knowledge.verdicts[value] = scalar, _Depends.SCALARS
    return value


def scalar_of(value: ir.Value) -> Scalar | None:
    return _knowledge().scalars.get(value)


def example(value: ir.Value) -> np.ndarray | None:
    """In eager mode, its contents in this call. Only what has no derivative may be made from them."""
    trace, knowledge = current(), _knowledge()

    def given(argument: ir.Value) -> np.ndarray | None:
        if argument in knowledge.scalars:
            with np.errstate(all="ignore"):
                return np.asarray(knowledge.scalars[argument].value, trace.type_of(argument).dtype)
        inputs = (array.example for array in trace.outside.inputs.arrays if array.value == argument)
        found = next(inputs, knowledge.arrays.get(argument))
        return None if found is None else np.asarray(found, trace.type_of(argument).dtype)

    return trace.examples.example(value, given, trace.hints) if trace.examples else None


def is_known(value: ir.Value) -> bool:
    return _dependence(value) < _Depends.ARRAYS


def is_fixed(value: ir.Value) -> bool:
    """Whether `compute` would have nothing to specialise."""
    return _dependence(value) is _Depends.NOTHING


def awaits_numpy_integers(value: ir.Value) -> bool:
    """Whether it will be known in the trace that follows a refusal, which reads NumPy's integers as Python's."""
    inputs, seen = current().outside.inputs.arrays, set[ir.Value]()
    integers = {array.value for array in inputs if isinstance(array.example, np.integer | np.bool_)}
    for needed, producer in ancestry(value, seen):
        if producer is None and needed not in integers and not is_known(needed):
            return False
        seen.add(needed)
    return True


def _dependence(value: ir.Value) -> _Depends:
    verdicts = _knowledge().verdicts
    for needed, producer in ancestry(value, verdicts):
        if producer is None:
            verdicts[needed] = _Depends.ARRAYS
        else:
            own = _Depends.SCALARS if producer.symbols else _Depends.NOTHING
            verdicts[needed] = max([own, *(verdicts[operand] for operand in producer.operands)])
    return verdicts[value]


def compute(value: ir.Value) -> np.ndarray:
    """The read-only contents of a known value. The sizes and scalars that it depends on are specialised."""
    trace, knowledge = current(), _knowledge()
    arrays = ChainMap({}, knowledge.arrays)
    for needed, producer in ancestry(value, arrays, leaves=knowledge.scalars):
        if producer is None:
            with np.errstate(all="ignore"):
                arrays[needed] = np.asarray(concrete(knowledge.scalars[needed]), trace.type_of(needed).dtype)
        else:
            symbols = {name: trace.specialize(sizes.symbol(name)) for name in producer.symbols}
            operands = [arrays[operand] for operand in producer.operands]
            arrays[needed] = interpreter.evaluate(producer.definition, operands, producer.attributes, symbols)
    result = knowledge.arrays[value] = arrays[value].view()
    result.flags.writeable = False
    return result


def ancestry(
    value: ir.Value, done: Container[ir.Value], leaves: Container[ir.Value] = ()
) -> Iterator[tuple[ir.Value, Op | None]]:
    """What `value` depends on, operands first, with each one's op. The caller adds each to `done`."""
    trace, stack = current(), [value]
    while stack:
        top = stack[-1]
        if top in done:
            stack.pop()
            continue
        producer = None if top in leaves else trace.producer(top)
        waiting = [operand for operand in producer.operands if operand not in done] if producer else []
        if waiting:
            stack += waiting
        else:
            yield stack.pop(), producer
