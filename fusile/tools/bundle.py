"""Writing a bundle: a GPU program, an example with NumPy's answers, and a runner that needs only NumPy and Triton."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusile.backends import cache
from fusile.backends.triton import report
from fusile.backends.triton.runtime import example, plan_format
from fusile.backends.triton.runtime.architectures import architecture_named
from fusile.backends.triton.runtime.example import Answer
from fusile.backends.triton.runtime.peers import PEER
from fusile.backends.triton.runtime.plan import Place, Plan, storage_dtype
from fusile.backends.triton.runtime.plan_format import Bundle
from fusile.dialects import sizes
from fusile.dialects.types import kind_of, part_dtype
from fusile.errors import make_error
from fusile.frontend.jit import jit
from fusile.frontend.program import Program
from fusile.frontend.reach import walk
from fusile.passes.target import GpuTarget
from fusile.tools import folders, peer
from fusile.tools.call import Call, on_numpy
from fusile.tools.check import coarsest_tolerance
from fusile.tools.diagnosis.closeness import TOLERANCES

_PACKAGE = Path(__file__).parents[1]
_RUNTIME = "errors.py", "dialects/sizes.py", "backends/triton/runtime/**/*.py"
_RUN = 16
_LARGEST_WHOLE = 1 << 16

_RUN_PY = '''\
"""Checks and times this bundle. `python run.py --help` lists the options."""

import sys
from pathlib import Path

folder = Path(__file__).resolve().parent
sys.path.insert(0, str(folder / "runtime"))

if sys.version_info < (3, 11):
    sys.exit("run.py needs Python 3.11 or later.")
try:
    from fusile.backends.triton.runtime.runner import main
except ImportError as error:
    sys.exit(f"run.py needs NumPy, Triton and the bundle's whole folder: {error}.")

sys.exit(main(folder))
'''
_README = """\
# `{name}` for {target}

fusile exported this. It needs Python 3.11 or later, and `pip install 'numpy>=2' 'triton>=3.6'`.

```sh
python run.py                # check on the GPU against NumPy's answers, and time it beside PyTorch if that is there
python run.py --all-configs  # check every candidate configuration too
python run.py --interpret    # check with no GPU, slowly
python run.py --compile      # print registers, spills, shared memory and occupancy, with no GPU
```

It exits with 1 if an answer differs.

| File | What it holds |
|---|---|
| `kernels.py` | The Triton source. You may edit it |
| `plan.json` | The buffers, the launches and each kernel's candidate configurations. You may edit those |
| `data.npz` | The inputs, and NumPy's answers |
| `peer.py` | {peer} |
| `runtime/` | The part of fusile that compiles and launches kernels |
"""


def write_bundle(call: Call, folder: Path, compact: bool = False, torch_source: str | None = None) -> Bundle:
    """Write the bundle of a call, for its function's target.

    With `compact`, large answers are stored as sums. `torch_source` stands in for the `peer.py` that is generated.
    """
    target = call.jitted._own_target()
    if not isinstance(target, GpuTarget) or target.is_interpreted:
        raise make_error(
            f"A bundle is for a GPU, and not for {call.jitted._target_name}.", "use a target such as cuda:sm_90."
        )
    with call.state():
        # A bundle runs many times on the same inputs, so nothing is donated.
        program = jit(call.plain, *call.jitted._options[:3], tf32=target.tf32).compile(*call.args, **call.kwargs)
    plan = program._compiled.plan
    report.chosen(plan, architecture_named(target.name), cache.store)  # Better to fail here than on the GPU's host.
    operands, answers = _locate_answers(call, program, plan)
    symbols = {name: int(value) for name, value in program._sizes(operands).items()}
    inputs = [_stored(np.array(x, array.dtype, order="C")) for x, array in zip(operands, plan.arguments)]
    tolerance = coarsest_tolerance(program)
    with call.state(), on_numpy():
        expected = _arrays(call, lambda: call.plain(*call.args, **call.kwargs))
        stored = [_with_values(answer, expected.get(answer.name), tolerance, compact) for answer in answers]
    bundle = Bundle(call.name, target.name, target.tf32, plan, symbols, tuple(answer for answer, _ in stored))
    with folders.replacing(folder) as draft:
        plan_format.write(bundle, draft)
        example.write(draft, inputs, stored)
        _write_code(draft, bundle, program, torch_source)
        plan_format.read(draft)
    return bundle


class _Result(np.ndarray):
    """Stands for what a launch returns. Where the caller would get a scalar, it stays an array, and so can be found."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(... if type(index) is tuple and not index else index)


