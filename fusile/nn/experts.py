"""A mixture of experts, which can grow and shrink while it trains."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

import fusile as fs
from fusile.nn.activations import gelu, softmax
from fusile.nn.checks import require_axis, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array, float_dtype, narrowed, widened
from fusile.nn.module import Array, Module
from fusile.nn.paths import replace

_NOISE = 0.01
"""How far a newborn expert's weights lie from its parent's, at most. Exact copies would tie at the gate."""


class MixtureOfExperts(Module):
    """y = p[e] * activation(x @ up[e]) @ down[e], summed over the `top_k` experts e with the greatest p.

    p is the softmax of x @ gate over the experts that are `alive`. x and y have the shape (..., features), gate
    (features, num_experts), up (num_experts, features, hidden_features) and down (num_experts, hidden_features,
    features). Each starts uniform within ±1 / sqrt(its inputs), and the first `initial_experts` start alive.

    `birth`, `merge` and `kill` change no shape, so nothing compiles again, and their arguments may be run-time
    values. Invalid ones are errors. With `strict=False` they give the layer unchanged instead.
    """

    buffers = ("alive",)
    gate: Array
    up: Array
    down: Array
    alive: Array
    top_k: int
    activation: Callable[..., Any]

    def __init__(
        self,
        features: int,
        num_experts: int,
        hidden_features: int | None = None,
        *,
        initial_experts: int | None = None,
        top_k: int = 1,
        activation: Callable[..., Any] = gelu,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        outer, slots = whole("features", features), whole("num_experts", num_experts)
        inner = 4 * outer if hidden_features is None else whole("hidden_features", hidden_features)
        if not callable(activation) or isinstance(activation, type):
            raise bad_type(f"`activation` is {activation!r}.", "pass a function, such as fs.nn.relu.")
        shapes = (outer, slots), (slots, outer, inner), (slots, inner, outer)
        self.gate, self.up, self.down = (
            fs.random.uniform(own, shape, float_dtype(dtype), -(shape[-2] ** -0.5), shape[-2] ** -0.5)
            for shape, own in zip(shapes, fs.random.split(key, 3))
        )
        live = slots if initial_experts is None else _up_to("initial_experts", initial_experts, slots)
        self.alive = np.arange(slots) < live
        self.top_k = _up_to("top_k", top_k, slots)
        self.activation = activation

    def __call__(self, x: Array, key: Array | None = None) -> Array:
        experts, shares = self.route(x)
        (features, slots), count = self.gate.shape, math.prod(x.shape[:-1])
        # A choice that found no live expert sorts last, and belongs to no group.
        experts = np.where(_rows(self.alive, experts), experts, slots).reshape(count * self.top_k)
        order = np.argsort(experts, kind="stable")
        sizes = (experts[:, None] == np.arange(slots)).sum(0)
        rows = _rows(x.reshape(count, features), order // self.top_k)
        hidden = self.activation(fs.grouped_matmul(rows, self.up, sizes))
        y, dtype = widened(_rows(fs.grouped_matmul(hidden, self.down, sizes), np.argsort(order)))
        y = y.reshape(*shares.shape, features) * shares[..., None]
        return narrowed(y.sum(-2), dtype)

    def route(self, x: Array) -> tuple[Array, Array]:
        """Each row's experts, the best first, and their probabilities. Both have the shape (..., top_k).

        A tie goes to the lower slot. With fewer than `top_k` alive, the last choices have the probability 0.
        """
        require_axis(self, x, -1, self.gate.shape[0], "features")
        scores = widened(x)[0] @ np.where(self.alive, widened(self.gate)[0], 0)
        scores = np.where(self.alive, scores, -np.inf)
        if self.top_k == 1:
            experts = np.argmax(scores, -1, keepdims=True)
        else:
            experts = np.argsort(-scores, -1, kind="stable")[..., : self.top_k]
        is_chosen = experts[..., None] == np.arange(self.gate.shape[1])
        return experts, np.where(is_chosen, softmax(scores)[..., None, :], 0).sum(-1)

    def birth(self, n: Any, key: Array, *, strict: bool = True) -> Self:
        """Wakes the first `n` dead slots. Each is a copy of a random live expert, with uniform noise within ±0.01."""
        n, slots, live = _integer("n", n), self.gate.shape[1], self.alive.sum()
        is_valid = (n >= 0) & (n <= slots - live) & (live > 0)
        if strict:
            fs.require(is_valid, "Cannot wake {} experts.\nFix: pass a number from 0 to that of the dead slots.", n)
        is_born = is_valid & ~self.alive & (np.cumsum(~self.alive) <= n)
        choice, noise = fs.random.split(key)
        parents = np.argmax(np.where(self.alive, fs.random.uniform(choice, (slots, slots), np.float32), -1), -1)
        copies = [
            widened(_rows(stack, parents))[0] + fs.random.uniform(own, stack.shape, np.float32, -_NOISE, _NOISE)
            for stack, own in zip(self._stacks(), fs.random.split(noise, 3))
        ]
        return self._changed(is_born, copies, self.alive | is_born)

    def merge(self, a: Any, b: Any, *, strict: bool = True) -> Self:
        """Makes the expert `a` the average of `a` and `b`, in the gate too, and kills `b`."""
        a, b = _integer("a", a), _integer("b", b)
        kept, lost = self._find(a, "merge", strict), self._find(b, "merge", strict)
        if strict:
            fs.require(a != b, "Cannot merge the expert {} with itself.\nFix: pass two different slots.", a)
        is_valid = kept.any() & lost.any() & (a != b)
        means = [widened(_rows(stack, a))[0] / 2 + widened(_rows(stack, b))[0] / 2 for stack in self._stacks()]
        return self._changed(kept & is_valid, means, self.alive & ~(lost & is_valid))

    def kill(self, k: Any, *, strict: bool = True) -> Self:
        """Takes the expert `k` out of use. Its weights stay until a birth replaces them."""
        k = _integer("k", k)
        lost, is_spare = self._find(k, "kill", strict), self.alive.sum() > 1
        if strict:
            fs.require(is_spare, "Cannot kill the expert {}, which is the last alive.\nFix: call birth first.", k)
        return replace(self, alive=self.alive & ~(lost & is_spare))

    def _find(self, slot: Array, verb: str, strict: bool) -> Array:
        """A mask that is true at `slot`, if a live expert is there."""
        slots = self.gate.shape[1]
        found = self.alive & (np.arange(slots) == slot)
        if strict:
            fix = f"pass a slot from 0 to {slots - 1} at which `alive` is true."
            fs.require(found.any(), f"Cannot {verb} the expert {{}}, which is not alive.\nFix: {fix}", slot)
        return found

    def _stacks(self) -> list[Array]:
        """The weights, with the experts on the first axis."""
        return [self.gate.T, self.up, self.down]

    def _changed(self, where: Array, stacks: list[Array], alive: Array) -> Self:
        gate, up, down = (new.astype(old.dtype) for new, old in zip(stacks, self._stacks()))
        return replace(
            self,
            gate=np.where(where, gate.reshape(-1, self.gate.shape[0]).T, self.gate),
            up=np.where(where[:, None, None], up, self.up),
            down=np.where(where[:, None, None], down, self.down),
            alive=alive,
        )


def _rows(x: Array, indices: Array) -> Array:
    return np.take(x, indices, 0, mode="clip")


def _up_to(name: str, value: Any, slots: int) -> int:
    if whole(name, value) > slots:
        raise bad_value(f"`{name}` must be at most `num_experts`, which is {slots}, but is {value}.")
    return int(value)


def _integer(name: str, value: Any) -> Array:
    number = as_array(name, value)
    if number.ndim or number.dtype.kind not in "iu":
        raise bad_type(f"`{name}` must be one integer, but has the dtype {number.dtype} and the shape {number.shape}.")
    return number.astype(np.int64)
