"""`plan.json`, the file that describes a bundle.

It is a stored format, and every later release must read it. Its keys are the fields of the classes, so a new field
needs a default, and any other change to them needs a new `VERSION` and a way to read the old.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fusile.backends.triton.runtime.architectures import ARCHITECTURES
from fusile.backends.triton.runtime.compiler import TYPES
from fusile.backends.triton.runtime.example import Answer
from fusile.backends.triton.runtime.plan import Check, For, Launch, Place, Plan, places_of, walk
from fusile.dialects import sizes
from fusile.errors import Error, IRError, make_error

VERSION = 1
PLAN, SOURCE = "plan.json", "kernels.py"

_WIDTH = 120
_KINDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


@dataclass(frozen=True)
class Bundle:
    name: str
    """Of the function."""
    target: str
    tf32: bool
    plan: Plan
    symbols: Mapping[str, int]
    """Their values in the stored example."""
    answers: tuple[Answer, ...]


class _Fault(Exception):
    pass


def write(bundle: Bundle, folder: Path) -> None:
    fields = {"format": VERSION, **_encode(bundle)}
    (folder / SOURCE).write_text(fields["plan"].pop("source"), "utf-8")
    (folder / PLAN).write_text(_layout(fields, "") + "\n", "utf-8")


def read(folder: Path) -> Bundle:
    path = folder / PLAN
    try:
        fields = json.loads(_text(path), object_pairs_hook=_without_repeats)
        if not isinstance(fields, dict) or type(version := fields.pop("format", None)) is not int or version < 1:
            raise _Fault('it has no "format" number')
        if version > VERSION:
            cause = f"{path} has format {version}, and this runner reads up to {VERSION}."
            raise make_error(cause, "use the run.py that came with it, or a later fusile.")
        if isinstance(fields.get("plan"), dict):
            fields["plan"]["source"] = _text(folder / SOURCE)
        bundle: Bundle = _decode(Bundle, fields, "")
        if fault := next(_faults(bundle), None):
            raise _Fault(fault)
    except (_Fault, ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    return bundle


def _damaged(path: Path, error: object) -> Error:
    return make_error(f"{path} is damaged: {error}.", "undo the edit, or copy or export the bundle again.")


def _text(path: Path) -> str:
    """In whichever Unicode encoding an editor has saved it."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise make_error(f"{path} cannot be read: {error.strerror}.", "copy the bundle's whole folder.") from None
    except UnicodeError as error:
        raise _damaged(path, error) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise _Fault(f"an object has the key {max(keys, key=keys.count)!r} twice")
    return dict(pairs)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _encode(value: Any) -> Any:
    if _is_record(type(value)):
        return {name: _encode(getattr(value, name)) for name in inspect.signature(type(value)).parameters}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_encode, value))
    return str(value) if isinstance(value, sizes.Expr) else value


def _layout(value: Any, indent: str) -> str:
    """JSON in which whatever fits on a line is on one."""
    text, inner = json.dumps(value, allow_nan=False), indent + "  "
    if len(indent + text) <= _WIDTH - 20 or not isinstance(value, dict | list):
        return text
    keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = value.values() if isinstance(value, dict) else value
    lines = ",\n".join(inner + key + _layout(item, inner) for key, item in zip(keys, items))
    return f"{text[0]}\n{lines}\n{indent}{text[-1]}"


