"""The base class of layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

from fusile.nn.errors import FrozenError, bad_type, bad_value

Array = Any
"""A NumPy array or scalar, or what stands for one in a compiled function."""
Layer = TypeVar("Layer", bound="Module")


@dataclass_transform(eq_default=False)
class Module:
    """An immutable pytree that is called on a batch.

    A subclass is a dataclass, whose `__init__` or `__post_init__` may assign its attributes. Arrays and other modules
    among them are leaves and branches; numbers, strings and functions are structure. A frozen dataclass with a
    `__call__` serves as well wherever a module is wanted.
    """

    buffers: ClassVar[tuple[str, ...]] = ()
    """The attributes whose arrays are saved but never trained, such as running statistics."""
    _inline: ClassVar[str | None] = None
    """An attribute whose name is left out of paths."""
    _is_generated: ClassVar[bool] = True
    """Whether `__init__` is made from the annotations."""
    _is_open: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls._is_generated = False
        dataclasses.dataclass(cls, init=cls._is_generated, repr=False, eq=False, frozen=True)
        del cls.__setattr__, cls.__delattr__
        if "__init__" in vars(cls):
            cls.__init__ = _opening(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_open:
            raise _immutable(self, name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise _immutable(self, name)

    def __repr__(self) -> str:
        shown = [_shown(value) if name == self._inline else f"{name}={_shown(value)}" for name, value in _public(self)]
        return _bracketed(f"{type(self).__name__}(", shown, ")")

    if TYPE_CHECKING:

        def __call__(self, *inputs: Any, **options: Any) -> Any: ...


def assembled(kind: type[Layer], **attributes: Any) -> Layer:
    """A layer that has these attributes. Its `__init__` does not run, so it makes no weights of its own."""
    layer = object.__new__(kind)
    vars(layer).update(attributes)
    return layer


def _opening(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def __init__(self: Module, /, *args: Any, **kwargs: Any) -> None:
        is_outermost = not self._is_open
        object.__setattr__(self, "_is_open", True)
        initialise(self, *args, **kwargs)
        if is_outermost:
            object.__delattr__(self, "_is_open")
            _require_buffers(self)

    return __init__


def _require_buffers(module: Module) -> None:
    """A buffer that is misspelt would train in silence."""
    kind = type(module)
    if isinstance(kind.buffers, str):
        raise bad_type(f"{kind.__name__}.buffers is a string.", f"make it a tuple: ({kind.buffers!r},).")
    for name in kind.buffers or ():
        if not hasattr(module, name):
            cause = f"{kind.__name__}.buffers names `{name}`, which is not one of its attributes."
            raise bad_value(cause, "correct the name, or set the attribute to None where there is no such buffer.")


def _immutable(module: Module, name: str) -> FrozenError:
    kind = type(module).__name__
    return FrozenError(f"A {kind} cannot change.\nFix: make a changed copy with fs.nn.replace(module, {name}=...).")


def _public(module: Module) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if not name.startswith("_")]


def _shown(value: Any) -> str:
    if isinstance(value, type) or callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if hasattr(value, "shape") and hasattr(value, "dtype") and not callable(value):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if type(value) in (list, tuple) and not all(isinstance(item, int | float | str) for item in value):
        return _bracketed("[", [_shown(item) for item in value], "]")
    if type(value) is dict:
        return _bracketed("{", [f"{key!r}: {_shown(item)}" for key, item in value.items()], "}")
    return repr(value)


def _bracketed(opening: str, items: list[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if len(line) <= 100 and "\n" not in line:
        return line
    return opening + "".join("\n    " + item.replace("\n", "\n    ") + "," for item in items) + "\n" + closing
