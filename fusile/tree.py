"""Pytrees: leaves nested in tuples, lists, dicts, named tuples and dataclasses.

None, strings, dtypes and callables are part of the structure, and so are the Python numbers inside a dataclass. A
dict's leaves come in the order of its sorted keys. All of this works inside a compiled function too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fusile.frontend import pytrees
from fusile.frontend.calls import call
from fusile.frontend.pytrees import IsLeaf, Path, Structure
from fusile.frontend.trace import fail

__all__ = ["flatten", "flatten_with_path", "leaves", "map", "map_with_path", "reduce", "structure", "unflatten"]

_NOTHING: Any = object()


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and the structure that `unflatten` puts them back into."""
    found, treedef = pytrees.flatten(tree, is_leaf)
    return [leaf for _, leaf in found], treedef


def flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[tuple[Path, Any]], Structure]:
    """As `flatten`, with each leaf after its path: a tuple of keys, which print as `[0]`, `['w']` and `.bias`."""
    return pytrees.flatten(tree, is_leaf)


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves. A dataclass's `__init__` does not run."""
    if type(treedef) is not Structure:
        cause = f"unflatten takes a structure first, not a {type(treedef).__name__}."
        raise fail(cause, "call it as unflatten(structure, leaves).", TypeError)
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    return pytrees.flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree` with `f(leaf, *others)` for each leaf, where `others` are what the `rest` have in its place."""
    return map_with_path(lambda _, *items: call(f, *items), tree, *rest, is_leaf=is_leaf)


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """As `map`, with `f(path, leaf, *others)`."""
    found, treedef = pytrees.flatten(tree, is_leaf)
    columns = [list(pytrees.matched(treedef, other, "tree", f"rest[{n}]")) for n, other in enumerate(rest)]
    return treedef.unflatten([call(f, *first, *others) for first, *others in zip(found, *columns)])


def reduce(function: Callable[[Any, Any], Any], tree: Any, initializer: Any = _NOTHING, is_leaf: IsLeaf = None) -> Any:
    """Fold the leaves from the left."""
    items = [*([] if initializer is _NOTHING else [initializer]), *leaves(tree, is_leaf)]
    if not items:
        raise fail("reduce has a tree with no leaves, and no initializer.", "pass an initializer.", TypeError)
    result = items[0]
    for item in items[1:]:
        result = call(function, result, item)
    return result


def __dir__() -> list[str]:
    return __all__