def _decode(kind: Any, value: Any, where: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)

    def require(condition: object, expected: str) -> None:
        if not condition:
            raise _Fault(f"{where.lstrip('.') or 'it'} must be {expected}, not {json.dumps(value)[:60]}")

    if origin in (typing.Union, types.UnionType):
        if value is None and types.NoneType in parts:
            return None
        if sizes.Expr in parts:
            require(type(value) in (int, str), "a size")
            try:
                return sizes.parse(str(value))
            except IRError as error:
                raise _Fault(f"in {where.lstrip('.')}, {error}") from None
        keys = value.keys() if isinstance(value, dict) else set()
        return _decode(
            max(parts, key=lambda part: len(keys & getattr(part, "__annotations__", {}).keys())), value, where
        )
    if origin is Literal:
        require(value in parts, f"one of {', '.join(parts)}")
        return value
    if origin is tuple:
        require(isinstance(value, list), "a list")
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        require(len(value) == len(parts), f"a list of {len(parts)}")
        return tuple(_decode(part, item, f"{where}[{at}]") for at, (part, item) in enumerate(zip(parts, value)))
    if origin is Mapping:
        require(isinstance(value, dict), "an object")
        return {key: _decode(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if _is_record(kind):
        require(isinstance(value, dict), "an object")
        try:
            inspect.signature(kind).bind(**value)
        except TypeError as error:
            problem = str(error).replace("keyword argument", "key").replace("argument:", "key")
            raise _Fault(f"{where.lstrip('.') or 'the top level'}: {problem}") from None
        hints = typing.get_type_hints(kind, localns={"Size": int | sizes.Expr})
        return kind(**{key: _decode(hints[key], item, f"{where}.{key}") for key, item in value.items()})
    require(type(value) is kind or (kind, type(value)) == (float, int), _KINDS[kind])
    return value


def _faults(bundle: Bundle) -> Iterator[str]:
    """Where one part does not agree with another."""
    plan = bundle.plan
    symbols = {name for name, _ in plan.symbols}
    spaces: dict[str, Any] = {"argument": plan.arguments, "result": plan.results, "temporary": plan.temporaries}
    arrays = [*plan.arguments, *plan.results]
    places: list[Place] = [answer.place for answer in bundle.answers]
    if bundle.target not in ARCHITECTURES:
        yield f"its target {bundle.target!r} is not one of {', '.join(ARCHITECTURES)}"
    if bundle.symbols.keys() != symbols or min(bundle.symbols.values(), default=0) < 0:
        yield f"symbols must give a size to each of the plan's symbols, {sorted(symbols)}"
    symbols |= plan.counters
    for name, kernel in plan.kernels.items():
        if name != kernel.name or not kernel.configs or not set(kernel.written) <= set(range(len(kernel.buffers))):
            yield f"the kernel {name} must have that name and a config, and write only buffers that it has"
        for config in kernel.configs:
            blocks = dict(config.blocks)
            if min([config.warps, config.stages, *blocks.values()]) < 1 or config.warps.bit_count() != 1:
                yield f"in {name}, {config} must all be positive, and the warps a power of two"
            used = sizes.symbols_of(kernel.programs) - blocks.keys() | sizes.symbols_of(kernel.reach or 0)
            yield from (
                f"{name} uses the unknown size {symbol}" for symbol in sorted({*used, *kernel.symbols} - symbols)
            )
    for step in walk(plan.steps):
        places += places_of(step)
        if isinstance(step, Check) and not 0 <= step.number < 2**31:
            yield f"a check cannot have the number {step.number}"
        if isinstance(step, Launch) and step.kernel not in plan.kernels:
            yield f"a step launches the unknown kernel {step.kernel!r}"
        if isinstance(step, Launch) and len(step.buffers) != len(plan.kernels[step.kernel].buffers):
            yield f"a step passes {step.kernel} the wrong number of buffers"
    yield from (
        f"there is no {place.space} {place.number}"
        for place in places
        if not 0 <= place.number < len(spaces[place.space])
    )
    dtypes = {item.dtype for item in arrays} - {"complex64", "complex128"} | {answer.dtype for answer in bundle.answers}
    dtypes.update(dtype for kernel in plan.kernels.values() for dtype in kernel.buffers)
    yield from (f"there is no dtype {dtype!r}" for dtype in sorted(dtypes - TYPES.keys()))
    lengths = [*plan.temporaries, *(size for array in arrays for size in array.shape)]
    lengths += [step.turns for step in walk(plan.steps) if isinstance(step, For)]
    steps = [*(size for array in arrays for size in array.strides), *(place.offset for place in places)]
    yield from (f"it uses the unknown size {symbol}" for symbol in sorted(sizes.symbols_of(*lengths, *steps) - symbols))
    first_turn = {**dict.fromkeys(plan.counters, 0), **bundle.symbols}
    yield from (f"the length {size} is negative" for size in lengths if sizes.evaluate(size, first_turn) < 0)
    if any(len(array.shape) != len(array.strides) for array in arrays):
        yield "an array must have a stride for each axis"
    for answer in bundle.answers:
        if answer.place.space == "temporary" or answer.run < 1 or not 0 <= answer.tolerance + answer.typical < math.inf:
            yield f"the answer {answer.name} must be in an argument or a result, with a run and a finite tolerance"
    outputs = {("result", number) for number in range(len(plan.results))}
    outputs |= {("argument", number) for number, array in enumerate(plan.arguments) if array.is_written}
    for space, number in sorted(outputs - {answer.place[:2] for answer in bundle.answers}):
        yield f"no answer checks {space} {number}"
