"""`donate=`: results that are stored in the memory of arguments.

The program always writes to the operands that it has paired with results. On a call where one must not be overwritten,
it is given a copy, so a donation is never a reason to compile again.
"""

from __future__ import annotations

import dataclasses
import functools
import mmap
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from fusile.backends import strided
from fusile.backends.operands import PLAIN_ARRAYS, Launch, out_of_memory
from fusile.backends.triton import arrays as device_arrays
from fusile.backends.triton.arrays import DEVICE_ARRAYS, DeviceArray
from fusile.dialects.opdef import Role
from fusile.frontend import trees
from fusile.frontend.arrays import Tracer, layout, values
from fusile.frontend.inputs import Input, Inputs, overlapping_pair, overlapping_pair_anywhere, own_their_memory
from fusile.frontend.rolling.steps import Result
from fusile.frontend.script import tuple_expression
from fusile.frontend.trace import current

_MOST_ANCESTORS, _DEEPEST_PLACE = 64, 16


class Gift(NamedTuple):
    """A donated argument, and the result that takes its memory."""

    donor: Input
    order: layout.Order
    """The donor's axes, as they lie in memory."""
    variable: str
    value: ir.Value
    """The result, with the donor's axes."""


def pair(donors: Sequence[Input], results: dict[object, tuple[str, ir.Value]], returned: Any) -> list[Gift]:
    """Take from `results` each that fits a donor. `returned` is the pytree that they are the buffers of."""
    trace, orders = current(), {donor: _dense_order(donor) for donor in donors}
    free: dict[Hashable, dict[ir.Value, Input]] = {}
    for donor, order in orders.items():
        if order is not None:
            shape = tuple(donor.tracer.sizes[axis] for axis in order)
            free.setdefault((shape, donor.tracer.dtype), {})[donor.value] = donor
    suited = {buffer: free.get(tuple(trace.type_of(value)), {}) for buffer, (_, value) in results.items()}
    gifts = []

    def give(buffer: object, argument: ir.Value) -> None:
        if buffer in results and (donor := suited[buffer].pop(argument, None)):
            (variable, value), order = results.pop(buffer), orders[donor] or ()
            gifts.append(Gift(donor, order, variable, values.transpose(value, values.inverse(order))))

    # A result can be computed in place only over what it is made from, element by element, so that comes first.
    near = [(*found, b) for b, (_, value) in results.items() if suited[b] for found in _ancestors(value)]
    for _, argument, buffer in sorted(near, key=lambda entry: entry[0]):
        give(buffer, argument)
    for place, buffer in _places(returned, ()):
        # The first steps of a place may only tell several results apart.
        for ending in ("".join(place[start:]) for start in range(len(place)) if buffer in results):
            give(buffer, next((x for x, donor in suited[buffer].items() if donor.path.endswith(ending)), None))
    for buffer in list(results):
        give(buffer, next(iter(suited[buffer]), None))
    return gifts


def _dense_order(donor: Input) -> layout.Order | None:
    tracer = donor.tracer
    if tracer.is_scalar or donor.staged or 0 in tracer.sizes:
        return None
    return tracer.order if layout.is_dense(tracer.sizes, tracer.spacing, tracer.order) else None


def _ancestors(value: ir.Value) -> list[tuple[int, ir.Value]]:
    """The nearest values that `value` is an update of, each after its distance."""
    found, seen = [(0, value)], {value}
    for distance, ancestor in found:
        for source in _updated_from(ancestor):
            if source not in seen and len(found) < _MOST_ANCESTORS:
                seen.add(source)
                found.append((distance + 1, source))
    return found


def _updated_from(value: ir.Value) -> Sequence[ir.Value]:
    if op := current().producer(value):
        if op.name in ("update_slice", "scatter", "transpose", "reshape"):
            return op.operands[:1]
        return op.operands if op.definition.role is Role.MAP else ()
    return value.operands if isinstance(value, Result) else ()


