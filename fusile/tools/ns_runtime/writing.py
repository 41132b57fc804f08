"""Builds a network's library, and writes it beside the header."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from fusile.backends.cpu import standalone
from fusile.errors import make_error
from fusile.frontend.program import Program
from fusile.importers.ns.entries import Entries
from fusile.nn.tensor_files import replacing
from fusile.passes.target import CpuTarget
from fusile.tools.exporting import failures
from fusile.tools.ns_runtime import tables
from fusile.tools.ns_runtime.memory import Memory
from fusile.tools.ns_runtime.methods import Method, compile_methods

_PARTS = ("types", "imports", "errors", "model", "methods", "experts", "checkpoints", "files")
_HEADERS = ("ns_runtime.h", "ns/runtime/ns_runtime.h")


def write(entries: Entries, folder: str | os.PathLike[str], cpu: str | None = None) -> dict[str, Program]:
    """Write `libmodel.so`, `model.o` and the headers, and give the programs by name. Other files are left alone.

    The library holds no weights: a host passes its own.
    """
    folder, target, memory = Path(folder), standalone.target_named(cpu), Memory(entries)
    methods = compile_methods(entries, memory, target)
    header = _read("ns_runtime.h")
    files = {"model.o": _build(entries, memory, methods, target, header), **dict.fromkeys(_HEADERS, header.encode())}
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as draft:
                Path(draft).write_bytes(content)
        standalone.link(folder / "model.o", folder / "libmodel.so", target)
    except OSError as error:
        raise make_error(f"{folder} cannot be written: {error.strerror or error}.", "name another folder.") from None
    return {name: method.program for name, method in methods.items()}


def _build(entries: Entries, memory: Memory, methods: Mapping[str, Method], target: CpuTarget, header: str) -> bytes:
    body = "".join(_read(f"{part}.ll") for part in _PARTS)
    body += tables.source(entries, memory, methods, standalone.instruction_set(target))
    return standalone.build_object(
        {method.symbol: method.program._compiled for method in methods.values()},
        target,
        [body, failures.store_source(), *(method.operands.source for method in methods.values())],
        exports=re.findall(r"\b(ns_\w+)\(", header),
        data={name: content for method in methods.values() for name, content in method.operands.data.items()},
    )


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text("ascii")
