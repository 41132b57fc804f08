"""One step of a recurrent network, as a layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.nn.checks import require_axis, whole
from fusile.nn.module import Array, Module
from fusile.nn.recurrences import (
    Elman,
    Exponential,
    Gated,
    Memory,
    Recurrence,
    Weights,
    first_state,
    last_state,
    promoted,
)


class _Cell(Module):
    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None
    hidden_size: int
    recurrence: Recurrence

    def __init__(self, kind: Recurrence, input_size: int, hidden_size: int, bias: bool, dtype: Any, key: Array) -> None:
        sizes = whole("input_size", input_size), whole("hidden_size", hidden_size)
        for name, array in kind.draw(*sizes, bias, dtype, key).items():
            setattr(self, name, array)
        self.hidden_size, self.recurrence = sizes[1], kind

    def __call__(self, x: Array, state: Any = None, key: Array | None = None) -> Any:
        """The next state, for x of shape (..., input_size). Its parts are (..., hidden_size), and start as zeros."""
        require_axis(self, x, -1, self.weight_ih.shape[1], "features")
        (x, dtype), w, kind = promoted(x, self.weight_ih), Weights.of(self), self.recurrence
        return last_state(kind.step(w, kind.project(w, x), first_state(self, state, x.shape[:-1], x.dtype)), dtype)


class RNNCell(_Cell):
    """h' = tanh(W_ih x + b_ih + W_hh h + b_hh), or with relu. From "Finding Structure in Time".

    x has the shape (..., input_size), and h (..., hidden_size).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        bias: bool = True,
        nonlinearity: str = "tanh",
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        super().__init__(Elman(nonlinearity), input_size, hidden_size, bias, dtype, key)


class GRUCell(_Cell):
    """h' = (1 - z) n + z h. From "Learning Phrase Representations using RNN Encoder-Decoder", in PyTorch's form.

    With W_ih x + b_ih split into (x_r, x_z, x_n), and W_hh h + b_hh into (h_r, h_z, h_n):
    r = sigmoid(x_r + h_r), z = sigmoid(x_z + h_z) and n = tanh(x_n + r h_n). x has the shape (..., input_size),
    and h (..., hidden_size).
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, bias: bool = True, dtype: Any = np.float32, key: Array
    ) -> None:
        super().__init__(Gated(), input_size, hidden_size, bias, dtype, key)


class LSTMCell(_Cell):
    """c' = sigmoid(f) c + sigmoid(i) tanh(g) and h' = sigmoid(o) tanh(c'). From "Long Short-Term Memory".

    The state is (h, c), and W_ih x + b_ih + W_hh h + b_hh is split into (i, f, g, o). x has the shape
    (..., input_size), and h and c (..., hidden_size).
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, bias: bool = True, dtype: Any = np.float32, key: Array
    ) -> None:
        super().__init__(Memory(), input_size, hidden_size, bias, dtype, key)


class SLSTMCell(_Cell):
    """The sLSTM of "xLSTM: Extended Long Short-Term Memory". The state is (h, c, n, m), and the gates are an LSTM's.

    c' = exp(f) c + exp(i) tanh(g), n' = exp(f) n + exp(i) and h' = sigmoid(o) c' / n'. The state holds c and n divided
    by exp(m), for m' = max(f + m, i), which leaves h as it is and no exponent above 0. With forget_gate="sigmoid",
    log(sigmoid(f)) takes the place of f. W_hh has the shape (4 * hidden_size, hidden_size / heads), since each
    head's gates see only its own part of h. x has the shape (..., input_size), and each part (..., hidden_size).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        bias: bool = True,
        heads: int = 1,
        forget_gate: str = "exp",
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        super().__init__(Exponential(heads, forget_gate), input_size, hidden_size, bias, dtype, key)
