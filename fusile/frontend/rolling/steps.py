"""What is on a tape: ops and control flow that are not IR yet, and the values that they give."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from fusile.dialects import codec, sizes
from fusile.dialects.control import Body, Control
from fusile.dialects.flow import Frame
from fusile.dialects.opdef import Kind, OpDef
from fusile.dialects.sizes import Call, Size
from fusile.dialects.types import TensorType

Value: TypeAlias = Any
"""A `Node`, or a value that is IR already, such as an argument."""

POSITIONS = {("slice", "starts"), ("update_slice", "starts"), ("size", "value")}
"""The sizes that say where, and not how many. They may jump about from turn to turn."""
_IGNORED = {("constant", "value"), ("again", "number")}


class Form:
    """All that there is to a step, but for which values it takes."""

    def __init__(
        self, definition: OpDef | None, attributes: dict[str, Any], type_: Any, operands: Sequence[TensorType] = ()
    ) -> None:
        self.definition, self.attributes, self.type, self.operands = definition, attributes, type_, operands
        self.name = definition.name if definition else ""

    @functools.cached_property
    def parts(self) -> tuple[str, tuple[int, ...]]:
        """Its outline, which like steps share; and the numbers in its lengths, which they may change steadily."""
        numbers: list[int] = []
        outline: list[Any] = [self.name, outline_types([*self.operands, *filter(None, [self.type])], numbers)]
        for key, kind in self.definition.attributes.items() if self.definition else ():
            given = self.attributes[key]
            if kind in (Kind.SIZE, Kind.SIZES):
                for size in (given,) if kind is Kind.SIZE else given:
                    if (self.name, key) not in POSITIONS:
                        outline.append(_outline_size(size, numbers))
                    elif isinstance(size, int):
                        outline.append(())
                    else:
                        size -= sizes.constant_term(size)
                        outline.append(size if self.name == "size" else _outline_size(size, numbers))
            elif kind not in (Kind.SHAPE, Kind.DTYPE) and (self.name, key) not in _IGNORED:
                outline.append(given)
        return repr(outline), tuple(numbers)


class Node:
    """An op, and the value that it gives. One with no operands is on no tape, and is made wherever it is used."""

    __slots__ = ("form", "frame", "last", "location", "operands", "position")

    def __init__(self, form: Form, operands: tuple[Value, ...], location: ir.Location, frame: Frame) -> None:
        self.form, self.operands, self.location, self.frame = form, operands, location, frame
        self.position = -1
        self.last = -1
        """The position of the last step that uses it."""

    @property
    def type(self) -> ir.Type:
        return codec.encode_type(self.form.type)

    @property
    def results(self) -> Sequence[Node]:
        return (self,)


class Source(Node):
    """A constant, an iota or a size."""

    __slots__ = ()


class Operand(Source):
    """What the script computes or holds. Like ones on each turn of a loop become one argument together."""

    __slots__ = ("given",)
    given: str | np.ndarray
    """An expression in the script, or a constant array."""


class Result(Node):
    """Of control flow. If it is a loop's last carry, its operand is the first."""

    __slots__ = ()


class Compound:
    """A step with any number of results. Like steps have equal outlines in their `parts`."""

    operands: tuple[Value, ...]
    results: Sequence[Node]
    parts: tuple[Hashable, tuple[int, ...]]
    position = -1

    @property
    def form(self) -> Compound:
        return self


class Flow(Compound):
    """Control flow that the user or a transform asked for."""

    def __init__(self, control: Control, outline: Any) -> None:
        self.control, self._outline = control, outline
        self.operands, self.results = tuple(control.operands), control.results

    @functools.cached_property
    def parts(self) -> tuple[Hashable, tuple[int, ...]]:  # type: ignore[override]
        return self._outline(self.control), ()

    def on(self, operands: Sequence[Value]) -> Control:
        """The same control flow, on other operands."""
        remaining = iter(operands)

        def moved(field: Any) -> Any:
            if isinstance(field, Body):
                return field.moved(lambda _: next(remaining))
            if isinstance(field, list):
                return [next(remaining) for _ in field]
            return next(remaining) if isinstance(field, Node | ir.Value) else field

        # The fields are in the order of `operands`.
        fields = {name: moved(field) for name, field in vars(self.control).items() if name != "results"}
        return dataclasses.replace(self.control, **fields)


Step: TypeAlias = Node | Compound


def outline_types(types: Sequence[TensorType], numbers: list[int]) -> list[Any]:
    """Axes of 0 and 1 elements are told from the others, as they broadcast and fold differently."""
    return [(dtype.num, [_outline_length(size, numbers) for size in shape]) for shape, dtype in types]


def _outline_length(size: Size, numbers: list[int]) -> Any:
    return size if size in (0, 1) else _outline_size(size, numbers)


def _outline_size(size: Size, numbers: list[int]) -> Any:
    if isinstance(size, int):
        numbers.append(size)
        return ()
    numbers += numbers_in(size)
    return _without_numbers(size)


def _without_numbers(size: Size) -> tuple[Any, ...]:
    return tuple(
        [(a.function, _without_numbers(a.left), _without_numbers(a.right)) if isinstance(a, Call) else a for a in atoms]
        for atoms, _ in sizes.terms_of(size)
        if atoms
    )


def numbers_in(size: Size) -> Iterator[int]:
    """Its constant term, and then every other."""
    yield sizes.constant_term(size)
    for atoms, coefficient in sizes.terms_of(size):
        yield from [coefficient] if atoms else []
        for atom in atoms:
            if isinstance(atom, Call):
                yield from (*numbers_in(atom.left), *numbers_in(atom.right))


def with_numbers(size: Size, numbers: Iterator[Size]) -> Size:
    """`size`, with these in the places of `numbers_in(size)`."""

    def rebuilt(atom: str) -> Size:
        if not isinstance(atom, Call):
            return sizes.symbol(atom)
        combine = {"//": sizes.floor_divide, "min": sizes.minimum, "max": sizes.maximum}[atom.function]
        return combine(with_numbers(atom.left, numbers), with_numbers(atom.right, numbers))

    first = next(numbers)
    return first + sizes.total(next(numbers) * sizes.product(map(rebuilt, a)) for a, _ in sizes.terms_of(size) if a)
