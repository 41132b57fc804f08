"""Keys, and the distributions. Each is a formula over NumPy, so it runs as it is, and is traced as a user's code is."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusile.frontend.assertions import require
from fusile.frontend.trace import fail
from fusile.random import exact, threefry
from fusile.random.arguments import (
    as_array,
    as_axis,
    as_dtype,
    as_integers,
    as_key,
    as_shape,
    as_word,
    is_plain_int,
    shape_of,
    wrapped,
)


def key(seed: Any) -> Any:
    """The key for an integer of up to 64 bits: a uint32 array of shape (2,)."""
    return np.stack(threefry.halves(as_word(seed, "seed")))


def split(key: Any, num: Any = 2) -> Any:
    """Independent keys, in an array of shape (num, 2). `num` may also be a shape."""
    return np.stack(threefry.words(as_key(key), as_shape(num)), axis=-1)


def fold_in(key: Any, data: Any) -> Any:
    """The key for an integer, such as the number of a step. It is `split(key, n)[data]` for any greater n."""
    return np.stack(threefry.threefry(as_key(key), *threefry.halves(as_word(data, "data"))))


def bits(key: Any, shape: Any = (), dtype: Any = np.uint32) -> Any:
    """Unsigned integers, uniform over all of `dtype`."""
    dtype = as_dtype(dtype, "u")
    return _result(threefry.unsigned(as_key(key), as_shape(shape), _width(dtype)), dtype)


def uniform(key: Any, shape: Any = (), dtype: Any = float, minval: Any = 0, maxval: Any = 1) -> Any:
    """Floats in [minval, maxval), with both bounds rounded to `dtype`. Equal bounds give their value."""
    dtype, cause = as_dtype(dtype, "f"), "uniform needs finite bounds, with minval <= maxval."
    with np.errstate(all="ignore"):
        low, high = _rounded(minval, "minval", dtype), _rounded(maxval, "maxval", dtype)
        u = threefry.unit(as_key(key), as_shape(shape, minval=low.shape, maxval=high.shape), _width(dtype))
        if isinstance(minval, int | float) and isinstance(maxval, int | float):
            # Python compares its own numbers, which costs a compiled function no kernel.
            limit = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
            most = limit.get(dtype.name, 1.7976931348623157e308)
            holds = (-most <= minval) & (minval <= maxval) & (maxval <= most)
        else:
            holds = np.isfinite(low) & np.isfinite(high) & (low <= high)
        require(holds, f"{cause}\nFix: check the bounds, and that they fit the dtype.")
        a, b = low.astype(u.dtype), high.astype(u.dtype)
        # The distance between finite bounds may overflow, and half of it cannot.
        scale = np.where(np.isfinite(b - a), u.dtype.type(1), u.dtype.type(2))
        x = ((a / scale + u * (b / scale - a / scale)) * scale).astype(dtype)
        return _result(np.where(x < high, x, np.where(low < high, exact.before(high), x)), dtype)


def normal(key: Any, shape: Any = (), dtype: Any = float) -> Any:
    """Floats from the normal distribution with mean 0 and variance 1."""
    dtype = as_dtype(dtype, "f")
    width = _width(dtype)
    n, step = threefry.odd(as_key(key), as_shape(shape), width), 0.5 ** (width - 1)
    # The distance from 1 is taken in integers, so that the tails have all their digits.
    y, rest = (m.astype(f"float{width}") * step for m in (n, 2 ** (width - 1) - 1 - np.abs(n) + 1))
    return _result(exact.quantile(y, -exact.log(rest * (2 - rest))), dtype)


def truncated_normal(key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = float) -> Any:
    """Standard normal floats, strictly between two bounds, which are rounded to `dtype` and may be infinite."""
    dtype = as_dtype(dtype, "f")
    with np.errstate(all="ignore"):
        low, high = _rounded(lower, "lower", dtype), _rounded(upper, "upper", dtype)
        u = threefry.unit(as_key(key), as_shape(shape, lower=low.shape, upper=high.shape), 64) + 0.5**53
        least, greatest = -exact.before(-low), exact.before(high)
        cause = f"truncated_normal needs lower < upper, with some {dtype.name} between them."
        require((low < high) & (least <= greatest), f"{cause}\nFix: check the bounds.")
        x = exact.truncated_quantile(u, low.astype(np.float64), high.astype(np.float64))
        x = x.astype(f"float{_width(dtype)}").astype(dtype)
        return _result(np.where(x < least, least, np.where(x > greatest, greatest, x)), dtype)


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = int) -> Any:
    """Integers in [minval, maxval). `maxval` may be one more than `dtype` can hold."""
    key, dtype = as_key(key), as_dtype(dtype, "iu")
    low, high, width = as_integers(minval, "minval"), as_integers(maxval, "maxval"), 8 * dtype.itemsize
    shape, least = as_shape(shape, minval=shape_of(low), maxval=shape_of(high)), -(dtype.kind == "i") << width - 1
    cause = f"The range of integers is empty, or does not fit {dtype.name}."
    require(
        (least <= low) & (low < high) & (high <= least + 2**width), f"{cause}\nFix: check the bounds and the dtype."
    )
    first = wrapped(low)
    last = np.subtract(np.subtract(wrapped(high), first), 1)
    # A random fraction with at least 32 bits more than the dtype scales the range.
    offset, remainder = threefry.scaled(threefry.unsigned(key, shape, 64), last)
    if width == 64:
        finer = threefry.scaled(threefry.unsigned(key, shape, 64, spare=True), last)[0]
        offset = offset + (finer > ~remainder)
    return _result(np.add(first, offset), dtype)


def integers(key: Any, low: Any, high: Any = None, shape: Any = (), dtype: Any = int) -> Any:
    """`randint` in NumPy's spelling: integers in [low, high), or in [0, low)."""
    low, high = (0, low) if high is None else (low, high)
    if isinstance(shape, tuple) and not shape:
        shape = as_shape(None, low=shape_of(as_integers(low, "low")), high=shape_of(as_integers(high, "high")))
    return randint(key, shape, low, high, dtype)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """Booleans that are true with probability `p`."""
    chance = _rounded(p, "p", np.dtype(np.float64))
    shape, given = as_shape(shape, p=chance.shape), p if isinstance(p, int | float) else chance
    require((given >= 0) & (given <= 1), "`p` is not a probability.\nFix: keep it from 0 to 1.")
    return threefry.unit(as_key(key), shape, 64) < chance


