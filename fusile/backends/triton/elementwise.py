"""How each op on the elements of blocks is spelled in Triton. The functions that it names are in `library_source`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusile.dialects.elementwise import ELEMENTWISE
from fusile.dialects.types import (
    BFLOAT16,
    BFLOAT16_ROUNDS_ONCE,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    DType,
    kind_of,
)


class Term(NamedTuple):
    """An operand: the name of a Triton tensor, perhaps with a subscript such as `[:, None]`, or else a constant."""

    text: str
    dtype: DType
    known: Any = None
    """A NumPy scalar, if it is a constant. Then `text` means nothing."""


_ARITHMETIC = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_EXTREMA = {"maximum": "max", "fmax": "max", "minimum": "min", "fmin": "min"}

_FOR_INTEGERS = {
    "absolute": "tl.abs",
    **{name: f"tl.{short}imum" for name, short in _EXTREMA.items()},
    **{name: name for name in "left_shift right_shift floor_divide remainder fmod gcd".split()},
}
_FOR_FLOATS = {
    "absolute": "tl.abs",
    "multiply_add": "tl.fma",
    "floor": "tl.floor",
    "ceil": "tl.ceil",
    "rint": "libdevice.nearbyint",
    "power": "libdevice.pow",
    "floor_divide": "float_floor_divide",
    "remainder": "float_remainder",
    **{name: name for name in (*_EXTREMA, "cbrt", "expm1", "log1p", "logaddexp", "logaddexp2")},
    **{f"arc{name}": f"libdevice.a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{name: f"libdevice.{name}" for name in "sin cos tan sinh cosh tanh erf erfc hypot fmod trunc copysign".split()},
    **{name: f"libdevice.{name}" for name in "exp exp2 log log2 log10".split()},
}


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def filled(value: np.generic, shape: str) -> str:
    """A tensor of `value`. `shape` is the text of a list."""
    dtype = value.dtype
    if (number := _number(value)) is None:
        return bitcast(Term(filled(_bits(value), shape), _bits(value).dtype), dtype)
    if dtype == BFLOAT16:  # Triton 3.6 reads a bfloat16 constant to six decimal places.
        return f"{filled(value.astype(FLOAT32), shape)}.to(tl.bfloat16)"
    return f"tl.full({shape}, {number}, {triton_type(dtype)})"


def apply(name: str, *terms: Term) -> str:
    """The op `name` of `ELEMENTWISE`."""
    x, y, dtype = terms[0], terms[-1], terms[-1].dtype
    if name == "where":
        return f"tl.where({_tensor(x)}, {', '.join(_weak(*terms[1:]))})"
    # float32 has over twice the digits of float16, so a sum or a product comes out the same by way of it.
    if dtype in HALVES and not (dtype == FLOAT16 and name in (*_ARITHMETIC, *_COMPARISONS, "negative", "absolute")):
        result = apply(name, *(_converted(term, FLOAT32) for term in terms))
        return result if ELEMENTWISE[name].is_predicate else cast(Term(result, FLOAT32), dtype)
    if name in _ARITHMETIC:
        return f" {_ARITHMETIC[name]} ".join(_weak(x, y))
    if name in _COMPARISONS:
        return f" {_COMPARISONS[name]} ".join(_compared(x, y))
    return (_apply_to_floats if dtype.kind == "f" else _apply_to_integers)(name, *terms)


def _apply_to_floats(name: str, *terms: Term) -> str:
    x, y, dtype = terms[0], terms[-1], terms[-1].dtype
    if name == "negative":  # In Triton 3.6, -x is 0 - x, which is never -0.0.
        return f"{_tensor(x)} * -1.0"
    if name == "divide":
        return " / ".join(_weak(x, y)) if dtype == FLOAT64 else f"tl.div_rn({', '.join(_strong(x, y))})"
    if name == "sqrt":
        return f"{'tl.sqrt' if dtype == FLOAT64 else 'sqrt'}({_tensor(x)})"
    function = _FOR_FLOATS[name]
    return f"{function}({', '.join(_strong(*terms) if '.' in function or name in _EXTREMA else map(_tensor, terms))})"


def _apply_to_integers(name: str, *terms: Term) -> str:
    x, y, width = terms[0], terms[-1], 8 * terms[-1].dtype.itemsize
    if name in ("negative", "invert"):
        return f"{'-' if name == 'negative' else '~'}{_tensor(x)}"
    if name == "power":
        return f"power({_tensor(x)}, {_tensor(y)}, {width if y.known is None else int(y.known).bit_length()})"
    if name in ("left_shift", "right_shift") and y.known is not None and 0 <= int(y.known) < width:
        return f"{_tensor(x)} {'<<' if name == 'left_shift' else '>>'} {y.known}"
    if name in ("floor_divide", "remainder", "fmod") and y.known is not None and y.known > 0:
        if x.dtype.kind == "u":
            return f"{_tensor(x)} {'//' if name == 'floor_divide' else '%'} {y.known}"
        if name == "floor_divide":
            return f"floor_index({_tensor(x)}, {y.known})"
    function = _FOR_INTEGERS[name]
    return f"{function}({', '.join(_strong(*terms) if '.' in function else map(_tensor, terms))})"


def cast(term: Term, dtype: DType) -> str:
    """As `astype`, with the rules of docs/math.md."""
    source = term.dtype
    if source == dtype:
        return _tensor(term)
    if source in HALVES and dtype != FLOAT32:
        return cast(_converted(term, FLOAT32), dtype)
    if dtype == BOOL:
        return f"{_tensor(term)} != 0"
    if source.kind == "f" and kind_of(dtype) != "f":
        if dtype == np.uint64:
            return f"to_uint64({_tensor(term)})"
        signed = INT32 if np.can_cast(dtype, INT32) else INT64
        return cast(Term(f"to_integer({_tensor(term)}, {triton_type(signed)})", signed), dtype)
    if dtype in HALVES and source != FLOAT32:
        # An integer that float32 must round is infinite as a float16.
        if source == FLOAT64 if dtype == FLOAT16 else BFLOAT16_ROUNDS_ONCE and source.itemsize >= 4:
            return f"to_half({_tensor(term)}, {triton_type(dtype)})"
        return cast(Term(cast(term, FLOAT32), FLOAT32), dtype)
    if dtype == FLOAT16:
        return f"to_float16({_tensor(term)})"
    return f"{_tensor(term)}.to({triton_type(dtype)})"


def decay(term: Term) -> str:
    """In float32, `tl.exp2` is one instruction."""
    if term.dtype == FLOAT64:
        return apply("exp", term)
    return cast(Term(f"tl.exp2({_tensor(_converted(term, FLOAT32))} * {math.log2(math.e)})", FLOAT32), term.dtype)


def bitcast(term: Term, dtype: DType) -> str:
    return f"{_tensor(term)}.to({triton_type(dtype)}, bitcast=True)"


def reduce(combine: str, term: Term, axis: int) -> str:
    wide = _widened(term)
    if combine == "add":
        text = f"{'float_sum' if wide.dtype == FLOAT32 else 'tl.sum'}({wide.text}, {axis})"
    elif combine in ("maximum", "minimum") and wide.dtype.kind == "f":
        text = f"tl.reduce({wide.text}, {axis}, {'greatest' if combine == 'maximum' else 'least'})"
    elif combine in _EXTREMA:
        text = f"tl.{_EXTREMA[combine]}({wide.text}, {axis})"
    else:
        text = f"tl.reduce({wide.text}, {axis}, {combine})"
    return cast(Term(text, wide.dtype), term.dtype)


def scan(combine: str, term: Term, axis: int) -> str:
    """Each element combined with all those before it."""
    wide = _widened(term)
    if combine in ("add", "multiply"):
        text = f"tl.{'cumsum' if combine == 'add' else 'cumprod'}({wide.text}, {axis})"
    else:
        text = f"tl.associative_scan({wide.text}, {axis}, {combine})"
    return cast(Term(text, wide.dtype), term.dtype)


def _widened(term: Term) -> Term:
    """Threads trade 32 bits at a time. Integers that wrap at the end give what wrapping at each step does."""
    return term if term.dtype.itemsize >= 4 else _converted(term, FLOAT32 if term.dtype in HALVES else INT32)


def _converted(term: Term, dtype: DType) -> Term:
    """In a `dtype` that holds all its values."""
    return Term(cast(term, dtype), dtype, None if term.known is None else term.known.astype(dtype))


def _tensor(term: Term) -> str:
    """Text that binds as tightly as a name does."""
    if term.known is not None:
        return filled(term.known, "[]")
    outside, removed = term.text, 1
    while removed:
        outside, removed = re.subn(r"[(\[][^()\[\]]*[)\]]", "", outside)
    return term.text if re.fullmatch(r"[\w.]*", outside) else f"({term.text})"


def _operands(terms: tuple[Term, ...], can_be_bare: Callable[[np.generic, str], bool]) -> list[str]:
    """One stays a tensor, or Python would do the arithmetic."""
    texts = [_tensor(term) for term in terms]
    for position, term in reversed(list(enumerate(terms))):
        if len(terms) > 1 and term.known is not None and (number := _number(term.known)):
            if term.dtype not in (BOOL, BFLOAT16) and can_be_bare(term.known, number):
                texts[position] = number
                break
    return texts


def _weak(*terms: Term) -> list[str]:
    """For operators that give a bare number the type of the other operand."""
    return _operands(terms, lambda value, number: True)


def _strong(*terms: Term) -> list[str]:
    """For functions that make a bare number an int32 or a float32 first."""
    return _operands(terms, lambda value, number: value.dtype in (INT32, FLOAT32) and _is_plain(number))


def _compared(*terms: Term) -> list[str]:
    """A comparison may do either, which is all one if float32 holds the number."""

    def is_exact(value: np.generic, number: str) -> bool:
        if value.dtype.kind != "f" or value.dtype == FLOAT32:
            return _is_plain(number)
        return _is_plain(number) and (number.startswith("float") or float(np.float32(number)) == value.item())

    return _operands(terms, is_exact)


def _is_plain(number: str) -> bool:
    """Triton takes a number outside the normal range of float32 for a float64."""
    size = 0.0 if number.startswith("float") else abs(float(number))
    return size == 0 or 2.0**-126 <= size <= float(np.finfo(FLOAT32).max)


def _number(value: Any) -> str | None:
    """Python for `value`, if Triton reads it back bit for bit. Version 3.6 takes -0.0 for 0.0."""
    if kind_of(value.dtype) != "f":
        return repr(value.item())
    exact = float(value)
    if exact != exact:
        return 'float("nan")' if _bits(value) == _bits(value.dtype.type(np.nan)) else None
    if np.isinf(exact):
        return f'float("{exact}")'
    if exact == 0 and _bits(value):
        return None
    if value.dtype == FLOAT32 and abs(exact) < 1e38 and np.float32(short := float(str(value))) == value:
        return repr(short)
    return repr(exact)


def _bits(value: Any) -> Any:
    return np.asarray(value).view(f"uint{8 * value.dtype.itemsize}")[()]
