"""The types that a model declares, and the checks of a call against them."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import fusile as fs
from fusile.importers.onnx.errors import Unsupported
from fusile.importers.onnx.graph import Plan
from fusile.importers.onnx.narrow import Narrow, any_dtype_of, is_narrow
from fusile.importers.onnx.planning import settings_of
from fusile.importers.onnx.tensors import is_compiled, is_float
from fusile.nn.errors import bad_type, bad_value

_WRAPPERS = {"sequence_type": "sequence", "optional_type": "optional"}


@dataclass(frozen=True)
class ValueType:
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    """A string names a size, and None leaves it open."""
    wrappers: tuple[str, ...] = ()
    """From the outside in, the sequences and optionals that hold the tensors."""

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return " of ".join([*self.wrappers, f"{self.dtype or 'any'}[{', '.join(sizes)}]"])


@dataclass(frozen=True, eq=False)
class Interface:
    _is_immutable_throughout: ClassVar[bool] = True

    inputs: tuple[str, ...]
    """In the order of a call: those with no default, and then those with one."""
    required: int
    weights: tuple[str, ...]
    types: dict[str, ValueType]
    """Of all that a call may give by name: the inputs, the weights and the key."""
    outputs: tuple[tuple[str, ValueType], ...]
    fixed: frozenset[str]
    """What is computed into a shape or an axis."""
    symbols: dict[str, str]
    """A name that the compiler accepts, for each that the model gives to a size."""
    key: str | None
    """What a call names its random key, if the model has a node that may draw."""

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The checked values of a call, by name and in its order."""
        if len(positional) > len(self.inputs):
            raise self._misuse(f"The model has {len(self.inputs)} inputs, but {len(positional)} are given.")
        given = dict(zip(self.inputs, positional))
        for name, value in named.items():
            if name not in self.types or name in given:
                raise self._misuse(f"{name!r} is given twice." if name in given else f"{name!r} is not an input.")
            given[name] = value
        for name in self.inputs[: self.required]:
            if name not in given and self.types[name].wrappers[:1] != ("optional",):
                raise self._misuse(f"The input {name!r} is missing.")
        if self.key in given and np.isscalar(seed := given[self.key]):
            cause = f"{self.key!r} is a uint32 array of two numbers, but is given {seed!r}."
            raise bad_type(cause, f"make it from a seed, as in {self.key}=fs.random.key(0).")
        return {name: _checked(value, self.types[name], name) for name, value in given.items()}

    def axes(self, given: Mapping[str, Any]) -> tuple[tuple[tuple[int, str], ...], ...]:
        """For each value, the axes that the model leaves open, with their symbols.

        Models reuse a name for sizes that may differ, so axes that differ in this call get symbols of their own.
        """
        seen: dict[str, list[Any]] = {}
        found = []
        for name, value in given.items():
            type_, axes = self.types[name], []
            for axis, size in enumerate(() if type_.wrappers else type_.shape or ()):
                if isinstance(size, str):
                    sizes = seen.setdefault(size, [])
                    sizes += [value.shape[axis]] * (value.shape[axis] not in sizes)
                    axes.append((axis, self.symbols[size] + "_" * sizes.index(value.shape[axis])))
                elif size is None:
                    axes.append((axis, self._unnamed(name, axis)))
            found.append(tuple(axes))
        return tuple(found)

    def spec(self, name: str) -> fs.Spec:
        type_ = self.types[name]
        if type_.wrappers or type_.dtype is None or type_.shape is None:
            raise bad_type(f"The input {name!r} is a {type_}, which no Spec describes.", "pass example inputs.")
        named = [self.symbols[size] if isinstance(size, str) else size for size in type_.shape]
        sizes = [self._unnamed(name, axis) if size is None else size for axis, size in enumerate(named)]
        return fs.Spec(sizes, type_.dtype)

    def results(self, values: Sequence[Any]) -> list[Any]:
        return [_owned(value, type_, name) for value, (name, type_) in zip(values, self.outputs)]

    def described(self) -> str:
        return ", ".join(f"{name}: {self.types[name]}" for name in self.inputs[: self.required])

    def _unnamed(self, name: str, axis: int) -> str:
        return f"input{self.inputs.index(name)}_axis{axis}"

    def _misuse(self, cause: str) -> fs.Error:
        return bad_type(cause, f"pass these, in order or by name: {self.described() or 'it needs none'}.")


