"""RNN, GRU and LSTM. The inputs of all steps are projected in one product, and a scan does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.importers.onnx.operators.options import chosen
from fusile.importers.onnx.registry import operator
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array

Activation = Callable[[Array], Array]
States = tuple[Array, ...]

_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (fs.nn.relu, ()),
    "tanh": (fs.nn.tanh, ()),
    "sigmoid": (fs.nn.sigmoid, ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (fs.nn.softplus, ()),
    "leakyrelu": (fs.nn.leaky_relu, (0.01,)),
    "elu": (fs.nn.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
"""Each function, with the defaults of the alpha and the beta that it takes."""

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
"""Whether each pass runs in reverse."""


class _Pass(NamedTuple):
    """What a step needs of its direction."""

    direction: int
    recurrence: Array
    bias: Array
    activations: Sequence[Activation]
    bound: float | None

    def gate(self, which: int, x: Array) -> Array:
        return self.activations[which](x if self.bound is None else np.clip(x, -self.bound, self.bound))


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """The alphas and the betas go in turn to the functions that take one."""
    supplies = list(alphas), list(betas)

    def bound(name: str) -> Activation:
        function, defaults = chosen("activation", name.lower(), _ACTIVATIONS)
        parameters = [supply.pop(0) if supply else default for supply, default in zip(supplies, defaults)]
        return lambda x: function(x, *parameters)

    return [bound(name) for name in names]


def _scanned(
    step: Callable[[_Pass, Array, States], States],
    own: _Pass,
    inputs: Array,
    start: States,
    lengths: Array,
    reverse: bool,
) -> tuple[States, Array]:
    def turn(states: States, now: tuple[Array, Array]) -> tuple[States, Array]:
        projected, time = now
        new = step(own, projected, states)
        if lengths is None:
            return new, new[0]
        # Past its end a sequence keeps its state, so in reverse it starts at its own last step.
        is_live = (time < lengths)[:, None]
        return tuple(np.where(is_live, after, before) for after, before in zip(new, states)), np.where(
            is_live, new[0], 0
        )

    last, ys = fs.scan(turn, start, (inputs, np.arange(inputs.shape[0])), reverse=reverse)
    # As in ONNX Runtime, an empty sequence has no last state, whatever its first was.
    return last if lengths is None else tuple(np.where(lengths[:, None] > 0, state, 0) for state in last), ys


def _run(
    step: Callable[[_Pass, Array, States], States],
    gates: int,
    defaults: Sequence[str],
    inputs: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> States:
    """The hidden states of all steps, and then the last of each kind of state."""
    x, w, r, b, lengths = inputs
    reversals = chosen("direction", direction, _DIRECTIONS)
    passes, width, each = len(reversals), hidden_size or r.shape[-1], len(defaults)
    if x.ndim != 3 or w.shape != (passes, gates * width, x.shape[2]) or r.shape != (passes, gates * width, width):
        cause = f"W of shape {w.shape} and R of shape {r.shape} do not suit an input of shape {x.shape}"
        raise bad_value(f"{cause}, with hidden_size={width} and direction={direction!r}.")
    functions = _activations(activations or [*defaults] * passes, activation_alpha, activation_beta)
    if len(functions) < each * passes:
        raise bad_value(f"There must be {each * passes} activations, but they are {list(activations)}.")

    def time_first(values: Array) -> Array:
        return widened(values.swapaxes(0, 1) if layout else values)[0]

    dtype, x, w, r = x.dtype, time_first(x), widened(w)[0], widened(r)[0]
    if lengths is not None:
        fs.require((lengths >= 0) & (lengths <= x.shape[0]), "The sequence length {} is out of range.", lengths)
    b = np.zeros((passes, 2, gates * width), x.dtype) if b is None else widened(b)[0].reshape(passes, 2, gates * width)
    starts = [np.zeros((passes, x.shape[1], width), x.dtype) if one is None else time_first(one) for one in initial]
    results = []
    for index, reverse in enumerate(reversals):
        own = _Pass(index, r[index].T, b[index, 1], functions[index * each :], clip)
        start = tuple(state[index] for state in starts)
        last, ys = _scanned(step, own, x @ w[index].T + b[index, 0], start, lengths, reverse)
        results.append((ys, *last))
    ys, *lasts = zip(*results)
    y = np.stack(ys, 1).transpose(2, 0, 1, 3) if layout else np.stack(ys, 1)
    return tuple(narrowed(values, dtype) for values in (y, *[np.stack(last, layout) for last in lasts]))


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    **options: Any,
) -> States:
    def step(own: _Pass, projected: Array, states: States) -> States:
        return (own.gate(0, projected + states[0] @ own.recurrence + own.bias),)

    return _run(step, 1, ["Tanh"], (x, w, r, b, sequence_lens), [initial_h], **options)


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> States:
    def step(own: _Pass, projected: Array, states: States) -> States:
        (h,), split = states, 2 * r.shape[-1]
        early = slice(None if linear_before_reset else split)
        recurrent = h @ own.recurrence[:, early] + own.bias[early]
        update, reset = np.split(own.gate(0, projected[:, :split] + recurrent[:, :split]), 2, axis=1)
        if linear_before_reset:
            recalled = reset * recurrent[:, split:]
        else:
            recalled = (reset * h) @ own.recurrence[:, split:] + own.bias[split:]
        return ((1 - update) * own.gate(1, projected[:, split:] + recalled) + update * h,)

    return _run(step, 3, ["Sigmoid", "Tanh"], (x, w, r, b, sequence_lens), [initial_h], **options)


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> States:
    def step(own: _Pass, projected: Array, states: States) -> States:
        h, cell = states
        parts = np.split(projected + h @ own.recurrence + own.bias, 4, axis=1)

        def gate(which: int, seen: Array) -> Array:
            peeped = 0 if peepholes is None else peepholes[own.direction].reshape(3, -1)[which] * seen
            return own.gate(0, parts[which] + peeped)

        admit = gate(0, cell)
        cell = (1 - admit if input_forget else gate(2, cell)) * cell + admit * own.gate(1, parts[3])
        return gate(1, cell) * own.activations[2](cell), cell

    return _run(step, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, sequence_lens), [initial_h, initial_c], **options)
