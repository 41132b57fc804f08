"""The line at which the trace leaves NumPy.

The function runs twice under Python's line tracer. On NumPy, the variables of each line are copied after it. While it
is traced, they are put through a marker op instead. Interpreting that trace then pairs each marker with NumPy's copy.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from fusile.backends.compile import resolve_target
from fusile.dialects.context import workspace
from fusile.dialects.reading import Op
from fusile.dialects.types import TensorType
from fusile.dialects.verify import parse
from fusile.errors import CheckFailed, Error
from fusile.frontend.arrays import Tracer
from fusile.frontend.devices import call_on_host
from fusile.frontend.history import History
from fusile.frontend.places import is_library_file, is_own_file
from fusile.frontend.trace import active
from fusile.frontend.uncompiled import Uncompiled
from fusile.tools.call import Call, on_numpy
from fusile.tools.diagnosis.case import Case, Finding, main_of, most_like, on_turn
from fusile.tools.diagnosis.closeness import wrong_elements
from fusile.tools.diagnosis.tracking import Tracked, Tracker

_MOST_BYTES = 1 << 30
"""Of NumPy's copies. Past that, each variable keeps only its first."""
_MOST_ITEMS = 64
"""In one variable that is a tuple, a list or a dict."""
_RETURNED = "the returned value"
_VARIABLE_OPS = frozenset(dis.haslocal + dis.hasfree)


class _Site(NamedTuple):
    file: str
    line: int
    name: str


class _Marked(Uncompiled):
    """Traced as a compiled program is, with its loops rolled, and not as in eager mode."""


def first_difference(call: Call, tolerance: float, wanted: Any) -> Finding | None:
    """`wanted` is the part of NumPy's answer that the trace gets wrong."""
    copies, numbers = _copies_from_numpy(call), dict[_Site, int]()

    def mark(site: _Site, value: Any) -> None:
        if type(value) is Tracer and site in copies and (trace := active()):
            with contextlib.suppress(Error):  # It may be left over from a loop's body.
                # The numbers of a checkpoint's own markers are not negative.
                trace.op("again", value.load(), number=numbers.setdefault(site, ~len(numbers)))

    with call.state(), _watching(mark):
        options = resolve_target("cpu"), History(generalizes=False), False, _Marked
        program = call.jitted._trace(call.args, call.kwargs, *options)
    case = Case(program, call.args, call.kwargs)
    with workspace():
        module = parse(program.stages["traced"])
        tracker = _Pairing(case.symbols, {number: site for site, number in numbers.items()}, copies, tolerance)
        main, results = main_of(module), []
        with contextlib.suppress(CheckFailed):
            results = tracker.run(main, case.arguments(main))
    return next(iter(tracker.causes_of(most_like(results, wanted)) or tracker.causes), None)


def _copies_from_numpy(call: Call) -> dict[_Site, deque[np.ndarray]]:
    copies: defaultdict[_Site, deque[np.ndarray]] = defaultdict(deque)
    spent = 0

    def copy(site: _Site, value: Any) -> None:
        nonlocal spent
        if issubclass(type(value), np.ndarray | np.generic) and (spent < _MOST_BYTES or site not in copies):
            copies[site].append(np.array(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder()))
            spent += sys.getsizeof(copies[site][-1])

    with call.state(), on_numpy(), contextlib.suppress(Exception), _watching(copy):
        call_on_host(call.plain, call.args, call.kwargs)
    return dict(copies)


class _Pairing(Tracker[Finding]):
    def __init__(
        self,
        symbols: Mapping[str, int],
        sites: Mapping[int, _Site],
        copies: Mapping[_Site, deque[np.ndarray]],
        tolerance: float,
    ) -> None:
        super().__init__(symbols)
        self._sites, self._copies, self._tolerance = sites, copies, tolerance
        self._counts: defaultdict[_Site, int] = defaultdict(int)

    def examine(self, op: Op, operands: Sequence[Tracked], result: Tracked) -> None:
        site = self._sites.get(op.attributes["number"]) if op.name == "again" else None
        if site is None or not self._copies[site]:
            return
        self._counts[site] += 1
        want, got = self._copies[site].popleft(), result.array
        types = [TensorType(array.shape, array.dtype) for array in (want, got)]

        def cause(index: tuple[int, ...]) -> Finding:
            is_element = types[0] == types[1]
            theirs, ours = (want[index], got[index]) if is_element else types
            name = site.name if site.name.startswith(_RETURNED) else f"`{site.name}`"
            subject = name + f" at {list(index)}" * (is_element and bool(index))
            text = f"It starts after this line{on_turn(self._counts[site])}, where {subject}"
            text += f" is {theirs!s} in NumPy, but {ours!s} in the trace"
            return Finding(site[:2], text, values=(theirs, ours) if is_element else None)

        self.blame(operands[0], types[0] != types[1] or wrong_elements(want, got, self._tolerance), cause)


@contextlib.contextmanager
def _watching(see: Callable[[_Site, Any], None]) -> Iterator[None]:
    """In this block, `see` gets each variable that a line of the user's has just used, and each returned value."""

    def enter(frame: FrameType, event: str, _: Any) -> Any:
        file, line = frame.f_code.co_filename, 0
        if is_own_file(file) or is_library_file(file):
            return None

        def step(frame: FrameType, event: str, returned: Any) -> Any:
            nonlocal line
            if event in ("line", "return"):
                variables = frame.f_locals
                named = [(name, variables.get(name)) for name in _variables(frame.f_code).get(line, ())]
                for name, value in named + [(_RETURNED, returned)] * (event == "return"):
                    for path, leaf in itertools.islice(_leaves(name, value), _MOST_ITEMS):
                        see(_Site(file, line, path), leaf)
                line = frame.f_lineno
            return step

        return step

    before = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(before)


@functools.lru_cache(maxsize=256)
def _variables(code: CodeType) -> dict[int, list[str]]:
    """For each line, the variables that it reads, and then those that it assigns."""
    uses = []
    for instruction in dis.get_instructions(code):
        if instruction.opcode in _VARIABLE_OPS and instruction.positions and instruction.positions.lineno:
            names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            uses += [("STORE" in instruction.opname, name, instruction.positions.lineno) for name in names]
    found: dict[int, list[str]] = defaultdict(list)
    for _, name, line in sorted(uses):
        found[line] += [name] * (name not in found[line])
    return found


def _leaves(path: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if depth and (kind in (list, dict) or issubclass(kind, tuple)):
        for key, item in value.items() if kind is dict else enumerate(value):
            yield from _leaves(f"{path}[{key!r}]", item, depth - 1) if type(key) in (int, str) else ()
    else:
        yield path, value
