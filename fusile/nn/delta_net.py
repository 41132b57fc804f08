"""The gated delta rule and its layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import fusile as fs
from fusile.nn.activations import sigmoid, silu, softplus
from fusile.nn.checks import whole
from fusile.nn.convolution_layers import Conv1d
from fusile.nn.floats import widened
from fusile.nn.heads import groups_of, merge_heads, split_heads, width_of_heads
from fusile.nn.linear import Linear
from fusile.nn.module import Array, Module
from fusile.nn.normalization import RMSNorm
from fusile.nn.options import sizes_of
from fusile.nn.sequences import filtered, from_chunks, in_chunks, masked, require_state
from fusile.nn.windows import refusal, require_floats

_CHUNK = 32
"""Positions in a turn of the loop. The work of solving for their corrections grows with its cube."""


def gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None = None, *, scale: float | None = None
) -> tuple[Array, Array]:
    """At each position: S *= exp(g); S += outer(k, beta * (v - k @ S)); y = scale * q @ S. Gives y and the last S.

    q and k have the shape (..., T, D), v and y (..., T, E), and g and beta (..., T). S, of shape (..., D, E), starts as
    `state` or zeros. `scale` is 1 / sqrt(D) unless given. S stays bounded for g <= 0, beta from 0 to 2 and unit keys.
    From "Gated Delta Networks: Improving Mamba2 with Delta Rule".
    """
    _require_inputs(q, k, v, g, beta, state)
    dtype = np.result_type(q, k, v)
    wide = np.promote_types(dtype, np.float32)
    operands = tuple(x.astype(wide, copy=False) for x in (q, k, v, g[..., None], beta[..., None]))
    # Only decoding compares the length, so that one program serves whole sequences of every length.
    is_short = state is not None and 0 < q.shape[-2] <= _CHUNK
    state = np.zeros((*k.shape[:-2], k.shape[-1], v.shape[-1]), wide) if state is None else state.astype(wide)
    if is_short:
        state, y = _chunk(state, operands)
    else:
        # The zeros that fill the last chunk neither decay S nor write to it.
        state, ys = fs.scan(_chunk, state, tuple(np.moveaxis(in_chunks(x, _CHUNK), -3, 0) for x in operands))
        y = from_chunks(np.moveaxis(ys, 0, -3), q.shape[-2])
    return (y * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)).astype(dtype, copy=False), state


def _chunk(state: Array, operands: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each correction beta * (v - k @ S) is linear in the earlier ones, so one triangular system gives them all."""
    q, k, v, g, beta = operands
    size = q.shape[-2]
    is_earlier = np.tri(size, k=-1, dtype=bool)
    # What is left at position i of what was written at j. A difference of running sums of g would cancel.
    decay = np.tril(np.exp(np.cumsum(np.where(is_earlier, g, 0), axis=-2)))
    kept = np.exp(np.cumsum(g, axis=-2))
    overlap = np.where(is_earlier, beta * decay * (k @ k.mT), 0)
    corrections = _inverse(overlap) @ (beta * (v - kept * (k @ state)))
    y = kept * (q @ state) + (decay * (q @ k.mT)) @ corrections
    return kept[..., -1:, :] * state + (decay[..., -1:, :] * k.mT) @ corrections, y