def _locate_answers(call: Call, program: Program, plan: Plan) -> tuple[tuple[Any, ...], list[Answer]]:
    """A launch's operands, and where it leaves each array that the caller sees. No kernel runs."""
    operands: list[Any] = []
    results: list[np.ndarray] = []

    def launch(*given: Any) -> tuple[np.ndarray, ...]:
        operands.extend(given)
        symbols = program._sizes(given)
        for array in plan.results:
            results.append(_Result([sizes.evaluate(size, symbols) for size in array.shape], array.dtype))
        return tuple(results)

    with call.state():
        arrays = _arrays(call, lambda: program._run(call.args, call.kwargs, launch))
    written = {id(x): number for number, (x, array) in enumerate(zip(operands, plan.arguments)) if array.is_written}
    answers: dict[object, Answer] = {}
    for name, array in arrays.items():
        places = [Place("argument", written[id(array)])] if id(array) in written else _places(array, results)
        for place in places:
            parts = _as_real(array)
            layout = parts.dtype.name, parts.shape, parts.strides
            answers.setdefault((place, layout), Answer(name, place, *layout, 0, 0))
    outputs = {("argument", number) for number in written.values()} | {("result", n) for n in range(len(results))}
    if outputs - {answer.place[:2] for answer in answers.values()}:
        cause = f"`{call.name}` writes an array that a bundle cannot check, such as a byte-swapped one."
        raise make_error(cause, "pass arrays in this machine's byte order, and return what the function computes.")
    return tuple(operands), list(answers.values())


def _places(array: Any, results: list[np.ndarray]) -> Iterator[Place]:
    for number, result in enumerate(results if isinstance(array, np.ndarray) else ()):
        low, high = byte_bounds(result)
        if array is result or (array.size and result.size and low <= array.ctypes.data < high):
            yield Place("result", number, array.ctypes.data - result.ctypes.data)
        elif not array.size and not result.size and array.dtype == result.dtype:
            yield Place("result", number)


def _arrays(call: Call, run: Callable[[], Any]) -> dict[str, Any]:
    """Every array that can be reached after the call, by the expression that leads to it."""
    # An argument may be named `result`, so its parts are told apart by a word that no name can hold.
    roots = {"result": run(), **{f"argument {name}": x for name, x in call.arguments.items()}, "captured": call.plain}
    found: dict[str, Any] = {}
    for path, value in walk(roots, through_code=True):
        if isinstance(value, np.ndarray | np.generic):
            found[f"{path} ({len(found)})" if path in found else path] = value
    return found


def _with_values(answer: Answer, expected: Any, tolerance: float, compact: bool) -> tuple[Answer, np.ndarray]:
    values = np.array(_as_real(np.asarray(expected)), order="C")
    if (values.dtype.name, values.shape) != (answer.dtype, answer.shape):
        raise make_error(f"NumPy and fusile disagree on the type of {answer.name}.", "see what fs.check says.")
    if kind_of(values.dtype) == "f":
        magnitudes = np.abs(values.astype(np.float64))
        ordinary = magnitudes[np.isfinite(magnitudes) & (magnitudes != 0)]
        # A sum would hide the neighbours of a NaN or an infinity, and must not overflow.
        is_summed = compact and values.size > _LARGEST_WHOLE and magnitudes.max() < 1e30
        answer = dataclasses.replace(
            answer,
            tolerance=max(tolerance, TOLERANCES[values.dtype]),
            typical=float(np.quantile(ordinary, 0.5, method="lower")) if ordinary.size else 0.0,
            run=_RUN if is_summed else 1,
        )
    return answer, _stored(values)


def _as_real(array: Any) -> Any:
    return array[..., None].view(part_dtype(array.dtype)) if array.dtype.kind == "c" else array


def _stored(array: np.ndarray) -> np.ndarray:
    return array.view(storage_dtype(array.dtype.name))


def _write_code(draft: Path, bundle: Bundle, program: Program, torch_source: str | None) -> None:
    paired = [number for number, array in enumerate(bundle.plan.arguments) if "complex" in array.dtype]
    try:
        torch_source = torch_source or peer.to_torch(
            program.stages["optimized"], bundle.symbols, bundle.answers, paired
        )
        (draft / PEER).write_text(torch_source, "utf-8")
        note = "The function in PyTorch. You may add other spellings of it"
    except peer.NoEquivalent as error:
        note = f"Not written, since PyTorch has no counterpart of {error}"
    (draft / "run.py").write_text(_RUN_PY, "utf-8")
    (draft / "README.md").write_text(_README.format(name=bundle.name, target=bundle.target, peer=note), "utf-8")
    for file in (file for pattern in _RUNTIME for file in _PACKAGE.glob(pattern) if file.is_file()):
        name = file.relative_to(_PACKAGE.parent)
        (draft / "runtime" / name.parent).mkdir(parents=True, exist_ok=True)
        for package in name.parents[:-1]:
            (draft / "runtime" / package / "__init__.py").touch()
        shutil.copyfile(file, draft / "runtime" / name)
