"""`jit`: finding the program that fits a call, and tracing one when none does."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from fusile.backends.compile import check_target, resolve_target
from fusile.backends.operands import Launch
from fusile.backends.resident import trim_before_reading
from fusile.dialects.context import workspace
from fusile.errors import RecompileWarning, TraceError
from fusile.frontend import calls, devices, limits
from fusile.frontend.history import History
from fusile.frontend.outside import Outside
from fusile.frontend.places import user_place
from fusile.frontend.program import OPERANDS_DIFFER, Program
from fusile.frontend.recompiles import Recompiles
from fusile.frontend.results import Ending
from fusile.frontend.script import Miss
from fusile.frontend.signature import Signature
from fusile.frontend.trace import SPEC_HINT, Trace, fail, fill_in, mode, open_modes, thread_state
from fusile.frontend.uncompiled import Uncompiled
from fusile.passes.target import Target

_MOST_PROGRAMS = 128
"""A call tries a function's programs in turn, so the oldest are dropped. The disk cache still has their code."""
_TRACES_BEFORE_WARNING = 8
_ATTEMPTS = 3
"""Another thread may change what a trace has read before the program first runs."""

_Parameters = int | str | Iterable[int | str]
_Dynamic = Mapping[Any, Mapping[int, str]] | None


@overload
def jit(
    fn: Callable[..., Any],
    target: str = ...,
    static: _Parameters = ...,
    dynamic: _Dynamic = ...,
    donate: _Parameters = ...,
    *,
    tf32: bool = ...,
    autotune: bool = ...,
) -> Jitted: ...
@overload
def jit(
    fn: None = ...,
    target: str = ...,
    static: _Parameters = ...,
    dynamic: _Dynamic = ...,
    donate: _Parameters = ...,
    *,
    tf32: bool = ...,
    autotune: bool = ...,
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Any = None,
    target: str = "cpu",
    static: _Parameters = (),
    dynamic: _Dynamic = None,
    donate: _Parameters = (),
    *,
    tf32: bool = False,
    autotune: bool = False,
) -> Any:
    """Compile a NumPy function when it is called. Use it as `jit(fn)`, `@jit` or `@jit(...)`.

    `static` lists the parameters, by name or position, whose values are constants of the program. `dynamic` maps
    parameters to the axes whose sizes are not, as in `{"x": {0: "B"}}`. `donate` lists those that the caller will
    not use again. Results then take over the memory of their arrays, wherever that is safe. `tf32` lets float32
    contractions round their operands to TF32, on the GPUs that have it. `autotune` times several schedules of each
    kernel on the first arguments, and keeps the fastest.

    A jitted function that another calls is inlined, so the outermost one's options hold for it.
    """
    flags = {"tf32": tf32, "autotune": autotune}
    if fn is None:
        return functools.partial(jit, target=target, static=static, dynamic=dynamic, donate=donate, **flags)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(jit(fn.__func__, target, static, dynamic, donate, **flags))
    if not callable(fn):
        raise fail(f"jit takes a function, not a {type(fn).__name__}.", "pass its options by keyword.", TypeError)
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise fail(f"{name}={flag!r} is not a bool.", "pass True or False.", TypeError)
    return Jitted(fn, target, static, dynamic, donate, tf32, autotune)


def eager() -> contextlib.AbstractContextManager[None]:
    """In this block and thread, jitted functions run as plain Python on NumPy, so `print` and `pdb` see values."""
    return mode(thread_state.trace, eager=True)


def is_eager() -> bool:
    return thread_state.eager or _is_always_eager()


def runs_inline() -> bool:
    """Whether a jitted function that is called here would only run its Python: under `eager`, or while one is traced.

    Code that compiles programs ahead of their calls can ask this first.
    """
    return thread_state.trace is not None or is_eager()


def compile_for(target: Target, function: Callable[..., Any], *args: Any) -> Program:
    """As `jit(function).compile(*args)`, for a target that may have no name."""
    return Jitted(function, "cpu", (), None, (), False)._trace(args, {}, target, History(), accepts_specs=True)


def reduced(wrapper: Any, make: Callable[..., Any], *arguments: Any) -> str | tuple[Any, ...]:
    """How to pickle a function's wrapper: by name, as a function is, if that name leads to it."""
    if wrapper.__module__ == "__main__" and _is_cloudpickling():
        return make, arguments
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else (make, arguments)


def _is_cloudpickling() -> bool:
    """cloudpickle sends the code of `__main__` to processes that lack it, while plain pickle can send only a name.

    Nothing but the stack tells `__reduce__` which is asking. joblib, Ray and Spark have copies under their own names.
    """
    stack = traceback.walk_stack(sys._getframe())
    return any("cloudpickle" in frame.f_globals.get("__name__", "").split(".") for frame, _ in stack)


def _is_always_eager() -> bool:
    return os.environ.get("FUSILE_EAGER", "").lower() not in ("", "0", "false", "no", "off")


