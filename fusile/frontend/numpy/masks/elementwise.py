"""Functions that treat each element alone. They work on the full forms, and the masks pass through."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusile.frontend.arrays import Tracer
from fusile.frontend.arrays.convert import as_tracer, weak_type
from fusile.frontend.arrays.dispatch import Implementation
from fusile.frontend.numpy.common import np_
from fusile.frontend.numpy.masks.alignment import assign, broadcast
from fusile.frontend.numpy.masks.mask import Extent
from fusile.frontend.numpy.masks.selection import (
    Selection,
    filled,
    inside,
    keyword_rule,
    parts,
    rule,
    selected,
    selections_in,
    ufunc_rule,
)


class _Operands:
    """The arrays among a call's arguments, each with a private full form for the plain function to read or write."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        named: dict[Any, Any] = {**dict(enumerate(arguments)), **keywords}
        self._given: dict[Any, Any] = {
            key: item for key, item in named.items() if isinstance(item, Tracer | np.ndarray | list | tuple | range)
        }
        fulls, self.extents = broadcast(list(self._given.values()))
        self._copies = {key: x if weak_type(x) or x.is_scalar else x.copy("K") for key, x in zip(self._given, fulls)}
        self._before = {key: x.buffer.value for key, x in self._copies.items()}
        named |= self._copies
        self.arguments, self.keywords = [named.pop(key) for key in range(len(arguments))], named

    def finish(self, result: Any) -> Any:
        """Pass on what was written to the copies, and restate the function's result."""
        for key, copy in self._copies.items():
            if copy.buffer.value is not self._before[key]:
                assign(self._given[key], self._selected(copy))
        return tuple(map(self._restated, result)) if type(result) is tuple else self._restated(result)

    def _restated(self, result: Any) -> Any:
        own = [self._given[key] for key, copy in self._copies.items() if copy is result]
        return own[0] if own else self._selected(result) if isinstance(result, Tracer) else result

    def _selected(self, full: Tracer) -> Tracer:
        return selected(full, self.extents[len(self.extents) - full.ndim :])


@rule("__eq__ __ne__ clip round around fix sinc nan_to_num isclose isposinf isneginf copyto fill full_like")
@rule("angle iscomplex isreal i0")
def _elementwise(plain: Implementation, /, *arguments: Any, **keywords: Any) -> Any:
    operands = _Operands(arguments, keywords)
    return operands.finish(plain(*operands.arguments, **operands.keywords))


@ufunc_rule("__call__")
def _call(plain: Implementation, ufunc: np.ufunc, /, *arguments: Any, **keywords: Any) -> Any:
    if type(keywords.get("out")) is tuple:
        arguments += keywords.pop("out")
    signature = keywords.pop("signature", None)
    operands = _Operands(arguments, keywords)
    if ufunc is np.power and all(_is_whole(item) for item in operands.arguments[:2]):
        # A negative exponent is an error only where there is an element.
        operands.keywords["where"] = inside(operands.extents) & operands.keywords.get("where", True)
    return operands.finish(plain(ufunc, *operands.arguments, signature=signature, **operands.keywords))


def _is_whole(item: Any) -> bool:
    return weak_type(item) in (bool, int) or isinstance(item, Tracer) and item.kind in "biu"


@ufunc_rule("outer")
def _outer(plain: Implementation, ufunc: Any, a: Any, b: Any, /, **keywords: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **keywords)


@rule("where")
def _where(plain: Implementation, *arguments: Any) -> Any:
    return plain(*arguments) if len(arguments) == 1 else _elementwise(plain, *arguments)


@rule("allclose")
def _allclose(plain: Implementation, a: Any, b: Any, *arguments: Any, **keywords: Any) -> Tracer:
    return np_.isclose(as_tracer(a), b, *arguments, **keywords).all()


@rule("cross linalg.cross")
def _cross(plain: Implementation, a: Any, b: Any, *, axis: Any = -1) -> Any:
    if any(parts(x)[1][-1] != 3 or axis not in (None, -1, np_.ndim(x) - 1) for x in (a, b)):
        raise selections_in([a, b])[0].error
    return _elementwise(plain, a, b)


@rule("choose")
def _choose(plain: Implementation, a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    operands = _Operands((a, out, *choices), {})
    index, target, *options = operands.arguments
    index = np_.where(inside(operands.extents), as_tracer(index), 0)
    return operands.finish(plain(index, options, target, mode))


@keyword_rule("unravel_index")
def _unravel_index(plain: Implementation, indices: Selection, **rest: Any) -> tuple[Tracer, ...]:
    return tuple(selected(x, indices.extents) for x in plain(filled(indices, 0), **rest))


@rule("select")
def _select(plain: Implementation, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    count = len(condlist)
    return _elementwise(lambda *x: plain(x[:count], x[count:-1], x[-1]), *condlist, *choicelist, default)


@rule("astype copy real imag conj conjugate view array asarray asanyarray ascontiguousarray asfortranarray")
def _converting(plain: Implementation, x: Any, /, *arguments: Any, **keywords: Any) -> Tracer:
    """A function of one array, which may give a view, and may add leading axes."""
    full, extents = parts(x)
    result = plain(full, *arguments, **keywords)
    added: list[Extent] = [1] * (result.ndim - full.ndim)
    return x if result is full and type(x) is Selection else selected(result, [*added, *extents])


def _set_part(name: str, plain: Implementation, x: Tracer, item: Any) -> None:
    if name == "imag" and x.kind != "c":
        raise TypeError("array does not have imaginary part to set")
    assign(getattr(x, name), item)


for _name in ("real", "imag"):
    rule(f"__set_{_name}__")(functools.partial(_set_part, _name))


@rule("zeros_like ones_like empty_like")
def _like(plain: Implementation, x: Any, dtype: Any = None, order: str = "K", subok: bool = True, **rest: Any) -> Any:
    if rest.get("shape") is not None:
        return plain(parts(x)[0], dtype, order, subok, **rest)
    return _converting(plain, x, dtype, order, subok, **rest)


def looking_up(parameter: str, plain: Implementation, /, **named: Any) -> Tracer:
    """A function that treats each element of one argument alone, and reads the others whole."""
    x = named.pop(parameter)
    if others := selections_in(named.values()):
        raise others[0].error
    return selected(plain(**named, **{parameter: filled(x, 0)}), parts(x)[1])


@keyword_rule("digitize")
def _digitize(plain: Implementation, x: Any, **rest: Any) -> Tracer:
    return looking_up("x", plain, x=x, **rest)
