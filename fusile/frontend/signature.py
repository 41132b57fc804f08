"""A function's parameters, and what `static`, `dynamic` and `donate` say about them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fusile.frontend.convention import Convention
from fusile.frontend.outside import Outside, Role, Source
from fusile.frontend.spec import symbol_name
from fusile.frontend.trace import fail

_Kind = inspect.Parameter


class Signature:
    def __init__(self, function: Callable[..., Any], static: Any, dynamic: Any, donate: Any) -> None:
        self.name: str = getattr(function, "__name__", type(function).__name__)
        try:
            self._signature: inspect.Signature | None = inspect.signature(function)
        except (TypeError, ValueError):
            self._signature = None
        anything = [_Kind("args", _Kind.VAR_POSITIONAL), _Kind("kwargs", _Kind.VAR_KEYWORD)]
        parameters = list(self._signature.parameters.values()) if self._signature else anything
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._names = [p.name for p in parameters]
        self._rest = {p.kind: p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._static = set(self._resolve_all("static", static))
        if not isinstance(dynamic or {}, Mapping):
            raise fail(f"dynamic={dynamic!r} is not a mapping.", 'write it as dynamic={"x": {0: "B"}}.', TypeError)
        self._dynamic = {self._resolve("dynamic", key): _axes(axes) for key, axes in (dynamic or {}).items()}
        self._donated = set(self._resolve_all("donate", donate))
        for name in self._static.intersection([*self._dynamic, *self._donated]):
            raise fail(f"`{name}` is static, so cannot also be dynamic or donated.", "list it only once.", ValueError)

    def _resolve_all(self, option: str, keys: Any) -> list[str]:
        several = isinstance(keys, Iterable) and not isinstance(keys, str)
        return [self._resolve(option, key) for key in (keys if several else () if keys is None else (keys,))]

    def _resolve(self, option: str, key: object) -> str:
        fix = f"use the names or positions of its parameters: {', '.join(self._names) or 'it has none'}."
        if type(key) is int:
            count, is_variadic = len(self._positional), _Kind.VAR_POSITIONAL in self._rest
            if key >= 0 and is_variadic or not is_variadic and -count <= key < count:
                return self.name_at(key)
        elif not isinstance(key, str):
            raise fail(f"{option}= takes names and positions, not {key!r}.", fix, TypeError)
        elif key in self._names or _Kind.VAR_KEYWORD in self._rest:
            return key
        raise fail(f"{option}= names {key!r}, which is not a parameter of `{self.name}`.", fix, ValueError)

    def name_at(self, position: int) -> str:
        if position < len(self._positional):
            return self._positional[position]
        return f"{self._rest.get(_Kind.VAR_POSITIONAL, 'args')}[{position - len(self._positional)}]"

    def _capture(self, outside: Outside, value: Any, expression: str, name: str) -> Any:
        whole = name.partition("[")[0] if name in self._names or "[" in name else self._rest.get(_Kind.VAR_KEYWORD, "")
        role = Role.STATIC if {name, whole} & self._static else Role.ARGUMENT
        axes, inputs = self._dynamic.get(name, self._dynamic.get(whole, {})), outside.inputs
        count = len(inputs.arrays)
        stand_in = outside.capture(value, Source(expression, name, role, axes, eager=True, is_passed=True))
        if {name, whole} & self._donated:
            inputs.donated += inputs.arrays[count:]
        elif role is Role.STATIC and isinstance(value, np.ndarray):
            inputs.static_arrays.append(outside.script.let(expression))
        return stand_in

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any], function: Any) -> None:
        # A wrapper may take other arguments than the function whose signature it shows.
        if self._signature and not hasattr(function, "__wrapped__"):
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                fix = f"pass arguments for its parameters: {', '.join(self._names) or 'it has none'}."
                raise fail(f"{self.name}(): {error}", fix, TypeError) from None

    def capture(
        self, outside: Outside, args: tuple[Any, ...], kwargs: dict[str, Any], function: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        """Stand-ins for the arguments of a call."""
        script = outside.script
        outside.trace.reserved.update(name for axes in self._dynamic.values() for name in axes.values())
        keywords = f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"
        if len(kwargs) > 1 and _Kind.VAR_KEYWORD in self._rest:
            keywords = f"list(kwargs) == {script.constant(list(kwargs))}"
        alike = [f"len(args) == {len(args)}", keywords, *(f"{script.constant(key)} in kwargs" for key in kwargs)]
        respell = script.call(Convention(function, len(args), list(kwargs)).respell, "args", "kwargs")
        names = list(map(self.name_at, range(len(args))))
        outside.call = names, list(kwargs)
        passed = f"the call passes {', '.join([*names, *kwargs]) or 'no argument'}, and nothing else"
        script.require_call(" and ".join(alike), respell, passed)
        positional = zip(args, script.unpack("args", len(args)), names)
        return [self._capture(outside, *argument) for argument in positional], {
            key: self._capture(outside, value, f"kwargs[{script.constant(key)}]", key) for key, value in kwargs.items()
        }


def _axes(axes: Any) -> dict[int, str]:
    if not isinstance(axes, Mapping) or not all(type(axis) is int for axis in axes):
        raise fail(f"{axes!r} does not map axes to names.", 'write it as dynamic={"x": {0: "B"}}.', TypeError)
    return {axis: symbol_name(name) for axis, name in axes.items()}
