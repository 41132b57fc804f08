"""One trace of a function, compiled."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusile.backends.compile import Compiled
from fusile.backends.operands import PLAIN_ARRAYS, Launch, Layout
from fusile.backends.triton.arrays import DEVICE_ARRAYS, assign
from fusile.dialects import reading, sizes
from fusile.dialects.builder import declare_symbols
from fusile.dialects.context import workspace
from fusile.dialects.interpreter import interpret
from fusile.dialects.reading import Op
from fusile.dialects.types import TensorType, contiguous_strides
from fusile.dialects.verify import parse
from fusile.errors import CheckFailed, Error, Place, TraceError
from fusile.frontend import calls, donation, frozen
from fusile.frontend.recompiles import Recompiles, summary
from fusile.frontend.results import Ending
from fusile.frontend.script import Miss
from fusile.frontend.spec import Spec
from fusile.frontend.trace import Trace, active, fail, fill_in
from fusile.passes.target import CpuTarget, Target

if TYPE_CHECKING:
    from fusile.passes.report import Kernel

OPERANDS_DIFFER = Miss("each array has the same dtype, shape and layout", subject="arrays")

_LEAST_TYPICAL_AXIS = 256
_MOST_CHANGES = 3

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


class Program(calls.Inlined):
    """A function compiled for one kind of arguments. It never compiles again.

    Get one from `jitted.compile`. The constructor is internal.
    """

    _compiler = Compiled

    def __init__(self, trace: Trace, ending: Ending, target: Target, function: Any, name: str) -> None:
        self._function, self._name = function, name
        inputs, symbols = trace.outside.inputs, sorted(trace.hints)
        self._symbols, self._hints = symbols, trace.hints
        self._script, self._variables = trace.script, trace.variables
        self._bound_arguments: _Arguments = ()
        self._aliases_inputs = ending.aliases_inputs
        self._reads, self._expressions = trace.outside.reads, trace.operands
        self._unnamed = {symbol: trace.variables[symbol] for symbol in trace.unnamed()}
        self._recompiles: Recompiles | None = None
        self._is_symbolic = bool(symbols)
        self._kinds = (*PLAIN_ARRAYS, *DEVICE_ARRAYS) if inputs.on_device else PLAIN_ARRAYS
        self._written = {array.position for array in ending.written}
        self._accepts_copies = not ending.written and not ending.aliases_inputs and not inputs.operand_strides
        self._expected = [
            (array.position, array.path, trace.type_of(array.value), inputs.operand_strides.get(array.position))
            for array in inputs.arrays
        ]
        results = [value for _, value in ending.arrays.values()]
        stored = ending.written | {gift.donor: gift.value for gift in ending.gifts}
        writes = {len(results) + number: array.position for number, array in enumerate(stored)}
        trace.builder.replays_turns = not isinstance(target, CpuTarget)
        self._result_dtypes = [trace.type_of(value).dtype for value in (*results, *stored.values())]
        trace.builder.finish([*results, *stored.values()], writes)
        self._outline, self._checks = ending.outline, trace.checks
        self._loops = trace.budget.describe()
        declare_symbols(trace.module, {name: _typical_value(trace, name) for name in symbols} | trace.builder.counters)
        self._compiled = self._compiler(frozen.pack_frozen(trace, target), target, name)
        self._donors, self._on_device = {gift.donor.position: gift.order for gift in ending.gifts}, inputs.on_device
        self._launch = self._with_gifts(self._compiled.launch)
        self._run = trace.script.function([*_launch_lines(trace, symbols, ending), *ending.lines])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active():
            return self._inline(args, kwargs)
        result = self._run(args, kwargs, self._launch)
        if result is OPERANDS_DIFFER and self._accepts_copies:
            result = self._run(args, kwargs, lambda *operands: self._launch(*self._in_c_order(operands)))
        if type(result) is Miss:
            raise self._refusal(result, args, kwargs)
        return result

    @property
    def stages(self) -> Mapping[str, str]:
        """The text of the program after each stage of the compiler, in order."""
        return self._compiled.stages

    @property
    def kernels(self) -> list[Kernel]:
        return self._compiled.kernels

    def explain(self) -> str:
        """What fused and which loops were rolled, or why not; and why the function has recompiled, if it has."""
        parts = self._compiled.explain(), "\n".join(self._loops), str(self._recompiles or "")
        return "\n\n".join(filter(None, parts)).rstrip()

    def report(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Path:
        """Write one HTML page with the source, every stage, the graph, and each kernel's time against its limit.

        The kernels are timed on the arguments that follow `path`, which stay as they are, or else on made-up ones.
        """
        from fusile.tools.explorer.page import write_report

        return write_report(self, path, args, kwargs)

    def export(self, folder: str | os.PathLike[str], *, name: str | None = None, cpu: str | None = None) -> Path:
        """Write a C library that needs no Python: `NAME.o`, `libNAME.so`, `NAME.h` and a manifest for `load_export`.

        `name` is the function's in C, and `cpu` an instruction set such as `avx2` or `neon`. For a GPU, it is a bundle.
        """
        from fusile.tools.exporting.destination import export

        return export(self, folder, name, cpu)

    def _repr_svg_(self) -> str:
        """The graph, which a notebook shows."""
        from fusile.tools.explorer.drawing import for_notebook

        return for_notebook(self)

    def __repr__(self) -> str:
        return f"<Program {self._name}({', '.join(f'{path}: {type_}' for _, path, type_, _ in self._expected)})>"

    def __copy__(self) -> Program:
        twin = object.__new__(Program)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Program:
        return self

    def __reduce__(self) -> NoReturn:
        cause = "A Program holds machine code and this process's objects, so it cannot be pickled."
        raise fail(cause, "pickle the jitted function, whose code is then loaded from the disk cache.", TypeError)

    def _inline(self, args: _Arguments, kwargs: _Keywords) -> Any:
        return calls.call(calls.outside().root(self._function, self._name), *args, **kwargs)

    def _bound(self, instance: object) -> Program:
        """This program of a method, with its first argument filled in."""
        bound = copy.copy(self)
        bound._run = lambda args, kwargs, launch: self._run((instance, *args), kwargs, launch)
        bound._function = functools.partial(self._function, instance)
        bound._bound_arguments = *self._bound_arguments, instance
        return bound

    def _autotune(self, args: _Arguments, kwargs: _Keywords) -> None:
        if (operands := self._operands(args, kwargs)) is None:
            return
        try:
            self._compiled = self._compiled.autotuned(operands)
        except CheckFailed as failure:
            self._run(args, kwargs, functools.partial(_raise, failure))  # It words the error.
        self._launch = self._with_gifts(self._compiled.launch)

    def _with_gifts(self, launch: Launch) -> Launch:
        return donation.returning(launch, self._donors, self._on_device) if self._donors else launch

    def _sparing(self) -> Program:
        """This program, working on copies of what is donated."""
        sparing, run = copy.copy(self), self._run

        def spared(operands: _Arguments) -> list[Any]:
            fits = not self._mismatch(operands)
            return [donation.spare(x) if fits and n in self._donors else x for n, x in enumerate(operands)]

        sparing._run = lambda args, kwargs, launch: run(args, kwargs, lambda *operands: launch(*spared(operands)))
        return sparing

    def _operands(self, args: _Arguments, kwargs: _Keywords) -> _Arguments | None:
        """What a call would launch with, or None if the program does not fit the arguments. Nothing runs."""
        operands = self._gather(args, kwargs)
        return None if operands is None or self._mismatch(operands) else operands

    def _gather(self, args: _Arguments, kwargs: _Keywords) -> _Arguments | None:
        seen: list[_Arguments] = []
        self._run(args, kwargs, lambda *operands: seen.append(operands))
        return seen[0] if seen else None

    def _interpret(
        self,
        args: _Arguments,
        kwargs: _Keywords,
        observe: Callable[[Op, Any], None] | None = None,
        stage: str = "traced",
    ) -> Any:
        """Call it, with the IR of a stage run by NumPy. `observe` sees each op and its result."""

        def launch(*operands: Any) -> tuple[Any, ...] | None:
            if self._mismatch(operands):
                return None
            with workspace():
                module = parse(self.stages[stage])
                main = reading.functions(module)["main"]
                results = interpret(module, as_arguments(operands, main), self._sizes(operands), observe)
                writes = main.writes()
            results = [
                x if x.dtype == dtype else x.view(dtype)[..., 0] for x, dtype in zip(results, self._result_dtypes)
            ]
            for number, position in writes.items():
                assign(operands[position], results[number])
            return tuple(result for number, result in enumerate(results) if number not in writes)

        result = self._run(args, kwargs, self._with_gifts(launch))
        if type(result) is Miss:
            raise self._refusal(result, args, kwargs)
        return result

    def _paths_of(self, position: int) -> list[str]:
        """The user's names for what an argument of `main` is made from. A table of constants has none."""
        arrays = [path for at, path, _, _ in self._expected if at == position]
        return arrays or self._reads.paths(self._expressions[position])

    @staticmethod
    def _in_c_order(operands: _Arguments) -> _Arguments:
        return tuple(
            np.asarray(x, None if x.dtype.isnative else x.dtype.newbyteorder("="), order="C")
            if type(x) in PLAIN_ARRAYS
            else x
            for x in operands
        )

    def _sizes(self, operands: _Arguments) -> dict[str, int]:
        return dict(zip(self._symbols, operands[len(operands) - len(self._symbols) :]))

    def _mismatch(self, operands: _Arguments) -> tuple[str, type[Exception]] | None:
        """Why the launch refuses these operands, if it does, and the class of error that suits that."""
        values = self._sizes(operands)
        for fault, path, array, type_, layout in self._faults(operands):
            match fault:
                case "kind":
                    return f"`{path}` is a {type(array).__name__}, not a {type_}", TypeError
                case "dtype" | "shape":
                    bound = "".join(f", {name} = {values[name]}" for name in sorted(sizes.symbols_of(*type_.shape)))
                    kind = TypeError if fault == "dtype" else ValueError
                    return f"`{path}` is a {TensorType(array.shape, array.dtype)}, not a {type_}{bound}", kind
                case "strides":
                    return f"`{path}` has the strides {array.strides}, not {layout.strides}", ValueError
                case "writeable":
                    return f"`{path}`, which the function writes, is read-only", ValueError
        return None

    def _faults(self, operands: _Arguments) -> Iterator[tuple[str, str, Any, TensorType, Layout]]:
        """For each array that does not fit: in what, its path, the array, and what it should be."""
        values = self._sizes(operands)
        for position, path, type_, strides in self._expected:
            array = operands[position]
            layout = Layout.of(type_, strides or contiguous_strides(type_.shape), position in self._written, values)
            is_array = type(array) in self._kinds or isinstance(array, np.generic)
            if fault := layout.fault(array) if is_array else "kind":
                yield fault, path, array, type_, layout

    def _why_unfit(self, args: _Arguments, kwargs: _Keywords) -> str | None:
        """What has changed since this program was traced, if that keeps it from serving a call."""
        if (operands := self._gather(args, kwargs)) is None:
            return self._reads.failure(args, kwargs, self._unnamed)
        if not all(isinstance(size, int) for size in self._sizes(operands).values()):
            return None  # A Spec has left a size open.
        changes = []
        for fault, path, array, type_, layout in self._faults(operands):
            old = TensorType(layout.shape, layout.dtype)
            if fault == "strides":
                changes.append(f"the layout of `{path}` had the strides {layout.strides}, and now has {array.strides}")
            elif fault == "writeable":
                changes.append(f"`{path}`, which the function writes, was writeable, and is now read-only")
            elif fault == "kind" and type(array) is not Spec:
                changes.append(f"`{path}` was an array of {type_}, and is now {summary(array)}")
            elif aspects := [name for name in ("dtype", "shape") if getattr(array, name) != getattr(old, name)]:
                was = type_ if type_ == old else f"{type_}, which here means {old}"
                changes.append(
                    f"`{path}` has another {' and '.join(aspects)}: it was {was}, and is now {summary(array)}"
                )
        others = len(changes) - _MOST_CHANGES
        return "; ".join(changes[:_MOST_CHANGES] + [f"and {others} more have changed"] * (others > 0)) or None

    def _refusal(self, miss: Miss, args: _Arguments, kwargs: _Keywords) -> Error:
        fix = "call the jitted function, which compiles again when it needs to, or compile one more program."
        operands = self._gather(args, kwargs)
        if mismatch := operands and self._mismatch(operands):
            return fail(f"This program does not fit its arguments: {mismatch[0]}.", fix, mismatch[1])
        cause = f"This program was compiled on an assumption that does not hold here: {miss.assumption}."
        return fail(cause, fix, miss.kind)


