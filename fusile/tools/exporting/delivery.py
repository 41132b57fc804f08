"""How each result gets from where the program leaves it into a buffer of the caller's.

The JIT may return any view of a new array or of an argument. Where that is a whole new array in C order, the program
writes the caller's buffer itself. Anything else is copied afterwards.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusile.backends.cpu.launcher import Signature
from fusile.dialects import sizes
from fusile.dialects.sizes import Size
from fusile.dialects.types import DTYPES, Shape, TensorType
from fusile.errors import Error, make_error
from fusile.frontend.arrays import Tracer
from fusile.frontend.outline import Fixed, Foreign, Found, Memory, Node, Number, Outline, Part, View, byte_strides
from fusile.tools.exporting.interface import NUMBER_DTYPES, Parameter, Role, bytes_of
from fusile.tools.exporting.paths import is_under, root_of

Source = View | Number | Fixed


@dataclasses.dataclass(frozen=True)
class Temporary:
    number: int


Place = int | Temporary | Memory | Number | bytes
"""A parameter by its position, or memory of the export's own: a baked operand, a computed number or a constant."""


class Copy(NamedTuple):
    type: TensorType
    target: Place
    target_strides: Shape
    source: Place
    source_strides: Shape
    offset: Size = 0


class Delivery:
    """`inputs` are the parameters that Python passes. `positions` has the place of each array in the launch."""

    def __init__(
        self, outline: Outline, signature: Signature, inputs: Sequence[Parameter], positions: Mapping[int, int]
    ) -> None:
        self.parameters = list(inputs)
        """With the outputs after them."""
        self.homes: dict[Memory, int | Temporary] = {}
        """Where each array of the launch is, unless it is baked in."""
        self.temporaries: list[Size] = []
        """The bytes of each."""
        self.before: list[Copy] = []
        self.after: list[Copy] = []
        self.results: dict[str, int] = {}
        """By path, the parameter that holds each leaf of the result."""
        self._outline, self._signature = outline, signature
        self._roots = [*outline.positional, *outline.keywords]
        self._own = {number: self._admit(number, position) for number, position in positions.items()}
        self._numbers = {inputs[number].path: number for number in positions}
        self._finals: dict[int, Source] = {}
        """What each parameter that is written must hold in the end."""
        self._take_stores()
        leaves = dict(self._leaves(outline.result, "result"))
        self._take_donations(leaves)
        for number, view in self._own.items():
            if view.memory.number in signature.written:
                self._finals.setdefault(number, view)
        for path, source in leaves.items():
            self._give_parameter(path, source)
        self._plan_copies()

    def _admit(self, number: int, position: int) -> View:
        """The program may want gaps, or another order of the axes than C's, and then gets a copy."""
        type_, memory = self._signature.arguments[position], Memory(True, position)
        strides = tuple(stride * type_.dtype.itemsize for stride in self._signature.strides[position])
        view = View(memory, type_.dtype, type_.shape, strides)
        if _is_in_c_order(view):
            self.homes[memory] = number
        elif (extent := _extent(type_.shape, self._signature.strides[position])) is not None:
            self.homes[memory] = self._temporary(TensorType((extent,), type_.dtype))
            self.before.append(Copy(type_, self.homes[memory], strides, number, byte_strides(*type_)))
        else:
            cause = f"`{self.parameters[number].path}` was compiled with an axis that is reversed or broadcast."
            raise make_error(cause, "compile for np.ascontiguousarray of it, or for a Spec.", ValueError)
        return view

    def _take_stores(self) -> None:
        """`params[key] = new` is, to C, a write to that buffer."""
        stores = self._outline.stores
        for root, part in stores.items():
            if root_of(root, self._roots) is None or isinstance(part, Foreign):
                raise _unsupported_store(root)
            old = {path for path in self._numbers if is_under(path, root)}
            new = dict(self._leaves(part, root, is_stored=True))
            if not old or old != new.keys():
                raise _unsupported_store(root)
            for path, source in new.items():
                if _type_of(source, path) != self.parameters[self._numbers[path]].type:
                    raise _unsupported_store(path)
                if not _is_same(source, self._own[self._numbers[path]]):
                    self._finals[self._numbers[path]] = source

    def _leaves(self, part: Part, path: str, is_stored: bool = False, is_field: bool = False) -> Iterator[_Leaf]:
        """As in any pytree, a constant number in a dataclass is structure."""
        match part:
            case Node():
                is_field = is_field or part.is_record and not issubclass(part.kind, tuple)
                for key, item in part.items.items():
                    yield from self._leaves(item, path + part.step(key), is_stored, is_field)
            case Found() if root_of(part.path, self._roots) is not None:
                if is_stored and part.path != path and any(is_under(at, part.path) for at in self._outline.stores):
                    raise _unsupported_store(path)
                for name, number in self._numbers.items():
                    if is_under(name, part.path):
                        source = self._own[number] if is_stored else self._finals.get(number, self._own[number])
                        yield path + name.removeprefix(part.path), source
            case Found():
                raise _unsupported_result(path, f"`{part.path}`, an object that the function captures")
            case Foreign():
                what = "a view of a byte-swapped or misaligned array" * issubclass(part.kind, Tracer)
                raise _unsupported_result(path, what or f"a {part.kind.__name__}")
            case Fixed(value):
                if isinstance(value, np.generic) or type(value) in NUMBER_DTYPES and not is_field:
                    yield path, part
            case _:
                yield path, part

    def _take_donations(self, leaves: Mapping[str, Source]) -> None:
        """A donated pytree ends up holding the part of the result that is like it, whichever memory the JIT reused."""
        donated = [n for n, view in self._own.items() if view.memory.number in self._outline.donated]
        for root, group in itertools.groupby(donated, lambda n: root_of(self.parameters[n].path, self._roots) or ""):
            numbers = {self.parameters[number].path.removeprefix(root): number for number in group}
            if (like := self._part_like(numbers, leaves)) is not None:
                self.results |= {like + ending: number for ending, number in numbers.items()}
        holders = {self._own[number].memory: number for number in set(donated) - set(self.results.values())}
        for path, source in leaves.items():
            if path not in self.results and isinstance(source, View) and source.memory in holders:
                if _is_same(source, self._own[holders[source.memory]]):
                    self.results[path] = holders.pop(source.memory)
        for number in donated:
            is_ours = number not in self._finals and self._own[number].memory.number not in self._outline.written
            self.parameters[number] = dataclasses.replace(self.parameters[number], is_donated=is_ours)
        self._finals |= {number: leaves[path] for path, number in self.results.items()}

    def _part_like(self, numbers: Mapping[str, int], leaves: Mapping[str, Source]) -> str | None:
        """The path of a part of the result that has these leaves, by the ends of their paths. Most are in place."""
        first, scores = next(iter(numbers)), {}
        for start in (path.removesuffix(first) for path in leaves if path.endswith(first)):
            pairs = [(start + ending, number) for ending, number in numbers.items()]
            if all(self._suits(number, path, leaves) for path, number in pairs):
                sources = ((leaves[path], self._own[number]) for path, number in pairs)
                scores[start] = sum(isinstance(a, View) and a.memory == b.memory for a, b in sources)
        best = max(scores, key=scores.__getitem__, default=None)
        return best if best is not None and (scores[best] or first) else None

    def _suits(self, number: int, path: str, leaves: Mapping[str, Source]) -> bool:
        if path not in leaves or path in self.results:
            return False
        own = self._own[number]
        if number in self._finals or own.memory.number in self._outline.written:
            return _is_same(leaves[path], self._finals.get(number, own))
        return _type_of(leaves[path], path) == self.parameters[number].type

    def _give_parameter(self, path: str, source: Source) -> None:
        if path not in self.results:
            free = (n for n in self._own if n in self._finals and not self.parameters[n].holds)
            number = next((n for n in free if _is_same(source, self._finals[n])), len(self.parameters))
            self.results[path] = number
        number = self.results[path]
        if number < len(self.parameters):
            self.parameters[number] = dataclasses.replace(self.parameters[number], holds=path)
            return
        type_ = _type_of(source, path)
        self.parameters.append(Parameter(path, Role.OUTPUT, type_))
        self._finals[number] = source
        if isinstance(source, View) and not source.memory.is_argument and _is_in_c_order(source):
            if bytes_of(type_) == bytes_of(self._signature.results[source.memory.number]):
                self.homes.setdefault(source.memory, number)

    def _plan_copies(self) -> None:
        for number, type_ in enumerate(self._signature.results):
            if Memory(False, number) not in self.homes:
                self.homes[Memory(False, number)] = self._temporary(type_)
        copies = [copy for number, source in self._finals.items() if (copy := self._copy(number, source))]
        overwritten = {copy.target for copy in copies if copy.target in self._own}
        last: list[Copy] = []
        for copy in copies:
            if copy.target in overwritten and copy.source in overwritten:  # Its source may go first, as in a swap.
                saved = self._temporary(copy.type)
                self.after.append(copy._replace(target=saved))
                copy = copy._replace(source=saved, source_strides=copy.target_strides, offset=0)
            (last if copy.target in overwritten else self.after).append(copy)
        self.after += last
        for number in self._finals.keys() & self._own.keys():
            self.parameters[number] = dataclasses.replace(self.parameters[number], role=Role.INOUT)

    def _copy(self, number: int, source: Source) -> Copy | None:
        type_ = self.parameters[number].type
        if not isinstance(source, View):
            place = source if isinstance(source, Number) else np.asarray(source.value, type_.dtype).tobytes()
            return Copy(type_, number, (), place, ())
        home = self.homes.get(source.memory, source.memory)
        if home == number and _is_in_c_order(source):
            return None
        return Copy(type_, number, byte_strides(*type_), home, source.strides, source.offset)

    def _temporary(self, type_: TensorType) -> Temporary:
        self.temporaries.append(bytes_of(type_))
        return Temporary(len(self.temporaries) - 1)


