"""`vmap`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from fusile.dialects.sizes import Size
from fusile.dialects.types import TensorType
from fusile.frontend import attributes, pytrees, trees
from fusile.frontend.arrays import values
from fusile.frontend.arrays.convert import to_size
from fusile.frontend.pytrees import spell
from fusile.frontend.signature import Signature
from fusile.frontend.trace import current, fail
from fusile.frontend.transforms.bodies import invoke, require_array, split, trace_body
from fusile.frontend.transforms.picking import Picked
from fusile.frontend.transforms.transformed import Transformed
from fusile.passes.batch import batch, place_batch


class _Leaf(NamedTuple):
    path: str
    item: Any
    axis: int | None


def vmap(fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None) -> Transformed:
    """The function that applies `fun` to each member of a batch, and stacks the results. It has no loop over them.

    `in_axes` says where the batch is in the positional arguments: one axis for all, or a tuple with an entry for each.
    An entry is an axis, None for what the members share, or a pytree of those that is a prefix of the argument.
    Keyword arguments have the batch at axis 0. `out_axes` says likewise where it goes in the result. `axis_size` is
    the number of members, and is needed only if no argument is mapped.
    """
    if not (_is_axis(in_axes) or isinstance(in_axes, tuple | list)):
        cause = f"in_axes must be an integer, None, or a tuple with an entry for each argument, not {in_axes!r}."
        raise fail(cause, "for one argument that is a pytree, write in_axes=(axes,).", TypeError)
    if not _is_axis(axis_size):
        raise fail(f"axis_size={axis_size!r} is not an integer.", "pass the number of members.", TypeError)
    options = _checked(in_axes, "in_axes"), _checked(out_axes, "out_axes"), axis_size
    return Transformed("vmap", fun, functools.partial(_map, *options))


def _is_axis(item: Any) -> bool:
    kind = attributes.type_of(item)
    return item is None or kind is int or issubclass(kind, np.integer)


def _checked(axes: Any, name: str) -> Any:
    """A copy, which no later edit reaches, with Python's own integers."""
    found, structure = pytrees.flatten(axes, _is_axis)
    for path, axis in found:
        if not _is_axis(axis):
            raise fail(f"`{spell(name, path)}` is {trees.abridged(axis)}.", "use an integer or None.", TypeError)
    return structure.unflatten(None if axis is None else operator.index(axis) for _, axis in found)


def _leaves(axes: Any, tree: Any, option: str, name: str) -> list[_Leaf]:
    """Each leaf of `tree`, with the axis that the prefix `axes` has above it."""
    found, prefix = pytrees.flatten(axes, _is_axis)
    by_path = {path: axis for (path, axis), _ in zip(found, pytrees.matched(prefix, tree, option, name), strict=True)}
    return [
        _Leaf(spell(name, path), item, next(by_path[path[:n]] for n in range(len(path) + 1) if path[:n] in by_path))
        for path, item in pytrees.flatten(tree)[0]
    ]


def _argument_leaves(in_axes: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Leaf]:
    """In the order of the leaves of `(args, kwargs)`."""
    each = [in_axes] * len(args) if _is_axis(in_axes) else in_axes
    if len(each) != len(args):
        cause = f"in_axes has {len(each)} entries, but the call has {len(args)} positional arguments."
        raise fail(cause, "give an entry for each of those. Keyword arguments are mapped over axis 0.", ValueError)
    name_at = Signature(function, (), None, ()).name_at
    groups = [_leaves(each[n], argument, f"in_axes[{n}]", name_at(n)) for n, argument in enumerate(args)]
    groups += [_leaves(0, kwargs[key], "in_axes", key) for key in sorted(kwargs)]
    return [leaf for group in groups for leaf in group]


def _map(
    in_axes: Any, out_axes: Any, axis_size: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    leaves = _argument_leaves(in_axes, function, args, kwargs)
    arguments = Picked((args, kwargs), [leaf.axis is not None for leaf in leaves])
    mapped = [leaf for leaf in leaves if leaf.axis is not None]
    for leaf in mapped:
        require_array(leaf.item, leaf.path)
    given = split(arguments.leaves, "arguments")
    axes = [_input_axis(leaf, type_) for leaf, type_ in zip(mapped, given.types)]
    size = _size(axis_size, [(leaf, type_.shape[axis]) for leaf, type_, axis in zip(mapped, given.types, axes)])
    types, batches = [], []
    for value, (shape, dtype), axis in zip(given.values, given.types, axes):
        types.append(TensorType(shape[:axis] + shape[axis + 1 :], dtype))
        batches.append(values.restate(value, (*shape[:axis], size, *shape[axis + 1 :])))

    def member(rows: list[Any]) -> Any:
        args, kwargs = arguments.replaced(rows)
        return invoke(function, *args, **kwargs)

    # A row of a vector is a scalar, as it is in a Python loop.
    body, result = trace_body(member, [dataclasses.replace(given, scalars=[True] * len(types))], types, "member")
    made = batch(current().builder, body, batches, axes, size)
    wanted = _leaves(out_axes, result.rebuild([value for value, _ in made]), "out_axes", "result")
    return result.rebuild([_placed(leaf, value, axis, size) for leaf, (value, axis) in zip(wanted, made)])


def _input_axis(leaf: _Leaf, type_: TensorType) -> int:
    assert leaf.axis is not None
    if not -len(type_.shape) <= leaf.axis < len(type_.shape):
        cause = f"vmap maps `{leaf.path}` over axis {leaf.axis}, which a {type_} does not have."
        raise fail(cause, "name one of its axes in in_axes, or None if all members share it.", ValueError)
    return leaf.axis % len(type_.shape)


def _size(axis_size: Any, lengths: list[tuple[_Leaf, Size]]) -> Size:
    trace = current()
    claims = [(f"axis {leaf.axis} of `{leaf.path}`", length) for leaf, length in lengths]
    if axis_size is not None:
        claims.insert(0, ("axis_size", to_size(axis_size)))
        if not trace.holds(claims[0][1]):
            raise fail(f"axis_size is {trace.hint(claims[0][1])}.", "pass the number of members.", ValueError)
    if not claims:
        fix = "give an array an axis in in_axes, or pass axis_size."
        raise fail("vmap maps no array, so the size of the batch is unknown.", fix, ValueError)
    (first, size), *others = claims
    for other, length in others:
        if not trace.equal(size, length):
            cause = f"vmap's batch sizes differ: {first} is {trace.hint(size)}, but {other} is {trace.hint(length)}."
            raise fail(cause, "give them one size, or put None in in_axes for what all members share.", ValueError)
    return size


def _placed(leaf: _Leaf, value: ir.Value, axis: int | None, size: Size) -> ir.Value:
    if leaf.axis is None:
        if axis is not None:
            cause = f"out_axes is None for `{leaf.path}`, but that depends on a mapped argument."
            raise fail(cause, "give it an axis in out_axes.", ValueError)
        return value
    rank = len(values.shape_of(value)) + (axis is None)
    if not -rank <= leaf.axis < rank:
        cause = f"out_axes puts the batch of `{leaf.path}` at axis {leaf.axis}, but with the batch it has {rank} axes."
        raise fail(cause, f"use an axis from {-rank} to {rank - 1}.", ValueError)
    return place_batch(current().builder, value, axis, leaf.axis % rank, size)
