"""The training step as one program, which the C library holds and `Model.train_step` runs on copies.

Two programs of one formula may round differently: a write in place fuses otherwise, and the order of a sum follows the
size that a symbol was tuned for. Training magnifies that, so there is only one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import fusile as fs
from fusile.nn.module import Array
from fusile.optim.base import State

if TYPE_CHECKING:
    from fusile.importers.ns.model import Model

_MOST_PROGRAMS = 32


def in_place(model: Model, state: State, lr: Array, *inputs: Array) -> Array:
    """Writes the arrays of `model` and `state`, and gives the loss before the update."""
    *after, loss = model._step(state, lr, *inputs)
    store(fs.tree.leaves([model, state]), fs.tree.leaves(after))
    return loss


def on_copies(model: Model, state: State, lr: Array, *inputs: Array) -> tuple[Any, State, Array]:
    """The new model, the new state and the loss, by the compiled step."""
    leaves, structure = fs.tree.flatten((model, state))
    arrays = [np.array(leaf, order="C") for leaf in leaves]
    sizes = model._definition.input_sizes("train")
    types = [(x.shape, x.dtype) for x in (*arrays, lr)] + [(own, x.dtype) for own, x in zip(sizes, inputs)]
    loss = _compiled(structure, tuple(types))(arrays, lr, *(np.asarray(x, order="C") for x in inputs))
    return *structure.unflatten(arrays), loss


def store(places: Sequence[Array], values: Sequence[Array]) -> None:
    for place, value in zip(places, values, strict=True):
        if value is not place:
            place[...] = value


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(structure: Any, types: tuple[Any, ...]) -> Callable[..., Array]:
    """`types` are those of the leaves, the rate and the inputs."""

    def train_step(arrays: list[Array], lr: Array, *inputs: Array) -> Array:
        model, state = structure.unflatten(arrays)
        return in_place(model, state, lr, *inputs)

    specs = [fs.Spec(*type_) for type_ in types]
    kept, given = specs[: structure.num_leaves], specs[structure.num_leaves :]
    dynamic = {
        position: {axis: f"size{position}_{axis}" for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for position, spec in enumerate(given, 1)
    }
    jitted = fs.jit(train_step, dynamic=dynamic)
    # As in C, every input has the same rows here. A call that needs others gets a program, or an error, of its own.
    with contextlib.suppress(fs.Error):
        jitted.compile(kept, *given)
    return jitted
