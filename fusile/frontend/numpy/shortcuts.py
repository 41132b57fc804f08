"""Short ways through arithmetic and basic indexing, which are most of the time that it takes to trace a long loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fusile.dialects.types import Shape
from fusile.frontend.arrays.dispatch import METHODS
from fusile.frontend.arrays.tracer import Buffer, Tracer
from fusile.frontend.arrays.views import Region
from fusile.frontend.rolling.steps import Form, Node, Source, Value
from fusile.frontend.scalars import Scalar
from fusile.frontend.trace import Trace

_DEEPEST = 3
_MOST_RECIPES = 4096
_ALL = slice(None)
_BOUNDS = frozenset({int, type(None)})


class _Recipe(NamedTuple):
    """An op. Each operand is another, a `Source`, or the position of one of the operator's own."""

    form: Form
    operands: tuple[_Recipe | Source | int, ...]


def _remembering(method: Callable[..., Any], is_in_place: bool) -> Callable[..., Any]:
    """An operator that makes again the ops which it made for operands of the same kind, without working them out."""

    def apply(self: Tracer, other: Any) -> Any:
        own, theirs = _kind(self), _kind(other)
        if own is None or theirs is None or is_in_place and not self.is_scalar:
            return method(self, other)
        trace, loaded = self.buffer.trace, [self.load(), other.load()] if type(other) is Tracer else [self.load()]
        if known := trace.recipes.get(key := (method, own, theirs)):
            recipe, strides, is_scalar = known
            trace.locate()
            return Tracer(Buffer(trace, trace.scope, _follow(recipe, loaded, trace), strides), is_scalar=is_scalar)
        result = method(self, other)
        # What is made from a constant may have been folded, and the ops would not tell two equal operands apart.
        is_general = len(set(loaded)) == len(loaded) and Source not in map(type, loaded)
        if is_general and type(recipe := _recipe_of(result.buffer.value, loaded, _DEEPEST)) is _Recipe:
            if len(trace.recipes) >= _MOST_RECIPES:
                trace.recipes.clear()
            trace.recipes[key] = recipe, result.spacing, result.is_scalar
        return result

    return apply


def _kind(item: Any) -> Hashable:
    """All that an operator may ask about an operand. None for one that has more to it."""
    kind = type(item)
    if kind is Tracer:
        return None if item.is_weak else (item.dtype, item.sizes, item.spacing, item.unit, item.is_scalar)
    if kind is Scalar:
        return None if item.is_size or item.python_type is not float else (item.variable,)
    return item.hex() if kind is float else item if kind is int else None


def _recipe_of(value: Value, loaded: list[Value], depth: int) -> Any:
    if value in loaded:
        return loaded.index(value)
    if isinstance(value, Source):
        return value
    if type(value) is not Node or not depth:
        return None
    operands = tuple(_recipe_of(x, loaded, depth - 1) for x in value.operands)
    return None if None in operands else _Recipe(value.form, operands)


def _follow(recipe: Any, loaded: list[Value], trace: Trace) -> Value:
    operands = [
        loaded[x] if type(x) is int else _follow(x, loaded, trace) if type(x) is _Recipe else x for x in recipe[1]
    ]
    trace.budget.count_op()
    return trace.builder.op_of(recipe.form, tuple(operands))


def _region(shape: Shape, key: Any) -> Region | None:
    """What a key of Python's integers and slices selects from fixed sizes. None for any other, and for a mistake."""
    items = key if type(key) is tuple else (key,)
    if len(items) > len(shape) or not shape:
        return None
    starts, steps, axes, lengths = [], [], list[int | None](), list[int]()
    for item, size in zip((*items, *[_ALL] * (len(shape) - len(items))), shape):
        if type(size) is not int:
            return None
        if type(item) is int and -size <= item < size:
            start, step, axis = item % size, 1, None
        elif (
            type(item) is slice and _BOUNDS.issuperset(map(type, (item.start, item.stop, item.step))) and item.step != 0
        ):
            span, axis = range(size)[item], len(lengths)
            start, step = (span.start, span.step) if span else (0, 1)
            lengths.append(len(span))
        else:
            return None
        starts.append(start)
        steps.append(step)
        axes.append(axis)
    return Region(tuple(lengths), tuple(starts), tuple(steps), tuple(axes))


def _getitem(x: Tracer, key: Any) -> Any:
    if type(x) is not Tracer or (region := _region(x.sizes, key)) is None:
        return METHODS["__getitem__"](x, key)
    view = x.region(region)
    return view if region.shape else Tracer.new(view.load(), scalar=True)


def _setitem(x: Tracer, key: Any, item: Any) -> None:
    """A value that needs no conversion. If it is a view of `x`, it may be the very place that it is assigned to."""
    is_plain = type(x) is type(item) is Tracer and item.dtype == x.dtype and item.buffer is not x.buffer
    if is_plain and (region := _region(x.sizes, key)) and region.shape == item.sizes and not item.is_weak:
        if region.shape or item.is_scalar:
            return x.region(region).store(item.load())
    return METHODS["__setitem__"](x, key, item)


def _install() -> None:
    for name in (f"__{side}{stem}__" for stem in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")):
        setattr(Tracer, name, _remembering(getattr(Tracer, name), name.startswith("__i")))
    for name, function in (("__getitem__", _getitem), ("__setitem__", _setitem)):
        setattr(Tracer, name, function)


_install()
