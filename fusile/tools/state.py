"""Finding what a call can change, and putting it back.

Tools call a function several times, and each call must start from the caller's data and leave it as it was. Restoring
in place, unlike copying, keeps every layout and every alias, and covers arrays that the function captures.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from fusile.backends.triton.arrays import DeviceArray, assign, to_host
from fusile.frontend import trees
from fusile.frontend.reach import contents, is_container, put, walk


class Saved:
    """An array, a container or an instance, with what it holds now."""

    def __init__(self, path: str, holder: Any) -> None:
        self.path, self.holder = path, holder
        self.is_array = isinstance(holder, np.ndarray | DeviceArray)
        self._contents: Any = snapshot(holder) if self.is_array else contents(holder)

    def has_changed(self) -> bool:
        if self.is_array:
            return not trees.same(to_host(self.holder), self._contents)
        now, before = contents(self.holder), self._contents
        return list(now) != list(before) or not all(map(operator.is_, now.values(), before.values()))

    def restore(self) -> None:
        holder, before = self.holder, self._contents
        if self.is_array:
            assign(holder, before)
        elif isinstance(holder, list | deque):
            holder.clear()
            holder.extend(before.values())
        elif isinstance(holder, dict):
            holder.clear()
            holder.update(before)
        else:
            native: Any = trees.native_base(type(holder))
            for name in contents(holder).keys() - before.keys():
                native.__delattr__(holder, name)
            for name, value in before.items():
                put(holder, name, value)


class State:
    """All that can be reached from some values and changed. Leaving a `with` block restores it."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        found = {id(value): (path, value) for path, value in reversed(list(walk(roots, through_code=True)))}
        self.saved = [Saved(path, value) for path, value in reversed(found.values()) if _is_mutable(value)]

    def changed(self) -> list[Saved]:
        return [saved for saved in self.saved if saved.has_changed()]

    def __enter__(self) -> State:
        return self

    def __exit__(self, *exception: object) -> None:
        for saved in self.changed():
            saved.restore()


def snapshot(value: Any) -> Any:
    """`value` as it is now, on the host."""
    return to_host(value) if isinstance(value, DeviceArray) else trees.frozen(value)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, np.ndarray | DeviceArray):
        return value.flags.writeable
    return is_container(value) and not isinstance(value, tuple)