@fs.custom_jvp
def _inverse(lower: Array) -> Array:
    """inv(I + lower), for strictly lower triangles, by joining the inverses of ever larger blocks on the diagonal.

    The series in powers of `lower` takes as many products, but loses every digit where keys repeat.
    """
    size = lower.shape[-1]
    rows, columns = np.arange(size)[:, None], np.arange(size)

    def joining(block: int) -> Array:
        return np.where((rows // block) ^ (columns // block) == 1, lower, 0)

    inverse = np.eye(size, dtype=lower.dtype) - joining(1)
    for level in range(1, (size - 1).bit_length()):
        inverse = inverse - inverse @ joining(2**level) @ inverse
    return inverse


@_inverse.defjvp
def _inverse_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def _require_inputs(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None) -> None:
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta} | ({} if state is None else {"state": state})
    for operand in given.values():
        require_floats("gated_delta_rule", operand)
    if min(q.ndim, v.ndim) < 2 or q.shape[-1] == 0:
        cause = f"takes q and v of shape (..., positions, features), but they have the shapes {q.shape} and {v.shape}."
        raise refusal("gated_delta_rule", cause)
    steps = q.shape[:-1]
    shapes = q.shape, q.shape, (*steps, v.shape[-1]), steps, steps, (*steps[:-1], q.shape[-1], v.shape[-1])
    for (name, operand), shape in zip(given.items(), shapes):
        if operand.shape != shape:
            cause = f"takes `{name}` of shape {shape} with q of shape {q.shape}, but it has the shape {operand.shape}."
            raise refusal("gated_delta_rule", cause)


class DeltaNetState(NamedTuple):
    """All that a `GatedDeltaNet` needs of the positions so far."""

    memory: Array
    """S, of shape (..., heads, head_width, value_width)."""
    recent: Array
    """The convolution's last inputs, of shape (..., conv_kernel - 1, channels)."""


class GatedDeltaNet(Module):
    """A causal layer around `gated_delta_rule`, for x of shape (..., T, width), with the names of Qwen3.5's arrays.

        q, k, v = silu(conv1d(in_proj_qkv(x))), where each head of q and k is then scaled to length 1
        g, beta = -exp(A_log) * softplus(in_proj_a(x) + dt_bias), sigmoid(in_proj_b(x))
        y = out_proj(norm(gated_delta_rule(q, k, v, g, beta)) * silu(in_proj_z(x)))

    The convolution filters each channel on its own. q and k have `key_heads` heads of `head_width`, each of which
    serves heads / key_heads of the heads of v, whose width is `value_width`. From "Gated Delta Networks".
    """

    in_proj_qkv: Linear
    in_proj_z: Linear
    in_proj_a: Linear
    in_proj_b: Linear
    conv1d: Conv1d
    A_log: Array
    dt_bias: Array
    norm: RMSNorm
    out_proj: Linear
    heads: int
    key_heads: int
    head_width: int
    value_width: int

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        head_width: int | None = None,
        value_width: int | None = None,
        conv_kernel: int = 4,
        eps: float = 1e-6,
        dtype: Any = np.float32,
        key: Array,
    ) -> None:
        width, heads = whole("width", width), whole("heads", heads)
        self.heads, self.key_heads = heads, groups_of(heads, "key_heads", key_heads)
        self.head_width = width_of_heads(width, heads, head_width)
        self.value_width = self.head_width if value_width is None else whole("value_width", value_width)
        values = heads * self.value_width
        channels = 2 * self.key_heads * self.head_width + values
        filters, rates, steps, *keys = fs.random.split(key, 8)
        shapes = (width, channels), (width, values), (width, heads), (width, heads), (values, width)
        self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b, self.out_proj = (
            Linear(*shape, bias=False, dtype=dtype, key=own) for shape, own in zip(shapes, keys)
        )
        taps = whole("conv_kernel", conv_kernel)
        self.conv1d = Conv1d(channels, channels, taps, groups=channels, bias=False, dtype=dtype, key=filters)
        # As in Mamba-2: rates from 1 to 16, and time steps that are log-uniform from 0.001 to 0.1.
        self.A_log = np.log(fs.random.uniform(rates, (heads,), np.float32, 1, 16)).astype(dtype)
        self.dt_bias = np.log(np.expm1(10 ** fs.random.uniform(steps, (heads,), np.float32, -3, -1))).astype(dtype)
        self.norm = RMSNorm(self.value_width, eps, dtype=dtype)

    def __call__(self, x: Array, key: Array | None = None, *, mask: Array | None = None) -> Array:
        """`mask`, of shape (..., T), is False or 0 for the padding before a sequence. It acts as in transformers."""
        return self._mix(masked(self, x, mask), None)[0]

    def new_state(self, batch: int | Sequence[int] = ()) -> DeltaNetState:
        """The state of `decode` before the first position, for inputs of shape (*batch, T, width)."""
        dtype = np.promote_types(self.A_log.dtype, np.float32)
        return DeltaNetState(*(np.zeros(shape, dtype) for shape in self._shapes(sizes_of("batch", batch, 0))))

    def decode(self, x: Array, state: DeltaNetState, *, mask: Array | None = None) -> tuple[Array, DeltaNetState]:
        """The output for the next T positions of a sequence, and the state after them. Its size never changes."""
        require_state(self, state, DeltaNetState, *self._shapes(np.shape(x)[:-2]))
        y, after = self._mix(masked(self, x, mask), state)
        return y, DeltaNetState(*(new.astype(old.dtype) for new, old in zip(after, state)))

    def _shapes(self, batch: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        channels, _, size = self.conv1d.weight.shape
        return (*batch, self.heads, self.head_width, self.value_width), (*batch, size - 1, channels)

    def _mix(self, x: Array, state: DeltaNetState | None) -> tuple[Array, DeltaNetState]:
        gate, dtype = widened(split_heads(self, self.in_proj_z(x), self.heads))
        memory, recent = (None, np.zeros(self._shapes(x.shape[:-2])[1], gate.dtype)) if state is None else state
        mixed, recent = filtered(self.conv1d, self.in_proj_qkv(x), recent)
        q, k, v = np.split(silu(mixed), [self.key_heads * self.head_width * n for n in (1, 2)], axis=-1)

        a, b = (widened(project(x))[0].mT for project in (self.in_proj_a, self.in_proj_b))
        g = -np.exp(widened(self.A_log)[0])[:, None] * softplus(a + self.dt_bias[:, None])
        v = split_heads(self, v, self.heads)
        y, memory = gated_delta_rule(self._directions(q), self._directions(k), v, g, sigmoid(b), memory)
        y = merge_heads(self.norm(y) * silu(gate)).astype(dtype, copy=False)
        return self.out_proj(y), DeltaNetState(memory, recent)

    def _directions(self, x: Array) -> Array:
        x = split_heads(self, x, self.key_heads)
        x = x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6)
        return np.repeat(x, self.heads // self.key_heads, axis=-3)
