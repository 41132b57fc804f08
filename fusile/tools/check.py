"""`check`: whether a compiled function does what NumPy does, and if not, at which stage and which line they part."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from fusile.backends.compile import Compiled
from fusile.dialects import reading
from fusile.dialects.context import workspace
from fusile.dialects.groups import GROUPED
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.segments import SEGMENTED
from fusile.dialects.types import FLOAT16, FLOAT32, TensorType
from fusile.dialects.verify import parse
from fusile.errors import Error
from fusile.frontend import trees
from fusile.frontend.devices import call_on_host
from fusile.frontend.places import is_library_file, is_own_file
from fusile.frontend.program import Program
from fusile.frontend.reach import is_container, walk
from fusile.passes.target import GpuTarget
from fusile.tools.call import Call, on_numpy
from fusile.tools.diagnosis import kernels, nans, passes, rounding, variables
from fusile.tools.diagnosis.case import Case, Finding
from fusile.tools.diagnosis.closeness import TOLERANCES, nans_in, own_tolerance, wrong_elements
from fusile.tools.state import State, snapshot

_ARITHMETIC = ("reduce", "cumulate", "contract", "scatter", *SEGMENTED, *GROUPED)

_STAGES = ("traced", "optimized", "fused")
_BLAME = {
    "traced": "The trace is the first to differ, before any pass or generated code.",
    "optimized": "A pass is the first to differ: the `traced` stage gives NumPy's answer, and `optimized` does not.",
    "fused": "A pass is the first to differ: the `optimized` stage gives NumPy's answer, and `fused` does not.",
    "code": "The generated code is the first to differ: every stage up to `fused` gives NumPy's answer.",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if the compiled function agrees with NumPy. If not, the fields describe the first difference."""

    message: str
    where: str | None = None
    """An expression such as `result[1]` or `state['x']`."""
    index: tuple[int, ...] | None = None
    """Of the element, if the difference is in an array's values."""
    expected: Any = None
    actual: Any = None
    stage: str | None = None
    """The first stage to differ from NumPy: `traced`, `optimized`, `fused`, or `code` for all that follow."""
    line: str | None = None
    """The user's line at which the difference starts, as `file:line`."""
    kernel: str | None = None
    """The name of the kernel in which it starts, if `stage` is `code`."""
    nan_stage: str | None = None
    """If a result has a NaN, the first stage to give it. NumPy may give it too, and the comparison is then true."""
    nan_line: str | None = None
    """The line at which that NaN is born, or None if an input has brought it."""
    _findings: tuple[Finding, ...] = ()

    def __bool__(self) -> bool:
        return self.where is None

    def __repr__(self) -> str:
        return "\n".join([self.message, *([_BLAME[self.stage]] if self.stage else []), *map(str, self._findings)])


