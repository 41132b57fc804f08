"""Calling a ufunc: NumPy picks the loop, and we broadcast, cast and write the outputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import BOOL, DType, Shape
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_dtype, as_tracer, as_value, weak_type
from fusile.frontend.arrays.dispatch import implements, unsupported
from fusile.frontend.arrays.values import op
from fusile.frontend.numpy import complex_numbers, powers, special
from fusile.frontend.numpy.common import NO_VALUE, check_cast, destination, operand, order_for, shape_of, working
from fusile.frontend.numpy.formulas import FORMULAS, UNWIDENED, primitive
from fusile.frontend.scalars import NUMBERS

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", *_MIRRORED)
_NAMES = {*ELEMENTWISE, *FORMULAS, *_MIRRORED, "fabs", "float_power"}


def is_supported(ufunc: np.ufunc) -> bool:
    return ufunc.__name__ in _NAMES and (getattr(np, ufunc.__name__, None) is ufunc or special.is_scipys(ufunc))


def call(
    ufunc: np.ufunc,
    /,
    *arguments: Any,
    out: Any = None,
    where: Any = True,
    casting: str = "same_kind",
    order: str | None = "K",
    dtype: Any = None,
    subok: bool = True,
    signature: Any = None,
) -> Any:
    inputs, outs = arguments[: ufunc.nin], _outputs(ufunc, arguments, out)
    if dtype is not None:
        if signature is not None:
            raise TypeError("cannot specify both 'signature' and 'dtype'")
        signature = (None,) * ufunc.nin + (as_dtype(dtype),) * ufunc.nout
    if out is None and where is True and len(inputs) == len(arguments) and all(map(_is_constant, inputs)):
        with np.errstate(all="ignore"):
            return ufunc(*inputs, casting=casting, **({"signature": signature} if signature else {}))

    items = [operand(item) for item in inputs]
    if ufunc is np.power:
        items[1] = powers.settled(*items)
    elif ufunc.__name__ in _COMPARISONS:
        items = _comparable(*items)
    targets = [None if target is None else destination(target) for target in outs]
    mask = None if where is True or where is NO_VALUE else as_mask(where)
    dtypes = loop_dtypes(ufunc, items, targets, casting, signature)
    present = [item for item in (*items, mask, *targets) if item is not None]
    shape = values.common_shape(*map(shape_of, present))
    operands = [as_value(item, loop, shape) for item, loop in zip(items, dtypes)]
    chosen = None if mask is None else as_value(mask, BOOL, shape)
    if chosen is not None and ufunc is np.power and dtypes[1].kind == "i":
        # An exponent that is masked off must not be reported as negative.
        operands[1] = op("where", chosen, operands[1], values.constant(0, dtypes[1], shape))

    layout, name = order_for(order, len(shape), present), ufunc.__name__
    if name == "log1p" and ufunc is not np.log1p and dtypes[0].kind == "c":
        name = complex_numbers.SCIPYS_LOG1P
    results = []
    for result, target in zip(apply(name, operands, dtypes[ufunc.nin :]), targets):
        if target is None:
            if chosen is not None:
                result = op("where", chosen, result, values.constant(0, values.dtype_of(result), shape))
            target = Tracer.new(result, layout, scalar=out is not ...)
        else:
            _write(target, result, chosen, shape)
        results.append(target)
    return results[0] if ufunc.nout == 1 else tuple(results)


def apply(name: str, operands: Sequence[ir.Value], dtypes: Sequence[DType]) -> list[ir.Value]:
    """The results, of `dtypes`, from operands that have the loop's dtypes and one shape."""
    if name in _MIRRORED:
        name, operands = _MIRRORED[name], operands[::-1]
    dtype = values.dtype_of(operands[0])
    if name in _COMPARISONS and dtype != values.dtype_of(operands[1]):
        return [_compare_mixed(name, *operands)]
    if direct := primitive(name, dtype):
        return [powers.power(*operands) if direct == "power" else op(direct, *operands)]
    if name not in UNWIDENED:
        operands = [values.cast(value, working(values.dtype_of(value))) for value in operands]
    formulas = FORMULAS | complex_numbers.FORMULAS if dtype.kind == "c" else FORMULAS
    if name not in formulas:
        raise unsupported(f"`{name}` of {dtype}", "compute it outside the compiled function.")
    results = formulas[name](*map(Tracer.new, operands))
    return [values.cast(x.load(), dtype) for x, dtype in zip(results if len(dtypes) > 1 else [results], dtypes)]


