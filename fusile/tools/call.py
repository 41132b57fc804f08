"""A function with its arguments, as the tools take them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusile import tree
from fusile.backends.triton.arrays import DeviceArray
from fusile.backends.triton.runtime.device import Device, open_device
from fusile.backends.triton.runtime.loading import import_triton
from fusile.errors import make_error
from fusile.frontend.devices import vendor_of
from fusile.frontend.jit import Jitted, Method, eager, jit
from fusile.frontend.program import Program
from fusile.frontend.reach import walk
from fusile.frontend.spec import Spec
from fusile.frontend.transforms.transformed import Transformed, target_options
from fusile.passes.target import GpuTarget
from fusile.tools.state import State


class Call:
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(function, Program) or not callable(function):
            cause = f"This takes a function and its arguments, not a {type(function).__name__}."
            raise make_error(cause, "pass the function itself, jitted or plain.", TypeError)
        if isinstance(function, Method):
            args, function = (*function.args, *args), function.func
        self.jitted = as_jitted(function, args, kwargs)
        self.plain, self.args, self.kwargs = self.jitted._function, args, kwargs
        self.name = self.jitted._signature.name
        self.arguments = self._named_arguments()
        for path, value in walk(self.arguments):
            # One that a plain object holds, as `self` may, is no argument.
            if _is_spec(value) and any(leaf is value for leaf in tree.leaves(self.arguments, _is_spec)):
                raise make_error(f"`{path}` is a Spec, which has no values to run on.", "pass an array.", TypeError)

    def state(self) -> State:
        return State({**self.arguments, f"{self.name}()": self.plain})

    def device(self) -> Device | None:
        """The GPU that it runs on, if one. It raises if the target needs what this machine lacks."""
        if isinstance(self.jitted._own_target(), GpuTarget):
            import_triton()
        if not (vendor := vendor_of(self.jitted._target_name)):
            return None
        return _device_under(self.plain, self.arguments) or open_device(vendor)

    @contextlib.contextmanager
    def within(self, move: Callable[[dict[str, Any]], contextlib.AbstractContextManager[None]]) -> Iterator[Call]:
        """This call, while `move` has put other arrays in the place of those that it can reach."""
        roots: dict[str, Any] = {"function": self.plain, "args": self.args, "kwargs": dict(self.kwargs)}
        with move(roots):
            yield Call(self.jitted, roots["args"], roots["kwargs"])

    def _named_arguments(self) -> dict[str, Any]:
        """By parameter, with the instance of a method as `self`."""
        instance = {"self": self.plain.__self__} if inspect.ismethod(self.plain) else {}
        try:
            return instance | inspect.signature(self.plain).bind(*self.args, **self.kwargs).arguments
        except (TypeError, ValueError):
            return instance | {"args": self.args, "kwargs": self.kwargs}


def as_jitted(function: Callable[..., Any], *arguments: Any) -> Jitted:
    """A transform is jitted as it would jit itself: for its function's target, or else for where its arrays are."""
    if not isinstance(function, Transformed):
        return function if isinstance(function, Jitted) else jit(function)
    target, tf32 = target_options([function])
    device = None if target else _device_under(function, arguments)
    return jit(function, target or (device.vendor if device else "cpu"), tf32=tf32)


def _is_spec(value: Any) -> bool:
    return type(value) is Spec


def _device_under(*values: Any) -> Device | None:
    reached = walk({"": values}, through_code=True)
    return next((value._memory.device for _, value in reached if isinstance(value, DeviceArray)), None)


@contextlib.contextmanager
def on_numpy() -> Iterator[None]:
    """In this block a plain function runs wholly on NumPy, with the jitted functions that it calls."""
    with eager(), np.errstate(all="ignore"):
        yield