def categorical(key: Any, logits: Any, axis: Any = -1, shape: Any = None) -> Any:
    """Indices along `axis`, with the probabilities softmax(logits). The other axes broadcast to `shape`."""
    logits = as_array(logits, "logits")
    width = 64 if logits.dtype.kind in "iu" else _width(logits.dtype)
    logits = np.moveaxis(logits, as_axis(axis, logits, "logits"), -1).astype(f"float{width}")
    require(logits.shape[-1] > 0, "`logits` has no category to choose.\nFix: give its axis at least one element.")
    shape = (*as_shape(shape, logits=logits.shape[:-1]), logits.shape[-1])
    # Each category waits for an exponential time, and the first wins. Short waits decide, so they keep their digits.
    v = np.abs(threefry.odd(as_key(key), shape, width)).astype(logits.dtype) * 0.5 ** (width - 1)
    v = np.minimum(v, 1 - 0.5 ** (24 if width == 32 else 53))
    u = 1 - v
    wait = (u - 1 + v) / u - exact.log(u)
    with np.errstate(all="ignore"):
        return np.argmax(logits - logits.max(axis=-1, keepdims=True) - exact.log(wait), axis=-1)


def permutation(key: Any, x: Any, axis: Any = 0) -> Any:
    """A copy of the array `x`, shuffled along `axis`. For an integer, a shuffled `np.arange(x)`."""
    if isinstance(x, int | np.integer):
        return np.argsort(threefry.unsigned(as_key(key), as_shape(x), 64), kind="stable")
    if not isinstance(x, list | tuple) and not hasattr(x, "dtype"):
        raise fail(f"A {type(x).__name__} cannot be permuted.", "pass an array, or an integer.", TypeError)
    x = np.asarray(x)
    axis = as_axis(axis, x, "x")
    return np.take(x, permutation(key, x.shape[axis]), axis)


def _width(dtype: np.dtype) -> int:
    return 64 if dtype.itemsize == 8 else 32


def _rounded(value: Any, name: str, dtype: np.dtype) -> Any:
    if is_plain_int(value) and abs(value) >= 2**1023:
        raise fail(f"`{name}` is too large for a float.", "pass a smaller number.", OverflowError)
    return as_array(float(value) if isinstance(value, int) else value, name).astype(dtype)


def _result(x: Any, dtype: np.dtype) -> Any:
    """With no axes it is a NumPy scalar."""
    return x.astype(dtype, copy=False)[()] if not x.ndim else x.astype(dtype, copy=False)