def interface_of(proto: Any, plan: Plan, arrays: Mapping[str, np.ndarray]) -> Interface:
    """The interface of a `GraphProto`."""
    types = {value.name: _declared(value, value.name, plan) for value in proto.input}
    outputs = tuple((value.name, _declared(value, name, plan)) for value, name in zip(proto.output, plan.graph.outputs))
    required = [name for name in types if name not in arrays]
    inputs = (*required, *(name for name in types if name in arrays))
    fixed = frozenset(settings_of([*plan.folded, *plan.graph.walk()], plan.dependence))
    stored = (tensor.name for tensor in proto.initializer if tensor.name in arrays and tensor.name not in fixed)
    weights = tuple(name for name in stored if is_float(arrays[name].dtype) and arrays[name].ndim)
    types = {name: ValueType(arrays[name].dtype, arrays[name].shape) for name in weights} | types
    for name in plan.graph.outputs:
        if name in arrays and not is_compiled(arrays[name].dtype) and not is_narrow(arrays[name].dtype):
            raise _refusal(f"the element type {arrays[name].dtype}", name, plan)
    symbols: dict[str, str] = {}
    for size in (size for type_ in types.values() for size in type_.shape or () if isinstance(size, str)):
        if size not in symbols:
            symbols[size] = _symbol(size, len(symbols))
    key = None
    if plan.graph.draws or any("key" in node.attributes for node in plan.folded):
        key = next(name for count in itertools.count() if (name := "key" + "_" * count) not in types)
        types[key] = ValueType(np.dtype(np.uint32), (2,))
    return Interface(inputs, len(required), weights, types, outputs, fixed, symbols, key)


def _symbol(name: str, number: int) -> str:
    """Only the names that are made here end in digits after an underscore, so none is taken twice."""
    is_plain = re.fullmatch(r"[A-Za-z]+(_[A-Za-z]+)*", name) and not keyword.iskeyword(name)
    return name if is_plain and name not in ("min", "max") else f"size_{number}"


def _declared(value: Any, name: str, plan: Plan) -> ValueType:
    proto, wrappers = value.type, []
    while (kind := proto.WhichOneof("value")) in _WRAPPERS:
        wrappers.append(_WRAPPERS[kind])
        proto = getattr(proto, kind).elem_type
    try:
        if kind not in ("tensor_type", None):
            raise Unsupported(f"a value of {kind.replace('_', ' ')}")
        dtype = any_dtype_of(proto.tensor_type.elem_type) if proto.tensor_type.elem_type else None
    except Unsupported as error:
        raise _refusal(str(error), name, plan) from None
    shape = tuple(map(_size, proto.tensor_type.shape.dim)) if proto.tensor_type.HasField("shape") else None
    return ValueType(dtype, shape, tuple(wrappers))


def _size(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return str(dimension.dim_param) or None


def _refusal(what: str, name: str, plan: Plan) -> Unsupported:
    nodes = [*plan.folded, *plan.graph.walk()]
    users = dict.fromkeys(node.op_type for node in nodes if name in (*node.inputs, *node.outputs))
    return Unsupported(f"{' or '.join(users) or 'A model'} is not supported with {what}, which {name!r} has.")


def _checked(value: Any, type_: ValueType, name: str) -> Any:
    if type_.wrappers:
        # Sequences often declare the shape of their first tensor alone.
        inner = ValueType(type_.dtype, None, type_.wrappers[1:])
        if type_.wrappers[0] == "optional":
            return None if value is None else _checked(value, inner, name)
        if not isinstance(value, list | tuple):
            raise bad_type(f"The input {name!r} is a {type_}, but is given a {type(value).__name__}.", "pass a list.")
        return [_checked(item, inner, name) for item in value]
    if not isinstance(value, np.ndarray | fs.Spec | fs.DeviceArray):
        value = _converted(value, type_, name)
    if type_.dtype is not None and value.dtype != type_.dtype and value.dtype.newbyteorder("=") != type_.dtype:
        cause = f"The input {name!r} is a {type_}, but is given {value.dtype}."
        raise bad_type(cause, f'convert it with .astype("{type_.dtype}").')
    if type_.shape is not None and not _fits(value.shape, type_.shape):
        raise bad_value(f"The input {name!r} is a {type_}, but is given the shape {value.shape}.", "reshape it.")
    return value


def _fits(shape: Sequence[Any], declared: Sequence[Any]) -> bool:
    return len(shape) == len(declared) and all(a == b for a, b in zip(shape, declared) if isinstance(b, int))


def _converted(value: Any, type_: ValueType, name: str) -> Any:
    """Python's numbers have no dtype of their own, so they take the declared one if it is of their kind or wider."""
    if value is not None and not isinstance(value, str | bytes | Mapping):
        try:
            array = np.asarray(value)
            if type_.dtype is None or not isinstance(value, list | tuple | range | int | float | complex):
                return array
            kinds = "biufc" if type_.dtype.kind == "c" else "biuf" if is_float(type_.dtype) else "biu"
            if array.dtype.kind in ("b" if type_.dtype.kind == "b" else kinds) or array.size == 0:
                return np.asarray(value, type_.dtype)
        except (ValueError, OverflowError) as error:
            raise bad_value(f"The input {name!r} cannot be made a {type_}: {error}.") from error
    raise bad_type(f"The input {name!r} is a {type_}, but is given a {type(value).__name__}.", "pass a NumPy array.")


def _owned(value: Any, type_: ValueType, name: str) -> Any:
    """An output may be an input, a weight or a view, so the caller gets a copy. Compiled, that fuses away."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_owned(item, type_, name) for item in value]
    if type_.dtype is not None and value.dtype != type_.dtype:
        raise bad_type(f"The model declares its output {name!r} as {type_.dtype}, but its nodes make {value.dtype}.")
    if isinstance(value, Narrow):
        return Narrow(np.array(value.codes, order="C"), value.dtype)
    return np.array(value, order="C")