class Jitted(calls.Inlined):
    """A function that compiles when it is called."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str,
        static: Any,
        dynamic: Any,
        donate: Any,
        tf32: bool,
        autotune: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, (target, static, dynamic, donate)
        check_target(target)
        self._target_name, self._tf32, self._autotune = target, tf32, autotune
        self._target: Target | None = None
        """Resolved when it is first needed, since that may take a device."""
        self._signature = Signature(function, static, dynamic, donate)
        self._recent: tuple[Program, ...] = ()
        self._programs: tuple[Program, ...] = ()
        """The same, in the order in which a call tries them."""
        self._entries: tuple[tuple[Callable[..., Any], Launch], ...] = ()
        """The script and the launch of each."""
        self._history, self._recompiles = History(), Recompiles(self._signature.name)
        self._misses: Counter[object] = Counter()
        self._made_in = weakref.ref(thread_state.trace) if thread_state.trace else None
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (open_modes and thread_state.inline):
            for run, launch in self._entries:
                result = run(args, kwargs, launch)
                if type(result) is not Miss:
                    return result
        return self._call_slowly(args, kwargs)

    def compile(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Program:
        """The program for these arguments, in which a `Spec` may stand for any array."""
        if thread_state.trace:
            raise fail("A function cannot be compiled while another is traced.", "just call it, and it is inlined.")
        if not isinstance(target, str | None):  # It is the function's own parameter, as in `loss(x, target=y)`.
            kwargs, target = {**kwargs, "target": target}, None
        resolved = self._own_target() if target in (None, self._target_name) else resolve_target(target, self._tf32)
        for program in self._programs if resolved == self._target else ():
            if not program._is_symbolic and program._operands(args, kwargs) is not None:
                return program
        reason = self._why_again(args, kwargs) if resolved == self._target else None
        program = self._trace(args, kwargs, resolved, History(), accepts_specs=True)
        program._recompiles = self._recompiles
        if self._autotune:
            if program._operands(args, kwargs) is None:
                cause = "autotune=True times the kernels on the arguments, but these cannot be run, as a Spec cannot."
                fix = "pass arrays of a typical size, and name the sizes that vary with dynamic=."
                raise fail(cause, fix, TypeError)
            program._autotune(args, kwargs)
        if resolved == self._target and not _is_always_eager():
            with self._lock():
                self._keep(program, reason)
        return program

    def explain(self) -> str:
        """Why it has recompiled, if it has, and what its latest program's `explain` says of the kernels."""
        if not self._recent:
            return f"`{self._signature.name}` has not been compiled: call it first, or use its compile method."
        latest = self._recent[0]
        history = str(self._recompiles) or f"`{self._signature.name}` has had no reason to compile again."
        return f"{history}\n\nIts latest program is {latest!r}, with {latest._compiled.explain()}"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # The function is state, so that it is whole before its signature is read, even if it refers to this wrapper.
        recipe = reduced(self, object.__new__, Jitted)
        return (
            recipe
            if isinstance(recipe, str)
            else (*recipe, (self._function, *self._options, self._tf32, self._autotune))
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Jitted.__init__(self, *state)

    def __repr__(self) -> str:
        return f"<jitted {self._function!r}>"

    def _own_target(self) -> Target:
        self._target = self._target or resolve_target(self._target_name, self._tf32)
        return self._target

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside = calls.outside()
        # One that the trace has made itself holds stand-ins already.
        is_local = self._made_in is not None and self._made_in() is outside.trace
        function = self._function if is_local else outside.root(self._function, self._signature.name)
        return calls.call(function, *args, **kwargs)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if thread_state.trace:
            return self._inline(args, kwargs)
        if is_eager():
            if devices.vendor_of(self._target_name):
                return devices.call_on_host(self._function, args, kwargs)
            return self._function(*args, **kwargs)
        for _ in range(_ATTEMPTS):
            program = self._program_for(args, kwargs)
            result = program._run(args, kwargs, functools.partial(_launch_first, program._launch))
            if type(result) is not Miss:
                return result
        raise fail(
            f"`{self._signature.name}` reads something that keeps changing. It assumed that {result.assumption}.",
            "read it outside the function, and pass the value in.",
        )

    def _interpret(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace for this call alone, and let NumPy run the result."""
        program = self._trace(args, kwargs, resolve_target("cpu"), History(), accepts_specs=False, kind=Uncompiled)
        return program._interpret(args, kwargs)

    def _program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
        """The program that a call with these arguments runs. It is compiled now if there is none."""
        with self._lock():
            for program in self._programs:
                if program._operands(args, kwargs) is not None:
                    return program
            reason = self._why_again(args, kwargs)
            program = self._trace(args, kwargs, self._own_target(), self._history, accepts_specs=False)
            program._recompiles = self._recompiles
            if self._autotune:
                program._autotune(args, kwargs)
            previous = self._recent[:1]
            self._keep(program, reason)
        for stale in previous:
            self._count_miss(stale._run(args, kwargs, lambda *operands: None))
        return program

    def _lock(self) -> threading.RLock:
        """A forked child gets its own, since a thread that it lacks may hold the parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _why_again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why the latest program does not serve a call. None if there is no program yet, or if one does serve it."""
        for kept in self._recent[1:]:
            if kept._is_symbolic and kept._gather(args, kwargs) and not kept._why_unfit(args, kwargs):
                return None  # `compile` passes over it, to make a program for fixed sizes.
        return self._recent[0]._why_unfit(args, kwargs) if self._recent else None

    def _keep(self, program: Program, reason: str | None) -> None:
        """Programs for fixed sizes are faster, so they are tried first."""
        if reason:
            generalizes = program._unnamed and not self._recent[0]._unnamed
            self._recompiles.add(reason + ". What keeps changing is now a symbolic size" * bool(generalizes))
        self._recent = (program, *self._recent[: _MOST_PROGRAMS - 1])
        self._programs = tuple(sorted(self._recent, key=lambda kept: kept._is_symbolic))
        self._entries = tuple((kept._run, kept._launch) for kept in self._programs)

    def _count_miss(self, miss: Miss) -> None:
        if miss.subject is None or miss is OPERANDS_DIFFER and self._history.generalizes and not self._history.fixed:
            return
        self._misses[miss.subject] += 1
        if self._misses[miss.subject] == _TRACES_BEFORE_WARNING - 1:
            message = (
                f"`{self._signature.name}` has compiled {_TRACES_BEFORE_WARNING} times for one reason. The last "
                f"program assumed that {miss.assumption}. Keep that the same from call to call, or do not use it for "
                "a Python loop, a branch or an axis. If it is a parameter with few values, list it in static=."
            )
            place = user_place()
            warnings.warn_explicit(message, RecompileWarning, *(place[:2] if place else (__file__, 0)))

    @limits.within_means
    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Target,
        history: History,
        accepts_specs: bool,
        kind: type[Program] = Program,
    ) -> Program:
        """Trace with what has kept changing left to run time, or, where the function does not allow that, without."""
        self._signature.check(args, kwargs, self._function)
        spec_hint = SPEC_HINT
        while True:
            with workspace():
                trace = Trace(kind is Uncompiled, spec_hint)
                outside = trace.outside = Outside(trace, history, target, accepts_specs)
                try:
                    with mode(trace):
                        ending = self._run_traced(outside, args, kwargs)
                    needed = {
                        subject
                        for subject, size in outside.inputs.generalized.items()
                        if str(size) in trace.specialized and subject not in history.fixed
                    }
                    if needed or ending.is_premature or _learns_of_views(history, trace):
                        history.fixed |= needed
                        continue
                    program = kind(trace, ending, target, self._function, self._signature.name)
                    break
                except Exception as error:
                    if isinstance(error, TraceError):
                        fill_in(error, {name: trace.hints[name] for name in trace.unnamed()})
                    if _learns_of_views(history, trace):
                        continue
                    if trace.wants_smaller:
                        spec_hint //= 2
                        continue
                    if outside.duplicated:
                        history.merges = True
                        continue
                    # A stride outside a named size is a symbol whatever the history, so no other trace would differ.
                    if not history.generalizes or not outside.inputs.generalized and not outside.has_varying_numbers:
                        wants_count = outside.has_open_count and isinstance(error, TraceError)
                        if not outside.has_numpy_scalars or not (type(error) is TraceError or wants_count):
                            raise
                        history.reads_numpy_scalars = True
                        continue
            # If this fails too, the arguments were at fault, and the function may generalise another time.
            program = self._trace(args, kwargs, target, History(generalizes=False), accepts_specs, kind)
            history.generalizes = False
            return program
        outside.release()
        for effect in ending.once:
            effect()
        return program

    def _run_traced(self, outside: Outside, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending:
        positional, keywords = self._signature.capture(outside, args, kwargs, self._function)
        result = calls.call(outside.callee(self._function, self._signature.name), *positional, **keywords)
        if outside.trace.swallowed:
            raise outside.trace.swallowed
        ending = Ending(outside, result)
        for check in () if ending.is_premature else outside.trace.last_checks:
            check()
        return ending


def _launch_first(launch: Launch, *operands: Any) -> Any:
    trim_before_reading(operands)
    return launch(*operands)


def _learns_of_views(history: History, trace: Trace) -> bool:
    is_news = trace.wants_views and not history.needs_views
    history.needs_views |= is_news
    return is_news


class Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def __new__(cls, function: Any, /, *args: Any, **kwargs: Any) -> Method:
        method = super().__new__(cls, function, *args, **kwargs)
        method.__doc__ = function.__doc__
        return method

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(self.func, name)
        raise AttributeError(f"a jitted method has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        """Being a `partial`, which makes the call fast, is no part of the interface."""
        return [name for name in super().__dir__() if name not in ("func", "args", "keywords")]

    def __eq__(self, other: object) -> bool:
        return type(other) is Method and self.func is other.func and self.args[0] is other.args[0]

    def __hash__(self) -> int:
        return hash((id(self.func), id(self.args[0])))

    def __repr__(self) -> str:
        return f"<jitted method {self.__qualname__} of {self.args[0]!r}>"

    def compile(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func.compile(*self.args, *args, **kwargs)._bound(*self.args)  # type: ignore[attr-defined]

    def explain(self) -> str:
        return self.func.explain()  # type: ignore[attr-defined]
