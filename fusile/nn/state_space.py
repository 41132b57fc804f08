"""Selective state spaces: the scan, and the block around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.activations import silu, softplus
from fusile.nn.checks import broadcasts_to, layer_error, real, require_axis, whole
from fusile.nn.convolution_layers import Conv1d
from fusile.nn.errors import bad_value
from fusile.nn.floats import as_array, float_dtype, narrowed, widened
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.options import positive, sizes_of
from fusile.nn.paths import replace
from fusile.nn.sequences import filtered, masked, require_state


def selective_scan(
    x: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    state: Array | None = None,
    return_state: bool = False,
) -> Any:
    """h[t] = exp(delta[t] * A) * h[t - 1] + delta[t] * B[t] * x[t], and y[t] = h[t] @ C[t] + D * x[t].

    x, delta and y have the shape (..., T, channels), A (channels, N), B and C (..., T, N), and D (channels,). h has the
    shape (..., channels, N), and starts from `state` or from zero. With `return_state`, the result is (y, the last h).
    From "Mamba: Linear-Time Sequence Modeling with Selective State Spaces".
    """
    x, dtype = widened(x)
    named = {"delta": delta, "A": A, "B": B, "C": C, "D": D, "state": state}
    given = {name: as_array(name, a) for name, a in named.items() if a is not None or name not in ("D", "state")}
    _require_shapes(x, given)
    wide = np.result_type(x, *(widened(a)[0] for a in given.values()))
    x, given = x.astype(wide, copy=False), {name: a.astype(wide, copy=False) for name, a in given.items()}
    batch, A = x.shape[:-2], given["A"]
    h = np.broadcast_to(given.get("state", np.zeros((), wide)), (*batch, *A.shape))

    rows = x, given["delta"], given["B"], given["C"]
    by_time = [np.moveaxis(np.broadcast_to(a, (*batch, *a.shape[-2:])), -2, 0) for a in rows]
    (h, _), y = fs.scan(_advance, (h.swapaxes(-1, -2), A.T), by_time)
    y = np.moveaxis(y, 0, -2)
    y = narrowed(y if D is None else y + given["D"] * x, dtype)
    return (y, h.swapaxes(-1, -2)) if return_state else y


def _advance(carry: tuple[Array, Array], row: Sequence[Array]) -> tuple[tuple[Array, Array], Array]:
    """The channels come last in h and A, so that the sum over N adds whole vectors."""
    (h, A), (x, delta, B, C) = carry, row
    h = np.exp(delta[..., None, :] * A) * h + (delta * x)[..., None, :] * B[..., None]
    return (h, A), (h * C[..., None]).sum(-2)


def _require_shapes(x: Array, given: dict[str, Array]) -> None:
    if x.ndim < 2:
        raise bad_value(f"`x` must have the shape (..., T, channels), but has {x.shape}.")
    *batch, length, channels = x.shape
    if (A := given["A"]).ndim != 2 or A.shape[0] != channels:
        raise bad_value(f"`A` must have the shape ({channels}, N), for x of shape {x.shape}, but has {A.shape}.")
    if "D" in given and given["D"].shape != (channels,):
        raise bad_value(f"`D` must have the shape ({channels},), for x of shape {x.shape}, but has {given['D'].shape}.")
    inputs = length, A.shape[1]
    for name, last in (("delta", (length, channels)), ("B", inputs), ("C", inputs), ("state", A.shape)):
        if name in given and ((shape := given[name].shape)[-2:] != last or not broadcasts_to(shape[:-2], batch)):
            reason = f"for x of shape {x.shape} and A of shape {A.shape}"
            raise bad_value(f"`{name}` must have the shape {(*batch, *last)}, {reason}, but has {shape}.")


class MambaState(NamedTuple):
    """All that a `Mamba` keeps of the tokens so far. Its size does not depend on their number.

    `recent` has the convolution's last inputs, (..., conv_kernel - 1, channels), and `h` is (..., channels, N).
    """

    recent: Array
    h: Array


class Mamba(Module):
    """The Mamba-1 block, for x of shape (..., T, width), with expand * width channels inside:

        u, gate = split(in_proj(x))
        u = silu(conv1d(u)), which is causal and has one filter for each channel
        step, B, C = split(x_proj(u))
        y = out_proj(selective_scan(u, softplus(dt_proj(step)), -exp(A_log), B, C, D) * silu(gate))

    From "Mamba: Linear-Time Sequence Modeling with Selective State Spaces". The arrays have the names, shapes and
    first distributions of transformers' `MambaMixer`.
    """

    in_proj: Linear
    conv1d: Conv1d
    x_proj: Linear
    dt_proj: Linear
    A_log: Array
    D: Array
    out_proj: Linear
    width: int
    time_step_rank: int

    def __init__(
        self,
        width: int,
        state_size: int = 16,
        *,
        conv_kernel: int = 4,
        expand: int = 2,
        time_step_rank: int | None = None,
        time_step_min: float = 0.001,
        time_step_max: float = 0.1,
        bias: bool = False,
        conv_bias: bool = True,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        width, size, taps = whole("width", width), whole("state_size", state_size), whole("conv_kernel", conv_kernel)
        rank = math.ceil(width / 16) if time_step_rank is None else whole("time_step_rank", time_step_rank)
        channels, dtype, keys = whole("expand", expand) * width, float_dtype(dtype), fs.random.split(key, 6)
        if rank > channels:
            raise bad_value(f"`time_step_rank` must be at most expand * width = {channels}, but is {rank}.")
        least = positive("time_step_min", time_step_min)
        most = real("time_step_max", time_step_max, least)

        self.in_proj = Linear(width, 2 * channels, bias=bias, dtype=dtype, key=keys[0])
        self.conv1d = Conv1d(channels, channels, taps, groups=channels, bias=conv_bias, dtype=dtype, key=keys[1])
        self.x_proj = Linear(channels, rank + 2 * size, bias=False, dtype=dtype, key=keys[2])
        # The bias is softplus's inverse, at time steps whose logarithms are uniform.
        steps = least * (most / least) ** fs.random.uniform(keys[3], (channels,), np.float64)
        inverse = steps + np.log(-np.expm1(-steps))
        self.dt_proj = replace(Linear(rank, channels, dtype=dtype, key=keys[4]), bias=inverse.astype(dtype))
        self.A_log = np.tile(np.log(np.arange(1, size + 1)), (channels, 1)).astype(dtype)
        self.D = np.ones(channels, dtype)
        self.out_proj = Linear(channels, width, bias=bias, dtype=dtype, key=keys[5])
        self.width, self.time_step_rank = width, rank

    def __call__(self, x: Array, key: Array | None = None, *, mask: Array | None = None) -> Array:
        """`mask`, of shape (..., T), is False or 0 for the padding before a sequence. It acts as in transformers."""
        self._require_sequence(x)
        return self.decode(x, self._zeros(x.shape[:-2]), mask=mask)[0]

    def new_state(self, batch: int | Sequence[int] = ()) -> MambaState:
        """The state before the first token, for inputs of shape (*batch, T, width)."""
        return self._zeros(sizes_of("batch", batch, 0))

    def decode(self, x: Array, state: MambaState, *, mask: Array | None = None) -> tuple[Array, MambaState]:
        """The output for the next T tokens of a sequence, be they one or a whole prompt, and the state after them."""
        self._require_sequence(x)
        require_state(self, state, MambaState, *self._state_shapes(x.shape[:-2]))
        u, gate = np.split(self.in_proj(masked(self, x, mask)), 2, -1)
        mixed, recent = filtered(self.conv1d, u, state.recent)
        u = masked(self, narrowed(silu(mixed), u.dtype), mask)
        step, B, C = np.split(self.x_proj(u), [self.time_step_rank, self.time_step_rank + self.A_log.shape[1]], -1)
        delta, A = softplus(self.dt_proj(step)), -np.exp(widened(self.A_log)[0])
        y, h = selective_scan(u, delta, A, B, C, self.D, state=state.h, return_state=True)
        return self.out_proj(y * silu(gate)), MambaState(recent, h.astype(state.h.dtype, order="C"))

    def _zeros(self, batch: Sequence[int]) -> MambaState:
        recent, h = self._state_shapes(batch)
        return MambaState(np.zeros(recent, self.D.dtype), np.zeros(h, np.promote_types(self.D.dtype, np.float32)))

    def _state_shapes(self, batch: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        channels, _, taps = self.conv1d.weight.shape
        return (*batch, taps - 1, channels), (*batch, *self.A_log.shape)

    def _require_sequence(self, x: Array) -> None:
        require_axis(self, x, -1, self.width, "features")
        if x.ndim < 2:
            cause = "takes the shape (..., positions, width), but its input has only one axis."
            raise layer_error(self, cause, "pass one token as x[None].")
