"""The end of a script: what follows the launch. It builds the function's result, and replays its stores."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from mlir import ir

from fusile.backends import strided
from fusile.backends.operands import Layout
from fusile.backends.triton import arrays as device_arrays
from fusile.frontend import calls, containers, donation, trees
from fusile.frontend.arrays import Export, Tracer, export, final_value
from fusile.frontend.arrays.convert import weak_type
from fusile.frontend.inputs import Input
from fusile.frontend.limits import require_rank
from fusile.frontend.outline import Memory, Outliner
from fusile.frontend.outside import DELETED, Captured, Outside
from fusile.frontend.places import is_library_class
from fusile.frontend.private import Namespace
from fusile.frontend.scalars import Scalar, in_example, only_counts
from fusile.frontend.script import tuple_expression
from fusile.frontend.trace import fail

_SHOWN_TRACER = re.compile(r"traced (bool|u?int\d+|b?float\d+|complex\d+)\[[^]]*\]")


class Ending:
    """Make it inside the trace, once the function has returned `result`."""

    def __init__(self, outside: Outside, result: Any) -> None:
        self._outside, self._script = outside, outside.script
        self.lines: list[str] = []
        self.arrays: dict[object, tuple[str, ir.Value]] = {}
        """For each buffer that the launch returns, its variable and its value."""
        self.once: list[Callable[[], None]] = []
        """Side effects that belong to tracing, as `print` does."""
        self.aliases_inputs = False
        self.is_premature = False
        """Whether the function changes a number that it read as a constant, so that no second call would fit."""
        self._counters: list[tuple[str, str, Scalar, Callable[[Any], None], Callable[[str], str]]] = []
        self._inputs = {array.value: array for array in outside.inputs.arrays}
        self._rendered: dict[int, tuple[Any, str | None]] = {}
        self._changed: list[Captured] = []
        self._refilled: dict[str, containers.Proxy] = {}
        """By path, the containers that have had all their items rendered."""
        self._stored: dict[str, Any] = {}
        """By path, each other value that is stored on every call."""
        self._exports: dict[int, tuple[Export, str]] = {}
        """By id, each array that is rendered, with the variable of the array that holds its memory."""
        self.written: dict[Input, ir.Value] = {}
        for array in outside.inputs.arrays:
            if (value := final_value(array.tracer)) is not None:
                self.written[array] = value
                self.lines += [f"{array.variable}[...] = {array.staged}"] if array.staged else []
        self._replay_stores()
        changed = [*(array.example for array in self.written), *(captured.original for captured in self._changed)]
        if not outside.duplicated.isdisjoint(map(id, changed)):
            raise fail("The function changes an object that it reaches by two names.", "pass a copy as one of them.")
        outside.inputs.require_separate(list(self.written))
        self._require_one_name()
        returned = self._render(result)
        self._settle_counters()
        self.lines.append(f"return {returned}")
        donors = [array for array in outside.inputs.donors() if array not in self.written]
        self.gifts = donation.pair(donors, self.arrays, result) if donors else []
        memories = {variable: Memory(False, number) for number, (variable, _) in enumerate(self.arrays.values())}
        memories |= {
            array.variable: Memory(True, array.position) for array in self._inputs.values() if not array.staged
        }
        memories |= {gift.variable: Memory(True, gift.donor.position) for gift in self.gifts}
        located = {key: (array, memories.get(variable)) for key, (array, variable) in self._exports.items()}
        self.outline = Outliner(outside, located).outline(result, self._stored, self._refilled.values(), self.written)

    def _replay_stores(self) -> None:
        outside, script = self._outside, self._script
        for captured in dict.fromkeys(list(outside.objects.values())):
            native: Any = trees.native_base(type(captured.original))
            for name, value in captured.stores.items():
                owner, path = captured.source.expression, f"{captured.source.path}.{name}"
                if value is DELETED:
                    self._stored[path] = None
                    self.lines.append(script.call(_delete_attribute, owner, script.constant(name)))
                else:
                    line = functools.partial(script.call, native.__setattr__, owner, script.constant(name))
                    now = functools.partial(native.__setattr__, captured.original, name)
                    self._store(path, script.attribute(owner, name), value, captured.source.is_passed, now, line)
                self._changed.append(captured)
        for namespace in outside.namespaces.values():
            for name, value in namespace.stores().items():
                now = functools.partial(namespace.original.__setitem__, name)
                self._store(name, namespace.place(name), value, False, now)
        for cell, copy, first in outside.cells.values():
            with contextlib.suppress(ValueError):  # The variable is not bound.
                if copy.cell_contents is not first:
                    now = functools.partial(setattr, cell, "cell_contents")
                    name = outside.cell_names[id(cell)]
                    self._store(name, f"{script.constant(cell)}.cell_contents", copy.cell_contents, False, now)
        for proxy in outside.containers:
            count = len(self.lines)
            self._replay_container(proxy)
            self._changed += [outside.objects[id(proxy)]] * (len(self.lines) > count or bool(proxy.stored))

    def _store(
        self,
        path: str,
        place: str,
        value: Any,
        is_passed: bool,
        now: Callable[[Any], None],
        line: Callable[[str], str] | None = None,
    ) -> None:
        """Store `value` where the script reads `place`. `now` does so at once, and `line` spells it for the script."""
        line = line or (lambda rendered: f"{place} = {rendered}")
        self.is_premature |= self._outside.starts_to_vary(place, value)
        if not is_passed and only_counts(value, self._outside.read_at(place)):
            self._counters.append((path, place, value, now, line))
        else:
            self._stored[path] = value
            self.lines.append(line(self._render(value)))

    def _settle_counters(self) -> None:
        """A captured counter that nothing else uses is a side effect like `print`, so it counts the traces."""
        for path, place, value, now, line in self._counters:
            if only_counts(value, self._outside.read_at(place)):
                self.once.append(functools.partial(now, value.value))
            else:
                self._stored[path] = value
                self.lines.append(line(self._render(value)))

    def _require_one_name(self) -> None:
        """A change to an object would have shown through any other name for it."""
        everything = self._outside.objects.values()
        for kind in dict.fromkeys(type(captured.original) for captured in self._changed):
            changed = {c.source.expression for c in self._changed if type(c.original) is kind}
            others = {c.source.expression for c in everything if type(c.original) is kind} - changed
            if len(changed) + len(others) > 1:
                ids, other_ids = (f"{{*map(id, {tuple_expression(sorted(names))})}}" for names in (changed, others))
                condition = f"len({ids} - {other_ids}) == {len(changed)}"
                self._script.require(condition, f"a {kind.__name__} that is changed is reached by only one name")

    def _replay_container(self, proxy: containers.Proxy) -> None:
        variable, copied = proxy.source.expression, proxy.copied
        if copied is not None:
            if containers.is_changed(proxy):
                items = copied.items() if isinstance(copied, dict) else copied
                self.lines.append(self._script.call(containers.refill, variable, self._render(list(items))))
                self._refilled[proxy.source.path] = proxy
            return
        for key, value in proxy.stored.items():
            now = functools.partial(proxy.original.__setitem__, key)
            path = f"{proxy.source.path}[{key!r}]"
            self._store(path, f"{variable}[{self._script.constant(key)}]", value, proxy.source.is_passed, now)
        appended = [in_example(item, sizes_only=True) for item in proxy.appended]
        if not proxy.is_read and not proxy.source.eager and all(map(trees.is_plain, appended)):
            self.once += [lambda: proxy.original.extend(appended)] if appended else []
        elif proxy.appended:
            self._stored[proxy.source.path] = None
            self.lines.append(f"{variable}.extend({self._render(proxy.appended)})")

    def _render(self, value: Any) -> str:
        """An expression for what `value` is on each call. One object gives one object, however often it appears."""
        if type(value) is Scalar:
            return value.variable
        if trees.is_plain(value) and (shown := _shown_tracer(value)):
            cause = f"A string that leaves the function shows a {shown}, whose value is unknown while tracing."
            raise fail(cause, "return the array, and format it outside the function.")
        if trees.is_plain(value):
            return self._script.constant(value)
        if known := self._outside.find(value):
            if type(value) is not Tracer or export(value).is_whole:
                self._outside.inputs.kept |= {known.source.path} - self._refilled.keys()
                return known.source.expression
        if callable(value) and (source := self._outside.composites.get(id(value))):
            self._outside.inputs.kept.add(source.path)
            return source.expression
        if id(value) not in self._rendered:
            self._rendered[id(value)] = value, None
            expression = self._build(calls.adopt(value))
            if not expression.isidentifier():
                self.lines.append(f"{(variable := self._script.fresh())} = {expression}")
                expression = variable
            self._rendered[id(value)] = value, expression
        if (rendered := self._rendered[id(value)][1]) is None:
            raise fail(f"A {type(value).__name__} that leaves the function contains itself.", "break the cycle.")
        return rendered

    def _build(self, value: Any) -> str:
        script, kind = self._script, type(value)
        if issubclass(kind, Tracer):
            array, number = self._array(value), weak_type(value)
            return script.call(number, array) if number and value.is_strict else array
        if kind is np.ndarray:
            return f"{script.constant(value.copy())}.copy()"
        if kind is slice:
            return f"slice{tuple_expression(map(self._render, (value.start, value.stop, value.step)))}"
        if isinstance(value, tuple):
            items = tuple_expression(map(self._render, value))
            return items if kind is tuple else script.call(tuple.__new__, script.constant(kind), items)
        if kind in containers.COPYABLE:
            return self._container(value)
        if trees.native_base(kind) in (list, dict, OrderedDict) and kind not in self._outside.local_classes:
            state = self._container(trees.attributes_of(value))
            held = list(dict.items(value) if isinstance(value, dict) else list.__iter__(value))
            return script.call(_subclassed, script.constant(kind), state, self._container(held))
        if kind is SimpleNamespace or trees.native_base(kind) is object and not is_library_class(kind):
            if kind not in self._outside.local_classes and not _is_enum(value):
                return self._instance(value)
        if _is_constant(value) and value not in self._outside.local_classes:
            return script.constant(value)
        raise fail(
            f"A {kind.__name__} that is made inside a compiled function cannot be returned or stored outside it.",
            "use arrays, numbers and strings, in tuples, lists, dicts, or instances of a class defined outside it.",
        )

    def _instance(self, value: Any) -> str:
        """`trees.rebuild`, written out, which takes a fifth of the time."""
        script, kind = self._script, type(value)
        native: Any = trees.native_base(kind)
        items = {script.constant(name): self._render(item) for name, item in trees.attributes_of(value).items()}
        self.lines.append(f"{(made := script.fresh())} = {script.call(native.__new__, script.constant(kind))}")
        self.lines += [script.call(native.__setattr__, made, name, item) for name, item in items.items()]
        return made

    def _container(self, value: Any) -> str:
        if isinstance(value, dict):
            items = "{" + ", ".join(f"{self._render(key)}: {self._render(item)}" for key, item in value.items()) + "}"
        else:
            items = f"[{', '.join(map(self._render, value))}]"
        if type(value) is defaultdict:
            return self._script.call(defaultdict, self._render(value.default_factory), items)
        if type(value) is deque:
            return self._script.call(deque, items, repr(value.maxlen))
        return items if type(value) in (list, dict) else self._script.call(type(value), items)

    def _array(self, tracer: Tracer) -> str:
        script, result = self._script, export(tracer)
        require_rank(len(result.shape))
        if result.is_argument:
            source = self._inputs[result.value]
            base = source.variable
            self._exports[id(tracer)] = result, base
            if source.tracer.is_scalar:
                return base
            self.aliases_inputs = True
            self._outside.inputs.kept.add(source.path)
            if not source.tracer.writeable and not result.is_whole:
                script.require(f"not {base}.flags.writeable", f"`{source.path}` is read-only")
            dtype = result.dtype.newbyteorder(source.example.dtype.byteorder) if source.staged else result.dtype
        else:
            base, dtype = self.arrays.setdefault(result.buffer, (script.fresh(), result.value))[0], result.dtype
            self._exports[id(tracer)] = result, base
        if not result.is_whole:
            size = self._outside.trace.expression
            shape = tuple_expression(map(size, result.shape))
            strides = tuple_expression(map(size, result.strides))
            layout = shape, script.constant(dtype), size(result.offset), strides
            base = script.call(_view, base, *layout, repr(bool(result.writeable)))
        if not result.is_scalar:
            return base
        return script.call(device_arrays.scalar, base) if self._outside.inputs.on_device else f"{base}[()]"


def _shown_tracer(value: Any) -> str | None:
    """How an array with no value yet has been printed into a string within the plain `value`, if one has."""
    if type(value) in (tuple, frozenset):
        return next(filter(None, map(_shown_tracer, value)), None)
    match = _SHOWN_TRACER.search(value) if type(value) is str else None
    return match[0] if match else None


def _is_enum(value: object) -> bool:
    return hasattr(type(value), "__members__")


def _is_constant(value: Any) -> bool:
    """Whether `value` is the same object on every call, and holds nothing of the trace."""
    if type(value) is FunctionType:
        return type(value.__globals__) is not Namespace
    return _is_enum(value) or isinstance(value, type | np.ufunc | type(np.concatenate))


def _subclassed(kind: type, attributes: dict[str, Any], items: list[Any]) -> Any:
    instance, native = trees.rebuild(kind, attributes), trees.native_base(kind)
    native.__init__(instance, items)  # type: ignore[misc]
    return instance


def _delete_attribute(owner: Any, name: str) -> None:
    # The function may have assigned it first, which is not replayed.
    with contextlib.suppress(AttributeError):
        trees.native_base(type(owner)).__delattr__(owner, name)  # type: ignore[call-arg]


def _view(
    base: Any, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...], writeable: bool
) -> Any:
    """A view that starts `offset` bytes from the first element of `base`."""
    if isinstance(base, device_arrays.DeviceArray):
        return device_arrays.view(base, shape, dtype, offset, strides, writeable)
    if 0 in shape:
        view = np.empty(shape, dtype)
    elif base.flags.forc:
        view = np.ndarray(shape, dtype, base, offset, strides)
    else:
        # NumPy takes only contiguous memory as a buffer.
        view = strided.at(base.ctypes.data + offset, Layout(shape, dtype, strides, False), base.flags.writeable, base)
    if not writeable:
        view.flags.writeable = False
    return view