def loop_dtypes(
    ufunc: np.ufunc, items: Sequence[Any], targets: Sequence[Tracer | None], casting: str, signature: Any = None
) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy would run: the inputs', then the outputs'."""
    given = [weak_type(item) or (item.dtype if isinstance(item, Tracer) else None) for item in (*items, *targets)]
    return _resolve(ufunc, tuple(BOOL if dtype is bool else dtype for dtype in given), casting, signature)


@functools.lru_cache(maxsize=4096)
def _resolve(ufunc: Any, given: tuple[Any, ...], casting: str, signature: Any) -> tuple[DType, ...]:
    keywords = {} if signature is None else {"signature": signature}
    return tuple(map(as_dtype, ufunc.resolve_dtypes(given, casting=casting, **keywords)))


def as_mask(where: Any) -> Tracer:
    mask = as_tracer(where, BOOL)
    check_cast(mask.dtype, BOOL, "safe")
    return mask


def _is_constant(item: Any) -> bool:
    return type(item) in NUMBERS or issubclass(type(item), np.generic)


def _outputs(ufunc: np.ufunc, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    if not ufunc.nin <= len(arguments) <= ufunc.nargs:
        raise TypeError(f"{ufunc.__name__}() takes {ufunc.nin} inputs, but {len(arguments)} arguments were given")
    positional = arguments[ufunc.nin :]
    if out is None or out is ...:
        return positional + (None,) * (ufunc.nout - len(positional))
    if positional:
        raise TypeError("cannot specify 'out' as both a positional and keyword argument")
    outs = out if type(out) is tuple else (out,)
    if len(outs) != ufunc.nout:
        raise ValueError("The 'out' tuple must have exactly one entry per ufunc output")
    return outs


def _write(target: Tracer, result: ir.Value, chosen: ir.Value | None, shape: Shape) -> None:
    if not values.same_shape(target.sizes, shape):
        raise ValueError(
            f"non-broadcastable output operand with shape {values.show(target.sizes)} "
            f"doesn't match the broadcast shape {values.show(shape)}"
        )
    result = values.cast(result, target.dtype)
    if chosen is not None:
        result = op("where", chosen, result, values.restate(target.load(), shape))
    target.store(values.restate(result, target.sizes))


def _comparable(x: Any, y: Any) -> list[Any]:
    """NumPy compares an integer array with a Python int of any size. One out of range acts as an infinity."""
    if weak_type(x) and weak_type(y):
        return [as_tracer(x), as_tracer(y)]
    if weak_type(x):
        return _comparable(y, x)[::-1]
    if weak_type(y) is int and x.kind in "iu":
        if isinstance(y, Tracer):
            return [x, as_tracer(y)]
        limits = np.iinfo(x.dtype)
        if not (y >= limits.min and y <= limits.max):
            return [x, np.inf if y > 0 else -np.inf]
    return [x, y]


def _compare_mixed(name: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """int64 against uint64: a negative number is less, and any other compares as unsigned."""
    signed_first = values.dtype_of(x).kind == "i"
    negative = (Tracer.new(x if signed_first else y) < 0).load()
    if_negative = name == "not_equal" or (name != "equal" and signed_first)
    unsigned = op(name, *(values.cast(value, np.dtype(np.uint64)) for value in (x, y)))
    return op("where", negative, values.constant(if_negative, BOOL, values.shape_of(x)), unsigned)


def _equality(ufunc: np.ufunc, x: Tracer, other: Any) -> Any:
    if other is None or isinstance(other, str):
        return Tracer.new(values.constant(ufunc is np.not_equal, BOOL, x.sizes), scalar=True)
    if getattr(other, "__array_ufunc__", True) is None:
        return NotImplemented
    return call(ufunc, x, other)


implements(method="__eq__")(functools.partial(_equality, np.equal))
implements(method="__ne__")(functools.partial(_equality, np.not_equal))
