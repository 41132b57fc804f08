"""Writing a CPU program as a C library: an object file, a shared library, a header and a manifest."""

from __future__ import annotations

import dataclasses
import inspect
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusile.backends.cpu import runtime, standalone
from fusile.dialects.types import INT64, TensorType
from fusile.frontend.outline import Node, Number, Outline, Part
from fusile.frontend.program import Program
from fusile.tools import folders
from fusile.tools.exporting import failures, manifest, structure
from fusile.tools.exporting.delivery import Delivery
from fusile.tools.exporting.entry import OPERANDS, PROGRAM, Entry
from fusile.tools.exporting.header import header
from fusile.tools.exporting.interface import NUMBER_DTYPES, Parameter, Role
from fusile.tools.exporting.names import function_name, parameter_names
from fusile.tools.exporting.operands import Operands, translate
from fusile.tools.exporting.paths import root_of


class LinkWarning(UserWarning):
    """An export for another architecture has no shared library."""


def write(program: Program, folder: Path, name: str | None, cpu: str | None) -> str:
    """It gives the name in C. If only the link fails, the other files are written before that is raised."""
    name = function_name(name, program._name)
    target = standalone.target_named(program._compiled.target.name if cpu is None else cpu)
    instruction_set = standalone.instruction_set(target)
    outline = program._outline
    outline = dataclasses.replace(outline, positional=outline.positional[len(program._bound_arguments) :])
    numbers = list(dict.fromkeys(n for part in (outline.result, *outline.stores.values()) for n in _numbers(part)))
    operands = translate(program, OPERANDS, [(n.variable, NUMBER_DTYPES[n.python_type]) for n in numbers])
    positions = {n: given.position for n, given in enumerate(operands.parameters) if given.position is not None}
    delivery = Delivery(outline, operands.signature, list(_inputs(operands)), positions)
    parameters = delivery.parameters + [Parameter(size, Role.SIZE, TensorType((), INT64)) for size in operands.sizes]
    checks = [
        (failures.of_check(*check, program._unnamed, 1), failures.of_check(*check, program._unnamed, -1))
        for check in program._checks
    ]
    entry = Entry(name, parameters, operands, delivery, dict(zip(numbers, operands.offsets)), checks, instruction_set)
    function = {
        "name": name,
        "machine": runtime.machine_of(target),
        "instruction_set": instruction_set,
        "parameters": list(map(manifest.encode_parameter, parameters, parameter_names(parameters))),
        "symbols": list(operands.signature.symbols),
        **_describe_arguments(outline),
        "result": structure.encode(outline.result, "result", delivery.results),
        "failures": [_describe_failure(failure) for failure in entry.module.failures],
    }
    buffers = Path(__file__).with_name("buffers.ll").read_text("ascii")
    sources = str(entry.module.ir), operands.source, buffers, failures.store_source()
    data = {**operands.data, "export.seal": manifest.seal(function)}
    code = standalone.build_object({PROGRAM: program._compiled}, target, sources, entry.exports, data)
    origins = {symbol: program._reads.paths(variable) for symbol, variable in program._unnamed.items()}
    text = header(
        name, parameters, program._name, _summary(program._function), instruction_set, origins, operands.conditions
    )
    files, unlinked = [manifest.object_file(name), manifest.library_file(name)], None
    with folders.replacing(folder) as draft:
        (draft / files[0]).write_bytes(code)
        (draft / f"{name}.h").write_text(text, "ascii")
        try:
            standalone.link(draft / files[0], draft / files[1], target)
        except standalone.LinkError as error:
            unlinked = standalone.LinkError(str(error).replace(str(draft.absolute()), str(folder)))
            files.pop()
        manifest.write(draft, function, files)
    if unlinked and function["machine"] == platform.machine():
        raise unlinked
    if unlinked:  # Few machines have a linker for another architecture, and the object is what was asked for.
        warnings.warn(str(unlinked), LinkWarning, stacklevel=4)
    return name


def _numbers(part: Part) -> Iterator[Number]:
    if isinstance(part, Number):
        yield part
    for item in part.items.values() if isinstance(part, Node) else ():
        yield from _numbers(item)


def _inputs(operands: Operands) -> Iterator[Parameter]:
    for given in operands.parameters:
        role = Role.NUMBER if given.scalar_type in NUMBER_DTYPES else Role.INPUT
        yield Parameter(given.path, role, given.type, is_computed_with=given.position is None)


def _describe_arguments(outline: Outline) -> dict[str, Any]:
    roots = [*outline.positional, *outline.keywords]
    constants = {path: structure.fingerprint(x) for path, x in outline.constants.items() if root_of(path, roots)}
    lengths = {path: length for path, length in outline.lengths.items() if root_of(path, roots)}
    return {"positional": outline.positional, "keywords": outline.keywords, "constants": constants, "lengths": lengths}


def _describe_failure(failure: failures.Failure) -> dict[str, Any]:
    kind = failure.kind and failure.kind.__name__
    return {"kind": kind, "prefix": failure.prefix, "fix": failure.fix, "place": failure.place}


def _summary(function: Any) -> str:
    """The first paragraph of its own docstring."""
    text = function.__doc__ if inspect.isroutine(function) else None
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split()) if isinstance(text, str) else ""
