"""Gymnasium's spaces as an agent has them: actions are rows of numbers, and observations arrays or dicts of arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusile.nn.errors import bad_type, bad_value
from fusile.nn.module import Array


class Actions:
    """The numbers of an action, in the order of the space's parts. They are all choices, or all within bounds."""

    def __init__(self, space: Any) -> None:
        self._space, leaves = space, list(_leaves(space))
        self._is_box = all(hasattr(leaf, "low") for leaf in leaves)
        if not leaves or not (self._is_box or all(hasattr(leaf, "n") or hasattr(leaf, "nvec") for leaf in leaves)):
            fix = "wrap the environment so that its parts are all Boxes, or all Discrete, MultiDiscrete or MultiBinary."
            raise bad_type(f"The action space is {space}.", fix)
        self._size = sum(math.prod(leaf.shape) for leaf in leaves)
        self._choices = () if self._is_box else tuple(int(count) for leaf in leaves for count in _counts(leaf).flat)

    def require_fit(self, agent: Any, scores: Array, actions: Array, count: int) -> None:
        """Those are what `agent` gave for `count` environments. With too few actions it would never try the others."""
        space, choices, fix = self._space, self._choices, None
        if self._is_box != (actions.dtype.kind == "f"):
            cause = f"The action space is {space}, but this {type(agent).__name__} gives actions of {actions.dtype}."
            raise bad_value(cause, "a Box, and only a Box, takes REINFORCE, A2C or PPO with a `log_std`.")
        if self._is_box:
            needed = self._size
        elif actions.ndim > 1:
            if (own := getattr(agent, "choices", choices)) != choices:
                raise bad_value(f"The action space {space} needs `choices` of {choices}, but the agent has {own}.")
            needed = sum(choices)
        else:
            needed = math.prod(choices)
            if len(choices) > 1:
                fix = f"score each combination, or give REINFORCE, A2C or PPO choices={choices}."
        if scores.shape != (count, needed):
            cause = f"The action space {space} needs scores of shape {count, needed}"
            raise bad_value(f"{cause}, but the agent gives {scores.shape}.", fix)

    def taken(self, actions: Array, is_batched: bool) -> Any:
        """The environments' own form of the agent's actions. One integer numbers the combinations, in C order."""
        if actions.ndim == 1:
            actions = np.stack(np.unravel_index(actions, self._choices), -1) if self._size > 1 else actions[:, None]
        return _filled(self._space, actions if is_batched else actions[0])[0]


def observed(space: Any, value: Any, is_batched: bool) -> Any:
    """A copy of an observation with a row for each environment, in which discrete values count from 0.

    A tuple of numbers becomes a vector, and any other tuple a dict by position.
    """
    parts = _parts(space) or {}
    if isinstance(value, Mapping):
        return {name: observed(parts.get(name), part, is_batched) for name, part in value.items()}
    if isinstance(value, tuple):
        found = observed(space, dict(enumerate(value)), is_batched)
        is_vector = value and all(getattr(part, "ndim", 0) == 1 for part in found.values())
        return np.stack(list(found.values()), axis=1) if is_vector else found
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        cause = f"An observation holds a {type(value).__name__} that does not make one array of numbers."
        raise bad_type(cause, "wrap the environment so that it gives arrays, or a dict or a tuple of them.")
    if hasattr(space, "start"):
        array = array - space.start
    return array if is_batched else array[None]


def _parts(space: Any) -> dict[Any, Any] | None:
    """Those of a Dict by name, or of a Tuple by position."""
    parts = getattr(space, "spaces", None)
    if parts is None or type(space).__name__ == "OneOf":
        return None
    return dict(parts if isinstance(parts, Mapping) else enumerate(parts))


def _leaves(space: Any) -> Iterator[Any]:
    if (parts := _parts(space)) is None:
        yield space
    else:
        for part in parts.values():
            yield from _leaves(part)


def _counts(space: Any) -> Array:
    """Of a MultiDiscrete, a Discrete, or a MultiBinary, whose `n` is its shape."""
    return np.asarray(space.nvec) if hasattr(space, "nvec") else np.full(space.shape, 2 if space.shape else space.n)


def _filled(space: Any, numbers: Array) -> tuple[Any, Array]:
    """A value of `space` from the start of the last axis of `numbers`, and those that are left."""
    if (parts := _parts(space)) is not None:
        values = {}
        for name, part in parts.items():
            values[name], numbers = _filled(part, numbers)
        return values if isinstance(space.spaces, Mapping) else tuple(values.values()), numbers
    size = math.prod(space.shape)
    value = numbers[..., :size].reshape((*numbers.shape[:-1], *space.shape))
    if hasattr(space, "low"):
        return np.asarray(np.clip(value, space.low, space.high), space.dtype), numbers[..., size:]
    value = (value + getattr(space, "start", 0)).astype(space.dtype)
    return value if value.ndim else value.item(), numbers[..., size:]
