"""Fourier transforms and the mel scale. ONNX keeps the parts of a complex number on a last axis."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from fusile.importers.onnx.operators.options import only
from fusile.importers.onnx.registry import operator
from fusile.importers.onnx.tensors import dtype_of
from fusile.nn.errors import bad_value
from fusile.nn.floats import narrowed, widened
from fusile.nn.module import Array


def _joined(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise bad_value(f"A signal's last axis must have 1 part or 2, but its shape is {x.shape}.")
    x = widened(x)[0]
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transformed(signal: Array, length: int | None, axis: int, inverse: int, onesided: int) -> Array:
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    if onesided and np.iscomplexobj(signal):
        raise bad_value("A complex signal has no one-sided transform.", "set `onesided` to 0.")
    y = (np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft)(signal, length, axis)
    return np.stack([y.real, y.imag], axis=-1)


@operator("DFT", since=20, known=("dft_length", "axis"))
def dft(
    x: Array, dft_length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    axis = normalize_axis_index(-2 if axis is None else only("axis", axis), x.ndim)
    length = None if dft_length is None else only("dft_length", dft_length)
    return narrowed(_transformed(_joined(x), length, axis, inverse, onesided), x.dtype)


@operator("DFT", since=17, known=("dft_length",))
def dft_by_attribute(
    x: Array, dft_length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17, known=("frame_step", "frame_length"))
def stft(
    x: Array, frame_step: int, window: Array | None = None, frame_length: int | None = None, *, onesided: int = 1
) -> Array:
    signal = widened(x)[0] if x.ndim == 2 else _joined(x)  # PyTorch exports a real signal with no axis for the parts.
    length = (
        (signal if window is None else window).shape[-1] if frame_length is None else only("frame_length", frame_length)
    )
    if (step := only("frame_step", frame_step)) < 1:
        raise bad_value(f"`frame_step` must be positive, but is {step}.")
    frames = sliding_window_view(signal, length, axis=1)[:, ::step]
    if window is not None:
        frames = frames * widened(window)[0]
    return narrowed(_transformed(frames, None, 2, 0, onesided), x.dtype)


@operator("MelWeightMatrix", since=17, known=("num_mel_bins", "dft_length"))
def mel_weight_matrix(
    num_mel_bins: int, dft_length: int, sample_rate: Array, lower: Array, upper: Array, *, output_datatype: int = 1
) -> Array:
    """A triangle for each band, whose corners are whole bins that lie evenly on the scale log(1 + hertz / 700)."""
    corners, length = only("num_mel_bins", num_mel_bins) + 2, only("dft_length", dft_length)
    low, high = (np.log1p(hertz.astype(np.float64) / 700) for hertz in (lower, upper))
    bins = (length + 1) * 700 * np.expm1(low + np.arange(corners) * ((high - low) / corners)) // sample_rate
    left, peak, right, row = bins[:-2], bins[1:-1], bins[2:], np.arange(length // 2 + 1)[:, None]
    slope = np.where(row < peak, (row - left) / np.maximum(peak - left, 1), (right - row) / np.maximum(right - peak, 1))
    return np.where(row == peak, 1, np.maximum(slope, 0)).astype(dtype_of(output_datatype))
