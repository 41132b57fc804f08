"""Branches and loops. Each is compiled as one where its shapes allow that, and is otherwise followed while tracing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import fusile as fs
from fusile.importers.onnx.errors import NeedsValues, Unsupported
from fusile.importers.onnx.interpreter import Body
from fusile.importers.onnx.known import is_known
from fusile.importers.onnx.registry import operator
from fusile.nn.module import Array

_MOST_UNROLLED = 10_000


@operator("If")
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if is_known(condition):
        return tuple(then_branch() if condition.item() else else_branch())
    try:
        return tuple(fs.cond(condition.reshape(()), then_branch, else_branch))
    except (TypeError, ValueError, IndexError, Unsupported) as error:
        # Exporters guard a branch by the condition under which its shapes make sense.
        message = f"its condition depends on the values of arrays, so both branches must run and agree. {_cause(error)}"
        raise NeedsValues(message, positions=[0], names=getattr(error, "names", ())) from error


def _cause(error: Exception) -> str:
    return getattr(error, "cause", str(error))


@operator("Loop")
def loop(count: Array | None = None, going: Array | None = None, *carried: Any, body: Body) -> tuple[Any, ...]:
    if len(body.graph.outputs) <= len(carried):
        raise ValueError(f"its body has {len(body.graph.outputs)} outputs, for a condition and {len(carried)} values")
    going = np.array(True) if going is None else going
    count = None if count is None else count.reshape(())
    for compiled in (_counted, _while):
        try:
            return compiled(count, going, list(carried), body)
        except NeedsValues:
            continue
    return _unrolled(count, going, list(carried), body)


def _counted(count: Array | None, going: Array, carried: list[Any], body: Body) -> tuple[Any, ...]:
    """A scan, which has scan outputs and reverse derivatives, if the condition is sure to stay true."""
    if count is None or not is_known(count) or not is_known(going):
        raise NeedsValues("its number of turns is not known.")

    def step(state: tuple[Array, list[Any]], _: None) -> tuple[Any, list[Array]]:
        goes_on, following, rows = _turn(body, state[0], np.ones(going.shape, bool), state[1])
        if not is_known(goes_on) or not goes_on.item():
            raise NeedsValues("it may stop early.")
        return (state[0] + 1, _kept(state[1], following)), rows

    turns = max(count.item(), 0) if going.item() else 0
    (_, last), stacks = fs.scan(step, (np.array(0), carried), length=turns)
    return (*last, *stacks)


def _while(count: Array | None, going: Array, carried: list[Any], body: Body) -> tuple[Any, ...]:
    if len(body.graph.outputs) > 1 + len(carried):
        raise NeedsValues("it has scan outputs.")

    def holds(state: tuple[Array, Array, list[Any]]) -> Array:
        return state[1].reshape(()) if count is None else state[1].reshape(()) & (state[0] < count)

    def step(state: tuple[Array, Array, list[Any]]) -> tuple[Array, Array, list[Any]]:
        goes_on, following, _ = _turn(body, *state)
        return state[0] + 1, goes_on.reshape(going.shape), _kept(state[2], following)

    return tuple(fs.while_loop(holds, step, (np.array(0), going, carried))[2])


def _unrolled(count: Array | None, going: Array, carried: list[Any], body: Body) -> tuple[Any, ...]:
    """Each turn is traced, so shapes may change and follow from the turn's number. A symbolic count becomes fixed."""
    turns: list[list[Array]] = []
    for number in itertools.count():
        if not is_known(going) or count is not None and not is_known(count):
            raise NeedsValues(
                "its number of turns depends on the values of arrays, and decides the shapes that it makes.",
                positions=[0] * (count is not None) + [1] * (number == 0 and not is_known(going)),
                names=[body.graph.inputs[1]],
            )
        if not going.item() or count is not None and number not in range(count.item()):
            break
        if number == _MOST_UNROLLED:
            raise Unsupported(f"more than {_MOST_UNROLLED:,} turns that decide shapes")
        going, carried, rows = _turn(body, np.array(number), going, carried)
        turns.append(rows)
    if not turns and len(body.graph.outputs) > 1 + len(carried):
        return (*carried, *(np.zeros((0, *x.shape), x.dtype) for x in _turn(body, np.array(0), going, carried)[2]))
    return (*carried, *(np.stack(rows) for rows in zip(*turns)))


def _turn(body: Body, number: Array, going: Array, carried: list[Any]) -> tuple[Array, list[Any], list[Array]]:
    goes_on, *results = body(number, going, *carried, turn=number)
    return goes_on, results[: len(carried)], results[len(carried) :]


def _kept(before: Any, after: Any) -> Any:
    """What a turn hands on, which a compiled loop needs to be of the same types as what it was given."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return [_kept(*pair) for pair in zip(before, after)]
    are_tensors = not any(value is None or isinstance(value, list) for value in (before, after))
    if not (before.shape == after.shape if are_tensors else before is after):
        raise NeedsValues("a value changes its shape from turn to turn.")
    return after


@operator("Scan", since=9)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    xs = [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in _with_options(inputs[count:], scan_input_axes, scan_input_directions)
    ]

    def step(states: list[Array], given: tuple[list[Array], Any]) -> tuple[list[Array], list[Array]]:
        results = body(*states, *given[0], turn=given[1])
        return results[:count], results[count:]

    turns = np.arange(xs[0].shape[0]) if body.graph.draws else None
    states, stacks = fs.scan(step, list(inputs[:count]), (xs, turns))
    ys = [
        np.moveaxis(y[:: -1 if is_reversed else 1], 0, axis)
        for y, axis, is_reversed in _with_options(stacks, scan_output_axes, scan_output_directions)
    ]
    return (*states, *ys)


def _with_options(tensors: Sequence[Array], axes: Sequence[int], directions: Sequence[int]) -> list[Any]:
    if any(len(options) not in (0, len(tensors)) for options in (axes, directions)):
        raise ValueError(f"it needs an axis and a direction for each of {len(tensors)} tensors")
    return list(zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors)))


@operator("Scan", since=8)
def scan_batches(
    lengths: Array | None, *inputs: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    """In this opset every input and output has a batch as its first axis."""
    if lengths is not None:
        raise Unsupported("sequence_lens")
    if body.graph.draws:
        raise Unsupported("a body that may draw random numbers, before opset 9")

    def one(_: None, member: tuple[Array, ...]) -> tuple[None, tuple[Array, ...]]:
        return None, scan(*member, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return fs.scan(one, None, inputs)[1]
