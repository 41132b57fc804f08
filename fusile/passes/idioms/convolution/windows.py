"""Recognises an operand as windows over an array, however they were sliced, transposed and reshaped on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from mlir import ir

from fusile.dialects.array import split_subscripts
from fusile.dialects.reading import Op, type_of
from fusile.dialects.sizes import Size, exact_quotient, product
from fusile.dialects.types import Shape

Producer: TypeAlias = Callable[[ir.Value], Op | None]

_VIEWS = ("window", "slice", "transpose", "reshape", "broadcast", "cast")


@dataclass(eq=False)
class Factor:
    """One loop over the windows: `extent` steps of `step` along an axis of their source."""

    axis: int
    extent: Size
    step: Size


class Windows(NamedTuple):
    source: ir.Value
    ops: list[Op]
    """From the source to the operand."""
    starts: list[Size]
    """Where the first element lies in the source."""
    axes: list[list[Factor]]
    """For each axis of the operand, the loops that a reshape merged into it. One of size 1 has none."""


class Convolution(NamedTuple):
    """A contraction, one of whose operands is windows. A weight gradient is one too, with the cotangent as kernel."""

    windows: Windows
    side: int
    labels: tuple[str, str, str]
    """Of the windows, the kernel and the result."""
    sizes: dict[str, Size]

    @property
    def places(self) -> list[Factor]:
        """The loops of the result that only the windows have."""
        return [factor for label, factor in self._factors() if label not in self.labels[1]]

    @property
    def taps(self) -> list[Factor]:
        """The loops that are summed."""
        return [factor for label, factor in self._factors() if label not in self.labels[2]]

    @property
    def slides(self) -> list[tuple[Factor, Factor]]:
        """The places and taps that run along the same axis of the source."""
        return [(place, tap) for place in self.places for tap in self.taps if place.axis == tap.axis]

    @property
    def summed_channels(self) -> list[Factor]:
        """The taps that do not slide."""
        return [tap for tap in self.taps if all(tap.axis != place.axis for place in self.places)]

    @property
    def outputs(self) -> Size:
        """How many results share each window: the output channels of a group."""
        return product(self.sizes[label] for label in self.labels[1] if label not in self.labels[0])

    @property
    def groups(self) -> Size:
        return product(self.sizes[label] for label in self.labels[2] if all(label in part for part in self.labels))

    def _factors(self) -> Iterator[tuple[str, Factor]]:
        return ((label, factor) for label, axis in zip(self.labels[0], self.windows.axes) for factor in axis)


def convolution_of(op: Op, producer: Producer) -> Convolution | str | None:
    """For a contraction. A string says why its windows cannot be followed, and None that it has none."""
    *parts, result = split_subscripts(op.attributes["subscripts"])
    for number in (0, 1):
        if windows := windows_of(op.operands[number], producer):
            if isinstance(windows, str):
                return windows
            sizes = {label: size for x, part in zip(op.operands, parts) for label, size in zip(part, type_of(x).shape)}
            return Convolution(windows, number, (parts[number], parts[1 - number], result), sizes)
    return None


def windows_of(value: ir.Value, producer: Producer) -> Windows | str | None:
    ops = []
    while (op := producer(value)) is not None and op.name in _VIEWS:
        ops.append(op)
        (value,) = op.operands
    while ops and ops[-1].name != "window":
        ops.pop()
    return _follow(ops[::-1]) if ops else None


def _follow(ops: list[Op]) -> Windows | str:
    source = ops[0].operands[0]
    axes = [[Factor(axis, size, 1)] for axis, size in enumerate(type_of(source).shape)]
    starts: list[Size] = [0] * len(axes)
    for op in ops:
        shape, attributes = op.type.shape, op.attributes
        if op.name == "transpose":
            axes = [axes[axis] for axis in attributes["permutation"]]
        elif op.name == "window":
            axis = attributes["axis"]
            if len(axes[axis]) > 1:
                return "a window slides along an axis that a reshape merged"
            axes.append([replace(factor, extent=shape[-1]) for factor in axes[axis]])
            axes[axis] = [replace(factor, extent=shape[axis]) for factor in axes[axis]]
        elif op.name == "slice":
            for axis, (start, step, size) in enumerate(zip(attributes["starts"], attributes["steps"], shape)):
                if len(axes[axis]) == 1:
                    (factor,) = axes[axis]
                    starts[factor.axis] += start * factor.step
                    axes[axis] = [Factor(factor.axis, size, step * factor.step)]
                elif (start, step, size) != (0, 1, _extent(axes[axis])) and axes[axis]:
                    return "the windows are sliced after a reshape has merged their axes"
        elif op.name == "broadcast" and op.type.size != type_of(op.operands[0]).size:
            return "the windows are broadcast"
        elif op.name != "cast":
            regrouped = _regroup([factor for axis in axes for factor in axis if factor.extent != 1], shape)
            if regrouped is None:
                return "a reshape cuts across the axes of the windows"
            axes = regrouped
    return Windows(source, ops, starts, [[factor for factor in axis if factor.extent != 1] for axis in axes])


def _regroup(factors: list[Factor], shape: Shape) -> list[list[Factor]] | None:
    axes: list[list[Factor]] = []
    for size in shape:
        axes.append([])
        while size != 1 and factors:
            factor = factors.pop(0)
            if rest := exact_quotient(size, factor.extent):
                axes[-1].append(factor)
                size = rest
            elif inner := exact_quotient(factor.extent, size):
                axes[-1].append(Factor(factor.axis, size, factor.step * inner))
                factors.insert(0, replace(factor, extent=inner))
                size = 1
            else:
                return None
    return None if factors or [_extent(axis) for axis in axes] != list(shape) else axes


def _extent(factors: list[Factor]) -> Size:
    return product(factor.extent for factor in factors)
