"""The attributes that place sliding windows, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from fusile.importers.onnx.errors import Unsupported
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.windows import Window, spans

Ints = Sequence[int] | None


def entries(name: str, values: Ints, count: int, least: int) -> tuple[int, ...]:
    """An attribute with `count` entries. Each is `least` unless given."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise bad_value(f"`{name}` must be {count} integers of at least {least}, but is {list(values)}.")
    return tuple(values)


def explicit_window(size: Sequence[int], strides: Ints, dilations: Ints, pads: Ints) -> Window:
    rank = len(size)
    sides = entries("pads", pads, 2 * rank, 0)
    stride, dilation = entries("strides", strides, rank, 1), entries("dilations", dilations, rank, 1)
    return Window(entries("kernel_shape", size, rank, 1), stride, dilation, tuple(zip(sides[:rank], sides[rank:])))


def is_same(auto_pad: str) -> bool:
    """Whether the padding follows from the size of the result."""
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Unsupported(f"the auto_pad {auto_pad!r}")
    return auto_pad.startswith("SAME")


def shared_out(total: int, auto_pad: str) -> tuple[int, int]:
    """The padding before and after an axis."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def window_over(x: Array, size: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> Window:
    """The windows over x, of shape (batch, channels, *spatial)."""
    if x.ndim != len(size) + 2 or not size:
        raise bad_value(f"A kernel of shape {tuple(size)} does not suit an input of shape {x.shape}.")
    window = explicit_window(size, strides, dilations, None if auto_pad == "VALID" else pads)
    if not is_same(auto_pad):
        return window
    # The last window starts at the last multiple of the stride. A stride of 1 leaves the length, a symbol, out of it.
    totals = [
        span - 1 if step == 1 else max(span - 1 - (length - 1) % step, 0)
        for length, step, span in zip(x.shape[2:], window.stride, spans(size, window.dilation))
    ]
    return window._replace(padding=tuple(shared_out(total, auto_pad) for total in totals))