def _places(tree: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    """The buffer of each array that the function has put in `tree`, after the steps of its path."""
    parts: Mapping[str, Any] = {}
    if type(tree) is Tracer:
        yield place, tree.buffer
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        parts = {f".{name}": item for name, item in zip(tree._fields, tree)}
    elif type(tree) in (tuple, list):
        parts = {f"[{number}]": item for number, item in enumerate(tree)}
    elif type(tree) is dict:
        parts = {f"[{key!r}]": item for key, item in tree.items() if type(key) in (str, int)}
    elif dataclasses.is_dataclass(type(tree)) and not current().outside.find(tree):
        parts = {f".{name}": item for name, item in trees.attributes_of(tree).items()}
    for step, part in parts.items() if len(place) < _DEEPEST_PLACE else ():
        yield from _places(part, (*place, step))


def claim_line(gifts: Sequence[Gift], inputs: Inputs) -> str:
    """The script's line that finds the memory for each gift on this call. It puts that in the gift's variable."""
    script, donors = inputs.trace.script, [gift.donor for gift in gifts]
    others = [array.variable for array in inputs.arrays if array not in donors and not array.tracer.is_scalar]
    arrays = tuple_expression([*(donor.variable for donor in donors), *others, *inputs.static_arrays])
    claimed = script.call(_claim_anywhere if inputs.on_device else _claim, arrays, str(len(gifts)))
    return f"{', '.join(gift.variable for gift in gifts)}, = {claimed}"


_is_writeable = operator.attrgetter("flags.writeable")
_ON_HOST = frozenset(PLAIN_ARRAYS)
_ANYWHERE = frozenset((*PLAIN_ARRAYS, *DEVICE_ARRAYS))


def _claim(
    arrays: tuple[Any, ...], count: int, kinds: frozenset[type] = _ON_HOST, find: Callable[..., Any] = overlapping_pair
) -> Sequence[Any]:
    """Each of the first `count` arrays if it may be overwritten, or else a copy."""
    if not kinds.issuperset(map(type, arrays)):
        # The launch refuses such an operand, but it does not see a static array.
        return [spare(array) if type(array) in kinds else array for array in arrays[:count]]
    if kinds is _ON_HOST and own_their_memory(arrays) and all(map(_is_writeable, arrays[:count])):
        return arrays[:count]
    are_apart = not find(arrays, count)
    return [
        array if is_ours(array) and (are_apart or not find((array, *arrays[:n], *arrays[n + 1 :]), 1)) else spare(array)
        for n, array in enumerate(arrays[:count])
    ]


_claim_anywhere = functools.partial(_claim, kinds=_ANYWHERE, find=overlapping_pair_anywhere)


def is_ours(array: Any) -> bool:
    """Whether it can be written, and that changes no file."""
    base = array
    while type(base) is np.ndarray:
        base = base.base
    return array.flags.writeable and (base is None or not isinstance(getattr(base, "obj", base), np.memmap | mmap.mmap))


def spare(array: Any) -> Any:
    """A copy with the same layout. One with gaps, overlaps or reversed axes is left for the launch to refuse."""
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    if not strided.is_dense(array) or array.size and min(steps, default=0) < 0:
        return array
    try:
        return device_arrays._copy(array) if isinstance(array, DeviceArray) else np.array(array)
    except MemoryError:
        raise out_of_memory() from None


def returning(launch: Launch, gifts: Mapping[int, layout.Order], on_device: bool) -> Launch:
    """A launch that also returns, in C order, the operand at each position in `gifts`."""
    positions = list(gifts)
    pick = operator.itemgetter(*positions) if len(positions) > 1 else lambda given: (given[positions[0]],)
    turned = [(n - len(gifts), order) for n, order in enumerate(gifts.values()) if list(order) != sorted(order)]

    def launch_and_return(*operands: Any) -> Any:
        given = _beside_the_rest(operands, positions) if on_device else operands
        if (made := launch(*given)) is None:
            return None
        results = [*made, *pick(given)]
        for number, order in turned:
            results[number] = _transposed(results[number], order)
        return results

    return launch_and_return


def _beside_the_rest(operands: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    """Results are on a device if any operand is, so then an array on the host cannot hold one."""
    on_host = {position for position in positions if type(operands[position]) in PLAIN_ARRAYS}
    holder = next((x for x in operands if type(x) in DEVICE_ARRAYS), None) if on_host else None
    if holder is None:
        return operands
    return [device_arrays.send(x, holder._memory.device) if n in on_host else x for n, x in enumerate(operands)]


def _transposed(array: Any, order: layout.Order) -> Any:
    if not isinstance(array, DeviceArray):
        return array.transpose(order)
    shape, strides = (tuple(entries[axis] for axis in order) for entries in (array.shape, array.strides))
    return device_arrays.view(array, shape, array.dtype, 0, strides, True)
