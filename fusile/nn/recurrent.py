"""Recurrent layers over sequences. All steps' inputs are projected in one product, and a scan does the rest."""

from __future__ import annotations

from typing import Any, TypedDict, Unpack

import numpy as np

import fusile as fs
from fusile.nn.checks import layer_error, real, require_axis, whole
from fusile.nn.dropouts import dropout
from fusile.nn.floats import as_array, narrowed
from fusile.nn.module import Array, Module
from fusile.nn.recurrences import (
    Elman,
    Exponential,
    Gated,
    Memory,
    Recurrence,
    State,
    Weights,
    first_state,
    last_state,
    promoted,
)


def _run(kind: Recurrence, w: Weights, x: Array, start: State, live: Array | None, back: bool) -> tuple[State, Array]:
    """One layer in one direction. Past its end a sequence keeps its state, so in reverse it starts at its own end."""

    def turn(state: State, now: tuple[Array, Array | None]) -> tuple[State, Array]:
        projected, is_live = now
        new = kind.step(w, projected, state)
        if is_live is None:
            return new, new[0]
        return tuple(np.where(is_live, *pair) for pair in zip(new, state)), np.where(is_live, new[0], 0)

    return fs.scan(turn, start, (kind.project(w, x), live), reverse=back)


class Options(TypedDict, total=False):
    """Those that every recurrent layer takes. They mean what they do in PyTorch, and have its defaults."""

    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    dtype: Any


class _Recurrent(Module):
    """Its arrays are a cell's for each layer and direction: `weight_ih_l0`, `weight_ih_l0_reverse`, and so on."""

    input_size: int
    hidden_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    recurrence: Recurrence

    def __init__(
        self,
        kind: Recurrence,
        sizes: tuple[int, int, int],
        key: Array,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        names = "input_size", "hidden_size", "num_layers"
        self.input_size, self.hidden_size, self.num_layers = map(whole, names, sizes)
        self.batch_first, self.dropout = bool(batch_first), real("dropout", dropout, 0, 1)
        self.bidirectional, self.recurrence = bool(bidirectional), kind
        features, directions = self.input_size, self._directions()
        for layer, own in enumerate(fs.random.split(key, self.num_layers)):
            for direction, each in zip(directions, fs.random.split(own)):
                for name, array in kind.draw(features, self.hidden_size, bias, dtype, each).items():
                    setattr(self, f"{name}_l{layer}{direction}", array)
            features = len(directions) * kind.sizes(self.hidden_size)[0]

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def __call__(
        self, x: Array, state: Any = None, key: Array | None = None, *, lengths: Array | None = None
    ) -> tuple[Array, Any]:
        """The last layer's h at every step, with the directions side by side; and the last state of every cell.

        x is (steps, batch, input_size), or (batch, steps, input_size) with `batch_first`, or (steps, input_size).
        Each part of a state is (num_layers * directions, batch, features), whatever `batch_first` is.
        `lengths` says how many steps of each sequence count. The output is 0 at the others.
        """
        require_axis(self, x, -1, self.input_size, "features")
        if x.ndim not in (2, 3):
            axes = "batch, steps" if self.batch_first else "steps, batch"
            cause = f"takes ({axes}, features) or (steps, features), but its input has the shape {x.shape}."
            raise layer_error(self, cause)
        x, dtype = promoted(x, vars(self)["weight_ih_l0"])
        is_swapped, directions = self.batch_first and x.ndim == 3, self._directions()
        x = x.swapaxes(0, 1) if is_swapped else x
        starts = first_state(self, state, (self.num_layers * len(directions), *x.shape[1:-1]), x.dtype)
        live = None if lengths is None else self._live(as_array("lengths", lengths), x)
        x = x if live is None else np.where(live, x, 0)  # A NaN in the padding would reach the weights' gradients.
        lasts: list[State] = []
        for layer in range(self.num_layers):
            if layer and key is not None and self.dropout:
                key, own = fs.random.split(key)
                x = dropout(x, self.dropout, own)
            outputs = []
            for direction in directions:
                w, start = Weights.of(self, f"_l{layer}{direction}"), tuple(part[len(lasts)] for part in starts)
                last, output = _run(self.recurrence, w, x, start, live, back=bool(direction))
                lasts.append(last)
                outputs.append(output)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        x = x.swapaxes(0, 1) if is_swapped else x
        return narrowed(x, dtype), last_state([np.stack(parts) for parts in zip(*lasts)], dtype)

    def _live(self, lengths: Array, x: Array) -> Array:
        """Whether each step of each sequence counts, with a last axis of 1."""
        if lengths.dtype.kind not in "iu" or lengths.shape != x.shape[1:-1]:
            cause = f"takes `lengths` as integers of the shape {x.shape[1:-1]}, one for each sequence"
            raise layer_error(self, f"{cause}, but they are {lengths.dtype} of the shape {lengths.shape}.")
        lengths = lengths.astype(np.int64)
        message = "`lengths` must be from 0 to the number of steps, but one is {}."
        fs.require((lengths >= 0) & (lengths <= x.shape[0]), message, lengths)
        return np.less.outer(np.arange(x.shape[0]), lengths)[..., None]


class RNN(_Recurrent):
    """output, h = rnn(x, h): layers of `RNNCell` over x of shape (steps, batch, input_size).

    From "Finding Structure in Time".
    The options are `bias`, `batch_first`, `dropout`, `bidirectional` and `dtype`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: str = "tanh",
        key: Array,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(Elman(nonlinearity), (input_size, hidden_size, num_layers), key, **options)


class GRU(_Recurrent):
    """output, h = gru(x, h): layers of `GRUCell` over x of shape (steps, batch, input_size).

    From "Learning Phrase Representations using RNN Encoder-Decoder".
    The options are `bias`, `batch_first`, `dropout`, `bidirectional` and `dtype`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *, key: Array, **options: Unpack[Options]
    ) -> None:
        super().__init__(Gated(), (input_size, hidden_size, num_layers), key, **options)


class LSTM(_Recurrent):
    """output, (h, c) = lstm(x, (h, c)): layers of `LSTMCell` over x of shape (steps, batch, input_size).

    From "Long Short-Term Memory". With `proj_size`, each h is multiplied by `weight_hr`, and has that many features.
    The options are `bias`, `batch_first`, `dropout`, `bidirectional` and `dtype`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        key: Array,
        **options: Unpack[Options],
    ) -> None:
        kind = Memory(whole("proj_size", proj_size, 0))
        super().__init__(kind, (input_size, hidden_size, num_layers), key, **options)


class SLSTM(_Recurrent):
    """output, (h, c, n, m) = slstm(x, (h, c, n, m)): layers of `SLSTMCell` over x of shape (steps, batch, input_size).

    From "xLSTM: Extended Long Short-Term Memory".
    The options are `bias`, `batch_first`, `dropout`, `bidirectional` and `dtype`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        heads: int = 1,
        forget_gate: str = "exp",
        key: Array,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(Exponential(heads, forget_gate), (input_size, hidden_size, num_layers), key, **options)
