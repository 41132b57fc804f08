"""The array whose lengths only the program knows, and how functions come to take one."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusile.dialects.types import BOOL
from fusile.frontend.arrays import Tracer, values
from fusile.frontend.arrays.convert import as_tracer, as_value
from fusile.frontend.arrays.dispatch import ATTRIBUTES, FUNCTIONS, METHODS, F, Implementation, reporting
from fusile.frontend.arrays.weak import weakened
from fusile.frontend.numpy.common import np_, positions
from fusile.frontend.numpy.masks.mask import Extent, Mask, count_of, gathered
from fusile.frontend.numpy.protocols import UFUNC_METHODS
from fusile.frontend.scalars import from_size


class Selection(Tracer):
    """The elements of `full` at the places that each axis's extent marks. What lies elsewhere must never show.

    A write changes only those places, so that a selection can be a view of another, or of a plain array.
    """

    __slots__ = ("error", "extents", "full")

    def __init__(self, full: Tracer, extents: Sequence[Extent]) -> None:
        self.full, self.extents = full, tuple(extents)
        self.dtype, self.is_scalar, self.is_weak = full.dtype, False, False
        self.error = next(extent.error for extent in extents if isinstance(extent, Mask))

    def __getattr__(self, name: str) -> Any:
        """Its sizes and buffer are never set. So a function either works through others that take it, or ends here."""
        if name in Tracer.__slots__:
            raise self.error
        return super().__getattr__(name)

    @property  # type: ignore[misc]
    def shape(self) -> tuple[Any, ...]:
        return tuple(_as_int(e.count()) if isinstance(e, Mask) else from_size(e) for e in self.extents)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> Any:
        return _as_int(functools.reduce(operator.mul, map(count_of, self.extents)))

    def mapped(self, function: Callable[[Any], Any]) -> Tracer:
        return Selection(self.full.mapped(function), self.extents)

    def __len__(self) -> int:
        if isinstance(self.extents[0], Mask):
            raise self.error
        return len(self.full)

    def __bool__(self) -> bool:
        raise self.error

    def __repr__(self) -> str:
        return f"selection from a {self.full!r}"

    def __str__(self) -> str:
        return repr(self)

    def __format__(self, specification: str) -> str:
        return repr(self)


def _as_int(count: Tracer) -> Tracer:
    return weakened(Tracer.new(count.load(), scalar=True), strict=True)


def selected(full: Tracer, extents: Iterable[Extent]) -> Tracer:
    """A selection, unless no axis is masked. An unmasked axis takes its size from `full`."""
    own = [extent if isinstance(extent, Mask) else size for extent, size in zip(extents, full.sizes)]
    return Selection(full, own) if masked_axes(own) else full


def parts(item: Any) -> tuple[Tracer, tuple[Extent, ...]]:
    """Any array as its full form and its extents."""
    x = np_.stack(item) if type(item) in (list, tuple) and selections_in(item) else as_tracer(item)
    return (x.full, x.extents) if type(x) is Selection else (x, x.sizes)


def masked_axes(extents: Sequence[Extent]) -> list[int]:
    return [axis for axis, extent in enumerate(extents) if isinstance(extent, Mask)]


def inside(extents: Sequence[Extent], axes: Iterable[int] | None = None) -> Any:
    """Where the masks of `axes` are all true, ready to broadcast. It is `True` if there are none."""
    chosen = [(axis, extents[axis]) for axis in (range(len(extents)) if axes is None else axes)]
    flags = [extent.along(axis, len(extents)) for axis, extent in chosen if isinstance(extent, Mask)]
    return functools.reduce(operator.and_, flags) if flags else True


def filled(x: Any, filler: Any, axes: Iterable[int] | None = None) -> Tracer:
    """The full form, with `filler` in the places that the masks of `axes` leave empty."""
    full, extents = parts(x)
    if (flags := inside(extents, axes)) is True:
        return full
    spare = as_value(filler, full.dtype, full.sizes)
    return Tracer.new(values.op("where", as_value(flags, BOOL, full.sizes), full.load(), spare), full.order)


def packed(x: Any, axis: int) -> Tracer:
    """The same array, with its elements at the front of `axis`."""
    full, extents = parts(x)
    mask = extents[axis]
    if not isinstance(mask, Mask):
        return x
    moved = gathered(full, mask.places(positions((mask.size,), 0)), axis)
    return Selection(moved, replaced(extents, axis, mask.packed()))


def replaced(extents: Sequence[Extent], axis: int, extent: Extent) -> tuple[Extent, ...]:
    return (*extents[:axis], extent, *extents[axis + 1 :])


def selections_in(items: Iterable[Any]) -> list[Selection]:
    """Those among `items`, and directly in its lists and tuples."""
    found = []
    for item in items:
        if type(item) is Selection:
            found.append(item)
        elif type(item) in (list, tuple):
            found += [part for part in item if type(part) is Selection]
    return found


def _preferring(special: Implementation, plain: Implementation, applies: Callable[..., Any]) -> Any:
    """A function that calls `special`, with `plain` before its arguments, if that `applies` to them."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if applies((*arguments, *keywords.values())):
            return special(plain, *arguments, **keywords)
        return plain(*arguments, **keywords)

    return call


def rule(names: str, applies: Callable[..., Any] = selections_in) -> Callable[[F], F]:
    """Register how the functions, methods and attributes of these names take selections, given how they take arrays."""

    def register(special: F) -> F:
        for name in names.split():
            entries: list[tuple[dict[Any, Implementation], Any]] = [(METHODS, name), (ATTRIBUTES, name)]
            entries.append((FUNCTIONS, numpy_function(name)))
            for table, key in entries:
                if key in table:
                    table[key] = _preferring(reporting(special, name), table[key], applies)
        return special

    return register


def ufunc_rule(method: str, applies: Callable[..., Any] = selections_in) -> Callable[[F], F]:
    """A `rule` for a method of every ufunc. The ufunc is its first argument."""

    def register(special: F) -> F:
        UFUNC_METHODS[method] = _preferring(special, UFUNC_METHODS[method], applies)
        return special

    return register


def keyword_rule(names: str, *details: Any) -> Callable[[F], F]:
    """A `rule` that is given the `details`, the first argument, and then all others by the names that NumPy has."""

    def register(special: F) -> F:
        for name in names.split():
            rule(name)(functools.partial(_by_keyword, special, name, details))
        return special

    return register


def _by_keyword(special: Any, name: str, details: Any, plain: Any, /, *arguments: Any, **keywords: Any) -> Any:
    parameters = list(inspect.signature(numpy_function(name)).parameters)
    named = dict(zip(parameters, arguments), **keywords)
    if len(named) != len(arguments) + len(keywords) or parameters[0] not in named:
        raise TypeError(f"{name}() got the wrong arguments")
    return special(*details, plain, named.pop(parameters[0]), **named)


def numpy_function(name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), np_)
