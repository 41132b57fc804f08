"""Arrays entering and leaving a traced function."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from fusile.dialects.sizes import Size, minimum, product
from fusile.dialects.types import DType, Shape, contiguous_strides
from fusile.frontend.arrays import layout, values
from fusile.frontend.arrays.tracer import Buffer, Tracer
from fusile.frontend.trace import current


def wrap_input(value: ir.Value, strides: Shape, unit: int, *, writeable: bool, is_scalar: bool) -> Tracer:
    """The tracer for an array from outside, with `strides` of `unit` bytes. `is_scalar` marks a NumPy scalar."""
    trace = current()
    tracer = Tracer(Buffer(trace, trace.main, value, tuple(strides), value), writeable=writeable, is_scalar=is_scalar)
    tracer.unit = unit
    return tracer


def final_value(argument: Tracer) -> ir.Value | None:
    """The new contents of a tracer from `wrap_input`, in the shape that it came with, or None if it was not written."""
    buffer = argument.buffer
    return None if buffer.value is buffer.argument else buffer.value


@dataclass(frozen=True)
class Export:
    """How to make a result from the array that holds its memory.

    That array is an argument, or else a result of the program, in C order. The result is that array itself if
    `is_whole`, its one element as a NumPy scalar if `is_scalar`, and otherwise a view of it.
    """

    buffer: object
    """The same object for all results that share memory. The program should return `value` once for each buffer."""
    value: ir.Value
    """The argument as given to `wrap_input` if `is_argument`, and otherwise what the program must return."""
    is_argument: bool
    is_whole: bool
    is_scalar: bool
    dtype: DType
    """The view's."""
    offset: Size
    """From the array's first element to the view's. Like `strides`, it is in bytes."""
    shape: Shape
    strides: Shape
    writeable: bool


def export(tracer: Tracer) -> Export:
    """Where a result lives. Call it inside the trace, once the function has returned."""
    contents, writeable = tracer.load(), tracer.writeable or tracer.is_scalar
    if tracer.offset is None:
        tracer = Tracer.new(contents, tracer.order)
    buffer = tracer.buffer
    if buffer.twins:
        buffer.twins.note_return(buffer)
    if buffer.argument is not None:
        value, strides = buffer.argument, buffer.strides
    else:
        value = values.transpose(buffer.value, layout.memory_order(values.shape_of(buffer.value), buffer.strides))
        strides = contiguous_strides(values.shape_of(value))
    type_ = current().type_of(value)
    same = (tracer.sizes, tracer.dtype) == type_ and tracer.offset == 0
    same = same and all(size == 1 or a == b for size, a, b in zip(tracer.sizes, tracer.spacing, strides))
    is_whole = same and (not tracer.steps if buffer.argument is not None else writeable)
    assert tracer.offset is not None
    return Export(
        buffer,
        value,
        buffer.argument is not None,
        is_whole,
        tracer.is_scalar,
        tracer.dtype,
        # An empty slice may start outside its array.
        tracer.offset * minimum(1, product(tracer.sizes)),
        tracer.sizes,
        tracer.strides_in_bytes,
        writeable,
    )
