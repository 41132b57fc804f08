"""Running passes on IR text."""

from __future__ import annotations

import codecs
import faulthandler
import os
import re
import resource
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from fusile.backends.cpu.lower import lower
from fusile.backends.triton.emit import print_source
from fusile.dialects import reading, verify
from fusile.dialects.context import workspace
from fusile.errors import Error, IRError
from fusile.passes import pipeline
from fusile.passes.target import GpuTarget, Target

PASSES: dict[str, Callable[[ir.Module, Any], ir.Module]] = {**pipeline.PASSES, "lower": lower}

_SEPARATOR = re.compile(r"^(?=// -----)", re.MULTILINE)
_OWN_OP = re.compile(r'"(fusile|tile)\.\w*"\(')
_PLACE = re.compile(r'(?:error: )?(?:loc\()?"?(?<![\w./])-"?:(\d+)(?::\d+)?\)?: ')
"""How MLIR and the verifier spell a line of text that has no file name."""


def optimize(source: bytes, file: str, passes: Sequence[str], target: Target) -> str:
    """The text after the passes. Lines that start with `// -----` part modules, as in MLIR's own tests."""
    if "lower" in passes[:-1]:
        raise Error("lower must be the last pass, as it leaves the dialects that passes work on")
    outputs, line = [], 1
    for text in _SEPARATOR.split(_decode(source, file)):
        if code := re.search(r"^[^\S\n]*(?!//)\S", text, re.MULTILINE):
            try:
                outputs.append(_run_apart("\n" * (line - 1) + text, passes, target))
            except IRError as error:
                raise IRError(_located(str(error), file, line + text.count("\n", 0, code.start()))) from None
        line += text.count("\n")
    if not outputs:
        raise IRError(f"{file}:1: there is no IR here")
    return "\n// -----\n\n".join(outputs)


def _decode(source: bytes, file: str) -> str:
    """PowerShell redirects to UTF-16, and Windows editors add a byte order mark and carriage returns."""
    encoding = "utf-16" if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return re.sub(r"\r\n?", "\n", source.decode(encoding))
    except UnicodeDecodeError as error:
        line = source.count(b"\n", 0, error.start) + 1
        raise IRError(f"{file}:{line}: this is not UTF-8 text") from None


def _run_apart(text: str, passes: Sequence[str], target: Target) -> str:
    """MLIR ends the process on some bad text, such as an op named `fusile.`, so a child process reads it."""
    import multiprocessing  # Every command imports this module.
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_die_quietly) as child:
        try:
            return child.submit(_run, text, passes, target).result()
        except BrokenExecutor:
            raise IRError("MLIR gave up on this module: look for an op with no name, or very deep nesting") from None


def _die_quietly() -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _run(text: str, passes: Sequence[str], target: Target) -> str:
    step = "the verifier"
    with workspace():
        try:
            if _is_lowered(text):
                if passes:
                    raise IRError("the module is already lowered, and passes take only the stages up to tiled")
                return _reprinted(text)
            module = verify.parse(text)
            if passes and "main" not in reading.functions(module):
                raise IRError("passes need a function named @main")
            for name in passes:
                step = f"the pass {name}"
                if name == "lower" and isinstance(target, GpuTarget):
                    return print_source(module, target)
                module = PASSES[name](module, target)
                if name == "lower":
                    module.operation.verify()
                else:
                    verify.verify(module)
            return verify.to_text(module).rstrip("\n") + "\n"
        except IRError as error:
            cause = str(error)
        except Exception as error:
            # Valid IR can still be of another stage than a pass expects, or break a rule that only passes keep.
            cause = f"{step} cannot work on this module ({type(error).__name__}: {error})"
    # Raised out here, so that no traceback keeps MLIR objects beyond their workspace.
    raise IRError(cause)


def _is_lowered(text: str) -> bool:
    """Whether it is of the `vector` stage or the next, which hold pointers and none of our ops."""
    return "!llvm.ptr" in text and not _OWN_OP.search(text)


def _reprinted(text: str) -> str:
    try:
        return verify.to_text(ir.Module.parse(text)).rstrip("\n") + "\n"
    except ir.MLIRError as error:
        raise IRError(str(error)) from None


def _located(message: str, file: str, module_line: int) -> str:
    """One line that starts with the place: the op's if it is known, and otherwise the module's."""
    if match := _PLACE.search(message):
        module_line, message = int(match[1]), message[match.end() :]
    elif "\nerror: " in message:
        message = message.partition("\nerror: ")[2]
    first_line = message.partition("\n")[0]
    return f"{file}:{module_line}: {first_line}"