_Outcome = dict[str, Any] | Exception
"""What a call raised, or else each part of its result, its arguments and the arrays that it captures."""


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Compare `fn(*args, **kwargs)`, compiled, with NumPy: results, effects on the arguments, and exceptions.

    Printing the comparison names the stage and the line at which a difference starts, and at which a NaN is born.
    `fn` may be jitted or plain. Whatever it writes to is put back.
    """
    call = Call(fn, args, kwargs)
    call.device()  # What the machine lacks is no difference from NumPy.
    args, state = call.args, call.state()
    observe = functools.partial(_observe, call, state)
    with on_numpy():
        expected = observe(lambda: call_on_host(call.plain, args, kwargs))
    try:
        with state:
            program = call.jitted._program_for(args, kwargs)._sparing()
    except Exception as error:
        if any(frame.f_code is Compiled.__init__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # The trace was sound, and there is no program to compare.
        refusal = _compare(expected, error, 0)
        return refusal or _at_raise(dataclasses.replace(refusal, stage="traced"))
    tolerance = coarsest_tolerance(program)
    actual = observe(lambda: program(*args, **kwargs))
    comparison, case = _compare(expected, actual, tolerance), Case(program, args, kwargs)
    if not comparison:
        outcomes = (
            (name, observe(functools.partial(program._interpret, args, kwargs, stage=name))) for name in _STAGES
        )
        stage = next((name for name, outcome in outcomes if not _compare(expected, outcome, tolerance)), "code")
        comparison = dataclasses.replace(comparison, stage=stage)
    if isinstance(expected, Exception):
        return comparison or _at_raise(comparison)
    try:
        if isinstance(actual, Exception):  # A wrong value may be what fails a check.
            return _at_difference(_at_raise(comparison), call, case, tolerance, None)
        comparison = comparison or _at_difference(
            comparison, call, case, tolerance, expected.get(str(comparison.where))
        )
        return _at_nans(comparison, case, expected, actual)
    except (Error, MemoryError) as error:  # The search needs more ops and memory than the call, but the verdict stands.
        note = Finding(None, f"The search for a line stopped: {str(getattr(error, 'cause', error)).rstrip('.')}")
        return dataclasses.replace(comparison, _findings=(*comparison._findings, note))


def _at_raise(comparison: Comparison) -> Comparison:
    """With the line at which one side raises. Our own errors print theirs."""
    if place := getattr(comparison.actual, "place", None):
        return dataclasses.replace(comparison, line=f"{place.file}:{place.line}")
    side, error = ("fusile", comparison.actual) if comparison.actual else ("NumPy", comparison.expected)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    lines = [line for line in frames if not is_library_file(line[0]) and not is_own_file(line[0])]
    return _with_finding(comparison, Finding(lines[-1], f"{side} raises it at this line")) if lines else comparison


def _at_difference(comparison: Comparison, call: Call, case: Case, tolerance: float, wanted: Any) -> Comparison:
    if comparison.stage == "traced":
        finding = variables.first_difference(call, tolerance, wanted)
    elif comparison.stage == "code":
        differs = functools.partial(wrong_elements, tolerance=tolerance)
        finding = kernels.first_wrong_kernel(case, differs, wanted, "It starts")
        finding = finding or (None if comparison.line else kernels.last_kernel(case, wanted))
    else:
        finding = passes.first_lost_value(case, str(comparison.stage), tolerance, wanted)
    if finding is None:
        return comparison
    comparison = _with_finding(comparison, finding)
    theirs, ours = finding.values or (comparison.expected, comparison.actual)
    if finding.line and comparison.index is not None and own_tolerance(theirs.dtype):
        largest = rounding.largest_operand(case, finding.line)
        if abs(complex(theirs) - complex(ours)) <= tolerance * largest:
            hint = f"That line adds or subtracts values of up to {largest:.3g}, so this may be their rounding"
            findings = (*comparison._findings, Finding(None, f"{hint}, laid bare by cancellation, and no fault"))
            return dataclasses.replace(comparison, _findings=findings)
    return comparison


def _with_finding(comparison: Comparison, finding: Finding) -> Comparison:
    return dataclasses.replace(comparison, line=finding.place, kernel=finding.kernel, _findings=(finding,))


def _at_nans(comparison: Comparison, case: Case, expected: dict[str, Any], actual: dict[str, Any]) -> Comparison:
    """With where the NaNs in the results come from. Those that NumPy does not give come first."""
    theirs, ours = ({path: nans_in(x) for path, x in parts.items() if _has_nan(x)} for parts in (expected, actual))
    if not any(path.startswith("result") or case.program._written for path in theirs | ours):
        return comparison
    shared = {path for path in ours if path in theirs and theirs[path].shape == ours[path].shape}
    new = [path for path in ours if path not in shared or (ours[path] & ~theirs[path]).any()]
    stage = comparison.stage if new and comparison.stage else "traced"
    if stage == "code":
        opening = "A NaN first appears in the generated code,"
        born = kernels.first_wrong_kernel(case, lambda a, b: nans_in(b) & ~nans_in(a), actual[new[0]], opening)
        findings = [born] if born else []
    else:
        findings = nans.origins_of_nans(case, stage, actual[new[0]] if new else None)
    if not findings and any(path.startswith("result") for path in ours):  # An input is handed back as it came.
        inputs = [path.partition(" ")[2] for path in theirs if not path.startswith("result")]
        findings = [
            Finding(None, f"A NaN comes in with the argument or captured value `{path}`") for path in inputs[:1]
        ]
    if not findings:
        return comparison
    told = (*comparison._findings, *findings)
    return dataclasses.replace(comparison, nan_stage=stage, nan_line=findings[0].place, _findings=told)


def _has_nan(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and own_tolerance(value.dtype)
    return bool((is_array or isinstance(value, float | complex)) and nans_in(value).any())


def _observe(call: Call, state: State, run: Callable[[], Any]) -> _Outcome:
    with state:
        try:
            result = run()
        except Exception as error:
            return error
        # An argument may be named `result`, so its parts are told apart by a word that no name can hold.
        parts = _parts({"result": result}) | _parts({f"argument {name}": x for name, x in call.arguments.items()})
        given = {id(value) for _, value in walk(call.arguments)}
        arrays = [saved for saved in state.saved if saved.is_array]
        return parts | {
            f"captured {saved.path}": snapshot(saved.holder) for saved in arrays if id(saved.holder) not in given
        }


def _parts(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Each leaf as it is now. A container is represented by its class, and its keys by its parts' paths."""
    return {path: type(value) if is_container(value) else snapshot(value) for path, value in walk(roots)}


