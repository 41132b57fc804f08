"""The transpose of a convolution, which spreads each input over a window of outputs.

The outputs of one phase, `place % stride`, are a plain convolution with every stride-th tap. Zeros between the inputs
would give the same result for `stride ** rank` times the work.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

import fusile as fs
from fusile.nn.module import Array
from fusile.nn.windows import Window, padded, spans

T = TypeVar("T")
_PLACES, _TAPS, _PHASES = "HIJKLMN", "hijklmn", "pqrstuv"
_WIDEST_WOVEN = 2


class _Band(NamedTuple):
    """Neighbouring phases of an axis that read the same inputs, and so are one contraction."""

    phases: slice
    columns: slice
    """Of the taps, once those are in rows that have one for each phase."""
    taps: int
    gap: int
    last: int
    """The output `stride * q + phase` reads `taps` inputs that are `gap` apart, and end at `q + last`."""


@fs.custom_vjp(nondiff_argnums=(2,), reverse_only=True)  # The rule's transpose would take the input for the kernel.
def spread(x: Array, kernels: Array, window: Window) -> Array:
    """Adds x[n, g, c, p] * kernels[g, c, o, k] to y[n, g, o, p * stride + k * dilation - padding], summing over c."""
    strides, ends = window.stride, tails(window)
    # Every phase makes whole rows of `stride` outputs: this many more than there are inputs.
    growth = [(tail - 1) // stride for tail, stride in zip(ends, strides)]
    counts = [size + more for size, more in zip(x.shape[3:], growth)]
    widths = [stride // math.gcd(stride, gap) for stride, gap in zip(strides, window.dilation)]
    kernels = padded(kernels, [(0, -size % width) for size, width in zip(window.size, widths)])
    kernels = kernels.reshape(*kernels.shape[:3], *_woven([n // w for n, w in zip(kernels.shape[3:], widths)], widths))

    # Stores that are far apart would each miss the cache, so such phases lie side by side until all are made.
    order = list(range(3 + 2 * len(strides)))
    if strides[-1] > _WIDEST_WOVEN:
        order[-2:] = order[:-3:-1]
    shape = (*x.shape[:2], kernels.shape[2], *_woven(counts, strides))
    y = np.zeros([shape[axis] for axis in order], x.dtype)
    for bands in itertools.product(*map(_bands, window.size, strides, window.dilation, window.padding)):
        where = [slice(None)] * 3 + _woven([slice(None)] * len(bands), [band.phases for band in bands])
        y[tuple(where[axis] for axis in order)] = _outputs(x, kernels, bands, growth).transpose(order)
    y = y.transpose(order).reshape(*y.shape[:3], *[n * stride for n, stride in zip(counts, strides)])
    return y[(..., *[slice(-(-tail % stride) or None) for tail, stride in zip(ends, strides)])]


def _outputs(x: Array, kernels: Array, bands: Sequence[_Band], growth: Sequence[int]) -> Array:
    """Of one band on each axis, with an axis of phases after each axis of places."""
    rank = len(bands)
    places, taps, phases = _PLACES[:rank], _TAPS[:rank], _PHASES[:rank]
    margins = tuple((band.gap * (band.taps - 1) - band.last, more + band.last) for band, more in zip(bands, growth))
    window = Window(tuple(band.taps for band in bands), (1,) * rank, tuple(band.gap for band in bands), margins)
    own = kernels[(..., *_woven([slice(band.taps - 1, None, -1) for band in bands], [band.columns for band in bands]))]
    subscripts = f"ngc{places}{taps},gco{''.join(_woven(taps, phases))}->ngo{phases}{places}"
    sums = np.einsum(subscripts, _windows(x, window), own, optimize=True)
    return np.moveaxis(sums, range(-2 * rank, -rank), range(1 - 2 * rank, 0, 2))


def _pull(window: Window, operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """Each is one contraction over the cotangent's windows. Going back through the phases would make one for each."""
    (x, kernels), rank = operands, len(window.size)
    places, taps, windows = _PLACES[:rank], _TAPS[:rank], _windows(g, window)
    # As in any other product, a cotangent of zero wins over an input that is not finite.
    is_met = _windows((g != 0).any(axis=2, keepdims=True), window).any(axis=tuple(range(-rank, 0)))
    x = np.where(is_met | np.isfinite(x), x, 0)
    return (
        np.einsum(f"ngo{places}{taps},gco{taps}->ngc{places}", windows, kernels, optimize=True),
        np.einsum(f"ngo{places}{taps},ngc{places}->gco{taps}", windows, x, optimize=True),
    )


spread.defvjp(lambda x, kernels, window: (spread(x, kernels, window), (x, kernels)), _pull)


def tails(window: Window) -> list[int]:
    """An axis of n inputs has `(n - 1) * stride + tail` outputs."""
    return [span - sum(sides) for span, sides in zip(spans(window.size, window.dilation), window.padding)]


def _bands(size: int, stride: int, dilation: int, padding: tuple[int, int]) -> list[_Band]:
    common = math.gcd(stride, dilation)
    width, bands = stride // common, list[_Band]()
    for column in range(min(size, width)):
        behind, phase = divmod(column * dilation - padding[0], stride)
        taps = len(range(column, size, width))
        band = _Band(slice(phase, phase + 1), slice(column, column + 1), taps, dilation // common, -behind)
        if bands and dilation == 1 and bands[-1][2:] == band[2:]:
            first = bands.pop()
            band = band._replace(
                phases=slice(first.phases.start, phase + 1), columns=slice(first.columns.start, column + 1)
            )
        bands.append(band)
    return bands


def _windows(x: Array, window: Window) -> Array:
    """`window.over(x)`, where padding that is negative leaves places out."""
    rank, margins = len(window.size), tuple((max(before, 0), max(after, 0)) for before, after in window.padding)
    every = window._replace(stride=(1,) * rank, padding=margins).over(x)
    cuts = [
        slice(max(-before, 0), min(after, 0) or None, stride)
        for (before, after), stride in zip(window.padding, window.stride)
    ]
    return every[(..., *cuts, *[slice(None)] * rank)]


def _woven(first: Iterable[T], second: Iterable[T]) -> list[T]:
    return [item for pair in zip(first, second) for item in pair]