def as_arguments(operands: _Arguments, main: reading.Function) -> list[np.ndarray]:
    """An array for each argument of a stage's `main`. After `traced`, a complex one is real, with a last axis of 2."""
    arrays = []
    for operand, (shape, dtype) in zip(operands, map(reading.type_of, main.arguments)):
        is_split = len(shape) > np.ndim(operand)
        arrays.append(np.asarray(operand)[..., None].view(dtype) if is_split else np.asarray(operand, dtype))
    return arrays


def _raise(error: Exception, *operands: Any) -> NoReturn:
    raise error


def _typical_value(trace: Trace, symbol: str) -> int:
    """A power of two, so that nearby sizes share an entry of the disk cache.

    An integer rounds down, as it is often taken from an axis. An axis may well grow, and code that is tuned for a long
    one loses little on a short one.
    """
    hint = trace.hints[symbol]
    if symbol in trace.integers:
        return 1 << max(hint.bit_length() - 1, 0)
    return 1 << (max(hint, _LEAST_TYPICAL_AXIS) - 1).bit_length()


def _launch_lines(trace: Trace, symbols: list[str], ending: Ending) -> list[str]:
    script, checks, gifts = trace.script, trace.checks, ending.gifts
    operands = [*trace.operands, *(trace.variables[name] for name in symbols)]
    for gift in gifts:
        operands[gift.donor.position] = gift.variable
    results = [*(variable for variable, _ in ending.arrays.values()), *(gift.variable for gift in gifts)]
    unnamed = "{" + ", ".join(f"{name!r}: {trace.variables[name]}" for name in trace.unnamed()) + "}"
    return [
        *([donation.claim_line(gifts, trace.outside.inputs)] if gifts else []),
        "try:",
        f"    results = launch({', '.join(operands)})",
        f"except {script.constant(CheckFailed)} as failure:",
        f"    raise {script.call(_check_error, script.constant(checks), 'failure', unnamed)} from None",
        f"if results is None: return {script.constant(OPERANDS_DIFFER)}",
        *([f"{', '.join(results)}, = results"] if results else []),
    ]


def _check_error(
    checks: list[tuple[Callable[[int], Error], Place | None]], failure: CheckFailed, symbols: dict[str, int]
) -> Error:
    make_error, place = checks[failure.number]
    error = copy.copy(make_error(failure.detail))
    if isinstance(error, TraceError):
        error.place = place
        fill_in(error, symbols)
    return error
