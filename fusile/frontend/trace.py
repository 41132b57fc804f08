"""One run of a function on traced values: the IR that it builds, and what it assumes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from mlir import ir

from fusile.dialects import sizes
from fusile.dialects.builder import new_module
from fusile.dialects.codec import TooLarge
from fusile.dialects.flow import Frame, OutOfScope
from fusile.dialects.reading import Op
from fusile.dialects.sizes import Size
from fusile.dialects.types import Shape, TensorType
from fusile.errors import Error, IRError, Place, TraceError, make_error
from fusile.frontend import limits
from fusile.frontend.examples import ExampleBuilder
from fusile.frontend.places import is_own_file, user_frame, user_place
from fusile.frontend.rolling.budget import Budget
from fusile.frontend.rolling.finding import LEAST_TURNS, Site
from fusile.frontend.rolling.tape import TapeBuilder
from fusile.frontend.script import Script, size_expression

if TYPE_CHECKING:
    from fusile.frontend.libraries import Visit
    from fusile.frontend.outside import Outside

_T = TypeVar("_T")

_SYMBOL = re.compile(r"`[^`]*`|\bn\d+\b")
"""What is in backquotes is the user's own name, and is passed over."""


class _ThreadState(threading.local):
    trace: Trace | None = None
    eager = False
    inline = False
    """Whether either of the others is set."""
    eager_transforms = 0
    """How many transforms and loops of ours have run in eager mode."""


thread_state = _ThreadState()
open_modes: list[None] = []
"""An item for each `mode` that any thread is in. Seeing that there is none is quicker than reading `thread_state`."""


@contextlib.contextmanager
def mode(trace: Trace | None, eager: bool = False) -> Iterator[None]:
    """Set what a jitted function does when this thread calls it: join a trace, run as plain Python, or neither."""
    outer = thread_state.trace, thread_state.eager, thread_state.inline
    open_modes.append(None)
    thread_state.trace, thread_state.eager, thread_state.inline = trace, eager, eager or trace is not None
    try:
        yield
    finally:
        thread_state.trace, thread_state.eager, thread_state.inline = outer
        open_modes.pop()


SPEC_HINT = 960
"""Stands for a Spec's symbolic size while tracing: of a typical magnitude, and with many divisors."""


def fail(cause: str, fix: str | None = None, kind: type[Exception] | None = None) -> TraceError:
    """An error at the user's line, to be raised. `kind` is the class that NumPy raises for the same mistake."""
    return make_error(cause, fix, kind, user_place())


def fill_in(error: TraceError, symbols: Mapping[str, int]) -> None:
    """Put the call's values in a message, in the place of the symbols that the user did not name."""
    error.cause = _SYMBOL.sub(lambda found: str(symbols.get(found[0], found[0])), error.cause)
    error.args = (error.cause,)


def active() -> Trace | None:
    return thread_state.trace


def current() -> Trace:
    if thread_state.trace is None:
        raise escaped()
    return thread_state.trace


def turns(items: Sequence[_T]) -> Iterator[_T]:
    """For a loop of ours over the user's list, which may be long. It is then rolled as the user's loops are."""
    if len(items) < LEAST_TURNS or (place := user_place()) is None:
        yield from items
        return
    builder, site = current().builder, Site(place, -1)
    builder.start_loop(site)
    for item in items:
        yield item
        builder.end_turn(site)


def escaped() -> TraceError:
    return fail(
        "This value was made while a jitted function was traced, and means nothing in another call or thread.",
        "return the value from the jitted function, and use what the call returns.",
    )


@dataclass(eq=False)
class Scope:
    """The user's side of a frame: the jitted function, or one that a transform or a loop is tracing."""

    frame: Frame
    parent: Scope | None = None
    name: str = "jit"
    place: Place | None = None

    def __str__(self) -> str:
        return f"fs.{self.name}" + (f" at {self.place.file}:{self.place.line}" if self.place else "")