_Leaf = tuple[str, Source]


def _is_in_c_order(view: View) -> bool:
    return _is_same(view, View(view.memory, view.dtype, view.shape, byte_strides(view.shape, view.dtype)))


def _extent(shape: Shape, strides: Shape) -> Size | None:
    """The elements from the first to the last, if each has a place of its own and no axis runs backwards."""
    left = [axis for axis, size in enumerate(shape) if size != 1]
    extent: Size = 1
    while (axis := next((axis for axis in left if strides[axis] == extent), None)) is not None:
        left.remove(axis)
        extent = extent * shape[axis]
    for axis in sorted(left, key=lambda axis: sizes.constant_term(strides[axis])):
        if not sizes.is_nonnegative(strides[axis] - extent):
            return None
        extent = extent + strides[axis] * sizes.maximum(shape[axis] - 1, 0)
    return extent


def _is_same(a: Source, b: Source) -> bool:
    if not isinstance(a, View) or not isinstance(b, View):
        return False
    if (a.memory, a.dtype, a.shape) != (b.memory, b.dtype, b.shape):
        return False
    return (
        0 in a.shape or a.offset == b.offset and all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides))
    )


def _type_of(source: Source, path: str) -> TensorType:
    if isinstance(source, View):
        return TensorType(source.shape, source.dtype)
    if isinstance(source, Number):
        return TensorType((), NUMBER_DTYPES[source.python_type])
    dtype = np.asarray(source.value).dtype
    if dtype not in DTYPES or dtype != NUMBER_DTYPES.get(type(source.value), dtype):
        raise _unsupported_result(path, f"{source.value!r}")
    return TensorType((), dtype)


def _unsupported_result(path: str, what: str) -> Error:
    cause = f"`{path}` is {what}, which cannot be given to C."
    return make_error(cause, "return arrays and numbers, in tuples, lists, dicts or dataclasses.", TypeError)


def _unsupported_store(path: str) -> Error:
    return make_error(
        f"The function changes `{path}` in a way that an export cannot: it can only write the arrays that are passed.",
        "pass that state as arrays, and return its new value.",
    )