def coarsest_tolerance(program: Program) -> float:
    """A float64 result is only as close as the float32 sum that it may come from."""
    with workspace():
        module = parse(program.stages["traced"])  # Its ops live only as long as it does.
        ops = [op for function in reading.functions(module).values() for op in function.steps if isinstance(op, Op)]
        computed = {op.type.dtype for op in ops if op.definition.role is Role.MAP or op.name in _ARITHMETIC}
        has_products = any(op.name == "contract" and op.type.dtype == FLOAT32 for op in ops)
    if has_products and isinstance(target := program._compiled.target, GpuTarget) and target.tf32:
        computed.add(FLOAT16)  # TF32 has the same precision.
    return max((TOLERANCES.get(dtype, 0) for dtype in computed), default=0)


def _compare(expected: _Outcome, actual: _Outcome, tolerance: float) -> Comparison:
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        if isinstance(expected, Exception) and isinstance(actual, _class_to_catch(expected)):
            return Comparison(f"It agrees with NumPy: both raise {_class_to_catch(expected).__name__}.")
        raised = [outcome if isinstance(outcome, Exception) else None for outcome in (expected, actual)]
        theirs, ours = (f"raises {type(error).__name__}: {error}" if error else "returns." for error in raised)
        return Comparison(f"NumPy {theirs}\nfusile {ours}", "exception", None, raised[0], raised[1])
    return next(_differences(expected, actual, tolerance), Comparison("It agrees with NumPy."))


def _class_to_catch(error: Exception) -> type:
    """NumPy's private classes, such as `UFuncTypeError`, are known by the built-in class that they extend."""
    return next(kind for kind in type(error).__mro__ if not kind.__module__.startswith("numpy"))


def _differences(expected: dict[str, Any], actual: dict[str, Any], tolerance: float) -> Iterator[Comparison]:
    for path, other in itertools.zip_longest(expected, actual):
        if path != other:
            message = f"The structures differ: NumPy has {path or 'no more'} where fusile has {other or 'no more'}."
            yield Comparison(message, path or other, None, path, other)
            return
        want, got = expected[path], actual[path]
        if _describe(want) != _describe(got):
            message = f"{path} is {_describe(want)} in NumPy, but {_describe(got)} in fusile."
            yield Comparison(message, path, None, want, got)
        elif isinstance(want, np.ndarray | np.generic | float | complex):
            yield from _value_differences(path, np.asarray(want), np.asarray(got), tolerance)
        elif want is not got and not isinstance(want, FunctionType | type) and not trees.same(want, got):
            yield Comparison(f"{path} is {want!r} in NumPy, but {got!r} in fusile.", path, None, want, got)


def _describe(value: Any) -> str:
    """Classes go by name, since a function may define one anew on each call."""
    if isinstance(value, np.ndarray):
        return f"an array of {TensorType(value.shape, value.dtype)}"
    kind = value if isinstance(value, type) else type(value)
    name = "NumPy " * issubclass(kind, np.generic) + kind.__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def _value_differences(path: str, want: np.ndarray, got: np.ndarray, tolerance: float) -> Iterator[Comparison]:
    own, wrong = own_tolerance(want.dtype), wrong_elements(want, got, tolerance)
    if wrong.any():
        index = tuple(map(int, np.unravel_index(np.argmax(wrong), want.shape)))
        message = (
            f"{path}{f' at {list(index)}' * bool(index)} is {want[index]!s} in NumPy, but {got[index]!s} in fusile."
        )
        message += f" {np.count_nonzero(wrong):,} of {want.size:,} elements differ" * bool(index)
        message += (f" by more than {max(tolerance, own):g}, relatively." if own else ".") * bool(index)
        yield Comparison(message, path, index, want[index], got[index])