class Trace:
    """Make it inside a `workspace()`."""

    outside: Outside

    def __init__(self, is_eager: bool = False, spec_hint: int = SPEC_HINT) -> None:
        self.module, self.script, self.budget = new_module(), Script(), Budget()
        self.examples = ExampleBuilder(self.module, self.script, self.budget) if is_eager else None
        """In eager mode it serves one call only, so Python may see the values of that call."""
        self.builder = self.examples or TapeBuilder(self.module, self.script, self.budget)
        self.scope = self.main = Scope(self.builder.frames[0])
        self.intervals: dict[ir.Value, tuple[Size, Size]] = {}
        """For a loop's index, its least and greatest values."""
        self.transform = "jit"
        """The name of the innermost transform or loop that is at work."""
        self.iterators: dict[int, Callable[[], Error]] = {}
        """By id, those from outside the loops and branches that are open, with the error for advancing each."""
        self.library: Visit | None = None
        """The call of SciPy's that is being traced."""
        self.is_silent = False
        """Whether `print` does nothing."""
        self.last_checks: list[Callable[[], None]] = []
        """They run once the function has returned, and may refuse it."""
        self.operands = self.builder.operands
        """The script's expression for each argument of `main`."""
        self.hints: dict[str, int] = {}
        """Each symbol's value in the example."""
        self.variables: dict[str, str] = {}
        """The script's variable for each symbol."""
        self.invented: set[str] = set()
        """The symbols of `Spec`s, whose hints no caller gave."""
        self.spec_hint = spec_hint
        self.wants_smaller = False
        """Whether two sizes differed that a smaller hint makes equal, as those of `x` and `table[: len(x)]` are."""
        self.wants_views = False
        """Whether a reshape has copied where the example's sizes let NumPy make a view, and the difference shows."""
        self.integers: set[str] = set()
        """The symbols that stand for Python integers, such as the `k` of `x[k:]`, and not for an array's axis."""
        self.checks: list[tuple[Callable[[int], Error], Place | None]] = []
        self.reserved: set[str] = set()
        """The names that the user gave to symbols."""
        self.specialized: set[str] = set()
        """The symbols whose values Python needed."""
        self.swallowed: TraceError | None = None
        """An error that the user's code caught, but that NumPy would not have raised."""
        self.recipes: dict[Hashable, Any] = {}
        """What each arithmetic operator made of operands of each kind."""
        self._scopes: dict[Frame, Scope] = {}
        self._numbers: dict[Hashable, int] = {}
        self._locations: dict[object, tuple[ir.Location, object]] = {None: (ir.Location.unknown(), None)}
        self._decided: dict[Size, bool] = {}

    def op(self, name: str, /, *values: ir.Value, **attributes: Any) -> ir.Value:
        self.budget.count_op()
        self.locate()
        for size in attributes.get("shape", ()) if self.hints else ():
            limits.require_simple(size)
        try:
            return self.builder.op(name, *values, **attributes)
        except TooLarge as error:
            raise fail(str(error), "work on one part of it at a time.", error.kind) from None
        except IRError as error:
            for value in values if type(error) is OutOfScope else ():
                self.require_live(value)
            raise fail(str(error), "check the shapes and dtypes that this line works on.", ValueError) from error

    def locate(self) -> None:
        """Give the builder's next ops the user's present line."""
        frame = user_frame()
        # A frame works its line out slowly. The code is kept, so that no other gets its id.
        key = frame and (id(frame.f_code), frame.f_lasti)
        if key not in self._locations:
            assert frame is not None
            self._locations[key] = ir.Location.file(frame.f_code.co_filename, frame.f_lineno or 0, 0), frame.f_code
        self.builder.location = self._locations[key][0]

    @contextlib.contextmanager
    def applying(self, name: str) -> Iterator[None]:
        """The bodies that are traced in this block belong to the transform or loop of this name."""
        outer, self.transform = self.transform, name
        try:
            yield
        except RecursionError as error:
            # The outermost one has room on the stack.
            if isinstance(error, Error) or self.scope is not self.main:
                raise
            cause = f"The calls under fs.{name} nest deeper than Python's stack. Both branches of a cond are traced."
            fix = (
                "write a long chain of fs.cond as a balanced tree or with np.select, and a recursion as "
                "fs.while_loop; or raise the limit with sys.setrecursionlimit."
            )
            raise fail(cause, fix, RecursionError) from None
        finally:
            self.transform = outer

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """In this block the user's code writes the builder's innermost frame."""
        outer, frame = self.scope, self.builder.frames[-1]
        self.scope = self._scopes[frame] = Scope(frame, outer, self.transform, user_place())
        try:
            yield
        finally:
            self.scope = outer

    def is_live(self, value: ir.Value) -> bool:
        return not self._scopes or self.builder.home_of(value).is_open

    def require_live(self, value: ir.Value) -> None:
        if not self.is_live(value):
            maker = self._scopes.get(self.builder.home_of(value), "a transform")
            raise fail(
                f"A traced {self.type_of(value)} has escaped from the function given to {maker}. It was stored in "
                "a list, a variable or an attribute there, and means nothing once that function has returned.",
                "return it from that function: as a result, as a carry, or beside the result with has_aux=True.",
            ) from None

    def require_own(self, owner: Scope) -> None:
        """Refuse a write to an array that was made in the scope `owner`, unless that is the present one."""
        while not owner.frame.is_open and owner.parent:
            owner = owner.parent
        if owner is not self.scope:
            raise fail(
                f"The function given to {self.scope} writes to an array from outside it.",
                "pass the array in, as an argument or in the carry, and return it. Or write to a copy: `x = x.copy()`.",
            )

    def type_of(self, value: ir.Value) -> TensorType:
        try:
            return self.builder.type_of(value)
        except KeyError:
            raise escaped() from None

    def producer(self, value: ir.Value) -> Op | None:
        return self.builder.producers.get(value)

    def argument(self, type_: TensorType, expression: str, strides: Shape | None = None) -> ir.Value:
        """An argument of `main`, whose operand on each call is the script's `expression`."""
        self.operands.append(expression)
        limits.require_few_arguments(len(self.operands))
        return self.builder.argument(type_, strides)

    def check(self, failed: ir.Value, detail: ir.Value, make_error: Callable[[int], Error]) -> None:
        """Raise `make_error(detail)` at run time if `failed`. It outlives the trace, so must hold no IR value."""
        place = user_place()
        self.op("check", failed, detail, number=self.numbered(self.checks, (make_error, place), make_error, place))

    def numbered(self, items: list[_T], item: _T, function: Callable[..., Any], *facts: Hashable) -> int:
        """The place in `items` of one that holds a like function and equal facts, so that a loop's turns are alike."""
        number = self._numbers.setdefault((id(items), _fingerprint(function), *facts), len(items))
        items += [item] * (number == len(items))
        return number

    def symbol(self, expression: str, hint: int, name: str | None = None) -> Size:
        """A new symbolic size, whose value on each call is the script's `expression`."""
        if name is None:
            names = map("n{}".format, itertools.count(len(self.hints)))
            name = next(name for name in names if name not in self.hints and name not in self.reserved)
        self.hints[name], self.variables[name] = hint, self.script.let(expression)
        return sizes.symbol(name)

    def expression(self, size: Size) -> str:
        return size_expression(size, self.variables)

    def hint(self, size: Size) -> int:
        """The value of `size` in the example. Nothing is guarded, so it may steer only choices that are all right."""
        return sizes.evaluate(size, self.hints)

    def unnamed(self) -> list[str]:
        """The symbols that the trace has made up for values of the call."""
        return [name for name in self.hints if name not in self.reserved and name not in self.invented]

    def holds(self, size: Size, kind: type[Exception] = ValueError) -> bool:
        """Whether `size >= 0`: proved, or else decided by the example and guarded. A `Program` raises `kind`."""
        if isinstance(size, int):
            return size >= 0
        if size not in self._decided:
            answer = self._decided[size] = self.hint(size) >= 0
            if not sizes.is_nonnegative(size if answer else -1 - size):
                self._guard(size, ">=" if answer else "<", 0, kind)
        return self._decided[size]

    def equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal: proved, or else decided by the example and guarded."""
        if isinstance(a - b, int):
            return a == b
        answer = self.hint(a) == self.hint(b)
        if not answer and self.invented and self.spec_hint > 3:
            smaller = (self.hints | dict.fromkeys(self.invented, hint) for hint in (2, 3))
            self.wants_smaller |= all(sizes.evaluate(a - b, hints) == 0 for hints in smaller)
        if answer or not sizes.differ(a, b):
            self._guard(a, "==" if answer else "!=", b)
        return answer

    def specialize(self, size: Size) -> int:
        """The value of `size` in the example, which the trace is then good for alone."""
        if isinstance(size, int):
            return size
        value = self.hint(size)
        # A size that has reached its limit, as the length of `x[:3]` has, keeps that value however its symbols grow.
        if sizes.is_nonnegative(value - size) and self.equal(size, value):
            return value
        if not self.invented.isdisjoint(size.symbols):
            raise fail(
                f"This needs the value of the size {size}, which a Spec leaves open.",
                "give that axis a number in the Spec, or use operations on whole arrays, which work for any size.",
            )
        self.specialized |= size.symbols
        self.assume(f"{self.expression(size)} == {value}", f"{size} == {value}", specializes=True)
        return value

    def _guard(self, left: Size, relation: str, right: Size, kind: type[Exception] = ValueError) -> None:
        condition = f"{self.expression(left)} {relation} {self.expression(right)}"
        self.assume(condition, f"{left} {relation} {right}", kind=kind)

    def assume(
        self, condition: str, assumption: str, specializes: bool = False, kind: type[Exception] = ValueError
    ) -> None:
        """Guard a condition that the user's current line relies on."""
        place = user_place()
        where = f" at {place.file}:{place.line}" if place else ""
        self.script.require(condition, assumption + where, place if specializes else None, kind)


def _fingerprint(item: Any, depth: int = 4) -> object:
    """Equal for closures that were made by one line from equal things, and so do the same."""
    if type(item) is FunctionType and depth and is_own_file(item.__code__.co_filename):
        held = [cell.cell_contents for cell in item.__closure__ or ()]
        return item.__code__, *(_fingerprint(x, depth - 1) for x in (*held, *(item.__defaults__ or ())))
    if type(item) is functools.partial and depth:
        parts = item.func, *item.args, *item.keywords, *item.keywords.values()
        return len(item.args), *(_fingerprint(x, depth - 1) for x in parts)
    if type(item) is BuiltinMethodType and type(item.__self__) is str:  # A message's `format`.
        return item.__name__, item.__self__
    return (type(item), item) if isinstance(item, int | str | sizes.Expr | np.dtype) else id(item)
