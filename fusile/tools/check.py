"""`check`: whether a compiled function does what NumPy does, and if not, which stage of the compiler is at fault."""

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
from fusile.dialects.opdef import Role
from fusile.dialects.reading import Op
from fusile.dialects.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TensorType
from fusile.dialects.verify import parse
from fusile.frontend import trees
from fusile.frontend.devices import call_on_host
from fusile.frontend.program import Program
from fusile.frontend.reach import is_container, walk
from fusile.passes.target import GpuTarget
from fusile.tools.call import Call, on_numpy
from fusile.tools.state import State, snapshot

TOLERANCES = {FLOAT64: 1e-11, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 3e-2}
"""Relative to an element plus a typical element, since a sum that cancels keeps the rounding error of its terms."""
_ARITHMETIC = ("reduce", "cumulate", "contract", "scatter")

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

    def __bool__(self) -> bool:
        return self.where is None

    def __repr__(self) -> str:
        return f"{self.message}\n{_BLAME[self.stage]}" if self.stage else self.message


_Outcome = dict[str, Any] | Exception
"""What a call raised, or else each part of its result, its arguments and the arrays that it captures."""


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Compare `fn(*args, **kwargs)`, compiled, with NumPy: results, effects on the arguments, and exceptions.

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
        return refusal or dataclasses.replace(refusal, stage="traced")
    tolerance = coarsest_tolerance(program)
    comparison = _compare(expected, observe(lambda: program(*args, **kwargs)), tolerance)
    if comparison:
        return comparison
    for stage in ("traced", "optimized", "fused"):
        if not _compare(expected, observe(functools.partial(program._interpret, args, kwargs, stage=stage)), tolerance):
            return dataclasses.replace(comparison, stage=stage)
    return dataclasses.replace(comparison, stage="code")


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
        elif isinstance(want, np.ndarray | np.generic | float):
            yield from _value_differences(path, np.asarray(want), np.asarray(got), tolerance)
        elif want is not got and not isinstance(want, FunctionType | type) and not trees.same(want, got):
            yield Comparison(f"{path} is {want!r} in NumPy, but {got!r} in fusile.", path, None, want, got)


def _describe(value: Any) -> str:
    """Classes go by name, since a function may define one anew on each call."""
    if isinstance(value, np.ndarray):
        return f"an array of {TensorType(value.shape, value.dtype)}"
    kind = value if isinstance(value, type) else type(value)
    return f"a {'NumPy ' * issubclass(kind, np.generic)}{kind.__name__}"


def _value_differences(path: str, want: np.ndarray, got: np.ndarray, tolerance: float) -> Iterator[Comparison]:
    own = TOLERANCES.get(want.dtype if want.dtype.isnative else want.dtype.newbyteorder("="))
    if own is None:
        wrong = (want != got) & ((want == want) | (got == got))
    else:
        tolerance, a, b = max(tolerance, own), want.astype(FLOAT64), got.astype(FLOAT64)
        magnitudes = np.abs(a[np.isfinite(a) & (a != 0)])
        with np.errstate(all="ignore"):
            typical = np.quantile(magnitudes, 0.5, method="lower") if magnitudes.size else 0
            wrong = ~np.isclose(b, a, tolerance, tolerance * typical, equal_nan=True)
    if wrong.any():
        index = tuple(map(int, np.unravel_index(np.argmax(wrong), want.shape)))
        message = (
            f"{path}{f' at {list(index)}' * bool(index)} is {want[index]!s} in NumPy, but {got[index]!s} in fusile."
        )
        message += f" {np.count_nonzero(wrong):,} of {want.size:,} elements differ" * bool(index)
        message += (f" by more than {tolerance:g}, relatively." if own else ".") * bool(index)
        yield Comparison(message, path, index, want[index], got[index])
